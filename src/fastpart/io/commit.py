"""The one commit: staged files join a table, and old ones leave it, all together or not at all.

docs/commits.md gives the protocol and its words.
"""

import errno
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import NamedTuple, Self

from fastpart._kernels.threads import run_each, run_together, start
from fastpart.io.journal import JOURNAL, Journal
from fastpart.io.locks import locked, new_writer
from fastpart.io.manifest import MANIFEST
from fastpart.io.paths import Location
from fastpart.io.staging import STAGED, Stage, StagedFile, abandoned, discard, prefix_beside

# In a staging folder: what a marker is a copy of, the journal's two states, and a local commit's files in their folders.
_TOKEN, _PENDING, _COMMITTED, _ARRANGED = "token", "pending", "committed", "table"


class CommitUnknownError(OSError):
    """The store went silent just as a write committed, so that it may have or not. Its table is whole either way."""


class CommitWarning(UserWarning):
    """A write has committed, but something is left to do."""


def warn(message: str) -> None:
    try:
        warnings.warn(message, CommitWarning, stacklevel=2)
    except CommitWarning:  # A filter has made it an error, but a call that raises must not have committed.
        print(f"CommitWarning: {message}", file=sys.stderr)


class Change(NamedTuple):
    """What a writer decides, with the table before it."""

    remove: Sequence[str] = ()
    manifest: bytes | None = None  # None leaves it as it is.
    has_manifest: bool = False


