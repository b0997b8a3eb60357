"""A sort-merge join of two streams, by Spark SQL's equality. It holds a few batches, and one key's rows of the right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, drain_into_table, estimate_bytes, slice_by_bytes
from fastpart._arrow.take import RowIndices, take_table, to_mask
from fastpart._kernels.order.sort import match_sorted
from fastpart._runtime.budget import Budget
from fastpart.keys import order_keys
from fastpart.keys.order import plain_integers, rank_rows
from fastpart.keys.types import map_type, plain_type, widen_types
from fastpart.lineage.operators.exchange import close_all, shuffle_within_partition
from fastpart.shuffle.bound_spec import BoundSpec

# Whether the left and the right keep their rows that match nothing.
JOINS = {
    "inner": (False, False),
    "left": (True, False),
    "right": (False, True),
    "full": (True, True),
    "semi": (False, False),
    "anti": (True, False),
}
FILTERS = ("semi", "anti")  # These only choose rows of the left.
_ROW_BYTES = 48  # A row's code, and its places in the match.


def common_key_type(left: pa.Field, right: pa.Field) -> pa.DataType:
    """Return the type in which both key columns are compared."""
    if left.type == right.type and not isinstance(left.type, pa.DictionaryType | pa.RunEndEncodedType):
        return left.type
    kind = widen_types(left.type, right.type)
    # Structs are compared field by field, in order.
    if (
        kind is None
        or len(
            {str(map_type(plain_type(each), _shape)) for each in (left.type, right.type) if each != pa.null()}
        )
        > 1
    ):
        raise TypeError(
            f"cannot join key {left.name!r} of type {left.type} to {right.name!r} of type {right.type}; "
            "cast one side first, with map_partitions"
        )
    return kind


def _shape(kind: pa.DataType) -> pa.DataType:
    return kind if kind.num_fields else pa.null()


@dataclass(frozen=True)
class Side:
    schema: pa.Schema
    keys: tuple[str, ...]
    is_outer: bool
    sorting: BoundSpec | None  # None if its shuffle sorts it.


def right_names(left: Side, right: Side, suffix: str) -> dict[str, str]:
    """Return what the right's columns but for its keys are called in the result."""
    names = {
        name: name + suffix * (name in left.schema.names)
        for name in right.schema.names
        if name not in right.keys
    }
    for old, name in names.items():
        if old in left.schema.names and name in (*left.schema.names, *right.schema.names):
            raise ValueError(f"the join would have two columns named {name!r}; choose another suffix")
    return names


def joined_schema(left: Side, right: Side, names: dict[str, str]) -> pa.Schema:
    ours = [field.with_nullable(field.nullable or right.is_outer) for field in left.schema]
    theirs = [
        field.with_nullable(field.nullable or left.is_outer) for field in right.schema if field.name in names
    ]
    return pa.schema(ours + [field.with_name(names[field.name]) for field in theirs])


class _Window:
    """The rows of one side that have been read and not yet joined."""

    def __init__(self, side: Side, batches: Batches, budget: Budget) -> None:
        self._side, self._step = side, budget.window_step
        tables = (pa.Table.from_batches([batch], side.schema) for batch in batches)
        self._slices = (
            each for table in tables for each, _ in slice_by_bytes(table, budget.window, _ROW_BYTES)
        )
        self.rows = pa.Table.from_batches([], side.schema)
        self.is_last = False

    def extend(self) -> None:
        """Read at least as much as is held, so that a long run of one key is not compared over and over."""
        tables, wanted = [self.rows], max(_weight(self.rows), self._step, 1)
        while wanted > 0:
            if (table := next(self._slices, None)) is None:
                self.is_last = True
                break
            if not self._side.is_outer and (nulls := _null_keys(table, self._side.keys)) is not None:
                table = take_table(table, np.flatnonzero(~nulls))
            tables.append(table)
            wanted -= _weight(table)
        self.rows = drain_into_table(tables if len(self.rows) or len(tables) == 1 else tables[1:])


def _weight(table: pa.Table) -> int:
    return estimate_bytes(table) + _ROW_BYTES * table.num_rows


def _null_keys(table: pa.Table, keys: Sequence[str]) -> Any:
    masks = [to_mask(pc.is_null(table[key])) for key in keys if table[key].null_count]
    return np.logical_or.reduce(masks) if masks else None


