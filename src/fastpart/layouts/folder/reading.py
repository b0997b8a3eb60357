"""Finds a bucketed folder's files, columns and buckets: through its manifest, or through what its DDL says."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from fastpart.errors import BrokenTableError
from fastpart.io.options import ReadOptions
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.files import Files, files_with_known_schema, open_snapshots
from fastpart.io.scan.fragments import Fragment
from fastpart.io.scan.inferred_types import check_keys
from fastpart.io.scan.snapshots import Snapshot
from fastpart.keys import Types
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import as_names, find_column, has_column, resolve_names
from fastpart.keys.types import VARCHAR, list_unmatched_fields, with_new_fields
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.registry import SPARK, get_layout_class
from fastpart.layouts.row_checks import BucketSpec


def group_by_bucket(layout: Layout, files: Files) -> BucketedFiles:
    buckets: list[list[Fragment]] = [[] for _ in range(layout.num_buckets)]
    checked_folders = set()
    for fragment in files.files:
        folder, _, file_name = fragment.name.rpartition("/")
        bucket = layout.parse_bucket(file_name)
        if bucket is None or bucket >= layout.num_buckets:
            raise BrokenTableError(
                f"{fragment.file} is not named for any of the table's {layout.num_buckets} buckets"
            )
        if folder not in checked_folders and not layout.is_in_partition_folder(fragment.name):
            raise BrokenTableError(f"{fragment.file} does not lie in the table's partition folders")
        checked_folders.add(folder)
        buckets[bucket].append(fragment)
    spec = BucketSpec(layout.partitioner, tuple(layout.by), tuple(layout.sort_by), layout.key_types)
    return BucketedFiles(files, spec, buckets)


def open_all_files(snapshot: Snapshot, layout: Layout) -> Files:
    """Read every file's footer, to find the columns that other programs have added beside the layout's."""
    if not any(snapshot.files.values()):
        return files_with_known_schema(snapshot, layout.schema)
    files = open_snapshots([snapshot], ReadOptions("parquet"))
    undeclared = {field.name: field for field in _list_undeclared_fields(layout, files.schema)}
    declared = [undeclared.pop(field.name, field) for field in layout.schema]
    num_in_files = len(layout.columns) - len(layout.partition_by)
    fields = [*declared[:num_in_files], *undeclared.values(), *declared[num_in_files:]]
    return files.with_table_schema(pa.schema(fields, files.schema.metadata))


def find_undeclared_columns(
    layout: Layout, files: Files, *, skips_unsupported: bool = False
) -> dict[str, str]:
    """Return the columns in which a table's files have more than its layout, with the names of their types.

    A column whose Parquet type Arrow lacks is refused, unless ``skips_unsupported`` is set.
    """
    fields = _list_undeclared_fields(layout, files.schema)
    if skips_unsupported:
        opaque = {name for fragment in files.files for name in fragment.metadata.logical_types.unsupported}
        fields = [field for field in fields if field.name not in opaque]
    refuse_unsupported_columns(files, [field.name for field in fields])
    return {
        field.name: layout.format_type(field.type) for field in layout.to_stored_schema(pa.schema(fields))
    }


def _list_undeclared_fields(layout: Layout, found: pa.Schema) -> list[pa.Field]:
    """Return the columns that a layout lacks, and those of its own that need more struct fields, with these added."""
    declared_schema, fields = layout.schema, []
    for field in found:
        if not has_column(declared_schema.names, field.name):
            fields.append(field)
            continue
        declared = declared_schema.field(find_column(declared_schema.names, field.name))
        if list_unmatched_fields(field.type, declared.type, field.name):
            fields.append(declared.with_type(with_new_fields(declared.type, field.type)))
    return fields


def refuse_unsupported_columns(files: Files, names: Sequence[str]) -> None:
    for fragment in files.files:
        for name, parquet_type in fragment.metadata.logical_types.unsupported.items():
            if has_column(names, name) and not pa.types.is_duration(
                fragment.metadata.schema.field(name).type
            ):
                raise TypeError(
                    f"column {name!r} of {fragment.file} is {parquet_type}, which a manifest cannot describe"
                )


def infer_layout(snapshot: Snapshot, stated: StatedLayout) -> tuple[Layout, Files]:
    """Return the layout of a table that has no manifest: its buckets as the caller states them, and its files' columns."""
    assert stated.num_buckets is not None
    scheme, by = stated.scheme or SPARK, as_names(stated.by)
    layout_class = get_layout_class(scheme)
    files = open_snapshots([snapshot], ReadOptions("parquet"), by, stated.types)
    files = files.with_table_schema(layout_class.to_stored_schema(files.schema))
    layout = layout_class.for_schema(
        files.schema,
        by=by,
        num_buckets=stated.num_buckets,
        sort_by=stated.sort_by,
        partition_by=resolve_names(files.schema.names, list(folder_values(files.files[0].name))),
        scheme=scheme,
    )
    if scheme == "hive-v1":  # It hashes a varchar unlike a string, and only the caller can tell them apart.
        varchars = _find_varchar_keys(stated.types, files.schema.names, layout.by)
        layout = replace(layout, columns=layout.columns | varchars)
        still_inferred = {
            name: checks for name, checks in files.inferred_types.items() if name not in varchars
        }
        files = replace(files, inferred_types=still_inferred)
    check_keys(files, layout.by, None, layout.partitioner)
    return layout, replace(files, keys=())


def _find_varchar_keys(types: Types, names: list[str], by: list[str]) -> dict[str, str]:
    return {
        name: given.lower()
        for name, given in zip(names, types_in_order(types, names, by), strict=True)
        if name in by and isinstance(given, str) and VARCHAR.fullmatch(given)
    }
