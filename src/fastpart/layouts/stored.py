"""A bucketed table's files, by bucket: found through its manifest, or through what its DDL says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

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
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column
from fastpart.keys.types import VARCHAR, list_unmatched_fields, with_new_fields
from fastpart.layouts import Layout, layout_of
from fastpart.layouts.row_checks import BucketSpec


@dataclass(frozen=True)
class StoredTable:
    files: Files
    claim: BucketSpec | None  # None if its files are not all in one layout; each is then a group of its own.
    buckets: list[list[Fragment]]

    @classmethod
    def of(cls, layout: Layout, files: Files) -> Self:
        buckets: list[list[Fragment]] = [[] for _ in range(layout.num_buckets)]
        folders = [name.lower() for name in layout.partition_by]
        for file in files.files:
            bucket = layout.bucket_of(file.file.name)
            if bucket is None or bucket >= layout.num_buckets:
                raise BrokenTableError(
                    f"{file.file} is not named for any of the table's {layout.num_buckets} buckets"
                )
            if (
                file.name.count("/") != len(folders)
                or list(map(str.lower, folder_values(file.name))) != folders
            ):
                raise BrokenTableError(f"{file.file} does not lie in the table's partition folders")
            buckets[bucket].append(file)
        return cls(
            files,
            BucketSpec(layout.partitioner, tuple(layout.by), tuple(layout.sort_by), layout.key_types),
            buckets,
        )

    @classmethod
    def listed(cls, layout: Layout, snapshot: Snapshot) -> Self:
        """Go by a manifest, and open no file."""
        return cls.of(layout, files_with_known_schema(snapshot, layout.schema))


def table_in(snapshots: list[Snapshot], reading: ReadOptions, types: Types) -> StoredTable | None:
    """Return the table that a source is, if a manifest says so and ``types`` leave its key and its order alone."""
    snapshot = snapshots[0]
    if (
        len(snapshots) > 1
        or not snapshot.is_folder
        or reading.format not in (None, "parquet")
        or not (layout := layout_of(snapshot))
    ):
        return None
    if types is None:
        return StoredTable.listed(layout, snapshot)
    files, own = inspected(snapshot, layout).with_types(types), layout.schema
    is_kept = all(
        files.schema.field(name).type == own.field(name).type for name in (*layout.by, *layout.sort_by)
    )
    return StoredTable.of(layout, files) if is_kept else None


def inspected(
    snapshot: Snapshot, layout: Layout | None, types: Types = None, keys: Sequence[str] = ()
) -> Files:
    """Open every file of a table, to find the columns that other programs have added too."""
    if layout and not any(snapshot.files.values()):
        return files_with_known_schema(snapshot, layout.schema)
    files = open_snapshots([snapshot], ReadOptions("parquet"), keys, types)
    if layout:
        beyond = {each.name: each for each in _fields_beyond(layout, files.schema)}
        known = [beyond.pop(each.name, each) for each in layout.schema]
        at = len(layout.columns) - len(layout.partition_by)
        files = files.under(pa.schema([*known[:at], *beyond.values(), *known[at:]], files.schema.metadata))
    return files


def _fields_beyond(layout: Layout, found: pa.Schema) -> list[pa.Field]:
    """Return the columns that a layout lacks, and those of its own that need more struct fields, with these added."""
    known, fields = layout.schema, []
    for each in found:
        if not has_column(known.names, each.name):
            fields.append(each)
        elif list_unmatched_fields(
            each.type, (own := known.field(find_column(known.names, each.name))).type, each.name
        ):
            fields.append(own.with_type(with_new_fields(own.type, each.type)))
    return fields


def columns_beyond(layout: Layout, files: Files, *, skips_opaque: bool = False) -> dict[str, str]:
    """Return the columns in which a table's files have more than its layout, with the names of their types."""
    others = _fields_beyond(layout, files.schema)
    if skips_opaque:
        others = [
            each
            for each in others
            if not any(each.name in file.contents.meaning.opaque for file in files.files)
        ]
    _refuse_opaque(files, [each.name for each in others])
    return {each.name: layout.type_name(each.type) for each in layout.stored_schema(pa.schema(others))}


def _refuse_opaque(files: Files, names: list[str]) -> None:
    for file in files.files:
        for name, kind in file.contents.meaning.opaque.items():
            if has_column(names, name) and not pa.types.is_duration(file.contents.schema.field(name).type):
                raise TypeError(f"column {name!r} of {file.file} is {kind}, which a manifest cannot describe")


def described(
    kind: type[Layout],
    snapshot: Snapshot,
    by: Names,
    num_buckets: int,
    sort_by: SortBy | None,
    scheme: str,
    types: Types,
    is_whole: bool = False,
) -> tuple[Layout, Files]:
    """Return the layout of a table that has no manifest: what the caller says of it, and what its files do.

    If it ``is_whole``, it must also be true of columns that fastpart cannot read.
    """
    files = inspected(snapshot, None, types, as_names(by))
    files = files.under(kind.stored_schema(files.schema))
    folders = [
        files.schema.names[find_column(files.schema.names, name)]
        for name in folder_values(files.files[0].name)
    ]
    layout = kind.plan(files.schema, by, num_buckets, sort_by, folders, scheme)
    given = dict(zip(files.schema.names, types_in_order(types, files.schema.names, layout.by), strict=True))
    varchars = {
        name: own.lower()
        for name in layout.by
        if isinstance(own := given[name], str) and VARCHAR.fullmatch(own)
    }
    if scheme == "hive-v1" and varchars:
        layout = replace(layout, columns=layout.columns | varchars)
        files = replace(
            files,
            inferred_types={
                name: each for name, each in files.inferred_types.items() if name not in varchars
            },
        )
    check_keys(files, layout.by, None, layout.partitioner)
    if is_whole:
        _refuse_opaque(files, files.schema.names)
    return layout, replace(files, keys=())
