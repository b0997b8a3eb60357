"""Disks and mounts that the operating system serves."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from pyarrow import NativeFile, OSFile, fs

from fastpart._runtime.threads import run_each
from fastpart.io.storage.store import Stamp, Store

_CANNOT_SYNC = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.ENOTTY,
)  # Some filesystems cannot sync a folder, or at all.


class LocalStore(Store):
    has_latency = False
    has_os_paths = True

    def each(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(map(request, items))

    def spark_uri(self, path: str) -> str:
        return f"file:{path}"

    def resolve_links(self, path: str) -> str:
        return os.path.realpath(path)

    def list_names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def open(self, path: str) -> NativeFile:
        return OSFile(path)  # Unlike the filesystem's own streams, it has a file descriptor.

    def stamp_open_file(self, path: str, stream: NativeFile) -> Stamp:
        return stamp_descriptor(stream.fileno())

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        stamps = {}
        for name in names:
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(f"{folder}/{name}")
                stamps[name] = Stamp(status.st_size, status.st_mtime_ns)
        return stamps

    def create(self, path: str) -> NativeFile:
        return OSFile(path, "w")

    def place(self, source: str, target: str) -> None:
        os.rename(source, target)

    def inherit_access(self, path: str, folder: str) -> None:
        inherit_access(path, os.stat(folder))

    def sync(self, paths: Collection[str]) -> None:
        run_each(_sync_path, paths, waits=True)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)

    def delete_empty_folder(self, path: str) -> None:
        os.rmdir(path)

    def delete_tree(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if os.path.islink(path) or os.path.isfile(path):
                os.unlink(path)
            else:
                shutil.rmtree(path)


LOCAL = LocalStore(fs.LocalFileSystem())


def stamp_descriptor(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    return Stamp(status.st_size, status.st_mtime_ns)


def inherit_access(path: str, folder: os.stat_result) -> bool:
    """Give a file or folder another folder's group, and let those who may write that folder change or read it.

    Return whether it has the group: a user can give files only to groups that they are in.
    """
    own = os.stat(path)
    has_group = own.st_gid == folder.st_gid
    if not has_group:
        with suppress(OSError):
            os.chown(path, -1, folder.st_gid)
            has_group = True
    is_folder, added = stat.S_ISDIR(own.st_mode), 0
    if has_group and is_folder:
        added |= folder.st_mode & stat.S_ISGID
    if not folder.st_mode & stat.S_ISVTX:  # In a sticky folder, users may not touch each other's files.
        if has_group and folder.st_mode & stat.S_IWGRP:
            added |= folder.st_mode & (stat.S_IRWXG if is_folder else stat.S_IRGRP)
        if folder.st_mode & stat.S_IWOTH:
            added |= folder.st_mode & (stat.S_IRWXO if is_folder else stat.S_IROTH)
    if added & ~own.st_mode:
        with suppress(OSError):  # Some mounts have no modes.
            os.chmod(path, stat.S_IMODE(own.st_mode) | added)
    return has_group


def sync_descriptor(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the bytes in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def _sync_path(path: str) -> None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
