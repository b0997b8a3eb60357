"""The table interface for an Iceberg table."""

from typing import Any, NoReturn

import pyarrow as pa

from fastpart._sizes import MAX_SIZE
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import Source
from fastpart.io.storage.location import Location
from fastpart.keys import Types
from fastpart.keys.names import match_names
from fastpart.keys.nested import make_fields_nullable
from fastpart.keys.types import (
    contains_type,
    find_duplicate_name,
    list_unmatched_fields,
    plain_type,
    to_spark_type,
    with_new_fields,
)
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.changing import TableEditor
from fastpart.layouts.compacting import CompactionOptions, FileMerger
from fastpart.layouts.conforming import (
    can_cast_implicitly,
    key_types_by_name,
    match_to_table,
    open_source_for_table,
    select_stored_columns,
    use_passthrough_columns,
)
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.compaction import IcebergMerger
from fastpart.layouts.iceberg.layout import IcebergLayout, arrow_schema
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.iceberg.reading import group_by_bucket, list_data_files
from fastpart.layouts.iceberg.rewriting import IcebergEditor
from fastpart.layouts.iceberg.verifying import list_files_to_verify
from fastpart.layouts.iceberg.writing import IcebergWriter
from fastpart.layouts.table import OpenedTable, TableHandle
from fastpart.layouts.verifying import TableToVerify
from fastpart.layouts.writing import PreparedWrite, WriteOptions


class IcebergTable(TableHandle):
    """A PyIceberg table object. It is read at the snapshot that the object is at, and a write brings the object up to date."""

    needs_ddl = False

    def __init__(self, table: Any, filesystem: Any) -> None:
        self._table, self.filesystem = table, filesystem

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None. A catalog has connections and credentials, which must not travel with an open table."""
        return type(None), ()

    def open(self, stated: StatedLayout) -> OpenedTable:
        layout = IcebergLayout.of(self._table.metadata)
        layout.check_stated(stated)
        return OpenedTable(layout, self._table.location(), self._list_by_bucket(), self)

    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        if types is not None or not keeps_buckets:
            raise ValueError("an Iceberg table gives its own partitions and types; read it with no options")
        return self._list_by_bucket()

    def _list_by_bucket(self) -> BucketedFiles:
        return group_by_bucket(list_data_files(self._table), self._table.metadata)

    def prepare_write(self, source: Any, options: WriteOptions) -> PreparedWrite:
        commit = self._begin_commit(options)
        rows, matched = self._open_source(source, commit, options)
        table_schema, placement = arrow_schema(commit.metadata.schema()), RowPlacement(commit.metadata)
        # Nested fields have ids in the files, which a column that is passed through would lose.
        needed_plain = placement.source_columns | {
            column.name for column in table_schema if column.type.num_fields
        }
        rows, passed_through = use_passthrough_columns(
            rows, list(map(table_schema.field, matched.names)), needed_plain
        )
        return PreparedWrite(
            rows, IcebergWriter(self._table, commit, options, matched.names, list(passed_through.values()))
        )

    def prepare_change(self, source: Any, options: WriteOptions) -> TableEditor:
        commit = self._begin_commit(options)
        rows = None if source is None else self._open_source(source, commit, options)[0]
        return IcebergEditor(self._table, commit, rows, IcebergWriter(self._table, commit, options))

    def _begin_commit(self, options: WriteOptions, *, is_compaction: bool = False) -> SnapshotCommit:
        is_given = {
            "partition_by=": options.stated.partition_by,
            "write_empty=": options.write_empty,
            "filesystem=": self.filesystem,
            "mode='replace'": options.mode == "replace",
        }
        _refuse_options(is_given)
        commit = SnapshotCommit(self._table, is_compaction=is_compaction)
        IcebergWriter.check_can_write(commit, options)
        IcebergLayout.of(commit.metadata).check_stated(options.stated)
        return commit

    def _open_source(
        self, source: Any, commit: SnapshotCommit, options: WriteOptions
    ) -> tuple[Source, pa.Schema]:
        """Return the source, and its stored columns in the table's spelling. The commit learns of any that are new."""
        table_schema, by = arrow_schema(commit.metadata.schema()), IcebergLayout.of(commit.metadata).by
        rows = open_source_for_table(
            source, table_schema, by, key_types_by_name(options.stated.types, by), options.reading, None
        )
        stored = select_stored_columns(rows.schema, table_schema.names, options.control_columns)
        if options.add_columns and (grown := _grow_schema(table_schema, stored)) is not None:
            commit.add_columns(grown)
            table_schema = arrow_schema(commit.metadata.schema())
        matched = match_to_table(stored, table_schema, (), fills_fields=True)
        _check_columns(matched, table_schema, allows_missing=options.has_delete_rows)
        return rows, matched

    def list_files_to_verify(self, stated: StatedLayout) -> TableToVerify:
        layout = IcebergLayout.of(self._table.metadata)
        layout.check_stated(stated)
        return list_files_to_verify(self._table, layout)

    def prepare_compaction(self, options: CompactionOptions) -> FileMerger[Any]:
        is_given = {
            "out=": options.out is not None,
            "sort_by=": options.sort_by is not None,
            "bucketed=False": options.bucketed is False,
            "scheme=": options.scheme not in (None, "iceberg"),
        }
        _refuse_options(is_given)
        writing = WriteOptions(
            budget=options.budget,
            compression=options.compression,
            delta_encoding=options.delta_encoding,
            max_file_bytes=MAX_SIZE,
        )
        commit = self._begin_commit(writing, is_compaction=True)
        return IcebergMerger(self._table, commit, IcebergWriter(self._table, commit, writing), options.budget)

    def would_read(self, file: Location) -> bool:
        return False  # Its readers take only the files that its manifests list.


def _refuse_options(is_given: dict[str, Any]) -> None:
    for option, value in is_given.items():
        if value:
            raise NotImplementedError(f"{option} does not go with an Iceberg table")


def _grow_schema(table: pa.Schema, source: pa.Schema) -> pa.Schema | None:
    """Return the columns that are new or gain struct fields, in the types that Spark gives them; or None if none do."""
    grown = []
    for column, position in zip(source, match_names(table.names, source.names), strict=True):
        old = None if position is None else table.field(position)
        if old is not None and not list_unmatched_fields(column.type, old.type, old.name):
            continue
        if contains_type(column.type, pa.types.is_null):
            raise TypeError(
                f"the new column {column.name!r} has only nulls, and so no type; give it one with types="
            )
        data_type = make_fields_nullable(plain_type(column.type, to_spark_type))
        grown.append(
            pa.field(column.name, data_type)
            if old is None
            else old.with_type(with_new_fields(old.type, data_type))
        )
    if repeated := find_duplicate_name(source.names, source.types):
        raise ValueError(
            f"each column and struct field needs a name of its own, whatever the letter case; {repeated!r} is not one"
        )
    return pa.schema(grown) if grown else None


def _check_columns(source: pa.Schema, table: pa.Schema, *, allows_missing: bool) -> None:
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
        if not column.nullable and column.name not in source.names and not allows_missing:
            raise ValueError(f"the source lacks the table's required column {column.name!r}")


def _refuse_new_column(name: str) -> NoReturn:
    raise ValueError(
        f"the table has no column for the source's {name!r}; give add_columns=True, or leave it out"
    )
