"""Merges sorted streams into one."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import as_table
from fastpart._arrow.take import take_table
from fastpart.keys.names import SortColumn
from fastpart.shuffle.ordering import argsort_table

FAN_IN = 16  # The most that should be open at once.


def merge_streams(
    streams: Sequence[Iterable[pa.Table | pa.RecordBatch]], columns: Sequence[SortColumn]
) -> Iterator[pa.Table]:
    """Yield the rows in order, holding up to two parts of each stream. Of ties, an earlier stream's come first."""
    rests = {at: map(as_table, filter(len, stream)) for at, stream in enumerate(streams)}
    held: dict[int, pa.Table] = {}
    low = dict.fromkeys(rests, 0)
    while True:
        # Topping up all that run low lets each round pass on a fair share of what is held.
        for at in [at for at in rests if at not in held or len(held[at]) <= low[at]]:
            if (more := next(rests[at], None)) is None:
                del rests[at]
            else:
                held[at], low[at] = pa.concat_tables([held[at], more]) if at in held else more, len(more) // 2
        held = dict(sorted(held.items()))
        if len(held) < 2:
            yield from held.values()
            yield from (table for rest in rests.values() for table in rest)
            return
        pool, ends = pa.concat_tables(held.values()), np.cumsum(list(map(len, held.values())))
        rows = argsort_table(pool, columns)
        if rests:  # A row is final if it comes no later than the last that is held of each unfinished stream.
            is_last = np.zeros(len(rows), bool)
            is_last[[end - 1 for at, end in zip(held, ends, strict=True) if at in rests]] = True
            rows = rows[: is_last[rows].argmax() + 1]
        used = np.bincount(ends.searchsorted(rows, "right"), minlength=len(held)).tolist()
        held = {
            at: table.slice(count)
            for (at, table), count in zip(held.items(), used, strict=True)
            if count < len(table)
        }
        yield take_table(pool, rows)
