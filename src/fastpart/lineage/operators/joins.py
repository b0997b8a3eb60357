"""A sort-merge join of two streams, by Spark SQL's equality. It holds a few batches, and one key's rows of the right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, drain_into_table, estimate_bytes, slice_by_bytes
from fastpart._arrow.take import RowIndices, take_table, to_mask
from fastpart._kernels.order.sort import match_sorted
from fastpart._runtime.budget import Budget
from fastpart.keys.names import SortColumn
from fastpart.keys.order import rank_rows, view_as_integers
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.lineage.operators.base import MAX_SMALL_JOB_BYTES, PartitionedTable, Step
from fastpart.lineage.operators.exchange import close_all
from fastpart.lineage.operators.join_schemas import FILTERING_JOINS, JoinSide, JoinType
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.within_partition import shuffle_within_partition

_WORKING_BYTES_PER_ROW = 48  # A row's key code, and its indices in the match.
_NO_MATCH = -1  # In place of a row of the right: the result has nulls there.
_SIGN_BIT = np.int64(-1 << 63)


class _CodedRows(NamedTuple):
    """Sorted rows, each with an integer that rises with its key and is equal, on both sides, where the key is."""

    rows: pa.Table
    codes: NDArray[np.int64]


class _Window:
    """Holds the rows of one side that have been read and not yet joined. After a failure it is dropped."""

    def __init__(self, side: JoinSide, batches: Batches, budget: Budget) -> None:
        self._side, self._min_read_bytes = side, budget.join_step_bytes
        self._slices = _slice_batches(batches, side.schema, budget.join_window_bytes)
        self.rows = pa.Table.from_batches([], side.schema)
        self.is_at_end = False

    def extend(self) -> None:
        """Read at least as much as is held, so that a long run of one key is not compared over and over."""
        tables = [self.rows] if self.rows.num_rows else []
        bytes_to_read = max(_estimate_working_bytes(self.rows), self._min_read_bytes, 1)
        while bytes_to_read > 0:
            table = next(self._slices, None)
            if table is None:
                self.is_at_end = True
                break
            if not self._side.keeps_unmatched:
                table = _drop_null_keys(table, self._side.keys)
            tables.append(table)
            bytes_to_read -= _estimate_working_bytes(table)
        self.rows = drain_into_table(tables or [self.rows])


@dataclass(frozen=True)
class Join(Step):
    """Rows come in key order, then in the left's order, then in the right's, however the streams are batched."""

    left: JoinSide
    right: JoinSide
    schema: pa.Schema
    how: JoinType

    reads_inputs_together = True
    matches_by_key = True

    @property
    def num_sorts(self) -> int:
        return sum(side.sort is not None for side in (self.left, self.right))

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        streams = [
            batches if side.sort is None else shuffle_within_partition(side.sort, batches, budget)
            for side, batches in zip((self.left, self.right), inputs, strict=True)
        ]
        try:
            yield from self._join_sorted(streams, budget)
        finally:
            close_all(streams)

    @property
    def supports_small_jobs(self) -> bool:
        return True

    def run_on_all(
        self, inputs: Sequence[PartitionedTable], schema: pa.Schema, budget: Budget
    ) -> PartitionedTable | None:
        """Join all rows as one partition. The caller partitions the result by its keys."""
        streams = []
        for side, table in zip((self.left, self.right), inputs, strict=True):
            order = argsort_table(table.rows, list(map(SortColumn, side.keys)))
            streams.append(iter(take_table(table.rows, order).to_batches()))
        batches = []
        bytes_left = min(MAX_SMALL_JOB_BYTES, budget.spill_threshold_bytes // 2)
        for batch in self._join_sorted(streams, budget):
            batches.append(batch)
            bytes_left -= estimate_bytes(batch)
            if bytes_left < 0:
                return None
        return PartitionedTable.concat([pa.Table.from_batches(batches, schema)])

    def _join_sorted(self, streams: Sequence[Batches], budget: Budget) -> Batches:
        """Join two streams that are in the order of their keys."""
        left_batches, right_batches = streams
        left, right = _Window(self.left, left_batches, budget), _Window(self.right, right_batches, budget)
        left.extend()
        right.extend()
        while True:
            left_codes, right_codes = self._encode_keys(left.rows, right.rows)
            # A left row is ready once the right has passed its key. The last waits, to show which key comes next.
            num_left = len(left_codes) if left.is_at_end else len(left_codes) - 1
            if not right.is_at_end:
                num_left = min(num_left, int(left_codes.searchsorted(right_codes[-1])))
            # A right row is finished once no waiting left row can have its key.
            num_right = len(right_codes)
            if num_left < len(left_codes):
                num_right = int(right_codes.searchsorted(left_codes[num_left]))
            ready = _CodedRows(left.rows[:num_left], left_codes[:num_left])
            yield from self._join_windows(
                ready, _CodedRows(right.rows, right_codes), num_right, budget.join_window_bytes
            )
            if left.is_at_end and right.is_at_end:
                return
            is_right_behind = not right.is_at_end and (
                left.is_at_end or left_codes[num_left] >= right_codes[-1]
            )
            left.rows, right.rows = left.rows[num_left:], right.rows[num_right:]
            if is_right_behind:
                right.extend()
            else:
                left.extend()

    def _encode_keys(self, left: pa.Table, right: pa.Table) -> tuple[Any, Any]:
        """Return the codes of `_CodedRows` for both sides."""
        left_integers = view_as_integers(*map(left.column, self.left.keys))
        right_integers = view_as_integers(*map(right.column, self.right.keys))
        if left_integers is not None and right_integers is not None:
            return left_integers.astype(np.int64, copy=False), right_integers.astype(np.int64, copy=False)
        columns = [
            pa.chunked_array([*left[left_key].chunks, *right[right_key].chunks], left[left_key].type)
            for left_key, right_key in zip(self.left.keys, self.right.keys, strict=True)
        ]
        sort_keys: Any = make_sort_keys(*columns, comparable="within_table")
        if isinstance(sort_keys, np.ndarray):
            codes = sort_keys.view(np.int64) ^ _SIGN_BIT  # From unsigned order to signed order.
        else:
            order, run_starts = rank_rows(sort_keys)
            codes = np.empty(len(order), np.int64)
            codes[order] = np.repeat(run_starts, np.diff(run_starts, append=len(order)))
            # Null matches nothing, so the right's nulls are set just after the left's, and neither side waits for them.
            codes *= 2
            has_null_key = _find_null_keys(right, self.right.keys)
            if has_null_key is not None:
                codes[left.num_rows :] += has_null_key
        return codes[: left.num_rows], codes[left.num_rows :]

    def _join_windows(
        self, left: _CodedRows, right: _CodedRows, num_finished: int, max_bytes: int
    ) -> Batches:
        """Join all of ``left``. No later row of the left can match the first ``num_finished`` rows of ``right``."""
        # Left row i matches the right's rows from first_matches[i], and there are match_counts[i] of them.
        first_matches, match_counts, has_one_match_each = match_sorted(left.codes, right.codes)
        right_values = right.rows.drop_columns(self.right.keys)
        row_bytes = sum(
            _estimate_working_bytes(table) // max(len(table), 1) for table in (left.rows, right_values)
        )
        max_rows = max_bytes // max(row_bytes, 1) + 1
        if has_one_match_each and self.how in ("inner", "left"):  # The left's columns need no copy.
            for left_rows, matches in _slice_one_to_one(left.rows, first_matches, max_rows):
                yield from self._concat_columns(left_rows, take_table(right_values, matches))
            return
        is_unmatched = match_counts == 0
        if self.how in FILTERING_JOINS:
            keep = is_unmatched if self.how == "anti" else ~is_unmatched
            yield from take_table(left.rows, np.flatnonzero(keep)).to_batches()
            return
        if self.left.keeps_unmatched:
            first_matches[is_unmatched] = _NO_MATCH
            match_counts[is_unmatched] = 1
        found = _Matches(left.rows, np.arange(len(left.codes)), first_matches, match_counts)
        if self.right.keeps_unmatched:
            is_matched = np.isin(right.codes[:num_finished], left.codes[~is_unmatched])
            found = self._add_unmatched_right(found, left, right, np.flatnonzero(~is_matched))
        if len(found.left_indices) == len(left.codes) and (found.counts == 1).all():
            parts = _slice_one_to_one(left.rows, found.first_right, max_rows)
        else:
            parts = found.expand(max_rows)
        for left_rows, matches in parts:
            right_rows = _take_or_null(right_values, matches) if right_values.num_columns else right_values
            yield from self._concat_columns(left_rows, right_rows)

    def _add_unmatched_right(
        self, found: "_Matches", left: _CodedRows, right: _CodedRows, unmatched: RowIndices
    ) -> "_Matches":
        """Pair each unmatched row of the right, in key order, with a new left row that is null but for its key."""
        if not len(unmatched):
            return found
        positions = left.codes.searchsorted(right.codes[unmatched], "right")
        keys = take_table(right.rows.select(self.right.keys), unmatched)
        key_columns = dict(zip(self.left.keys, keys.columns, strict=True))
        return _Matches(
            left_rows=_append_null_rows(left.rows, len(unmatched), key_columns),
            left_indices=np.insert(
                found.left_indices, positions, len(left.codes) + np.arange(len(unmatched))
            ),
            first_right=np.insert(found.first_right, positions, unmatched),
            counts=np.insert(found.counts, positions, 1),
        )

    def _concat_columns(self, left: pa.Table, right: pa.Table) -> list[pa.RecordBatch]:
        return pa.Table.from_arrays(left.columns + right.columns, schema=self.schema).to_batches()


class _Matches(NamedTuple):
    """Match ``i`` pairs row ``left_indices[i]`` of the left with ``counts[i]`` of the right, from ``first_right[i]``."""

    left_rows: pa.Table
    left_indices: RowIndices
    first_right: RowIndices
    counts: RowIndices

    def expand(self, max_rows: int) -> Iterator[tuple[pa.Table, RowIndices]]:
        """Yield the result ``max_rows`` at a time: its left columns, and the indices of its rows of the right."""
        ends = self.counts.cumsum()
        starts = ends - self.counts
        num_rows = ends[-1] if len(ends) else 0
        for start in range(0, num_rows, max_rows):
            stop = min(start + max_rows, num_rows)
            first, last = ends.searchsorted(start, "right"), starts.searchsorted(stop)
            counts_here = np.minimum(ends[first:last], stop) - np.maximum(starts[first:last], start)
            matches = np.repeat(np.arange(first, last), counts_here)
            offsets_in_match = np.arange(start, stop) - starts[matches]
            left_rows = take_table(self.left_rows, self.left_indices[matches])
            yield left_rows, self.first_right[matches] + offsets_in_match


def _slice_one_to_one(
    left: pa.Table, matches: RowIndices, max_rows: int
) -> Iterator[tuple[pa.Table, RowIndices]]:
    for start in range(0, len(matches), max_rows):
        yield left[start : start + max_rows], matches[start : start + max_rows]


def _slice_batches(batches: Batches, schema: pa.Schema, max_bytes: int) -> Iterator[pa.Table]:
    for batch in batches:
        for part, _ in slice_by_bytes(
            pa.Table.from_batches([batch], schema), max_bytes, _WORKING_BYTES_PER_ROW
        ):
            yield part


def _estimate_working_bytes(table: pa.Table) -> int:
    return estimate_bytes(table) + _WORKING_BYTES_PER_ROW * table.num_rows


def _find_null_keys(table: pa.Table, keys: Sequence[str]) -> NDArray[np.bool_] | None:
    """Return which rows have a null in any key column, or None if none has."""
    masks = [to_mask(pc.is_null(table[key])) for key in keys if table[key].null_count]
    return np.logical_or.reduce(masks) if masks else None


def _drop_null_keys(table: pa.Table, keys: Sequence[str]) -> pa.Table:
    has_null_key = _find_null_keys(table, keys)
    return table if has_null_key is None else take_table(table, np.flatnonzero(~has_null_key))


def _take_or_null(table: pa.Table, rows: RowIndices) -> pa.Table:
    """Return the given rows, with a row of nulls for each `_NO_MATCH`."""
    is_null, stop = rows == _NO_MATCH, int(rows.max()) + 1
    start = int(rows.min(initial=stop, where=~is_null))
    # Taking copies the chunks that it is given, so it gets only the rows between the first and the last wanted.
    span = table[start:stop]
    if is_null.any():
        span = _append_null_rows(span, 1, {})
    return take_table(span, np.where(is_null, stop, rows) - start)


def _append_null_rows(table: pa.Table, count: int, given: dict[str, pa.ChunkedArray]) -> pa.Table:
    """Add rows that are null in all but the ``given`` columns."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        added = given[name].chunks if name in given else [pa.nulls(count, column.type)]
        columns.append(pa.chunked_array(column.chunks + added, column.type))
    return pa.Table.from_arrays(columns, names=table.column_names)