@dataclass(frozen=True)
class Join:
    """Rows come in key order, then in the left's order, then in the right's, however the streams are batched."""

    left: Side
    right: Side
    schema: pa.Schema
    how: str

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        streams = [
            shuffle_within_partition(side.sorting, batches, budget) if side.sorting else batches
            for side, batches in zip((self.left, self.right), inputs, strict=True)
        ]
        try:
            yield from self.merge(streams, budget)
        finally:
            close_all(streams)

    def merge(self, streams: Sequence[Batches], budget: Budget) -> Batches:
        """Join two streams that are in the order of their keys."""
        size = budget.window
        left, right = _Window(self.left, streams[0], budget), _Window(self.right, streams[1], budget)
        left.extend()
        right.extend()
        while True:
            ours, theirs = self._codes(left.rows, right.rows)
            # A left row is ready once the right has passed its key. The last waits, to show which key comes next.
            num_left = len(ours) - (not left.is_last)
            if not right.is_last:
                num_left = min(num_left, int(ours.searchsorted(theirs[-1])))
            num_right = int(theirs.searchsorted(ours[num_left])) if num_left < len(ours) else len(theirs)
            yield from self._joined(
                left.rows[:num_left], ours[:num_left], right.rows, theirs, num_right, size
            )
            if left.is_last and right.is_last:
                return
            is_right_behind = not right.is_last and (left.is_last or ours[num_left] >= theirs[-1])
            left.rows, right.rows = left.rows[num_left:], right.rows[num_right:]
            (right if is_right_behind else left).extend()

    def _codes(self, left: pa.Table, right: pa.Table) -> tuple[Any, Any]:
        """Return numbers for the rows of both sides, which rise with the key and are equal where it is."""
        plain = [
            plain_integers(*map(rows.column, side.keys))
            for rows, side in ((left, self.left), (right, self.right))
        ]
        if plain[0] is not None and plain[1] is not None:
            return plain[0].astype(np.int64, copy=False), plain[1].astype(np.int64, copy=False)
        columns = [
            pa.chunked_array([*left[ours].chunks, *right[theirs].chunks], left[ours].type)
            for ours, theirs in zip(self.left.keys, self.right.keys, strict=True)
        ]
        codes: Any = order_keys(pa.Table.from_arrays(columns, names=list(self.left.keys)))
        if isinstance(codes, np.ndarray):
            codes = codes.view(np.int64) ^ np.int64(-1 << 63)
        else:
            rows, starts = rank_rows(codes)
            codes = np.empty(len(rows), np.int64)
            codes[rows] = np.repeat(starts, np.diff(starts, append=len(rows)))
            # Null matches nothing, so the right's nulls are set just after the left's, and neither side waits for them.
            codes *= 2
            if (nulls := _null_keys(right, self.right.keys)) is not None:
                codes[left.num_rows :] += nulls
        return codes[: left.num_rows], codes[left.num_rows :]

    def _joined(
        self, left: pa.Table, ours: Any, right: pa.Table, theirs: Any, num_done: int, size: int
    ) -> Batches:
        """Join all of ``left``. No later row can match the first ``num_done`` of ``right``."""
        firsts, counts, is_one_each = match_sorted(ours, theirs)
        values = right.drop_columns(self.right.keys)
        row_bytes = sum(_weight(table) // max(table.num_rows, 1) for table in (left, values))
        most = size // max(row_bytes, 1) + 1
        if is_one_each and self.how in ("inner", "left"):  # As in a look-up: the left stays as it is.
            for at in range(0, len(ours), most):
                yield from self._side_by_side(
                    left[at : at + most], take_table(values, firsts[at : at + most])
                )
            return
        rows, unmatched = np.arange(len(ours)), counts == 0
        if self.how in FILTERS:
            yield from take_table(left, np.flatnonzero(unmatched == (self.how == "anti"))).to_batches()
            return
        if self.right.is_outer:
            lonely = np.flatnonzero(~np.isin(theirs[:num_done], ours[~unmatched]))
        if self.left.is_outer:
            firsts[unmatched], counts[unmatched] = -1, 1
        if self.right.is_outer and len(lonely):
            places = ours.searchsorted(theirs[lonely], "right")
            rows = np.insert(rows, places, len(rows) + np.arange(len(lonely)))
            firsts, counts = np.insert(firsts, places, lonely), np.insert(counts, places, 1)
            keys = take_table(right.select(self.right.keys), lonely)
            left = _with_nulls(left, len(lonely), dict(zip(self.left.keys, keys.columns, strict=True)))
        if len(rows) == len(ours) and (counts == 1).all():
            pieces = ((left[at : at + most], firsts[at : at + most]) for at in range(0, len(rows), most))
        else:
            pieces = (
                (take_table(left, rows[units]), firsts[units] + steps)
                for units, steps in _expanded(counts, most)
            )
        for piece, matches in pieces:
            yield from self._side_by_side(
                piece, _take_or_null(values, matches) if values.num_columns else values
            )

    def _side_by_side(self, left: pa.Table, right: pa.Table) -> list[pa.RecordBatch]:
        return pa.Table.from_arrays(left.columns + right.columns, schema=self.schema).to_batches()


def _expanded(counts: RowIndices, most: int) -> Iterator[tuple[RowIndices, RowIndices]]:
    """Yield each pair ``(i, j)`` with ``j < counts[i]``, ``most`` at a time."""
    ends = counts.cumsum()
    starts = ends - counts
    for start in range(0, ends[-1] if len(ends) else 0, most):
        stop = min(start + most, ends[-1])
        first, last = ends.searchsorted(start, "right"), starts.searchsorted(stop)
        shares = np.minimum(ends[first:last], stop) - np.maximum(starts[first:last], start)
        units = np.repeat(np.arange(first, last), shares)
        yield units, np.arange(start, stop) - starts[units]


def _take_or_null(table: pa.Table, rows: RowIndices) -> pa.Table:
    """Return the given rows, with nulls for row -1."""
    is_null, stop = rows < 0, int(rows.max()) + 1
    start = int(rows.min(initial=stop, where=~is_null))
    part = _with_nulls(
        table[start:stop], int(is_null.any()), {}
    )  # Taking copies the chunks that it is given.
    return take_table(part, np.where(is_null, stop, rows) - start)


def _with_nulls(table: pa.Table, count: int, given: dict[str, pa.ChunkedArray]) -> pa.Table:
    """Add rows that are null in all but the ``given`` columns."""
    if not count:
        return table
    columns = [
        pa.chunked_array(
            column.chunks + (given[name].chunks if name in given else [pa.nulls(count, column.type)]),
            column.type,
        )
        for name, column in zip(table.column_names, table.columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, names=table.column_names)
