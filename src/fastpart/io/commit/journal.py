"""The file that says what a commit adds and removes, and whether it has happened."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from fastpart.io.partition_paths import is_hidden
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

JOURNAL = ".fastpart-commit.json"
MANIFEST = "_fastpart.json"  # Spark ignores names that start with an underscore.
VERSION = 3
_MAX_BYTES = 1 << 30
_STAGING_FOLDER = re.compile(r"(?:\.[^/]*)?\.fastpart-staged-(?P<writer>[0-9A-Za-z]+)")
_CHECKSUM_FILE = re.compile(r"\.([^.].*)\.crc")
_REREAD_PAUSES_SECONDS = (0, 0.1, 0.5)

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Journal:
    """One commit. All paths are under the table's folder.

    Attributes:
        staged, beside: The name of the writer's staging folder, and whether that lies beside the table's or in it.
        add, remove: The files that join the table and those that leave it. Before version 3 their stamps are empty.
        folders: Those that the commit makes.
        old_manifest: The table's manifest before the commit, if it had one and the journal records it.
        new_manifest: The one that takes its place, if any does.
        also_needs: Other files without which a commit of version 1 or 2 cannot be completed.
    """

    staged: str
    beside: bool
    add: dict[str, Stamp]
    remove: dict[str, Stamp]
    folders: list[str]
    old_manifest: bytes | None = None
    new_manifest: bytes | None = None
    committed: bool = False
    version: int = VERSION
    also_needs: list[str] = field(default_factory=list)

    @property
    def writer(self) -> str:
        return self.staged.rpartition("-")[2]

    def staging_folder(self, table: Location) -> Location:
        return (table.parent if self.beside else table) / self.staged

    def to_bytes(self) -> bytes:
        members = {
            "version": VERSION,
            "committed": self.committed,
            "staged": self.staged,
            "beside": self.beside,
            "add": list(self.add),
            "add_stamps": list(self.add.values()),
            "remove": list(self.remove),
            "remove_stamps": list(self.remove.values()),
            "folders": self.folders,
            "old_manifest": _decode(self.old_manifest),
            "new_manifest": _decode(self.new_manifest),
        }
        return json.dumps(members | {"checksum": _checksum(members)}).encode()

    @classmethod
    def read(cls, table: Location, file: Location | None = None) -> Self | None:
        """Return the table's journal, if it has one; or the staged one in ``file``."""
        file = file or table / JOURNAL
        try:
            members = read_json_file(file, _MAX_BYTES, json.loads)
            if members is None:
                return None
            version = members["version"]
            if type(version) is not int or not 1 <= version <= VERSION:
                raise ValueError(f"it has version {version!r}, and this fastpart reads 1 to {VERSION}")
            journal = cls._parse(members) if version == VERSION else cls._migrate(table, **members)
            journal._check_names()
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(
                f"{file} is not a commit journal that this version can read: {error}. Put it back as it was; or delete "
                "it and one copy of any rows that the table then holds twice"
            ) from error
        return journal

    @classmethod
    def _parse(cls, members: dict[str, Any]) -> Self:
        if members.pop("checksum") != _checksum(members):
            raise ValueError("it has been damaged or edited")
        add, remove = (
            dict(zip(members[name], map(Stamp._make, members[f"{name}_stamps"]), strict=True))
            for name in ("add", "remove")
        )
        old, new = _encode(members["old_manifest"]), _encode(members["new_manifest"])
        return cls(
            members["staged"],
            members["beside"],
            add,
            remove,
            members["folders"],
            old,
            new,
            members["committed"],
        )

    @classmethod
    def _migrate(cls, table: Location, **members: Any) -> Self:
        """Read versions 1 and 2. They list a first manifest in ``add``, and leave a changed one in the staging folder."""
        version, replaced = members.pop("version"), members.pop("replace")
        lists = {name: members.pop(name) for name in ("add", "remove")} | {
            "folders": members.pop("folders", [])
        }
        if not all(isinstance(names, list) for names in lists.values()) or replaced not in ([], [MANIFEST]):
            raise ValueError("it has been damaged or edited")
        if version == 1:  # An overwrite then took hidden files too, such as _SUCCESS.
            lists["remove"] = [
                name for name in lists["remove"] if _is_data_path(name) or ".." in name.split("/")
            ]
        add, remove = dict.fromkeys(lists["add"], Stamp()), dict.fromkeys(lists["remove"], Stamp())
        journal = cls(
            members.pop("staged"), members.pop("beside"), add, remove, lists["folders"], version=version
        )
        journal._check_names()
        # Version 1 has no record of the commit, which happened when its last file arrived.
        committed = len(table.stamp_files(add)) == len(add) if version == 1 else members.pop("committed")
        if members:
            raise ValueError(f"it has the unknown member {min(members)!r}")
        journal = replace(journal, committed=committed, also_needs=replaced)
        if not (committed and replaced):
            return journal
        staging_folder = journal.staging_folder(table)
        if (staged := (staging_folder / MANIFEST).read_bytes(_MAX_BYTES)) is not None:
            return replace(journal, new_manifest=staged, also_needs=[])
        # It has been put in place, unless its folder went before any old file did.
        if remove and not staging_folder.is_folder() and len(table.stamp_files(remove)) == len(remove):
            return replace(
                journal, also_needs=[f"{'../' if journal.beside else ''}{journal.staged}/{MANIFEST}"]
            )
        return journal

    def _check_names(self) -> None:
        if not isinstance(self.committed, bool) or not isinstance(self.beside, bool):
            raise ValueError("it has been damaged or edited")
        if not _STAGING_FOLDER.fullmatch(self.staged):
            raise ValueError("it names no staging folder")
        added = (name for name in self.add if name != MANIFEST or self.version == VERSION)
        for name in (*added, *self.folders, *map(_name_of_data_file, self.remove)):
            if not _is_data_path(name):
                raise ValueError(f"{name!r} is no data file of the table")


def read_json_file(file: Location, max_bytes: int, parse: Callable[[bytes], Parsed]) -> Parsed | None:
    """Read a file that a commit may replace meanwhile. A store then gives the new bytes at the old length."""
    for pause in _REREAD_PAUSES_SECONDS if file.store.has_latency else ():
        try:
            return None if (data := file.read_bytes(max_bytes)) is None else parse(data)
        except (json.JSONDecodeError, UnicodeDecodeError):
            time.sleep(pause)
    return None if (data := file.read_bytes(max_bytes)) is None else parse(data)


def list_folders_of(names: Iterable[str]) -> list[str]:
    """Return all the folders above some paths, each before those in it."""
    nearest = {name.rpartition("/")[0] for name in names} - {""}
    return sorted(nearest.union(list_folders_of(nearest))) if nearest else []


def _is_data_path(name: str) -> bool:
    return not any(not part or is_hidden(part) or "\0" in part for part in name.split("/"))


def _name_of_data_file(name: str) -> str:
    """Return the path of the file that Hadoop keeps this checksum file for, or else the path itself."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + match[1] if (match := _CHECKSUM_FILE.fullmatch(own)) else name


def _checksum(members: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(members, sort_keys=True).encode()).hexdigest()


def _decode(manifest: bytes | None) -> str | None:
    return None if manifest is None else manifest.decode(errors="surrogateescape")


def _encode(manifest: str | None) -> bytes | None:
    return None if manifest is None else manifest.encode(errors="surrogateescape")
