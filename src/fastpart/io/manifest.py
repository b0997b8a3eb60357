"""The file in which a bucketed table states its layout."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import pyarrow as pa

from fastpart.io.commit.journal import MANIFEST, Journal, read_json_file
from fastpart.io.storage.location import Location
from fastpart.keys import parse_type

# Version 2 adds guessed_types, and is written only for a table that has any.
_VERSIONS = (1, 2)
_MAX_BYTES = 16 << 20

Result = TypeVar("Result")


@dataclass(frozen=True)
class Manifest:
    """The bytes of a table's ``_fastpart.json``, as they were when it was read."""

    folder: Location
    data: bytes

    @classmethod
    def read(cls, folder: Location, journal: Journal | None = None) -> Self | None:
        """Return a folder's manifest, if it has one, as it is before or after the commit that ``journal`` tells of."""
        if journal and not journal.committed and MANIFEST in journal.add:
            return None
        if journal and journal.new_manifest is not None:
            data = journal.new_manifest if journal.committed else journal.old_manifest
        else:
            try:
                data = read_json_file(folder / MANIFEST, _MAX_BYTES, _check_is_json)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"cannot read the manifest {folder / MANIFEST}: {error}") from error
        return None if data is None else cls(folder, data)

    def parse(self, interpret: Callable[[dict[str, Any]], Result]) -> Result:
        """Return what ``interpret`` makes of the JSON object. Any error becomes a ValueError that names the file."""
        try:
            members = json.loads(self.data)
            version = members.pop("version")
            if version not in _VERSIONS:
                raise ValueError(f"it has version {version!r}, and this fastpart reads 1 and 2")
            return interpret(members)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"cannot read the manifest {self.folder / MANIFEST}: {error}") from error

    @property
    def folder_types(self) -> dict[str, pa.DataType]:
        """The types that it gives the table's ``column=value`` folders, but for those that are only a guess."""

        def read_types(members: dict[str, Any]) -> dict[str, pa.DataType]:
            known = [name for name in members["partition_by"] if name not in members.get("guessed_types", ())]
            return {name: parse_type(members["columns"][name]) for name in known}

        return self.parse(read_types)


def _check_is_json(data: bytes) -> bytes:
    json.loads(data)
    return data
