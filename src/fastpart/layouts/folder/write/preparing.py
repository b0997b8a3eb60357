"""Prepares a write to a bucketed folder: finds the table, resolves the layout, and makes the writer."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart.io.formats.parquet.writer import LOOKUP_ROW_GROUP_BYTES, ParquetOptions
from fastpart.io.scan.opening import is_path
from fastpart.io.scan.snapshots import take_snapshot
from fastpart.io.sink import Sink
from fastpart.io.storage.location import Location, locate
from fastpart.keys.names import SortColumn
from fastpart.layouts.conforming import use_passthrough_columns
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.reading import open_all_files
from fastpart.layouts.folder.registry import find_layout
from fastpart.layouts.folder.target import WriteTarget
from fastpart.layouts.folder.write.bucket_writer import BucketWriter
from fastpart.layouts.folder.write.existing import ExistingTable
from fastpart.layouts.folder.write.layout_resolution import WrittenColumns, resolve_layout
from fastpart.layouts.folder.write.modes import ModeRules
from fastpart.layouts.writing import PreparedWrite, WriteOptions


def prepare_write(source: Any, path: Any, folder: Location, options: WriteOptions) -> PreparedWrite:
    """``path`` is the folder as the caller gave it."""
    target = WriteTarget.find(folder)
    if options.mode == "replace":
        source = _open_if_table_itself(source, path, target)
    resolved = resolve_layout(source, target, options)
    layout, columns, existing = resolved.layout, resolved.columns, resolved.existing
    # A key of text may stay a dictionary, since a partitioner places that as it does the text.
    other_keys = [name for name in layout.by if columns.schema.field(name).type != pa.string()]
    needed_plain = [*other_keys, *layout.sort_by, *layout.partition_by]
    rows, passed_through = use_passthrough_columns(resolved.rows, list(columns.schema), needed_plain)
    schema = pa.schema(
        [passed_through.get(column.name, column) for column in columns.schema], columns.schema.metadata
    )
    adopted = existing if existing and existing.is_adopted else None
    writer = make_writer(target, layout, replace(columns, schema=schema), options, adopted)
    if adopted is None:
        return PreparedWrite(rows, writer)
    old = adopted.layout
    return PreparedWrite(
        rows,
        writer,
        StatedLayout(by=old.by, num_buckets=old.num_buckets, sort_by=old.sort_by, scheme=old.scheme),
    )


def make_writer(
    target: WriteTarget,
    layout: Layout,
    columns: WrittenColumns,
    options: WriteOptions,
    adopted: ExistingTable | None = None,
) -> BucketWriter:
    change = ModeRules(
        target=target,
        mode=options.mode,
        layout=layout,
        old_layout=adopted.layout if adopted else target.layout,
        may_add_columns=options.add_columns,
        new_columns=columns.new_columns,
        new_fields=columns.new_fields,
        adopted_files=frozenset(adopted.files if adopted else ()),
    )
    return BucketWriter(
        target=target,
        mode=options.mode,
        schema=columns.schema,
        sink=_make_sink(layout, options),
        layout=layout,
        change=change,
        write_empty=options.write_empty,
    )


def _open_if_table_itself(source: Any, path: Any, target: WriteTarget) -> Any:
    """If the source is the target's own path, open it under the manifest's types. Return any other source as it is."""
    if not target.layout or not is_path(source) or isinstance(source, list | tuple):
        return source
    if source != path and str(locate(source).resolve_links()) != str(target.folder):
        return source
    snapshot = take_snapshot(target.folder)
    layout = find_layout(snapshot)
    return open_all_files(snapshot, layout) if layout else source


def _make_sink(layout: Layout, options: WriteOptions) -> Sink:
    parquet = ParquetOptions(
        sorted_by=tuple(map(SortColumn, layout.sort_by)),
        keeps_arrow_types=False,
        small_group_bytes=LOOKUP_ROW_GROUP_BYTES if layout.is_sorted_by_key else None,
        delta_encoding=layout.delta_encoding if options.delta_encoding is None else options.delta_encoding,
        decimals_as_integers=layout.decimals_as_integers,
    )
    return Sink.of(
        "parquet",
        options.compression,
        row_group_bytes=options.budget.row_group_bytes,
        max_file_bytes=options.max_file_bytes,
        parquet=parquet,
    )