class Commit:
    """A ``with`` block in which files are made on `stage`, and which ends with `commit`.

    ``decide()`` refuses the table or says what changes. It runs at the start, and again under the lock.
    """

    def __init__(self, table: Location, decide: Callable[[], Change], room: int) -> None:
        self._table, self._decide, self._room = table, decide, room
        self._cleanup = ExitStack()
        self._has_committed = self._keeps_stage = False

    def __enter__(self) -> Self:
        table = self._table
        with ExitStack() as cleanup:
            self._writer = cleanup.enter_context(new_writer())
            self._beside = table.is_local and not os.path.lexists(table.path)
            name = (prefix_beside(table) if self._beside else STAGED) + self._writer
            self.stage = Stage((table.parent if self._beside else table) / name, self._room)
            self._made = (
                [each for each in self.stage.folder.parents if not os.path.lexists(each.path)]
                if table.is_local
                else []
            )
            self._discarded: Callable[[], None] = partial(discard, self.stage.folder)
            cleanup.callback(self._discard)
            self._look()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        try:
            self._cleanup.close()
        except BaseException as later:
            if not self._has_committed and not isinstance(later, OSError):
                raise
            error = error or later
        if self._has_committed and error is not None:
            others = "Until then, other programs may see old files beside the new. " * self._keeps_stage
            warn(
                f"the write to {self._table} has committed, but could not clean up; the next write will. {others}({error!r})"
            )
        return self._has_committed

    def commit(self, files: Sequence[StagedFile]) -> None:
        """Once this has passed the commit point, nothing that it or the block raises leaves the block."""
        table, stage = self._table, self.stage
        stage.wait()
        if table.is_local:
            self._check_staged(files)
            self._arrange(files)
            if self._beside and self._rename_whole():
                return
        with self._locked() as check_lock:
            change, _ = table.together(
                self._recover_and_decide, partial(self._check_staged, () if table.is_local else files)
            )
            added = {file.name: file.staged for file in files}
            replaced: list[str] = []
            if change.manifest is not None:
                stage.put(MANIFEST, change.manifest)
                added, replaced = (
                    (added, [MANIFEST]) if change.has_manifest else ({MANIFEST: MANIFEST} | added, [])
                )
            folders = _folders_of(added)
            made = [] if table.is_on_store else [name for name in folders if not (table / name).is_folder()]
            journal = Journal(
                stage.folder.name, self._beside, list(added), replaced, list(change.remove), made
            )
            pending = stage.put(_PENDING, journal.to_bytes())
            committed = stage.put(_COMMITTED, replace(journal, committed=True).to_bytes())
            stage.wait()
            stage.folder.sync()
            check_lock()
            is_in_doubt = False
            try:
                self._keeps_stage = True
                pending.place_at(table / JOURNAL)
                table.sync()
                self._move_in(added, made)
                check_lock()
                is_in_doubt = True
                committed.place_at(table / JOURNAL)
                self._has_committed = True
            except BaseException as error:
                if not self._settle(journal, error, is_in_doubt):
                    raise
            try:
                _complete(table, journal)
            except (
                KeyboardInterrupt
            ):  # It is too late to stop, and other programs should not see both sets of files.
                _complete(table, journal)
            self._keeps_stage = False
            check_lock()
            if table.is_on_store:
                self._discarded = start(partial(discard, stage.folder), 1)
            (table / JOURNAL).delete()

    def _look(self) -> None:
        """Make the staging folder, unless the table is refused, and clear away what earlier writers left."""
        table, stage = self._table, self.stage

        def decide() -> Exception | None:
            try:
                self._decide()
            except (FileExistsError, NotADirectoryError, ValueError) as error:
                return error
            return None

        def make_bucket() -> None:
            with suppress(OSError):  # It may not be ours to make.
                if table.is_on_store:
                    table.filesystem.create_dir(table.path.partition("/")[0])

        is_file, names, refusal, _ = table.together(table.is_file, table.names, decide, make_bucket)
        if is_file:
            raise FileExistsError(f"{table} is a file; name a folder")
        # Found before the journal is looked for, so that none is swept whose commit is yet to be completed.
        left = abandoned(table, names, STAGED)
        left += abandoned(table.parent, table.parent.names(), prefix_beside(table)) if table.is_local else []
        has_journal = JOURNAL in names or (bool(left or refusal) and (table / JOURNAL).is_file())
        if refusal and not has_journal:
            self._decide()  # Another's commit may have been under way.
        stage.folder.make_folder()
        if table.is_local:
            (stage.folder / _TOKEN).create().close()
        else:
            stage.put(_TOKEN, b"")
        if has_journal:
            stage.wait()
            with self._locked():
                self._recover_and_decide()
        for staged in left:
            with suppress(OSError):
                discard(staged)

    @contextmanager
    def _locked(self) -> Iterator[Callable[[], None]]:
        def stop_writer(writer: str) -> None:
            _stop(self._table / f"{STAGED}{writer}")

        with locked(self._table, self._writer, self.stage.folder / _TOKEN, stop_writer) as check:
            yield check

    def _recover_and_decide(self) -> Change:
        """Complete or undo the commit of a writer that is gone, since it would else hold the lock."""
        table = self._table
        if journal := Journal.read(table):
            try:
                _stop(journal.staged_folder(table))
                if journal := Journal.read(table):
                    if journal.committed:
                        _complete(table, journal)
                    with suppress(OSError):
                        discard(journal.staged_folder(table))
                    if not journal.committed:
                        _undo(table, journal)
                    (table / JOURNAL).delete()
            except OSError as error:
                raise OSError(
                    f"cannot write to {table} until an earlier write is cleared away, which failed: {error}"
                ) from error
        return self._decide()

    def _check_staged(self, files: Sequence[StagedFile]) -> None:
        present = self.stage.folder.entries() if files else {}
        for file in files:
            if file.staged not in present or present[file.staged].size != file.size:
                found = f"has {present[file.staged].size} bytes" if file.staged in present else "is missing"
                raise OSError(
                    f"a task wrote {file.size} bytes for {self._table / file.name}, but the staged file {found}; "
                    "every worker must reach the output folder, and nothing else may change it"
                )

    def _arrange(self, files: Sequence[StagedFile]) -> None:
        """Put local files in their folders under the staging folder, so that a new folder can appear by one rename."""
        home, names = self.stage.folder / _ARRANGED, [file.name for file in files]
        for folder in [home, *(home / name for name in _folders_of(names))]:
            with suppress(FileExistsError):
                os.mkdir(folder.path)
        for file in files:
            (self.stage.folder / file.staged).place_at(home / file.name)
        _check_names(home, names, self._table)

    def _rename_whole(self) -> bool:
        """Make a new local table appear, unless its folder has by now."""
        table, home = self._table, self.stage.folder / _ARRANGED
        if os.path.lexists(table.path):
            return False
        with suppress(FileExistsError, ValueError):  # A rival has just made the folder; the lock will tell.
            if (manifest := self._decide().manifest) is not None:
                self.stage.put(f"{_ARRANGED}/{MANIFEST}", manifest)
            run_together(
                self.stage.wait, partial(_sync_all, [home.at(folder) for folder, _, _ in os.walk(home.path)])
            )
            try:
                home.place_at(table)
            except BaseException as error:
                if (
                    os.path.lexists(home.path)
                    or not os.path.lexists(table.path)
                    or isinstance(error, FileNotFoundError)
                ):
                    if getattr(error, "errno", None) not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                    (home / MANIFEST).delete()
                    return False
            self._has_committed = True
            _sync_all([table.parent, *(each.parent for each in self._made)])
        return self._has_committed

    def _move_in(self, added: dict[str, str], made: list[str]) -> None:
        table, staged = self._table, self.stage.folder
        if table.is_local:
            new = set(made)
            for name in [*made, *added]:
                if name.rpartition("/")[0] not in new:
                    _rename(staged / name if name == MANIFEST else staged / _ARRANGED / name, table / name)
        else:
            for name in made:
                (table / name).make_folder()
            table.each(lambda name: (staged / added[name]).place_at(table / name), added)
        if not table.is_on_store:
            _check_names(table, added, table)
            _sync_all([table, *(table / name for name in _folders_of(added))])

    def _settle(self, journal: Journal, error: BaseException, is_in_doubt: bool) -> bool:
        """After a failure, tell whether the commit happened all the same. If not, undo it as far as can be."""
        table, is_stopped = self._table, False
        with suppress(OSError):
            _stop(self.stage.folder)  # A request that is still on its way then finds nothing to copy.
            is_stopped = True
        try:
            found = Journal.read(table)
            is_ours = found is not None and found.staged == journal.staged
            if is_in_doubt and not is_ours:  # Another writer has completed or undone it.
                self._has_committed = (
                    (table / journal.add[0]).is_file()
                    if journal.add
                    else not any((table / name).is_file() for name in journal.remove)
                )
            elif found and is_ours:
                self._has_committed = found.committed
        except BaseException as silence:
            if not is_in_doubt:
                return False
            raise CommitUnknownError(
                f"the store went silent as the write to {table} committed, so it may have or not ({error!r}). When the "
                "store answers, count the table's rows with fastpart, which reads the old table or the new, whole. "
                "The next write to it clears away the other."
            ) from silence
        if not self._has_committed and is_stopped:
            with suppress(OSError):
                _undo(table, journal, is_ours)
                if is_ours:
                    (table / JOURNAL).delete()
                self._keeps_stage = False
        return self._has_committed

    def _discard(self) -> None:
        with suppress(OSError):
            self.stage.wait()
        if not self._keeps_stage:  # Or else the next writer needs it.
            self._discarded()
        for folder in () if self._has_committed else self._made:
            with suppress(OSError):
                os.rmdir(folder.path)


