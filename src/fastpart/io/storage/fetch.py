"""Opens a file only as it was when first seen, and fetches a store's bytes ahead of their use."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fastpart._runtime.limiter import Reservation
from fastpart._runtime.threads import IO_THREADS, run_each, start_in_background
from fastpart.errors import FileChangedError
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

Span = tuple[int, int]  # A start and a stop, in bytes.

_MAX_GAP_BYTES = 256 << 10  # Fetching a smaller gap between two ranges is quicker than a second request.
_MAX_REQUEST_BYTES = 8 << 20  # A larger range is quicker as several requests at once.


def stamp_open_file(file: Location, stream: pa.NativeFile) -> Stamp:
    return file.store.stamp_open_file(file.path, stream)


@contextmanager
def open_unchanged(file: Location, stamp: Stamp | None) -> Iterator[pa.NativeFile]:
    """Open a file, and raise if it is gone or is not as it was. A local one is checked after its use too."""
    changed = FileChangedError(f"{file} has changed or gone since it was first opened; read it again")
    try:
        stream = file.open()
    except FileNotFoundError:
        raise changed from None
    with stream:
        if stamp_open_file(file, stream) != stamp:
            raise changed
        with file.store.guard_open_file(stream, stamp, changed):
            yield stream


def coalesce_ranges(spans: Iterable[Sequence[int]]) -> tuple[Span, ...]:
    """Sort byte ranges, and join those that overlap or lie close together."""
    joined: list[Span] = []
    for start, stop in sorted(map(tuple, spans)):
        if joined:
            last_start, last_stop = joined[-1]
            if start - last_stop <= _MAX_GAP_BYTES:
                joined[-1] = last_start, max(stop, last_stop)
                continue
        joined.append((start, stop))
    return tuple(joined)


@dataclass(frozen=True, eq=False)
class Fetch:
    """The byte ranges of a remote file that a reader will need."""

    file: Location
    stamp: Stamp | None
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    def run(self) -> "_PrefetchedFile":
        request_sizes = {}  # By offset.
        for start, stop in self.spans:
            for offset in range(start, stop, _MAX_REQUEST_BYTES):
                request_sizes[offset] = min(_MAX_REQUEST_BYTES, stop - offset)
        with open_unchanged(self.file, self.stamp) as stream:
            data = run_each(
                lambda offset: stream.read_at(request_sizes[offset], offset), request_sizes, waits=True
            )
            return _PrefetchedFile(self, stream.size(), dict(zip(request_sizes, data, strict=True)))


class _PrefetchedFile:
    """A file-like object that holds the fetched ranges, by offset. Reading any other range makes a request."""

    def __init__(self, fetch: Fetch, size: int, ranges: dict[int, bytes]) -> None:
        self._fetch, self._size, self._ranges = fetch, size, ranges
        self._position = 0
        self.closed = False

    def read(self, count: int = -1) -> bytes:
        start = self._position
        stop = self._size if count < 0 else min(start + count, self._size)
        self._position = stop
        found = b"".join(
            memoryview(data)[max(start - offset, 0) : stop - offset]
            for offset, data in self._ranges.items()
            if offset < stop and start < offset + len(data)
        )
        if len(found) < stop - start:  # A reader may look a little past a column's end.
            with open_unchanged(self._fetch.file, self._fetch.stamp) as stream:
                return stream.read_at(stop - start, start)
        return found

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._ranges, self.closed = {}, True


class ReadAhead:
    """Runs fetches in the order in which they will be wanted, as many at once as fit in ``room`` bytes.

    It holds the fetches that are yet to start, and the bytes of those that have started and were not taken. A fetch
    that fails raises in the `take` that asks for it, and affects no other.
    """

    def __init__(self, fetches: Sequence[Fetch], room: int) -> None:
        self._waiting, self._room = dict.fromkeys(fetches), room
        self._started: dict[Fetch, Callable[[], Any]] = {}
        self._memory = Reservation()
        self._lock = threading.Lock()

    def take(self, fetch: Fetch) -> pa.NativeFile:
        with self._lock:
            self._waiting.pop(fetch, None)
            get_result = self._started.pop(fetch, fetch.run)
            self._start_next(self._room - fetch.size - sum(started.size for started in self._started))
            self._memory.record(sum(started.size for started in self._started))
        return pa.PythonFile(get_result(), "r")

    def _start_next(self, free_bytes: int) -> None:
        while self._waiting and len(self._started) < IO_THREADS:
            fetch = next(iter(self._waiting))
            if fetch.size > free_bytes:
                return
            del self._waiting[fetch]
            self._started[fetch] = start_in_background(fetch.run, len(self._started))
            free_bytes -= fetch.size
