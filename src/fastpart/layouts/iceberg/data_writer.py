"""Writes an Iceberg table's data files, and makes their manifest entries."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionKey
from pyiceberg.schema import sanitize_column_names
from pyiceberg.table.locations import load_location_provider
from pyiceberg.typedef import Record

from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.location import locate
from fastpart.keys.nested import with_exact_fields
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.markers import FileMarkers
from fastpart.layouts.iceberg.metrics import MetricsPlan
from fastpart.layouts.iceberg.partitioning import RowPlacement
from fastpart.layouts.writing import (
    WrittenFile,
)


@dataclasses.dataclass(frozen=True)
class WrittenDataFile(WrittenFile):
    entry: Any = dataclasses.field(repr=False, compare=False)  # What the manifest will list for it.


class DataFileWriter:
    """Writes files straight to their final paths, since readers see only what a snapshot lists. It pickles.

    Attributes:
        created_paths: Those of all the files that it has begun in this process. A task that fails deletes its own.
        markers: Where workers record the files that they begin, once `start_marking` has been called.
    """

    def __init__(
        self, io: Any, metadata: Any, placement: RowPlacement, file_schema: pa.Schema, sink: Sink
    ) -> None:
        self._io, self._table_location, self._spec_id = io, metadata.location, metadata.default_spec_id
        self._placement, self._file_schema, self._sink = placement, file_schema, sink
        self._locations = load_location_provider(metadata.location, metadata.properties)
        self._metrics = MetricsPlan(
            metadata.schema(), sanitize_column_names(metadata.schema()), metadata.properties
        )
        self.created_paths: list[str] = []
        self.markers: FileMarkers | None = None

    def start_marking(self) -> None:
        self.markers = FileMarkers.create(self._io, self._locations.data_path)

    def write_task(self, task: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        slices = (
            each for batch in batches if len(batch) for each in self._placement.split_by_partition(batch)
        )
        files: list[WrittenFile] = []
        paths: list[str] = []
        try:
            for _, same_partition in groupby(slices, lambda each: each.partition):
                files += self._write_partition(task, (each.rows for each in same_partition), paths)
        except BaseException:
            self.delete_files(paths)
            raise
        return files

    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            with suppress(OSError):
                self._io.delete(path)

    @contextmanager
    def create_file(self, name: str, key: PartitionKey | None, paths: list[str]) -> Iterator[pa.NativeFile]:
        """Open a new file in a partition's folder, and add its path to ``paths``."""
        path = self._locations.new_data_location(name, key)
        if self.markers:
            self.markers.add(path)
        paths.append(path)
        self.created_paths.append(path)
        with self._io.new_output(path).create() as stream:
            yield stream if isinstance(stream, pa.NativeFile) else wrap_without_closing(stream)

    def _write_partition(
        self, task: int, batches: Iterator[pa.RecordBatch], paths: list[str]
    ) -> list[WrittenFile]:
        first, num_earlier = next(batches), len(paths)
        key = self._placement.find_partition_key(first.slice(0, 1))
        sizes = self._sink.write(
            lambda _: self.create_file(f"{task:05}-{uuid.uuid4()}.parquet", key, paths),
            self._file_schema,
            map(self._add_field_ids, chain([first], batches)),
        )
        files: list[WrittenFile] = []
        for path, (num_rows, size) in zip(paths[num_earlier:], sizes, strict=True):
            _sync_if_local(path, self._table_location)
            files.append(
                WrittenDataFile(
                    name=path,
                    size=size,
                    staged=path,
                    bucket=task,
                    num_rows=num_rows,
                    entry=self._make_entry(path, size, key),
                )
            )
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
        entry.spec_id = self._spec_id  # `from_args` ignores it, since a manifest does not store it.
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
