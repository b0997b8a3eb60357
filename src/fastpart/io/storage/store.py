"""The interface of storage, with the behaviour of a remote filesystem that has folders and renames, such as HDFS."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from pyarrow import NativeFile, fs

from fastpart._runtime.threads import run_each

_READ_ATTEMPTS = 3


class Stamp(NamedTuple):
    """What tells a file from another that later takes its name. A part that is not known is None."""

    size: int | None = None
    modified_ns: int | None = None
    etag: str | None = None

    def matches(self, found: "Stamp") -> bool:
        return all(own is None or own == other for own, other in zip(self, found, strict=True))


class Store:
    """A pyarrow filesystem, with what it can do. It holds no other state, and pickles whenever the filesystem does.

    A new kind of storage is a subclass that `location.open_store` knows. The rest of fastpart asks for the properties
    below, and never for the class.

    Attributes:
        has_latency: Whether a request takes long enough that many should be under way at once.
        has_os_paths: Whether the operating system takes its paths, so that there are links, locks and file descriptors.
        has_folders: Whether a folder is a thing of its own, and not just a prefix of names.
        can_rename: Whether `place` moves a file. Otherwise it copies, and the source stays.
        max_file_bytes: The largest file that `place` can take, if there is a limit.
    """

    has_latency = True
    has_os_paths = False
    has_folders = True
    can_rename = True
    max_file_bytes: int | None = None

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.filesystem = filesystem

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and (
            self.filesystem is other.filesystem or self.filesystem == other.filesystem
        )

    @property
    def protocol(self) -> str:
        return protocol_of(self.filesystem)

    def each(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Make one small request for each item, and return the answers in order."""
        return run_each(request, items, waits=True)

    def spark_uri(self, path: str) -> str:
        if self.protocol != "hdfs":
            return f"{self.protocol}://{path}"
        settings = self._read_settings()
        host, port = settings.get("host", "default").removeprefix("hdfs://"), settings.get("port")
        if host == "default":
            return f"hdfs://{path}"
        return f"hdfs://{host}:{port}{path}" if port else f"hdfs://{host}{path}"

    def resolve_links(self, path: str) -> str:
        return path

    def info(self, path: str) -> fs.FileInfo:
        return self.filesystem.get_file_info(path)

    def folder_info(self, path: str) -> fs.FileInfo:
        """Do as `info` does, for a path that is expected to be a folder."""
        return self.info(path)

    def list_entries(self, folder: str, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """List a folder by relative path, in order, hidden names included. A missing folder is empty."""
        found = self.filesystem.get_file_info(fs.FileSelector(folder, True, recursive))
        start = len(folder.strip("/"))
        named = {info.path.strip("/")[start:].lstrip("/"): info for info in found}
        return {name: named[name] for name in sorted(named) if name}

    def list_names(self, folder: str) -> list[str]:
        return list(self.list_entries(folder))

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
                if not (attempts_left := attempts_left - 1):
                    raise

    def stamp_open_file(self, path: str, stream: NativeFile) -> Stamp:
        tags = {name.lower(): value for name, value in stream.metadata().items()}
        if etag := tags.get("etag"):
            return Stamp(stream.size(), etag=etag.decode())
        return self._stamp_of(self.info(path))._replace(size=stream.size())

    def stamp_files(self, folder: str, names: Collection[str]) -> dict[str, Stamp]:
        """Return the size and the time of those of these files under a folder that exist."""
        found = zip(names, self.each(self.info, [f"{folder}/{name}" for name in names]), strict=True)
        return {name: self._stamp_of(info) for name, info in found if info.is_file}

    def check_exists(self, path: str) -> None:
        """Raise if a path lies in something that a write must not create, such as a bucket."""

    def create(self, path: str) -> NativeFile:
        return self.filesystem.open_output_stream(path, compression=None)

    def make_folder(self, path: str) -> None:
        self.filesystem.create_dir(path)

    def place(self, source: str, target: str) -> None:
        """Make a file appear whole at ``target``, over any that is there. It fails if the source has been deleted."""
        self.filesystem.move(source, target)

    def inherit_access(self, path: str, folder: str) -> None:
        """Open a new file or folder to the group and the users that may write the folder where it will lie."""

    def sync(self, paths: Collection[str]) -> None:
        """See that these files and folders outlast a power cut. A remote store has done so when it answers."""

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

    def _stamp_of(self, info: fs.FileInfo) -> Stamp:
        return Stamp(info.size, info.mtime_ns)

    def _read_settings(self) -> dict[str, Any]:
        """pyarrow shows a filesystem's settings only by pickling it."""
        if isinstance(self.filesystem, fs.PyFileSystem):
            return vars(getattr(self.filesystem.handler, "fs", self.filesystem.handler))
        return self.filesystem.__reduce__()[1][0]


def protocol_of(filesystem: fs.FileSystem) -> str:
    """Return a filesystem's protocol, such as "s3"."""
    return filesystem.type_name.removeprefix("py::").removeprefix("fsspec+")
