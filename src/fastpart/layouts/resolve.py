"""Finds out which kind of table a caller has named.

An open `Table` belongs to a higher layer, so it is known by its ``__fastpart_table__`` method. As a source it is the
state that was opened. As a target it stands for the folder or the PyIceberg table that it was opened from.
"""

from typing import Any

from fastpart._checks import is_a
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.snapshots import retry_after_commits
from fastpart.keys import Types
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.folder.table import FolderTable
from fastpart.layouts.table import OpenedTable, TableHandle


def is_table_object(value: object) -> bool:
    """Tell whether a value is another library's object for a table, as opposed to a path or to rows."""
    return is_a(value, "pyiceberg.table", "Table")


def resolve_table(path: Any, filesystem: Any = None) -> TableHandle:
    """Return the handle for a path, a URI, a PyIceberg table or an open `Table`. It makes no request."""
    if opened := _find_opened(path, filesystem):
        if opened.handle is None:
            raise ValueError(
                "a table that was pickled has lost its catalog; give the PyIceberg table instead"
            )
        return opened.handle
    if is_table_object(path):
        from fastpart.layouts.iceberg.table import IcebergTable  # PyIceberg is optional.

        return IcebergTable(path, filesystem)
    return FolderTable(path, filesystem)


def open_for_reading(
    path: Any, reading: ReadOptions, types: Types, *, keeps_buckets: bool
) -> BucketedFiles | Files:
    """Return the files that an open `Table` has, or else those of `TableHandle.open_as_source`."""
    if opened := _find_opened(path, reading.filesystem):
        if types is not None or not keeps_buckets:
            raise ValueError("an open table gives its own partitions and types; read it with no options")
        return opened.files
    table = resolve_table(path, reading.filesystem)
    return retry_after_commits(lambda: table.open_as_source(reading, types, keeps_buckets=keeps_buckets))


def _find_opened(value: Any, filesystem: Any) -> OpenedTable | None:
    if not hasattr(value, "__fastpart_table__"):
        return None
    opened: OpenedTable = value.__fastpart_table__()
    if filesystem is not None and not (opened.handle and opened.handle.filesystem == filesystem):
        raise ValueError("an open table keeps the filesystem that it was opened with; leave out filesystem=")
    return opened
