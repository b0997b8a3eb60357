"""Who a writer is, and whether it is still there."""

import getpass
import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# A writer's id is three numbers in hexadecimal, of these many digits: its machine, its process and a random one.
_MACHINE_DIGITS, _PID_DIGITS, _RANDOM_DIGITS = 12, 8, 12

_running: set[str] = set()  # This process's writers.


@contextmanager
def new_writer_id() -> Iterator[str]:
    """Yield an id from which others on this machine can tell when the writer is gone."""
    writer = f"{_identify_machine()}{os.getpid():0{_PID_DIGITS}x}{os.urandom(_RANDOM_DIGITS // 2).hex()}"
    _running.add(writer)
    try:
        yield writer
    finally:
        _running.discard(writer)


def is_gone(writer: str) -> bool:
    """Tell whether a writer has provably ended."""
    if len(writer) != _MACHINE_DIGITS + _PID_DIGITS + _RANDOM_DIGITS or not writer.startswith(
        _identify_machine()
    ):
        return False
    try:
        pid = int(writer[_MACHINE_DIGITS:-_RANDOM_DIGITS], 16)
        if pid == os.getpid():
            return writer not in _running
        os.kill(pid, 0)  # Signal 0 is never sent; it only asks whether there is such a process.
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def describe_process() -> str:
    """Name this process for a person who must find it."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    return f"process {os.getpid()} of {user} on {socket.gethostname()}"


@cache
def _identify_machine() -> str:
    """Name the set of processes whose ids this one can look up."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:_MACHINE_DIGITS]
