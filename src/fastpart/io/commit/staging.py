"""A writer's own hidden folder, and the sweeping of those that were left behind."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import pyarrow as pa

from fastpart._runtime.threads import IO_THREADS, start_in_background
from fastpart.io.commit.writers import is_gone
from fastpart.io.storage.local import sync_descriptor
from fastpart.io.storage.location import Location

STAGED = ".fastpart-staged-"  # The writer's id follows.
ABANDONED_SECONDS = 24 * 3600
_UPLOAD_BUFFER_BYTES = 8 << 20
_LOCAL_BUFFER_BYTES = 128 << 10  # Or else each page, and each header, is a system call.


def prefix_beside(target: Location) -> str:
    return f".{target.name[:50]}{STAGED}"  # Cut to leave room within a name's 255 bytes.


def list_abandoned_stages(table: Location, names: list[str]) -> list[Location]:
    """Return the staging folders among a table's ``names``, and those beside it, whose writers will not come back."""
    beside = list_abandoned(table.parent, table.parent.names(), prefix_beside(table)) if table.os_path else []
    return list_abandoned(table, names, STAGED) + beside


def list_abandoned(folder: Location, names: list[str], prefix: str) -> list[Location]:
    """Return what writers staged in a folder that are provably gone, or have changed nothing for a day."""

    def is_idle(staged: Location) -> bool:
        with suppress(OSError):
            found = [staged.info()]
            found += [] if found[0].is_file else staged.entries().values()
            times = [info.mtime_ns for info in found if info.mtime_ns]
            return bool(times) and time.time() - max(times) / 1e9 > ABANDONED_SECONDS
        return False

    staged = [
        folder / name for name in names if name.startswith(prefix) and name.removeprefix(prefix).isalnum()
    ]
    return [each for each in staged if is_gone(each.name.removeprefix(prefix)) or is_idle(each)]


def sweep(staged: Location) -> None:
    with suppress(OSError):
        if staged.os_path and not is_gone(staged.name.rpartition("-")[2]):
            # Its writer may wake, and must not make a table of what is left halfway through the deletion.
            staged.place_at(staged := staged.at(f"{staged.path}x"))
        staged.delete_tree()


@dataclass(frozen=True)
class StagedFile:
    """What a task reports of a file. Each has a staged name of its own, so that no rerun of the task can touch it."""

    name: str
    size: int
    staged: str = field(repr=False, compare=False)


