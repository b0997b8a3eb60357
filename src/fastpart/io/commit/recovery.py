"""Completes or undoes the commit that a journal describes. The caller holds the table's lock."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from fastpart.errors import RecoveryError
from fastpart.io.commit.journal import JOURNAL, MANIFEST, VERSION, Journal, list_folders_of
from fastpart.io.commit.locks import Lock
from fastpart.io.commit.nesting import list_linked_folders, remove_link_note
from fastpart.io.commit.staging import STAGED, StagingArea
from fastpart.io.commit.stamps import compare_files
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp

# The files of a staging folder from which a writer makes the journal, before and after its commit point, and the manifest.
STAGED_PENDING, STAGED_COMMITTED, STAGED_MANIFEST = "pending", "committed", "manifest"
_MAX_MANIFEST_BYTES = 16 << 20

logger = logging.getLogger(__name__)


def recover(table: Location, lock: Lock, staging: StagingArea) -> None:
    """Clear away the commit of a writer that no longer holds the lock, if there is one."""
    journal = Journal.read(table)
    if journal is None:
        return None
    staging_folder = journal.staging_folder(table)
    is_own = staging_folder.name == staging.folder.name
    if journal.committed or not is_own:
        check_recoverable(table, journal)
    try:
        _stop_if_needed(lock, lambda: stop_writer(staging_folder))
        if Journal.read(table) != journal:  # Its last request has only just arrived.
            return recover(table, lock, staging)
        logger.debug("%s an earlier write to %s", "completing" if journal.committed else "undoing", table)
        if journal.committed:
            complete(table, journal, lock, staging)
        if not is_own:
            _stop_if_needed(lock, staging_folder.delete_tree)
        if not journal.committed:
            undo(table, journal)
        remove_journal(table, journal, lock, staging)
    except RecoveryError:
        raise
    except OSError as error:
        raise OSError(
            f"cannot write to {table} until an earlier write is cleared away, which failed: {error}"
        ) from error


def check_recoverable(table: Location, journal: Journal) -> None:
    check_files(table, journal)
    if journal.version == VERSION and (problem := _find_manifest_problem(table, journal)):
        raise describe_damage(table, journal, problem)


def check_files(table: Location, journal: Journal) -> None:
    """Raise unless the files that stay are whole, and those that go are the very ones that the journal means."""
    kept, dropped = (journal.add, journal.remove) if journal.committed else (journal.remove, journal.add)
    kept = {name: stamp for name, stamp in kept.items() if not name.endswith(".crc")}
    kept |= dict.fromkeys(journal.also_needs, Stamp())
    missing, changed = compare_files(table, kept | dropped)
    if lost := [name for name in missing if name in kept]:
        raise describe_damage(table, journal, f"{lost[0]} is missing")
    for name, stamp in changed.items():
        # A copy that an object store had only begun has no bytes.
        is_unfinished_copy = not stamp.size and name in journal.add and not journal.committed
        if not is_unfinished_copy:
            raise describe_damage(table, journal, f"{name} has been changed since")
    if journal.version < VERSION:
        _check_are_data_files(table, journal, sorted(dropped.keys() - missing))


def describe_damage(table: Location, journal: Journal, problem: str) -> RecoveryError:
    state = "had committed" if journal.committed else "had not committed"
    return RecoveryError(
        f"a write to {table} {state} when it stopped, and {problem}, so fastpart deletes nothing. Put that file back as it "
        f'was. Or choose by hand: {table / JOURNAL} lists the new files under "add" and the old ones under "remove"; '
        "keep one copy of each row, with the manifest that fits it, and then delete that journal"
    )


def complete(table: Location, journal: Journal, lock: Lock, staging: StagingArea) -> None:
    """Finish a commit that is past its commit point: put the manifest in place, and delete the old files."""
    table.sync()  # The commit must outlast a power cut before any old file goes.
    if journal.new_manifest is not None:
        staged = staging.put_for(table, STAGED_MANIFEST, journal.new_manifest)
        staging.wait()
        lock.confirm()
        staged.place_at(table / MANIFEST)
        table.sync()

    def delete_old_file(name: str) -> None:
        lock.check_not_expired()
        # Where it costs no request, each file is compared once more, at the last moment.
        stamp = table.store.stamp_files_if_local(table.path, [name]).get(name)
        if stamp and not journal.remove[name].matches(stamp):
            raise describe_damage(table, journal, f"{name} has been changed since")
        (table / name).delete()

    _delete_all(table, list(journal.remove), delete_old_file)


def undo(table: Location, journal: Journal) -> None:
    """Delete a commit's new files. Their names are its own, so this needs no lock."""
    _delete_all(table, list(journal.add), lambda name: (table / name).delete())
    for name in reversed(journal.folders):
        with suppress(OSError):
            (table / name).delete_empty_folder()


