"""Places on any filesystem, and what Spark reads from the names of files and folders."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyarrow import NativeFile, OSFile, fs

from fastpart._kernels.threads import run_each
from fastpart.io.stores import OBJECT_STORES, Uri, kind_of, spark_uri, unwrapped

PathLike = str | os.PathLike[str]

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
# The characters that Spark's ExternalCatalogUtils.escapePathName escapes. It leaves non-ASCII text alone.
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\[\\\]^{]""")


@dataclass(frozen=True)
class Location:
    """A path on a filesystem. It pickles whenever the filesystem does."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""  # Such as "s3://", when the path came from a URI.

    def __str__(self) -> str:
        return self.scheme + self.path

    def __truediv__(self, name: str) -> "Location":
        return self.at(f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def at(self, path: str) -> "Location":
        return Location(self.filesystem, path, self.scheme)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        head, slash, _ = self.path.rpartition("/")
        return self.at(head or slash)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def real(self) -> "Location":
        """Follow symbolic links."""
        return self.at(os.path.realpath(self.path).replace(os.sep, "/")) if self.is_local else self

    def is_file(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == fs.FileType.File

    def is_folder(self) -> bool:
        return self.filesystem.get_file_info(self.path).type == fs.FileType.Directory

    def holds(self, other: "Location") -> bool:
        """Tell whether ``other`` is this place or lies under it, links followed."""
        alike = self.filesystem.type_name == other.filesystem.type_name
        return alike and f"{other.real().path}/".startswith(self.real().path.rstrip("/") + "/")

    @property
    def is_on_store(self) -> bool:
        """Whether it is on an object store, which has no real folders and no rename."""
        return kind_of(self.filesystem) in OBJECT_STORES

    @property
    def parents(self) -> Iterator["Location"]:
        place = self
        while (parent := place.parent).path not in ("", place.path):
            yield (place := parent)

    @property
    def for_spark(self) -> str:
        return f"file:{self.path}" if self.is_local else spark_uri(self.filesystem, self.path)

    def each(self, request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Make a small request of this filesystem for each item: all at once, unless it is local."""
        return list(map(request, items)) if self.is_local else run_each(request, items, waits=True)

    def together(self, *requests: Callable[[], Any]) -> list[Any]:
        return self.each(lambda request: request(), requests)

    def entries(self, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """List a folder by relative path, in order, hidden names included. A missing folder is empty."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive))
        start = len(self.path.strip("/"))
        named = {info.path.strip("/")[start:].lstrip("/"): info for info in found}
        return {name: named[name] for name in sorted(named) if name}

    def names(self) -> list[str]:
        """Return the names in a folder, if there is one. Unlike `entries`, it takes no look at each local file."""
        try:
            return os.listdir(self.path) if self.is_local else list(self.entries())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read_bytes(self, most: int) -> bytes | None:
        """Return a small file's contents, or None if there is no such file."""
        try:
            with self.open() as stream:
                if stream.size() > most:
                    raise ValueError("it is too large")
                return stream.read()
        except FileNotFoundError:
            return None
        except OSError:
            if self.is_file():
                raise
            return None

    def open(self) -> NativeFile:
        return (
            OSFile(self.path) if self.is_local else self.filesystem.open_input_file(self.path)
        )  # OSFile has a fileno.

    def create(self) -> NativeFile:
        return (
            OSFile(self.path, "w")
            if self.is_local
            else self.filesystem.open_output_stream(self.path, compression=None)
        )

    def make_folder(self) -> None:
        if not self.is_on_store:
            self.filesystem.create_dir(self.path)

    def place_at(self, target: "Location") -> None:
        """Make this file appear at ``target`` in one step. On a store it is a copy, and this one stays."""
        if self.is_local:
            os.rename(self.path, target.path)
        else:
            (self.filesystem.copy_file if self.is_on_store else self.filesystem.move)(self.path, target.path)

    def delete(self) -> None:
        """Delete a file, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            (os.unlink if self.is_local else self.filesystem.delete_file)(self.path)

    def sync(self) -> None:
        """See that a local file or folder, if there is one, is on its disk."""
        if self.is_local:
            with suppress(FileNotFoundError), ExitStack() as stack:
                stack.callback(os.close, handle := os.open(self.path, os.O_RDONLY))
                sync_handle(handle)


def sync_handle(handle: int) -> None:
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (
            errno.EINVAL,
            errno.ENOTSUP,
        ):  # Some filesystems cannot sync a folder, or at all.
            raise


def locate(path: PathLike | Location, filesystem: Any = None) -> Location:
    """Resolve a local path, a URI, or a path on a pyarrow or fsspec ``filesystem``."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, got {type(path).__name__}")
    text, scheme = os.fspath(path), ""
    if not text:
        raise ValueError("the path is empty")
    if text.startswith("file:/") and not text.startswith(
        "file://"
    ):  # As Spark prints it, with nothing escaped.
        text = text.removeprefix("file:")
    if uri := Uri.parse(text):
        scheme = f"{uri.scheme}://"
        filesystem, text = uri.open() if filesystem is None else (filesystem, uri.bare_path)
    filesystem, text = (fs.LocalFileSystem(), text) if filesystem is None else unwrapped(filesystem, text)
    if isinstance(filesystem, fs.LocalFileSystem):
        text = os.path.expanduser(text)
        # Dropping "link/.." from the text would name another folder than the system means.
        absolute = os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)
        return Location(filesystem, absolute.replace(os.sep, "/"))
    return Location(filesystem, text.rstrip("/"), scheme)


def is_partition_folder(name: str) -> bool:
    return "=" in name[1:]


def is_hidden(name: str) -> bool:
    """Tell whether Spark skips a file or folder of this name."""
    return (
        name.startswith(".")
        or (name.startswith("_") and "=" not in name)
        or name.endswith(("._COPYING_", "_$folder$"))
    )


def folder_name(column: str, value: str | None) -> str:
    """Return a partition folder's name as Spark spells it.

    >>> folder_name("city", "../é")
    'city=..%2Fé'
    """
    column, value = (
        _ESCAPED.sub(lambda char: f"%{ord(char[0]):02X}", text) for text in (column, value or "")
    )
    return f"{column}={value or NULL_FOLDER}"


def folder_values(relative_path: str) -> dict[str, str | None]:
    """Return what the ``column=value`` folders above a file say."""
    pairs = (folder.partition("=") for folder in relative_path.split("/")[:-1])
    return {
        unquote(column): None if value in (NULL_FOLDER, "") else unquote(value)
        for column, equals, value in pairs
        if column and equals
    }
