"""Writes an Iceberg table's data files, and makes their manifest entries."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from typing import Any, NoReturn, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionKey
from pyiceberg.schema import sanitize_column_names
from pyiceberg.table.locations import load_location_provider
from pyiceberg.typedef import Record

from fastpart._arrow.batches import Batches, cast_batches
from fastpart._runtime.budget import Budget
from fastpart.io.formats.parquet.passthrough import mark_passthrough
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import Source
from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.location import locate
from fastpart.keys.names import SortColumn, match_names
from fastpart.keys.nested import make_fields_nullable, with_exact_fields
from fastpart.layouts.conforming import cast_to_stored_type
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import IcebergLayout, arrow_schema, list_columns_in_sparks_order
from fastpart.layouts.iceberg.metrics import MetricsPlan
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.iceberg.reading import SnapshotFiles
from fastpart.layouts.writing import (
    Distribution,
    TableAfterWrite,
    TableWriter,
    Transaction,
    WriteOptions,
    WriteTask,
    WrittenFile,
)

_DEFAULT_TARGET_FILE_BYTES = 512 << 20  # Iceberg's own default.
# Small row groups make look-ups quick. These are larger than a folder's, since their metrics are added up in Python.
_LOOKUP_ROW_GROUP_BYTES = 4 << 20
_CODECS = {"uncompressed": "none", **{name: name for name in ("zstd", "snappy", "gzip", "brotli", "lz4")}}


class IcebergWriter(TableWriter):
    """One write to an Iceberg table. It runs only in this process, and keeps nothing of the files that are written."""

    def __init__(
        self,
        table: Any,
        commit: SnapshotCommit,
        placement: RowPlacement,
        options: WriteOptions,
        source_columns: list[str],
        passed_through: Sequence[pa.Field],
    ) -> None:
        self._table, self._commit, self._placement = table, commit, placement
        self._mode, self._source_columns = options.mode, source_columns
        self._snapshots_read: list[Any] = []
        metadata = commit.metadata
        self._layout = IcebergLayout.of(metadata)
        # Nested fields become required only in the files, since rows on their way may have a null under a null struct.
        schema = pa.schema(
            column.with_type(make_fields_nullable(column.type)) for column in arrow_schema(metadata.schema())
        )
        file_schema = arrow_schema(sanitize_column_names(metadata.schema()), with_ids=True)
        for column in passed_through:
            position = schema.names.index(column.name)
            schema = schema.set(position, schema.field(position).with_type(column.type))
            file_schema = file_schema.set(
                position, mark_passthrough(file_schema.field(position), column.type)
            )
        self._schema, self._file_schema = schema, file_schema
        self._sink = self._make_sink(metadata, options)

    @staticmethod
    def check_can_write(metadata: Any, options: WriteOptions) -> None:
        """Refuse a table whose files cannot be written as it asks."""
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
        return TableAfterWrite(
            path=self._table.location(), location=self._table.location(), layout=self._layout
        )

    @contextmanager
    def begin(self, budget: Budget) -> Iterator[Transaction]:
        transaction = _IcebergTransaction(
            self._table.io, self._commit, self._snapshots_read, self._placement, self._file_schema, self._sink
        )
        try:
            yield transaction
        except BaseException:
            if not self._commit.may_have_landed:
                transaction.delete_files()
            raise


class _IcebergTransaction(Transaction):
    """Holds the paths and the manifest entries of the files that it has written.

    Files are written straight to their final paths, since readers see only what a snapshot lists. After a failure they
    are deleted, unless the commit may have landed.
    """

    def __init__(
        self,
        io: Any,
        commit: SnapshotCommit,
        snapshots_read: list[Any],
        placement: RowPlacement,
        file_schema: pa.Schema,
        sink: Sink,
    ) -> None:
        self._io, self._commit, self._snapshots_read = io, commit, snapshots_read
        self._placement, self._file_schema, self._sink = placement, file_schema, sink
        self._metadata = metadata = commit.metadata
        self._locations = load_location_provider(metadata.location, metadata.properties)
        self._metrics = MetricsPlan(
            metadata.schema(), sanitize_column_names(metadata.schema()), metadata.properties
        )
        self._created_paths: list[str] = []
        self._entries: dict[str, Any] = {}

    @property
    def task(self) -> WriteTask:
        return self._write_task

    @property
    def spill_folder(self) -> None:
        return None

    def share_with_workers(self, rows: Source, budget: Budget) -> NoReturn:
        raise NotImplementedError("engine= does not go with an Iceberg table")

    def write_missing_files(self, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        return []  # The table's metadata has its schema.

    def commit(self, files: Sequence[WrittenFile]) -> None:
        paths = sorted(file.name for file in files)
        self._commit.commit([self._entries[path] for path in paths], self._snapshots_read)

    def delete_files(self) -> None:
        for path in self._created_paths:
            with suppress(OSError):
                self._io.delete(path)

    def _write_task(self, task: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        slices = (
            each for batch in batches if len(batch) for each in self._placement.split_by_partition(batch)
        )
        files = []
        for _, same_partition in groupby(slices, lambda each: each.partition):
            files += self._write_partition(task, (each.rows for each in same_partition))
        return files

    def _write_partition(self, task: int, batches: Iterator[pa.RecordBatch]) -> list[WrittenFile]:
        first = next(batches)
        key = self._placement.find_partition_key(first.slice(0, 1))
        paths: list[str] = []

        @contextmanager
        def create_file(number: int) -> Iterator[Any]:
            path = self._locations.new_data_location(f"{task:05}-{uuid.uuid4()}.parquet", key)
            paths.append(path)
            self._created_paths.append(path)
            with self._io.new_output(path).create() as stream:
                yield stream if isinstance(stream, pa.NativeFile) else wrap_without_closing(stream)

        written = self._sink.write(
            create_file, self._file_schema, map(self._add_field_ids, chain([first], batches))
        )
        files = []
        for path, (num_rows, size) in zip(paths, written, strict=True):
            _sync_if_local(path, self._metadata.location)
            self._entries[path] = self._make_entry(path, size, key)
            files.append(WrittenFile(name=path, size=size, staged=path, bucket=task, num_rows=num_rows))
        return files

    def _add_field_ids(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """This also drops the columns that only the shuffle needed, which come last."""
        columns = zip(batch.columns, batch.schema.names, self._file_schema, strict=False)
        return pa.RecordBatch.from_arrays(
            [with_exact_fields(column, field.type, name) for column, name, field in columns],
            schema=self._file_schema,
        )

    def _make_entry(self, path: str, size: int, key: PartitionKey | None) -> Any:
        with locate_file(self._io, path).open() as stream:
            footer = pq.read_metadata(stream)
        return DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=key.partition if key else Record(),
            file_size_in_bytes=size,
            sort_order_id=self._placement.sort_order_id,
            spec_id=self._metadata.default_spec_id,
            equality_ids=None,
            key_metadata=None,
            **self._metrics.from_footer(footer),
        )


def _choose_codec(metadata: Any, compression: str | None) -> str:
    table_codec = metadata.properties.get("write.parquet.compression-codec", "zstd").lower()
    codec = compression or _CODECS.get(table_codec)
    if codec is None:
        raise NotImplementedError(f"the table asks for the codec {table_codec}, which cannot be written")
    return codec


def _sync_if_local(uri: str, table_uri: str) -> None:
    """On a disk, a file and its folders must outlast a power cut before a snapshot names them."""
    scheme, _, path = PyArrowFileIO.parse_location(uri)
    if scheme != "file":
        return
    _, _, table_path = PyArrowFileIO.parse_location(table_uri)
    file = locate(path)
    file.sync()
    for folder in file.parents:
        if len(folder.path) >= len(table_path.rstrip("/")):
            folder.sync()
