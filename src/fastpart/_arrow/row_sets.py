"""Sets of row positions in one file, at one bit a row."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.take import RowIndices, filter_rows
from fastpart.keys.buffers import from_numbers


class RowSet:
    """Some of a file's ``num_rows`` positions, such as those of its deleted rows. It pickles compressed."""

    def __init__(self, num_rows: int) -> None:
        self.num_rows = num_rows
        self._bits = np.zeros((num_rows + 7) // 8, np.uint8)

    def add(self, positions: RowIndices) -> None:
        """Positions may come in any order, and more than once. They must lie within the file."""
        np.bitwise_or.at(self._bits, positions >> 3, (1 << (positions & 7)).astype(np.uint8))

    def update(self, other: "RowSet") -> None:
        self._bits |= other._bits

    def mark(self, start: int, count: int) -> NDArray[np.bool_]:
        """Tell for each of ``count`` rows, from the position ``start``, whether it is in the set."""
        bits = np.unpackbits(self._bits[start // 8 : (start + count + 7) // 8], bitorder="little")
        return bits[start % 8 : start % 8 + count].view(np.bool_)

    def __len__(self) -> int:
        return int(np.bitwise_count(self._bits).sum())

    def __getstate__(self) -> dict[str, Any]:
        return {"num_rows": self.num_rows, "bits": zlib.compress(self._bits.data, level=1)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.num_rows = state["num_rows"]
        self._bits = np.frombuffer(bytearray(zlib.decompress(state["bits"])), np.uint8)


def drop_rows(batches: Iterable[pa.RecordBatch], dropped: RowSet, start: int = 0) -> Iterator[pa.RecordBatch]:
    """Yield a file's batches, which begin at the position ``start``, without the rows in a set."""
    for batch in batches:
        is_dropped = dropped.mark(start, len(batch))
        start += len(batch)
        if not is_dropped.any():
            yield batch
        elif not is_dropped.all():
            yield from filter_rows(batch, from_numbers(~is_dropped))
