"""Holds a shuffle's blocks in memory, and spills them when they pass their share of the limit."""

import logging
import threading
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import drain_into_table, estimate_bytes, estimate_overhead_bytes
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart._runtime.threads import run_each
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.memory.blocks import RoutedBlock, UnroutedBlock
from fastpart.shuffle.memory.partitions import ContiguousPartitions, RoutedPartitions
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.serializers import Serializer
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.partitions import SpilledPartitions
from fastpart.shuffle.spill.runs import SOURCE_BITS, Runs, Slices

logger = logging.getLogger(__name__)

CLOSED_MESSAGE = "the shuffle is closed"
_ROUTING_BYTES_PER_ROW = 8  # The row's partition id, and later its position.

Partitions = ContiguousPartitions | RoutedPartitions | SpilledPartitions


class Stats(NamedTuple):
    """A named tuple of counters for a `Shuffle`.

    Attributes:
        rows_in: The number of rows that were written.
        rows_shuffled: The number of rows that were stored, after any map-side combining.
        bytes_shuffled: The size of the stored rows in memory.
        rows_spilled: The number of rows that were spilled to disk.
        bytes_spilled: The size of the spilled rows on disk.
        spills: The number of times that rows were spilled.
    """

    rows_in: int
    rows_shuffled: int
    bytes_shuffled: int
    rows_spilled: int
    bytes_spilled: int
    spills: int


class _HeldBlock(NamedTuple):
    source: int
    block: RoutedBlock | UnroutedBlock


class _TakenRows(NamedTuple):
    table: pa.Table  # In order of source, and then as they were written.
    routing: Routing
    rows_by_source: dict[int, int]


