"""Paths, URIs, folders and globs, and the data files that they stand for."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

from pyarrow import NativeFile, fs

PathLike = str | os.PathLike[str]

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_WILDCARD = re.compile(r"[*?\[]")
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

    def entries(self, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """List a folder by relative path, in order, hidden names included. A missing folder is empty."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, True, recursive))
        start = len(self.path.strip("/"))
        named = {info.path.strip("/")[start:].lstrip("/"): info for info in found}
        return {name: named[name] for name in sorted(named) if name}

    def files(self) -> dict[str, int]:
        """Return the size of every file under a folder, by relative path."""
        return {name: info.size for name, info in self.entries(recursive=True).items() if info.is_file}

    def data_files(self) -> dict[str, int]:
        """Return those of `files` that Spark would read."""
        return {name: size for name, size in self.files().items() if not any(map(is_hidden, name.split("/")))}

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def create(self) -> NativeFile:
        """Open a new file, and make the folders above it."""
        if not (self.is_local and os.path.isdir(self.parent.path)):
            self.filesystem.create_dir(self.parent.path)
        return self.filesystem.open_output_stream(self.path, compression=None)

    def write_bytes(self, data: bytes) -> None:
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            stream.write(data)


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
    if uri := _SCHEME.match(text):
        scheme = uri.group()
        filesystem, text = (
            fs.FileSystem.from_uri(text) if filesystem is None else (filesystem, text[uri.end() :])
        )
    if filesystem is None:
        filesystem = fs.LocalFileSystem()
    elif not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "protocol"):
            raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, got {filesystem!r}")
        is_local = "file" in filesystem.protocol
        filesystem = fs.LocalFileSystem() if is_local else fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    if isinstance(filesystem, fs.SubTreeFileSystem):
        # Unwrapped, two routes to one place compare equal, and a local folder can be renamed.
        return locate(filesystem.base_path + text.lstrip("/"), filesystem.base_fs)
    if isinstance(filesystem, fs.LocalFileSystem):
        text = os.path.expanduser(text)
        # Dropping "link/.." from the text would name another folder than the system means.
        absolute = os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text)
        return Location(filesystem, absolute.replace(os.sep, "/"))
    return Location(filesystem, text.rstrip("/"), scheme)


def is_hidden(name: str) -> bool:
    """Tell whether Spark skips a file or folder of this name."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("._COPYING_")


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


def find_files(location: Location) -> tuple[Location, dict[str, int]]:
    """Return a root folder and, by path under it, the sizes of the files of a file, folder or glob."""
    info = location.filesystem.get_file_info(location.path)
    if info.is_file:
        return location.parent, {location.name: info.size}
    if info.type == fs.FileType.Unknown:
        raise ValueError(f"{location} is a pipe or a device, which cannot be read twice; save it to a file")
    root = location
    while _WILDCARD.search(root.path) and not root.is_folder():
        root = root.parent
    if not root.is_folder():
        raise FileNotFoundError(f"there is no file or folder {location}")
    pattern = location.path[len(root.path) :].strip("/")
    files = dict(sorted(_matches(root, pattern.split("/")))) if pattern else root.data_files()
    if not files:
        raise FileNotFoundError(
            f"no file matches {location}" if pattern else f"{location} holds no data files"
        )
    return root, files


def _matches(folder: Location, pattern: list[str]) -> Iterator[tuple[str, int]]:
    if not pattern:
        yield from folder.data_files().items()
        return
    first, *rest = pattern
    if first == "**":
        yield from _matches(folder, rest)
    for name, info in folder.entries().items():
        if name != first and (is_hidden(name) or not fnmatchcase(name, first)):
            continue
        if info.type == fs.FileType.Directory:
            for below, size in _matches(folder / name, pattern if first == "**" else rest):
                yield f"{name}/{below}", size
        elif info.is_file and not rest:
            yield name, info.size
