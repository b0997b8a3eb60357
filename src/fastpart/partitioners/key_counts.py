"""Samples and counts the keys that ranges are fitted to. Both counters give the same counts for the same keys."""

import logging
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
from fastpart.keys.order import has_codes, order_columns, rank_rows
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.keys.schemes import Scheme
from fastpart.keys.sort_keys import try_integer_keys
from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.bounds import bounds_type
from fastpart.partitioners.key_tables import as_bounds_types, concat_keys, rank_table, take_rows

logger = logging.getLogger(__name__)

# Each call reads the keys again from the start, in tables of bounded size.
ReadBatches = Callable[[], Iterator[pa.Table]]

Counts = NDArray[np.int64]
BuildRanges = Callable[[pa.Table], Partitioner]  # Builds the range partitioner that has these bounds.

_BATCH_ROWS = 1 << 21  # Keys in memory are read in slices of this size, which bounds the temporary arrays.
_MAX_HELD_BYTES = 64 << 20  # How much of a stream stays in memory. The rest is spilled.
_WORKING_BYTES_PER_ROW = 32  # The working memory that `_NumberKeyCounter` needs for each row.
_MIN_TASK_ROWS = 1 << 17  # Fewer rows are not worth another thread.
_JITTER = Scheme("jitter", "bigint").bind(SparkXxHash(0))  # Chooses the sampled row within each stratum.
_SIGN_BIT = np.uint64(1 << 63)  # Flipping it converts between signed and unsigned order.


class KeyCounter:
    """Samples and counts keys of any type, however many there are.

    It holds a way to read the keys, and the candidate bounds from the last call of `sample`. `count` and `take_candidates`
    refer to those, so call `sample` first. A failed call leaves the earlier candidates in place.

    Attributes:
        num_rows: The number of keys.
        can_tally: Whether repeated keys can be counted by hashing, which is quicker than sorting them.
    """

    def __init__(
        self, read_batches: ReadBatches, num_rows: int, order: str, build_ranges: BuildRanges
    ) -> None:
        self.num_rows = num_rows
        self.can_tally = False
        self._read_batches = read_batches
        self._order = order
        self._build_ranges = build_ranges

    def get_empty_bounds(self) -> Any:
        """Return the bounds for a source without rows: an empty table of the keys' types, if those are known."""
        return next(self._read_batches(), [])

    def sample(self, stride: int, has_repeats: bool) -> Counts:
        """Draw one row in each ``stride``, and keep the distinct keys as candidates. Return each one's count."""
        self._candidates, counts = _sample_keys(self._read_batches, stride, self._order, has_repeats)
        self.can_tally = _can_tally(self._candidates)
        return counts

    def count(self) -> Counts:
        """Count all rows in the range that each candidate ends, and then the rows above the last candidate."""
        return _count_by_range(self._read_batches, self._build_ranges(self._candidates))

    def take_candidates(self, positions: Counts) -> pa.Table:
        """Return the candidates at some positions in their ascending order."""
        return take_rows(self._candidates, positions)

    def find_next_keys(self, bounds: pa.Table) -> pa.Table:
        """Return the least key above each bound. The bounds must ascend, and the last must be below some key."""
        ranges = self._build_ranges(bounds)

        def take_least_of_each_range(keys: pa.Table) -> pa.Table:
            rows, _ = rank_table(keys, self._order)
            ids = ranges.assign(keys)[rows]
            return take_rows(keys, rows[np.diff(ids, prepend=0) > 0])

        return take_least_of_each_range(
            concat_keys([take_least_of_each_range(batch) for batch in self._read_batches()])
        )


