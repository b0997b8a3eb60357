"""Makes an fsspec filesystem safe to commit through: no cache answers for the store, and no name is a pattern."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from pyarrow import fs

from fastpart._runtime.threads import run_each


class UncachedHandler(fs.FSSpecHandler):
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
