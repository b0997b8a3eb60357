"""Opens an Iceberg table's files through its own FileIO, which alone may hold its tokens or sign its requests."""

from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import fs
from pyiceberg.io.pyarrow import PyArrowFileIO

from fastpart.io.storage.location import Location, open_store


def can_list_files(io: Any) -> bool:
    """Tell whether `locate_file` gives a whole filesystem. FileIO's own interface has no listing."""
    return type(io) is PyArrowFileIO


def locate_file(io: Any, uri: str) -> Location:
    if not can_list_files(io):
        return Location(open_store(fs.PyFileSystem(_ThroughFileIO(io))), uri)
    # Its own filesystem is used directly, so that reads need no GIL.
    scheme, host, path = io.parse_location(uri, io.properties)
    return Location(
        open_store(io.fs_by_scheme(scheme, host)), path, "" if scheme == "file" else f"{scheme}://"
    )


class _ThroughFileIO(fs.FileSystemHandler):
    """A filesystem that can only read, and whose paths are whole URIs."""

    def __init__(self, io: Any) -> None:
        self._io = io

    def get_type_name(self) -> str:
        return "iceberg-file-io"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        """A table's files never change, so no request is spent on their times."""
        return [fs.FileInfo(path, fs.FileType.File) for path in paths]

    def open_input_file(self, path: str) -> pa.NativeFile:
        stream = self._io.new_input(path).open()
        return stream if isinstance(stream, pa.NativeFile) else pa.PythonFile(stream, "r")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("an Iceberg table's files are only read here")

    open_input_stream = open_input_file
    get_file_info_selector = create_dir = move = copy_file = open_output_stream = open_append_stream = _refuse
    delete_file = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
