"""Stalls a writer at one of its steps, lets a rival do its work meanwhile, and wakes it."""

import datetime
import errno
import fcntl
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from fastpart.io.commit import locks
from fastpart.io.storage.location import locate
from tests.io.stores import s3_client

PLACES = ["disk", "disk without locks", "s3"]


class Stall:
    """Counts a writer's steps. Before the chosen one it runs the rival, and any other step waits for that too."""

    def __init__(self, step, rival):
        self._steps_left, self._rival, self._turn = step, rival, threading.Lock()
        self.was_reached = False

    def before_step(self):
        with self._turn:
            self._steps_left -= 1
            if self._steps_left == -1:
                self.was_reached = True
                self._rival()


def refuse_file_locks(patch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    patch.setattr(fcntl, "flock", flock)


def expire_markers(path, s3=None):
    """Spare the test the wait. The holder's own clock does not show it, which is the harder case."""
    age = locks.EXPIRY_SECONDS + 10
    if s3 is None:
        for marker in Path(path).glob(f"{locks.MARKER}*"):
            os.utime(marker, (marker.stat().st_mtime - age,) * 2)
        return
    for name, key in s3.list_objects(path).items():
        if locks.MARKER in name:
            key.last_modified -= datetime.timedelta(seconds=age)


@contextmanager
def stalling_on_disk(step, rival):
    """Every change to the disk is a step."""
    is_rivals_turn = threading.Event()

    def run_rival():
        is_rivals_turn.set()
        rival()
        is_rivals_turn.clear()

    def wrap(function):
        def call(*given, **options):
            if not is_rivals_turn.is_set() and threading.current_thread() is threading.main_thread():
                stall.before_step()
            return function(*given, **options)

        return call

    stall = Stall(step, run_rival)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "unlink", "fsync", "mkdir", "rmdir", "open"):
            patch.setattr(os, name, wrap(getattr(os, name)))
        yield stall, None


@contextmanager
def stalling_on_s3(step, rival, s3):
    """Every request of the filesystem that it yields is a step. The stalled one is carried out afterwards."""
    stall = Stall(step, rival)

    def gate(request, carry_out):
        if "stalled" in request.headers.get("Authorization", ""):
            stall.before_step()
        return carry_out()

    locate("bucket", s3.filesystem)  # pyarrow makes no new client while another's request is under way.
    s3.gate = gate
    try:
        yield stall, s3_client(s3.port, "stalled")
    finally:
        s3.gate = None