def remove_journal(table: Location, journal: Journal, lock: Lock, staging: StagingArea) -> None:
    """A store cannot make a deletion depend on the lock. So the lock is confirmed before it, and again after it."""
    was_lost = lock.retake_if_lost()
    if not was_lost:
        for linked in list_linked_folders(table, journal):
            remove_link_note(table, linked)
        (table / JOURNAL).delete()
        was_lost = lock.retake_if_lost()
        if not was_lost:
            return
    recover(table, lock, staging)


def stop_writer(staging_folder: Location) -> None:
    """See that a writer can put no journal and no manifest in place, even by a request that is on its way."""
    names = (STAGED_PENDING, STAGED_COMMITTED, STAGED_MANIFEST)
    staging_folder.run_requests(Location.delete, [staging_folder / name for name in names])


def take_over_from(table: Location, writer: str) -> None:
    """Stop a writer whose marker has expired."""
    staging_folder = table / f"{STAGED}{writer}"
    if not table.store.can_rename and not (table / JOURNAL).is_file():
        _restore_journal(table, staging_folder)
    stop_writer(staging_folder)


def _restore_journal(table: Location, staging_folder: Location) -> None:
    """Put back a writer's journal, which a yet earlier holder of the lock may have woken and deleted in place of its own.

    Where a journal is a copy, the staged one tells how far the writer came, since the writer deletes `STAGED_PENDING`
    as soon as it has committed.
    """
    for staged in staging_folder / STAGED_PENDING, staging_folder / STAGED_COMMITTED:
        journal = Journal.read(table, staged)
        if journal is None:
            continue
        num_arrived = len(
            table.stamp_files(journal.add)
        )  # No file has, unless the journal was once in place.
        fits_files = num_arrived == len(journal.add) or not journal.committed
        if journal.version == VERSION and num_arrived and fits_files:
            logger.debug("restoring the journal of %s from %s", table, staged)
            staged.place_at(table / JOURNAL)
        return


def _stop_if_needed(lock: Lock, delete_staged: Callable[[], None]) -> None:
    """Only a writer that has lost a marker can still act. Another user's staging folder may be closed to us."""
    try:
        delete_staged()
    except OSError:
        if lock.can_be_lost:
            raise


def _find_manifest_problem(table: Location, journal: Journal) -> str | None:
    found = (table / MANIFEST).read_bytes(_MAX_MANIFEST_BYTES)
    if found == journal.old_manifest:
        return None
    if journal.committed and journal.new_manifest is not None and found in (None, journal.new_manifest):
        return None  # The journal holds the new one.
    return f"{MANIFEST} is missing" if found is None else f"{MANIFEST} has been changed since"


def _check_are_data_files(table: Location, journal: Journal, names: list[str]) -> None:
    """A journal before version 3 has no checksum. Its writers deleted only their own files, and Parquet."""

    def is_data_file(name: str) -> bool:
        base_name = name.rpartition("/")[2]
        if base_name.startswith("part-") or base_name.endswith((".parquet", ".crc")) or name == MANIFEST:
            return True
        with (table / name).open() as stream:
            return stream.read(4) in (b"PAR1", b"")

    for name, is_data in zip(names, table.run_requests(is_data_file, names), strict=True):
        if not is_data:
            raise describe_damage(table, journal, f"{name} is no data file")


def _delete_all(table: Location, names: Sequence[str], delete: Callable[[str], None]) -> None:
    if names:
        table.run_requests(delete, names)
        table.sync(list_folders_of(names))
