"""Sorts rows in Spark SQL's order, by columns that each have a direction and a place for nulls."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._kernels.order.sort import sort_parts
from fastpart.keys.names import SortColumn
from fastpart.keys.sort_keys import make_sort_keys


class SortPass(NamedTuple):
    """One pass of a stable sort. It covers neighbouring sort columns that have the same direction."""

    keys: Any  # From `make_sort_keys`.
    descending: bool


def plan_sort(
    columns: Sequence[SortColumn], select: Callable[[list[Any]], list[Any]], *, allow_signed: bool = False
) -> list[SortPass]:
    """Return the passes that sort by ``columns``, the most significant first.

    ``select`` turns column names into arguments for `make_sort_keys`, which also describes ``allow_signed``.
    """
    passes = []
    for _, group in groupby(columns, _identify_pass):
        neighbours = list(group)
        descending = neighbours[0].descending
        selected = select([column.name for column in neighbours])
        if neighbours[0].flips_nulls:
            # Sort keys put nulls lowest. A more significant pass moves them to the other end.
            is_null = selected[0].column(0).is_null()
            passes.append(SortPass(make_sort_keys(is_null, comparable="within_table"), descending))
        passes.append(
            SortPass(
                make_sort_keys(*selected, comparable="within_table", allow_signed=allow_signed), descending
            )
        )
    return passes


def _identify_pass(column: SortColumn) -> SortColumn | bool:
    """Return a value that is equal for columns that can share a pass. A column that flips its nulls shares none."""
    return column if column.flips_nulls else column.descending


def plan_table_sort(
    table: pa.Table, columns: Sequence[SortColumn], *, allow_signed: bool = False
) -> list[SortPass]:
    return plan_sort(columns, lambda names: [table.select(names)], allow_signed=allow_signed)


def sort_rows(passes: Sequence[SortPass], rows: RowIndices, bounds: Any) -> None:
    """Sort the row indices between each two bounds, in place. The least significant pass runs first."""
    for sort_pass in reversed(passes):
        sort_parts(sort_pass.keys, rows, bounds, sort_pass.descending)


def argsort_table(table: pa.Table, columns: Sequence[SortColumn]) -> RowIndices:
    """Return the row indices in sorted order. Ties keep their order."""
    rows = np.arange(table.num_rows)
    sort_rows(plan_table_sort(table, columns), rows, [0, len(rows)])
    return rows
