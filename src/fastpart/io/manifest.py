"""The file in which a bucketed table states its layout."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import pyarrow as pa

from fastpart.io.journal import Journal
from fastpart.io.paths import Location
from fastpart.keys import parse_type

MANIFEST = "_fastpart.json"  # Spark ignores names that start with an underscore.
# Version 2 adds guessed_types, and is written only for a table that has any.
_VERSIONS = (1, 2)
_MAX_BYTES = 16 << 20

Read = TypeVar("Read")


@dataclass(frozen=True)
class Manifest:
    folder: Location
    data: bytes

    @classmethod
    def read(cls, folder: Location, journal: Journal | None = None) -> Self | None:
        """Return a folder's manifest, if it has one, as it is before or after the commit that ``journal`` tells of."""
        if journal and not journal.committed and MANIFEST in journal.add:
            return None
        is_moving = journal and journal.committed and MANIFEST in journal.replace
        for home in [journal.staged_folder(folder), folder] if journal and is_moving else [folder]:
            try:
                if (data := (home / MANIFEST).read_bytes(_MAX_BYTES)) is not None:
                    return cls(folder, data)
            except ValueError as error:
                raise ValueError(f"cannot read the manifest {folder / MANIFEST}: {error}") from error
        return None

    def interpreted(self, interpret: Callable[[dict[str, Any]], Read]) -> Read:
        """Return what ``interpret`` makes of its members."""
        try:
            members = json.loads(self.data)
            if (version := members.pop("version")) not in _VERSIONS:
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

        return self.interpreted(read_types)
