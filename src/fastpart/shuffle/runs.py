"""Spilled rows. Each spill is a run, ordered by partition and cut into segments of about equal size.

Segments, not partitions, are the unit of the disk, so 10,000 small partitions cost no more than a few large ones. Each
segment lists its stretches: consecutive rows that share a partition and a source. Readers put rows in order from those.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._kernels.threads import run_each
from fastpart.shuffle.disk import Disk, Extent
from fastpart.shuffle.memory import copied, drain
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.take import Rows

# A reader loads a segment from every run, so more runs than this are merged first.
MAX_RUNS = 64

# A label is a partition above a source, so that labels sort as the rows should.
SOURCE_BITS = 32

_SEGMENT = np.dtype(
    [
        (name, np.int64)
        for name in ("first_part", "last_part", "rows", "weight", "start", "size", "list_start", "list_size")
    ]
)


class Stretches(NamedTuple):
    labels: Rows
    sizes: Rows


class Runs:
    """Runs in one file, oldest first. One thread at a time adds to them; any number may then read."""

    def __init__(self, disk: Disk, schema: pa.Schema, num_parts: int) -> None:
        self.disk, self._schema, self.num_parts = disk, schema, num_parts
        self.file = disk.new_file(schema)
        self.runs: list[NDArray[np.void]] = []

    def add(self, table: pa.Table, stretches: Stretches) -> None:
        self.runs.append(self._write(table, stretches))

    def _write(self, table: pa.Table, stretches: Stretches) -> NDArray[np.void]:
        batches = self.file.segments(table)
        starts = np.cumsum([0, *(batch.num_rows for batch, _ in batches)]).tolist()
        ends = np.cumsum(stretches.sizes)

        def write(at: int) -> tuple[int, ...]:
            (batch, weight), start, stop = batches[at], starts[at], starts[at + 1]
            first, last = np.searchsorted(ends, (start, stop - 1), side="right")
            labels, own_ends = stretches.labels[first : last + 1], ends[first : last + 1] - start
            own_ends[-1] = stop - start
            parts = labels[0] >> SOURCE_BITS, labels[-1] >> SOURCE_BITS
            listing = np.concatenate((labels, [0], own_ends))
            return *parts, stop - start, weight, *self.file.write_batch(batch), *self.file.write(listing)

        return np.array(run_each(write, range(len(batches))), _SEGMENT)

    def merged(self, shelf_bytes: int) -> "Runs":
        """Return the same rows in at most `MAX_RUNS` runs."""
        if len(self.runs) <= MAX_RUNS:
            return self
        fewer = Runs(self.disk, self._schema, self.num_parts)
        fan_in = min(-(-len(self.runs) // (MAX_RUNS // 4)), MAX_RUNS // 2)
        for at in range(0, len(self.runs), fan_in):
            reader = RunReader(self, self.runs[at : at + fan_in], shelf_bytes, 0)
            fewer.runs.append(np.concatenate([fewer._write(*rows) for rows in reader.scan()]))
        self.file.close()
        return fewer.merged(shelf_bytes)


class RunReader:
    """Reads runs a shelf at a time: as many neighbouring partitions as fit in memory, or one that does not."""

    def __init__(self, runs: Runs, chosen: list[NDArray[np.void]], shelf_bytes: int, row_bytes: int) -> None:
        self._file = runs.file
        self._segments = np.concatenate(chosen)
        self._run_bounds = np.cumsum([0, *map(len, chosen)]).tolist()
        self._firsts, self._lasts = self._segments["first_part"].copy(), self._segments["last_part"].copy()
        # Each run's latest segments that hold several partitions, which the next shelf may need again.
        self._recent: list[list[tuple[int, pa.Table]]] = [[] for _ in chosen]
        # A segment counts towards the partition that it starts in.
        parts, owners = np.unique(self._firsts, return_inverse=True)
        weights = np.bincount(owners, self._segments["weight"] + row_bytes * self._segments["rows"])
        self._huge = set(parts[weights > shelf_bytes].tolist())
        cuts, total = {0, runs.num_parts}, 0
        for part, weight in zip(parts.tolist(), weights.tolist(), strict=True):
            total += weight
            if part in self._huge:
                cuts.update((part, part + 1))
                total = 0
            elif total > min(shelf_bytes, 32 * runs.disk.segment_bytes):
                cuts.add(part)
                total = weight
        self._cuts = np.array(sorted(cuts))

    def is_huge(self, part: int) -> bool:
        return part in self._huge

    def shelf_of(self, part: int) -> range:
        at = np.searchsorted(self._cuts, part, side="right")
        return range(self._cuts[at - 1], self._cuts[at])

    def load(self, shelf: range) -> tuple[pa.Table, Routing, Stretches] | None:
        """Return a shelf's rows, the routing that orders them, and their stretches once moved; None if empty."""
        tables, labels, sizes = [], [], []
        for run, segment in self._find(shelf):
            own_labels, bounds = self._stretches(segment, shelf)
            if len(own_labels):
                tables.append(self._rows(run, segment).slice(bounds[0], bounds[-1] - bounds[0]))
                labels.append(own_labels)
                sizes.append(bounds[1:] - bounds[:-1])
        if not tables:
            return None
        distinct, ranks = np.unique(np.concatenate(labels), return_inverse=True)
        routing = Routing(np.repeat(ranks.astype(np.int32), np.concatenate(sizes)), len(distinct))
        stretches = Stretches(distinct, np.diff(routing.bounds))
        firsts = np.searchsorted(distinct >> SOURCE_BITS, np.arange(shelf.start, shelf.stop + 1))
        routing.bounds = routing.bounds[firsts]
        return drain(tables), routing, stretches

    def stream(self, part: int) -> Iterator[tuple[pa.Table, int]]:
        """Yield one partition's rows in order, a stretch at a time, each with its label."""
        shelf, found = range(part, part + 1), []
        for run, segment in self._find(shelf):
            labels, bounds = self._stretches(segment, shelf)
            found.append(np.stack(np.broadcast_arrays(labels, run, segment, bounds[:-1], bounds[1:]), axis=1))
        stretches = np.concatenate(found)
        loaded: dict[int, tuple[int, pa.Table]] = {}  # Sources may take turns, so each run keeps its segment.
        for label, run, segment, start, stop in stretches[np.argsort(stretches[:, 0], kind="stable")]:
            if run not in loaded or loaded[run][0] != segment:
                loaded[run] = segment, self._rows(run, segment)
            table = loaded[run][1]
            if stop == table.num_rows:
                del loaded[run]
            rows = table.slice(start, stop - start)
            yield rows if 2 * rows.num_rows > table.num_rows else copied(rows), label

    def scan(self) -> Iterator[tuple[pa.Table, Stretches]]:
        """Yield all rows in order."""
        for first, stop in pairwise(self._cuts.tolist()):
            if self.is_huge(first):
                for table, label in self.stream(first):
                    yield table, Stretches(np.array([label]), np.array([table.num_rows]))
            elif loaded := self.load(range(first, stop)):
                table, routing, stretches = loaded
                yield routing.move_table(table), stretches

    def _find(self, shelf: range) -> Iterator[tuple[int, int]]:
        """Yield the run and the number of each segment that may have rows on the shelf."""
        for run, (start, stop) in enumerate(pairwise(self._run_bounds)):
            first = self._lasts[start:stop].searchsorted(shelf.start)
            for segment in range(first, self._firsts[start:stop].searchsorted(shelf.stop)):
                yield run, start + segment

    def _stretches(self, segment: int, shelf: range) -> tuple[Rows, Rows]:
        """Return the labels of a segment's stretches that are on the shelf, and their bounds in its rows."""
        *_, start, size = self._segments[segment].item()
        listing = np.frombuffer(self._file.read(Extent(start, size)), np.int64)
        labels, bounds = listing[: len(listing) // 2], listing[len(listing) // 2 :]
        first, stop = labels.searchsorted((shelf.start << SOURCE_BITS, shelf.stop << SOURCE_BITS))
        return labels[first:stop], bounds[first : stop + 1]

    def _rows(self, run: int, segment: int) -> pa.Table:
        for recent, table in self._recent[run]:
            if recent == segment:
                return table
        first_part, last_part, rows, _, start, size, *_ = self._segments[segment].item()
        table = self._file.read_batch(Extent(start, size), rows)
        if first_part != last_part:
            self._recent[run] = [*self._recent[run][-1:], (segment, table)]
        return table
