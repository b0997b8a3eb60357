"""The data files that a file, a folder or a glob stands for, as they are before or after any commit under way."""

import logging
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pyarrow import fs

from fastpart.errors import FileChangedError
from fastpart.io.commit.journal import JOURNAL, MANIFEST, Journal
from fastpart.io.commit.nesting import OpenCommit, find_commits_above, find_commits_below, is_commit_file
from fastpart.io.commit.recovery import describe_damage
from fastpart.io.commit.stamps import compare_files
from fastpart.io.manifest import Manifest
from fastpart.io.scan.foreign_tables import refuse_foreign_table_above, refuse_foreign_table_below
from fastpart.io.scan.listing import Listing, list_matches, tables_above
from fastpart.io.storage.location import Location

_WILDCARD = re.compile(r"[*?\[]")
_ATTEMPTS, _FIRST_PAUSE_SECONDS = 9, 0.01
_ATTEMPTS_FOR_EQUAL_LISTINGS = 3
_WRITE_ID = re.compile(r"[0-9a-f]{12}(?![0-9a-f])")  # The end of the UUID in the names of one write's files.

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """A source's files at one moment.

    Attributes:
        files: Their sizes, by their paths under `root`.
        is_folder: Whether the root was named, and not a file or a glob in it.
        manifest: That of the table which the root is, or is a partition folder of.
        open_commits: Those that were under way, or cut short.
    """

    root: Location
    files: dict[str, int]
    is_folder: bool = False
    manifest: Manifest | None = None
    open_commits: tuple[OpenCommit, ...] = ()

    @property
    def prefix(self) -> str:
        """The partition folders, each with a last slash, from the manifest's folder to the root."""
        table = self.manifest.folder.path if self.manifest else self.root.real().path
        return f"{self.root.real().path}/"[len(table) + 1 :]


def take_snapshot(location: Location, *, allows_damage: bool = False) -> Snapshot:
    """Find the files of a file, a folder or a glob. A commit that is under way, or was cut short, shows whole or not at all.

    Raises:
        RecoveryError: It cannot be shown whole, since its files have been changed since; unless that is allowed.
    """
    info = location.store.folder_info(location.path)
    if info.is_file:
        refuse_foreign_table_above(location.parent, location.name)
        return Snapshot(location.parent, {location.name: info.size})
    if info.type == fs.FileType.Unknown:
        raise ValueError(f"{location} is a pipe or a device, which cannot be read twice; save it to a file")
    root, exists = location, info.type == fs.FileType.Directory
    while not exists and _WILDCARD.search(root.path):
        exists = (root := root.parent).is_folder()
    if not exists:
        raise FileNotFoundError(f"there is no file or folder {location}")
    pattern = [part for part in location.path[len(root.path) :].split("/") if part]
    snapshot = _list_one_state(root, pattern)
    snapshot = replace(snapshot, files=_leave_out_uncommitted(snapshot, allows_damage))
    if not snapshot.files and pattern:
        raise FileNotFoundError(f"no file matches {location}")
    if not snapshot.files and snapshot.manifest is None:
        raise FileNotFoundError(f"{location} holds no data files")
    return replace(snapshot, is_folder=not pattern)


def retry_after_commits(read: Callable[[], Result]) -> Result:
    """Call a function that takes a snapshot and opens its files; and again, if a commit has removed one in between."""
    for attempt in range(_ATTEMPTS - 1):
        try:
            return read()
        except FileChangedError as error:
            logger.debug("listing again, since %s", error)
            time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
    return read()


