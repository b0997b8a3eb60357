"""Prepares rows for an Iceberg table, and says what each write mode removes from it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import pyarrow as pa
from pyiceberg.manifest import FileFormat
from pyiceberg.schema import sanitize_column_names

from fastpart._arrow.batches import Batches, cast_batches
from fastpart._runtime.budget import Budget
from fastpart.io.formats.parquet.passthrough import mark_passthrough
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.scan.files import Files
from fastpart.io.sink import Sink
from fastpart.keys.names import SortColumn, match_names
from fastpart.keys.nested import make_fields_nullable
from fastpart.layouts.conforming import cast_to_stored_type
from fastpart.layouts.iceberg import removals
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.data_writer import DataFileWriter
from fastpart.layouts.iceberg.layout import IcebergLayout, arrow_schema, list_columns_in_sparks_order
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.iceberg.reading import SnapshotFiles
from fastpart.layouts.iceberg.transaction import IcebergTransaction
from fastpart.layouts.writing import (
    Distribution,
    TableAfterWrite,
    TableWriter,
    WriteOptions,
)

_DEFAULT_TARGET_FILE_BYTES = 512 << 20  # Iceberg's own default.
# Small row groups make look-ups quick. These are larger than a folder's, since their metrics are added up in Python.
_LOOKUP_ROW_GROUP_BYTES = 4 << 20
_CODECS = {"uncompressed": "none", **{name: name for name in ("zstd", "snappy", "gzip", "brotli", "lz4")}}


class IcebergWriter(TableWriter):
    """One write to an Iceberg table. It keeps nothing of the files that are written. A pickled one can only prepare rows."""

    def __init__(
        self,
        table: Any,
        commit: SnapshotCommit,
        options: WriteOptions,
        source_columns: Sequence[str] = (),
        passed_through: Sequence[pa.Field] = (),
    ) -> None:
        metadata = commit.metadata
        self._table, self._commit, self._placement = table, commit, RowPlacement(metadata)
        self._mode, self._source_columns = options.mode, source_columns
        self._snapshots_read: list[Any] = []
        self._layout = IcebergLayout.of(metadata)
        # Nested fields become required only in the files, since rows on their way may have a null under a null struct.
        schema = pa.schema(
            column.with_type(make_fields_nullable(column.type)) for column in arrow_schema(metadata.schema())
        )
        if options.has_delete_rows:
            schema = pa.schema(column.with_nullable(True) for column in schema)
        file_schema = arrow_schema(sanitize_column_names(metadata.schema()), with_ids=True)
        for column in passed_through:
            position = schema.names.index(column.name)
            schema = schema.set(position, schema.field(position).with_type(column.type))
            file_schema = file_schema.set(
                position, mark_passthrough(file_schema.field(position), column.type)
            )
        self._schema, self._file_schema = schema, file_schema
        self._sink = self._make_sink(metadata, options)

    def __getstate__(self) -> dict[str, Any]:
        """A catalog need not pickle, and only the client commits."""
        return {"_schema": self._schema, "_placement": self._placement}

    @staticmethod
    def check_can_write(commit: SnapshotCommit, options: WriteOptions) -> None:
        """Refuse a table whose files cannot be written as it asks, or that the mode may not touch."""
        metadata = commit.metadata
        if metadata.format_version > 2:
            raise NotImplementedError(
                f"the table has Iceberg format {metadata.format_version}, and only 1 and 2 can be written"
            )
        file_format = metadata.properties.get("write.format.default", "parquet")
        if file_format.upper() != FileFormat.PARQUET.name:
            raise NotImplementedError(
                f"the table asks for {file_format} files, and only Parquet can be written"
            )
        _choose_codec(metadata, options.compression)
        if options.mode == "error":
            removals.refuse_any_rows(commit.name, commit.list_files(metadata.current_snapshot()))
        elif options.mode == "overwrite_partitions":
            removals.PartitionOverwrite(commit.name, metadata)

    def _make_sink(self, metadata: Any, options: WriteOptions) -> Sink:
        names_in_files = dict(zip(self._schema.names, self._file_schema.names, strict=True))
        is_sorted_by_key = bool(self._layout.by) and self._layout.sort_by[:1] == self._layout.by
        parquet = ParquetOptions(
            sorted_by=tuple(
                SortColumn(names_in_files[name]) for name in list_columns_in_sparks_order(metadata)
            ),
            keeps_arrow_types=False,
            small_group_bytes=_LOOKUP_ROW_GROUP_BYTES if is_sorted_by_key else None,
            delta_encoding=bool(options.delta_encoding),
        )
        table_limit = int(metadata.properties.get("write.target-file-size-bytes", _DEFAULT_TARGET_FILE_BYTES))
        codec = _choose_codec(metadata, options.compression)
        return Sink(
            "parquet", codec, options.budget.row_group_bytes, options.max_file_bytes or table_limit, parquet
        )

    def prepare_rows(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        for batch in cast_batches(map(self._arrange_columns, batches), self._schema, cast_to_stored_type):
            yield self._placement.add_columns(batch)

    def _arrange_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        positions = match_names(batch.schema.names, self._schema.names)
        columns = [
            pa.nulls(len(batch)) if position is None else batch.column(position) for position in positions
        ]
        return pa.RecordBatch.from_arrays(columns, self._schema.names)

    @property
    def prepared_schema(self) -> pa.Schema:
        """Finding it also tries every transform."""
        empty = pa.RecordBatch.from_arrays(
            [pa.nulls(0, column.type) for column in self._schema], schema=self._schema
        )
        return next(self.prepare_rows([empty])).schema

    @property
    def distribution(self) -> Distribution:
        return self._placement.distribution

    @property
    def replaces_all_rows(self) -> bool:
        return self._mode == "overwrite"

    @property
    def writes_empty_partitions(self) -> bool:
        return False

    def with_inputs(self, inputs: Sequence[Files]) -> Self:
        table_uuid = self._commit.metadata.table_uuid
        own_inputs = [
            files for files in inputs if isinstance(files, SnapshotFiles) and files.table_uuid == table_uuid
        ]
        for schema_id in {files.schema_id for files in own_inputs}:
            self._commit.check_columns_read(schema_id, self._source_columns)
        by_id = {files.snapshot and files.snapshot.snapshot_id: files.snapshot for files in own_inputs}
        self._snapshots_read = list(by_id.values())
        return self

    def describe_table(self) -> TableAfterWrite:
        location = self._table.location()
        return TableAfterWrite(
            path=location,
            location=location,
            layout=self._layout,
            added_columns=self._commit.list_added_columns(),
        )

    def begin(self, budget: Budget) -> IcebergTransaction:
        file_writer = DataFileWriter(
            self._table.io, self._commit.metadata, self._placement, self._file_schema, self._sink
        )
        transaction = IcebergTransaction(self._table.io, self._commit, file_writer)
        if self._mode != "append":
            transaction.choose_removed = self._choose_removed
        return transaction

    def _choose_removed(self, added: list[Any], live: removals.FilesByPath) -> list[Any]:
        commit = self._commit
        if self._mode == "error":
            return removals.refuse_any_rows(commit.name, live)
        states_read = list(map(commit.list_files, self._snapshots_read))
        if self._mode == "overwrite_partitions":
            return removals.PartitionOverwrite(commit.name, commit.metadata).choose_removed(
                added, states_read, live
            )
        if states_read:
            return removals.choose_files_read(commit.name, states_read, live)
        return removals.select_data_files(live)


def _choose_codec(metadata: Any, compression: str | None) -> str:
    table_codec = metadata.properties.get("write.parquet.compression-codec", "zstd").lower()
    codec = compression or _CODECS.get(table_codec)
    if codec is None:
        raise NotImplementedError(f"the table asks for the codec {table_codec}, which cannot be written")
    return codec
