"""A shuffle's rules, bound to a schema: what its map side and its reduce side do to rows, wherever they are kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastpart._kernels.threads import run_each
from fastpart.keys import RefusedKeyError
from fastpart.keys.names import find_column, resolve_names
from fastpart.shuffle.combiner import Aggregations, Combiner
from fastpart.shuffle.disk import Disk
from fastpart.shuffle.memory import drain, gather, weigh
from fastpart.shuffle.merge import sort_stream
from fastpart.shuffle.ordering import SortColumn, sort_rows, table_keys
from fastpart.shuffle.routing import Ids, Routing, count_parts
from fastpart.shuffle.take import Rows, take_table

if TYPE_CHECKING:
    from fastpart.partitioners import Partitioner

_SORTING_BYTES = 64  # For each row: its key twice, its number, and two entries in the radix sort.
_WORTHWHILE_ROWS_PER_KEY = 1.75
_CACHED_KEYS = 1 << 15  # More keys are grouped faster part by part, in hash tables that fit the cache.

# A budget leaves room for several copies of the rows that it counts, but working memory is needed only once.
_COPIES = 3


@dataclass(frozen=True)
class Rules:
    partitioner: "Partitioner"
    by: tuple[str, ...]
    types: Any
    key_ordering: str | None
    sort_by: tuple[SortColumn, ...]
    aggregator: Aggregations | None
    map_side_combine: bool


class Sides:
    def __init__(self, rules: Rules, schema: pa.Schema) -> None:
        self._rules, self._num_parts = rules, count_parts(rules.partitioner)
        self.input_schema = self.block_schema = self.schema = schema
        self.keys = resolve_names(schema.names, rules.by)
        self._combiner = None
        if rules.aggregator is not None:
            self._combiner = combiner = Combiner(schema, self.keys, rules.aggregator)
            self.schema = combiner.schema
            inputs = pa.schema([schema.field(name) for name in combiner.input_names])
            self.block_schema = combiner.state_schema if rules.map_side_combine else inputs
        names = self.schema.names
        self._key_order = [SortColumn(key, rules.key_ordering == "descending") for key in self.keys]
        self._chosen_order = [
            SortColumn(names[find_column(names, name)], down) for name, down in rules.sort_by
        ]
        # Groups are always sorted, since the order in which they appear would depend on what was spilled.
        self._order = self._chosen_order + (self._key_order if rules.key_ordering or self._combiner else [])
        working = self._combiner.row_bytes if self._combiner else _SORTING_BYTES * bool(self._order)
        self.reduce_row_bytes = working // _COPIES
        self.map_row_bytes = self.reduce_row_bytes if rules.map_side_combine else 0
        table_keys(pa.Table.from_batches([], self.schema), self._order)  # Refuses a type that has no order.

    def map(self, table: pa.Table, ids: Ids | None, rows_before: int = 0) -> tuple[pa.Table, Ids]:
        """Return a table's block and its ids. ``rows_before`` is for error messages."""
        if not table.num_rows:
            return pa.Table.from_batches([], self.block_schema), np.empty(0, np.int32)
        firsts = None
        try:
            if self._combiner:
                table = self._combiner.made_alike(table)
            if self._combiner and self._rules.map_side_combine:
                by_part = (
                    ids is not None and ids.min() != ids.max()
                )  # They may send one key to several parts.
                num_keys = 0 if by_part else self._combiner.guess_keys(table)
                if num_keys * _WORTHWHILE_ROWS_PER_KEY > table.num_rows:
                    table = self._combiner.uncombined(table)
                elif by_part or (ids is None and 1 < self._num_parts < _CACHED_KEYS < num_keys):
                    ids = self._assign(table) if ids is None else ids
                    routing = Routing(ids, self._num_parts)
                    table, moved = self._combiner.combine(routing.move_table(table), False, routing.bounds)
                    ids = routing.move_numpy(ids)[moved]
                else:
                    table, firsts = self._combiner.combine(table, merging=False)
                    ids = None if ids is None else ids[firsts]
            return table, self._assign(table) if ids is None else ids
        except RefusedKeyError as error:
            row = error.row if firsts is None else int(firsts[error.row])
            raise error.shifted(rows_before + row - error.row) from None

    def _assign(self, table: pa.Table) -> Ids:
        if not self.keys:
            raise TypeError("a shuffle needs either key columns, as in by=['id'], or ready ids")
        partitioner = self._rules.partitioner
        ids = partitioner.assign(table.select(self.keys), types=self._rules.types)
        if partitioner.unplaced is not None:
            ids[ids < 0] = partitioner.num_partitions
        return ids

    def reduce(self, table: pa.Table, routing: Routing) -> tuple[pa.Table, Rows]:
        """Return the finished rows of the partitions that ``routing`` makes of a table, and their bounds."""
        if (combiner := self._combiner) is None:
            routing.sort(table_keys(table, self._order))
            return routing.move_table(table), routing.bounds
        table = routing.move_table(table)

        def aggregate(bounds: Rows) -> tuple[pa.Table, Rows]:
            if bounds[0] == bounds[-1]:
                return pa.Table.from_batches([], self.schema), np.diff(bounds)
            piece, bounds = table[bounds[0] : bounds[-1]], bounds - bounds[0]
            states, firsts = combiner.combine(piece, self._rules.map_side_combine, bounds)
            results, bounds, rows = (
                combiner.finish(states),
                firsts.searchsorted(bounds),
                np.arange(len(firsts)),
            )
            sort_rows(table_keys(results, self._order), rows, bounds)
            return take_table(results, rows), np.diff(bounds)

        tables, sizes = zip(*run_each(aggregate, routing.whole_parts()), strict=True)
        return pa.concat_tables(tables), np.cumsum(np.concatenate([[0], *sizes]))

    def reduce_stream(self, tables: Iterable[pa.Table], limit: int, disk: Disk) -> Iterator[pa.Table]:
        """Yield the finished rows of one partition, working on about ``limit`` bytes of it at a time."""
        if not self._order:
            return iter(tables)
        chunks = gather(tables, limit, self.reduce_row_bytes)
        if (combiner := self._combiner) is None:
            return sort_stream(chunks, self._order, disk)
        states = sort_stream(self._combined(combiner, chunks, limit), self._key_order, disk)
        results = map(combiner.finish, combiner.merge_sorted(states))
        if self._chosen_order:
            return sort_stream(gather(results, limit, _SORTING_BYTES), self._chosen_order, disk)
        return results

    def _combined(self, combiner: Combiner, chunks: Iterable[pa.Table], limit: int) -> Iterator[pa.Table]:
        """Yield states. While they stay few, as those of a hot key do, they merge here and never reach the disk."""
        waiting: list[pa.Table] = []

        def is_over(size: int) -> bool:
            return sum(weigh(table) + table.num_rows * self.reduce_row_bytes for table in waiting) > size

        for chunk in chunks:
            waiting.append(combiner.combine(chunk, self._rules.map_side_combine)[0])
            if len(waiting) > 1 and (len(waiting) > 16 or is_over(limit // 2)):
                waiting.append(combiner.combine(drain(waiting), merging=True)[0])
            if len(waiting) == 1 and is_over(limit // 4):
                yield waiting.pop()
        if waiting:
            yield drain(waiting)
