"""Merges the small files of a table of any kind: plan by size, merge in rounds, and commit once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Generic, NamedTuple

from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter, ProgressOption
from fastpart._sizes import format_count, format_size, parse_size
from fastpart.grouping import balance
from fastpart.io.sink import Sink
from fastpart.io.storage.location import PathLike
from fastpart.keys.names import SortBy
from fastpart.layouts.compacting import (
    CompactionOptions,
    File,
    FileMerger,
    MergeableFile,
    MergeTask,
    MergeTransaction,
)
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.writing import WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.output import prepare_job

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merge:
    """One file that `compact` leaves, and the files that it is made from.

    A file that merges with no other is left as it is, or is copied if there is an ``out`` folder.

    Attributes:
        inputs: The paths of the input files, relative to the table's folder.
        size: The total size of the input files, in bytes.
        output: The relative path of the resulting file, or None in a dry run.
    """

    inputs: list[str]  # Paths under the source folder.
    size: int  # Of the inputs together.
    output: str | None = None  # Its path likewise; None in a dry run.


@dataclass(frozen=True)
class Compaction:
    """The result of `compact`. It prints as a one-line summary.

    Merged files often shrink and can then merge further, so a real run may leave fewer files than a dry run predicts.

    Attributes:
        merges: A `Merge` for each resulting file.
        is_bucketed: Whether the files were treated as buckets, and kept apart.
        dry_run: Whether this is only a plan.
        files_before: The number of files before the compaction.
        files_after: The number of files after it.
    """

    merges: list[Merge] = field(repr=False)
    is_bucketed: bool
    dry_run: bool

    @property
    def files_before(self) -> int:
        return sum(len(merge.inputs) for merge in self.merges)

    @property
    def files_after(self) -> int:
        return len(self.merges)

    def __str__(self) -> str:
        size = format_size(sum(merge.size for merge in self.merges))
        files = format_count(self.files_before, "file")
        apart = ", buckets kept apart" if self.is_bucketed else ""
        if self.files_before == self.files_after:
            verb = "needs" if self.files_before == 1 else "need"
            return f"{files} ({size}) {verb} no merging{apart}"
        verb = "would become at most" if self.dry_run else "became"
        return f"{files} ({size}) {verb} {self.files_after:,}{apart}"


def compact(
    path: Any,
    out: PathLike | None = None,
    target_size: int | str = "128MB",
    *,
    dry_run: bool = False,
    sort_by: SortBy | None = None,
    bucketed: bool | None = None,
    scheme: str | None = None,
    compression: str | None = None,
    delta_encoding: bool | None = None,
    engine: Any = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: ProgressOption = None,
) -> Compaction:
    """Merge small Parquet files into larger ones, in place or into a new folder, in one atomic commit.

    Files in different partition folders or buckets are never merged. A file is also left as it is if merging it would
    change the values or types that some reader sees.

    Args:
        path: The table's folder, one of its partition folders, a glob of partition folders, or an open `Table`. It may
            also be a PyIceberg table, which is compacted in place as one snapshot.
        out: A new folder for the result. By default the files are replaced in place.
        target_size: The approximate maximum size of a merged file.
        dry_run: Whether to return the plan without writing anything.
        sort_by: The sort order to preserve, if neither the manifest nor the files' footers declare one. Pass ``[]`` if
            the files are not sorted.
        bucketed: Whether the file names hold bucket numbers. By default they do if the folder has a manifest, or if
            they look like Spark's.
        scheme: "hive-v1" or "hive-v2", for a table that has Hive's file names and no manifest.
        compression: "snappy", "zstd", "gzip" or "none". By default a merged file keeps the codec of its inputs.
        delta_encoding: As in `write_buckets`. By default it is used only under the "spark-sql" scheme, where an input
            file already uses it.
        engine: A ``dask.distributed.Client`` whose workers merge the files, while this process plans and commits. By
            default the files are merged on this process's threads.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        spill_dir: The folder for rows that do not fit in memory.
        filesystem: The pyarrow or fsspec filesystem that holds ``path`` and ``out``.
        progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is done.

    Returns:
        A `Compaction` that lists the inputs of each resulting file.

    Raises:
        FileExistsError: ``out`` already holds files.
        OSError: Another writer removed one of the input files, or changed the table's layout.
        ValueError: The files are not Parquet, do not belong to one table, or contradict the options. It is also raised
            if a bucket's files would be merged and their sort order is unknown.
        RecoveryError: An earlier write was interrupted, and cannot be recovered safely.
        TimeoutError: Another writer held the table's lock for too long.
        CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.

    >>> for _ in range(3):
    ...     _ = fp.write_buckets(pa.table({"id": range(50)}), "small", by="id", num_buckets=2, mode="append")
    >>> done = fp.compact("small")
    >>> done.files_before, done.files_after
    (6, 2)
    """
    target_bytes = parse_size(target_size, "target_size")
    Sink.of("parquet", compression)  # It refuses an unknown codec.
    with Job.open(engine, memory_limit, spill_dir, progress) as job:
        options = CompactionOptions(
            out=out,
            sort_by=sort_by,
            bucketed=bucketed,
            scheme=scheme,
            compression=compression,
            delta_encoding=delta_encoding,
            budget=job.budget,
        )
        merger = resolve_table(path, filesystem).prepare_compaction(options)
        if merger.max_file_bytes:
            target_bytes = min(target_bytes, merger.max_file_bytes // 2)  # Merged files may grow.

        groups = [group for files in merger.mergeable_sets for group in _group_by_size(files, target_bytes)]
        logger.debug("%d files would become %d", sum(map(len, groups)), len(groups))
        if any(len(group) > 1 for group in groups):
            merger.check_may_merge()
        if dry_run or not groups:
            return Compaction(list(map(_describe_merge, groups)), merger.is_bucketed, dry_run)

        files = _merge_and_commit(merger, target_bytes, job)
    return Compaction(
        [_describe_merge(file.inputs, file.name) for file in files], merger.is_bucketed, dry_run
    )


def _merge_and_commit(merger: FileMerger[File], target_bytes: int, job: Job) -> list[File]:
    """Return the files that the table has afterwards."""
    total_bytes = sum(file.size for files in merger.mergeable_sets for file in files)
    meter = ProgressMeter(job.progress, "Merging", total_bytes)
    with merger.begin() as transaction:
        runner = _MergeRunner(transaction, job, meter)
        files = _merge_in_rounds(merger.mergeable_sets, target_bytes, runner)
        if not merger.is_in_place:
            copies = iter(runner.run([_Group([file], 0) for file in files if _is_original(file)]))
            files = [next(copies) if _is_original(file) else file for file in files]
        meter.finish()
        transaction.commit(files)
    return files


class _Group(NamedTuple):
    """The files that one task writes as one."""

    files: list[Any]
    number: int


class _MergeRunner(Generic[File]):
    """Runs a transaction's tasks on threads or on a cluster, and counts all rounds on one meter."""

    def __init__(self, transaction: MergeTransaction[File], job: Job, meter: ProgressMeter) -> None:
        self._transaction, self._meter = transaction, meter
        self._job = replace(prepare_job(job, transaction), progress=None)

    def run(self, groups: list[_Group]) -> list[File]:
        """Return the file that each group has become."""
        transaction, job = self._transaction, self._job
        inputs = [file for group in groups for file in group.files]
        if job.client is None:
            work = partial(_run_task, transaction.task, self._meter)
        else:  # A worker cannot reach the meter, so bytes are counted as tasks end.
            work = partial(_run_task, transaction.task, None)
            job = replace(
                job, progress=self._count_bytes(sum(file.size for file in inputs if _is_original(file)))
            )
        written = job.map(work, groups, "Merging")
        transaction.flush()
        # Until now, a task whose worker was lost could have needed these again.
        transaction.discard([file for file in inputs if not _is_original(file)])
        return [
            transaction.describe_output(group.files, files)
            for group, files in zip(groups, written, strict=True)
        ]

    def _count_bytes(self, total_bytes: int) -> Progress:
        counted_share = 0.0

        def report(_step: str, share: float) -> None:
            nonlocal counted_share
            self._meter.add((share - counted_share) * total_bytes)
            counted_share = share

        return report


