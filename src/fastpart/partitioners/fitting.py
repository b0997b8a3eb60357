"""Even range bounds, from an exact count of all rows.

No sample of a sensible size gives partitions within 1% of each other. So a sample only supplies candidate bounds, some
hundreds for each partition; the rows between each two are counted, and the best cuts are chosen among them.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.balance import cut_runs, least_limit
from fastpart._kernels.sampling import count_ids
from fastpart._kernels.spark_sql import SparkXxHash
from fastpart._kernels.threads import run_ranges
from fastpart.io.batches import gather
from fastpart.io.budget import Budget
from fastpart.io.sources import is_streamed, key_columns_of, key_tables
from fastpart.keys import RefusedKeyError, Types, read_keys
from fastpart.keys.buffers import to_numbers
from fastpart.keys.casts import check_intact
from fastpart.keys.errors import map_numbered
from fastpart.keys.names import Names
from fastpart.keys.schemes import Scheme
from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.key_tables import as_bounds_types, concat_keys, rank_table, take_rows

# Gives the keys afresh on each call, in tables of bounded size.
Pieces = Callable[[], Iterator[pa.Table]]

_SAMPLES_PER_PARTITION = 320  # A partition then ends up about 0.3% above the mean.
_LEAST_SAMPLES = 1 << 15
_TALLY_BELOW_STRIDE = 8  # Counting all repeated keys then costs less than a sample and a second pass.
_PIECE_ROWS = 1 << 21
_PIECE_BYTES = 64 << 20  # Also how much of a stream stays in memory.
_JITTER = Scheme("jitter", "bigint").bind(SparkXxHash(0))


def fit_bounds(
    keys: Any,
    by: Names | None,
    n: int,
    order: str,
    types: Types,
    budget: Budget,
    ranges_of: Callable[[pa.Table], Partitioner],
) -> Any:
    n = check_count(n, "the number of partitions")
    with _replayable(keys, by, types, budget) as (pieces, num_rows):
        if not num_rows:
            return next(pieces(), [])
        stride = max(num_rows // max(_SAMPLES_PER_PARTITION * n, _LEAST_SAMPLES), 1)
        has_repeats = False
        while True:
            candidates, counts = _sample(pieces, stride, order, has_repeats)
            # Hot keys use up the sample, so take a denser one until the other partitions have their share of it.
            share = _least_limit(counts, n)
            has_repeats = counts.sum() > 4 * len(counts) and _can_tally(candidates)
            if stride == 1 or share >= 0.75 * _SAMPLES_PER_PARTITION:
                break
            stride = int(stride * share / _SAMPLES_PER_PARTITION)
            stride = 1 if stride < (_TALLY_BELOW_STRIDE if has_repeats else 2) else stride
        if stride > 1:
            counts = _count(pieces, ranges_of(candidates))
            counts = counts if counts[-1] else counts[:-1]
    return take_rows(candidates, _cut(counts, min(n, len(counts)))[1:-1] - 1)


def _sample(pieces: Pieces, stride: int, order: str, has_repeats: bool) -> tuple[pa.Table, NDArray[np.int64]]:
    """Take one row out of each ``stride``, and return the distinct keys among those, in order, with their counts."""
    tables: list[pa.Table] = []
    counts: list[NDArray[np.int64]] = []
    start = merged = waiting = 0
    for piece in pieces():
        try:
            taken = (
                as_bounds_types(piece) if stride == 1 else take_rows(piece, _rows(start, len(piece), stride))
            )
        except RefusedKeyError as error:
            raise error.shifted(start) from None
        table, count = (
            _tally(taken) if has_repeats and _can_tally(taken) else (taken, np.ones(len(taken), np.int64))
        )
        tables.append(table)
        counts.append(count)
        start, waiting = start + len(piece), waiting + len(table)
        if waiting > max(_PIECE_ROWS // 2, 2 * merged):
            table, count = _merge(tables, counts, order)
            tables, counts, merged, waiting = [table], [count], len(table), 0
    return _merge(tables, counts, order)


def _rows(start: int, length: int, stride: int) -> NDArray[np.int64]:
    # The row depends on nothing but its place, so batching changes nothing; a fixed step would follow any cycle.
    strata = np.arange(start // stride, (start + length - 1) // stride + 1)
    rows = strata * stride + _JITTER.apply(read_keys((strata,))) % stride - start
    return rows[(rows >= 0) & (rows < length)]


def _can_tally(table: pa.Table) -> bool:
    """Tell whether pyarrow's idea of equal keys is Spark's."""
    type_, *others = table.schema.types
    return not others and (pa.types.is_integer(type_) or pa.types.is_temporal(type_) or type_ == pa.string())


def _tally(table: pa.Table) -> tuple[pa.Table, NDArray[np.int64]]:
    """Shrink the sort by counting repeats first."""
    check_intact(table.column(0), table.column_names[0], full=True)
    values, counts = table.column(0).value_counts().flatten()
    return pa.Table.from_arrays([values], table.column_names), to_numbers(counts)


def _merge(
    tables: list[pa.Table], counts: list[NDArray[np.int64]], order: str
) -> tuple[pa.Table, NDArray[np.int64]]:
    table = concat_keys(tables)
    rows, starts = rank_table(table, order)
    return take_rows(table, rows[starts]), np.add.reduceat(np.concatenate(counts)[rows], starts)


def _count(pieces: Pieces, ranges: Partitioner) -> NDArray[np.int64]:
    def count_rows(piece: pa.Table, rows_before: int, start: int, stop: int) -> NDArray[np.int64]:
        try:
            return count_ids(ranges.assign(piece[start:stop]), ranges.num_partitions)
        except RefusedKeyError as error:
            raise error.shifted(rows_before + start) from None

    counts, rows_before = np.zeros(ranges.num_partitions, np.int64), 0
    for piece in pieces():
        counts += sum(run_ranges(partial(count_rows, piece, rows_before), len(piece), 8 * len(counts)))
        rows_before += len(piece)
    return counts


def _totals(counts: NDArray[Any]) -> NDArray[np.float64]:
    return np.concatenate([[0.0], np.cumsum(counts)])


def _least_limit(counts: NDArray[np.int64], n: int) -> float:
    """Return the least size that ``n`` partitions can keep to, but for those that hold one key alone."""
    return least_limit(_totals(counts), n, 0, float(counts.sum()))


def _cut(counts: NDArray[np.int64], n: int, around_hot_keys: bool = True) -> NDArray[np.int64]:
    limit = _least_limit(counts, n)
    cuts = cut_runs(_totals(counts), _totals(np.minimum(counts, limit)), n, limit)
    hot = np.flatnonzero(counts[cuts[:-1]] > limit)
    if around_hot_keys and len(hot):
        # The run before a hot key may end in a small remainder, so even out each run by itself.
        for first, last in zip([0, *(hot + 1)], [*hot, n], strict=True):
            if last - first > 1:
                cuts[first : last + 1] = cuts[first] + _cut(
                    counts[cuts[first] : cuts[last]], last - first, False
                )
    return cuts


@contextmanager
def _replayable(keys: Any, by: Names | None, types: Types, budget: Budget) -> Iterator[tuple[Pieces, int]]:
    """Yield the keys as pieces, and their number. A long stream goes through a temporary file that has no name."""
    if by is None and not is_streamed(keys):
        table = key_columns_of(keys, types)
        yield (
            lambda: (table.slice(at, _PIECE_ROWS) for at in range(0, len(table) or 1, _PIECE_ROWS)),
            len(table),
        )
        return
    held = min(_PIECE_BYTES, budget.held)
    ends, num_rows = [], 0
    with tempfile.SpooledTemporaryFile(
        held, dir=None if budget.spill_dir is None else str(budget.spill_dir)
    ) as spool:
        tables = map_numbered(as_bounds_types, key_tables(keys, by, types))
        for piece in gather(tables, held // 4, join=concat_keys):
            with pa.ipc.new_stream(spool, piece.schema) as writer:
                writer.write_table(piece)
            ends.append(spool.tell())
            num_rows += len(piece)

        def replay() -> Iterator[pa.Table]:
            spool.seek(0)
            return (pa.ipc.open_stream(spool.read(end - spool.tell())).read_all() for end in ends)

        yield replay, num_rows
