"""Finds the data files that the workers of a cluster began, even if they died or their job failed before they reported."""

import hashlib
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from fastpart.io.storage.location import Location
from fastpart.layouts.iceberg.file_io import can_list_files, locate_file

_MAX_PATH_BYTES = 1 << 16


@dataclass(frozen=True)
class FileMarkers:
    """A folder of one write's own. Before a worker begins a data file, it leaves a marker there that holds the path.

    Listing this folder costs as much as the write is large, while listing the data files would cost as much as the table is.
    """

    folder: Location

    @classmethod
    def create(cls, io: Any, data_path: str) -> Self | None:
        """Return None if the FileIO cannot list a folder."""
        if not can_list_files(io):
            return None
        # The name is not hidden, so that `remove_orphan_files` clears it away if the client is killed.
        folder = locate_file(io, f"{data_path}/fastpart-markers-{uuid.uuid4()}")
        folder.make_folder()
        return cls(folder)

    def add(self, path: str) -> None:
        if self.folder.is_known_missing():  # The snapshot would list files that only this worker has.
            raise FileNotFoundError(
                f"a worker cannot see {self.folder.parent}; every worker must reach the table's storage"
            )
        (self.folder / _name_marker(path.encode())).write_bytes(path.encode())

    def list_paths_except(self, known_paths: Iterable[str]) -> list[str]:
        """Return the other paths that have been marked."""
        names = set(self.folder.names()) - {_name_marker(path.encode()) for path in known_paths}
        return [path for path in self.folder.run_requests(self._read, names) if path]

    def _read(self, name: str) -> str | None:
        """Return None for a marker that was cut short, since its data file was then never begun."""
        path = (self.folder / name).read_bytes(_MAX_PATH_BYTES)
        return path.decode() if path and _name_marker(path) == name else None


def _name_marker(path: bytes) -> str:
    return hashlib.sha256(path).hexdigest()
