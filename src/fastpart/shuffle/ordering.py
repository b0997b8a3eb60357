"""The keys that put rows in Spark SQL's order."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._kernels.order.sort import sort_parts
from fastpart.keys import order_keys
from fastpart.keys.buffers import one_array
from fastpart.keys.names import SortColumn
from fastpart.keys.order import COUNTS
from fastpart.keys.packing import packed_keys

_TEXT = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


class SortKey(NamedTuple):
    """The order keys of neighbouring sort columns that share a direction."""

    values: Any
    descending: bool


def comparable(*columns: Any) -> Any:
    """Return `order_keys` that need not compare with those of another call, so narrow ones pack and lone strings stand."""
    if len(columns) == 1 and isinstance(table := columns[0], pa.Table | pa.RecordBatch):
        if (codes := narrow_keys(table)) is not None:
            return codes
        column = table.column(0) if table.num_columns == 1 else None
        if column is not None and column.type in _TEXT and len(column) and not column.null_count:
            return one_array(column.cast(pa.large_binary()))
    return order_keys(*columns)


def narrow_keys(table: pa.Table | pa.RecordBatch) -> Any:
    """Do as `comparable` if that quickly gives numbers; or else return None."""
    is_plain = (
        table.num_columns == 1 and table.schema.types[0].id in COUNTS and not table.column(0).null_count
    )
    return order_keys(table) if is_plain else packed_keys(table)


def sort_keys(columns: Sequence[SortColumn], select: Callable[[list[Any]], list[Any]]) -> list[SortKey]:
    """Return the keys of ``columns``; ``select`` turns names into arguments for `order_keys`."""
    keys = []
    for (descending, flipped), group in groupby(columns, lambda by: (by.descending, by.flips_nulls and by)):
        selected = select([column.name for column in group])
        if flipped:
            keys.append(SortKey(order_keys(selected[0].column(0).is_null()), descending))
        keys.append(SortKey(comparable(*selected), descending))
    return keys


def table_keys(table: pa.Table, columns: Sequence[SortColumn]) -> list[SortKey]:
    return sort_keys(columns, lambda names: [table.select(names)])


def sort_rows(keys: Sequence[SortKey], rows: RowIndices, bounds: Any) -> None:
    """Reorder ``rows`` between each two bounds. The sort is stable, so the least significant key goes first."""
    for key in reversed(keys):
        sort_parts(key.values, rows, bounds, key.descending)


def argsort_table(table: pa.Table, columns: Sequence[SortColumn]) -> RowIndices:
    rows = np.arange(table.num_rows)
    sort_rows(table_keys(table, columns), rows, [0, len(rows)])
    return rows