class BlockStore:
    """A shuffle's rows between its map side and its reduce side: blocks in memory, and runs on disk.

    Any number of threads may add blocks. The one that passes the limit spills all that are held, as one run. If that
    fails, those rows are lost, so the caller must close the store.
    """

    def __init__(self, num_parts: int, budget: Budget, serializer: Serializer) -> None:
        self.num_parts, self.budget = num_parts, budget
        self._disk = Disk(budget.spill_dir, serializer, budget.segment_bytes)
        self._held: list[_HeldBlock] = []
        self._held_bytes = 0
        self._memory = Reservation()
        # A call from one of the user's own threads runs as a task, so that any number of them keep to the limit.
        self.calls = budget.new_task_group()
        self._runs: Runs | None = None
        self._held_lock = threading.Lock()
        # Runs must reach the file in the order in which their blocks were taken.
        self._spill_lock = threading.Lock()
        self._sizes: RowIndices | None = None
        self._counts = dict.fromkeys(Stats._fields, 0)
        self._is_sealed = False

    @property
    def stats(self) -> Stats:
        return Stats(**self._counts)

    @property
    def sizes(self) -> RowIndices:
        """The number of rows in each partition. It is complete only after `finish`."""
        if self._sizes is None:
            self._sizes = np.zeros(self.num_parts, np.int64)
        return self._sizes

    @property
    def has_spilled(self) -> bool:
        return self._runs is not None

    def add(self, block: RoutedBlock | UnroutedBlock, source: int, rows_in: int) -> None:
        """Hold a block that the map side made from ``rows_in`` rows, and spill if the limit is now passed."""
        table = block.table
        # A spill widens narrowed columns again, so they count in full.
        num_bytes = block.full_bytes if isinstance(block, RoutedBlock) else estimate_bytes(table)
        with self._held_lock:
            if self._is_sealed:
                raise ValueError("the shuffle has been finished or closed, and takes no more rows")
            self._held.append(_HeldBlock(source, block))
            self._held_bytes += (
                num_bytes + estimate_overhead_bytes(table) + _ROUTING_BYTES_PER_ROW * len(table)
            )
            self._add_to_stats(rows_in=rows_in, rows_shuffled=len(table), bytes_shuffled=num_bytes)
            # Spilling or ordering the blocks takes a copy. After a spill they will fill the same memory again.
            if not self.has_spilled:
                self._memory.record(2 * self._held_bytes)
        if self._held_bytes > self.budget.spill_threshold_bytes:
            with self._spill_lock:  # Writers wait here while the disk is behind.
                if self._held_bytes > self.budget.spill_threshold_bytes:
                    self._spill()

    def finish(self, bound_spec: BoundSpec) -> Partitions | None:
        """Take no more blocks, and return the partitions, or None if no block was added."""
        with self._held_lock:
            self._is_sealed = True
        with self.calls.ensure_task(), self._spill_lock:
            num_rows, row_bytes = self._counts["rows_shuffled"], bound_spec.reduce_row_bytes
            fits_in_memory = self._held_bytes + row_bytes * num_rows <= self.budget.spill_threshold_bytes
            if self._held and (self.has_spilled or not fits_in_memory):
                self._spill()
            if self._runs is not None:
                working_bytes = self.sizes * (row_bytes + _ROUTING_BYTES_PER_ROW)
                group_bytes = self.budget.group_bytes
                max_partition_bytes = self.budget.for_fewest_tasks(group_bytes)
                reader = self._runs.open_reader(group_bytes, max_partition_bytes, working_bytes)
                self._memory.record(group_bytes * (self.budget.threads + 1))  # The cached groups.
                return SpilledPartitions(reader, bound_spec, self._disk, self.budget, self.calls)
            if not self._held:
                return None
            self._memory.record(self._held_bytes)
            logger.debug("Shuffled %d rows into %d partitions in memory", num_rows, self.num_parts)
            if any(isinstance(held.block, RoutedBlock) for held in self._held):
                return RoutedPartitions(self._take_routed_blocks(), bound_spec.order)
            taken = self._take_rows()
            return ContiguousPartitions(*bound_spec.reduce(taken.table, taken.routing))

    def close(self) -> None:
        with self._held_lock:
            self._is_sealed, self._held, self._held_bytes = True, [], 0
        self._memory.record(0)
        self._disk.close()

    def _add_to_stats(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counts[name] += amount

    def _take_routed_blocks(self) -> list[RoutedBlock]:
        """Remove the held blocks, and return them in order of source, all routed."""

        def route(held: _HeldBlock) -> RoutedBlock:
            if isinstance(held.block, RoutedBlock):
                return held.block
            return RoutedBlock.route(held.block.table, held.block.ids, self.num_parts)

        blocks = run_each(route, sorted(self._held, key=attrgetter("source")))
        self._held = []
        self._sizes = np.diff(sum(block.bounds for block in blocks))
        return blocks

    def _take_rows(self) -> _TakenRows:
        """Remove the held blocks, and return their rows as one table."""
        with self._held_lock:
            held, self._held, self._held_bytes = self._held, [], 0
        if not held:  # Another thread closed the store.
            raise ValueError(CLOSED_MESSAGE)
        held.sort(key=attrgetter("source"))
        held.reverse()
        tables, ids, rows_by_source = [], [], Counter[int]()
        while held:  # Popping frees each narrowed block before the next is widened.
            source, block = held.pop()
            rows_by_source[source] += len(block.table)
            if isinstance(block, RoutedBlock):
                block_ids = np.arange(self.num_parts, dtype=np.int32).repeat(np.diff(block.bounds))
                block = UnroutedBlock(block.restore_types(), block_ids)
            tables.append(block.table)
            ids.append(block.ids)
        routing = Routing(np.concatenate(ids), self.num_parts)
        self._sizes = self.sizes + np.diff(routing.bounds)
        return _TakenRows(drain_into_table(tables), routing, rows_by_source)

    def _spill(self) -> None:
        table, routing, rows_by_source = self._take_rows()
        slices = _find_slices(routing, rows_by_source)
        table = routing.move_table(table)
        del routing  # Its memory is freed before the write.
        if self._runs is None:
            self._runs = Runs(self._disk, table.schema, self.num_parts)
        size_before = self._runs.file.size
        self._runs.add(table, slices)
        bytes_written = self._runs.file.size - size_before
        with self._held_lock:
            self._add_to_stats(rows_spilled=table.num_rows, bytes_spilled=bytes_written, spills=1)
        logger.debug(
            "Spill %d: wrote %d rows, %d bytes; the shuffle may hold %d bytes in memory",
            self._counts["spills"],
            table.num_rows,
            bytes_written,
            self.budget.spill_threshold_bytes,
        )


def _find_slices(routing: Routing, rows_by_source: dict[int, int]) -> Slices:
    """Return the ranges of routed rows that share a partition and a source."""
    is_bound = np.zeros(routing.num_rows + 1, np.bool_)
    is_bound[routing.bounds] = True
    row_sources = np.repeat(np.array(list(rows_by_source), np.int32), list(rows_by_source.values()))
    if len(rows_by_source) > 1:
        row_sources = routing.move_numpy(row_sources)
        is_bound[1:-1] |= row_sources[1:] != row_sources[:-1]
    bounds = np.flatnonzero(is_bound)
    starts = bounds[:-1]
    parts = np.searchsorted(routing.bounds, starts, side="right") - 1
    return Slices(labels=parts << SOURCE_BITS | row_sources[starts], sizes=np.diff(bounds))
