"""The lock of a table: a lock on a file where that excludes every writer, and otherwise a marker file too."""

import logging
import math
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

from fastpart.errors import NoFileLocksError
from fastpart.io.commit.writer_ids import describe_process, is_gone
from fastpart.io.storage.location import Location

LOCK = ".fastpart-lock"
MARKER = f"{LOCK}-"  # The writer's id follows.
LOCK_TIMEOUT_SECONDS = 300.0
# A holder renews its marker this often. It gives up after half of the expiry, and loses the lock after all of it.
RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 60.0
_QUIET_WAIT_SECONDS = 2.0  # A longer wait is logged as a warning.
_FIRST_PAUSE_SECONDS = 0.002
_MAX_HOLDER_BYTES = 1000

logger = logging.getLogger(__name__)


class _Moment(NamedTuple):
    """A time by two clocks. The first cannot be set back, and only the second runs while a machine sleeps."""

    monotonic: float
    wall: float


_NEVER = _Moment(0.0, 0.0)


class Wait:
    """One writer's wait for others. It tells the user once, and ends in a TimeoutError."""

    def __init__(self, table: Location) -> None:
        self._table, self._start, self._timeout = table, time.monotonic(), _read_timeout()
        self._pause, self._has_warned = _FIRST_PAUSE_SECONDS, False

    def pause(self, describe_holder: Callable[[], str], longest_pause: float) -> None:
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise TimeoutError(
                f"gave up after {self._timeout:g} s on the lock of {self._table}, which {describe_holder()} holds; "
                "let that finish or end it, or set FASTPART_LOCK_TIMEOUT to more seconds"
            )
        if self._pause == _FIRST_PAUSE_SECONDS:
            logger.debug("waiting for the lock of %s", self._table)
        if waited >= _QUIET_WAIT_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "waiting up to %g s for the lock of %s, which %s holds",
                self._timeout,
                self._table,
                describe_holder(),
            )
        self._pause = min(2 * self._pause, longest_pause)
        time.sleep(random.uniform(0, self._pause))


class Lock:
    """A ``with`` block in which one writer holds a table's lock.

    A lock on a file ends with its process. A marker expires, so its holder may lose it while it is stalled. Whoever
    takes it over first calls ``stop_writer(id)``, which must see that the old holder can commit nothing.
    """

    def __init__(self, table: Location, writer: str, stop_writer: Callable[[str], None]) -> None:
        self._table, self._stop_writer = table, stop_writer
        self._marker = table / f"{MARKER}{writer}"
        self._release_file, self._release_marker = ExitStack(), ExitStack()
        self._renewed_at = _NEVER
        self.can_be_lost = True

    def __enter__(self) -> Self:
        wait = Wait(self._table)
        try:
            if self._lock_file(wait):
                self.can_be_lost = not self._table.store.is_on_private_disk(self._table.path)
            if self.can_be_lost:
                self._take_marker(wait)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        logger.debug(
            "took the lock of %s, by a %s", self._table, "marker" if self.can_be_lost else "file lock"
        )
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            with self._release_file:
                self._release_marker.close()
            logger.debug("released the lock of %s", self._table)
        except OSError:
            if error is None:  # Otherwise the first error says more.
                raise

    def check_not_expired(self) -> None:
        """Raise if the lock may have expired, going by the clock alone."""
        if not self._is_fresh():
            raise self._describe_loss()

    def confirm(self) -> None:
        """Raise unless the lock is still held. For a marker, that is a request."""
        if not self._is_held():
            raise self._describe_loss()

    def retake_if_lost(self) -> bool:
        """Take the lock again if it may have been lost, and return whether that was so."""
        if self._is_held():
            return False
        logger.debug("lost the lock of %s", self._table)
        self._renewed_at = _NEVER
        self._release_marker.close()
        self._take_marker(Wait(self._table))
        return True

    def _lock_file(self, wait: Wait) -> bool:
        """Return False if the storage has no locks on files."""
        file = self._table / LOCK
        try:
            while not file.store.try_lock_file(file.path, describe_process(), self._release_file):
                wait.pause(lambda: _read_holder(file), longest_pause=0.05)
        except NoFileLocksError:
            return False
        return True

    def _take_marker(self, wait: Wait) -> None:
        """A store's listings are consistent, so of two writers that each leave a marker and list, one sees the other's."""
        self._release_marker.callback(self._marker.delete)
        while True:
            began = self._write_marker()
            rival = self._find_rival()
            if rival is None:
                break
            self._marker.delete()
            wait.pause(partial(_read_holder, rival), longest_pause=RENEW_SECONDS)
        self._renewed_at, is_released = began, threading.Event()
        renewing = threading.Thread(
            target=self._keep_renewing, args=(is_released,), name="fastpart-lock", daemon=True
        )
        renewing.start()
        self._release_marker.callback(renewing.join)
        self._release_marker.callback(is_released.set)

    def _write_marker(self) -> _Moment:
        began = _Moment(time.monotonic(), time.time())
        self._marker.write_bytes(f"{describe_process()}\n".encode())
        return began

    def _find_rival(self) -> Location | None:
        """Return the marker of another writer that is at work, and clear away those of writers that are not."""
        times = {
            name: info.mtime_ns for name, info in self._table.entries().items() if name.startswith(MARKER)
        }
        now = times.pop(self._marker.name, None)  # By the store's clock.
        for name, renewed in times.items():
            writer = name.removeprefix(MARKER)
            has_expired = now and renewed and now - renewed > EXPIRY_SECONDS * 1e9
            if not is_gone(writer) and not has_expired:
                return self._table / name
            logger.debug("taking over the lock of %s from writer %s", self._table, writer)
            self._stop_writer(writer)
            with suppress(OSError):
                (self._table / name).delete()
        return None

    def _keep_renewing(self, is_released: threading.Event) -> None:
        while not is_released.wait(RENEW_SECONDS) and self._is_fresh():
            with suppress(OSError):
                began = self._write_marker()
                if self._is_fresh():  # A renewal that came too late must not revive the lock.
                    self._renewed_at = began

    def _is_held(self) -> bool:
        return not self.can_be_lost or (self._marker.is_file() and self._is_fresh())

    def _describe_loss(self) -> TimeoutError:
        return TimeoutError(
            f"the lock of {self._table} was not renewed in time, so another writer may have taken it"
        )

    def _is_fresh(self) -> bool:
        age = max(time.monotonic() - self._renewed_at.monotonic, time.time() - self._renewed_at.wall)
        return not self.can_be_lost or age <= EXPIRY_SECONDS / 2


def is_held_by(table: Location, writer: str) -> bool:
    """Tell whether a writer still seems to be at work on a table. It takes no lock, and needs no right to write."""
    if is_gone(writer):
        return False
    marker = (table / f"{MARKER}{writer}").info()
    if marker.is_file:
        return not marker.mtime_ns or time.time() - marker.mtime_ns / 1e9 <= EXPIRY_SECONDS
    return table.store.is_locked((table / LOCK).path)


def _read_holder(file: Location) -> str:
    with suppress(OSError, ValueError):
        if text := file.read_bytes(_MAX_HOLDER_BYTES):
            line = text.decode(errors="replace").partition("\n")[0]
            return "".join(filter(str.isprintable, line))
    return "another writer"


def _read_timeout() -> float:
    text = os.environ.get("FASTPART_LOCK_TIMEOUT", "").strip()
    if not text:
        return LOCK_TIMEOUT_SECONDS
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"FASTPART_LOCK_TIMEOUT must be a number of seconds, got {text!r}")
