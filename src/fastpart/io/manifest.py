"""The file in which a bucketed table states its layout."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa

from fastpart.io.paths import Location
from fastpart.keys import parse_type

MANIFEST = "_fastpart.json"  # Spark ignores names that start with an underscore.
MANIFEST_VERSION = 1
_MAX_BYTES = 16 << 20

Read = TypeVar("Read")


def read_manifest(folder: Location, interpret: Callable[[dict[str, Any]], Read]) -> Read | None:
    """Return what ``interpret`` makes of the members of a folder's manifest, or None if it has none."""
    file = folder / MANIFEST
    info = file.filesystem.get_file_info(file.path)
    if not info.is_file:
        return None
    try:
        if info.size > _MAX_BYTES:
            raise ValueError("it is too large")
        members = json.loads(file.read_bytes())
        if (version := members.pop("version")) != MANIFEST_VERSION:
            raise ValueError(f"it has version {version!r}, and this fastpart reads {MANIFEST_VERSION}")
        return interpret(members)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot read the manifest {file}: {error}") from error


def folder_types(folder: Location) -> dict[str, pa.DataType]:
    """Return the types that a table's manifest gives its ``column=value`` folders."""

    def interpret(members: dict[str, Any]) -> dict[str, pa.DataType]:
        return {name: parse_type(members["columns"][name]) for name in members["partition_by"]}

    return read_manifest(folder, interpret) or {}
