"""Resolves a write's layout from three things: what the caller states, what the table has, and the source's columns."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from fastpart.io.partition_paths import folder_name, folder_values
from fastpart.io.scan.files import Files
from fastpart.io.scan.inferred_types import check_order
from fastpart.io.scan.source import Source
from fastpart.keys.names import as_names, find_column, has_column, match_names, parse_sort_by
from fastpart.keys.types import list_unmatched_fields, with_new_fields
from fastpart.layouts.conforming import (
    key_types_by_name,
    match_to_table,
    open_source_for_table,
    select_stored_columns,
)
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.registry import SPARK, get_layout_class
from fastpart.layouts.folder.target import WriteTarget
from fastpart.layouts.folder.write.existing import ExistingTable
from fastpart.layouts.writing import WriteMode, WriteOptions
from fastpart.partitioners import SqlHashPartitioner


@dataclass(frozen=True)
class WrittenColumns:
    """The columns that a write stores: the source's in their order, and then those of the table that it lacks.

    Attributes:
        new_columns, new_fields: Those that the table gains, and the dotted paths of the fields that its structs gain.
    """

    schema: pa.Schema
    new_columns: list[str] = field(default_factory=list)
    new_fields: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ResolvedWrite:
    rows: Source
    columns: WrittenColumns
    layout: Layout
    existing: ExistingTable | None


def resolve_layout(source: Any, target: WriteTarget, options: WriteOptions) -> ResolvedWrite:
    stated = options.stated
    scheme = stated.scheme or (target.layout.scheme if target.layout else SPARK)
    layout_class = get_layout_class(scheme)
    keys = target.layout.by if target.layout and stated.by is None else as_names(stated.by)
    stated_types = key_types_by_name(stated.types, keys)
    replaces_layout = options.mode == "replace" and not target.prefix

    existing = _find_existing_table(target, options, replaces_layout)
    if not keys:
        raise ValueError("by must name at least one key column")
    if existing is None and stated.num_buckets is None:
        raise ValueError(
            f"{target.named} holds no bucketed table to take the number of buckets from; give num_buckets="
        )

    # The keys are checked against the types that Spark can hash. The number of buckets plays no part in that.
    partitioner = SqlHashPartitioner(1)
    if existing and not replaces_layout:
        rows = open_source_for_table(
            source, _list_certain_columns(existing.layout), keys, stated_types, options.reading, partitioner
        )
        existing = existing.with_types_from(rows, list(stated_types))
        rows = _keep_guessed_columns_as_text(rows, existing.layout)
        source_schema = select_stored_columns(
            rows.schema, list(existing.layout.columns), options.control_columns
        )
        columns = _match_columns(source_schema, existing.layout, list(stated_types), options)
    else:
        rows = open_source_for_table(source, pa.schema([]), keys, stated_types, options.reading, partitioner)
        source_schema = rows.schema
        columns = WrittenColumns(source_schema)

    if existing:
        stated = _inherit_unstated(stated, existing.layout, keys, columns.schema.names, replaces_layout)
    columns = replace(columns, schema=layout_class.to_stored_schema(columns.schema))
    layout = layout_class.for_schema(
        columns.schema,
        by=rows.keys,
        num_buckets=stated.num_buckets or 0,
        sort_by=stated.sort_by,
        partition_by=stated.partition_by,
        scheme=scheme,
    )
    if existing:
        layout = _continue_layout(layout, existing.layout, list(stated_types), replaces_layout)
    if existing is None or replaces_layout:
        layout = _note_types_guessed_by_source(layout, rows)

    _check_named_folder(target)
    _check_partition_columns(layout, options.mode, target)
    source_names = dict(zip(columns.schema.names, source_schema.names, strict=False))
    check_order(rows, [source_names[name] for name in source_names if name in layout.sort_by])
    return ResolvedWrite(rows, columns, layout, existing)


def _find_existing_table(
    target: WriteTarget, options: WriteOptions, replaces_layout: bool
) -> ExistingTable | None:
    if target.layout:
        return ExistingTable.from_manifest(
            target, finds_added_columns=options.add_columns and not replaces_layout
        )
    if options.mode in ("error", "replace"):
        return None
    return ExistingTable.adopt(target, options.mode, options.stated)


def _list_certain_columns(layout: Layout) -> pa.Schema:
    return pa.schema([column for column in layout.schema if column.name not in layout.guessed_types])


def _keep_guessed_columns_as_text(rows: Source, layout: Layout) -> Source:
    """The writer casts such a column's text, once it has seen that the guessed type does not change it."""
    if not isinstance(rows, Files):
        return rows
    names = [
        name
        for name in rows.inferred_types
        if has_column(layout.guessed_types, name) and rows.stored_schema.field(name).type == pa.string()
    ]
    return rows.with_types(dict.fromkeys(names, pa.string()) or None)


