"""A writer's own hidden folder, and the sweeping of those that were left behind."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fastpart._runtime.limiter import Reservation
from fastpart._runtime.threads import IO_THREADS, start_in_background
from fastpart.io.commit.writer_ids import is_gone
from fastpart.io.storage.location import Location

STAGED = ".fastpart-staged-"  # The writer's id follows.
ABANDONED_SECONDS = 24 * 3600
_UPLOAD_BUFFER_BYTES = 8 << 20  # A larger file is uploaded in parts while it is written.
_MAX_PENDING_FILES = IO_THREADS + 2  # One for each thread, and a few that wait their turn.
# Small files are synced in a burst, once so many are written or so long has passed. Syncing each at once costs more
# than writing it: it wakes a thread, and writes the folder's own blocks again.
_FILES_PER_SYNC_BURST = 16
_SYNC_BURST_INTERVAL_SECONDS = 0.025

logger = logging.getLogger(__name__)


def prefix_beside(target: Location) -> str:
    return f".{target.name[:50]}{STAGED}"  # Cut to leave room within a name's 255 bytes.


def list_abandoned_staging_folders(table: Location, names: list[str]) -> list[Location]:
    """Return the staging folders among a table's ``names``, and those beside it, whose writers will not come back."""
    names_beside = table.store.list_names_if_local(table.parent.path)
    beside = list_abandoned(table.parent, names_beside, prefix_beside(table))
    return list_abandoned(table, names, STAGED) + beside


def list_abandoned(folder: Location, names: list[str], prefix: str) -> list[Location]:
    """Return what writers staged in a folder that are provably gone, or have changed nothing for a day."""
    abandoned = []
    for name in names:
        writer = name.removeprefix(prefix)
        if name.startswith(prefix) and writer.isalnum() and (is_gone(writer) or _is_idle(folder / name)):
            abandoned.append(folder / name)
    return abandoned


def _is_idle(staged: Location) -> bool:
    with suppress(OSError):
        info = staged.info()
        infos = [info] if info.is_file else [info, *staged.entries().values()]
        times = [info.mtime_ns for info in infos if info.mtime_ns]
        return bool(times) and time.time() - max(times) / 1e9 > ABANDONED_SECONDS
    return False


def sweep(staged: Location) -> None:
    """Delete an abandoned staging folder, if this user may."""
    logger.debug("deleting the abandoned staging folder %s", staged)
    writer = staged.name.rpartition("-")[2]
    with suppress(OSError):
        if is_gone(writer):
            staged.delete_tree()
        else:
            staged.store.delete_tree_in_use(staged.path)


@dataclass(frozen=True)
class StagedFile:
    """What a task reports of a file. Each has a staged name of its own, so that no rerun of the task can touch it."""

    name: str
    size: int
    staged: str = field(repr=False, compare=False)


class _PendingFile(NamedTuple):
    """A sync or an upload that is under way."""

    wait: Callable[[], None]
    buffered_bytes: int


