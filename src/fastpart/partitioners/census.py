"""Samples and counts the keys that ranges are fitted to. Every way of doing so gives the same counts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import merge_small_tables
from fastpart._kernels.aggregate.combine import group_rows
from fastpart._kernels.rules.sampling import ascends, count_ids, jitter, tally_ascending
from fastpart._kernels.rules.spark_sql import SparkXxHash
from fastpart._runtime.budget import Budget
from fastpart._runtime.spill_files import Extent, SpillFile, SpillFolder
from fastpart._runtime.threads import run_ranges
from fastpart.errors import RefusedKeyError
from fastpart.io.scan.opening import is_streamed, iter_key_tables, read_key_columns
from fastpart.keys import Types, read_keys
from fastpart.keys.buffers import from_numbers, to_numbers
from fastpart.keys.casts import check_intact
from fastpart.keys.names import Names
from fastpart.keys.order import has_codes, order_columns, plain_integers, rank_rows
from fastpart.keys.packing import packed_keys
from fastpart.keys.row_numbers import map_numbered
from fastpart.keys.schemes import Scheme
from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.bounds import bounds_type
from fastpart.partitioners.key_tables import as_bounds_types, concat_keys, rank_table, take_rows

# Gives the keys afresh on each call, in tables of bounded size.
Pieces = Callable[[], Iterator[pa.Table]]

Counts = NDArray[np.int64]
RangesOf = Callable[[pa.Table], Partitioner]

_PIECE_ROWS = 1 << 21
_PIECE_BYTES = 64 << 20  # Also how much of a stream stays in memory.
_JITTER = Scheme("jitter", "bigint").bind(SparkXxHash(0))
_SIGN = np.uint64(1 << 63)
_CODED_ROW_BYTES, _MIN_TASK_ROWS = 32, 1 << 17


class Census:
    """Of keys of any type and number."""

    def __init__(self, pieces: Pieces, num_rows: int, order: str, ranges_of: RangesOf) -> None:
        self.num_rows, self.can_tally = num_rows, False
        self._pieces, self._order, self._ranges_of = pieces, order, ranges_of

    def no_keys(self) -> Any:
        return next(self._pieces(), [])

    def sample(self, stride: int, has_repeats: bool) -> Counts:
        """Make candidates of the distinct keys among one row in each ``stride``. Return how often each was drawn."""
        self._candidates, counts = _sample(self._pieces, stride, self._order, has_repeats)
        self.can_tally = _can_tally(self._candidates)
        return counts

    def count(self) -> Counts:
        """Return the rows up to each candidate from the one before, and then those past the last."""
        return _count(self._pieces, self._ranges_of(self._candidates))

    def candidates(self, places: Counts) -> pa.Table:
        return take_rows(self._candidates, places)

    def find_next_keys(self, bounds: pa.Table) -> pa.Table:
        """Return the least key above each of these. They ascend, and the last is below some key."""
        ranges = self._ranges_of(bounds)

        def least_of_each_range(keys: pa.Table) -> pa.Table:
            rows, _ = rank_table(keys, self._order)
            ids = ranges.assign(keys)[rows]
            return take_rows(keys, rows[np.diff(ids, prepend=0) > 0])

        return least_of_each_range(concat_keys([least_of_each_range(piece) for piece in self._pieces()]))


class _NumberCensus(Census):
    """Of keys in memory that a number a row stands for. A candidate is known by its first row that was drawn."""

    def __init__(self, table: pa.Table, numbers: Counts, order: str, ranges_of: RangesOf) -> None:
        super().__init__(partial(_slices, table), len(table), order, ranges_of)
        self.can_tally = _can_tally(as_bounds_types(table.slice(0, 0)))
        self._table, self._numbers = table, numbers
        # Of equal floats, which are not all the same, it matters which is drawn.
        self._is_sorted = not pa.types.is_floating(table.schema.types[0]) and ascends(numbers)

    def sample(self, stride: int, has_repeats: bool) -> Counts:
        if self._is_sorted:
            self._ends, counts = tally_ascending(self._numbers, _rows(0, self.num_rows, stride))
            return counts
        rows = None if stride == 1 else _rows(0, self.num_rows, stride)
        drawn = self._numbers if rows is None else self._numbers[rows]

        def tally(start: int, stop: int) -> tuple[Counts, Counts]:
            ids, firsts = group_rows(drawn[start:stop].view(np.uint64), [0, stop - start])
            return firsts + start, count_ids(ids, len(firsts))

        if has_repeats or len(drawn) <= _MIN_TASK_ROWS:
            firsts, counts = map(
                np.concatenate, zip(*run_ranges(tally, len(drawn), 2 * _MIN_TASK_ROWS), strict=True)
            )
        else:
            firsts, counts = np.arange(len(drawn)), np.ones(len(drawn), np.int64)
        ranked, starts = rank_rows(drawn[firsts].view(np.uint64) ^ _SIGN)
        firsts = firsts[ranked[starts]]
        self._firsts = firsts if rows is None else rows[firsts]
        return np.add.reduceat(counts[ranked], starts)

    def count(self) -> Counts:
        if self._is_sorted:
            return np.diff(self._ends, prepend=0, append=self.num_rows)
        numbers, bounds = (
            pa.Table.from_arrays([from_numbers(each)], [""])
            for each in (self._numbers, self._numbers[self._firsts])
        )
        return _count(partial(_slices, numbers), self._ranges_of(bounds))

    def candidates(self, places: Counts) -> pa.Table:
        return take_rows(self._table, self._ends[places] - 1 if self._is_sorted else self._firsts[places])


@contextmanager
def census_of(
    keys: Any, by: Names | None, order: str, types: Types, budget: Budget, ranges_of: RangesOf
) -> Iterator[Census]:
    """A long stream goes through a temporary file that has no name."""
    if by is None and not is_streamed(keys):
        table = read_key_columns(keys, types)
        numbers = _as_numbers(table, order) if 0 < len(table) * _CODED_ROW_BYTES <= budget.held else None
        if numbers is None:
            yield Census(partial(_slices, table), len(table), order, ranges_of)
        else:
            yield _NumberCensus(table, numbers, order, ranges_of)
        return
    max_held_bytes = min(_PIECE_BYTES, budget.held)
    held: list[pa.Table] = []
    held_bytes = num_rows = 0
    spilled: list[tuple[SpillFile, Extent]] = []
    with SpillFolder(budget.spill_dir) as folder:
        file = None
        tables = map_numbered(as_bounds_types, iter_key_tables(keys, by, types))
        for table in merge_small_tables(tables, max_held_bytes // 4, join=concat_keys):
            num_rows += len(table)
            held_bytes += table.get_total_buffer_size()
            if held_bytes <= max_held_bytes:
                held.append(table)
            else:
                file = file or folder.create_file()
                spilled.append((file, file.write_table(table)))

        def replay() -> Iterator[pa.Table]:
            yield from held
            yield from (file.read_table(extent) for file, extent in spilled)

        yield Census(replay, num_rows, order, ranges_of)


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    return (table.slice(at, _PIECE_ROWS) for at in range(0, len(table) or 1, _PIECE_ROWS))


def _as_numbers(table: pa.Table, order: str) -> Counts | None:
    """Return signed numbers that order as the keys do, if that is quick and no key is refused."""
    kinds, has_nulls = table.schema.types, any(each.null_count for each in table.columns)
    if any(kind != bounds_type(kind) for kind in kinds) or (
        order == "jvm" and (has_nulls or pa.string() in kinds)
    ):
        return None
    if len(kinds) == 1 and not has_nulls and (plain := plain_integers(table.column(0))) is not None:
        return plain.astype(np.int64, copy=False)
    codes: Any = packed_keys(table)
    if codes is None and not has_nulls and has_codes(columns := read_keys((table,))):
        with suppress(RefusedKeyError):
            codes = order_columns(columns, order)
    if codes is not None:
        codes ^= _SIGN
    return None if codes is None else codes.view(np.int64)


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
    if stride == 1 or not len(strata):
        return strata - start
    jitter(rows := _JITTER.apply(read_keys((strata,))), -(start % stride), stride)
    return rows[int(rows[0] < 0) : len(rows) - int(rows[-1] >= length)]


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