def _list_one_state(root: Location, pattern: list[str]) -> Snapshot:
    """No listing is atomic. If two agree, they are what was there when the journals were read between them.

    In a table that keeps gaining files, none may agree. If no file has gone either, the first is made up to whole writes.
    """
    before, commit_files, has_lost_files = list_matches(root, pattern, True), set[str](), True
    last_manifest = None
    for attempt in range(_ATTEMPTS):
        commit_files |= {name for name in before.hidden if is_commit_file(name)}
        if attempt:  # A writer is at work, whose journal a listing may miss.
            commit_files.add(JOURNAL)
        check = partial(refuse_foreign_table_above, root, next(iter(before.data), ""))
        (commits, manifest), _ = root.together(partial(_read_state, root, before, commit_files), check)
        after = list_matches(root, pattern, sizes=attempt > 0)
        has_all_journals = not any(map(is_commit_file, after.hidden - commit_files))
        is_equal = before.data.keys() == after.data.keys() and (MANIFEST in before.hidden) == (
            MANIFEST in after.hidden
        )
        has_only_gained = before.data.keys() <= after.data.keys()
        is_steady = has_only_gained and not has_lost_files and manifest == last_manifest
        if has_all_journals and (is_equal or (is_steady and attempt >= _ATTEMPTS_FOR_EQUAL_LISTINGS - 1)):
            refuse_foreign_table_below(root, [*before.hidden, *before.data])
            files = before.data if is_equal else _complete_writes(before.data, after.data, commits)
            return Snapshot(root, dict(sorted(files.items())), manifest=manifest, open_commits=tuple(commits))
        has_lost_files, last_manifest = not has_only_gained, manifest
        if has_lost_files:
            time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
        before = list_matches(root, pattern, True) if has_lost_files or not attempt else after
    raise OSError(f"the files of {root} keep changing; read them when the writer has done")


def _read_state(
    root: Location, listing: Listing, commit_files: Iterable[str]
) -> tuple[list[OpenCommit], Manifest | None]:
    """Read the journals that bear on a folder, and then the manifest that goes with them."""
    folders = [root, *(root / name for name in listing.links)]
    above, below = root.together(
        partial(find_commits_above, folders), partial(find_commits_below, root, commit_files)
    )
    commits = {commit.table.path: commit for commit in above + below}
    real = root.real()
    for table in [*reversed(tables_above(real)), real]:
        journal = commits[table.path].journal if table.path in commits else None
        if table is real:
            manifest = Manifest.read(table, journal) if journal or MANIFEST in listing.hidden else None
        else:
            manifest = None
            with suppress(OSError):  # The caller need not be allowed to see above its own folder.
                manifest = Manifest.read(table, journal)
        if manifest:
            break
    return list(commits.values()), manifest


def _complete_writes(
    before: dict[str, int], after: dict[str, int], commits: list[OpenCommit]
) -> dict[str, int]:
    """Add the later files of each write that the first listing saw a part of. It had ended, or a journal tells of it."""

    def write_of(path: str) -> str:
        return (_WRITE_ID.findall(path.rpartition("/")[2]) or [path])[-1]

    committed = [name for commit in commits if commit.journal.committed for name in commit.journal.add]
    seen = set(map(write_of, [*before, *committed]))
    return {name: size for name, size in after.items() if write_of(name) in seen}


def _leave_out_uncommitted(snapshot: Snapshot, allows_damage: bool) -> dict[str, int]:
    """Leave out the files that open commits have yet to add, or have yet to remove."""
    root, files = snapshot.root, snapshot.files
    if not snapshot.open_commits:
        return files
    parts = {name: name.rpartition("/") for name in files}
    real_folders = {folder: (root / folder).real().path.rstrip("/") for folder, _, _ in parts.values()}
    real_paths = {name: f"{real_folders[folder]}/{own}" for name, (folder, _, own) in parts.items()}
    listed = set(real_paths.values())
    left_out: set[str] = set()
    for commit in snapshot.open_commits:
        names, problem = _list_left_out(commit, listed)
        # A commit that has gone on since may have explained it.
        if problem and not allows_damage and Journal.read(commit.table) == commit.journal:
            raise describe_damage(commit.table, commit.journal, problem)
        left_out.update(map(commit.real_path, names))
    return {name: size for name, size in files.items() if real_paths[name] not in left_out}


def _list_left_out(commit: OpenCommit, listed: set[str]) -> tuple[Iterable[str], str | None]:
    """Also return what is wrong with the side that readers see, since someone may have tidied up after a crash."""
    table, journal = commit.table, commit.journal
    kept = journal.add if journal.committed else journal.remove
    unseen = [name for name in kept if commit.real_path(name) not in listed and not name.endswith(".crc")]
    unseen += journal.also_needs
    lost = set(unseen).difference(table.stamp_files(unseen))
    problem = f"{min(lost)} is missing" if lost else None
    if not journal.committed:
        return journal.add, problem
    old = {name: stamp for name, stamp in journal.remove.items() if commit.real_path(name) in listed}
    changed = compare_files(table, old).changed
    if (
        changed
        and len(changed) == len(old)
        and all(now.size == old[name].size for name, now in changed.items())
    ):
        # These may be the old files after a copy of the table, or new ones that have taken their names.
        problem = f"{min(changed)} has been changed since"
    return old.keys() - changed.keys(), problem
