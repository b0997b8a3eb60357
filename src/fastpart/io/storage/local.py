"""Disks and mounts that the operating system serves."""

import errno
import fcntl
import os
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from pyarrow import BufferedOutputStream, NativeFile, OSFile, fs

from fastpart._runtime.threads import run_each, start_in_background
from fastpart.io.partition_paths import is_hidden
from fastpart.io.storage import file_locks
from fastpart.io.storage.store import FinishLater, Item, Listing, Result, Stamp, Store

# Some filesystems cannot sync a folder, or at all.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)
_WRITE_BUFFER_BYTES = 128 << 10  # Without it, each Parquet page and each page header is a system call.
_SYNC_INTERVAL_SECONDS = 0.2


class LocalStore(Store):
    """The operating system's files. `Store` says what each method does."""

    has_latency = False
    has_os_paths = True
    reread_pauses_seconds = ()

    def run_requests(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return list(map(request, items))

    def run_tasks(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        run: Callable[..., list[Result]] = run_each,
    ) -> list[Result]:
        return run(task, items)

    def limit_requests(self, items: list[Item], max_requests: int) -> list[Item]:
        return items

    def spark_uri(self, path: str) -> str:
        return f"file:{path}"

    def resolve_links(self, path: str) -> str:
        return os.path.realpath(path)

    def is_link(self, path: str) -> bool:
        return os.path.islink(path)

    def spill_dir_in(self, folder: str) -> str:
        return folder

    def is_pipe_or_device(self, info: fs.FileInfo) -> bool:
        return info.type == fs.FileType.Unknown

    def list_names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str, sizes: bool) -> Listing:
        found = Listing()
        waiting = [""]
        while waiting:
            prefix = waiting.pop()
            with suppress(FileNotFoundError), os.scandir(f"{folder}/{prefix}") as entries:
                for entry in entries:
                    name = entry.name
                    if is_hidden(name):
                        found.hidden.add(prefix + name)
                    elif entry.is_file():
                        try:
                            found.data[prefix + name] = entry.stat().st_size if sizes else 0
                        except FileNotFoundError:
                            continue
                    elif entry.is_dir():
                        waiting.append(f"{prefix}{name}/")
                        if entry.is_symlink():
                            found.links.add(prefix + name)
        return found

    def is_known_missing(self, path: str) -> bool:
        return not os.path.lexists(path)

    def list_names_if_local(self, folder: str) -> list[str]:
        return self.list_names(folder)

    def read_bytes_if_local(self, path: str, max_bytes: int) -> bytes | None:
        return self.read_bytes(path, max_bytes)

    def stamp_files_if_local(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        return self.stamp_files(folder, names)

    def open(self, path: str) -> NativeFile:
        return OSFile(path)  # Unlike the filesystem's own streams, it has a file descriptor.

    def read_buffer_bytes(self, max_bytes: int) -> int:
        return 0

    @contextmanager
    def guard_open_file(self, stream: NativeFile, stamp: Stamp | None, error: Exception) -> Iterator[None]:
        descriptor = os.dup(stream.fileno())  # A reader may close the stream.
        try:
            try:
                yield
            except (ValueError, OSError):  # If the file has changed, that explains the failure better.
                if _stamp_descriptor(descriptor) == stamp:
                    raise
            if _stamp_descriptor(descriptor) != stamp:
                raise error
        finally:
            os.close(descriptor)

    def stamp_open_file(self, path: str, stream: NativeFile) -> Stamp:
        return _stamp_descriptor(stream.fileno())

    def stamp_file(self, path: str) -> Stamp | None:
        folder, _, name = path.rpartition("/")
        return self.stamp_files(folder, [name]).get(name)  # The file need not be readable.

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        stamps = {}
        for name in names:
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(f"{folder}/{name}")
                stamps[name] = Stamp(status.st_size, status.st_mtime_ns)
        return stamps

    def identify_file(self, path: str) -> object:
        stamp = self.stamp_file(path)
        return (
            None if stamp is None else (stamp, os.stat(path).st_ino)
        )  # A rename keeps the time and the inode.

    def check_parent_exists(self, path: str) -> None:
        folder = os.path.dirname(path)
        if not self.contains_folder(folder):
            raise FileNotFoundError(f"cannot write {path}: there is no folder {folder}")

    def create(self, path: str) -> NativeFile:
        return OSFile(path, "w")

    @contextmanager
    def create_buffered(
        self, path: str, max_buffer_bytes: int, finish_later: FinishLater
    ) -> Iterator[NativeFile]:
        with self.create(path) as raw, BufferedOutputStream(raw, _WRITE_BUFFER_BYTES) as stream:
            yield stream
            stream.flush()
            descriptor = os.dup(raw.fileno())
        finish_later(partial(_sync_and_close, descriptor), 0)

    @contextmanager
    def create_replacement(self, path: str, old_path: str | None) -> Iterator[NativeFile]:
        with self.create(path) as stream:
            if old_path is not None:
                _copy_access(old_path, path)
            with _sync_while_writing(stream):
                yield stream

    def place(self, source: str, target: str) -> None:
        os.rename(source, target)

    def cancel_place(self, source: str) -> None:
        with suppress(OSError):  # A disk has done with a rename when it answers.
            self.delete(source)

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

    def delete_tree_in_use(self, path: str) -> None:
        new_path = f"{path}x"  # Still a staging folder's name, so that it is swept if this process is killed.
        self.place(path, new_path)
        self.delete_tree(new_path)

    def start_deleting_tree(self, path: str) -> Callable[[], None]:
        return partial(self.delete_tree, path)

    def try_lock_file(self, path: str, holder: str, release: ExitStack) -> bool:
        return file_locks.try_lock_file(path, holder, release)

    def is_locked(self, path: str) -> bool:
        return file_locks.is_locked(path)

    def is_on_private_disk(self, path: str) -> bool:
        return file_locks.is_on_private_disk(path)


LOCAL = LocalStore(fs.LocalFileSystem())


def _stamp_descriptor(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    return Stamp(status.st_size, status.st_mtime_ns)


def inherit_access(path: str, folder: os.stat_result) -> bool:
    """Give a file or folder another folder's group, and let those who may write that folder change or read it.

    Return whether it has the group: a user can give files only to groups that they are in.
    """
    status = os.stat(path)
    has_group = status.st_gid == folder.st_gid
    if not has_group:
        with suppress(OSError):
            os.chown(path, -1, folder.st_gid)
            has_group = True
    is_folder, added = stat.S_ISDIR(status.st_mode), 0
    if has_group and is_folder:
        added |= folder.st_mode & stat.S_ISGID
    if not folder.st_mode & stat.S_ISVTX:  # In a sticky folder, users may not touch each other's files.
        if has_group and folder.st_mode & stat.S_IWGRP:
            added |= folder.st_mode & (stat.S_IRWXG if is_folder else stat.S_IRGRP)
        if folder.st_mode & stat.S_IWOTH:
            added |= folder.st_mode & (stat.S_IRWXO if is_folder else stat.S_IROTH)
    if added & ~status.st_mode:
        with suppress(OSError):  # Some mounts have no modes.
            os.chmod(path, stat.S_IMODE(status.st_mode) | added)
    return has_group


def _copy_access(old: str, new: str) -> None:
    status = os.stat(old)
    with suppress(OSError):  # Only some users may give a file away.
        os.chown(new, status.st_uid, status.st_gid)
    os.chmod(new, stat.S_IMODE(status.st_mode))
    with suppress(OSError, AttributeError):
        os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))


@contextmanager
def _sync_while_writing(stream: NativeFile) -> Iterator[None]:
    """Send a file to its disk while it grows, so that little is left to wait for at its end."""
    descriptor, has_ended = os.dup(stream.fileno()), threading.Event()

    def keep_syncing() -> None:
        while not has_ended.wait(_SYNC_INTERVAL_SECONDS):
            sync_descriptor(descriptor)

    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.callback(start_in_background(keep_syncing, 1))
        stack.callback(has_ended.set)
        yield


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


def _sync_and_close(descriptor: int) -> None:
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _sync_path(path: str) -> None:
    with suppress(FileNotFoundError):
        _sync_and_close(os.open(path, os.O_RDONLY))