class StagingArea:
    """Makes files in a staging folder. They are synced or uploaded while the next are made.

    A pickled one, on a worker, finishes its files at the end of each `task`.
    """

    def __init__(self, folder: Location, buffer_bytes: int, is_remote: bool = False) -> None:
        self.folder, self._buffer_bytes, self._is_remote = folder, buffer_bytes, is_remote
        self._under_way: deque[tuple[Callable[[], None], int]] = deque()
        self._lock = threading.Lock()
        self._new_parents: list[Location] = []
        self._finish_discarding: Callable[[], None] = lambda: None
        self._is_discarded = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StagingArea, (self.folder, self._buffer_bytes, True)

    @classmethod
    def for_table(cls, table: Location, writer: str, buffer_bytes: int) -> Self:
        """It lies in the table; or beside a local one that is yet to be made, so that a failure leaves no folder."""
        if table.os_path and not os.path.lexists(table.path):
            return cls(table.parent / (prefix_beside(table) + writer), buffer_bytes)
        return cls(table / (STAGED + writer), buffer_bytes)

    def is_beside(self, table: Location) -> bool:
        return self.folder.parent.path != table.path

    def open(self) -> None:
        """Make the folder, or learn early that this is not allowed."""
        folder = self.folder
        if folder.os_path:
            self._new_parents = [each for each in folder.parents if not os.path.lexists(each.path)]
        folder.make_folder()
        if folder.name.startswith(STAGED):  # So that a teammate can clear it away.
            folder.inherit_access(folder.parent)
        if not folder.store.has_folders:
            self.put("probe", b"")

    def sync_parents(self) -> None:
        """See that a table which was staged beside its place can be reached after a power cut."""
        self.folder.store.sync([each.parent.path for each in (self.folder, *self._new_parents)])

    def start_discarding(self) -> None:
        """Delete the folder in the background, where that takes requests."""
        if self.folder.store.has_latency:
            self._finish_discarding, self._is_discarded = (
                start_in_background(self.folder.delete_tree, 1),
                True,
            )

    def discard(self, *, keeps_parents: bool) -> None:
        with suppress(OSError):
            self.wait()
        self._finish_discarding()
        if not self._is_discarded:
            self.folder.delete_tree()
        for folder in () if keeps_parents else self._new_parents:
            with suppress(OSError):
                folder.delete_empty_folder()

    @contextmanager
    def task(self) -> Iterator["StagingArea"]:
        if not self._is_remote:
            yield self
            return
        if self.folder.os_path and not self.folder.is_folder():
            raise FileNotFoundError(
                f"a worker cannot see {self.folder.parent}; every worker must reach the output folder"
            )
        own = StagingArea(self.folder, self._buffer_bytes)
        try:
            yield own
        finally:
            own.wait()

    @staticmethod
    def new_name() -> str:
        return os.urandom(12).hex()

    @contextmanager
    def create(self, name: str) -> Iterator[pa.NativeFile]:
        file = self.folder / name
        if file.os_path:
            with file.create() as raw, pa.BufferedOutputStream(raw, _LOCAL_BUFFER_BYTES) as stream:
                yield stream
                stream.flush()
                handle = os.dup(raw.fileno())
            self._finish(partial(_sync_and_close, handle), 0)
        else:
            upload = _Upload(file, min(_UPLOAD_BUFFER_BYTES, self._buffer_bytes // 4))
            yield pa.PythonFile(upload, "w")
            self._finish(upload.send, upload.held)

    def put(self, name: str, data: bytes) -> Location:
        with self.create(name) as stream:
            stream.write(data)
        return self.folder / name

    def put_for(self, table: Location, name: str, data: bytes) -> Location:
        """Stage a journal or a manifest, which the table's other writers must be able to read."""
        self.folder.make_folder()  # Whoever took the lock from this writer has deleted it.
        self._is_discarded = False
        staged = self.put(name, data)
        staged.inherit_access(table)
        return staged

    def wait(self) -> None:
        """Return when every file so far is whole in the folder, or raise the first failure when none is under way."""
        with self._lock:
            errors = []
            while self._under_way:
                try:
                    self._under_way.popleft()[0]()
                except OSError as error:
                    errors.append(error)
            if errors:
                raise errors[0]

    def _finish(self, work: Callable[[], None], size: int) -> None:
        with self._lock:
            self._under_way.append((start_in_background(work, len(self._under_way)), size))
            while (
                len(self._under_way) > IO_THREADS + 2
                or sum(size for _, size in self._under_way) > self._buffer_bytes
            ):
                self._under_way.popleft()[0]()


def _sync_and_close(handle: int) -> None:
    try:
        sync_descriptor(handle)
    finally:
        os.close(handle)


class _Upload:
    """A file for a store. It makes no request until it has outgrown its buffer or is sent."""

    closed = False

    def __init__(self, file: Location, most: int) -> None:
        self._file, self._most, self.held = file, most, 0
        self._chunks: list[bytes] = []
        self._stream: pa.NativeFile | None = None

    def write(self, data: Any) -> None:
        if self._stream is None and self.held + len(data) <= self._most:
            self._chunks.append(bytes(data))
            self.held += len(data)
        else:
            self._opened().write(data)

    def send(self) -> None:
        self._opened().close()

    def flush(self) -> None:
        """Nothing is of use to the store until all is sent."""

    def close(self) -> None:
        """The stage sends it."""

    def _opened(self) -> pa.NativeFile:
        if self._stream is None:
            self._stream = self._file.create()
            while self._chunks:
                self._stream.write(self._chunks.pop(0))
        return self._stream
