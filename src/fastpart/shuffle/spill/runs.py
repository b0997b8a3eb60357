"""Spilled rows. Each spill is a run, ordered by partition and cut into segments of about equal size.

Segments, not partitions, are the unit of reading and writing, so 10,000 small partitions cost no more than a few
large ones. A slice is a range of consecutive rows that share a partition and a source (the writer's number). A
segment with several slices has an index of them, from which readers put the rows in order.
"""

import logging
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import cast_rows, copy_table, drain_into_table
from fastpart._arrow.take import RowIndices
from fastpart._runtime.spill_files import Extent
from fastpart._runtime.threads import run_each
from fastpart.keys.types import is_view, plain_type
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.serializers import ArrowSerializer
from fastpart.shuffle.spill.disk import Disk

logger = logging.getLogger(__name__)

# A reader can keep the current segments of this many runs in memory.
MAX_RUNS = 64
# Beyond that, runs are merged if each segment would otherwise be read this many more times.
MAX_REREADS = 4
_SEGMENTS_PER_GROUP = 32  # The most that a group of partitions aims at, even if the budget allows more.

# A slice's label is `partition << SOURCE_BITS | source`, so that labels sort as the rows should.
SOURCE_BITS = 32


class _Segment(NamedTuple):
    """What is kept in memory about one segment."""

    first_label: int
    last_label: int
    num_rows: int
    memory_bytes: int
    data_start: int
    data_size: int
    # The index holds the slices' labels and then their bounds, as int64. A segment of one slice has none.
    index_start: int
    index_size: int


_SEGMENT_DTYPE = np.dtype([(name, np.int64) for name in _Segment._fields])
Segments = NDArray[np.void]


class Slices(NamedTuple):
    labels: RowIndices
    sizes: RowIndices  # In rows.


class LoadedGroup(NamedTuple):
    table: pa.Table  # The rows, as they were read.
    routing: Routing  # Puts them in order of partition and source.
    slices: Slices  # Of the rows once they are in that order.


class Runs:
    """Runs in one file, oldest first. One thread at a time adds to them; any number may then read.

    In memory it holds a record for each segment and a size for each partition. If a write fails, its rows are lost,
    so the shuffle closes.

    Columns of string or binary views are stored, and read back, with offsets. As views, their text would be copied
    again for every segment of a later merge or sort.
    """

    def __init__(self, disk: Disk, schema: pa.Schema, num_parts: int) -> None:
        self.disk, self._schema, self._num_parts = disk, schema, num_parts
        if isinstance(disk.serializer, ArrowSerializer):  # A user's serializer gets the user's own types.
            self._schema = pa.schema(map(_without_view, schema), schema.metadata)
        self.file = disk.new_file(self._schema)
        self._runs: list[Segments] = []
        self._partition_bytes = np.zeros(num_parts)

    def add(self, table: pa.Table, slices: Slices) -> None:
        """Write rows that are in the order of their labels as one run."""
        run = self._write_segments(table, slices)
        self._runs.append(run)
        # Within a segment, all rows are taken to be of the same size.
        rows_so_far = np.cumsum(np.r_[0, run["num_rows"]])
        bytes_so_far = np.cumsum(np.r_[0, run["memory_bytes"]])
        slice_bytes = np.diff(np.interp(np.cumsum(slices.sizes), rows_so_far, bytes_so_far), prepend=0)
        np.add.at(self._partition_bytes, slices.labels >> SOURCE_BITS, slice_bytes)

    def open_reader(
        self, group_bytes: int, max_partition_bytes: int, working_bytes: RowIndices
    ) -> "RunReader":
        """Return a reader of all rows, after merging runs if that saves enough reading.

        ``working_bytes`` is the memory that each partition needs beyond its rows.
        """
        runs, partition_bytes = self, self._partition_bytes + working_bytes
        while True:
            reader = RunReader(runs, runs._runs, partition_bytes, group_bytes, max_partition_bytes)
            num_runs, num_segments = len(runs._runs), sum(map(len, runs._runs))
            if num_runs <= MAX_RUNS or num_runs * reader.num_groups <= MAX_REREADS * num_segments:
                logger.debug(
                    "Reading %d spilled runs in %d groups of partitions", num_runs, reader.num_groups
                )
                return reader
            runs = runs._merge(group_bytes)

    def _merge(self, group_bytes: int) -> "Runs":
        """Return the same rows in fewer runs, in a new file, and close this one."""
        merged = Runs(self.disk, self._schema, self._num_parts)
        fan_in = MAX_RUNS // 4
        for start in range(0, len(self._runs), fan_in):
            inputs = self._runs[start : start + fan_in]
            # With so few runs, it is close enough to count a segment towards the partition that it starts in.
            segments = np.concatenate(inputs)
            first_parts = segments["first_label"] >> SOURCE_BITS
            partition_bytes = np.bincount(first_parts, segments["memory_bytes"], self._num_parts)
            reader = RunReader(self, inputs, partition_bytes, group_bytes, group_bytes)
            written = [merged._write_segments(table, slices) for table, slices in reader.scan()]
            merged._runs.append(np.concatenate(written))
        self.file.close()
        logger.debug(
            "Merged %d spilled runs into %d, %d bytes", len(self._runs), len(merged._runs), merged.file.size
        )
        return merged

    def _write_segments(self, table: pa.Table, slices: Slices) -> Segments:
        batches = self.file.split_into_segments(table)
        batch_bounds = np.cumsum([0, *(batch.num_rows for batch, _ in batches)])
        slice_ends = np.cumsum(slices.sizes)
        first_slices = slice_ends.searchsorted(batch_bounds[:-1], "right")
        last_slices = slice_ends.searchsorted(batch_bounds[1:])

        def write_segment(position: int) -> _Segment:
            batch, memory_bytes = batches[position]
            first, last = first_slices[position], last_slices[position]
            labels, index = slices.labels[first : last + 1], Extent(0, 0)
            if first != last:
                inner_bounds = slice_ends[first:last] - batch_bounds[position]
                index = self.file.write(np.concatenate((labels, [0], inner_bounds, [batch.num_rows])))
            data = self.file.write_batch(cast_rows(batch, self._schema))
            return _Segment(labels[0], labels[-1], batch.num_rows, memory_bytes, *data, *index)

        # Uncompressed segments are so little work that threads would only pass the GIL back and forth.
        map_segments = map if self.disk.serializer == ArrowSerializer() else run_each
        return np.array(list(map_segments(write_segment, range(len(batches)))), _SEGMENT_DTYPE)


