"""One shuffle's settings, and its two sides as functions of a stream, for engines that hold the blocks themselves."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from types import GeneratorType
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.grouping import round_robin
from fastpart.keys import RefusedKeyError
from fastpart.partitioners import Partitioner, PartitionIdPassthrough
from fastpart.shuffle import Aggregator, Shuffle
from fastpart.shuffle.memory import gather
from fastpart.shuffle.routing import Ids

Batches = Iterator[pa.RecordBatch]

_UNMOVED = PartitionIdPassthrough(1)


class Limits(NamedTuple):
    """What one shuffle, or one sort within a task, may use."""

    memory_limit: int
    spill_dir: str | os.PathLike[str] | None


class Exchange:
    """It pickles, and holds no rows. Making one checks every setting against the schema."""

    def __init__(
        self, partitioner: Partitioner, by: tuple[str, ...], schema: pa.Schema, **options: Any
    ) -> None:
        # The caller may go on to change a list or a dict that it passed.
        self.options: dict[str, Any] = {
            name: copy(value) if isinstance(value, list | dict) else value for name, value in options.items()
        }
        self._partitioner, self._by, self._input_schema = partitioner, by, schema
        self._empty = empty = Shuffle(partitioner, by or None, schema=schema, **self.options)
        self.num_parts, self.serializer = len(empty), empty.serializer
        self.schema: pa.Schema = empty.schema
        self.block_schema: pa.Schema = empty.block_schema
        if by and partitioner is not _UNMOVED:  # Refuses a type that the partitioner cannot take.
            keys = pa.Table.from_batches([], schema).select(by)
            partitioner.assign(keys, types=options.get("types"))

    @property
    def calls_user_functions(self) -> bool:
        return _has_aggregator(self.options.get("aggregator"))

    def open(self, limits: Limits) -> Shuffle:
        return Shuffle(
            self._partitioner, self._by or None, schema=self._input_schema, **self.options, **limits._asdict()
        )

    def map_side(self, partition: int, batches: Batches, block_bytes: int) -> Iterator[tuple[pa.Table, Ids]]:
        """Yield one of the parent's partitions as blocks, with the partition of each of their rows."""
        done = 0
        for table in gather((pa.Table.from_batches([batch]) for batch in batches), block_bytes):
            if self._by:
                try:
                    yield self._empty.map_side(table)
                except RefusedKeyError as error:
                    raise error.shifted(done) from None
            else:
                yield table, round_robin(table.num_rows, self.num_parts, partition, first_row=done)
            done += table.num_rows

    def reduce_side(self, blocks: Iterable[pa.RecordBatch], limits: Limits) -> Batches:
        """Yield one finished partition, given its blocks in the order of their sources."""
        if not any(self.options.get(name) is not None for name in ("aggregator", "key_ordering", "sort_by")):
            yield from blocks
            return
        with self.open(limits) as shuffle:
            for block in blocks:
                shuffle.write_block(block, 0)
            yield from shuffle.read(0)

    def within(self, batches: Batches, limits: Limits) -> Batches:
        """Sort or aggregate a stream as one partition."""
        with self.open(limits) as shuffle:
            yield from shuffle.write(batches, ids=0).read(0)


def local_exchange(schema: pa.Schema, by: tuple[str, ...] = (), **options: Any) -> Exchange:
    """Return settings for `Exchange.within`, under which no row changes its partition."""
    return Exchange(_UNMOVED, by, schema, **options)


def realigned(data: Any) -> pa.Buffer:
    """Return received bytes at an address that Arrow's functions accept, which takes a copy if they are not there."""
    buffer = pa.py_buffer(data)
    if buffer.address % 16 == 0:
        return buffer
    aligned = pa.allocate_buffer(buffer.size)
    memoryview(aligned).cast("B")[:] = memoryview(buffer).cast("B")
    return aligned


def close_all(streams: Iterable[Batches]) -> None:
    """Close streams now: a traceback would keep them, and their spill files, for as long as the error is held."""
    for stream in streams:
        # One that the user's function left running in another thread closes when that lets go of it.
        if isinstance(stream, GeneratorType) and not stream.gi_running:
            stream.close()


def _has_aggregator(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_aggregator, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Aggregator)
