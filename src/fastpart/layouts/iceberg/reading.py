"""One snapshot of an Iceberg table, as files by bucket."""

from dataclasses import dataclass
from typing import Any

from pyiceberg.manifest import FileFormat

from fastpart.errors import BrokenTableError
from fastpart.io.formats.base import UNOPENED
from fastpart.io.options import CsvOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.layouts.iceberg.data_file import DataFile, TableColumns
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import (
    IcebergLayout,
    arrow_schema,
    bucket_field,
    list_columns_in_sparks_order,
)
from fastpart.layouts.row_checks import BucketSpec
from fastpart.layouts.stored import StoredTable
from fastpart.partitioners import IcebergPartitioner


@dataclass(frozen=True, kw_only=True, repr=False)
class SnapshotFiles(Files):
    """All the data files of one snapshot. A write to the same table tells by them what its rows were computed from."""

    files: tuple[DataFile, ...]
    table_uuid: Any
    schema_id: int
    snapshot: Any  # None if the table has none yet.


def data_files(table: Any) -> SnapshotFiles:
    """List the snapshot that the table object is at. No data file is opened."""
    metadata, csv, files = table.metadata, CsvOptions(), []
    schema, columns = arrow_schema(metadata.schema()), TableColumns.of(metadata, table.io)
    for task in sorted(table.scan().plan_files(), key=lambda task: task.file.file_path):
        entry = task.file
        if entry.file_format != FileFormat.PARQUET:
            raise NotImplementedError(
                f"{entry.file_path} is {entry.file_format.name}, and only Parquet is read"
            )
        place = locate_file(table.io, entry.file_path)
        # Its name has no folders, since values come from the metadata and never from a path.
        files.append(
            DataFile(
                place,
                place.name,
                "parquet",
                entry.file_size_in_bytes,
                UNOPENED,
                schema,
                csv,
                entry=entry,
                delete_files=tuple(task.delete_files),
                table=columns,
            )
        )
    return SnapshotFiles(
        schema=schema,
        format="parquet",
        files=tuple(files),
        stored_schema=schema,
        folders=(),
        table_uuid=metadata.table_uuid,
        schema_id=metadata.current_schema_id,
        snapshot=metadata.current_snapshot(),
    )


def stored_table(table: Any) -> tuple[IcebergLayout, StoredTable]:
    """The buckets and the order are claimed only if every file is under them."""
    metadata, layout, files = table.metadata, IcebergLayout.of(table.metadata), data_files(table)
    bucket, places = bucket_field(metadata.spec(), metadata.schema()), {}
    for number, spec in metadata.specs().items():
        alike = [
            bucket and (each.source_id, each.transform) == (bucket.source_id, bucket.transform)
            for each in spec.fields
        ]
        if any(alike):
            places[number] = alike.index(True)
    entries = [file.entry for file in files.files]
    if not bucket or any(entry.spec_id not in places for entry in entries):
        return layout, StoredTable(files, None, [[file] for file in files.files])
    buckets: list[list[Fragment]] = [[] for _ in range(layout.num_buckets + 1)]
    for file, entry in zip(files.files, entries, strict=True):
        if (
            number := entry.partition[places[entry.spec_id]]
        ) is not None and not 0 <= number < layout.num_buckets:
            raise BrokenTableError(f"{file.file} is listed under bucket {number} of {layout.num_buckets}")
        buckets[-1 if number is None else number].append(file)
    is_sorted = all(entry.sort_order_id == metadata.default_sort_order_id for entry in entries)
    claim = BucketSpec(
        IcebergPartitioner(layout.num_buckets, unplaced=-1),
        tuple(layout.by),
        tuple(list_columns_in_sparks_order(metadata)) if is_sorted else (),
    )
    return layout, StoredTable(files, claim, buckets)
