"""Spilled rows. Each spill is a run, ordered by partition and cut into segments of about equal size.

Segments, not partitions, are the unit of the disk, so 10,000 small partitions cost no more than a few large
ones. Each segment lists its slices: consecutive rows that share a partition and a source. Readers put the
rows in order from those.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import copy_table, drain_into_table
from fastpart._arrow.take import RowIndices
from fastpart._runtime.spill_files import Extent
from fastpart._runtime.threads import run_each
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.serializers import ArrowSerializer
from fastpart.shuffle.spill.disk import Disk

# A reader can keep the current segments of this many runs in memory.
MAX_RUNS = 64
# Beyond that, runs are merged if each segment would otherwise be read this many more times.
MAX_REREADS = 4
_SEGMENTS_PER_GROUP = 32

# A label is a partition above a source, so that labels sort as the rows should.
SOURCE_BITS = 32

_SEGMENT = np.dtype(
    [
        (name, np.int64)
        for name in ("first", "last", "rows", "weight", "start", "size", "list_start", "list_size")
    ]
)
Segments = NDArray[np.void]
Weights = NDArray[np.number]


class Slices(NamedTuple):
    labels: RowIndices
    sizes: RowIndices


class Runs:
    """Runs in one file, oldest first. One thread at a time adds to them; any number may then read."""

    def __init__(self, disk: Disk, schema: pa.Schema, num_parts: int) -> None:
        self.disk, self._schema, self._num_parts = disk, schema, num_parts
        self.file = disk.new_file(schema)
        self._runs: list[Segments] = []
        self._weights = np.zeros(num_parts)

    def add(self, table: pa.Table, slices: Slices) -> None:
        run = self._write(table, slices)
        self._runs.append(run)
        # Within a segment, all rows are taken to weigh the same.
        rows, weights = (np.cumsum(np.r_[0, run[name]]) for name in ("rows", "weight"))
        shares = np.diff(np.interp(np.cumsum(slices.sizes), rows, weights), prepend=0)
        np.add.at(self._weights, slices.labels >> SOURCE_BITS, shares)

    def reader(self, group_bytes: int, working_bytes: RowIndices) -> "RunReader":
        """Return a reader of all rows. ``working_bytes`` is what each partition needs beyond its own weight."""
        runs, weights = self, self._weights + working_bytes
        while True:
            reader = RunReader(runs, runs._runs, weights, group_bytes)
            count, segments = len(runs._runs), sum(map(len, runs._runs))
            if count <= MAX_RUNS or count * reader.num_groups <= MAX_REREADS * segments:
                return reader
            runs = runs._merged(group_bytes)

    def _merged(self, group_bytes: int) -> "Runs":
        fewer = Runs(self.disk, self._schema, self._num_parts)
        for at in range(0, len(self._runs), MAX_RUNS // 4):
            group = self._runs[at : at + MAX_RUNS // 4]
            # With so few runs, it is close enough to count a segment towards the partition that it starts in.
            segments = np.concatenate(group)
            weights = np.bincount(segments["first"] >> SOURCE_BITS, segments["weight"], self._num_parts)
            rows = RunReader(self, group, weights, group_bytes).scan()
            fewer._runs.append(np.concatenate([fewer._write(*each) for each in rows]))
        self.file.close()
        return fewer

    def _write(self, table: pa.Table, slices: Slices) -> Segments:
        batches = self.file.segments(table)
        starts = np.cumsum([0, *(batch.num_rows for batch, _ in batches)])
        ends = np.cumsum(slices.sizes)
        firsts, lasts = ends.searchsorted(starts[:-1], "right"), ends.searchsorted(starts[1:])

        def write(at: int) -> tuple[int, ...]:
            (batch, weight), first, last = batches[at], firsts[at], lasts[at]
            labels, listing = slices.labels[first : last + 1], Extent(0, 0)
            if first != last:
                bounds = [0], ends[first:last] - starts[at], [batch.num_rows]
                listing = self.file.write(np.concatenate((labels, *bounds)))
            return labels[0], labels[-1], batch.num_rows, weight, *self.file.write_batch(batch), *listing

        # Plain segments are so little work that threads would only pass the GIL back and forth.
        each = map if self.disk.serializer == ArrowSerializer() else run_each
        return np.array(list(each(write, range(len(batches)))), _SEGMENT)


class RunReader:
    """Reads a group at a time: as many neighbouring partitions as fit in memory, or one that does not."""

    def __init__(self, runs: Runs, chosen: list[Segments], weights: Weights, group_bytes: int) -> None:
        self._file = runs.file
        self._segments = np.concatenate(chosen)
        self._run_bounds = np.cumsum([0, *map(len, chosen)]).tolist()
        self._firsts, self._lasts = (self._segments[end] >> SOURCE_BITS for end in ("first", "last"))
        # The first runs' latest segments that hold several partitions, which the next group may need again.
        self._recent: dict[int, list[tuple[int, pa.Table]]] = {}
        self._huge = weights > group_bytes
        totals, cuts = np.cumsum(np.r_[0, weights]), [0]
        target = min(group_bytes, _SEGMENTS_PER_GROUP * runs.disk.segment_bytes)
        while cuts[-1] < len(weights):
            cuts.append(max(int(totals.searchsorted(totals[cuts[-1]] + target, "right")) - 1, cuts[-1] + 1))
        self._cuts, self.num_groups = np.array(cuts), len(cuts) - 1

    def is_huge(self, part: int) -> bool:
        return bool(self._huge[part])

    def group_of(self, part: int) -> range:
        at = np.searchsorted(self._cuts, part, side="right")
        return range(self._cuts[at - 1], self._cuts[at])

    def load(self, group: range) -> tuple[pa.Table, Routing, Slices] | None:
        """Return a group's rows, the routing that orders them and their slices once moved, or None."""
        tables, labels, sizes = [], [], []
        for run, segment in self._find(group):
            own_labels, bounds = self._slices(segment, group)
            if len(own_labels):
                table, start, stop = self._rows(run, segment), bounds[0], bounds[-1]
                tables.append(table[start:stop] if run < MAX_RUNS else _part_of(table, start, stop))
                labels.append(own_labels)
                sizes.append(bounds[1:] - bounds[:-1])
        if not tables:
            return None
        distinct, ranks = np.unique(np.concatenate(labels), return_inverse=True)
        routing = Routing(np.repeat(ranks.astype(np.int32), np.concatenate(sizes)), len(distinct))
        slices = Slices(distinct, np.diff(routing.bounds))
        firsts = np.searchsorted(distinct >> SOURCE_BITS, np.arange(group.start, group.stop + 1))
        routing.bounds = routing.bounds[firsts]
        return drain_into_table(tables), routing, slices

    def stream(self, part: int) -> Iterator[tuple[pa.Table, int]]:
        """Yield one partition's rows in order, a slice at a time, each with its label."""
        group, found = range(part, part + 1), []
        for run, segment in self._find(group):
            labels, bounds = self._slices(segment, group)
            found.append(
                np.array(np.broadcast_arrays(labels, run, segment, bounds[:-1], bounds[1:], bounds[-1])).T
            )
        slices = np.concatenate(found)
        unfinished: dict[int, pa.Table] = {}  # Sources may take turns, so several segments can be in use.
        for label, run, segment, start, stop, end in slices[np.argsort(slices[:, 0], kind="stable")]:
            table = unfinished.pop(segment) if segment in unfinished else self._rows(run, segment)
            if stop < end and len(unfinished) < MAX_RUNS:
                unfinished[segment] = table
            yield _part_of(table, start, stop), label

    def scan(self) -> Iterator[tuple[pa.Table, Slices]]:
        """Yield all rows in order."""
        for first, stop in pairwise(self._cuts.tolist()):
            if self.is_huge(first):
                for table, label in self.stream(first):
                    yield table, Slices(np.array([label]), np.array([table.num_rows]))
            elif loaded := self.load(range(first, stop)):
                table, routing, slices = loaded
                yield routing.move_table(table), slices

    def _find(self, group: range) -> Iterator[tuple[int, int]]:
        """Yield the run and the number of each segment that may have rows in the group."""
        for run, (start, stop) in enumerate(pairwise(self._run_bounds)):
            first = self._lasts[start:stop].searchsorted(group.start)
            for segment in range(first, self._firsts[start:stop].searchsorted(group.stop)):
                yield run, start + segment

    def _slices(self, segment: int, group: range) -> tuple[RowIndices, RowIndices]:
        """Return the labels of a segment's slices that are in the group, and their bounds in its rows."""
        first, last, rows, *_, start, size = self._segments[segment].item()
        if first == last:
            return np.array([first]), np.array([0, rows])
        listing = np.frombuffer(self._file.read(Extent(start, size)), np.int64)
        labels, bounds = listing[: len(listing) // 2], listing[len(listing) // 2 :]
        first, stop = labels.searchsorted((group.start << SOURCE_BITS, group.stop << SOURCE_BITS))
        return labels[first:stop], bounds[first : stop + 1]

    def _rows(self, run: int, segment: int) -> pa.Table:
        recent = self._recent.get(run, [])
        for number, table in recent:
            if number == segment:
                return table
        _, _, rows, _, start, size, *_ = self._segments[segment].item()
        table = self._file.read_batch(Extent(start, size), rows)
        if run < MAX_RUNS and self._firsts[segment] != self._lasts[segment]:
            self._recent[run] = [*recent[-1:], (segment, table)]
        return table


def _part_of(table: pa.Table, start: int, stop: int) -> pa.Table:
    """Return a slice, or a copy if the slice would keep mostly other rows alive."""
    rows = table.slice(start, stop - start)
    return rows if 2 * rows.num_rows > table.num_rows else copy_table(rows)
