"""Who a writer is, whether it is still there, and the one lock of a table."""

import errno
import fcntl
import hashlib
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from fastpart.io.paths import Location

LOCK = ".fastpart-lock"
# A holder renews its marker this often, gives up after half of the silence, and loses the lock after all of it.
RENEW_SECONDS, SILENCE_SECONDS = 5.0, 60.0
PATIENCE_SECONDS = 300.0

_at_work: set[str] = set()  # This process's writers.


@cache
def _machine() -> str:
    """Name the set of processes whose ids this one can look up."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


@contextmanager
def new_writer() -> Iterator[str]:
    """Yield an id from which others on this machine can tell when the writer is gone."""
    writer = f"{_machine()}{os.getpid():08x}{os.urandom(6).hex()}"
    _at_work.add(writer)
    try:
        yield writer
    finally:
        _at_work.discard(writer)


def is_gone(writer: str) -> bool:
    """Tell whether a writer has provably ended."""
    if len(writer) != 32 or not writer.startswith(_machine()):
        return False
    try:
        if (pid := int(writer[12:20], 16)) == os.getpid():
            return writer not in _at_work
        os.kill(pid, 0)  # Signal 0 is never sent; it only asks whether there is such a process.
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


@contextmanager
def locked(
    table: Location, writer: str, token: Location, stop_writer: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Hold a table's lock, and yield a function that raises if it may have been lost.

    Where files have no locks, a marker is made as a copy of ``token``. A holder that has gone silent is first given
    to ``stop_writer``, which must see that it can commit nothing.
    """
    with ExitStack() as stack:
        try:
            if table.is_local and _lock_file((table / LOCK).path, stack):
                yield lambda: None
            else:
                yield _Marker(table, writer, token).take(stop_writer, stack)
        except BaseException:
            with suppress(OSError):  # The first error says more.
                stack.close()
            raise


def _lock_file(path: str, stack: ExitStack) -> bool:
    """Lock a file, since NFS shares no locks of folders. Return False if the filesystem has none."""
    while True:
        with ExitStack() as attempt:
            attempt.callback(os.close, handle := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666))
            with suppress(OSError):  # Another user who may write the table may have to wait on it.
                os.fchmod(handle, 0o666)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX)
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
                Path(path).unlink(missing_ok=True)
                return False
            attempt.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A forked child may hold the handle too.
            with suppress(
                FileNotFoundError
            ):  # Each holder deletes the file, so a waiter must try the next one.
                if os.path.samestat(os.fstat(handle), os.stat(path)):
                    attempt.callback(os.unlink, path)
                    stack.push(attempt.pop_all())
                    return True


class _Marker:
    """A store's listings are consistent, so of two writers that each leave a marker and list, one sees the other's."""

    def __init__(self, table: Location, writer: str, token: Location) -> None:
        self._table, self._token, self._file = table, token, table / f"{LOCK}-{writer}"
        self._renewed = (0.0, 0.0)

    def take(self, stop_writer: Callable[[str], None], stack: ExitStack) -> Callable[[], None]:
        stack.callback(self._file.delete)
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.05
        while True:
            self._renew()
            if not (rival := self._rival(stop_writer)):
                break
            self._file.delete()
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"another writer has held the lock {self._table / rival} for too long; try again"
                )
            time.sleep(random.uniform(0, pause := min(2 * pause, RENEW_SECONDS)))
        done = threading.Event()
        renewing = threading.Thread(target=self._keep, args=(done,), name="fastpart-lock", daemon=True)
        renewing.start()
        stack.callback(renewing.join)
        stack.callback(done.set)
        return self._check

    def _renew(self) -> None:
        began = time.monotonic(), time.time()  # Only the second clock runs while a machine sleeps.
        self._table.filesystem.copy_file(self._token.path, self._file.path)
        self._renewed = began

    def _rival(self, stop_writer: Callable[[str], None]) -> str | None:
        markers = {
            name: info.mtime_ns for name, info in self._table.entries().items() if name.startswith(f"{LOCK}-")
        }
        now = markers.pop(self._file.name, None)  # By the store's clock.
        for name, mtime in markers.items():
            writer = name.removeprefix(f"{LOCK}-")
            if not is_gone(writer) and not (now and mtime and now - mtime > SILENCE_SECONDS * 1e9):
                return name
            stop_writer(writer)
            with suppress(OSError):
                (self._table / name).delete()
        return None

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(OSError):
                self._check()
                self._renew()

    def _check(self) -> None:
        if max(time.monotonic() - self._renewed[0], time.time() - self._renewed[1]) > SILENCE_SECONDS / 2:
            raise TimeoutError(
                f"the lock of {self._table} could not be renewed in time, so another writer may have it"
            )
