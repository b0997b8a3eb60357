"""Opens a file only as it was when first seen, and fetches a store's bytes ahead of their use."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fastpart._runtime.threads import IO_THREADS, run_each, start_in_background
from fastpart.errors import FileChangedError
from fastpart.io.storage.local import stamp_descriptor
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

Span = tuple[int, int]  # A start and a stop, in bytes.

# Skipping fewer bytes takes longer than fetching them, and a larger request could have been several at once.
_GAP_BYTES, _REQUEST_BYTES = 256 << 10, 8 << 20


def stamp_of(file: Location, stream: pa.NativeFile) -> Stamp:
    return file.store.stamp_open_file(file.path, stream)


@contextmanager
def open_unchanged(file: Location, stamp: Stamp | None) -> Iterator[pa.NativeFile]:
    """Open a file, and raise if it is gone or is not as it was. A local one is checked after its use too."""
    changed = FileChangedError(f"{file} has changed or gone since it was first opened; read it again")
    try:
        stream = file.open()
    except FileNotFoundError:
        raise changed from None
    with stream, ExitStack() as stack:
        if stamp_of(file, stream) != stamp:
            raise changed
        if not file.os_path:
            yield stream
            return
        stack.callback(os.close, handle := os.dup(stream.fileno()))  # A reader may close the stream.
        try:
            yield stream
        except (ValueError, OSError):
            if stamp_descriptor(handle) == stamp:
                raise
        if stamp_descriptor(handle) != stamp:
            raise changed


def coalesced(spans: Iterable[Sequence[int]]) -> tuple[Span, ...]:
    joined: list[Span] = []
    for begin, stop in sorted(map(tuple, spans)):
        if joined and begin - joined[-1][1] <= _GAP_BYTES:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((begin, stop))
    return tuple(joined)


@dataclass(frozen=True, eq=False)
class Fetch:
    """Some of a remote file's bytes."""

    file: Location
    stamp: Stamp | None
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(stop - begin for begin, stop in self.spans)

    def run(self) -> "_Sparse":
        parts = [
            (at, min(at + _REQUEST_BYTES, stop))
            for begin, stop in self.spans
            for at in range(begin, stop, _REQUEST_BYTES)
        ]
        with open_unchanged(self.file, self.stamp) as stream:
            data = run_each(lambda part: stream.read_at(part[1] - part[0], part[0]), parts, waits=True)
            return _Sparse(
                self, stream.size(), [(begin, each) for (begin, _), each in zip(parts, data, strict=True)]
            )


class _Sparse:
    """A file of which some parts are at hand."""

    def __init__(self, fetch: Fetch, size: int, parts: list[tuple[int, bytes]]) -> None:
        self._fetch, self._size, self._parts, self._at = fetch, size, parts, 0
        self.closed = False

    def read(self, count: int = -1) -> bytes:
        begin, self._at = self._at, self._size if count < 0 else min(self._at + count, self._size)
        found = b"".join(
            memoryview(data)[max(begin - first, 0) : self._at - first]
            for first, data in self._parts
            if first < self._at and begin < first + len(data)
        )
        if len(found) < self._at - begin:  # A reader may look a little past a column's end.
            with open_unchanged(self._fetch.file, self._fetch.stamp) as stream:
                return stream.read_at(self._at - begin, begin)
        return found

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def close(self) -> None:
        self._parts, self.closed = [], True


class ReadAhead:
    """Runs fetches in the order in which they will be wanted, as many at once as fit in ``room`` bytes."""

    def __init__(self, fetches: Sequence[Fetch], room: int) -> None:
        self._waiting, self._room = dict.fromkeys(fetches), room
        self._started: dict[Fetch, Callable[[], Any]] = {}
        self._lock = threading.Lock()

    def take(self, fetch: Fetch) -> pa.NativeFile:
        with self._lock:
            self._waiting.pop(fetch, None)
            result = self._started.pop(fetch, fetch.run)
            room = self._room - fetch.size - sum(each.size for each in self._started)
            while (
                self._waiting
                and len(self._started) < IO_THREADS
                and (first := next(iter(self._waiting))).size <= room
            ):
                del self._waiting[first]
                self._started[first], room = (
                    start_in_background(first.run, len(self._started)),
                    room - first.size,
                )
        return pa.PythonFile(result(), "r")