class StagingArea:
    """Makes files in a staging folder. They are synced or uploaded while the next are made.

    It holds the syncs and uploads that are queued or under way, with at most ``buffer_bytes`` of their data. One that fails
    raises in `wait` or in a later `create`. Nothing in the folder is part of a table, so `discard` undoes it all.

    A pickled one, on a worker, finishes its files at the end of each `task`.
    """

    def __init__(self, folder: Location, buffer_bytes: int, is_on_worker: bool = False) -> None:
        self.folder, self._buffer_bytes, self._is_on_worker = folder, buffer_bytes, is_on_worker
        self._under_way: deque[_PendingFile] = deque()
        self._queued_syncs: deque[Callable[[], None]] = deque()
        self._memory = Reservation()
        self._next_burst_time = 0.0
        self._lock = threading.Lock()
        self._new_parents: list[Location] = []
        self._finish_discarding: Callable[[], None] = lambda: None
        self._is_discarded = False

    def __reduce__(self) -> tuple[Any, ...]:
        return StagingArea, (self.folder, self._buffer_bytes, True)

    @classmethod
    def for_table(cls, table: Location, writer: str, buffer_bytes: int) -> Self:
        """It lies in the table; or beside a local one that is yet to be made, so that a failure leaves no folder."""
        if table.is_known_missing():
            return cls(table.parent / (prefix_beside(table) + writer), buffer_bytes)
        return cls(table / (STAGED + writer), buffer_bytes)

    @property
    def spill_dir(self) -> str | None:
        """The folder, if it can hold spill files."""
        return self.folder.store.spill_dir_in(self.folder.path)

    def is_beside(self, table: Location) -> bool:
        return self.folder.parent.path != table.path

    def open(self) -> None:
        """Make the folder, or learn early that this is not allowed."""
        folder = self.folder
        self._new_parents = [parent for parent in folder.parents if parent.is_known_missing()]
        folder.make_folder()
        if folder.name.startswith(STAGED):  # So that a teammate can clear it away.
            folder.inherit_access(folder.parent)
        folder.store.check_writable(folder.path, self._finish_later)

    def sync_parents(self) -> None:
        """See that a table which was staged beside its place can be reached after a power cut."""
        self.folder.store.sync([folder.parent.path for folder in (self.folder, *self._new_parents)])

    def start_discarding(self) -> None:
        """Delete the folder in the background, where that takes requests."""
        self._finish_discarding = self.folder.store.start_deleting_tree(self.folder.path)
        self._is_discarded = True

    def discard(self, *, keeps_parents: bool) -> None:
        with suppress(OSError):
            self.wait()
        self._finish_discarding()
        if not self._is_discarded:
            self.folder.delete_tree()
        if keeps_parents:
            return
        for folder in self._new_parents:
            with suppress(OSError):
                folder.delete_empty_folder()

    @contextmanager
    def task(self) -> Iterator["StagingArea"]:
        """Yield the area in which one task makes its files."""
        if not self._is_on_worker:
            yield self
            return
        if self.folder.is_known_missing():
            raise FileNotFoundError(
                f"a worker cannot see {self.folder.parent}; every worker must reach the output folder"
            )
        area = StagingArea(self.folder, self._buffer_bytes)
        try:
            yield area
        finally:
            area.wait()

    @staticmethod
    def new_name() -> str:
        return os.urandom(12).hex()

    def create(self, name: str) -> AbstractContextManager[pa.NativeFile]:
        max_buffer_bytes = min(_UPLOAD_BUFFER_BYTES, self._buffer_bytes // 4)
        return self.folder.store.create_buffered(
            (self.folder / name).path, max_buffer_bytes, self._finish_later
        )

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
            for _ in range(len(self._queued_syncs)):  # A thread for each, since a failure ends its thread.
                self._start(self._run_queued_syncs, 0)
            errors = []
            while self._under_way:
                try:
                    self._under_way.popleft().wait()
                except OSError as error:
                    errors.append(error)
            self._memory.record(0)
            if errors:
                raise errors[0]

    def _finish_later(self, work: Callable[[], None], buffered_bytes: int) -> None:
        with self._lock:
            if self.folder.store.has_latency:
                self._start(work, buffered_bytes)
            else:
                self._queue_sync(work)
            while (
                len(self._under_way) > _MAX_PENDING_FILES
                or sum(file.buffered_bytes for file in self._under_way) > self._buffer_bytes
            ):
                self._under_way.popleft().wait()
            self._memory.record(sum(file.buffered_bytes for file in self._under_way))

    def _queue_sync(self, sync: Callable[[], None]) -> None:
        """While a slow disk keeps the queue full, each new file adds a thread to work on it."""
        self._queued_syncs.append(sync)
        now = time.monotonic()
        if len(self._queued_syncs) >= _FILES_PER_SYNC_BURST or now >= self._next_burst_time:
            self._next_burst_time = now + _SYNC_BURST_INTERVAL_SECONDS
            self._start(self._run_queued_syncs, 0)

    def _run_queued_syncs(self) -> None:
        while True:
            try:
                sync = self._queued_syncs.popleft()
            except IndexError:
                return
            sync()

    def _start(self, work: Callable[[], None], buffered_bytes: int) -> None:
        self._under_way.append(_PendingFile(start_in_background(work, len(self._under_way)), buffered_bytes))
