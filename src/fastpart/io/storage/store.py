"""The interface of storage, with the behaviour of a remote filesystem that has folders and renames, such as HDFS."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pyarrow import NativeFile, PythonFile, fs

from fastpart._runtime.threads import run_each, start_in_background
from fastpart.errors import NoFileLocksError
from fastpart.io.partition_paths import is_hidden
from fastpart.io.storage.uploads import BufferedUpload

Item = TypeVar("Item")
Result = TypeVar("Result")
# Takes the work that ends a file, to run it in the background, and the bytes that this work keeps in memory.
FinishLater = Callable[[Callable[[], None], int], None]

_READ_ATTEMPTS = 3

logger = logging.getLogger(__name__)


class Stamp(NamedTuple):
    """What tells a file from another that later takes its name. A part that is not known is None."""

    size: int | None = None
    modified_ns: int | None = None
    etag: str | None = None

    def matches(self, found: "Stamp") -> bool:
        return all(part is None or part == other for part, other in zip(self, found, strict=True))


@dataclass(frozen=True)
class Listing:
    """What lies under a folder, by relative path.

    Attributes:
        data: The files that Spark would read, with their sizes.
        hidden: The files and folders that it would skip, without their contents.
        links: The folders that are symbolic links.
    """

    data: dict[str, int] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)

    def add(self, prefix: str, other: "Listing") -> None:
        self.data.update({prefix + name: size for name, size in other.data.items()})
        self.hidden.update(prefix + name for name in other.hidden)
        self.links.update(prefix + name for name in other.links)


class Store:
    """A pyarrow filesystem, with what it can do. It holds no other state, and pickles whenever the filesystem does.

    A new kind of storage is a subclass that `location.open_store` knows. Where kinds of storage need different steps,
    add a method here, so that callers need not ask. The properties are for the few that choose a whole strategy.

    Attributes:
        has_latency: Whether a request takes long enough that many should be under way at once.
        has_os_paths: Whether the operating system takes its paths, so that there are links, locks and file descriptors.
        has_folders: Whether a folder is a thing of its own, and not just a prefix of names.
        can_rename: Whether `place` moves a file. Otherwise it copies, and the source stays.
        max_file_bytes: The largest file that `place` can take, if there is a limit.
        reread_pauses_seconds: The pause before each new read of a small file that did not parse. A remote file that
            is replaced between its open and its read gives the new bytes at the old length.
    """

    has_latency = True
    has_os_paths = False
    has_folders = True
    can_rename = True
    max_file_bytes: int | None = None
    reread_pauses_seconds: tuple[float, ...] = (0, 0.1, 0.5)

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.filesystem = filesystem

    def __eq__(self, other: object) -> bool:
        filesystem = getattr(other, "filesystem", None)
        return filesystem is not None and (self.filesystem is filesystem or self.filesystem == filesystem)

    @property
    def protocol(self) -> str:
        return protocol_of(self.filesystem)

    # Many requests

    def run_requests(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Make one small request for each item, and return the answers in order."""
        return run_each(request, items, waits=True)

    def run_tasks(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        run: Callable[..., list[Result]] = run_each,
    ) -> list[Result]:
        """Run a task that reads and decodes for each item, on the thread pool that suits this storage.

        ``run`` may be the `run_each` of a `TaskGroup`, which keeps the tasks within a memory limit.
        """
        return run(task, items, waits=True)

    def limit_requests(self, items: list[Item], max_requests: int) -> list[Item]:
        """Return the first items of an optional search: as many as are worth a request, or all on a local disk."""
        return items[:max_requests]

    # Paths

    def spark_uri(self, path: str) -> str:
        return f"{self.protocol}://{path}"

    def resolve_links(self, path: str) -> str:
        return path

    def is_link(self, path: str) -> bool:
        return False

    def spill_dir_in(self, folder: str) -> str | None:
        """Return the folder if spill files can be made in it, and otherwise None."""
        return None

    # Listing

    def info(self, path: str) -> fs.FileInfo:
        return self.filesystem.get_file_info(path)

    def folder_info(self, path: str) -> fs.FileInfo:
        """Do as `info` does, for a path that is expected to be a folder."""
        return self.info(path)

    def contains_folder(self, path: str) -> bool:
        """Tell in one request whether there is a folder. On an object store, it counts only if it holds something."""
        return self.folder_info(path).type == fs.FileType.Directory

    def is_pipe_or_device(self, info: fs.FileInfo) -> bool:
        return False

    def list_entries(self, folder: str, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """List a folder by relative path, in order, hidden names included. A missing folder is empty."""
        found = self.filesystem.get_file_info(
            fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
        )
        start = len(folder.strip("/"))
        by_name = {info.path.strip("/")[start:].lstrip("/"): info for info in found}
        return {name: by_name[name] for name in sorted(by_name) if name}

    def list_names(self, folder: str) -> list[str]:
        return list(self.list_entries(folder))

    def walk(self, folder: str, sizes: bool) -> Listing:
        """List all that lies under a folder, if there is one. Without ``sizes``, those of local files are given as 0."""
        found = Listing()
        for name, info in self.list_entries(folder, recursive=True).items():
            parts = name.split("/")
            for depth, part in enumerate(parts, start=1):
                if is_hidden(part):
                    found.hidden.add("/".join(parts[:depth]))
                    break
            else:
                if info.is_file:
                    found.data[name] = info.size
        return found

    # Optional checks. They cost next to nothing on a local disk. Other storage makes no request, and finds nothing.

    def is_known_missing(self, path: str) -> bool:
        return False

    def list_names_if_local(self, folder: str) -> list[str]:
        return []

    def read_bytes_if_local(self, path: str, max_bytes: int) -> bytes | None:
        return None

    def stamp_files_if_local(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        return {}

    # Reading

    def open(self, path: str) -> NativeFile:
        return self.filesystem.open_input_file(path)

    def read_bytes(self, path: str, max_bytes: int) -> bytes | None:
        """Return a small file's contents, or None if there is no such file."""
        attempts_left = _READ_ATTEMPTS
        while True:
            try:
                with self.open(path) as stream:
                    if stream.size() > max_bytes:
                        raise ValueError("it is too large")
                    return stream.read()
            except FileNotFoundError:
                return None
            except OSError:  # It may have been replaced or deleted between the open and the read.
                if not self.info(path).is_file:
                    return None
                attempts_left -= 1
                if not attempts_left:
                    raise
                logger.debug("could not read %s; trying again", path)

    def read_buffer_bytes(self, max_bytes: int) -> int:
        """Return the size of the buffer to put before a stream that is read in small steps; or 0 for no buffer."""
        return max_bytes

    def guard_open_file(
        self, stream: NativeFile, stamp: Stamp | None, error: Exception
    ) -> AbstractContextManager[None]:
        """Return a ``with`` block that raises ``error`` at its end if the file was rewritten in place meanwhile."""
        return nullcontext()

    # Stamps

    def stamp_open_file(self, path: str, stream: NativeFile) -> Stamp:
        headers = {name.lower(): value for name, value in stream.metadata().items()}
        if etag := headers.get("etag"):
            return Stamp(stream.size(), etag=etag.decode())
        return self._stamp_of(self.info(path))._replace(size=stream.size())

    def stamp_file(self, path: str) -> Stamp | None:
        """Return a file's stamp as a reader sees it, with its ETag where it has one; or None if it is gone."""
        with suppress(FileNotFoundError), self.open(path) as stream:
            return self.stamp_open_file(path, stream)
        return None

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        """Return the size and the time of those of these files under a folder that exist."""
        infos = self.run_requests(self.info, [f"{folder}/{name}" for name in names])
        return {name: self._stamp_of(info) for name, info in zip(names, infos, strict=True) if info.is_file}

    def identify_file(self, path: str) -> object:
        """Return a value that `place` keeps, such as a small file's ETag; or None if the file is gone."""
        return self.stamp_file(path)

    # Writing

    def check_exists(self, path: str) -> None:
        """Raise if a path lies in something that a write must not create, such as a bucket."""

    def check_parent_exists(self, path: str) -> None:
        """Raise if a file cannot be created for lack of its folder. Remote storage makes the folder itself."""

    def check_writable(self, folder: str, finish_later: FinishLater) -> None:
        """Find out early whether files may be written in a new folder, unless `make_folder` has shown that."""

    def create(self, path: str) -> NativeFile:
        return self.filesystem.open_output_stream(path, compression=None)

    @contextmanager
    def create_buffered(
        self, path: str, max_buffer_bytes: int, finish_later: FinishLater
    ) -> Iterator[NativeFile]:
        """Yield a stream, and hand ``finish_later`` the upload or the sync after which the file is whole and durable."""
        upload = BufferedUpload(partial(self.create, path), max_buffer_bytes)
        yield PythonFile(upload, "w")
        finish_later(upload.send, upload.buffered_bytes)

    @contextmanager
    def create_replacement(self, path: str, old_path: str | None) -> Iterator[NativeFile]:
        """Yield the stream of a file that will take the place of ``old_path``. A local one gets its owner and mode."""
        with self.create(path) as stream:
            yield stream

    def make_folder(self, path: str) -> None:
        self.filesystem.create_dir(path)

    def place(self, source: str, target: str) -> None:
        """Make a file appear whole at ``target``, over any that is there. It fails if the source has been deleted."""
        self.filesystem.move(source, target)

    def cancel_place(self, source: str) -> None:
        """Delete the source of a `place` that failed. Raise if its request may yet arrive and succeed."""
        self.delete(source)

    def inherit_access(self, path: str, folder: str) -> None:
        """Open a new file or folder to the group and the users that may write the folder where it will lie."""

    def sync(self, paths: Collection[str]) -> None:
        """See that these files and folders outlast a power cut. A remote store has done so when it answers."""

    # Deleting

    def delete(self, path: str) -> None:
        """Delete a file, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self.filesystem.delete_file(path)

    def delete_empty_folder(self, path: str) -> None:
        if not self.list_names(path):
            self.filesystem.delete_dir(path)

    def delete_tree(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_dir(path)

    def delete_tree_in_use(self, path: str) -> None:
        """Delete a tree whose owner may still be running, so that it cannot rename a half-deleted folder into place."""
        self.delete_tree(path)  # Only on a local disk does a commit rename folders.

    def start_deleting_tree(self, path: str) -> Callable[[], None]:
        """Return what to call, once, to have a tree deleted. Where that takes requests, they start now."""
        return start_in_background(partial(self.delete_tree, path), 1)

    # Locks on files

    def try_lock_file(self, path: str, holder: str, release: ExitStack) -> bool:
        """Lock a file unless it is locked, and add its unlocking to ``release``. Raise if the storage has no locks."""
        raise NoFileLocksError

    def is_locked(self, path: str) -> bool:
        return False

    def is_on_private_disk(self, path: str) -> bool:
        """Tell whether only this machine can reach a path, so that a lock on a file excludes every writer."""
        return False

    def _stamp_of(self, info: fs.FileInfo) -> Stamp:
        return Stamp(info.size, info.mtime_ns)


class HdfsStore(Store):
    def __init__(self, filesystem: fs.FileSystem, host: str, port: int | None) -> None:
        super().__init__(filesystem)
        self._host, self._port = host.removeprefix("hdfs://"), port

    def spark_uri(self, path: str) -> str:
        if self._host == "default":
            return f"hdfs://{path}"
        return f"hdfs://{self._host}:{self._port}{path}" if self._port else f"hdfs://{self._host}{path}"


def protocol_of(filesystem: fs.FileSystem) -> str:
    """Return a filesystem's protocol, such as "s3"."""
    return filesystem.type_name.removeprefix("py::").removeprefix("fsspec+")
