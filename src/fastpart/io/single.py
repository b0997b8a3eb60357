"""Replaces one file, whole or not at all."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import pyarrow as pa
from pyarrow import fs

from fastpart._kernels.threads import start
from fastpart.io.commit import CommitUnknownError, warn
from fastpart.io.locks import new_writer
from fastpart.io.paths import Location, PathLike, locate, sync_handle
from fastpart.io.staging import abandoned, prefix_beside

_SYNC_SECONDS = 0.2


@contextmanager
def whole_file(path: PathLike | Location) -> Iterator[pa.NativeFile]:
    """Yield a stream whose bytes replace the file only if the block ends well."""
    target = locate(path)
    before = target.filesystem.get_file_info(target.path)
    if before.type == fs.FileType.Directory:
        raise IsADirectoryError(f"{target} is a folder; name a file")
    if target.is_local and before.type == fs.FileType.Unknown:
        with open(target.path, "wb") as device:  # A pipe or /dev/null must not be replaced.
            yield pa.PythonFile(device, "w")
        return
    target = target.real()
    if target.is_local and not target.parent.is_folder():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    with suppress(OSError):
        for left in abandoned(target.parent, target.parent.names(), prefix_beside(target)):
            left.delete()
    with new_writer() as writer:
        staged = target.parent / (prefix_beside(target) + writer)
        try:
            with staged.create() as stream:
                if target.is_local and before.is_file:
                    _copy_access(target.path, staged.path)
                with _syncing(stream) if target.is_local else nullcontext():
                    yield stream
            staged.sync()
            try:
                staged.place_at(target)
            except BaseException as error:
                if not _has_changed(target, before, error):
                    raise
        except BaseException:
            with suppress(OSError):
                staged.delete()
            raise
        try:
            target.parent.sync()
            staged.delete()
        except (OSError, KeyboardInterrupt) as error:
            warn(f"{target} has been written, but the write could not clean up ({error!r})")


@contextmanager
def _syncing(stream: pa.NativeFile) -> Iterator[None]:
    """Send a file to its disk while it grows, so that little is left to wait for at its end."""
    handle, has_ended = os.dup(stream.fileno()), threading.Event()

    def keep_up() -> None:
        while not has_ended.wait(_SYNC_SECONDS):
            sync_handle(handle)

    with ExitStack() as stack:
        stack.callback(os.close, handle)
        stack.callback(start(keep_up, 1))
        stack.callback(has_ended.set)
        yield


def _copy_access(old: str, new: str) -> None:
    about = os.stat(old)
    with suppress(OSError):  # Only some users may give a file away.
        os.chown(new, about.st_uid, about.st_gid)
    os.chmod(new, about.st_mode & 0o7777)
    with suppress(OSError, AttributeError):
        os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))


def _has_changed(target: Location, before: fs.FileInfo, error: BaseException) -> bool:
    try:
        after = target.filesystem.get_file_info(target.path)
    except OSError as silence:
        raise CommitUnknownError(
            f"the store went silent as {target} was put in place ({error!r}); when it answers, the file's time tells whether it is new"
        ) from silence
    return (after.size, after.mtime_ns) != (before.size, before.mtime_ns)
