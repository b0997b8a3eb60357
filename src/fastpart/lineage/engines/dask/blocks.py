"""Splits a task's rows into blocks for the next round of a shuffle, and reads blocks back as a stream."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, cast_rows, merge_small_tables
from fastpart._runtime.budget import Budget
from fastpart.errors import RerunMismatchError
from fastpart.keys.types import is_view, strip_encoding
from fastpart.lineage.engines.dask.block_files import Block, BlockFile, TaskOutput
from fastpart.lineage.engines.dask.sizing import ShuffleSizes
from fastpart.lineage.operators.exchange import close_all, run_reduce_side
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Ids, Routing
from fastpart.shuffle.serializers import ArrowSerializer


class BlockRange(NamedTuple):
    """What a task makes: partitions ``first`` to ``stop``, in blocks of ``width`` partitions and ``num_pieces`` pieces."""

    round_name: str
    first: int
    stop: int
    width: int
    num_pieces: int
    sizes: ShuffleSizes
    compresses: (
        bool  # Whether LZ4 takes the place of the default serializer. Either reads what the other wrote.
    )


def write_blocks(spec: BoundSpec, target: BlockRange, tables: Iterable[tuple[pa.Table, Ids]]) -> TaskOutput:
    """Split tables into blocks by their rows' partition ids. Only one table is in memory at a time."""
    blocks = [Block(target.round_name) for _ in range(target.first, target.stop, target.width)]
    schema = _choose_stored_schema(spec)
    with BlockFile(target.round_name) as file:
        for table, ids in tables:
            _append_table(spec, target, cast_rows(table, schema), ids, blocks, file)
            del table
    pieces = (block.cut(piece, target.num_pieces) for block in blocks for piece in range(target.num_pieces))
    target.sizes.refuse_large_piece(max(piece.__sizeof__() for piece in pieces))
    return TaskOutput(blocks)


def _choose_stored_schema(spec: BoundSpec) -> pa.Schema:
    """Return the schema of the rows in blocks. It has no views, which are rebuilt each time that rows are serialized.

    Aggregators and the user's own serializer get the types that they know.
    """
    schema = spec.block_schema
    if spec.combiner is not None or not isinstance(spec.spec.serializer, ArrowSerializer):
        return schema
    fields = [
        field.with_type(strip_encoding(field.type)) if is_view(field.type) else field for field in schema
    ]
    return pa.schema(fields, schema.metadata)


def _append_table(
    spec: BoundSpec, target: BlockRange, table: pa.Table, ids: Ids, blocks: list[Block], file: BlockFile
) -> None:
    serializer = spec.spec.serializer
    if target.compresses and serializer == ArrowSerializer():
        serializer = ArrowSerializer("lz4")
    routing = Routing((ids - target.first) // target.width, len(blocks))
    moved_rows = routing.move_table(table)
    moved_ids = routing.move_numpy(ids) if target.width > 1 else ids[:0]  # One partition needs no ids.
    for block, (start, stop) in zip(blocks, pairwise(routing.bounds.tolist()), strict=True):
        if start == stop:
            continue
        for batch in moved_rows[start:stop].to_batches():
            data = serializer.dumps(batch)
            file.append(block, data, moved_ids[start : start + len(batch)].astype(np.int32, copy=False))
            if target.num_pieces > 1:
                block.checksum = zlib.crc32(data, block.checksum)
            start += len(batch)


def take_piece(output: TaskOutput, block: int, piece: int, num_pieces: int) -> Block:
    return output.blocks[block].cut(piece, num_pieces)


def read_partition(spec: BoundSpec, blocks: Iterable[Block], budget: Budget) -> Batches:
    """Yield one finished partition, given its blocks in the order of their sources."""
    batches = run_reduce_side(spec, (batch for batch, _ in _load_with_ids(spec, blocks)), budget)
    try:
        for batch in batches:
            yield cast_rows(batch, spec.schema)
    finally:
        close_all([batches])


def split_blocks(spec: BoundSpec, target: BlockRange, *blocks: Block) -> TaskOutput:
    """Join the blocks of one round, and split their rows into the narrower blocks of the next."""
    waiting_ids: list[Ids] = []  # Those of the rows that have been read, and are not yet part of a table.

    def load_batches() -> Batches:
        for batch, ids in _load_with_ids(spec, blocks):
            waiting_ids.append(ids)
            yield batch

    def load_tables() -> Iterator[tuple[pa.Table, Ids]]:
        for table in merge_small_tables(load_batches(), target.sizes.table_bytes):
            ids = np.concatenate(waiting_ids)
            waiting_ids[:] = [ids[table.num_rows :]]
            yield table, ids[: table.num_rows]

    return write_blocks(spec, target, load_tables())


def _load_with_ids(spec: BoundSpec, blocks: Iterable[Block]) -> Iterator[tuple[pa.RecordBatch, Ids]]:
    serializer, schema, checksum = spec.spec.serializer, _choose_stored_schema(spec), 0
    for block in blocks:
        # After a worker is lost, a block's pieces may come from two runs of one task. They must fit together.
        if block.piece and block.checksum != checksum:
            raise RerunMismatchError(
                "a task ran again after a worker was lost, and did not give the same batches of rows as before, "
                "so that rows could be lost. Run the job again"
            )
        checksum = block.checksum
        for data, ids in block.read():
            message = data if isinstance(serializer, ArrowSerializer) else data.to_pybytes()
            yield serializer.loads(message, schema), np.frombuffer(ids, np.int32)
