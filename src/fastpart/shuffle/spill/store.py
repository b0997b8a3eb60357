"""Holds a shuffle's blocks in memory, and spills them when they pass their share of the limit."""

import threading
from collections import Counter
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import drain_into_table, estimate_bytes, estimate_overhead_bytes
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart._runtime.threads import run_each
from fastpart.shuffle.routing import Ids, Routing
from fastpart.shuffle.spill.blocks import Block
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.runs import SOURCE_BITS, RunReader, Runs, Slices

_ROUTING_BYTES = 8  # For each row that waits: its id, and later its place.


class Stats(NamedTuple):
    """What a shuffle has done so far. Bytes are as in memory, except for those spilled, which are as on disk."""

    rows_in: int
    rows_shuffled: int
    bytes_shuffled: int
    rows_spilled: int
    bytes_spilled: int
    spills: int


class Unrouted(NamedTuple):
    table: pa.Table
    ids: Ids


class Store:
    def __init__(self, num_parts: int, budget: Budget, disk: Disk) -> None:
        self._num_parts, self._budget, self._disk = num_parts, budget, disk
        self._held: list[tuple[int, Block | Unrouted]] = []
        self._held_bytes = 0
        self._runs: Runs | None = None
        self._holding = threading.Lock()
        # Runs must reach the file in the order in which their blocks were taken.
        self._spilling = threading.Lock()
        self._sizes: RowIndices | None = None
        self._counts = dict.fromkeys(Stats._fields, 0)
        self._sealed = False

    @property
    def stats(self) -> Stats:
        return Stats(**self._counts)

    @property
    def sizes(self) -> RowIndices:
        """The rows in each part, of those that have been routed."""
        if self._sizes is None:
            self._sizes = np.zeros(self._num_parts, np.int64)
        return self._sizes

    @property
    def has_spilled(self) -> bool:
        return self._runs is not None

    def add(self, block: Block | Unrouted, source: int, rows_in: int) -> None:
        table = block.table
        # A spill gives narrowed numbers their width back, so they count in full.
        weight = block.weight if isinstance(block, Block) else estimate_bytes(table)
        with self._holding:
            if self._sealed:
                raise ValueError("the shuffle has been finished or closed, and takes no more rows")
            self._held.append((source, block))
            self._held_bytes += weight + estimate_overhead_bytes(table) + _ROUTING_BYTES * len(table)
            self._count(rows_in=rows_in, rows_shuffled=len(table), bytes_shuffled=weight)
        if self._held_bytes > self._budget.held:
            with self._spilling:  # Writers wait here while the disk is behind.
                if self._held_bytes > self._budget.held:
                    self._spill()

    def seal(self, row_bytes: int) -> tuple[pa.Table, Routing] | list[Block] | RunReader | None:
        """Take no more rows. Return all of them with their routing, or a reader if they are on disk, or None.

        Blocks that were routed as they came are returned as they are.

        ``row_bytes`` is added to each row's weight, for the caller's working memory.
        """
        with self._holding:
            self._sealed = True
        with self._spilling:
            needed = self._held_bytes + row_bytes * self._counts["rows_shuffled"]
            if self._runs is None and needed <= self._budget.held:
                if any(isinstance(block, Block) for _, block in self._held):
                    return self._routed()
                return self._take()[:2] if self._held else None
            if self._held:
                self._spill()
            if self._runs is None:
                return None
            return self._runs.reader(self._budget.group, self.sizes * (row_bytes + _ROUTING_BYTES))

    def close(self) -> None:
        with self._holding:
            self._sealed, self._held, self._held_bytes = True, [], 0
        self._disk.close()

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counts[name] += amount

    def _routed(self) -> list[Block]:
        def route(block: Block | Unrouted) -> Block:
            return block if isinstance(block, Block) else Block.of(*block, self._num_parts)

        blocks = run_each(route, (block for _, block in sorted(self._held, key=itemgetter(0))))
        self._held = []
        self._sizes = np.diff(sum(block.bounds for block in blocks))
        return blocks

    def _take(self) -> tuple[pa.Table, Routing, dict[int, int]]:
        """Return the held rows by source, their routing, and how many came from each source."""
        with self._holding:
            held, self._held, self._held_bytes = self._held, [], 0
        if not held:
            raise ValueError("the shuffle is closed")
        held.sort(key=itemgetter(0))
        held.reverse()
        tables, ids, sources = [], [], Counter[int]()
        while held:  # Each block is freed before the next is restored.
            source, block = held.pop()
            sources[source] += len(block.table)
            if isinstance(block, Block):
                block = Unrouted(
                    block.restored(), np.arange(self._num_parts, dtype=np.int32).repeat(np.diff(block.bounds))
                )
            tables.append(block.table)
            ids.append(block.ids)
        routing = Routing(np.concatenate(ids), self._num_parts)
        self._sizes = self.sizes + np.diff(routing.bounds)
        return drain_into_table(tables), routing, sources

    def _spill(self) -> None:
        table, routing, sources = self._take()
        slices, table = _slices(routing, sources), routing.move_table(table)
        del routing
        if self._runs is None:
            self._runs = Runs(self._disk, table.schema, self._num_parts)
        before = self._runs.file.size
        self._runs.add(table, slices)
        with self._holding:
            self._count(rows_spilled=table.num_rows, bytes_spilled=self._runs.file.size - before, spills=1)


def _slices(routing: Routing, sources: dict[int, int]) -> Slices:
    begins = np.zeros(routing.num_rows + 1, np.bool_)
    begins[routing.bounds] = True
    by_row = np.repeat(np.array(list(sources), np.int32), list(sources.values()))
    if len(sources) > 1:
        by_row = routing.move_numpy(by_row)
        begins[1:-1] |= by_row[1:] != by_row[:-1]
    bounds = np.flatnonzero(begins)
    parts = np.searchsorted(routing.bounds, bounds[:-1], side="right") - 1
    return Slices(parts << SOURCE_BITS | by_row[bounds[:-1]], np.diff(bounds))
