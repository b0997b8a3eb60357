"""Shuffled rows as bytes, for engines that move them between processes."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, merge_small_tables
from fastpart.lineage.operators.exchange import run_map_side
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Ids, Routing
from fastpart.shuffle.serializers import align_buffer

# Fixed, so that a rerun on another worker combines the same rows, and rounds its float sums alike.
_MAP_TABLE_BYTES = 64 << 20
_EMPTY_BLOCK_BYTES = 64  # About what the object itself takes.


class SerializedBlock:
    """Serialized batches bound for a run of partitions, each with its rows' ids unless the run is of one."""

    def __init__(self) -> None:
        self.batches: list[tuple[Any, Ids | None]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.batches = [
            (data if isinstance(data, bytes) else align_buffer(data), ids) for data, ids in state["batches"]
        ]

    def __sizeof__(self) -> int:  # Dask places and spills by this.
        return _EMPTY_BLOCK_BYTES + sum(
            memoryview(data).nbytes + (0 if ids is None else ids.nbytes) for data, ids in self.batches
        )


class BlockRange(NamedTuple):
    """Partitions ``first`` to ``stop``, in blocks of ``width`` partitions."""

    first: int
    stop: int
    width: int


def write_blocks(
    spec: BoundSpec, target: BlockRange, partition: int, batches: Batches
) -> list[SerializedBlock]:
    """Run the map side on a source partition, and return its blocks for the first round."""
    return _split_into_blocks(spec, target, run_map_side(spec, partition, batches, _MAP_TABLE_BYTES))


def load_blocks(spec: BoundSpec, blocks: Iterable[SerializedBlock]) -> Batches:
    for block in blocks:
        for data, _ in block.batches:
            yield spec.spec.serializer.loads(data, spec.block_schema)


def split_blocks(
    spec: BoundSpec, first: int, stop: int, width: int, *blocks: SerializedBlock
) -> list[SerializedBlock]:
    """Join the blocks of one round, and split their rows into the narrower blocks of the next."""
    ids = np.concatenate([np.zeros(0, np.int32), *(ids for block in blocks for _, ids in block.batches)])

    def load_tables() -> Iterator[tuple[pa.Table, Ids]]:
        start = 0
        for table in merge_small_tables(load_blocks(spec, blocks), _MAP_TABLE_BYTES):
            yield table, ids[start : start + table.num_rows]
            start += table.num_rows

    return _split_into_blocks(spec, BlockRange(first, stop, width), load_tables())


def _split_into_blocks(
    spec: BoundSpec, target: BlockRange, tables: Iterable[tuple[pa.Table, Ids]]
) -> list[SerializedBlock]:
    blocks = [SerializedBlock() for _ in range(target.first, target.stop, target.width)]
    for table, ids in tables:
        routing = Routing((ids - target.first) // target.width, len(blocks))
        moved_rows = routing.move_table(table)
        moved_ids = routing.move_numpy(ids) if target.width > 1 else None
        for block, (start, stop) in zip(blocks, pairwise(routing.bounds.tolist()), strict=True):
            if start == stop:
                continue
            for batch in moved_rows[start:stop].to_batches():
                batch_ids = None if moved_ids is None else moved_ids[start : start + len(batch)].copy()
                data = spec.spec.serializer.dumps(batch)
                block.batches.append((data if isinstance(data, pa.Buffer) else bytes(data), batch_ids))
                start += len(batch)
    return blocks
