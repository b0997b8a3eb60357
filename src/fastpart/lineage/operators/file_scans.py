"""The scan of files: which fragments each partition reads, which are skipped, and what is fetched ahead."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fastpart._arrow.batches import Batches
from fastpart._arrow.take import take_array
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.grouping import balance
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment, plan_prefetch, select_fields
from fastpart.io.scan.pruning import ExpressionFilter, RowFilter, prune_files, prune_row_groups
from fastpart.layouts.row_checks import BucketSpec
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.lineage.operators.exchange import close_all, merge_sorted_streams
from fastpart.lineage.operators.scans import Scan
from fastpart.shuffle.merging import FAN_IN

logger = logging.getLogger(__name__)

# Large Parquet files are split by the source's size alone, so that the partitions are the same on every machine.
_TARGET_SPLITS = 8
_MIN_SPLIT_BYTES = 16 << 20
_MAX_SPLIT_BYTES = 128 << 20

# Where the partitions are not visible, each thread gets several tasks, so that the threads finish together.
_MIN_TASKS_PER_THREAD = 4
_MAX_TASK_BYTES = 32 << 20
_MIN_FRAGMENT_BYTES = 4 << 20

# The most combinations of a filter's values that are hashed to find the buckets that it can match.
_MAX_FILTER_KEYS = 1 << 16
# Decoded rows take about this many times the bytes of their file.
_DECODED_BYTES_PER_STORED_BYTE = 8


class FileGroup(NamedTuple):
    """The fragments that one partition reads."""

    fragments: Sequence[Fragment]
    bucket: int = 0  # The bucket that they belong to, if the scan has a bucket spec.
    filters: tuple[RowFilter, ...] = ()  # Row groups whose statistics fail one of these are skipped.


@dataclass(frozen=True)
class FilePartition:
    """Reads a group's files. A bucket's rows are checked against its spec, and its sorted files are merged."""

    group: FileGroup
    columns: list[str] | None
    bucket_spec: BucketSpec | None
    merge_columns: Sequence[str]  # Read besides ``columns``, only to merge sorted files in their order.

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches:
        group, columns = self.group, _add_columns(self.columns, self.merge_columns)
        if any(fragment.file.store.has_latency and not fragment.prefetch for fragment in group.fragments):
            (group,) = _plan_fetches([group], columns, budget.io_buffer_bytes)
        if not group.fragments:
            return iter(())
        schema = group.fragments[0].schema
        files = [list(fragments) for _, fragments in groupby(group.fragments, lambda part: part.file.path)]
        spec = None if self.bucket_spec is None else self.bucket_spec.within(columns or schema.names)
        order = () if spec is None else spec.order
        file_budget = budget.for_streams(min(len(files), FAN_IN)) if order else budget

        def read_fragments(fragments: list[Fragment]) -> Batches:
            for fragment in fragments:
                for kept in prune_row_groups(fragment, group.filters):
                    yield from kept.batches(columns, budget=file_budget, meter=meter)

        def read_file(fragments: list[Fragment]) -> Batches:
            batches = read_fragments(fragments)
            return batches if spec is None else spec.checked(batches, fragments[0].file, group.bucket)

        streams = list(map(read_file, files))
        if len(streams) == 1:
            batches = streams[0]
        else:
            batches = merge_sorted_streams(select_fields(schema, columns), order, streams, budget.for_merge)
        return _select_columns(batches, self.columns) if self.merge_columns else batches


def _add_columns(columns: list[str] | None, more: Sequence[str]) -> list[str] | None:
    """None stands for all columns."""
    return None if columns is None else [*columns, *more]


def _select_columns(batches: Batches, columns: list[str] | None) -> Batches:
    try:
        for batch in batches:
            yield batch.select(columns)
    finally:
        close_all([batches])


def _plan_fetches(groups: list[FileGroup], columns: list[str] | None, max_bytes: int) -> list[FileGroup]:
    """Read the footers of remote files concurrently, apply the filters, and plan to prefetch what is left."""
    requests = [(fragment, group.filters) for group in groups for fragment in group.fragments]
    pruned = iter(run_each(lambda request: prune_row_groups(*request), requests, waits=True))
    kept_by_group = [list(chain.from_iterable(islice(pruned, len(group.fragments)))) for group in groups]
    prefetching = iter(plan_prefetch(list(chain.from_iterable(kept_by_group)), columns, max_bytes))
    return [
        FileGroup(list(islice(prefetching, len(kept))), group.bucket)
        for group, kept in zip(groups, kept_by_group, strict=True)
    ]


@dataclass(frozen=True)
class FileScan(Scan):
    """Files, with one partition for each group."""

    groups: list[FileGroup]
    columns: list[str] | None = None
    bucket_spec: BucketSpec | None = None  # Set if each group lies within one bucket of a table.
    keeps_order: bool = True  # Whether a bucket's rows must come in the table's order, whatever the columns.

    @classmethod
    def of(cls, source: Files, num_partitions: int | None, whole_files: bool) -> Self:
        """Cut files into the partitions that `Dataset.read` documents."""
        if num_partitions is None:
            split_bytes = min(max(source.size // _TARGET_SPLITS, _MIN_SPLIT_BYTES), _MAX_SPLIT_BYTES)
            fragments = source.files if whole_files else source.split(split_bytes)
            return cls([FileGroup([fragment]) for fragment in fragments])
        fragments = source.files if whole_files else source.split()
        sizes = [fragment.size for fragment in fragments]
        plan = balance(sizes, check_count(num_partitions, "num_partitions"), keep_order=True)
        return cls([FileGroup([fragments[index] for index in group]) for group in plan.groups])

    @classmethod
    def for_threads(cls, source: Files, threads: int) -> Self:
        """Cut files into tasks for a shuffle, whose result does not depend on them. Small files share a task."""
        tasks_per_thread = max(
            divide_rounding_up(source.size, _MAX_TASK_BYTES * threads), _MIN_TASKS_PER_THREAD
        )
        task_bytes = source.size // (tasks_per_thread * threads) + 1
        tasks: dict[int, list[Fragment]] = {}
        bytes_before = 0
        for fragment in source.split(max(task_bytes, _MIN_FRAGMENT_BYTES), on_average=True):
            tasks.setdefault(bytes_before // task_bytes, []).append(fragment)
            bytes_before += fragment.size
        return cls([FileGroup(fragments) for fragments in tasks.values()])

    @property
    def fragments(self) -> list[Fragment]:
        return [fragment for group in self.groups for fragment in group.fragments]

    @property
    def sizes(self) -> NDArray[Any]:
        return np.array(
            [sum(fragment.size for fragment in group.fragments) for group in self.groups], np.int64
        )

    @property
    def prefetches(self) -> bool:
        return any(fragment.file.store.has_latency for fragment in self.fragments)

    @property
    def supports_small_jobs(self) -> bool:
        return not self.prefetches  # Tasks overlap their requests to a store, which a small job does not.

    def estimate_decoded_bytes(self) -> int:
        return int(self.sizes.sum()) * _DECODED_BYTES_PER_STORED_BYTE

    def __getitem__(self, partition: int) -> FilePartition:
        return FilePartition(self.groups[partition], self.columns, self.bucket_spec, self._merge_columns)

    @cached_property
    def _merge_columns(self) -> list[str]:
        """The sort columns that are not among `columns`, if they are needed to merge a bucket's files."""
        if self.bucket_spec is None or self.columns is None or not self.keeps_order:
            return []
        missing = [name for name in self.bucket_spec.order if name not in self.columns]
        return missing if missing and any(map(_has_several_files, self.groups)) else []

    def with_prefetch(self, partitions: Iterable[int], max_bytes: int) -> Self:
        """Return a scan for one job in this process, which will read only these partitions, in this order."""
        reading_order = list(dict.fromkeys(partitions))
        columns = _add_columns(self.columns, self._merge_columns)
        planned = _plan_fetches([self.groups[partition] for partition in reading_order], columns, max_bytes)
        groups = [FileGroup([])] * len(self.groups)
        for partition, group in zip(reading_order, planned, strict=True):
            groups[partition] = group
        return replace(self, groups=groups)

    def with_filter(self, condition: ExpressionFilter) -> Self:
        """Return a scan that skips the buckets, partition folders and row groups where a condition cannot be true."""
        buckets = self._find_buckets(condition)
        candidates = [
            group.fragments if buckets is None or group.bucket in buckets else [] for group in self.groups
        ]
        may_match = iter(prune_files(list(chain.from_iterable(candidates)), [condition]))
        groups = []
        for group, fragments in zip(self.groups, candidates, strict=True):
            kept = [fragment for fragment in fragments if next(may_match)]
            groups.append(FileGroup(kept, group.bucket, (*group.filters, condition)))
        scan = replace(self, groups=groups)
        if logger.isEnabledFor(logging.DEBUG):
            before, after = _count_files(self.fragments), _count_files(scan.fragments)
            logger.debug(
                "The filter on %s skips %d of %d files by their bucket, partition or listed bounds",
                condition.schema.names,
                before - after,
                before,
            )
        return scan

    def _find_buckets(self, condition: ExpressionFilter) -> set[int] | None:
        """Return the buckets of the keys that a condition lists, or None if any bucket may match."""
        spec = self.bucket_spec
        if spec is None:
            return None
        values_by_column: list[Any] = [condition.values_of(key) for key in spec.keys]
        if any(values is None for values in values_by_column):
            return None
        counts = tuple(map(len, values_by_column))
        if math.prod(counts) > _MAX_FILTER_KEYS:
            return None
        combinations = np.indices(counts).reshape(len(counts), -1)
        ids = spec.partitioner.assign(*map(take_array, values_by_column, combinations), types=spec.types)
        # A key that has no bucket gets -1, and its rows lie in the group after the last bucket.
        return set(np.where(ids < 0, spec.partitioner.num_partitions, ids).tolist())

    def count_rows(self) -> int | None:
        """Return the number of rows, if the footers tell it."""
        counts = run_each(lambda fragment: fragment.count_rows(), self.fragments, waits=self.prefetches)
        return None if None in counts else sum(filter(None, counts))


def _has_several_files(group: FileGroup) -> bool:
    return bool(group.fragments) and group.fragments[0].file.path != group.fragments[-1].file.path


def _count_files(fragments: Iterable[Fragment]) -> int:
    return len({fragment.file.path for fragment in fragments})
