"""Finds out whether a commit has happened, after its last request failed or its writer lost the lock."""

import logging
from contextlib import suppress

from fastpart.errors import CommitUnknownError
from fastpart.io.commit.journal import Journal
from fastpart.io.commit.locks import Lock
from fastpart.io.commit.recovery import stop_writer
from fastpart.io.commit.stamps import compare_files
from fastpart.io.storage.location import Location

logger = logging.getLogger(__name__)


def has_committed(table: Location, journal: Journal, lock: Lock, error: BaseException) -> bool:
    """Answer only on proof about this very commit, and otherwise raise `CommitUnknownError`."""
    try:
        outcome = _find_proof(table, journal, lock)
    except BaseException as later_error:
        raise _describe_unknown_outcome(table, error) from later_error
    if outcome is None:
        raise _describe_unknown_outcome(table, error) from error
    logger.debug(
        "after a %s, the write to %s has %s",
        type(error).__name__,
        table,
        "committed" if outcome else "not committed",
    )
    return outcome


def _find_proof(table: Location, journal: Journal, lock: Lock) -> bool | None:
    """Return whether the commit has happened, or None if nothing proves either."""
    lock.retake_if_lost()  # No other writer then changes the table during the checks.
    may_yet_arrive = lock.can_be_lost  # A disk has done with a request when it answers.
    with suppress(OSError):
        stop_writer(journal.staging_folder(table))
        may_yet_arrive = False
    found = Journal.read(table)
    is_ours = found is not None and found.staged == journal.staged
    if found and is_ours and not found.committed:
        return None if may_yet_arrive else False
    # No other commit has these names. They prove nothing by being gone, since a rival may have compacted them.
    has_new_files = bool(table.stamp_files(journal.add))
    if is_ours:
        return has_new_files or not journal.add  # Otherwise it arrived after another writer had undone it.
    missing, changed = compare_files(table, journal.remove)
    if len(missing) + len(changed) < len(journal.remove):
        return False  # Whoever completes a commit deletes all its old files.
    return True if has_new_files else None


def _describe_unknown_outcome(table: Location, error: BaseException) -> CommitUnknownError:
    return CommitUnknownError(
        f"the outcome of the write to {table} is unknown ({error!r}). Before you run it again, count the table's rows "
        "with fastpart, which reads the old table or the new, whole. The next write clears away the other."
    )
