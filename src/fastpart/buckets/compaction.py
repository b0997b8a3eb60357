"""Merges the small files of a table of any kind: plan by size, merge in rounds, and commit once."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart._sizes import format_count, format_size, parse_size
from fastpart.grouping import balance
from fastpart.io.sink import Sink
from fastpart.io.storage.location import PathLike
from fastpart.keys.names import SortBy
from fastpart.layouts.compacting import CompactionOptions, File, FileMerger, MergeableFile, MergeTransaction
from fastpart.layouts.resolve import resolve_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merge:
    """Files that become one. A file that stands alone is copied, or in place is left as it is."""

    inputs: list[str]  # Paths under the source folder.
    size: int  # Of the inputs together.
    output: str | None = None  # Its path likewise; None in a dry run.


@dataclass(frozen=True)
class Compaction:
    """What `compact` did, or would do. Merged files often shrink and merge further, so a real run may leave fewer."""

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
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Compaction:
    """Merge the Parquet files of ``path`` into files of up to about ``target_size``; in place, or in the new folder ``out``.

    Files of different partition folders or buckets never merge. Nor do files that some reader would see otherwise
    afterwards: those stay as they are.

    Args:
        path: A folder; or, to choose partition folders, one of them or a glob; or a PyIceberg table, which is
            compacted in place, as one snapshot.
        out, filesystem: The new folder, and the pyarrow or fsspec filesystem that holds both.
        target_size: Bytes, or a size such as "128MB".
        dry_run: Whether only to plan.
        sort_by: The order to keep, if no manifest or footer declares it. ``[]`` says that there is none.
        bucketed: Whether file names give buckets; by default if there is a manifest, or they look like Spark's.
        scheme: "hive-v1" or "hive-v2" for a table with Hive's names and no manifest.
        compression: The merged files' codec; by default their inputs'.
        delta_encoding: As in `write_buckets`. By default it is used only in Spark's layout, where an input has it.
        memory_limit, spill_dir, progress: As in `Dataset.partitions`.

    Raises:
        FileExistsError: ``out`` holds files.
        OSError: Another writer removed a file that was merged, or changed the layout.
        ValueError: The files are not Parquet, are not parts of one table, or contradict the options; or buckets would merge
            whose order is not known.

    >>> for _ in range(3):
    ...     _ = fp.write_buckets(pa.table({"id": range(50)}), "small", by="id", num_buckets=2, mode="append")
    >>> done = fp.compact("small")
    >>> done.files_before, done.files_after
    (6, 2)
    """
    target_bytes = parse_size(target_size, "target_size")
    Sink.of("parquet", compression)  # It refuses an unknown codec.
    options = CompactionOptions(
        out=out,
        sort_by=sort_by,
        bucketed=bucketed,
        scheme=scheme,
        compression=compression,
        delta_encoding=delta_encoding,
        budget=Budget.of(memory_limit, spill_dir),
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

    files = _merge_and_commit(merger, target_bytes, progress)
    return Compaction(
        [_describe_merge(file.inputs, file.name) for file in files], merger.is_bucketed, dry_run
    )


def _merge_and_commit(merger: FileMerger[File], target_bytes: int, progress: Progress | None) -> list[File]:
    """Return the files that the table has afterwards."""
    total_bytes = sum(file.size for files in merger.mergeable_sets for file in files)
    meter = ProgressMeter(progress, "Merging", total_bytes)
    with merger.begin(meter) as transaction:
        files = _merge_in_rounds(merger.mergeable_sets, target_bytes, transaction)
        transaction.commit(files)
    return files


class _MergeTask(NamedTuple):
    set_index: int
    files: list[Any]
    number: int


def _merge_in_rounds(
    sets: list[list[File]], target_bytes: int, transaction: MergeTransaction[File]
) -> list[File]:
    """Merged files often shrink. So plan again with their real sizes, until a plan merges nothing."""

    def run(task: _MergeTask) -> File:
        return transaction.merge(task.files, task.number) if len(task.files) > 1 else task.files[0]

    numbers = count()
    while True:
        tasks = [
            _MergeTask(set_index, group, next(numbers))
            for set_index, files in enumerate(sets)
            for group in _group_by_size(files, target_bytes)
        ]
        if all(len(task.files) == 1 for task in tasks):
            return [file for files in sets for file in files]
        merged = run_each(run, tasks)
        transaction.flush()
        sets = [[] for _ in sets]
        for task, file in zip(tasks, merged, strict=True):
            sets[task.set_index].append(file)


def _group_by_size(files: list[File], target_bytes: int) -> list[list[File]]:
    """Group files by their sizes alone, so that new names cannot change what a later run would do."""
    by_size = sorted(files, key=lambda file: file.size)
    groups = balance([file.size for file in by_size], target_size=target_bytes).groups
    return [
        sorted((by_size[index] for index in group), key=lambda file: file.inputs[0].name) for group in groups
    ]


def _describe_merge(inputs: Sequence[MergeableFile], output: str | None = None) -> Merge:
    return Merge([file.name for file in inputs], sum(file.size for file in inputs), output)
