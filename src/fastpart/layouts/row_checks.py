"""Checks that a file's rows are in the bucket and the order that its table claims."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches
from fastpart._kernels.core.memory import pooled
from fastpart._kernels.order.sort import run_heads
from fastpart.errors import BrokenTableError
from fastpart.io.storage.location import Location
from fastpart.keys import order_keys
from fastpart.keys.buffers import from_numbers
from fastpart.keys.order import plain_integers
from fastpart.partitioners import Partitioner


class OrderCheck:
    """Follows one file's batches."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = list(columns)
        self._last: pa.RecordBatch | None = None

    def first_fall(self, batch: pa.RecordBatch) -> int | None:
        """Return the first row that Spark orders before the row above it."""
        rows = batch.select(self._columns)
        last, self._last = self._last, rows.slice(rows.num_rows - 1)
        if last is not None and _first_fall(pa.Table.from_batches([last, rows.slice(0, 1)])):
            return 0
        return _first_fall(rows)


def _first_fall(rows: pa.RecordBatch | pa.Table) -> int | None:
    keys = order_keys(*rows.columns) if (plain := plain_integers(*rows.columns)) is None else plain
    if not isinstance(keys, np.ndarray):
        falls = pc.less(keys[1:], keys[:-1])
        return pc.indices_nonzero(falls)[0].as_py() + 1 if falls.true_count else None
    falls = keys[1:] < keys[:-1]
    return int(falls.argmax()) + 1 if falls.any() else None


@dataclass(frozen=True)
class BucketSpec:
    """What a table says of each of its files."""

    partitioner: Partitioner
    keys: tuple[str, ...]
    order: tuple[str, ...]
    types: Any = None

    def within(self, names: Sequence[str]) -> "BucketSpec":
        """What is not read is not relied on."""
        keys, order = (
            self.keys * set(self.keys).issubset(names),
            tuple(takewhile(names.__contains__, self.order)),
        )
        return BucketSpec(self.partitioner, keys, order, self.types)

    def checked(self, batches: Iterable[pa.RecordBatch], file: Location, bucket: int) -> Batches:
        """Pass a file's rows on, unless they belie it."""
        order, count = OrderCheck(self.order), self.partitioner.num_partitions
        for batch in batches:
            fault, rows = None, self._without_repeats(batch)
            if self.keys and len(rows):
                ids = self.partitioner.assign(
                    rows.select(self.keys), types=self.types, out=pooled(len(rows), np.int32)
                )
                if (wrong := ids != (bucket if bucket < count else -1)).any():
                    fault = f"is bucket {bucket} of {count}, but holds a key of bucket {ids[wrong.argmax()]}"
            if self.order and len(rows) and order.first_fall(rows) is not None:
                fault = fault or f"is not sorted by {', '.join(self.order)}"
            if fault:
                raise BrokenTableError(
                    f"{file} {fault}; `fastpart verify` checks the whole table, and may tell why"
                )
            yield batch

    def _without_repeats(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """If a lone key is also the order, one row of each run of equal keys tells as much as all."""
        if len(self.keys) == 1 and self.order == self.keys:
            column = batch.column(self.keys[0])
            if (plain := plain_integers(column)) is not None:
                return pa.RecordBatch.from_arrays(
                    [from_numbers(run_heads(plain), None, column.type)], self.keys
                )
        return batch
