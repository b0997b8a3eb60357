"""Merges sorted streams into one."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import as_table
from fastpart._arrow.take import take_table
from fastpart.keys.names import SortColumn
from fastpart.shuffle.ordering import argsort_table

FAN_IN = 16  # The most streams that a caller should merge at once, since each one buffers rows.


class _Input:
    """One sorted stream, and the rows that have been read from it but not yet merged."""

    def __init__(self, stream: Iterable[pa.Table | pa.RecordBatch]) -> None:
        self.unread = map(as_table, filter(len, stream))
        self.is_exhausted = False
        self.buffered: pa.Table | None = None
        self._refill_at_rows = 0

    def refill(self) -> None:
        """Read the next table once half of the last one is merged, so that each round can emit many rows."""
        if self.is_exhausted or (self.buffered is not None and len(self.buffered) > self._refill_at_rows):
            return
        table = next(self.unread, None)
        if table is None:
            self.is_exhausted = True
            return
        self.buffered = table if self.buffered is None else pa.concat_tables([self.buffered, table])
        self._refill_at_rows = len(table) // 2

    def drop_rows(self, count: int) -> None:
        assert self.buffered is not None
        self.buffered = self.buffered.slice(count) if count < len(self.buffered) else None


def merge_streams(
    streams: Sequence[Iterable[pa.Table | pa.RecordBatch]], columns: Sequence[SortColumn]
) -> Iterator[pa.Table]:
    """Yield the rows in order, holding up to two tables of each stream. In a tie, the earlier stream comes first."""
    inputs = [_Input(stream) for stream in streams]
    while True:
        for source in inputs:
            source.refill()
        inputs = [source for source in inputs if source.buffered is not None]
        if len(inputs) < 2:
            break
        yield _merge_buffered_rows(inputs, columns)
    for source in inputs:
        yield source.buffered
        yield from source.unread


def _merge_buffered_rows(inputs: list[_Input], columns: Sequence[SortColumn]) -> pa.Table:
    """Remove the buffered rows that no unread row can precede, and return them in order."""
    tables: list[pa.Table] = [source.buffered for source in inputs]
    candidates = pa.concat_tables(tables)
    ends = np.cumsum([len(table) for table in tables])
    rows = argsort_table(candidates, columns)
    # An unread row may come right after the last buffered row of its stream, so stop at the first such row.
    last_rows = [end - 1 for source, end in zip(inputs, ends, strict=True) if not source.is_exhausted]
    if last_rows:
        is_last = np.zeros(len(rows), bool)
        is_last[last_rows] = True
        rows = rows[: is_last[rows].argmax() + 1]
    merged_counts = np.bincount(ends.searchsorted(rows, "right"), minlength=len(inputs))
    for source, count in zip(inputs, merged_counts.tolist(), strict=True):
        source.drop_rows(count)
    if merged_counts.max() == len(rows):  # They are one stream's, as when the streams' keys do not overlap.
        return tables[merged_counts.argmax()][: len(rows)]
    return take_table(candidates, rows)
