"""What a delete and an upsert share: rewriting the files that lose rows, the commit, and another try after a conflict."""

import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fastpart._sizes import format_count
from fastpart.errors import FileChangedError
from fastpart.layouts.changing import ChangeTransaction, ConflictTest, RowsToRemove
from fastpart.layouts.writing import WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.output import prepare_job

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class RowChanges:
    """The result of `upsert` or `delete`. The table's row count has changed by ``inserted - deleted``.

    Attributes:
        inserted: The number of source rows that matched no stored row, and were added.
        updated: The number of source rows that replaced a stored row.
        deleted: The number of stored rows that were removed and not replaced. If one source row replaces several stored
            rows, one of them counts as updated and the others as deleted.
    """

    inserted: int = 0
    updated: int = 0
    deleted: int = 0

    def __str__(self) -> str:
        return f"{format_count(self.inserted, 'row')} inserted, {self.updated:,} updated, {self.deleted:,} deleted"


@dataclass(frozen=True)
class SearchResult:
    """What one task has found and written."""

    counts: RowChanges = field(default_factory=RowChanges)
    removals: list[RowsToRemove] = field(default_factory=list)
    new_files: list[WrittenFile] = field(default_factory=list)


def spill_beside_table(job: Job, transaction: ChangeTransaction) -> Job:
    job = prepare_job(job, transaction)
    return replace(job, budget=job.budget.without_writer_buffers)


def rewrite_and_commit(
    transaction: ChangeTransaction,
    results: Sequence[SearchResult],
    has_conflict: ConflictTest,
    job: Job,
    *,
    adds_columns: bool = False,
) -> None:
    removals = [removal for result in results for removal in result.removals]
    with_rows_left = sorted(
        (removal for removal in removals if removal.leaves_rows), key=lambda removal: -removal.fragment.size
    )
    logger.debug("%d files lose rows, and %d of those are written again", len(removals), len(with_rows_left))
    rewritten = job.map(transaction.rewrite_task, with_rows_left, "Rewriting")
    added = [file for files in (*(result.new_files for result in results), *rewritten) for file in files]
    if added or removals or adds_columns:
        transaction.commit_change(added, removals, has_conflict)


def count_changes(results: Sequence[SearchResult]) -> RowChanges:
    return RowChanges(
        inserted=sum(result.counts.inserted for result in results),
        updated=sum(result.counts.updated for result in results),
        deleted=sum(result.counts.deleted for result in results),
    )


def retry_after_conflicts(change: Callable[[], RowChanges], can_retry: Callable[[], bool]) -> RowChanges:
    """Make the change again from the table's new state, if a rival's commit has removed or added files that matter to it."""
    for attempt in range(_MAX_ATTEMPTS - 1):
        try:
            return change()
        except FileChangedError as error:
            if not can_retry():
                raise
            logger.debug("starting again, since %s", error)
            time.sleep(random.uniform(0, min(_FIRST_PAUSE_SECONDS * 2**attempt, _MAX_PAUSE_SECONDS)))
    return change()
