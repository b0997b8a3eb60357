"""The keys that put rows in Spark SQL's order."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._kernels.memory import pooled
from fastpart._kernels.packing import append_words, number_words, text_words
from fastpart._kernels.sort import sort_parts
from fastpart.io.batches import weigh
from fastpart.io.take import Rows, one_array
from fastpart.keys import order_keys
from fastpart.keys.buffers import null_mask, to_numbers
from fastpart.keys.names import SortColumn
from fastpart.keys.order import COUNTS

_TEXT = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())
_PACKED_ROWS, _SHORT_TEXT_BYTES = 512, 11  # Seven, and an offset.


class SortKey(NamedTuple):
    """The order keys of neighbouring sort columns that share a direction."""

    values: Any
    descending: bool


def comparable(*columns: Any) -> Any:
    """Return `order_keys` that need not compare with those of another call, so narrow ones pack and lone strings stand."""
    if len(columns) == 1 and isinstance(table := columns[0], pa.Table | pa.RecordBatch):
        if len(table) >= _PACKED_ROWS and (packed := _packed(table)) is not None:
            return packed
        column = table.column(0) if table.num_columns == 1 else None
        if column is not None and column.type in _TEXT and len(column) and not column.null_count:
            return one_array(column.cast(pa.large_binary()))
    return order_keys(*columns)


def _packed(table: pa.Table | pa.RecordBatch) -> Any:
    """Return one uint64 a row if the columns' ranges fit in that together."""
    columns, rows = table.columns, len(table)
    is_short = [
        each.type == pa.string() and weigh(table.select([at])) <= _SHORT_TEXT_BYTES * rows
        for at, each in enumerate(columns)
    ]
    if not all(short or each.type.id in COUNTS for short, each in zip(is_short, columns, strict=True)):
        return None
    if len(columns) == 1 and not is_short[0] and not columns[0].null_count:
        return None
    packed, words, used = pooled(rows, np.uint64), pooled(rows, np.uint64), 0
    for column, short in zip(map(one_array, columns), is_short, strict=True):
        if not short:
            number_words(to_numbers(column).view(np.uint8), column.type.byte_width, words)
        else:
            _, offsets, text = column.buffers()
            if not text_words(
                np.frombuffer(offsets, np.int32, rows + 1, 4 * column.offset),
                np.frombuffer(text or b"", np.uint8),
                words,
            ):
                return None
        nulls = null_mask(column)
        if (used := append_words(packed, used, words, None if nulls is None else nulls.view(np.uint8))) > 64:
            return None
    return packed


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


def sort_rows(keys: Sequence[SortKey], rows: Rows, bounds: Any) -> None:
    """Reorder ``rows`` between each two bounds. The sort is stable, so the least significant key goes first."""
    for key in reversed(keys):
        sort_parts(key.values, rows, bounds, key.descending)


def sorted_rows(table: pa.Table, columns: Sequence[SortColumn]) -> Rows:
    rows = np.arange(table.num_rows)
    sort_rows(table_keys(table, columns), rows, [0, len(rows)])
    return rows
