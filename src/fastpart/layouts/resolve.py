"""Finds out which kind of table a caller has named."""

from typing import Any

from fastpart._checks import is_a
from fastpart.layouts.folder.table import FolderTable
from fastpart.layouts.table import TableHandle


def is_table_object(value: object) -> bool:
    """Tell whether a value is another library's object for a table, as opposed to a path or to rows."""
    return is_a(value, "pyiceberg.table", "Table")


def resolve_table(path: Any, filesystem: Any = None) -> TableHandle:
    """Return the handle for a path, a URI or a PyIceberg table. It makes no request."""
    if is_table_object(path):
        from fastpart.layouts.iceberg.table import IcebergTable  # PyIceberg is optional.

        return IcebergTable(path, filesystem)
    return FolderTable(path, filesystem)
