"""Moves staged files into a table, in as few steps that other programs can see as the store allows."""

import errno
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress

from fastpart._runtime.threads import run_together
from fastpart.errors import CommitUnknownError
from fastpart.io.commit.journal import MANIFEST, list_folders_of
from fastpart.io.commit.staging import STAGED, StagedFile, StagingArea
from fastpart.io.storage.local import inherit_access
from fastpart.io.storage.location import Location

_ARRANGED = "table"  # In this part of a local staging folder, the files lie as they will in the table.

logger = logging.getLogger(__name__)


class Mover:
    """Moves or copies each file by itself. After a failure, some may be in the table, for the commit to undo."""

    def __init__(self, staging: StagingArea, table: Location, files: Sequence[StagedFile]) -> None:
        self._staging, self._table, self._files = staging, table, files
        self._names = [file.name for file in files]

    def prepare(self) -> None:
        """Check that every file is staged as its task reported it."""
        self._staging.wait()
        present = self._staging.folder.entries() if self._files else {}
        for file in self._files:
            if file.staged not in present or present[file.staged].size != file.size:
                found = f"has {present[file.staged].size} bytes" if file.staged in present else "is missing"
                raise OSError(
                    f"a task wrote {file.size} bytes for {self._table / file.name}, but the staged file {found}; "
                    "every worker must reach the output folder, and nothing else may change it"
                )

    @property
    def can_create_table(self) -> bool:
        """Whether the table has no folder yet, and `create_table` can make it appear in one step."""
        return False

    def create_table(self, manifest: bytes | None) -> bool:
        """Return False if another writer has made the folder first."""
        raise NotImplementedError

    def list_new_folders(self) -> list[str]:
        return [name for name in list_folders_of(self._names) if not (self._table / name).is_folder()]

    def move_in(self, new_folders: list[str]) -> None:
        self._move_all(new_folders)
        self._check_spelling(self._table)
        self._table.sync(list_folders_of(self._names))

    def _move_all(self, new_folders: list[str]) -> None:
        table, staged = self._table, self._staging.folder
        for name in new_folders:
            (table / name).make_folder()
        table.run_requests(lambda file: (staged / file.staged).place_at(table / file.name), self._files)

    def _check_spelling(self, root: Location) -> None:
        """See that each path is there as it was spelled: some disks take ``c=US`` and ``c=us`` for one folder."""
        wanted: dict[str, set[str]] = {}
        for name in [*list_folders_of(self._names), *self._names]:
            folder, _, base_name = name.rpartition("/")
            wanted.setdefault(folder, set()).add(base_name)
        listings = root.run_requests(lambda folder: (root / folder).names(), wanted)
        for folder, present in zip(wanted, listings, strict=True):
            if missing := wanted[folder].difference(present):
                raise OSError(
                    f"{self._table / folder / min(missing)} is not there under that name; this filesystem may not "
                    "tell apart names that differ only in letter case or accents"
                )


class ObjectMover(Mover):
    """Copies files within an object store, which has no folders to make and keeps every key as it is spelled."""

    def list_new_folders(self) -> list[str]:
        return []

    def move_in(self, new_folders: list[str]) -> None:
        self._move_all(new_folders)


class LocalMover(Mover):
    """Arranges local files in their folders first, so that a new folder or a new table appears by one rename."""

    @property
    def _arranged(self) -> Location:
        return self._staging.folder / _ARRANGED

    def prepare(self) -> None:
        super().prepare()
        for folder in [self._arranged, *(self._arranged / name for name in list_folders_of(self._names))]:
            with suppress(FileExistsError):
                os.mkdir(folder.path)
            folder.inherit_access(self._staging.folder)  # So that a teammate can sweep it.
        for file in self._files:
            (self._staging.folder / file.staged).place_at(self._arranged / file.name)
        self._check_spelling(self._arranged)

    @property
    def can_create_table(self) -> bool:
        return self._staging.is_beside(self._table) and not os.path.lexists(self._table.path)

    def create_table(self, manifest: bytes | None) -> bool:
        arranged, table = self._arranged, self._table
        if manifest is not None:
            self._staging.put(f"{_ARRANGED}/{MANIFEST}", manifest)
        run_together(self._staging.wait, lambda: arranged.sync(list_folders_of(self._names)))
        arranged_status = os.stat(arranged.path)
        try:
            arranged.place_at(table)
        except BaseException as error:
            if self._has_become_table(arranged_status, error):
                return True
            if getattr(error, "errno", None) not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return False
        return True

    def _has_become_table(self, arranged_status: os.stat_result, error: BaseException) -> bool:
        try:
            return os.path.samestat(arranged_status, os.stat(self._table.path))
        except FileNotFoundError:
            return False
        except OSError as later_error:
            raise CommitUnknownError(
                f"the outcome of the write to {self._table} is unknown ({error!r}); if that folder appears, it is whole"
            ) from later_error

    def _move_all(self, new_folders: list[str]) -> None:
        arranged, table = self._arranged, self._table
        for outermost, inside in self._group_by_rename(set(new_folders)).items():
            target = table / outermost
            folder_status = os.stat(target.parent.path)
            have_group = [inherit_access((arranged / name).path, folder_status) for name in inside]
            if folder_status.st_mode & stat.S_ISGID and not all(have_group):
                _copy_into_place(arranged / outermost, target)  # What is made in the folder gets its group.
                continue
            try:
                (arranged / outermost).place_at(target)
            except OSError as error:
                if error.errno != errno.EXDEV:  # A partition folder may be a link to another disk.
                    raise
                _copy_into_place(arranged / outermost, target)

    def _group_by_rename(self, new_folders: set[str]) -> dict[str, list[str]]:
        """Return each new folder or file that goes into an existing folder, with itself and all that lies in it."""
        groups: dict[str, list[str]] = {}
        for name in [*sorted(new_folders), *self._names]:
            outermost = name
            while (parent := outermost.rpartition("/")[0]) in new_folders:
                outermost = parent
            groups.setdefault(outermost, []).append(name)
        return groups


def choose_mover(staging: StagingArea, table: Location, files: Sequence[StagedFile]) -> Mover:
    if table.store.has_os_paths:
        return LocalMover(staging, table, files)
    if table.store.has_folders:
        return Mover(staging, table, files)
    return ObjectMover(staging, table, files)


def _copy_into_place(source: Location, target: Location) -> None:
    """Copy a file or a folder to a hidden name beside its target, so that it still appears by one rename."""
    logger.debug("copying %s into place, since a rename would cross disks or keep the wrong group", target)
    hidden = target.parent / f"{STAGED}{StagingArea.new_name()}"
    names: Iterable[str] = source.entries(recursive=True) if source.is_folder() else ()
    try:
        for old, new in [(source, hidden), *((source / name, hidden / name) for name in names)]:
            if old.is_folder():
                os.mkdir(new.path)
            else:
                shutil.copyfile(old.path, new.path)
            new.inherit_access(target.parent)
        hidden.sync(names)
        hidden.place_at(target)
    finally:
        hidden.delete_tree()
