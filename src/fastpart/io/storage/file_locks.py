"""The operating system's lock on a file, and the mounts on which it is not enough."""

import errno
import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from fastpart.errors import NoFileLocksError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_MOUNTS = Path("/proc/self/mountinfo")
# Only one machine can use such a disk. On any other mount, a lock may succeed and yet exclude only this machine.
_PRIVATE_DISKS = {
    "bcachefs",
    "btrfs",
    "ext2",
    "ext3",
    "ext4",
    "f2fs",
    "overlay",
    "ramfs",
    "tmpfs",
    "xfs",
    "zfs",
}


def try_lock_file(path: str, holder: str, release: ExitStack) -> bool:
    """Lock a file unless another has it, and add its unlocking and deletion to ``release``. NFS cannot lock a folder."""
    with ExitStack() as attempt:
        descriptor = _open_lock_file(path)
        attempt.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            Path(path).unlink(missing_ok=True)
            raise NoFileLocksError from error
        # Closing is not enough, since a forked child may hold the descriptor too.
        attempt.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        try:
            if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return False  # The last holder has deleted this file, and the lock is now on the next.
        except FileNotFoundError:
            return False
        attempt.callback(Path(path).unlink, missing_ok=True)
        if not is_locked(path):  # Some mounts grant every lock.
            raise NoFileLocksError
        with suppress(OSError):
            os.write(descriptor, f"{holder}\n".encode())
        release.push(attempt.pop_all())
        return True


def is_locked(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class _Mount(NamedTuple):
    device: str
    folder: str
    filesystem_type: str


def is_on_private_disk(path: str) -> bool:
    try:
        device = os.stat(path).st_dev
        mounts = _read_mounts()
    except OSError:
        return False
    matches = [mount for mount in mounts if mount.device == f"{os.major(device)}:{os.minor(device)}"]
    if (
        not matches
    ):  # Btrfs and overlays show devices of their own, so the nearest mount above the path decides.
        matches = [mount for mount in mounts if f"{path}/".startswith(f"{mount.folder.rstrip('/')}/")]
        matches.sort(key=lambda mount: len(mount.folder))
    return bool(matches) and matches[-1].filesystem_type in _PRIVATE_DISKS


def _read_mounts() -> list[_Mount]:
    """The fields are given in proc(5)."""
    lines = [line.split() for line in _MOUNTS.read_text(errors="replace").split("\n") if line]
    return [
        _Mount(device=fields[2], folder=fields[4], filesystem_type=fields[fields.index("-") + 1])
        for fields in lines
        if "-" in fields
    ]


def _open_lock_file(path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:
        if not os.path.exists(path):
            raise
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # Another user has only just made it.
    with suppress(OSError):  # Another user who may write the table may have to wait on it.
        os.fchmod(descriptor, 0o666)
    return descriptor
