"""A path in a store."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pyarrow import NativeFile, fs

from fastpart.io.storage.fsspec import unwrap_filesystem
from fastpart.io.storage.local import LOCAL
from fastpart.io.storage.objects import ObjectStore, S3Store, is_object_store
from fastpart.io.storage.store import Stamp, Store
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
        return self.at(f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def at(self, path: str) -> "Location":
        return Location(self.store, path, self.scheme)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        head, slash, _ = self.path.rpartition("/")
        return self.at(head or slash)

    @property
    def parents(self) -> Iterator["Location"]:
        place = self
        while (parent := place.parent).path not in ("", place.path):
            yield (place := parent)

    @property
    def os_path(self) -> str | None:
        """The path, if the operating system can open it."""
        return self.path if self.store.has_os_paths else None

    @property
    def for_spark(self) -> str:
        return self.store.spark_uri(self.path)

    def real(self) -> "Location":
        """Follow symbolic links."""
        return self.at(self.store.resolve_links(self.path))

    def holds(self, other: "Location") -> bool:
        """Tell whether ``other`` is this place or lies under it, links followed."""
        alike = self.store.protocol == other.store.protocol
        return alike and f"{other.real().path}/".startswith(self.real().path.rstrip("/") + "/")

    def each(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return self.store.each(request, items)

    def together(self, *requests: Callable[[], Any]) -> list[Any]:
        return self.each(lambda request: request(), requests)

    def info(self) -> fs.FileInfo:
        return self.store.info(self.path)

    def is_file(self) -> bool:
        return self.info().type == fs.FileType.File

    def is_folder(self) -> bool:
        return self.store.folder_info(self.path).type == fs.FileType.Directory

    def entries(self, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        return self.store.list_entries(self.path, recursive)

    def names(self) -> list[str]:
        """Return the names in a folder, if there is one. Unlike `entries`, it takes no look at each local file."""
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
    if isinstance(filesystem, fs.LocalFileSystem):
        return LOCAL
    if filesystem.type_name == "s3":
        return S3Store(filesystem)
    return ObjectStore(filesystem) if is_object_store(filesystem) else Store(filesystem)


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
        filesystem, text = unwrap_filesystem(filesystem, text)
        store = open_store(filesystem)
    if not store.has_os_paths:
        return Location(store, text.rstrip("/"), scheme)
    text = os.path.expanduser(text)
    # Dropping "link/.." from the text would name another folder than the system means.
    return Location(store, os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text))
