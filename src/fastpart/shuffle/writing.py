"""A shuffle's write path: turns the tables that are written into blocks, and adds those to the store."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart._arrow.batches import (
    copy_table,
    estimate_bytes,
    list_buffer_sharing_columns,
    merge_small_tables,
    slice_by_bytes,
)
from fastpart._runtime.limiter import Reservation
from fastpart._runtime.threads import run_each, work_and_fetch
from fastpart.shuffle.block_store import BlockStore
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.memory.blocks import RoutedBlock, UnroutedBlock
from fastpart.shuffle.routing import Ids, normalize_ids

_MAX_UNCOMBINED_BLOCK_BYTES = 4 << 20  # Unless they are to be combined, rows gain nothing from larger blocks.
_MAX_CHUNKS = 8  # A table of more chunks is copied again, into one, since every chunk costs time and memory.
_MAX_RECENT_DICTIONARIES = (
    64  # How many copied dictionaries are remembered, so that later blocks can share them.
)
_MIN_SLICE_BYTES = 16 << 10  # A block is routed on arrival only if each partition gets about this much of it.
_MIN_PARTS_PER_THREAD = 2  # With fewer partitions, gathering one in each thread would leave threads idle.


class _Input(NamedTuple):
    table: pa.Table
    is_copy: bool = False  # Whether the shuffle has its own copy, which can be stored as it is.


class BlockWriter:
    """Copies rows out of the caller's memory, runs the map side on them, and stores them in blocks.

    Between writes it holds only the dictionaries that it copied last. Threads may share it. A write that fails may
    have stored some of its rows, so the caller must then close the store.

    Args:
        read_by_threads: Whether each partition will be read once, by one of several threads. Blocks are then
            routed on arrival, which frees their input early and leaves the rest of the work to the readers.
        inputs_are_immutable: Whether the caller promises never to overwrite the memory of a batch that it wrote.
    """

    def __init__(
        self, bound_spec: BoundSpec, store: BlockStore, *, read_by_threads: bool, inputs_are_immutable: bool
    ) -> None:
        self._bound_spec, self._store, self._budget = bound_spec, store, store.budget
        self._routes_on_arrival = (
            read_by_threads
            and bound_spec.combiner is None
            and store.num_parts >= _MIN_PARTS_PER_THREAD * store.budget.threads
        )
        self._borrows_inputs = inputs_are_immutable and self._routes_on_arrival
        self._recent_dictionaries: deque[pa.Array] = deque(maxlen=_MAX_RECENT_DICTIONARIES)

    def write_tables(self, tables: Iterable[pa.Table], ids: Any, source: int, *, is_stream: bool) -> None:
        """Store input rows. ``ids`` is None, or the caller's override of the partitioner."""
        inputs = self._merge_small_inputs(tables) if is_stream else map(_Input, tables)
        rows_before = 0

        def write_input(given: _Input) -> None:
            nonlocal rows_before
            num_rows = given.table.num_rows
            row_ids = None if ids is None else normalize_ids(ids, num_rows, self._bound_spec.spec.partitioner)
            self._store_in_blocks(given, row_ids, source, rows_before, is_mapped=False)
            rows_before += num_rows

        # A list, and not a loop variable, so that each input is freed before the next one is read.
        pending = list(islice(inputs, 1))
        while pending:
            if self._borrows_inputs:  # A spare thread may then read ahead.
                work_and_fetch(write_input, pending, inputs)
            else:
                write_input(pending.pop())
                pending += islice(inputs, 1)

    def write_mapped(self, table: pa.Table, ids: Ids, source: int) -> None:
        """Store rows that have been through the map side already."""
        self._store_in_blocks(_Input(table), ids, source, rows_before=0, is_mapped=True)

    def close(self) -> None:
        self._recent_dictionaries.clear()

    def _merge_small_inputs(self, tables: Iterable[pa.Table]) -> Iterator[_Input]:
        """Merge small tables. Those that must wait are copied, since a stream may fill the same memory again."""
        max_bytes = self._budget.block_bytes
        if self._borrows_inputs:
            yield from map(_Input, merge_small_tables(tables, max_bytes))
            return
        if not self._bound_spec.spec.map_side_combine:
            max_bytes = min(max_bytes, _MAX_UNCOMBINED_BLOCK_BYTES)
        copied_rows = 0  # Since the last table was yielded.

        def copy_waiting(table: pa.Table) -> pa.Table:
            nonlocal copied_rows
            copied_rows += len(table)
            return self._copy(table)

        for table in merge_small_tables(tables, max_bytes, keep=copy_waiting):
            has_few_chunks = not table.num_columns or table.column(0).num_chunks <= _MAX_CHUNKS
            is_copy = copied_rows > 0 and has_few_chunks
            copied_rows = 0
            yield _Input(table, is_copy)

    def _store_in_blocks(
        self, given: _Input, ids: Ids | None, source: int, rows_before: int, is_mapped: bool
    ) -> None:
        """Cut a table into blocks, prepare one in each thread at a time, and store them in order."""
        table, num_parts = given.table, self._store.num_parts
        table_bytes = estimate_bytes(table)
        combines = self._bound_spec.spec.map_side_combine and not is_mapped
        row_bytes = self._bound_spec.map_row_bytes if combines else 0
        routes = (
            self._routes_on_arrival
            and not self._store.has_spilled
            and table_bytes >= _MIN_SLICE_BYTES * num_parts
        )
        # Routing is itself a copy, except of the string data and the dictionaries that rows only point to.
        is_copied_by_routing = routes and (
            self._borrows_inputs or not list_buffer_sharing_columns(table.schema)
        )
        needs_copy = not (given.is_copy or combines or is_copied_by_routing)

        max_bytes = self._budget.block_bytes
        if not routes and not given.is_copy:
            # Blocks should be large, but not so large that one thread gets all the work. The extra quarter keeps
            # rows of uneven size from leaving a small last block.
            bytes_per_thread = (table_bytes + table.num_rows * row_bytes) * 5 // (4 * self._budget.threads)
            max_bytes = min(max_bytes, max(bytes_per_thread, _MAX_UNCOMBINED_BLOCK_BYTES))

        def prepare_block(rows: slice) -> RoutedBlock | UnroutedBlock:
            block = self._copy(table[rows]) if needs_copy else table[rows]
            block_ids: Any = None if ids is None else ids[rows]
            if not is_mapped:
                block, block_ids = self._bound_spec.map(block, block_ids, rows_before + rows.start)
            if routes:
                return RoutedBlock.route(block, block_ids, num_parts)
            if combines:  # The states may still point into the input, and are the smaller thing to copy.
                block = self._copy(block)
            return UnroutedBlock(block, block_ids)

        row_slices = _slice_rows(table, max_bytes, row_bytes)
        with self._store.calls.ensure_task(), Reservation() as memory:
            memory.reserve(min(table_bytes + table.num_rows * row_bytes, max_bytes * self._budget.threads))
            while wave := list(islice(row_slices, self._budget.threads)):
                for rows, block in zip(wave, run_each(prepare_block, wave), strict=True):
                    self._store.add(block, source, rows_in=rows.stop - rows.start)

    def _copy(self, table: pa.Table) -> pa.Table:
        return copy_table(table, self._recent_dictionaries)


def _slice_rows(table: pa.Table, max_bytes: int, row_bytes: int) -> Iterator[slice]:
    start = 0
    for rows, _ in slice_by_bytes(table, max_bytes, row_bytes):
        stop = start + rows.num_rows
        yield slice(start, stop)
        start = stop