class _NumberKeyCounter(KeyCounter):
    """A quicker counter for keys in memory, when one int64 for each row orders as the keys do.

    It holds row numbers in place of the candidates' values: the first sampled row of each (``_first_rows``), or, if the
    keys are sorted, where each one's run of equal keys ends (``_run_ends``).
    """

    def __init__(self, table: pa.Table, numbers: Counts, order: str, build_ranges: BuildRanges) -> None:
        super().__init__(partial(_iter_slices, table), len(table), order, build_ranges)
        self.can_tally = _can_tally(as_bounds_types(table.slice(0, 0)))
        self._table, self._numbers = table, numbers
        # Floats may be equal and yet differ, as 0.0 and -0.0 do, so it matters which row of a run is taken.
        self._is_sorted = not pa.types.is_floating(table.schema.types[0]) and ascends(numbers)

    def sample(self, stride: int, has_repeats: bool) -> Counts:
        if self._is_sorted:
            self._run_ends, counts = tally_ascending(self._numbers, _choose_rows(0, self.num_rows, stride))
            return counts
        rows = None if stride == 1 else _choose_rows(0, self.num_rows, stride)
        drawn = self._numbers if rows is None else self._numbers[rows]

        def tally(start: int, stop: int) -> tuple[Counts, Counts]:
            ids, first_rows = group_rows(drawn[start:stop].view(np.uint64), [0, stop - start])
            return first_rows + start, count_ids(ids, len(first_rows))

        if has_repeats or len(drawn) <= _MIN_TASK_ROWS:
            tallies = run_ranges(tally, len(drawn), 2 * _MIN_TASK_ROWS)
            first_rows = np.concatenate([task_firsts for task_firsts, _ in tallies])
            counts = np.concatenate([task_counts for _, task_counts in tallies])
        else:
            first_rows, counts = np.arange(len(drawn)), np.ones(len(drawn), np.int64)
        ranked, starts = rank_rows(drawn[first_rows].view(np.uint64) ^ _SIGN_BIT)
        first_rows = first_rows[ranked[starts]]
        self._first_rows = first_rows if rows is None else rows[first_rows]
        return np.add.reduceat(counts[ranked], starts)

    def count(self) -> Counts:
        if self._is_sorted:
            return np.diff(self._run_ends, prepend=0, append=self.num_rows)
        numbers = pa.Table.from_arrays([from_numbers(self._numbers)], [""])
        bounds = pa.Table.from_arrays([from_numbers(self._numbers[self._first_rows])], [""])
        return _count_by_range(partial(_iter_slices, numbers), self._build_ranges(bounds))

    def take_candidates(self, positions: Counts) -> pa.Table:
        rows = self._run_ends[positions] - 1 if self._is_sorted else self._first_rows[positions]
        return take_rows(self._table, rows)


