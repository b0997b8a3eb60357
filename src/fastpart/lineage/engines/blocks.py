"""Shuffled rows as bytes, for engines that move them between processes."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, merge_small_tables
from fastpart.lineage.operators.exchange import map_side
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Ids, Routing
from fastpart.shuffle.serializers import align_buffer

# Fixed, so that a rerun on another worker combines the same rows, and rounds its float sums alike.
_DEAL_BYTES = 64 << 20


class SerializedBlock:
    """Serialized batches bound for a run of partitions, each with its rows' ids unless the run is of one."""

    def __init__(self) -> None:
        self.batches: list[tuple[Any, Ids | None]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.batches = [
            (data if isinstance(data, bytes) else align_buffer(data), ids) for data, ids in state["batches"]
        ]

    def __sizeof__(self) -> int:  # Dask places and spills by this.
        return 64 + sum(
            memoryview(data).nbytes + (0 if ids is None else ids.nbytes) for data, ids in self.batches
        )


class Route(NamedTuple):
    """Deals rows of partitions ``first`` to ``stop`` into blocks of ``width`` partitions."""

    sides: BoundSpec
    width: int
    first: int
    stop: int

    def deal_stream(self, partition: int, batches: Batches) -> list[SerializedBlock]:
        return self.deal(map_side(self.sides, partition, batches, _DEAL_BYTES))

    def deal(self, tables: Iterable[tuple[pa.Table, Ids]]) -> list[SerializedBlock]:
        blocks = [SerializedBlock() for _ in range(self.first, self.stop, self.width)]
        for table, ids in tables:
            routing = Routing((ids - self.first) // self.width, len(blocks))
            table, moved = routing.move_table(table), routing.move_numpy(ids) if self.width > 1 else None
            for block, (start, stop) in zip(blocks, pairwise(routing.bounds.tolist()), strict=True):
                for batch in table[start:stop].to_batches() if start < stop else ():
                    own = None if moved is None else moved[start : start + len(batch)].copy()
                    data = self.sides.spec.serializer.dumps(batch)
                    block.batches.append((data if isinstance(data, pa.Buffer) else bytes(data), own))
                    start += len(batch)
        return blocks


def load_blocks(sides: BoundSpec, blocks: Iterable[SerializedBlock]) -> Batches:
    return (
        sides.spec.serializer.loads(data, sides.block_schema) for each in blocks for data, _ in each.batches
    )


def deal_blocks(
    sides: BoundSpec, route: tuple[int, int, int], *blocks: SerializedBlock
) -> list[SerializedBlock]:
    ids = np.concatenate([np.zeros(0, np.int32), *(ids for each in blocks for _, ids in each.batches)])

    def tables() -> Iterator[tuple[pa.Table, Ids]]:
        start = 0
        for table in merge_small_tables(load_blocks(sides, blocks), _DEAL_BYTES):
            yield table, ids[start : (start := start + table.num_rows)]

    return Route(sides, *route).deal(tables())
