"""The file that says what a commit adds and removes, and whether it has happened. docs/commits.md has the protocol."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from fastpart.io.paths import Location

JOURNAL = ".fastpart-commit.json"
_VERSION = 2
_MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Journal:
    """All paths are under the table's folder."""

    staged: str  # The name of the writer's own folder,
    beside: bool  # which lies beside the table's, or else in it.
    add: list[str]
    replace: list[str]  # Files that the staged ones of the same name take over from, once it has committed.
    remove: list[str]
    folders: list[str] = field(default_factory=list)  # Those that the commit makes.
    committed: bool = False

    def staged_folder(self, table: Location) -> Location:
        return (table.parent if self.beside else table) / self.staged

    def to_bytes(self) -> bytes:
        return json.dumps({"version": _VERSION, **asdict(self)}).encode()

    @classmethod
    def read(cls, table: Location) -> Self | None:
        try:
            if (data := (table / JOURNAL).read_bytes(_MAX_BYTES)) is None:
                return None
            members = json.loads(data)
            version, journal = members.pop("version"), cls(**members)
            names = [journal.staged, *journal.add, *journal.replace, *journal.remove, *journal.folders]
            if version not in (1, _VERSION) or any({"..", ".", ""} & set(name.split("/")) for name in names):
                raise ValueError("unknown version or path")
            if ".fastpart-staged-" not in journal.staged or "/" in journal.staged:
                raise ValueError("it names no staging folder")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{table / JOURNAL} is not a commit journal that this version can read"
            ) from error
        if version == 1:  # It has no record of the commit, which happened when its last file arrived.
            arrived = all(
                info.is_file
                for info in table.filesystem.get_file_info([(table / name).path for name in journal.add])
            )
            return cls(**members, committed=arrived)
        return journal
