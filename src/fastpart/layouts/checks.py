"""Checks that a file's rows are in the bucket and the order that its table claims."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._kernels.memory import pooled
from fastpart.io.batches import Batches
from fastpart.io.paths import Location
from fastpart.keys import order_keys
from fastpart.keys.order import plain_integers
from fastpart.partitioners import Partitioner


class BrokenTableError(ValueError):
    """A file's rows are not in the bucket, or the order, that its table claims."""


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
class Claim:
    """What a table says of each of its files."""

    partitioner: Partitioner
    keys: tuple[str, ...]
    order: tuple[str, ...]
    types: Any = None

    def checked(self, batches: Iterable[pa.RecordBatch], file: Location, bucket: int) -> Batches:
        """Pass a file's rows on, unless they belie it."""
        order, count = OrderCheck(self.order), self.partitioner.num_partitions
        for batch in batches:
            fault = None
            if self.keys and batch.num_rows:
                ids = self.partitioner.assign(
                    batch.select(self.keys), types=self.types, out=pooled(batch.num_rows, np.int32)
                )
                if (wrong := ids != (bucket if bucket < count else -1)).any():
                    fault = f"is bucket {bucket} of {count}, but holds a key of bucket {ids[wrong.argmax()]}"
            if self.order and batch.num_rows and order.first_fall(batch) is not None:
                fault = fault or f"is not sorted by {', '.join(self.order)}"
            if fault:
                raise BrokenTableError(
                    f"{file} {fault}; `fastpart verify` checks the whole table, and may tell why"
                )
            yield batch
