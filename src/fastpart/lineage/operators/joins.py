"""A sort-merge join of two streams, by Spark SQL's equality. It holds a few batches, and one key's rows of the right."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, estimate_bytes
from fastpart._arrow.take import RowIndices, take_table
from fastpart._kernels.order.merge_join import NO_ROW, MergeJoin
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart.keys.names import SortColumn
from fastpart.lineage.operators.base import MAX_SMALL_JOB_BYTES, PartitionedTable, Step
from fastpart.lineage.operators.exchange import close_all
from fastpart.lineage.operators.join_schemas import FILTERING_JOINS, JoinSide, JoinType
from fastpart.lineage.operators.join_windows import Window, WindowReader
from fastpart.shuffle.ordering import argsort_table


@dataclass(frozen=True)
class Join(Step):
    """Rows come in key order, then in the left's order, then in the right's, however the streams are batched.

    If the side that is read first has no rows, the other is read only if its unmatched rows are kept.
    """

    left: JoinSide
    right: JoinSide
    schema: pa.Schema
    how: JoinType
    reads_right_first: bool = False
    skips_buckets: bool = False

    reads_inputs_together = True
    matches_by_key = True

    @property
    def num_sorts(self) -> int:
        return sum(side.sort is not None for side in (self.left, self.right))

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        streams = [
            batches if side.sort is None else side.sort(batches, budget)
            for side, batches in zip((self.left, self.right), inputs, strict=True)
        ]
        try:
            yield from self._join_sorted(streams, budget)
        finally:
            close_all(streams)

    @property
    def supports_small_jobs(self) -> bool:
        return not self.skips_buckets  # A small job reads all its inputs before its first step.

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
        left_reader = WindowReader(self.left, left_batches, budget)
        right_reader = WindowReader(self.right, right_batches, budget)
        merge = MergeJoin(
            keeps_unmatched_left=self.left.keeps_unmatched,
            keeps_unmatched_right=self.right.keeps_unmatched,
            only_filters=self.how in FILTERING_JOINS,
        )
        if self.reads_right_first:
            right = right_reader.read()
            if not right.rows.num_rows and not self.left.keeps_unmatched:
                return
            left = left_reader.read()
        else:
            left = left_reader.read()
            if not left.rows.num_rows and not self.right.keeps_unmatched:
                return
            right = right_reader.read()
        with Reservation() as memory:
            while True:
                window_bytes = left.num_bytes + right.num_bytes
                memory.reserve(window_bytes + min(window_bytes, budget.join_window_bytes))  # With the result.
                yield from self._join_windows(merge, left, right, budget.join_window_bytes)
                if merge.needs_left:
                    del left  # Its rows are freed before the next are read.
                    left = left_reader.read()
                    merge.restart_left()
                elif merge.needs_right:
                    right = right_reader.read(kept=right.rows[merge.right_row :])
                    merge.restart_right()
                else:
                    return

    def _join_windows(self, merge: MergeJoin, left: Window, right: Window, max_bytes: int) -> Batches:
        """Yield the result, about ``max_bytes`` at a time, until the merge needs another window or has ended."""
        left_keys, right_keys = left.pair_keys_with(right)
        max_rows = max_bytes // max(left.row_bytes + right.row_bytes, 1) + 1
        # Few joins make more rows than they read, so room for the pairs starts at that many and grows on demand.
        max_pairs = min(len(left_keys) + len(right_keys) + 1, max_rows)
        while True:
            left_rows, right_rows = merge.next_pairs(
                left_keys,
                right_keys,
                left.has_null_key,
                max_pairs,
                is_left_at_end=left.is_at_end,
                is_right_at_end=right.is_at_end,
            )
            if len(left_rows):
                columns = self._take_left(merge, left, left_rows, right, right_rows).columns
                if len(columns) < len(self.schema):
                    values = right.rows.drop_columns(self.right.keys)
                    columns += _take_or_null(values, right_rows, merge.lacks_right_rows).columns
                yield from pa.Table.from_arrays(columns, schema=self.schema).to_batches()
            if len(left_rows) < max_pairs:
                return
            max_pairs = min(2 * max_pairs, max_rows)

    def _take_left(
        self, merge: MergeJoin, left: Window, left_rows: RowIndices, right: Window, right_rows: RowIndices
    ) -> pa.Table:
        """Return the left's columns. Beside an unmatched row of the right they are null, but for its key."""
        if merge.is_left_a_slice:
            return left.rows.slice(int(left_rows[0]), len(left_rows))
        if not merge.lacks_left_rows:
            return _take_nearby(left.rows, left_rows)
        is_missing = left_rows == NO_ROW
        keys = _take_nearby(right.key_columns, right_rows[is_missing])
        span, rows = _cut_span(left.rows, left_rows)
        rows[is_missing] = np.arange(len(span), len(span) + len(keys))
        key_columns = dict(zip(self.left.keys, keys.columns, strict=True))
        return take_table(_append_null_rows(span, len(keys), key_columns), rows)


def _cut_span(table: pa.Table, rows: RowIndices) -> tuple[pa.Table, RowIndices]:
    """Return the part of a table from the lowest to the highest of ``rows``, and their positions in that."""
    stop = int(rows.max()) + 1
    start = int(rows.min(initial=stop, where=rows != NO_ROW))
    return table[start:stop], rows - start


def _take_nearby(table: pa.Table, rows: RowIndices) -> pa.Table:
    """Take rows that lie close together. Taking copies all the chunks that it is given, so it gets no others."""
    if any(column.num_chunks > 1 for column in table.columns):
        table, rows = _cut_span(table, rows)
    return take_table(table, rows)


def _take_or_null(table: pa.Table, rows: RowIndices, lacks_rows: bool) -> pa.Table:
    """Return the given rows. If it ``lacks_rows``, each `NO_ROW` among them gives a row of nulls."""
    if not lacks_rows:
        return _take_nearby(table, rows)
    span, positions = _cut_span(table, rows)
    positions[rows == NO_ROW] = len(span)
    return take_table(_append_null_rows(span, 1, {}), positions)


def _append_null_rows(table: pa.Table, count: int, given: dict[str, pa.ChunkedArray]) -> pa.Table:
    """Add rows that are null in all but the ``given`` columns."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        added = given[name].chunks if name in given else [pa.nulls(count, column.type)]
        columns.append(pa.chunked_array(column.chunks + added, column.type))
    return pa.Table.from_arrays(columns, names=table.column_names)
