"""Writes an Iceberg table's data files, makes their manifest entries, and commits them."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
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

from fastpart._runtime.budget import Budget
from fastpart.io.scan.source import Source
from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.location import locate
from fastpart.keys.nested import with_exact_fields
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.metrics import MetricsPlan
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.iceberg.removals import FilesByPath
from fastpart.layouts.writing import (
    Transaction,
    WriteTask,
    WrittenFile,
)


class IcebergTransaction(Transaction):
    """Holds the paths and the manifest entries of the files that it has written.

    Files are written straight to their final paths, since readers see only what a snapshot lists. As a context manager,
    it deletes them after a failure, unless the commit may have landed.

    Attributes:
        entries: The manifest entry of each file that is complete, by its path.
        choose_removed: Given the entries that are added and the table's files at the commit, it says which of those go.
    """

    def __init__(
        self, io: Any, commit: SnapshotCommit, placement: RowPlacement, file_schema: pa.Schema, sink: Sink
    ) -> None:
        self._io, self._commit = io, commit
        self._placement, self._file_schema, self._sink = placement, file_schema, sink
        self._metadata = metadata = commit.metadata
        self._locations = load_location_provider(metadata.location, metadata.properties)
        self._metrics = MetricsPlan(
            metadata.schema(), sanitize_column_names(metadata.schema()), metadata.properties
        )
        self._created_paths: list[str] = []
        self.entries: dict[str, Any] = {}
        self.choose_removed: Callable[[list[Any], FilesByPath], list[Any]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None and not self._commit.may_have_landed:
            self.delete_files(self._created_paths)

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
        added = [self.entries[path] for path in sorted(file.name for file in files)]
        self._commit.commit(added, partial(self.choose_removed, added) if self.choose_removed else None)

    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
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
            self.entries[path] = self._make_entry(path, size, key)
            files.append(WrittenFile(name=path, size=size, staged=path, bucket=task, num_rows=num_rows))
        return files

    def _add_field_ids(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """This also drops the columns that only the shuffle needed, which come last."""
        columns = []
        for column, name, field in zip(batch.columns, batch.schema.names, self._file_schema, strict=False):
            if column.null_count and not field.nullable:
                raise ValueError(f"column {name!r} has nulls, but is required in the table")
            columns.append(with_exact_fields(column, field.type, name))
        return pa.RecordBatch.from_arrays(columns, schema=self._file_schema)

    def _make_entry(self, path: str, size: int, key: PartitionKey | None) -> Any:
        with locate_file(self._io, path).open() as stream:
            footer = pq.read_metadata(stream)
        entry = DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=key.partition if key else Record(),
            file_size_in_bytes=size,
            sort_order_id=self._placement.sort_order_id,
            equality_ids=None,
            key_metadata=None,
            **self._metrics.from_footer(footer),
        )
        entry.spec_id = (
            self._metadata.default_spec_id
        )  # It is not stored in the entry, so `from_args` ignores it.
        return entry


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
