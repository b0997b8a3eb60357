"""A writer in a process of its own, whose commit meets a fault at one of its steps."""

import os
import signal
import threading
import time
import warnings
from contextlib import contextmanager

import pyarrow as pa

import fastpart as fp
from tests.forking import CONTEXT
from tests.io.stores import s3_client

RETURNED, RAISED, UNKNOWN, KILLED = 0, 1, 2, -signal.SIGKILL


def rows(start, stop):
    return pa.table({"id": range(start, stop), "day": [start % 3 + at % 2 for at in range(stop - start)]})


def write(table, path, mode, filesystem=None, count=1, **options):
    return fp.write_buckets(
        table, path, "id", count, partition_by="day", mode=mode, filesystem=filesystem, **options
    )


class Steps:
    """Counts a commit's changes to a disk or a store, and says which of them fail."""

    def __init__(self, fault, step, reached):
        self.fault, self._left, self._reached, self._lock = fault, step, reached, threading.Lock()

    def take(self, carry_out, kill, is_change=True):
        """Return whether the step seems to succeed."""
        with self._lock:
            self._left -= is_change
            is_now, is_past = is_change and self._left == -1, self._left < 0
        if is_now:
            self._reached.set()
            time.sleep(0.002)  # A second writer may come in now.
            if self.fault == "kill":
                kill()
            if self.fault in ("lost answer", "interrupt", "silence"):
                carry_out()
            return False
        if is_past and (self.fault in ("silence", "kill") or (self.fault == "outage" and is_change)):
            return False
        return carry_out()


def _fail_disk(steps):
    def wrapped(function):
        def call(*given, **options):
            if not steps.take(
                lambda: function(*given, **options) or True, lambda: os.kill(os.getpid(), signal.SIGKILL)
            ):
                raise KeyboardInterrupt if steps.fault == "interrupt" else OSError(5, "Input/output error")

        return call

    for name in ("rename", "unlink", "fsync", "mkdir", "rmdir"):
        setattr(os, name, wrapped(getattr(os, name)))


def _run(path, mode, port, fault, step, reached, committing):
    def progress(name, share):
        if name == "Writing" and share == 1 and not committing.is_set():
            committing.set()
            if port is None:
                _fail_disk(Steps(fault, step, reached))

    warnings.simplefilter("ignore")
    try:
        write(
            rows(10, 14),
            path,
            mode,
            port and s3_client(port, "faulty"),
            2 if mode == "replace" else 1,
            progress=progress,
        )
    except fp.CommitUnknownError:
        os._exit(UNKNOWN)
    except (OSError, ValueError, KeyboardInterrupt):
        os._exit(RAISED)
    os._exit(RETURNED)


@contextmanager
def faulty_writer(path, mode, s3, fault, step):
    """Start one, and yield its process and an event that is set when it comes to that step."""
    reached, committing = CONTEXT.Event(), CONTEXT.Event()
    process = CONTEXT.Process(
        target=_run, args=(path, mode, s3 and s3.port, fault, step, reached, committing)
    )
    steps = Steps(fault, step, reached)

    def gate(request, carry_out):
        if "faulty" not in request.headers.get("Authorization", "") or not committing.is_set():
            return carry_out()
        # Until an upload completes it has changed nothing, and a folder's marker is nothing to readers.
        is_idle = (
            request.method in ("GET", "HEAD")
            or request.path.endswith("/")
            or {"uploads", "partNumber"} & set(request.args)
        )
        return steps.take(carry_out, process.kill, not is_idle)

    if s3:
        s3.gate = gate
    process.start()
    try:
        yield process, reached
    finally:
        process.kill()
        process.join()
        if s3:
            s3.gate = None


def kill_at(event, code):
    """Run code in a process that is killed just before the first deletion or rename that matches a pattern."""
    script = f"""
import os, re, signal, sys, fastpart as fp
def hook(name, given):
    if name in ("os.remove", "os.rename") and re.search({event!r}, " ".join([name, *map(str, given[:2])])):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
{code}"""
    assert run_in_process(script) == KILLED


def run_in_process(script):
    """Return the exit code. A fork of the server has done the slow imports already."""
    process = CONTEXT.Process(target=_run_in, args=(os.getcwd(), script))
    process.start()
    process.join()
    return process.exitcode


def _run_in(folder, script):
    os.chdir(folder)
    exec(script, {})
