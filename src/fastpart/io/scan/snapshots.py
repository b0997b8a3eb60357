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
from fastpart.io.scan.listing import list_matches, tables_above
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Listing

_WILDCARD = re.compile(r"[*?\[]")
# The pause doubles after each attempt, so a reader waits a few seconds in all.
_MAX_ATTEMPTS = 9
_FIRST_PAUSE_SECONDS = 0.01
_ATTEMPTS_FOR_EQUAL_LISTINGS = 3  # After so many, listings that only gain files are accepted too.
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
        table = self.manifest.folder.path if self.manifest else self.root.resolve_links().path
        return f"{self.root.resolve_links().path}/"[len(table) + 1 :]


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
        root = root.parent
        exists = root.is_folder()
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
    for attempt in range(_MAX_ATTEMPTS - 1):
        try:
            return read()
        except FileChangedError as error:
            logger.debug("listing again, since %s", error)
            time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
    return read()


def _list_one_state(root: Location, pattern: list[str]) -> Snapshot:
    """List a folder as it was at one moment, though no single listing is atomic.

    It is listed before and after its journals and manifest are read. If the two listings agree, they are what was
    there in between. In a table that keeps gaining files, they may never agree. If no file has gone either, the first
    listing is used, with the rest of the files of each write that it saw a part of.
    """
    before = list_matches(root, pattern, sizes=True)
    commit_files: set[str] = set()
    has_lost_files = True  # Until two listings have shown otherwise.
    last_manifest = None
    for attempt in range(_MAX_ATTEMPTS):
        commit_files |= {name for name in before.hidden if is_commit_file(name)}
        if attempt:  # A writer is at work, whose journal a listing may miss.
            commit_files.add(JOURNAL)
        example_file = next(iter(before.data), "")
        refuse_foreign_table = partial(refuse_foreign_table_above, root, example_file)
        read_state = partial(_read_state, root, before, commit_files)
        (commits, manifest), _ = root.run_together(read_state, refuse_foreign_table)
        # Sizes are slow to list, and the first attempt nearly always succeeds without those of this listing.
        after = list_matches(root, pattern, sizes=attempt > 0)
        has_all_journals = not any(map(is_commit_file, after.hidden - commit_files))
        agree_on_manifest = (MANIFEST in before.hidden) == (MANIFEST in after.hidden)
        is_equal = agree_on_manifest and before.data.keys() == after.data.keys()
        has_only_gained = before.data.keys() <= after.data.keys()
        is_steady = has_only_gained and not has_lost_files and manifest == last_manifest
        if has_all_journals and (is_equal or (is_steady and attempt >= _ATTEMPTS_FOR_EQUAL_LISTINGS - 1)):
            refuse_foreign_table_below(root, [*before.hidden, *before.data])
            files = before.data if is_equal else _complete_writes(before.data, after.data, commits)
            return Snapshot(root, dict(sorted(files.items())), manifest=manifest, open_commits=tuple(commits))
        logger.debug("listing %s again, since it changed during attempt %d", root, attempt + 1)
        has_lost_files, last_manifest = not has_only_gained, manifest
        if has_lost_files:
            time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
        can_reuse_listing = (
            attempt > 0 and not has_lost_files
        )  # It has sizes, and no pause has made it stale.
        before = after if can_reuse_listing else list_matches(root, pattern, sizes=True)
    raise OSError(f"the files of {root} keep changing; read them when the writer has done")


def _read_state(
    root: Location, listing: Listing, commit_files: Iterable[str]
) -> tuple[list[OpenCommit], Manifest | None]:
    """Read the journals that affect a folder, and then the manifest that goes with them."""
    folders = [root, *(root / name for name in listing.links)]
    above, below = root.run_together(
        partial(find_commits_above, folders), partial(find_commits_below, root, commit_files)
    )
    commits = {commit.table.path: commit for commit in above + below}
    real = root.resolve_links()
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

    def find_write_id(path: str) -> str:
        ids = _WRITE_ID.findall(path.rpartition("/")[2])
        return ids[-1] if ids else path

    seen_files = list(before)
    for commit in commits:
        if commit.journal.committed:
            seen_files += commit.journal.add
    seen_writes = set(map(find_write_id, seen_files))
    return {name: size for name, size in after.items() if find_write_id(name) in seen_writes}


def _leave_out_uncommitted(snapshot: Snapshot, allows_damage: bool) -> dict[str, int]:
    """Leave out the files that open commits have yet to add, or have yet to remove."""
    root, files = snapshot.root, snapshot.files
    if not snapshot.open_commits:
        return files
    parts = {name: name.rpartition("/") for name in files}
    real_folders = {
        folder: (root / folder).resolve_links().path.rstrip("/") for folder, _, _ in parts.values()
    }
    real_paths = {name: f"{real_folders[folder]}/{base}" for name, (folder, _, base) in parts.items()}
    listed = set(real_paths.values())
    left_out: set[str] = set()
    for commit in snapshot.open_commits:
        names, problem = _list_left_out(commit, listed)
        # If the journal has changed since it was read, the problem may only be the commit's own progress.
        if problem and not allows_damage and Journal.read(commit.table) == commit.journal:
            raise describe_damage(commit.table, commit.journal, problem)
        left_out.update(map(commit.real_path, names))
    logger.debug("skipping %d files of %s, since a commit is unfinished", len(left_out & listed), root)
    return {name: size for name, size in files.items() if real_paths[name] not in left_out}


def _list_left_out(commit: OpenCommit, listed: set[str]) -> tuple[Iterable[str], str | None]:
    """Return the files that readers must skip, and what is wrong with the others, if anything.

    Something can be wrong because someone may have removed or replaced files after a crash.
    """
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
    have_same_sizes = all(stamp.size == old[name].size for name, stamp in changed.items())
    if changed and len(changed) == len(old) and have_same_sizes:
        # These may be the old files after a copy of the table, or new ones that have taken their names.
        problem = f"{min(changed)} has been changed since"
    return old.keys() - changed.keys(), problem
