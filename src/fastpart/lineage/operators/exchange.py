"""A shuffle's write and read as plain functions, for steps that sort and for engines that hold the blocks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from types import GeneratorType
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, as_table, merge_small_tables
from fastpart._runtime.budget import Budget
from fastpart.grouping import round_robin
from fastpart.keys.names import SortColumn
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.lineage.operators.base import PartitionedTable
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle.merging import FAN_IN, merge_streams
from fastpart.shuffle.routing import Ids, Routing

if TYPE_CHECKING:  # These are imported where they are used, so that a look-up starts sooner.
    from fastpart.shuffle.bound_spec import BoundSpec


def run_map_side(
    spec: "BoundSpec", partition: int, batches: Batches, block_bytes: int
) -> Iterator[tuple[pa.Table, Ids]]:
    """Yield one of the parent's partitions as blocks, each with the partition ids of its rows."""
    tables = merge_small_tables(batches, block_bytes)
    if spec.keys:
        yield from map_with_row_offsets(lambda table: spec.map(table, None), tables)
        return
    rows_before = 0
    for table in tables:
        yield table, round_robin(table.num_rows, spec.num_parts, partition, first_row=rows_before)
        rows_before += table.num_rows


def run_reduce_side(spec: "BoundSpec", blocks: Iterable[pa.RecordBatch], budget: Budget) -> Batches:
    """Yield one finished partition, given its blocks in the order of their source partitions."""
    from fastpart.shuffle.shuffler import Shuffle
    from fastpart.shuffle.spill.disk import Disk

    if not spec.order:
        yield from blocks
        return
    if spec.combiner is None:  # A Shuffle would spill the rows once more, before it sorts them.
        budget = budget.for_columns(len(spec.block_schema))
        with closing(Disk(budget.spill_dir, spec.spec.serializer, budget.segment_bytes)) as disk:
            for table in spec.reduce_stream(map(as_table, blocks), budget.spill_threshold_bytes, disk):
                yield from table.to_batches()
        return
    with Shuffle.of(spec, budget) as shuffle:
        for block in blocks:
            shuffle.write_block(block, 0)
        yield from shuffle.read(0)


def calls_user_code(spec: "BoundSpec") -> bool:
    """Tell whether a shuffle has the user's own serializer or aggregator."""
    if not type(spec.spec.serializer).__module__.startswith("fastpart."):
        return True
    return spec.combiner is not None and spec.combiner.calls_user_functions


def shuffle_table(spec: "BoundSpec", rows: pa.Table, ids: Ids | None = None) -> PartitionedTable:
    """Run both sides of a shuffle on a table in memory. ``ids`` take the place of the partitioner's."""
    from fastpart.shuffle.range_sort import try_sort_into_ranges

    if not rows.num_rows:
        return PartitionedTable(
            pa.Table.from_batches([], spec.schema), np.zeros(spec.num_parts + 1, np.int64)
        )
    sorted_ranges = try_sort_into_ranges(spec, rows) if ids is None else None
    if sorted_ranges is not None:
        return PartitionedTable(*sorted_ranges)
    block, block_ids = spec.map(rows, ids)
    return PartitionedTable(*spec.reduce(block, Routing(block_ids, spec.num_parts)))


def shuffle_within_all_partitions(spec: "BoundSpec", table: PartitionedTable) -> PartitionedTable:
    """Do what `shuffle_within_partition` does, to every partition of a table in one pass."""
    from fastpart.shuffle.bound_spec import BoundSpec

    count = table.num_partitions
    ids = np.arange(count, dtype=np.int32).repeat(np.diff(table.offsets))
    # The spec is bound to a single partition, and would refuse the ids of the others.
    for_all = BoundSpec(replace(spec.spec, partitioner=PartitionIdPassthrough(count)), spec.input_schema)
    return shuffle_table(for_all, table.rows, ids)


def merge_sorted_streams(
    schema: pa.Schema, order: Sequence[str], streams: Sequence[Batches], budget: Budget
) -> Batches:
    """Merge streams that each ascend by ``order``. If there are too many to hold open, sort their rows instead."""
    from fastpart.shuffle.within_partition import bind_single_partition_spec, shuffle_within_partition

    try:
        if not order or len(streams) == 1:
            yield from chain.from_iterable(streams)
        elif len(streams) > FAN_IN:
            sort = bind_single_partition_spec(schema, sort_by=list(order))
            yield from shuffle_within_partition(sort, chain.from_iterable(streams), budget)
        else:
            for table in merge_streams(streams, list(map(SortColumn, order))):
                yield from table.to_batches()
    finally:
        close_all(streams)


def close_all(streams: Iterable[Batches]) -> None:
    """Close streams now: a traceback would keep them, and their spill files, for as long as the error is held."""
    for stream in streams:
        # A stream that the user's function left running in another thread closes when that thread drops it.
        if isinstance(stream, GeneratorType) and not stream.gi_running:
            stream.close()