def _stop(staged: Location) -> None:
    """See that a writer can put no journal in place, should it wake."""
    staged.each(Location.delete, [staged / _PENDING, staged / _COMMITTED])


def _complete(table: Location, journal: Journal) -> None:
    table.sync()  # The commit must outlast a power cut before any old file goes.
    for name in journal.replace:
        if (staged := journal.staged_folder(table) / name).is_file():
            staged.place_at(table / name)
    _delete_all(table, journal.remove)


def _undo(table: Location, journal: Journal, has_journal: bool = True) -> None:
    # Without the journal, a manifest in the table may be a later writer's.
    _delete_all(table, [name for name in journal.add if has_journal or name != MANIFEST])
    for name in reversed(journal.folders):
        with suppress(OSError):
            if table.is_local:
                os.rmdir((table / name).path)
            elif not (table / name).names():
                table.filesystem.delete_dir((table / name).path)


def _delete_all(table: Location, names: Sequence[str]) -> None:
    table.each(lambda name: (table / name).delete(), names)
    _sync_all([table, *(table / name for name in _folders_of(names))] if names else [])


def _folders_of(names: Iterable[str]) -> list[str]:
    """Return all the folders above some paths, each before those in it."""
    nearest = {name.rpartition("/")[0] for name in names} - {""}
    return sorted(nearest.union(_folders_of(nearest))) if nearest else []


def _sync_all(places: list[Location]) -> None:
    run_each(Location.sync, [place for place in places if place.is_local], waits=True)


def _check_names(home: Location, names: Iterable[str], table: Location) -> None:
    """See that each path is there as it was spelled: some disks take ``c=US`` and ``c=us`` for one folder."""
    wanted: dict[str, set[str]] = {}
    for name in [*_folders_of(names), *names]:
        folder, _, own = name.rpartition("/")
        wanted.setdefault(folder, set()).add(own)
    for folder, present in zip(wanted, home.each(lambda name: (home / name).names(), wanted), strict=True):
        if missing := wanted[folder].difference(present):
            raise OSError(
                f"{table / folder / min(missing)} is not there under that name; this filesystem may not tell apart "
                "names that differ only in letter case or accents"
            )


def _rename(source: Location, target: Location) -> None:
    try:
        source.place_at(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A partition folder may be a link to another disk, where the copy must be made under a hidden name.
        hidden = target.parent / f"{STAGED}{Stage.new_name()}"
        try:
            (shutil.copytree if source.is_folder() else shutil.copyfile)(source.path, hidden.path)
            _sync_all(
                [
                    hidden,
                    *(
                        hidden / name
                        for name in (hidden.entries(recursive=True) if source.is_folder() else ())
                    ),
                ]
            )
            hidden.place_at(target)
        finally:
            discard(hidden)
