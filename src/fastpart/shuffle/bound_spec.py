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
from fastpart.shuffle.aggregate.combiner import Combiner
from fastpart.shuffle.ordering import narrow_keys, sort_rows, table_keys
from fastpart.shuffle.routing import Ids, Routing, count_parts
from fastpart.shuffle.spec import ShuffleSpec
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.merge import sort_stream

_SORTING_BYTES = 64  # For each row: its key twice, its number, and two entries in the radix sort.
_WORTHWHILE_ROWS_PER_KEY = 1.75
_CACHED_KEYS = 1 << 15  # More keys are grouped faster part by part, in hash tables that fit the cache.
_CACHED_CODES = 1 << 17  # Narrow keys are compared within the table, and so gain later.

# A budget leaves room for several copies of the rows that it counts, but working memory is needed only once.
_COPIES = 3


class BoundSpec:
    """It pickles, and holds no rows. Making one checks every setting against the schema."""

    def __init__(self, spec: ShuffleSpec, schema: pa.Schema) -> None:
        self.spec, self.num_parts = spec, count_parts(spec.partitioner)
        self.input_schema = self.block_schema = self.schema = schema
        self.keys = resolve_names(schema.names, spec.by)
        self.combiner = None
        if spec.aggregator is not None:
            self.combiner = combiner = Combiner(schema, self.keys, spec.aggregator)
            self.schema = combiner.schema
            inputs = pa.schema([schema.field(name) for name in combiner.input_names])
            self.block_schema = combiner.state_schema if spec.map_side_combine else inputs
        self._key_order = [SortColumn(key, spec.key_ordering == "descending") for key in self.keys]
        self._chosen_order = parse_sort_by(spec.sort_by, self.schema.names)
        # Groups are always sorted, since the order in which they appear would depend on what was spilled.
        self.order = self._chosen_order + (self._key_order if spec.key_ordering or self.combiner else [])
        working = self.combiner.row_bytes if self.combiner else _SORTING_BYTES * bool(self.order)
        self.reduce_row_bytes = working // _COPIES
        self.map_row_bytes = self.reduce_row_bytes if spec.map_side_combine else 0
        table_keys(pa.Table.from_batches([], self.schema), self.order)  # Refuses a type that has no order.

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundSpec, (self.spec, self.input_schema)

    @property
    def ordered_inputs(self) -> list[str]:
        """The input columns whose order decides the result."""
        names = [
            column.name
            for column in self.order[
                : len(self._chosen_order) + len(self.keys) * bool(self.spec.key_ordering)
            ]
        ]
        if self.combiner is None:
            return names
        return [
            column for name, column in self.combiner.picked.items() if name in names or name not in self.keys
        ]

    def map(self, table: pa.Table, ids: Ids | None, rows_before: int = 0) -> tuple[pa.Table, Ids]:
        """Return a table's block and its ids. ``rows_before`` is for error messages."""
        if not table.num_rows:
            return pa.Table.from_batches([], self.block_schema), np.empty(0, np.int32)
        firsts = None
        try:
            if self.combiner:
                table = self.combiner.made_alike(table)
            if self.combiner and self.spec.map_side_combine:
                by_part = (
                    ids is not None and ids.min() != ids.max()
                )  # They may send one key to several parts.
                table = self.combiner.with_whole_keys(table)
                codes = None if by_part else narrow_keys(table.select(self.combiner.keys))
                num_keys = 0 if by_part else self.combiner.guess_keys(table, codes)
                most_keys = _CACHED_KEYS if codes is None else _CACHED_CODES
                if num_keys * _WORTHWHILE_ROWS_PER_KEY > table.num_rows:
                    table = self.combiner.uncombined(table)
                elif by_part or (ids is None and 1 < self.num_parts < most_keys < num_keys):
                    ids = self._assign(table) if ids is None else ids
                    routing = Routing(ids, self.num_parts)
                    table, moved = self.combiner.combine(routing.move_table(table), False, routing.bounds)
                    ids = routing.move_numpy(ids)[moved]
                else:
                    table, firsts = self.combiner.combine(
                        table, merging=False, codes=codes, expected=num_keys
                    )
                    ids = None if ids is None else ids[firsts]
            return table, self._assign(table) if ids is None else ids
        except RefusedKeyError as error:
            row = error.row if firsts is None else int(firsts[error.row])
            raise error.shifted(rows_before + row - error.row) from None

    def _assign(self, table: pa.Table) -> Ids:
        if not self.keys:
            raise TypeError("a shuffle needs either key columns, as in by=['id'], or ready ids")
        partitioner = self.spec.partitioner
        ids = partitioner.assign(table.select(self.keys), types=self.spec.types)
        if partitioner.unplaced is not None:
            ids[ids < 0] = partitioner.num_partitions
        return ids

    def reduce(self, table: pa.Table, routing: Routing) -> tuple[pa.Table, RowIndices]:
        """Return the finished rows of the partitions that ``routing`` makes of a table, and their bounds."""
        if (combiner := self.combiner) is None:
            routing.sort(table_keys(table, self.order))
            return routing.move_table(table), routing.bounds
        table = routing.move_table(table)

        def aggregate(bounds: RowIndices) -> tuple[pa.Table, RowIndices]:
            if bounds[0] == bounds[-1]:
                return pa.Table.from_batches([], self.schema), np.diff(bounds)
            piece, bounds = table[bounds[0] : bounds[-1]], bounds - bounds[0]
            descending = self._key_order[0].descending
            states, firsts = combiner.combine(
                piece, self.spec.map_side_combine, bounds, descending=descending
            )
            # The first rows are in order by part, which is all that this search needs.
            results, bounds = combiner.finish(states), firsts.searchsorted(bounds)
            if self._chosen_order:
                sort_rows(table_keys(results, self._chosen_order), rows := np.arange(len(firsts)), bounds)
                results = take_table(results, rows)
            return results, np.diff(bounds)

        tables, sizes = zip(*run_each(aggregate, routing.whole_parts()), strict=True)
        return pa.concat_tables(tables), np.cumsum(np.concatenate([[0], *sizes]))

    def reduce_stream(self, tables: Iterable[pa.Table], limit: int, disk: Disk) -> Iterator[pa.Table]:
        """Yield the finished rows of one partition, working on about ``limit`` bytes of it at a time."""
        if not self.order:
            return iter(tables)
        chunks = merge_small_tables(tables, limit, self.reduce_row_bytes)
        if (combiner := self.combiner) is None:
            return sort_stream(chunks, self.order, disk)
        states = sort_stream(self._combined(combiner, chunks, limit), self._key_order, disk)
        results = map(combiner.finish, combiner.combine_sorted(states, merging=True))
        if self._chosen_order:
            return sort_stream(merge_small_tables(results, limit, _SORTING_BYTES), self._chosen_order, disk)
        return results

    def _combined(self, combiner: Combiner, chunks: Iterable[pa.Table], limit: int) -> Iterator[pa.Table]:
        """Yield states. While they stay few, as those of a hot key do, they merge here and never reach the disk."""
        waiting: list[pa.Table] = []

        def is_over(size: int) -> bool:
            return (
                sum(estimate_bytes(table) + table.num_rows * self.reduce_row_bytes for table in waiting)
                > size
            )

        for chunk in chunks:
            waiting.append(combiner.combine(chunk, self.spec.map_side_combine)[0])
            if len(waiting) > 1 and (len(waiting) > 16 or is_over(limit // 2)):
                waiting.append(combiner.combine(drain_into_table(waiting), merging=True)[0])
            if len(waiting) == 1 and is_over(limit // 4):
                yield waiting.pop()
        if waiting:
            yield drain_into_table(waiting)
