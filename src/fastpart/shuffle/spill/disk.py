"""Spill files. They have no names, so even a killed process leaves no rows behind."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart.io.batches import cut
from fastpart.io.budget import SpillDir
from fastpart.shuffle.serializers import ArrowSerializer, Serializer

CLOSED = "the shuffle is closed"


class Extent(NamedTuple):
    start: int
    size: int


class Disk:
    """A private folder, made on first use, and the files that are open in it."""

    def __init__(self, parent: SpillDir, serializer: Serializer, segment_bytes: int) -> None:
        self.serializer, self.segment_bytes = serializer, segment_bytes
        self._parent = None if parent is None else os.path.abspath(parent)
        self._folder: str | None = None
        self._files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
        self._closed = False
        self._lock = threading.Lock()

    def new_file(self, schema: pa.Schema) -> "SpillFile":
        with self._lock, self.naming_errors():
            if self._closed:
                raise ValueError(CLOSED)
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="fastpart-spill-", dir=self._parent)
                self._remove = weakref.finalize(self, _remove_folder, self._folder, os.getpid())
            file = SpillFile(self, tempfile.TemporaryFile(buffering=0, dir=self._folder), schema)  # noqa: SIM115
            self._files.add(file)
            return file

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for file in list(self._files):
                file.close()
            if self._folder is not None:
                self._remove()

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = self._parent or tempfile.gettempdir()
            advice = "choose another spill_dir= or raise memory_limit="
            raise OSError(error.errno, f"cannot spill to {place}: {error.strerror}; {advice}") from error


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits must not take its parent's folder along.
        shutil.rmtree(folder, ignore_errors=True)


class SpillFile:
    """Batches of one schema, appended and read from any thread."""

    def __init__(self, disk: Disk, file: IO[bytes], schema: pa.Schema) -> None:
        self.size = 0
        self._disk, self._file, self._schema = disk, file, schema
        self._close = weakref.finalize(self, file.close)
        # Also held while reading, so that the descriptor cannot be closed and reused meanwhile.
        self._lock = threading.Lock()

    def segments(self, table: pa.Table) -> list[tuple[pa.RecordBatch, int]]:
        """Cut a table into the batches to write, each with its weight."""
        return [
            (batch, weight * batch.num_rows // piece.num_rows)
            for piece, weight in cut(table, self._disk.segment_bytes)
            for batch in piece.to_batches()
            if batch.num_rows
        ]

    def write_batch(self, batch: pa.RecordBatch) -> Extent:
        return self.write(self._disk.serializer.dumps(batch))

    def read_batch(self, extent: Extent, rows: int) -> pa.Table:
        serializer, data = self._disk.serializer, self.read(extent)
        if isinstance(serializer, ArrowSerializer):
            return pa.Table.from_batches([serializer.loads(data, self._schema)])
        table = pa.table(serializer.loads(data.to_pybytes(), self._schema))
        if table.num_rows != rows or table.schema.types != self._schema.types:
            raise ValueError(
                f"the serializer was given {rows} rows of {', '.join(map(str, self._schema.types))}, but gave "
                f"back {table.num_rows} rows of {', '.join(map(str, table.schema.types))}"
            )
        return pa.Table.from_arrays(table.columns, schema=self._schema)

    def write(self, data: Any) -> Extent:
        rest = memoryview(data).cast("B")
        with self._lock, self._disk.naming_errors():
            extent = Extent(self.size, len(rest))
            while rest:
                written = os.pwrite(self._descriptor(), rest, self.size)
                self.size += written
                rest = rest[written:]
        return extent

    def read(self, extent: Extent) -> pa.Buffer:
        buffer = pa.allocate_buffer(extent.size)
        rest = np.frombuffer(buffer, np.uint8)
        with self._lock:
            while len(rest):
                count = os.preadv(self._descriptor(), [rest.data], extent.start + extent.size - len(rest))
                if not count:
                    raise OSError("a spill file has been cut short")
                rest = rest[count:]
        return buffer

    def close(self) -> None:
        with self._lock:
            self._close()

    def _descriptor(self) -> int:
        if self._file.closed:
            raise ValueError(CLOSED)
        return self._file.fileno()
