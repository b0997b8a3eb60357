"""Makes an fsspec filesystem safe to commit through: no cache answers for the store, and no name is a pattern."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from pyarrow import fs

from fastpart._checks import is_a
from fastpart._runtime.threads import run_each


def unwrap_filesystem(filesystem: Any, path: str) -> tuple[fs.FileSystem, str]:
    """Return the filesystem under any caches and sub-trees, so that writes reach it and two routes to it are equal."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return unwrap_filesystem(filesystem.base_fs, filesystem.base_path + path.lstrip("/"))
    if isinstance(filesystem, fs.FileSystem):
        is_plain_wrapper = type(getattr(filesystem, "handler", None)) is fs.FSSpecHandler
        return unwrap_filesystem(filesystem.handler.fs, path) if is_plain_wrapper else (filesystem, path)
    if not hasattr(filesystem, "protocol"):
        raise TypeError(f"filesystem must be a pyarrow or fsspec filesystem, got {type(filesystem).__name__}")
    if is_a(filesystem, "fsspec.implementations.dirfs", "DirFileSystem"):
        return unwrap_filesystem(filesystem.fs, f"{filesystem.path}/{path.lstrip('/')}")
    if is_a(filesystem, "fsspec.implementations.cached", "CachingFileSystem") or is_a(
        filesystem, "fsspec.implementations.arrow", "ArrowFSWrapper"
    ):
        return unwrap_filesystem(filesystem.fs, path)
    if is_a(filesystem, "fsspec.implementations.local", "LocalFileSystem"):
        return fs.LocalFileSystem(), path
    return fs.PyFileSystem(_UncachedHandler(filesystem)), path


def protocol_of(filesystem: fs.FileSystem) -> str:
    """Return a filesystem's protocol, such as "s3"."""
    return filesystem.type_name.removeprefix("py::").removeprefix("fsspec+")


def read_settings(filesystem: fs.FileSystem) -> dict[str, Any]:
    """Return the options that a filesystem was made with. pyarrow shows those of its own only by pickling them."""
    if isinstance(filesystem, fs.PyFileSystem):
        wrapped = getattr(filesystem.handler, "fs", filesystem.handler)
        return getattr(wrapped, "__dict__", {})
    _constructor, arguments = filesystem.__reduce__()
    return arguments[0]


class _UncachedHandler(fs.FSSpecHandler):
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
        mtime = next((time for time in times if isinstance(time, datetime | int | float)), None)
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
        folders = {name for name, info in found.items() if info["type"] == "directory"}
        run_each(self.delete_file, [name for name in found if name not in folders], waits=True)
        for name in sorted({path, *folders}, reverse=True):
            with suppress(OSError, ValueError):  # An object store has no folders to remove.
                self.fs.rmdir(name)
