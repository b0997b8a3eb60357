"""What ``sort_by`` means, and the keys that put rows in Spark SQL's order."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._kernels.sort import sort_parts
from fastpart.keys import order_keys
from fastpart.shuffle.take import Rows, one_array

DIRECTIONS = ("ascending", "descending")
_TEXT = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
SortBy = str | Sequence[str | tuple[str, str]]


class SortColumn(NamedTuple):
    name: Any
    descending: bool


class SortKey(NamedTuple):
    """The order keys of neighbouring sort columns that share a direction."""

    values: Any
    descending: bool


def parse_sort_by(sort_by: SortBy | None) -> list[SortColumn]:
    if sort_by is None:
        return []
    alone = not isinstance(sort_by, list | tuple) or (
        isinstance(sort_by, tuple) and len(sort_by) == 2 and sort_by[1] in DIRECTIONS
    )
    columns = []
    for item in [sort_by] if alone else sort_by:
        name, direction = item if isinstance(item, tuple | list) and len(item) == 2 else (item, "ascending")
        check_choice(direction, f"the direction of sort column {name!r}", DIRECTIONS)
        columns.append(SortColumn(name, direction == "descending"))
    return columns


def comparable(*columns: Any) -> Any:
    """Return `order_keys` that need not compare with those of another call, so lone strings can stand as they are."""
    if (
        len(columns) == 1
        and isinstance(table := columns[0], pa.Table | pa.RecordBatch)
        and table.num_columns == 1
    ):
        column = table.column(0)
        if column.type in _TEXT and len(column) and not column.null_count:
            return one_array(column.cast(pa.large_binary()))
    return order_keys(*columns)


def sort_keys(columns: Sequence[SortColumn], select: Callable[[list[Any]], list[Any]]) -> list[SortKey]:
    """Return the keys of ``columns``; ``select`` turns names into arguments for `order_keys`."""
    return [
        SortKey(comparable(*select([column.name for column in group])), descending)
        for descending, group in groupby(columns, lambda column: column.descending)
    ]


def table_keys(table: pa.Table, columns: Sequence[SortColumn]) -> list[SortKey]:
    return sort_keys(columns, lambda names: [table.select(names)])


def sort_rows(keys: Sequence[SortKey], rows: Rows, bounds: Any) -> None:
    """Reorder ``rows`` between each two bounds. The sort is stable, so the least significant key goes first."""
    for key in reversed(keys):
        sort_parts(key.values, rows, bounds, key.descending)


def sorted_rows(table: pa.Table, columns: Sequence[SortColumn]) -> Rows:
    rows = np.arange(table.num_rows)
    sort_rows(table_keys(table, columns), rows, [0, len(rows)])
    return rows
