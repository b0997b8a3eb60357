"""The one commit: staged files join a table, and old ones leave it, all together or not at all.

`Commit.commit` and `Commit._commit_under` are the protocol, step by step. docs/commits.md gives its rules.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import TracebackType
from typing import Self

from fastpart.errors import CommitWarning, RecoveryError
from fastpart.io.commit import nesting, recovery
from fastpart.io.commit.journal import JOURNAL, Journal
from fastpart.io.commit.locks import Lock, Wait
from fastpart.io.commit.movers import Mover, choose_mover
from fastpart.io.commit.outcome import has_committed
from fastpart.io.commit.staging import StagedFile, StagingArea, list_abandoned_staging_folders, sweep
from fastpart.io.commit.stamps import check_unchanged
from fastpart.io.commit.writer_ids import new_writer_id
from fastpart.io.scan.listing import walk
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

# The errors by which a writer's `decide` refuses a table.
_REFUSALS = (FileExistsError, NotADirectoryError, ValueError)

logger = logging.getLogger(__name__)


def warn_after_commit(message: str) -> None:
    try:
        warnings.warn(message, CommitWarning, stacklevel=2)
    except CommitWarning:  # A filter has made it an error, but a call that raises must not have committed.
        print(f"CommitWarning: {message}", file=sys.stderr)


@dataclass(frozen=True)
class Change:
    """What a writer decides, with the table before it. All paths are under the table's folder.

    Attributes:
        remove: The files that leave the table.
        read: The stamps of those among them whose rows were read. The others go as they are at the commit.
        old_manifest, new_manifest: The manifest that was found, and the one that takes its place; or None.
        hidden: The hidden paths that the writer saw, if it listed the table. They show the commits of inner folders.
    """

    remove: Set[str] = frozenset()
    read: Mapping[str, Stamp] = field(default_factory=dict)
    old_manifest: bytes | None = None
    new_manifest: bytes | None = None
    hidden: Collection[str] = field(default=(), compare=False)


@dataclass(frozen=True)
class _Withdrawal:
    """A commit has stepped back. It is tried again once the commits of these folders, if any, have ended."""

    overlapping_folders: list[Location]


class Commit:
    """A ``with`` block in which files are made on `staging`, and which ends with `commit`.

    ``folder`` is what the caller named: the table, or a partition folder of it. ``decide()`` refuses the table or says
    what changes. The one given here runs before any file is written, so that a refusal comes early. The one given to
    `commit` knows the files, and runs until the lock is held and the commit is announced. Each runs several times. So
    it must change nothing, and must give equal answers for as long as the table stays the same.

    An error leaves the block only if the commit has not happened, or is a `CommitUnknownError`. After the commit point,
    it becomes a `CommitWarning`, and the journal stays for the next writer.
    """

    def __init__(
        self, table: Location, folder: Location, decide: Callable[[], Change], buffer_bytes: int
    ) -> None:
        self._table, self._folder, self._decide, self._buffer_bytes = table, folder, decide, buffer_bytes
        self._cleanup = ExitStack()
        self._has_committed = False

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._writer_id = cleanup.enter_context(new_writer_id())
            self.staging = StagingArea.for_table(self._table, self._writer_id, self._buffer_bytes)
            self._prepare(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        try:
            self._cleanup.close()
        except BaseException as later_error:
            if not self._has_committed and not isinstance(later_error, OSError):
                raise
            error = error or later_error
        if self._has_committed and isinstance(error, RecoveryError):
            warn_after_commit(str(error))
        elif self._has_committed and error is not None:
            warn_after_commit(
                f"the write to {self._table} has committed, but could not clean up ({error!r}). The next write will; "
                "until then, other programs may see old files beside the new"
            )
        return self._has_committed

    def commit(self, files: Sequence[StagedFile], decide: Callable[[], Change]) -> None:
        """Put the staged files in the table. A new local table appears by one rename, and all else goes by the journal."""
        self._decide = decide
        mover = choose_mover(self.staging, self._table, files)
        mover.prepare()
        if mover.can_create_table and self._create_table(mover):
            return
        wait = Wait(self._table)
        while True:
            with self._lock(self._table) as lock:
                withdrawal = self._commit_under(lock, mover, files)
            if withdrawal is None:
                return
            # Our own lock is free meanwhile, or two writers could wait for each other.
            self.wait_and_recover(withdrawal.overlapping_folders)
            wait.pause(lambda: "a writer of a folder inside it or around it", longest_pause=1)

    def wait_and_recover(self, folders: Sequence[Location]) -> None:
        """Let the commits of other folders end, and clear away those that were cut short."""
        for folder in folders:
            logger.debug("a commit of %s reaches into %s", folder, self._folder)
            with self._lock(folder) as lock:
                recovery.recover(folder, lock, self.staging)

    def _commit_under(self, lock: Lock, mover: Mover, files: Sequence[StagedFile]) -> _Withdrawal | None:
        """Commit and return None; or leave the table as it was, so that the commit can be tried again."""
        table, staging = self._table, self.staging

        # 1. Clear away an earlier writer's commit, and decide on ours.
        recovery.recover(table, lock, staging)
        try:
            change = self._decide()
        except _REFUSALS:
            if overlapping := self._search_for_overlapping():
                return _Withdrawal(overlapping)
            raise
        journal = self._plan_journal(change, files, mover.list_new_folders())

        # 2. Stage both states of the journal. Whoever takes the lock from us deletes them, so we cannot commit late.
        pending = staging.put_for(table, recovery.STAGED_PENDING, journal.to_bytes())
        committed = staging.put_for(
            table, recovery.STAGED_COMMITTED, replace(journal, committed=True).to_bytes()
        )
        staging.wait()
        staging.folder.sync()
        lock.confirm()

        may_have_committed = False
        try:
            # 3. Announce the commit. From now on, readers leave out the new files.
            pending.place_at(table / JOURNAL)
            table.sync()
            logger.debug(
                "announced a commit to %s: %d files to add, %d to remove",
                table,
                len(journal.add),
                len(journal.remove),
            )

            # 4. The writer of an inner or an outer folder has another lock. Step back if one is at work, or just was.
            withdrawal = self._check_other_folders(journal) or self._check_decision_holds(change)
            if withdrawal is not None:
                logger.debug(
                    "withdrawing the commit to %s, which overlaps another; it will be tried again", table
                )
                recovery.stop_writer(staging.folder)
                recovery.remove_journal(table, journal, lock, staging)
                return withdrawal

            # 5. Move the new files in, and see that the old ones are still those that were read.
            mover.move_in(journal.folders)
            check_unchanged(table, journal.remove)
            lock.check_not_expired()

            # 6. The commit point. From now on, readers leave out the old files.
            may_have_committed = True
            committed.place_at(table / JOURNAL)
            table.run_together(pending.delete, lock.confirm)
            lock.check_not_expired()
            self._has_committed = True
        except BaseException as error:
            # The last request may have succeeded all the same. Undo the commit, or else complete it.
            self._has_committed = may_have_committed and has_committed(table, journal, lock, error)
            if not self._has_committed:
                with suppress(OSError):  # The journal then stays, for the next writer.
                    self._undo(journal, lock)
                raise
            recovery.recover(table, lock, staging)
            return None

        # 7. Put the manifest in place, and delete the old files and the journal.
        logger.debug("committed to %s", table)
        self._complete(replace(journal, committed=True), lock)
        return None

    def _plan_journal(self, change: Change, files: Sequence[StagedFile], new_folders: list[str]) -> Journal:
        unread = sorted(change.remove - change.read.keys())
        return Journal(
            staged=self.staging.folder.name,
            beside=self.staging.is_beside(self._table),
            add={file.name: Stamp(file.size) for file in files},
            remove={**change.read, **self._table.stamp_files(unread)},
            folders=new_folders,
            old_manifest=change.old_manifest,
            new_manifest=change.new_manifest,
        )

    def _check_other_folders(self, journal: Journal) -> _Withdrawal | None:
        """Make our commit known to the folders that ours links to, and look for commits of inner and outer folders."""
        table = self._table
        linked = nesting.list_linked_folders(table, journal)
        for folder in linked:
            nesting.leave_link_note(table, folder)
        hidden = nesting.list_commit_files(table, journal)
        overlapping = self._find_overlapping_above(*linked) + self._find_overlapping_below(table, hidden)
        return _Withdrawal(overlapping) if overlapping else None

    def _check_decision_holds(self, change: Change) -> _Withdrawal | None:
        """Another folder's commit may have begun and ended between our decision and our announcement."""
        again = self._decide()
        overlapping = self._find_overlapping_below(self._table, again.hidden)
        return _Withdrawal(overlapping) if overlapping or again != change else None

    def _complete(self, journal: Journal, lock: Lock) -> None:
        table, staging = self._table, self.staging
        try:
            if journal.remove:
                recovery.check_files(table, journal)
            recovery.complete(table, journal, lock, staging)
        except KeyboardInterrupt:
            # It is too late to stop, and other programs should not see both sets of files.
            recovery.recover(table, lock, staging)
        except OSError:
            was_lost = lock.retake_if_lost()
            if not was_lost:
                raise
            recovery.recover(table, lock, staging)  # Another writer may have done the rest meanwhile.
        else:
            staging.start_discarding()
            recovery.remove_journal(table, journal, lock, staging)

    def _undo(self, journal: Journal, lock: Lock) -> None:
        logger.debug("undoing the commit to %s", self._table)
        self.staging.folder.delete_tree()  # A copy that is still on its way then finds no source.
        recovery.undo(self._table, journal)
        found = Journal.read(self._table)
        if found and found.staged == journal.staged:
            recovery.remove_journal(self._table, journal, lock, self.staging)

    def _create_table(self, mover: Mover) -> bool:
        """Make a new table appear in one step, with no lock and no journal. Return False if its folder is there by now."""
        try:
            manifest = self._decide().new_manifest
        except _REFUSALS:
            if mover.can_create_table:
                raise
            return False
        self._has_committed = mover.create_table(manifest)
        if self._has_committed:
            logger.debug("created %s by one rename", self._table)
            self.staging.sync_parents()
        return self._has_committed

    def _prepare(self, cleanup: ExitStack) -> None:
        """Make the staging folder, unless the table is refused, and clear away what earlier writers left."""
        table = self._table

        def try_decide() -> Change | None:
            with suppress(*_REFUSALS):
                return self._decide()
            return None

        _, info, names, change = table.run_together(
            partial(table.store.check_exists, table.path),
            partial(table.store.folder_info, table.path),
            table.names,
            try_decide,
        )
        if info.is_file:
            raise FileExistsError(f"{table} is a file; name a folder")
        # They are found before the journal is looked for, so that none is swept whose commit is yet to be recovered.
        abandoned = list_abandoned_staging_folders(table, names)
        overlapping = (
            self._find_overlapping_below(table, change.hidden) if change else self._search_for_overlapping()
        )
        # A refusal may be due to a commit that began after the listing.
        needs_lock = (
            JOURNAL in names or bool(names and abandoned) or (not change and (table / JOURNAL).is_file())
        )
        if not (change or overlapping or needs_lock):
            self._decide()  # It raises, unless another writer's commit was under way.
        cleanup.callback(lambda: self.staging.discard(keeps_parents=self._has_committed))
        self.staging.open()
        logger.debug("staging files in %s", self.staging.folder)
        self.wait_and_recover(overlapping)
        if needs_lock:
            with self._lock(table) as lock:
                recovery.recover(table, lock, self.staging)
                self._decide()
        elif overlapping:
            self._decide()
        for folder in abandoned:
            sweep(folder)

    def _lock(self, folder: Location) -> Lock:
        return Lock(folder, self._writer_id, partial(recovery.take_over_from, folder))

    def _find_overlapping_above(self, *linked: Location) -> list[Location]:
        commits = nesting.find_commits_above([self._table, self._folder, *linked], skipped=self._table)
        return [commit.table for commit in commits]

    def _find_overlapping_below(self, folder: Location, hidden: Collection[str]) -> list[Location]:
        return [commit.table for commit in nesting.find_commits_below(folder, hidden, skipped=self._table)]

    def _search_for_overlapping(self) -> list[Location]:
        """A folder may have been refused only for the files of a commit that is under way, or was cut short."""
        with suppress(OSError):
            hidden = walk(self._folder, sizes=False).hidden
            return self._find_overlapping_above() + self._find_overlapping_below(self._folder, hidden)
        return []