def _run_task(
    task: MergeTask[Any], meter: ProgressMeter | None, group: _Group, budget: Budget
) -> list[WrittenFile]:
    return task(group.files, group.number, budget, meter)


def _is_original(file: MergeableFile) -> bool:
    """Tell whether a file is one of the table's own, and not one that this compaction has merged."""
    return len(file.inputs) == 1


def _merge_in_rounds(sets: list[list[File]], target_bytes: int, runner: _MergeRunner[File]) -> list[File]:
    """Merged files often shrink. So plan again with their real sizes, until a plan merges nothing."""
    numbers = count()
    while True:
        plans = [
            [_Group(group, next(numbers)) for group in _group_by_size(files, target_bytes)] for files in sets
        ]
        to_merge = [group for groups in plans for group in groups if len(group.files) > 1]
        if not to_merge:
            return [file for files in sets for file in files]
        merged = iter(runner.run(to_merge))
        sets = [
            [next(merged) if len(group.files) > 1 else group.files[0] for group in groups] for groups in plans
        ]


def _group_by_size(files: list[File], target_bytes: int) -> list[list[File]]:
    """Group files by their sizes alone, so that new names cannot change what a later run would do."""
    by_size = sorted(files, key=lambda file: file.size)
    groups = balance([file.size for file in by_size], target_size=target_bytes).groups
    return [
        sorted((by_size[index] for index in group), key=lambda file: file.inputs[0].name) for group in groups
    ]


def _describe_merge(inputs: Sequence[MergeableFile], output: str | None = None) -> Merge:
    return Merge([file.name for file in inputs], sum(file.size for file in inputs), output)
