"""The rows that a sort-merge join holds of one side, with their keys in a form that it can compare."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, drain_into_table, estimate_bytes, slice_by_bytes
from fastpart._arrow.take import to_mask
from fastpart._runtime.budget import Budget
from fastpart.keys.sort_keys import SortKeys, make_sort_keys, try_plain_keys
from fastpart.lineage.operators.join_schemas import JoinSide

_WORKING_BYTES_PER_ROW = 48  # A row's sort key, and its indices in the pairs.


class Window:
    """Consecutive rows of one side. Their keys are encoded when they are first needed, and only once."""

    def __init__(self, rows: pa.Table, keys: Sequence[str], num_bytes: int, is_at_end: bool) -> None:
        self.rows, self.key_columns = rows, rows.select(keys)
        self.num_bytes, self.row_bytes = num_bytes, num_bytes // max(rows.num_rows, 1)
        self.is_at_end = is_at_end  # Whether the side has no rows after these.
        self._plain_keys = try_plain_keys(self.key_columns)

    def pair_keys_with(self, other: "Window") -> tuple[SortKeys, SortKeys]:
        """Return the sort keys of both windows, in the cheapest form that both have."""
        if self._plain_keys is None or other._plain_keys is None:
            return self._encoded_keys, other._encoded_keys
        return self._plain_keys, other._plain_keys

    @cached_property
    def _encoded_keys(self) -> SortKeys:
        return make_sort_keys(self.key_columns, comparable="across_tables")

    @cached_property
    def has_null_key(self) -> NDArray[np.uint8] | None:
        """Which rows have a null in any key column, or None if none has."""
        if self._plain_keys is not None:
            return None
        masks = [to_mask(pc.is_null(column)) for column in self.key_columns.columns if column.null_count]
        return np.logical_or.reduce(masks).view(np.uint8) if masks else None


class WindowReader:
    """Cuts one side's batches into windows that fit a budget. After a failure it is dropped."""

    def __init__(self, side: JoinSide, batches: Batches, budget: Budget) -> None:
        self._side, self._min_read_bytes = side, max(budget.join_step_bytes, 1)
        self._slices = _slice_batches(batches, side.schema, budget.join_window_bytes)

    def read(self, kept: pa.Table | None = None) -> Window:
        """Return the next rows, after those that are ``kept`` of the last window.

        It reads at least as much as is kept, so that a long run of one key is not encoded over and over.
        """
        tables, num_bytes = [], 0
        if kept is not None and kept.num_rows:
            tables, num_bytes = [kept], estimate_bytes(kept) + _WORKING_BYTES_PER_ROW * kept.num_rows
        wanted_bytes = num_bytes + max(num_bytes, self._min_read_bytes)
        for table, table_bytes in self._slices:
            tables.append(table)
            num_bytes += table_bytes + _WORKING_BYTES_PER_ROW * table.num_rows
            if num_bytes >= wanted_bytes:
                break
        if len(tables) > 1:
            rows = drain_into_table(tables)
        else:
            rows = tables[0] if tables else pa.Table.from_batches([], self._side.schema)
        return Window(rows, self._side.keys, num_bytes, is_at_end=num_bytes < wanted_bytes)


def _slice_batches(batches: Batches, schema: pa.Schema, max_bytes: int) -> Iterator[tuple[pa.Table, int]]:
    for batch in batches:
        yield from slice_by_bytes(pa.Table.from_batches([batch], schema), max_bytes, _WORKING_BYTES_PER_ROW)