def _match_columns(
    source: pa.Schema, layout: Layout, stated_names: list[str], options: WriteOptions
) -> WrittenColumns:
    table, new_fields = layout.schema, list[str]()
    if options.add_columns:
        table, new_fields = _add_struct_fields(table, source)
    fills_missing = options.add_columns or options.has_delete_rows
    matched = match_to_table(source, table, stated_names, fills_fields=fills_missing)
    if not fills_missing:
        return WrittenColumns(matched)
    # A row that is written needs its partition values.
    never_filled = [] if options.has_delete_rows else layout.partition_by
    missing = [column for column in table if column.name not in (*matched.names, *never_filled)]
    new_columns = [name for name in matched.names if name not in table.names]
    return WrittenColumns(pa.schema([*matched, *missing], matched.metadata), new_columns, new_fields)


def _add_struct_fields(table: pa.Schema, source: pa.Schema) -> tuple[pa.Schema, list[str]]:
    """Return the table's columns with the struct fields that only the source has, and the paths of those."""
    columns, paths = [], []
    for column, position in zip(table, match_names(source.names, table.names), strict=True):
        if position is not None:
            source_type = source.field(position).type
            paths += list_unmatched_fields(source_type, column.type, column.name)
            column = column.with_type(with_new_fields(column.type, source_type))
        columns.append(column)
    return pa.schema(columns), paths


def _inherit_unstated(
    stated: StatedLayout, old: Layout, keys: list[str], names: list[str], replaces_layout: bool
) -> StatedLayout:
    """Take from the table whatever the caller has left out."""

    def inherit(old_names: list[str], in_other_roles: list[str]) -> list[str]:
        if not replaces_layout:
            return old_names
        # A table that is replaced keeps as much of its order and its folders as the new rows and options allow.
        return [
            name for name in old_names if has_column(names, name) and not has_column(in_other_roles, name)
        ]

    if stated.sort_by is None:
        stated = replace(stated, sort_by=inherit(old.sort_by, as_names(stated.partition_by)))
    if stated.partition_by is None:
        sort_names = [column.name for column in parse_sort_by(stated.sort_by)]
        stated = replace(stated, partition_by=inherit(old.partition_by, [*keys, *sort_names]))
    if stated.num_buckets is None:
        stated = replace(stated, num_buckets=old.num_buckets)
    return stated


def _continue_layout(layout: Layout, old: Layout, stated_names: list[str], replaces_layout: bool) -> Layout:
    """Give a write's layout the table's order of columns, and note the types that are still only a guess."""
    guessed = [
        name
        for name in old.guessed_types
        if name in layout.partition_by
        and layout.columns[name] == old.columns[name]
        and not has_column(stated_names, name)
    ]
    if replaces_layout:
        return replace(layout, guessed_types=guessed)
    in_files = [name for name in old.columns if name in layout.columns and name not in layout.partition_by]
    columns = {name: layout.columns[name] for name in in_files} | layout.columns
    return replace(layout, columns=columns, guessed_types=guessed)


def _note_types_guessed_by_source(layout: Layout, rows: Source) -> Layout:
    """A source's column may be an integer only because the names of the source's own folders look so."""
    guessed = set(layout.guessed_types)
    if isinstance(rows, Files) and rows.files:
        for name in folder_values(rows.files[0].name):
            if name in rows.inferred_types and pa.types.is_integer(rows.schema.field(name).type):
                guessed.add(name)
    return replace(layout, guessed_types=[name for name in layout.partition_by if name in guessed])


def _check_named_folder(target: WriteTarget) -> None:
    """Spark's overwrite of a partition would leave a folder of another spelling beside its own."""
    if not target.layout or not target.prefix:
        return
    schema, canonical_texts = target.layout.schema, target.layout.parse_partition(target.prefix)
    for (name, text), canonical in zip(folder_values(target.prefix).items(), canonical_texts, strict=True):
        is_float = pa.types.is_floating(schema.types[find_column(schema.names, name)])
        if is_float and text != canonical and not target.folder.is_folder():
            raise ValueError(
                f"Spark names the folder of that value {folder_name(name, canonical)}; write to that one"
            )


def _check_partition_columns(layout: Layout, mode: WriteMode, target: WriteTarget) -> None:
    if mode == "overwrite_partitions" and not (layout.partition_by or target.prefix):
        raise ValueError(
            f"{target.named} has no partition columns, so there are no partitions to overwrite; give mode='overwrite'"
        )
    old = target.layout
    for name in layout.partition_by:
        was_timestamp = old is not None and name in old.partition_by and old.columns[name] == "timestamp"
        if layout.columns[name] == "timestamp" and not was_timestamp:
            raise TypeError(
                f"Spark names the folders of timestamp {name!r} in each session's time zone, so its own could not be sure to match "
                "ours; partition by a date, a timestamp_ntz or a string"
            )
