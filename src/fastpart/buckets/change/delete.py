"""Deletes rows by their keys, by a condition, or by both."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import as_table
from fastpart._arrow.take import take_table, to_mask
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressOption
from fastpart.buckets.change.applying import (
    RowChanges,
    SearchResult,
    count_changes,
    retry_after_conflicts,
    rewrite_and_commit,
    spill_beside_table,
)
from fastpart.buckets.change.search import SearchedFile, read_stored_rows
from fastpart.buckets.lookup import read_wanted_keys
from fastpart.io.scan.fragments import Fragment
from fastpart.io.scan.pruning import ExpressionFilter, KeyFilter, RowFilter
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.row_checks import BucketSpec
from fastpart.layouts.table import TableHandle
from fastpart.layouts.writing import WriteOptions
from fastpart.lineage.jobs import Job
from fastpart.lineage.operators.expressions import Filter
from fastpart.lineage.operators.key_filters import KeySet
from fastpart.lineage.planner.lookups import split_keys_by_bucket

_FILES_PER_TASK = 16  # A bucket of many files is searched on several threads.


def delete(
    path: Any,
    keys: Any = None,
    *,
    where: "pc.Expression | None" = None,
    engine: Any = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: ProgressOption = None,
) -> RowChanges:
    """Delete rows from a bucketed table by key, by a condition or by both, in one atomic commit.

    If you give both ``keys`` and ``where``, a row must match both. Only the keys' buckets are read, and only the files
    that lose a row are rewritten.

    Args:
        path: The table's folder or one of its partition folders, a PyIceberg table, or an open `Table`.
        keys: Values of the bucket key, as in `Table.lookup`. An empty list deletes nothing.
        where: A pyarrow expression that is true for the rows to delete. A row for which it is null is kept.
        engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        spill_dir: The folder for rows that do not fit in memory. By default they go beside a local table, and otherwise
            to the system's temporary folder.
        filesystem: The pyarrow or fsspec filesystem that holds ``path``. A local path or a URI needs none.
        progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is done.

    Returns:
        A `RowChanges` whose ``deleted`` is the number of rows deleted.

    Raises:
        ValueError: Neither ``keys`` nor ``where`` is given.
        RefusedKeyError: A key cannot be cast to the table's key type without loss.
        TypeError: The keys' type cannot be cast to the table's, or ``where`` is not a boolean expression.
        WriteConflictError: Every attempt conflicted with another writer's change.
        RecoveryError: An earlier write was interrupted, and cannot be recovered safely.
        TimeoutError: Another writer held the table's lock for too long.
        CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.

    >>> import pyarrow.compute as pc
    >>> _ = fp.write_buckets(pa.table({"user": [1, 1, 2], "day": [1, 2, 1]}), "visits", "user", 4)
    >>> fp.delete("visits", keys=[1], where=pc.field("day") < 2).deleted
    1
    """
    if keys is None and where is None:
        raise ValueError("give keys=, where= or both; to delete every row, give where=pc.scalar(True)")
    table = resolve_table(path, filesystem)
    if isinstance(keys, Iterator):  # Another attempt needs them again.
        keys = list(keys)
    with Job.open(engine, memory_limit, spill_dir, progress) as job:
        return retry_after_conflicts(lambda: _delete_once(table, keys, where, job), can_retry=lambda: True)


def _delete_once(table: TableHandle, keys: Any, where: "pc.Expression | None", job: Job) -> RowChanges:
    editor = table.prepare_change(None, WriteOptions(budget=job.budget))
    schema, by = editor.files.files.schema, editor.writer.describe_table().layout.by
    wanted_keys = None if keys is None else read_wanted_keys(keys, schema, by)
    condition = None if where is None else Filter(where, schema)

    def has_conflict(new_files: BucketedFiles) -> bool:
        return any(
            search.run(job.budget).removals for search in _plan_searches(new_files, wanted_keys, condition)
        )

    searches = _plan_searches(editor.files, wanted_keys, condition)
    with editor.begin(job.budget) as transaction:
        job = spill_beside_table(job, transaction)
        results = job.map(_Search.run, searches, "Searching")
        rewrite_and_commit(transaction, results, has_conflict, job)
    return count_changes(results)


@dataclass(frozen=True)
class _Search:
    """One task: some files of one bucket, and what to look for in them."""

    fragments: list[Fragment]
    bucket: int
    spec: BucketSpec | None
    columns: list[str]
    filters: list[RowFilter]
    keys: KeySet | None
    condition: Filter | None

    def run(self, budget: Budget) -> SearchResult:
        files = [SearchedFile(fragment, self.bucket) for fragment in self.fragments]
        for file, batch, positions in read_stored_rows(files, self.columns, self.filters, self.spec, budget):
            rows = as_table(batch)
            if self.keys:  # The condition is tried only on the keys' rows, since it may fail on others.
                has_key = np.flatnonzero(to_mask(self.keys.match_rows(batch)))
                positions = positions[has_key]
                rows = take_table(rows, has_key) if self.condition else rows
            if self.condition and len(positions):
                positions = positions[to_mask(self.condition.test_rows(rows))]
            file.mark(positions)
        with_matches = [file for file in files if file.num_marked]
        counts = RowChanges(deleted=sum(file.num_marked for file in with_matches))
        return SearchResult(counts, [file.to_removal() for file in with_matches])


def _plan_searches(table: BucketedFiles, keys: pa.Table | None, condition: Filter | None) -> list[_Search]:
    schema = table.files.schema
    columns = [] if keys is None else keys.column_names
    filters: list[RowFilter] = []
    if condition and condition.input_columns is None:
        columns = (
            schema.names
        )  # An expression that goes by the positions of columns needs them all, in their order.
    elif condition and condition.input_columns:
        columns = list(dict.fromkeys(columns + condition.input_columns))
        filters.append(ExpressionFilter.of(condition.expression, schema, condition.input_columns))
    keys_by_bucket = (
        dict.fromkeys(range(len(table.buckets))) if keys is None else split_keys_by_bucket(table, keys)
    )
    searches = []
    for bucket, bucket_keys in keys_by_bucket.items():
        search = _Search([], bucket, table.bucket_spec, columns or schema.names[:1], filters, None, condition)
        if bucket_keys is not None:
            search = replace(search, filters=[*filters, KeyFilter.of(bucket_keys)], keys=KeySet(bucket_keys))
        fragments = table.buckets[bucket]
        for start in range(0, len(fragments), _FILES_PER_TASK):
            searches.append(replace(search, fragments=fragments[start : start + _FILES_PER_TASK]))
    return searches
