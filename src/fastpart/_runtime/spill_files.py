"""Spill files, for whatever does not fit in memory. They have no names, so even a killed process leaves no rows behind."""

import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from fastpart._runtime.budget import SpillDir

logger = logging.getLogger(__name__)

_CLOSED = "the shuffle is closed"


class Extent(NamedTuple):
    """A range of a spill file's bytes."""

    start: int
    size: int


class SpillFolder:
    """A private folder under ``parent``, made on first use, and the files that are open in it.

    Closing it closes the files and removes the folder. So does garbage collection, if a failure skips the close.
    """

    def __init__(self, parent: SpillDir) -> None:
        self._parent = None if parent is None else os.path.abspath(parent)
        self._folder: str | None = None
        self._files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
        self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def create_file(self) -> "SpillFile":
        with self._lock, self.explain_errors():
            if self._closed:
                raise ValueError(_CLOSED)
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="fastpart-spill-", dir=self._parent)
                self._remove = weakref.finalize(self, _remove_folder, self._folder, os.getpid())
                logger.debug("spilling to %s", self._folder)
            file = SpillFile(self, tempfile.TemporaryFile(buffering=0, dir=self._folder))  # noqa: SIM115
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
    def explain_errors(self) -> Iterator[None]:
        """Add the folder and the way out to an error such as a full disk."""
        try:
            yield
        except OSError as error:
            place = self._parent or tempfile.gettempdir()
            advice = "choose another spill_dir= or raise memory_limit="
            raise OSError(error.errno, f"cannot spill to {place}: {error.strerror}; {advice}") from error


def create_spill_file(parent: SpillDir) -> "SpillFile":
    """Make a file in ``parent`` itself, for an owner that is never closed. It has no folder to leave behind."""
    folder = SpillFolder(parent)
    with folder.explain_errors():
        return SpillFile(folder, tempfile.TemporaryFile(buffering=0, dir=parent))


def _remove_folder(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child that exits must not take its parent's folder along.
        shutil.rmtree(folder, ignore_errors=True)


class SpillFile:
    """Bytes that any thread may append or read. A failed write leaves all earlier extents readable."""

    def __init__(self, folder: SpillFolder, file: IO[bytes]) -> None:
        self.size = 0
        self._folder, self._file = folder, file
        self._close = weakref.finalize(self, file.close)
        # Also held while reading, so that the descriptor cannot be closed and reused meanwhile.
        self._lock = threading.Lock()

    def write(self, data: Any) -> Extent:
        rest = memoryview(data).cast("B")
        with self._lock, self._folder.explain_errors():
            extent = Extent(self.size, len(rest))
            while rest:
                written = os.pwrite(self._get_descriptor(), rest, self.size)
                self.size += written
                rest = rest[written:]
        return extent

    def read(self, extent: Extent) -> pa.Buffer:
        buffer = pa.allocate_buffer(extent.size)
        rest = np.frombuffer(buffer, np.uint8)
        with self._lock:
            while len(rest):
                count = os.preadv(self._get_descriptor(), [rest.data], extent.start + extent.size - len(rest))
                if not count:
                    raise OSError("a spill file has been cut short")
                rest = rest[count:]
        return buffer

    def write_table(self, rows: pa.Table | pa.RecordBatch) -> Extent:
        """Append rows as one Arrow IPC stream, which has their schema and their dictionaries."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write(rows)
        return self.write(sink.getvalue())

    def read_table(self, extent: Extent) -> pa.Table:
        return pa.ipc.open_stream(self.read(extent)).read_all()

    def close(self) -> None:
        with self._lock:
            self._close()

    def _get_descriptor(self) -> int:
        if self._file.closed:
            raise ValueError(_CLOSED)
        return self._file.fileno()