@contextmanager
def open_key_counter(
    keys: Any, by: Names | None, order: str, types: Types, budget: Budget, build_ranges: BuildRanges
) -> Iterator[KeyCounter]:
    """Return a counter for the keys. A long stream is spilled to a temporary file, which closing the context frees."""
    if by is None and not is_streamed(keys):
        table = read_key_columns(keys, types)
        numbers = None
        if 0 < len(table) * _WORKING_BYTES_PER_ROW <= budget.spill_threshold_bytes:
            numbers = _encode_as_numbers(table, order)
        if numbers is None:
            yield KeyCounter(partial(_iter_slices, table), len(table), order, build_ranges)
        else:
            yield _NumberKeyCounter(table, numbers, order, build_ranges)
        return
    max_held_bytes = min(_MAX_HELD_BYTES, budget.spill_threshold_bytes)
    held: list[pa.Table] = []
    held_bytes = num_rows = 0
    spilled: list[tuple[SpillFile, Extent]] = []
    with SpillFolder(budget.spill_dir) as folder:
        file = None
        tables = map_with_row_offsets(as_bounds_types, iter_key_tables(keys, by, types))
        for table in merge_small_tables(tables, max_held_bytes // 4, join=concat_keys):
            num_rows += len(table)
            held_bytes += table.get_total_buffer_size()
            if held_bytes <= max_held_bytes:
                held.append(table)
            else:
                file = file or folder.create_file()
                spilled.append((file, file.write_table(table)))
        if spilled:
            logger.debug(
                "spilled %d batches of keys, because the keys exceed %d bytes", len(spilled), max_held_bytes
            )

        def replay() -> Iterator[pa.Table]:
            yield from held
            yield from (file.read_table(extent) for file, extent in spilled)

        yield KeyCounter(replay, num_rows, order, build_ranges)


def _iter_slices(table: pa.Table) -> Iterator[pa.Table]:
    """Return at least one slice, so that an empty table still gives its types."""
    return (table.slice(start, _BATCH_ROWS) for start in range(0, len(table) or 1, _BATCH_ROWS))


def _encode_as_numbers(table: pa.Table, order: str) -> Counts | None:
    """Return signed numbers that order as the keys do, if that is quick and no key is refused."""
    key_types = table.schema.types
    has_nulls = any(column.null_count for column in table.columns)
    if any(type_ != bounds_type(type_) for type_ in key_types):
        return None
    if order == "jvm" and (has_nulls or pa.string() in key_types):
        return None
    codes: Any = try_integer_keys(table, allow_signed=True)
    if codes is not None and codes.dtype != np.uint64:
        return codes.astype(np.int64, copy=False)
    if codes is None and not has_nulls:
        columns = read_keys((table,))
        if has_codes(columns):
            with suppress(RefusedKeyError):
                codes = order_columns(columns, order)
    if codes is None:
        return None
    codes ^= _SIGN_BIT
    return codes.view(np.int64)


def _sample_keys(
    read_batches: ReadBatches, stride: int, order: str, has_repeats: bool
) -> tuple[pa.Table, NDArray[np.int64]]:
    """Take one row out of each ``stride``, and return the distinct keys among those, in order, with their counts."""
    tables: list[pa.Table] = []
    counts: list[NDArray[np.int64]] = []
    start = num_merged = num_unmerged = 0
    for batch in read_batches():
        try:
            if stride == 1:
                taken = as_bounds_types(batch)
            else:
                taken = take_rows(batch, _choose_rows(start, len(batch), stride))
        except RefusedKeyError as error:
            raise error.shifted(start) from None
        if has_repeats and _can_tally(taken):
            table, count = _tally_keys(taken)
        else:
            table, count = taken, np.ones(len(taken), np.int64)
        tables.append(table)
        counts.append(count)
        start += len(batch)
        num_unmerged += len(table)
        # Merge only once the sample has grown severalfold, so that no key is sorted many times.
        if num_unmerged > max(_BATCH_ROWS // 2, 2 * num_merged):
            table, count = _merge_samples(tables, counts, order)
            tables, counts = [table], [count]
            num_merged, num_unmerged = len(table), 0
    return _merge_samples(tables, counts, order)


def _choose_rows(start: int, length: int, stride: int) -> NDArray[np.int64]:
    """Return the sampled rows of a batch that begins at row ``start``: one from each stratum of ``stride`` rows.

    A hash of the stratum's number chooses the row, so the sample does not depend on how the rows are batched. A fixed
    step would be biased by keys that repeat in a cycle.
    """
    strata = np.arange(start // stride, (start + length - 1) // stride + 1)
    if stride == 1 or not len(strata):
        return strata - start
    rows = _JITTER.apply(read_keys((strata,)))
    jitter(rows, -(start % stride), stride)
    # The first and last strata may reach into the neighbouring batches, and their rows may lie there.
    first = 1 if rows[0] < 0 else 0
    stop = len(rows) - 1 if rows[-1] >= length else len(rows)
    return rows[first:stop]


def _can_tally(table: pa.Table) -> bool:
    """Tell whether pyarrow's ``value_counts`` finds the same keys equal as Spark does."""
    type_, *others = table.schema.types
    return not others and (pa.types.is_integer(type_) or pa.types.is_temporal(type_) or type_ == pa.string())


def _tally_keys(table: pa.Table) -> tuple[pa.Table, NDArray[np.int64]]:
    """Shrink the sort by counting repeats first."""
    check_intact(table.column(0), table.column_names[0], full=True)
    values, counts = table.column(0).value_counts().flatten()
    return pa.Table.from_arrays([values], table.column_names), to_numbers(counts)


def _merge_samples(
    tables: list[pa.Table], counts: list[NDArray[np.int64]], order: str
) -> tuple[pa.Table, NDArray[np.int64]]:
    """Return the distinct keys of several samples, in order, with the sums of their counts."""
    table = concat_keys(tables)
    rows, starts = rank_table(table, order)
    return take_rows(table, rows[starts]), np.add.reduceat(np.concatenate(counts)[rows], starts)


def _count_by_range(read_batches: ReadBatches, ranges: Partitioner) -> NDArray[np.int64]:
    """Return how many rows fall in each range."""

    def count_rows(batch: pa.Table, rows_before: int, start: int, stop: int) -> NDArray[np.int64]:
        try:
            return count_ids(ranges.assign(batch[start:stop]), ranges.num_partitions)
        except RefusedKeyError as error:
            raise error.shifted(rows_before + start) from None

    counts, rows_before = np.zeros(ranges.num_partitions, np.int64), 0
    for batch in read_batches():
        counts += sum(run_ranges(partial(count_rows, batch, rows_before), len(batch), 8 * len(counts)))
        rows_before += len(batch)
    return counts
