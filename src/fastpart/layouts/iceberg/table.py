"""The table interface for an Iceberg table."""

from typing import Any, NoReturn

import pyarrow as pa

from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.storage.location import Location
from fastpart.keys import Types
from fastpart.keys.types import list_unmatched_fields
from fastpart.layouts.compacting import CompactionOptions
from fastpart.layouts.conforming import (
    can_cast_implicitly,
    key_types_by_name,
    match_to_table,
    open_source_for_table,
    use_passthrough_columns,
)
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.layout import IcebergLayout, arrow_schema
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.iceberg.reading import list_files_by_bucket
from fastpart.layouts.iceberg.verifying import list_files_to_verify
from fastpart.layouts.iceberg.writing import IcebergWriter
from fastpart.layouts.table import BucketedFiles, OpenedTable, TableHandle
from fastpart.layouts.verifying import TableToVerify
from fastpart.layouts.writing import PreparedWrite, WriteOptions


class IcebergTable(TableHandle):
    """A PyIceberg table object. It is read at the snapshot that the object is at, and a write brings the object up to date."""

    needs_ddl = False

    def __init__(self, table: Any, filesystem: Any) -> None:
        self._table, self._filesystem = table, filesystem

    def open(self, stated: StatedLayout) -> OpenedTable:
        layout = IcebergLayout.of(self._table.metadata)
        layout.check_stated(stated)
        return OpenedTable(layout, self._table.location(), list_files_by_bucket(self._table))

    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        if types is not None or not keeps_buckets:
            raise ValueError("an Iceberg table gives its own partitions and types; read it with no options")
        return list_files_by_bucket(self._table)

    def prepare_write(self, source: Any, options: WriteOptions) -> PreparedWrite:
        self._refuse_unsupported(options)
        commit = SnapshotCommit(self._table, options.mode)
        metadata = commit.metadata
        IcebergWriter.check_can_write(metadata, options)
        layout, placement = IcebergLayout.of(metadata), RowPlacement(metadata)
        layout.check_stated(options.stated)
        commit.check_mode(metadata)

        table_schema = arrow_schema(metadata.schema())
        stated_types = key_types_by_name(options.stated.types, layout.by)
        rows = open_source_for_table(source, table_schema, layout.by, stated_types, options.reading, None)
        matched = match_to_table(rows.schema, table_schema, (), fills_fields=True)
        _check_columns(matched, table_schema)
        # Nested fields have ids in the files, which a column that is passed through would lose.
        needed_plain = placement.source_columns | {
            column.name for column in table_schema if column.type.num_fields
        }
        rows, passed_through = use_passthrough_columns(
            rows, list(map(table_schema.field, matched.names)), needed_plain
        )
        writer = IcebergWriter(
            self._table, commit, placement, options, matched.names, list(passed_through.values())
        )
        return PreparedWrite(rows, writer)

    def _refuse_unsupported(self, options: WriteOptions) -> None:
        is_given = {
            "partition_by=": options.stated.partition_by,
            "add_columns=": options.add_columns,
            "write_empty=": options.write_empty,
            "engine=": options.is_on_cluster,
            "filesystem=": self._filesystem,
            f"mode={options.mode!r}": options.mode in ("overwrite_partitions", "replace"),
        }
        for option, value in is_given.items():
            if value:
                raise NotImplementedError(f"{option} does not go with an Iceberg table")

    def list_files_to_verify(self, stated: StatedLayout) -> TableToVerify:
        layout = IcebergLayout.of(self._table.metadata)
        layout.check_stated(stated)
        return list_files_to_verify(self._table, layout)

    def prepare_compaction(self, options: CompactionOptions) -> NoReturn:
        raise NotImplementedError(
            "compaction of an Iceberg table is not supported; use its engine's rewrite_data_files or OPTIMIZE"
        )

    def would_read(self, file: Location) -> bool:
        return False  # Its readers take only the files that its manifests list.


def _check_columns(source: pa.Schema, table: pa.Schema) -> None:
    if not source.names:
        raise ValueError("the source has no columns, as when a file has no bytes or no header")
    for column in source:
        if column.name not in table.names or source.names.count(column.name) > 1:
            _refuse_new_column(column.name)
        table_type = table.field(column.name).type
        if new_fields := list_unmatched_fields(column.type, table_type, column.name):
            _refuse_new_column(new_fields[0])
        if not can_cast_implicitly(column.type, table_type, fills_fields=True):
            raise ValueError(
                f"column {column.name!r} is {table_type} in the table but {column.type} here; if that is meant, say so with types="
            )
    for column in table:
        if not column.nullable and column.name not in source.names:
            raise ValueError(f"the source lacks the table's required column {column.name!r}")


def _refuse_new_column(name: str) -> NoReturn:
    raise ValueError(
        f"the table has no column for the source's {name!r}; add it with PyIceberg's update_schema, or leave it out"
    )
