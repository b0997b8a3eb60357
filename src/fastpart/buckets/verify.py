"""Checks what engines take on trust about a bucketed table of any kind."""

import logging
from typing import Any

import numpy as np

from fastpart._arrow.batches import Batches, as_table
from fastpart._arrow.take import take_table
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter, ProgressOption, open_progress
from fastpart._runtime.threads import run_each
from fastpart.buckets.explain import Sample, explain_misplaced_rows
from fastpart.buckets.findings import Verification
from fastpart.io.scan.fragments import plan_prefetch
from fastpart.io.scan.snapshots import retry_after_commits
from fastpart.keys import Types
from fastpart.keys.names import Names, resolve_names
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.table import TableHandle
from fastpart.layouts.verifying import FileToVerify, TableToVerify

logger = logging.getLogger(__name__)

# So many files with misplaced rows, and rows of each, are tried under other layouts.
_SAMPLED_FILES = 512
_SAMPLED_ROWS = 64


def verify_buckets(
    path: Any,
    by: Names | None = None,
    num_buckets: int | None = None,
    sort_by: Names | None = None,
    *,
    scheme: str | None = None,
    types: Types = None,
    memory_limit: int | str | None = None,
    filesystem: Any = None,
    progress: ProgressOption = None,
) -> Verification:
    """Check that every row of a bucketed table is in the right bucket, and that each file is sorted as declared.

    Only the key and sort columns are read. The manifest supplies any part of the layout that you leave out. A table
    that Spark wrote has no manifest, so state its layout as its DDL has it.

    Args:
        path: The table's folder, an open `Table`, or a PyIceberg table. For Iceberg, all columns are read and checked
            against the statistics in the table's manifests.
        by: The names of the bucket key's columns.
        num_buckets: The number of buckets.
        sort_by: The columns by which each file should be sorted.
        scheme: "spark-sql", "hive-v1" or "hive-v2".
        types: The key's types in the DDL. The default is the manifest's types, or else those that most files have.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        filesystem: The pyarrow or fsspec filesystem that holds ``path``. A local path or a URI needs none.
        progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is done.

    Returns:
        A `Verification`. Misplaced rows and damaged files are listed there, and do not raise an error.

    Raises:
        ValueError: The layout is neither stated nor in a manifest, or it names a column that no file has.

    >>> _ = fp.write_buckets(pa.table({"id": range(100)}), "hundred", by="id", num_buckets=4)
    >>> fp.verify_buckets("hundred").ok, fp.verify_buckets("hundred", num_buckets=8).explanations
    (True, ['They would be in place with 4 buckets.'])
    """
    stated = StatedLayout(by=by, num_buckets=num_buckets, sort_by=sort_by, scheme=scheme, types=types)
    with open_progress(progress) as callback:
        return verify_table(resolve_table(path, filesystem), stated, Budget.of(memory_limit), callback)


def verify_table(
    table: TableHandle, stated: StatedLayout, budget: Budget, progress: Progress | None = None
) -> Verification:
    def verify_one_state() -> Verification:
        listed = table.list_files_to_verify(stated)
        _check_all_rows(listed, budget, progress)
        return _summarize(listed)

    return retry_after_commits(verify_one_state)


def _check_all_rows(table: TableToVerify, budget: Budget, progress: Progress | None) -> None:
    files = [file for file in table.files if file.fragment]
    logger.debug("checking the rows of %d of %d files", len(files), len(table.files))
    fragments = plan_prefetch(
        [file.fragment for file in files if file.fragment], table.columns, budget.io_buffer_bytes
    )
    meter = ProgressMeter(progress, "Checking", sum(fragment.size for fragment in fragments))

    def check(index: int) -> None:
        _check_rows(files[index], fragments[index].batches(table.columns, budget=budget, meter=meter))

    budget.new_task_group().run_each(check, range(len(files)))


def _check_rows(file: FileToVerify, batches: Batches) -> None:
    checker = file.checker
    try:
        for batch in batches:
            checker.add(batch)
            if file.statistics:
                file.statistics.add(batch)
    except ValueError as error:
        file.report("unreadable", str(error))
        return
    if checker.num_misplaced:
        message = (
            f"{checker.num_misplaced:,} of {checker.num_rows:,} rows are misplaced; {checker.first_misplaced}"
        )
        file.report("misplaced", message, checker.num_misplaced)
    if checker.first_unsorted:
        file.report("order", checker.first_unsorted)
    if file.statistics and (faults := file.statistics.list_faults(checker.num_rows)):
        file.report("statistics", f"its manifest entry is false: {'; '.join(faults)}")


def _summarize(table: TableToVerify) -> Verification:
    return Verification(
        by=table.by,
        key_types=table.key_types,
        num_buckets=table.num_buckets,
        sort_by=table.sort_by,
        num_files=len(table.files),
        num_rows=sum(max(file.checker.num_rows - file.num_deleted_rows, 0) for file in table.files),
        problems=table.problems + [problem for file in table.files for problem in file.problems],
        explanations=[] if table.is_layout_certain else _find_explanations(table),
        was_explained=not table.is_layout_certain,
    )


def _find_explanations(table: TableToVerify) -> list[str]:
    suspects = [file for file in table.files if any(problem.rows for problem in file.problems)]
    last_bucket = max((file.bucket or 0 for file in table.files), default=0)
    samples = run_each(lambda file: _sample_keys(file, table.by, last_bucket), suspects[:_SAMPLED_FILES])
    return explain_misplaced_rows(samples, table.key_types, table.num_buckets, table.scheme)


def _sample_keys(file: FileToVerify, by: list[str], last_bucket: int) -> Sample:
    """Take keys from all over the first batch, since a sorted file may start with many rows of one key."""
    assert file.fragment and file.bucket is not None
    batch = next(file.fragment.batches(resolve_names(file.fragment.schema.names, by)))
    rows = np.unique(np.linspace(0, batch.num_rows - 1, _SAMPLED_ROWS).astype(np.int64))
    keys = take_table(as_table(batch), rows).combine_chunks().to_batches()[0]
    return Sample(file.name, file.bucket, keys, last_bucket)
