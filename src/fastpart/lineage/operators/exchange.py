"""A shuffle's two sides as functions of a stream, for tasks that sort and engines that hold the blocks themselves."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from types import GeneratorType
from typing import Any

import pyarrow as pa

from fastpart._arrow.batches import Batches, merge_small_tables
from fastpart._runtime.budget import Budget
from fastpart.grouping import round_robin
from fastpart.keys.names import Names, SortColumn
from fastpart.keys.row_numbers import map_numbered
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.merging import FAN_IN, merge_streams
from fastpart.shuffle.routing import Ids
from fastpart.shuffle.shuffler import Shuffle
from fastpart.shuffle.spec import ShuffleSpec

_UNMOVED = PartitionIdPassthrough(1)


def map_side(
    sides: BoundSpec, partition: int, batches: Batches, block_bytes: int
) -> Iterator[tuple[pa.Table, Ids]]:
    """Yield one of the parent's partitions as blocks, with the partition of each of their rows."""
    tables, done = merge_small_tables(batches, block_bytes), 0
    if sides.keys:
        yield from map_numbered(lambda table: sides.map(table, None), tables)
        return
    for table in tables:
        yield table, round_robin(table.num_rows, sides.num_parts, partition, first_row=done)
        done += table.num_rows


def reduce_side(sides: BoundSpec, blocks: Iterable[pa.RecordBatch], budget: Budget) -> Batches:
    """Yield one finished partition, given its blocks in the order of their sources."""
    if not sides.order:
        yield from blocks
        return
    with Shuffle.of(sides, budget) as shuffle:
        for block in blocks:
            shuffle.write_block(block, 0)
        yield from shuffle.read(0)


def bind_single_partition_spec(schema: pa.Schema, by: Names | None = None, **options: Any) -> BoundSpec:
    """Return settings for `shuffle_within_partition`, under which no row changes its partition."""
    return BoundSpec(ShuffleSpec(_UNMOVED, by, **options), schema)


def shuffle_within_partition(sides: BoundSpec, batches: Batches, budget: Budget) -> Batches:
    """Sort or aggregate a stream as one partition."""
    with Shuffle.of(sides, budget) as shuffle:
        yield from shuffle.write(batches, ids=0).read(0)


def merged(schema: pa.Schema, order: Sequence[str], streams: Sequence[Batches], budget: Budget) -> Batches:
    """Join streams that each ascend by ``order`` into one that does. Too many to hold open go through a sort's runs."""
    try:
        if not order or len(streams) == 1:
            yield from chain.from_iterable(streams)
        elif len(streams) > FAN_IN:
            yield from shuffle_within_partition(
                bind_single_partition_spec(schema, sort_by=list(order)), chain.from_iterable(streams), budget
            )
        else:
            for table in merge_streams(streams, list(map(SortColumn, order))):
                yield from table.to_batches()
    finally:
        close_all(streams)


def close_all(streams: Iterable[Batches]) -> None:
    """Close streams now: a traceback would keep them, and their spill files, for as long as the error is held."""
    for stream in streams:
        # One that the user's function left running in another thread closes when that lets go of it.
        if isinstance(stream, GeneratorType) and not stream.gi_running:
            stream.close()
