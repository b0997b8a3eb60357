"""Finds the commits of other folders that reach into a folder: from above it, from inside it, and through links.

A writer puts its own journal in place and then looks for these, so of two commits that overlap, one sees the other.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from fastpart.io.commit.journal import JOURNAL, Journal, list_folders_of
from fastpart.io.partition_paths import is_hidden
from fastpart.io.storage.location import Location

# Nothing leads from a link's target back to the link. So a commit leaves its table's path there, in a file of this name.
LINK_NOTE = ".fastpart-commit-table"
_MAX_PATH_BYTES = 1 << 16


@dataclass(frozen=True)
class OpenCommit:
    """A commit that is under way or was cut short."""

    table: Location
    journal: Journal

    @cached_property
    def real_folders(self) -> dict[str, str]:
        """The real path of each folder that it changes, by its path under the table."""
        folders = {name.rpartition("/")[0] for name in (*self.journal.add, *self.journal.remove)}
        return {name: (self.table / name if name else self.table).resolve_links().path for name in folders}

    def real_path(self, name: str) -> str:
        folder, _, base_name = name.rpartition("/")
        return f"{self.real_folders[folder]}/{base_name}"

    def reaches(self, folder: Location) -> bool:
        """Tell whether it changes anything under a folder, or makes that part of another table."""
        if self.journal.new_manifest is not None:
            return True
        start = f"{folder.resolve_links().path}/"
        return any(f"{path}/".startswith(start) for path in self.real_folders.values())


def find_commits_above(folders: list[Location], skipped: Location | None = None) -> list[OpenCommit]:
    """Return the commits of the folders around these, by the paths given and by their real ones, that reach into them."""
    starts = {start.path: start for folder in folders for start in (folder, folder.resolve_links())}.values()
    tables = [parent for start in starts for parent in _list_visible_parents(start)]
    for folder in [*tables, *starts]:
        with suppress(OSError):
            if linking_table := _follow_link_note(folder):
                tables.append(linking_table)
    found = folders[0].run_requests(_read_commit_if_allowed, _list_distinct(tables, skipped))
    return [commit for commit in found if commit and any(map(commit.reaches, folders))]


def find_commits_below(
    folder: Location, hidden_names: Iterable[str], skipped: Location | None = None
) -> list[OpenCommit]:
    """Return the commits that these hidden paths under a folder tell of, the folder's own included."""
    files = [folder / name for name in hidden_names if is_commit_file(name)]
    tables = (file.parent if file.name == JOURNAL else _follow_link_note(file.parent) for file in files)
    return list(
        filter(None, folder.run_requests(_read_commit, _list_distinct(filter(None, tables), skipped)))
    )


def list_commit_files(table: Location, journal: Journal) -> list[str]:
    """Look for journals and link notes in the folders that a commit changes, where that costs no requests."""
    folders = list_folders_of([*journal.add, *journal.remove])
    names = [f"{folder}/{name}" for folder in folders for name in (JOURNAL, LINK_NOTE)]
    return list(table.store.stamp_files_if_local(table.path, names))


def is_commit_file(name: str) -> bool:
    return name.rpartition("/")[2] in (JOURNAL, LINK_NOTE)


def list_linked_folders(table: Location, journal: Journal) -> list[Location]:
    """Return the symbolic links among the folders that a commit changes."""
    folders = (table / name for name in list_folders_of([*journal.add, *journal.remove]))
    return [folder for folder in folders if folder.is_link()]


def leave_link_note(table: Location, linked: Location) -> None:
    """Call this with the journal in place. It leaves the note of another table's open commit as it is."""
    note = linked / LINK_NOTE
    other = _follow_link_note(linked)
    if other and other != table and (other / JOURNAL).is_file():
        return
    note.delete()
    with suppress(FileExistsError), open(note.path, "xb") as file:
        file.write(os.fsencode(table.path))
        os.fchmod(file.fileno(), 0o644)
    linked.sync([LINK_NOTE])


def remove_link_note(table: Location, linked: Location) -> None:
    if _follow_link_note(linked) == table:
        (linked / LINK_NOTE).delete()


def _list_distinct(tables: Iterable[Location], skipped: Location | None) -> list[Location]:
    real = {table.path: table for table in map(Location.resolve_links, tables)}
    return [table for path, table in real.items() if skipped is None or path != skipped.path]


def _list_visible_parents(folder: Location) -> list[Location]:
    """No commit reaches into a hidden folder."""
    parents = []
    for parent in folder.parents:
        if is_hidden(folder.name):
            break
        parents.append(parent)
        folder = parent
    return parents


def _follow_link_note(folder: Location) -> Location | None:
    """Return the table that a folder's `LINK_NOTE` names. Only a local disk has links."""
    path = folder.store.read_bytes_if_local((folder / LINK_NOTE).path, _MAX_PATH_BYTES)
    return folder.with_path(os.fsdecode(path)) if path else None


def _read_commit(table: Location) -> OpenCommit | None:
    journal = Journal.read(table)
    return OpenCommit(table, journal) if journal else None


def _read_commit_if_allowed(table: Location) -> OpenCommit | None:
    with suppress(OSError):  # The caller need not be allowed to see above its own folder.
        return _read_commit(table)
    return None
