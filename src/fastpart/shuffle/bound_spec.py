"""A shuffle's spec, bound to a schema: what its map side and its reduce side do to rows, wherever they are kept."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import drain_into_table, estimate_bytes, merge_small_tables
from fastpart._arrow.take import RowIndices, take_table
from fastpart._runtime.threads import run_each
from fastpart.errors import RefusedKeyError
from fastpart.keys.names import SortColumn, parse_sort_by, resolve_names
from fastpart.keys.sort_keys import try_integer_keys
from fastpart.shuffle.aggregate.combiner import Combiner
from fastpart.shuffle.ordering import plan_table_sort, sort_rows
from fastpart.shuffle.routing import Ids, Routing, count_parts
from fastpart.shuffle.spec import ShuffleSpec
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.external_sort import sort_stream

_SORT_BYTES_PER_ROW = 64  # The row's key twice, its index, and two entries in the radix sort.
# A budget leaves room for this many copies of the rows that it counts, but working memory is needed only once.
_COPIES_IN_BUDGET = 3

_MIN_ROWS_PER_KEY = 1.75  # With fewer, combining on the map side costs more than it saves.
# More distinct keys than this are grouped faster one partition at a time, in hash tables that fit the CPU cache.
_MAX_CACHED_KEYS = 1 << 15
_MAX_CACHED_INTEGER_KEYS = 1 << 17  # The hash table holds these itself, so they need less of the cache.
_MAX_PENDING_STATE_TABLES = 16  # Each table has an overhead of its own, so more than this are merged.


class BoundSpec:
    """A `ShuffleSpec` whose settings have been checked against the input's schema. It pickles, and holds no rows.

    Attributes:
        input_schema: The schema of the rows that are written.
        block_schema: The schema of the rows between the map side and the reduce side.
        schema: The schema of the finished partitions.
        order: The columns that each finished partition is sorted by.
        map_row_bytes, reduce_row_bytes: The working memory that each side needs for a row, as a budget counts it.
    """

    def __init__(self, spec: ShuffleSpec, schema: pa.Schema) -> None:
        self.spec, self.num_parts = spec, count_parts(spec.partitioner)
        self.input_schema = self.block_schema = self.schema = schema
        self.keys = resolve_names(schema.names, spec.by)
        self.combiner = None
        if spec.aggregator is not None:
            self.combiner = Combiner(schema, self.keys, spec.aggregator)
            self.schema = self.combiner.schema
            if spec.map_side_combine:
                self.block_schema = self.combiner.state_schema
            else:
                self.block_schema = pa.schema([schema.field(name) for name in self.combiner.input_names])

        self._key_order = [SortColumn(key, spec.key_ordering == "descending") for key in self.keys]
        self._sort_by = parse_sort_by(spec.sort_by, self.schema.names)
        self.order = list(self._sort_by)
        # Groups are always sorted, since the order in which they appear would depend on what was spilled.
        if spec.key_ordering or self.combiner:
            self.order += self._key_order
        # Planning a sort of no rows raises the error for a type that has no order.
        plan_table_sort(pa.Table.from_batches([], self.schema), self.order)

        self.reduce_row_bytes = 0
        if self.combiner:
            self.reduce_row_bytes = self.combiner.row_bytes // _COPIES_IN_BUDGET
        elif self.order:
            self.reduce_row_bytes = _SORT_BYTES_PER_ROW // _COPIES_IN_BUDGET
        self.map_row_bytes = self.reduce_row_bytes if spec.map_side_combine else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundSpec, (self.spec, self.input_schema)

    @property
    def ordered_inputs(self) -> list[str]:
        """The input columns whose order decides the result: those sorted by, and those of a minimum or maximum."""
        sorted_names = [column.name for column in self._sort_by]
        if self.spec.key_ordering:
            sorted_names += self.keys
        if self.combiner is None:
            return sorted_names
        return [
            input_name
            for output_name, input_name in self.combiner.picked.items()
            if output_name in sorted_names or output_name not in self.keys
        ]

    def map(self, table: pa.Table, ids: Ids | None, rows_before: int = 0) -> tuple[pa.Table, Ids]:
        """Run the map side: return the rows to shuffle, and the partition of each.

        ``ids`` overrides the partitioner. ``rows_before`` is added to the row number in an error message.
        """
        if not table.num_rows:
            return pa.Table.from_batches([], self.block_schema), np.empty(0, np.int32)
        try:
            if self.combiner:
                table = self.combiner.normalize_keys(table)
                if self.spec.map_side_combine:
                    return self._combine_on_map_side(self.combiner, table, ids)
            return table, self._resolve_ids(table, ids)
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None

    def _combine_on_map_side(
        self, combiner: Combiner, table: pa.Table, ids: Ids | None
    ) -> tuple[pa.Table, Ids]:
        """Return aggregation states and their partitions, by the method that suits the number of distinct keys."""
        table = combiner.concat_key_chunks(table)
        if (
            ids is not None and ids.min() != ids.max()
        ):  # The caller's ids may send one key to several partitions.
            return self._combine_each_partition(combiner, table, ids)

        integer_keys = try_integer_keys(table.select(combiner.keys))
        num_keys = combiner.estimate_distinct_keys(table, integer_keys)
        if num_keys * _MIN_ROWS_PER_KEY > table.num_rows:
            states = combiner.make_state_per_row(table)
            return states, self._resolve_ids(states, ids)

        max_cached_keys = _MAX_CACHED_KEYS if integer_keys is None else _MAX_CACHED_INTEGER_KEYS
        if ids is None and 1 < self.num_parts < max_cached_keys < num_keys:
            return self._combine_each_partition(combiner, table, self._resolve_ids(table, None))

        states, first_rows = combiner.combine(
            table, merging=False, sort_keys=integer_keys, expected_keys=num_keys
        )
        if ids is not None:
            return states, ids[first_rows]
        try:
            return states, self._resolve_ids(states, None)
        except RefusedKeyError as error:  # The message should name a row of the input, not of the states.
            raise error.shifted(int(first_rows[error.row]) - error.row) from None

    def _combine_each_partition(self, combiner: Combiner, table: pa.Table, ids: Ids) -> tuple[pa.Table, Ids]:
        # A caller that aggregates its partitions where they are has more of them than the partitioner knows of.
        routing = Routing(ids, max(self.num_parts, int(ids.max()) + 1))
        states, first_rows = combiner.combine(routing.move_table(table), merging=False, bounds=routing.bounds)
        return states, routing.move_numpy(ids)[first_rows]

    def _resolve_ids(self, table: pa.Table, ids: Ids | None) -> Ids:
        """Return the caller's ids, or else the partitioner's, with unplaced rows in the extra last partition."""
        if ids is not None:
            return ids
        if not self.keys:
            raise TypeError("a shuffle needs either key columns, as in by=['id'], or ready ids")
        partitioner = self.spec.partitioner
        assigned = partitioner.assign(table.select(self.keys), types=self.spec.types)
        if partitioner.unplaced is not None:
            assigned[assigned < 0] = partitioner.num_partitions
        return assigned

    def reduce(self, table: pa.Table, routing: Routing) -> tuple[pa.Table, RowIndices]:
        """Run the reduce side in memory: return the finished partitions side by side, and their bounds."""
        combiner = self.combiner
        if combiner is None:
            routing.sort(plan_table_sort(table, self.order))
            return routing.move_table(table), routing.bounds
        table = routing.move_table(table)
        results = run_each(
            lambda bounds: self._aggregate(combiner, table, bounds), routing.split_into_tasks()
        )
        tables, sizes = zip(*results, strict=True)
        return pa.concat_tables(tables), np.cumsum(np.concatenate([[0], *sizes]))

    def _aggregate(
        self, combiner: Combiner, table: pa.Table, bounds: RowIndices
    ) -> tuple[pa.Table, RowIndices]:
        """Aggregate the partitions between ``bounds``. Return their sorted results, and how many rows each has."""
        start, stop = bounds[0], bounds[-1]
        if start == stop:
            return pa.Table.from_batches([], self.schema), np.diff(bounds)
        bounds = bounds - start
        states, first_rows = combiner.combine(
            table[start:stop],
            merging=self.spec.map_side_combine,
            bounds=bounds,
            descending=self._key_order[0].descending,
        )
        results = combiner.finish(states)
        # The first rows ascend from partition to partition, which is all that this search needs.
        result_bounds = first_rows.searchsorted(bounds)
        if self._sort_by:
            rows = np.arange(results.num_rows)
            sort_rows(plan_table_sort(results, self._sort_by), rows, result_bounds)
            results = take_table(results, rows)
        return results, np.diff(result_bounds)

    def reduce_stream(self, tables: Iterable[pa.Table], max_bytes: int, disk: Disk) -> Iterator[pa.Table]:
        """Run the reduce side on one partition that does not fit in memory, about ``max_bytes`` of it at a time."""
        if not self.order:
            return iter(tables)
        chunks = merge_small_tables(tables, max_bytes, self.reduce_row_bytes)
        combiner = self.combiner
        if combiner is None:
            return sort_stream(chunks, self.order, disk)
        states = sort_stream(self._combine_chunks(combiner, chunks, max_bytes), self._key_order, disk)
        results = map(combiner.finish, combiner.combine_sorted(states, merging=True))
        if self._sort_by:
            return sort_stream(
                merge_small_tables(results, max_bytes, _SORT_BYTES_PER_ROW), self._sort_by, disk
            )
        return results

    def _combine_chunks(
        self, combiner: Combiner, chunks: Iterable[pa.Table], max_bytes: int
    ) -> Iterator[pa.Table]:
        """Yield states. While they stay few, as those of a hot key do, they merge here and never reach the disk."""
        pending: list[pa.Table] = []

        def count_pending_bytes() -> int:
            return sum(estimate_bytes(table) + table.num_rows * self.reduce_row_bytes for table in pending)

        for chunk in chunks:
            pending.append(combiner.combine(chunk, merging=self.spec.map_side_combine).states)
            has_too_many = len(pending) > _MAX_PENDING_STATE_TABLES
            if has_too_many or (len(pending) > 1 and count_pending_bytes() > max_bytes // 2):
                pending.append(combiner.combine(drain_into_table(pending), merging=True).states)
            if len(pending) == 1 and count_pending_bytes() > max_bytes // 4:
                yield pending.pop()
        if pending:
            yield drain_into_table(pending)
