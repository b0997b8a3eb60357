"""Filesystems other than the local one: opening them, naming them without their secrets, and fsspec's habits."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from pyarrow import fs

from fastpart._checks import is_a
from fastpart._kernels.threads import run_each

# Each store's scheme in a stock Spark, by the name of its filesystem.
OBJECT_STORES = {
    **dict.fromkeys(["s3", "s3a", "s3n"], "s3a"),
    **dict.fromkeys(["gcs", "gs"], "gs"),
    **dict.fromkeys(["abfs", "abfss", "az"], "abfss"),
}
# S3 copies at most 5 GiB at once, and a commit copies each file.
MOST_OBJECT_BYTES = 4 << 30
_URI = re.compile(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://"
    r"(?:(?P<user>[^/@:]*):(?!\d+/)(?P<secret>[^@]*(?:@[^/@]*(?=@))*)@)?"  # A secret may hold slashes; a port is none.
    r"(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?[\w-]+=.*)?",
    re.DOTALL,
)


class Uri(NamedTuple):
    scheme: str
    user: str | None
    secret: str | None
    host: str
    path: str
    query: str | None

    @staticmethod
    def parse(text: str) -> "Uri | None":
        match = _URI.fullmatch(text)
        return Uri(**match.groupdict()) if match else None

    def __repr__(self) -> str:
        """Credentials, and options that may hold them, are left out."""
        return f"{self.scheme}://{self.host}{self.path}"

    @property
    def bare_path(self) -> str:
        """The path on a filesystem that the caller gave."""
        return (
            self.host.partition("@")[0]
            if self.scheme in OBJECT_STORES
            else ""
            if self.scheme == "hdfs"
            else self.host
        ) + self.path

    def open(self) -> tuple[fs.FileSystem, str]:
        scheme = "s3" if OBJECT_STORES.get(self.scheme) == "s3a" else self.scheme
        login = "" if self.secret is None else f"{self.user}:{quote(self.secret, safe='%')}@"
        path = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", quote(self.path, safe="/%"))
        text = f"{scheme}://{login}{self.host}{path}{self.query or ''}"
        try:
            return fs.FileSystem.from_uri(text)
        except (ValueError, OSError, NotImplementedError) as error:
            kind, cause = (
                OSError if isinstance(error, OSError) else ValueError,
                str(error).replace(text, repr(self)),
            )
        for secret in filter(None, [login, self.secret, *re.findall(r"=([^&]{6,})", self.query or "")]):
            cause = cause.replace(secret, "...")
        raise kind(
            f"cannot open {self!r}: {cause}"
        )  # Outside the handler, so that no traceback shows the first error.


def without_secrets(text: str) -> str:
    return repr(uri) if (uri := Uri.parse(text)) else text


def kind_of(filesystem: fs.FileSystem) -> str:
    """Return a filesystem's protocol, such as "s3"."""
    return filesystem.type_name.removeprefix("py::").removeprefix("fsspec+")


def spark_uri(filesystem: fs.FileSystem, path: str) -> str:
    kind = kind_of(filesystem)
    scheme = OBJECT_STORES.get(kind, kind)
    if scheme not in ("abfss", "hdfs"):
        return f"{scheme}://{path}"
    # pyarrow shows a filesystem's settings only by pickling it.
    settings = (
        vars(filesystem.handler.fs) if hasattr(filesystem, "handler") else filesystem.__reduce__()[1][0]
    )
    if scheme == "hdfs":
        host, port = settings.get("host", "default").removeprefix("hdfs://"), settings.get("port")
        return f"hdfs://{path}" if host == "default" else f"hdfs://{host}{f':{port}' if port else ''}{path}"
    container, _, rest = path.partition("/")
    return f"abfss://{container}@{settings['account_name']}.dfs.core.windows.net/{rest}"


def unwrapped(filesystem: Any, path: str) -> tuple[fs.FileSystem, str]:
    """Return the filesystem under any caches and sub-trees, so that writes reach it and two routes to it are equal."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return unwrapped(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if isinstance(filesystem, fs.FileSystem):
        is_plain_wrapper = type(getattr(filesystem, "handler", None)) is fs.FSSpecHandler
        return unwrapped(filesystem.handler.fs, path) if is_plain_wrapper else (filesystem, path)
    if not hasattr(filesystem, "protocol"):
        raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, got {type(filesystem).__name__}")
    if is_a(filesystem, "fsspec.implementations.dirfs", "DirFileSystem"):
        return unwrapped(filesystem.fs, f"{filesystem.path}/{path.lstrip('/')}")
    if is_a(filesystem, "fsspec.implementations.cached", "CachingFileSystem") or is_a(
        filesystem, "fsspec.implementations.arrow", "ArrowFSWrapper"
    ):
        return unwrapped(filesystem.fs, path)
    if is_a(filesystem, "fsspec.implementations.local", "LocalFileSystem"):
        return fs.LocalFileSystem(), path
    return fs.PyFileSystem(_Literal(filesystem)), path


class _Literal(fs.FSSpecHandler):
    """fsspec, with no listing taken from its cache and no name read as a pattern."""

    def get_type_name(self) -> str:
        protocol = self.fs.protocol
        return f"fsspec+{protocol if isinstance(protocol, str) else protocol[0]}"

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        self.fs.invalidate_cache()
        return super().get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> list[fs.FileInfo]:
        self.fs.invalidate_cache()
        return super().get_file_info_selector(selector)

    @staticmethod
    def _create_file_info(path: str, info: dict[str, Any]) -> fs.FileInfo:
        times = (info.get(name) for name in ("mtime", "LastModified", "last_modified", "created"))
        mtime = next((each for each in times if isinstance(each, datetime | int | float)), None)
        return fs.FSSpecHandler._create_file_info(path, info | {"mtime": mtime})

    def open_input_file(self, path: str) -> Any:
        self.fs.invalidate_cache()
        return super().open_input_file(path)

    def copy_file(self, source: str, target: str) -> None:
        self.fs.cp_file(source, target)

    def move(self, source: str, target: str) -> None:
        if type(self.fs).mv.__module__ == "fsspec.spec":  # It has no rename of its own.
            self.copy_file(source, target)
            self.delete_file(source)
        else:
            self.fs.mv(source, target)

    def delete_file(self, path: str) -> None:
        self.fs.rm_file(path)

    def delete_dir(self, path: str) -> None:
        self.fs.invalidate_cache()
        found = self.fs.find(path, withdirs=True, detail=True)
        run_each(self.delete_file, [name for name in found if found[name]["type"] != "directory"], waits=True)
        for name in sorted(
            {path, *(name for name in found if found[name]["type"] == "directory")}, reverse=True
        ):
            with suppress(OSError, ValueError):  # An object store has no folders to remove.
                self.fs.rmdir(name)
