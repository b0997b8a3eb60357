"""A writer's own hidden folder, and the sweeping of those that were left behind."""

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from fastpart._kernels.threads import WAITING_THREADS, start
from fastpart.io.locks import is_gone
from fastpart.io.paths import Location, sync_handle

STAGED = ".fastpart-staged-"
ABANDONED_SECONDS = 24 * 3600
_BUFFERED_BYTES = 8 << 20
_LOCAL_BUFFER_BYTES = 128 << 10  # Or else each page, and each header, is a system call.


def prefix_beside(target: Location) -> str:
    return f".{target.name[:50]}{STAGED}"  # Cut to leave room within a name's 255 bytes.


def abandoned(folder: Location, names: list[str], prefix: str) -> list[Location]:
    """Return what writers staged in a folder that are provably gone, or have been silent for a day."""

    def is_silent(staged: Location) -> bool:
        with suppress(OSError):
            found = [staged.filesystem.get_file_info(staged.path)]
            found += [] if found[0].is_file else staged.entries().values()
            times = [info.mtime_ns for info in found if info.mtime_ns]
            return bool(times) and time.time() - max(times) / 1e9 > ABANDONED_SECONDS
        return False

    staged = [
        folder / name for name in names if name.startswith(prefix) and name.removeprefix(prefix).isalnum()
    ]
    return [each for each in staged if is_gone(each.name.removeprefix(prefix)) or is_silent(each)]


def discard(staged: Location) -> None:
    with suppress(FileNotFoundError):
        if staged.is_local:
            (os.unlink if os.path.islink(staged.path) or staged.is_file() else shutil.rmtree)(staged.path)
        else:
            staged.filesystem.delete_dir(staged.path)


@dataclass(frozen=True)
class StagedFile:
    """What a task reports of a file. Each has a staged name of its own, so that no rerun of the task can touch it."""

    name: str
    size: int
    staged: str = field(repr=False, compare=False)


class Stage:
    """Makes files in a staging folder. They are synced or uploaded while the next are made.

    A pickled one, on a worker, finishes its files at the end of each `task`.
    """

    def __init__(self, folder: Location, room: int, is_remote: bool = False) -> None:
        self.folder, self._room, self._is_remote = folder, room, is_remote
        self._under_way: deque[tuple[Callable[[], None], int]] = deque()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.folder, self._room, True)

    @contextmanager
    def task(self) -> Iterator["Stage"]:
        if not self._is_remote:
            yield self
            return
        if self.folder.is_local and not self.folder.is_folder():
            raise FileNotFoundError(
                f"a worker cannot see {self.folder.parent}; every worker must reach the output folder"
            )
        own = Stage(self.folder, self._room)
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
        if file.is_local:
            with file.create() as raw, pa.BufferedOutputStream(raw, _LOCAL_BUFFER_BYTES) as stream:
                yield stream
                stream.flush()
                handle = os.dup(raw.fileno())
            self._finish(partial(_sync_and_close, handle), 0)
        else:
            upload = _Upload(file, min(_BUFFERED_BYTES, self._room // 4))
            yield pa.PythonFile(upload, "w")
            self._finish(upload.send, upload.held)

    def put(self, name: str, data: bytes) -> Location:
        with self.create(name) as stream:
            stream.write(data)
        return self.folder / name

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
            self._under_way.append((start(work, len(self._under_way)), size))
            while (
                len(self._under_way) > WAITING_THREADS + 2
                or sum(size for _, size in self._under_way) > self._room
            ):
                self._under_way.popleft()[0]()


def _sync_and_close(handle: int) -> None:
    try:
        sync_handle(handle)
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