class RunReader:
    """Reads a group at a time: as many neighbouring partitions as fit in memory, or one that does not.

    For each of the first `MAX_RUNS` runs it caches the last two segments that hold several partitions, which the next
    group may need again. Threads may share it, and a failed read harms no other.
    """

    def __init__(
        self,
        runs: Runs,
        chosen: list[Segments],
        partition_bytes: NDArray[np.number],
        group_bytes: int,
        max_partition_bytes: int,
    ) -> None:
        self._file = runs.file
        self._segments = np.concatenate(chosen)
        self._run_bounds = np.cumsum([0, *map(len, chosen)]).tolist()
        self._first_parts = self._segments["first_label"] >> SOURCE_BITS
        self._last_parts = self._segments["last_label"] >> SOURCE_BITS
        self._cached_segments: dict[int, list[tuple[int, pa.Table]]] = {}  # By run.
        self._partition_bytes, self._max_partition_bytes = partition_bytes, max_partition_bytes
        target_bytes = min(group_bytes, _SEGMENTS_PER_GROUP * runs.disk.segment_bytes)
        self._group_bounds = _group_partitions(partition_bytes, target_bytes)
        self.num_groups = len(self._group_bounds) - 1

    def is_oversized(self, part: int) -> bool:
        """Tell whether a partition is too large to load, so that it must be streamed."""
        return bool(self._partition_bytes[part] > self._max_partition_bytes)

    def estimate_bytes(self, group: range) -> int:
        return int(self._partition_bytes[group.start : group.stop].sum())

    def find_group(self, part: int) -> range:
        position = np.searchsorted(self._group_bounds, part, side="right")
        return range(self._group_bounds[position - 1], self._group_bounds[position])

    def load(self, group: range) -> LoadedGroup | None:
        """Read the rows of a group of partitions, or return None if it has none."""
        tables, labels, sizes = [], [], []
        for run, segment in self._find_segments(group):
            segment_labels, bounds = self._read_index(segment, group)
            if not len(segment_labels):
                continue
            table, start, stop = self._read_segment(run, segment), bounds[0], bounds[-1]
            # The cache keeps the first runs' segments alive anyway, so copying from those would save nothing.
            tables.append(table[start:stop] if run < MAX_RUNS else _slice_or_copy(table, start, stop))
            labels.append(segment_labels)
            sizes.append(bounds[1:] - bounds[:-1])
        if not tables:
            return None
        # Route by label, and then keep only the bounds between partitions.
        distinct_labels, ranks = np.unique(np.concatenate(labels), return_inverse=True)
        routing = Routing(np.repeat(ranks.astype(np.int32), np.concatenate(sizes)), len(distinct_labels))
        slices = Slices(distinct_labels, np.diff(routing.bounds))
        first_slices = np.searchsorted(distinct_labels >> SOURCE_BITS, np.arange(group.start, group.stop + 1))
        routing.bounds = routing.bounds[first_slices]
        return LoadedGroup(drain_into_table(tables), routing, slices)

    def stream(self, part: int) -> Iterator[tuple[pa.Table, int]]:
        """Yield one partition's rows in order, a slice at a time, each with its label."""
        # Sources may take turns, so several segments can be partly read at one time.
        partly_read: dict[int, pa.Table] = {}
        for label, run, segment, start, stop, last_stop in self._list_slices(part):
            table = partly_read.pop(segment) if segment in partly_read else self._read_segment(run, segment)
            if stop < last_stop and len(partly_read) < MAX_RUNS:
                partly_read[segment] = table
            yield _slice_or_copy(table, start, stop), label

    def scan(self) -> Iterator[tuple[pa.Table, Slices]]:
        """Yield all rows in order."""
        for first_part, stop_part in pairwise(self._group_bounds.tolist()):
            if self.is_oversized(first_part):
                for table, label in self.stream(first_part):
                    yield table, Slices(np.array([label]), np.array([table.num_rows]))
            elif loaded := self.load(range(first_part, stop_part)):
                yield loaded.routing.move_table(loaded.table), loaded.slices

    def _list_slices(self, part: int) -> RowIndices:
        """Return a row for each slice of a partition, in order.

        Its columns are the label, the run, the segment, the slice's start and stop, and the stop of the partition's
        last slice in that segment.
        """
        group, found = range(part, part + 1), []
        for run, segment in self._find_segments(group):
            labels, bounds = self._read_index(segment, group)
            columns = np.broadcast_arrays(labels, run, segment, bounds[:-1], bounds[1:], bounds[-1])
            found.append(np.array(columns).T)
        slices = np.concatenate(found)
        return slices[np.argsort(slices[:, 0], kind="stable")]

    def _find_segments(self, group: range) -> Iterator[tuple[int, int]]:
        """Yield the run and the number of each segment that may have rows in the group."""
        for run, (start, stop) in enumerate(pairwise(self._run_bounds)):
            first = self._last_parts[start:stop].searchsorted(group.start)
            for position in range(first, self._first_parts[start:stop].searchsorted(group.stop)):
                yield run, start + position

    def _read_index(self, segment: int, group: range) -> tuple[RowIndices, RowIndices]:
        """Return the labels of a segment's slices that are in the group, and their bounds in its rows."""
        record = _Segment._make(self._segments[segment].item())
        if record.first_label == record.last_label:
            return np.array([record.first_label]), np.array([0, record.num_rows])
        index = np.frombuffer(self._file.read(Extent(record.index_start, record.index_size)), np.int64)
        num_slices = len(index) // 2
        labels, bounds = index[:num_slices], index[num_slices:]
        first, stop = labels.searchsorted((group.start << SOURCE_BITS, group.stop << SOURCE_BITS))
        return labels[first:stop], bounds[first : stop + 1]

    def _read_segment(self, run: int, segment: int) -> pa.Table:
        cached = self._cached_segments.get(run, [])
        for cached_segment, table in cached:
            if cached_segment == segment:
                return table
        record = _Segment._make(self._segments[segment].item())
        table = self._file.read_batch(Extent(record.data_start, record.data_size), record.num_rows)
        if run < MAX_RUNS and self._first_parts[segment] != self._last_parts[segment]:
            self._cached_segments[run] = [*cached[-1:], (segment, table)]
        return table


def _without_view(field: pa.Field) -> pa.Field:
    return field.with_type(plain_type(field.type)) if is_view(field.type) else field


def _group_partitions(partition_bytes: NDArray[np.number], target_bytes: int) -> RowIndices:
    """Return the bounds of groups that each have up to ``target_bytes``, or else a single partition."""
    bytes_before = np.cumsum(np.r_[0, partition_bytes])
    bounds = [0]
    while bounds[-1] < len(partition_bytes):
        start = bounds[-1]
        stop = int(bytes_before.searchsorted(bytes_before[start] + target_bytes, "right")) - 1
        bounds.append(max(stop, start + 1))
    return np.array(bounds)


def _slice_or_copy(table: pa.Table, start: int, stop: int) -> pa.Table:
    """Return a slice, or a copy if the slice would keep mostly other rows alive."""
    rows = table.slice(start, stop - start)
    return rows if 2 * rows.num_rows > table.num_rows else copy_table(rows)
