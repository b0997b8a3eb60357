"""Replaces one file, whole or not at all."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

import pyarrow as pa
from pyarrow import fs

from fastpart._runtime.threads import start_in_background
from fastpart.errors import CommitUnknownError
from fastpart.io.commit.protocol import warn_after_commit
from fastpart.io.commit.staging import list_abandoned, prefix_beside
from fastpart.io.commit.stamps import read_stamp
from fastpart.io.commit.writers import new_writer
from fastpart.io.storage.local import sync_descriptor
from fastpart.io.storage.location import Location, PathLike, locate

_SYNC_SECONDS = 0.2


@contextmanager
def whole_file(path: PathLike | Location) -> Iterator[pa.NativeFile]:
    """Yield a stream whose bytes replace the file only if the block ends well."""
    target = locate(path)
    _, before = target.together(partial(target.store.check_exists, target.path), target.info)
    if before.type == fs.FileType.Directory:
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if target.os_path and before.type == fs.FileType.Unknown:
        with open(target.path, "wb") as device:  # A pipe or /dev/null must not be replaced.
            yield pa.PythonFile(device, "w")
        return
    target = target.real()
    if target.os_path and not target.parent.is_folder():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    with suppress(OSError):
        for left in list_abandoned(target.parent, target.parent.names(), prefix_beside(target)):
            left.delete()
    with new_writer() as writer:
        staged = target.parent / (prefix_beside(target) + writer)
        try:
            with staged.create() as stream:
                if target.os_path and before.is_file:
                    _copy_access(target.path, staged.path)
                with _syncing(stream) if target.os_path else nullcontext():
                    yield stream
            staged.sync()
            _replace(target, staged)
        except BaseException:
            with suppress(OSError):
                staged.delete()
            raise
        try:
            target.parent.sync()
            staged.delete()
        except (OSError, KeyboardInterrupt) as error:
            warn_after_commit(f"{target} has been written, but the write could not clean up ({error!r})")


@contextmanager
def _syncing(stream: pa.NativeFile) -> Iterator[None]:
    """Send a file to its disk while it grows, so that little is left to wait for at its end."""
    handle, has_ended = os.dup(stream.fileno()), threading.Event()

    def keep_up() -> None:
        while not has_ended.wait(_SYNC_SECONDS):
            sync_descriptor(handle)

    with ExitStack() as stack:
        stack.callback(os.close, handle)
        stack.callback(start_in_background(keep_up, 1))
        stack.callback(has_ended.set)
        yield


def _copy_access(old: str, new: str) -> None:
    about = os.stat(old)
    with suppress(OSError):  # Only some users may give a file away.
        os.chown(new, about.st_uid, about.st_gid)
    os.chmod(new, about.st_mode & 0o7777)
    with suppress(OSError, AttributeError):
        os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))


def _replace(target: Location, staged: Location) -> None:
    """Return or raise only on proof about this very file: a rival may have replaced the target too."""
    ours, before = target.together(partial(_identify, staged), partial(_identify, target))
    try:
        staged.place_at(target)
    except BaseException as error:
        unknown = CommitUnknownError(
            f"it is unknown whether {target} was replaced ({error!r}); it is whole either way, and its time tells which"
        )
        try:
            staged.delete()  # A request that is still on its way then finds no source.
        except OSError:
            if target.store.has_latency:
                raise unknown from error
        try:
            after = _identify(target)
        except OSError as later_error:
            raise unknown from later_error
        if after == before:
            raise
        if after != ours:
            raise unknown from error


def _identify(file: Location) -> object:
    """A rename keeps a file's time and its inode, and a copy of a small file its ETag."""
    stamp = read_stamp(file)
    return (stamp, os.stat(file.path).st_ino) if stamp and file.os_path else stamp
