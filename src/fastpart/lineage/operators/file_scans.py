"""The scan of files: which fragments each partition reads, which are skipped, and what is fetched ahead."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import Batches
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.grouping import balance
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment, plan_prefetch, select_fields
from fastpart.io.scan.pruning import ExpressionFilter, RowFilter, prune_files, prune_row_groups
from fastpart.io.scan.reading import FragmentReader
from fastpart.layouts.row_checks import BucketSpec
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.lineage.operators.exchange import close_all, merge_sorted_streams
from fastpart.lineage.operators.key_filters import KeySet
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

# Decoded rows take about this many times the bytes of their file.
_DECODED_BYTES_PER_STORED_BYTE = 8
# A bucket that decodes to less than this is held whole, which is quicker than merging its files as they stream.
_MAX_UNSTREAMED_BYTES = 64 << 20


class FileGroup(NamedTuple):
    """The fragments that one partition reads."""

    fragments: Sequence[Fragment]
    bucket: int = 0  # The bucket that they belong to, if the scan has a bucket spec.
    filters: tuple[RowFilter, ...] = ()  # Row groups whose statistics fail one of these are skipped.
    keys: KeySet | None = None  # If set, a bucket's rows with other keys are dropped before they are merged.

    def is_merged_as_streams(self, max_bytes: int = _MAX_UNSTREAMED_BYTES) -> bool:
        """Tell whether its files are few enough to be read side by side, and decode to more than ``max_bytes``."""
        decoded_bytes = sum(fragment.size for fragment in self.fragments) * _DECODED_BYTES_PER_STORED_BYTE
        return decoded_bytes > max_bytes and 1 < _count_files(self.fragments) <= FAN_IN


@dataclass(frozen=True)
class FilePartition:
    """Reads a group's files. A bucket's rows are checked against its spec, and its sorted files are merged."""

    group: FileGroup
    columns: list[str] | None
    bucket_spec: BucketSpec | None
    merge_columns: Sequence[str]  # Read besides ``columns``, only to merge sorted files in their order.
    merges_files: bool

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches:
        group, columns = self.group, _add_columns(self.columns, self.merge_columns)
        if any(fragment.is_fetched_ahead and not fragment.prefetch for fragment in group.fragments):
            (group,) = _plan_fetches([group], columns, budget.io_buffer_bytes)
        if not group.fragments:
            return iter(())
        reader = FragmentReader(columns, group.filters, budget, meter)
        files = [list(fragments) for _, fragments in groupby(group.fragments, lambda part: part.file.path)]
        if self.bucket_spec is None:
            return _read_in_turn(reader, files, spec=None, bucket=group.bucket)
        schema = select_fields(group.fragments[0].schema, columns)
        spec = self.bucket_spec.within(schema.names)
        if self.merges_files and spec.order and len(files) > 1:
            batches = _read_in_order(reader, group, files, spec, schema)
        else:
            batches = _keep_keys(_read_in_turn(reader, files, spec, group.bucket), group.keys)
        return _select_columns(batches, self.columns) if self.merge_columns else batches


def _read_in_turn(
    reader: FragmentReader, files: list[list[Fragment]], spec: BucketSpec | None, bucket: int
) -> Batches:
    """Yield the rows of one file after another, checked against the spec."""
    with closing(reader.read_files(files)) as parts:  # type: ignore[type-var]
        for locations, batches, row_counts in parts:
            try:
                if spec is None:
                    yield from batches
                elif row_counts is None:
                    yield from spec.checked(batches, locations[0], bucket)
                else:
                    yield from spec.checked_together(next(batches), locations, row_counts, bucket)
            finally:
                close_all([batches])


def _read_in_order(
    reader: FragmentReader, group: FileGroup, files: list[list[Fragment]], spec: BucketSpec, schema: pa.Schema
) -> Batches:
    """Yield the rows of several sorted files in the spec's order. In a tie, the earlier file comes first."""
    from fastpart.lineage.operators.partition_sorts import PartitionSort
    from fastpart.shuffle.within_partition import bind_single_partition_spec

    merge_budget = reader.budget.for_merge
    if not group.is_merged_as_streams(min(merge_budget.spill_threshold_bytes, _MAX_UNSTREAMED_BYTES)):
        sort = PartitionSort(
            bind_single_partition_spec(schema, sort_by=list(spec.order)), inputs_are_immutable=True
        )
        with closing(_read_in_turn(reader, files, spec, group.bucket)) as batches:  # type: ignore[type-var]
            yield from sort(_keep_keys(batches, group.keys), merge_budget)
        return
    reader = replace(reader, budget=reader.budget.for_streams(len(files)))
    streams = [
        _keep_keys(spec.checked(reader.read_file(fragments), fragments[0].file, group.bucket), group.keys)
        for fragments in files
    ]
    yield from merge_sorted_streams(schema, spec.order, streams, merge_budget)


def _keep_keys(batches: Batches, keys: KeySet | None) -> Batches:
    try:
        yield from batches if keys is None else keys.keep_rows(batches)
    finally:
        close_all([batches])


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
        group._replace(fragments=list(islice(prefetching, len(kept))), filters=())
        for group, kept in zip(groups, kept_by_group, strict=True)
    ]


@dataclass(frozen=True)
class FileScan(Scan):
    """Files, with one partition for each group."""

    groups: list[FileGroup]
    columns: list[str] | None = None
    bucket_spec: BucketSpec | None = None  # Set if each group lies within one bucket of a table.
    keeps_order: bool = True  # Whether a bucket's rows must come in the table's order, whatever the columns.
    merges_files: bool = (
        True  # If not, a bucket's rows come file after file, and the order of each is only checked.
    )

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
        return any(fragment.is_fetched_ahead for fragment in self.fragments)

    @property
    def supports_small_jobs(self) -> bool:
        return not self.prefetches  # Tasks overlap their requests to a store, which a small job does not.

    def estimate_decoded_bytes(self) -> int:
        return int(self.sizes.sum()) * _DECODED_BYTES_PER_STORED_BYTE

    def __getitem__(self, partition: int) -> FilePartition:
        return FilePartition(
            self.groups[partition], self.columns, self.bucket_spec, self._merge_columns, self.merges_files
        )

    @cached_property
    def _merge_columns(self) -> list[str]:
        """The sort columns that are not among `columns`, if they are needed to merge a bucket's files."""
        if self.bucket_spec is None or self.columns is None or not (self.keeps_order and self.merges_files):
            return []
        missing = [name for name in self.bucket_spec.order if name not in self.columns]
        return missing if missing and any(map(_has_several_files, self.groups)) else []

    def without_merge(self) -> Self:
        """Return a scan whose rows come file after file, unless merging costs nothing or spares holding large buckets."""
        if not any(map(_has_several_files, self.groups)) or any(
            group.is_merged_as_streams() for group in self.groups
        ):
            return self
        return replace(self, merges_files=False)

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
            groups.append(group._replace(fragments=kept, filters=(*group.filters, condition)))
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
        keys = condition.list_keys(spec.keys)
        if keys is None:
            return None
        ids = spec.partitioner.assign(keys, types=spec.types)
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
