"""One snapshot of an Iceberg table, as files by bucket."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pyiceberg.manifest import FileFormat
from pyiceberg.table import FileScanTask

from fastpart.errors import BrokenTableError
from fastpart.io.formats.access import UNOPENED
from fastpart.io.options import CsvOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.iceberg.data_file import DataFile, TableColumns
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import (
    arrow_schema,
    find_bucket_field,
    list_columns_in_sparks_order,
)
from fastpart.layouts.row_checks import BucketSpec
from fastpart.partitioners import IcebergPartitioner


@dataclass(frozen=True, kw_only=True, repr=False)
class SnapshotFiles(Files):
    """All the data files of one snapshot. A write to the same table tells by them what its rows were computed from."""

    files: tuple[DataFile, ...]
    table_uuid: Any
    schema_id: int
    snapshot: Any  # None if the table has none yet.


def list_data_files(table: Any) -> SnapshotFiles:
    """List the snapshot that the table object is at. No data file is opened."""
    return describe_data_files(table.scan().plan_files(), table.metadata, table.io)


def describe_data_files(tasks: Iterable[FileScanTask], metadata: Any, io: Any) -> SnapshotFiles:
    """Make a fragment of each of PyIceberg's scan tasks, under the current schema of ``metadata``."""
    schema, columns, csv = arrow_schema(metadata.schema()), TableColumns.of(metadata, io), CsvOptions()
    files = []
    for task in sorted(tasks, key=lambda task: task.file.file_path):
        entry = task.file
        if entry.file_format != FileFormat.PARQUET:
            raise NotImplementedError(
                f"{entry.file_path} is {entry.file_format.name}, and only Parquet is read"
            )
        location = locate_file(io, entry.file_path)
        # Its name has no folders, since values come from the metadata and never from a path.
        files.append(
            DataFile(
                location,
                location.name,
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


def group_by_bucket(files: SnapshotFiles, metadata: Any) -> BucketedFiles:
    """The buckets and the order are claimed only if every file was written under them."""
    bucket_field = find_bucket_field(metadata.spec(), metadata.schema())
    positions = _find_in_each_spec(bucket_field, metadata) if bucket_field else {}
    if not bucket_field or any(file.entry.spec_id not in positions for file in files.files):
        return BucketedFiles(files, None, [[file] for file in files.files])

    num_buckets = bucket_field.transform.num_buckets
    buckets: list[list[Fragment]] = [[] for _ in range(num_buckets + 1)]  # The last is for null keys.
    for file in files.files:
        bucket = file.entry.partition[positions[file.entry.spec_id]]
        if bucket is not None and not 0 <= bucket < num_buckets:
            raise BrokenTableError(f"{file.file} is listed under bucket {bucket} of {num_buckets}")
        buckets[num_buckets if bucket is None else bucket].append(file)
    is_sorted = all(file.entry.sort_order_id == metadata.default_sort_order_id for file in files.files)
    spec = BucketSpec(
        partitioner=IcebergPartitioner(num_buckets, unplaced=-1),
        keys=(metadata.schema().find_field(bucket_field.source_id).name,),
        order=tuple(list_columns_in_sparks_order(metadata)) if is_sorted else (),
    )
    return BucketedFiles(files, spec, buckets)


def _find_in_each_spec(wanted: Any, metadata: Any) -> dict[int, int]:
    """Return the position of a partition field in each of the table's specs that has it, by the spec's id."""
    positions: dict[int, int] = {}
    for spec_id, spec in metadata.specs().items():
        for position, field in enumerate(spec.fields):
            if (field.source_id, field.transform) == (wanted.source_id, wanted.transform):
                positions.setdefault(spec_id, position)
    return positions
