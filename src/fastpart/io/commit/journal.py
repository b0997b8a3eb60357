"""The file that says what a commit adds and removes, and whether it has happened."""

import hashlib
import json
import logging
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

Parsed = TypeVar("Parsed")

logger = logging.getLogger(__name__)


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

        def read_stamps(key: str) -> dict[str, Stamp]:
            return dict(zip(members[key], map(Stamp._make, members[f"{key}_stamps"]), strict=True))

        return cls(
            staged=members["staged"],
            beside=members["beside"],
            add=read_stamps("add"),
            remove=read_stamps("remove"),
            folders=members["folders"],
            old_manifest=_encode(members["old_manifest"]),
            new_manifest=_encode(members["new_manifest"]),
            committed=members["committed"],
        )

    @classmethod
    def _migrate(cls, table: Location, **members: Any) -> Self:
        """Read versions 1 and 2. They list a first manifest in ``add``, and leave a changed one in the staging folder."""
        version, replaced = members.pop("version"), members.pop("replace")
        lists = {
            "add": members.pop("add"),
            "remove": members.pop("remove"),
            "folders": members.pop("folders", []),
        }
        if not all(isinstance(names, list) for names in lists.values()) or replaced not in ([], [MANIFEST]):
            raise ValueError("it has been damaged or edited")
        if version == 1:  # An overwrite then took hidden files too, such as _SUCCESS.
            lists["remove"] = [
                name for name in lists["remove"] if _is_data_path(name) or ".." in name.split("/")
            ]
        add, remove = dict.fromkeys(lists["add"], Stamp()), dict.fromkeys(lists["remove"], Stamp())
        journal = cls(
            staged=members.pop("staged"),
            beside=members.pop("beside"),
            add=add,
            remove=remove,
            folders=lists["folders"],
            version=version,
        )
        journal._check_names()
        # Version 1 has no record of the commit, which happened when its last file arrived.
        committed = len(table.stamp_files(add)) == len(add) if version == 1 else members.pop("committed")
        if members:
            raise ValueError(f"it has the unknown member {min(members)!r}")
        journal = replace(journal, committed=committed, also_needs=replaced)
        return journal._find_staged_manifest(table) if committed and replaced else journal

    def _find_staged_manifest(self, table: Location) -> Self:
        """Add the new manifest that a commit of version 1 or 2 has left in its staging folder."""
        staging_folder = self.staging_folder(table)
        manifest = (staging_folder / MANIFEST).read_bytes(_MAX_BYTES)
        if manifest is not None:
            return replace(self, new_manifest=manifest, also_needs=[])
        # It has been put in place, unless its folder was deleted before any old file was.
        if (
            self.remove
            and not staging_folder.is_folder()
            and len(table.stamp_files(self.remove)) == len(self.remove)
        ):
            folder = f"../{self.staged}" if self.beside else self.staged
            return replace(self, also_needs=[f"{folder}/{MANIFEST}"])
        return self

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

    def read() -> Parsed | None:
        data = file.read_bytes(max_bytes)
        return None if data is None else parse(data)

    for pause in file.store.reread_pauses_seconds:
        try:
            return read()
        except (json.JSONDecodeError, UnicodeDecodeError):
            logger.debug("%s is not whole JSON; reading it again in %g s", file, pause)
            time.sleep(pause)
    return read()


def list_folders_of(names: Iterable[str]) -> list[str]:
    """Return all the folders above some paths, each before those in it."""
    nearest = {name.rpartition("/")[0] for name in names} - {""}
    return sorted(nearest.union(list_folders_of(nearest))) if nearest else []


def _is_data_path(name: str) -> bool:
    return not any(not part or is_hidden(part) or "\0" in part for part in name.split("/"))


def _name_of_data_file(name: str) -> str:
    """Return the path of the file that Hadoop keeps this checksum file for, or else the path itself."""
    folder, slash, base_name = name.rpartition("/")
    match = _CHECKSUM_FILE.fullmatch(base_name)
    return folder + slash + match[1] if match else name


def _checksum(members: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(members, sort_keys=True).encode()).hexdigest()


def _decode(manifest: bytes | None) -> str | None:
    return None if manifest is None else manifest.decode(errors="surrogateescape")


def _encode(manifest: str | None) -> bytes | None:
    return None if manifest is None else manifest.encode(errors="surrogateescape")
