"""A path in a store, and the one place that works out which kind of storage a caller means."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyarrow import NativeFile, fs

from fastpart._checks import is_a
from fastpart.io.storage.fsspec import UncachedHandler
from fastpart.io.storage.local import LOCAL
from fastpart.io.storage.objects import SPARK_SCHEMES, AdlfsStore, AzureStore, ObjectStore, S3Store
from fastpart.io.storage.store import HdfsStore, Stamp, Store, protocol_of
from fastpart.io.storage.uri import Uri

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A file or a folder, which need not exist. `Store` says what each request does."""

    store: Store
    path: str
    scheme: str = ""  # Such as "s3://", when the path came from a URI.

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.with_path(f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def with_path(self, path: str) -> "Location":
        return Location(self.store, path, self.scheme)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        head, slash, _ = self.path.rpartition("/")
        return self.with_path(head or slash)

    @property
    def parents(self) -> Iterator["Location"]:
        """The folders above it, nearest first."""
        child, parent = self, self.parent
        while parent.path not in ("", child.path):
            yield parent
            child, parent = parent, parent.parent

    @property
    def uri(self) -> str:
        """The path as a user is shown it in a table's description: a local one starts with ``file:``."""
        return f"file:{self.path}" if self.store.has_os_paths else str(self)

    @property
    def spark_uri(self) -> str:
        return self.store.spark_uri(self.path)

    def resolve_links(self) -> "Location":
        """Follow symbolic links."""
        return self.with_path(self.store.resolve_links(self.path))

    def contains(self, other: "Location") -> bool:
        """Tell whether ``other`` is this place or lies under it, links followed."""
        is_same_storage = self.store.protocol == other.store.protocol
        return is_same_storage and f"{other.resolve_links().path}/".startswith(
            self.resolve_links().path.rstrip("/") + "/"
        )

    def run_requests(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return self.store.run_requests(request, items)

    def run_together(self, *requests: Callable[[], Any]) -> list[Any]:
        return self.run_requests(lambda request: request(), requests)

    def info(self) -> fs.FileInfo:
        return self.store.info(self.path)

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def is_link(self) -> bool:
        return self.store.is_link(self.path)

    def is_known_missing(self) -> bool:
        return self.store.is_known_missing(self.path)

    def is_folder(self) -> bool:
        return self.store.folder_info(self.path).type == fs.FileType.Directory

    def entries(self, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        return self.store.list_entries(self.path, recursive)

    def names(self) -> list[str]:
        """Return the names in a folder, if there is one. Unlike `entries`, it does not stat each local file."""
        try:
            return self.store.list_names(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def stamp_files(self, names: Collection[str]) -> dict[str, Stamp]:
        return self.store.stamp_files(self.path, names)

    def open(self) -> NativeFile:
        return self.store.open(self.path)

    def read_bytes(self, max_bytes: int) -> bytes | None:
        return self.store.read_bytes(self.path, max_bytes)

    def create(self) -> NativeFile:
        return self.store.create(self.path)

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    def make_folder(self) -> None:
        self.store.make_folder(self.path)

    def place_at(self, target: "Location") -> None:
        self.store.place(self.path, target.path)

    def inherit_access(self, folder: "Location") -> None:
        self.store.inherit_access(self.path, folder.path)

    def sync(self, names_below: Iterable[str] = ()) -> None:
        self.store.sync([self.path, *((self / name).path for name in names_below)])

    def delete(self) -> None:
        self.store.delete(self.path)

    def delete_empty_folder(self) -> None:
        self.store.delete_empty_folder(self.path)

    def delete_tree(self) -> None:
        self.store.delete_tree(self.path)


def open_store(filesystem: fs.FileSystem) -> Store:
    """Choose the class for a kind of storage."""
    if isinstance(filesystem, fs.LocalFileSystem):
        return LOCAL
    protocol = protocol_of(filesystem)
    if protocol == "hdfs":
        settings = _read_settings(filesystem)
        return HdfsStore(filesystem, settings.get("host", "default"), settings.get("port"))
    if protocol not in SPARK_SCHEMES:
        return Store(filesystem)
    settings = _read_settings(filesystem)
    is_fsspec = isinstance(filesystem, fs.PyFileSystem)
    if SPARK_SCHEMES[protocol] == "abfss":
        store_class = AdlfsStore if is_fsspec else AzureStore
        return store_class(filesystem, settings.get("account_name"))
    if is_fsspec:
        return ObjectStore(filesystem)
    uploads_have_acl = any(b"acl" in header.lower() for header in settings.get("default_metadata") or ())
    if protocol == "s3":
        return S3Store(filesystem, uploads_have_acl)
    return ObjectStore(filesystem, uploads_have_acl)


def locate(path: PathLike | Location, filesystem: Any = None) -> Location:
    """Resolve a local path, a URI, or a path on a pyarrow or fsspec ``filesystem``."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, got {type(path).__name__}")
    text, scheme = os.fspath(path), ""
    if not text:
        raise ValueError("the path is empty")
    if text.startswith("file:/") and not text.startswith("file://"):
        text = text.removeprefix("file:")  # As Spark prints it, with nothing escaped.
    if uri := Uri.parse(text):
        scheme = f"{uri.scheme}://"
        filesystem, text = uri.open() if filesystem is None else (filesystem, uri.bare_path)
    store: Store = LOCAL
    if filesystem is not None:
        filesystem, text = _unwrap_filesystem(filesystem, text)
        store = open_store(filesystem)
    if not store.has_os_paths:
        return Location(store, text.rstrip("/"), scheme)
    text = os.path.expanduser(text)
    # Dropping "link/.." from the text would name another folder than the system means.
    return Location(store, os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text))


def _unwrap_filesystem(filesystem: Any, path: str) -> tuple[fs.FileSystem, str]:
    """Return the filesystem under any caches and sub-trees, so that writes reach it and two routes to it are equal."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return _unwrap_filesystem(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if isinstance(filesystem, fs.FileSystem):
        is_plain_wrapper = type(getattr(filesystem, "handler", None)) is fs.FSSpecHandler
        return _unwrap_filesystem(filesystem.handler.fs, path) if is_plain_wrapper else (filesystem, path)
    if not hasattr(filesystem, "protocol"):
        raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, got {type(filesystem).__name__}")
    if is_a(filesystem, "fsspec.implementations.dirfs", "DirFileSystem"):
        return _unwrap_filesystem(filesystem.fs, f"{filesystem.path}/{path.lstrip('/')}")
    if is_a(filesystem, "fsspec.implementations.cached", "CachingFileSystem") or is_a(
        filesystem, "fsspec.implementations.arrow", "ArrowFSWrapper"
    ):
        return _unwrap_filesystem(filesystem.fs, path)
    if is_a(filesystem, "fsspec.implementations.local", "LocalFileSystem"):
        return fs.LocalFileSystem(), path
    return fs.PyFileSystem(UncachedHandler(filesystem)), path


def _read_settings(filesystem: fs.FileSystem) -> dict[str, Any]:
    """Return the options that a filesystem was made with. pyarrow shows those of its own only by pickling them."""
    if isinstance(filesystem, fs.PyFileSystem):
        wrapped = getattr(filesystem.handler, "fs", filesystem.handler)
        return getattr(wrapped, "__dict__", {})
    _constructor, arguments = filesystem.__reduce__()
    return arguments[0]
