"""Narrow keys as one number a row."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._kernels.core.memory import pooled
from fastpart._kernels.order.packing import append_numbers, text_words
from fastpart._runtime.threads import run_each
from fastpart.keys.buffers import null_mask, one_array, to_numbers
from fastpart.keys.order import COUNTS

_LEAST_ROWS, _SHARED_ROWS = 512, 1 << 18
_MOST_TEXT_BYTES, _MOST_COLUMNS = 7, 8


def packed_keys(table: pa.Table | pa.RecordBatch) -> NDArray[np.uint64] | None:
    """Return numbers that order and group as the rows do in Spark SQL, if the columns' ranges fit in 64 bits together.

    Those of two calls do not compare.
    """
    columns, rows = table.columns, len(table)
    if (
        rows < _LEAST_ROWS
        or not 0 < len(columns) <= _MOST_COLUMNS
        or not all(each.type.id in COUNTS or _is_short(each) for each in columns)
    ):
        return None
    prepared = run_each(_as_numbers, columns) if rows >= _SHARED_ROWS else map(_as_numbers, columns)
    packed, used = pooled(rows, np.uint64), 0
    for values, nulls in prepared:
        if values is None or (used := append_numbers(packed, used, values, nulls)) > 64:
            return None
    return packed


def _as_numbers(column: pa.Array | pa.ChunkedArray) -> tuple[Any, NDArray[np.uint8] | None]:
    """Return a column's values, or None if its text is too long, and its nulls."""
    array = one_array(column)
    nulls = None if (mask := null_mask(array)) is None else mask.view(np.uint8)
    if array.type.id in COUNTS:
        return to_numbers(array), nulls
    words, text = pooled(len(array), np.int64), np.frombuffer(array.buffers()[2] or b"", np.uint8)
    return words if text_words(_offsets(array), text, words) else None, nulls


def _offsets(text: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)


def _is_short(column: pa.Array | pa.ChunkedArray) -> bool:
    """Go by the first chunk, so that long text is not joined in vain."""
    if column.type != pa.string():
        return False
    first = column if isinstance(column, pa.Array) else next(filter(len, column.iterchunks()))
    offsets = _offsets(first)
    return (
        int(offsets[-1]) - int(offsets[0]) <= _MOST_TEXT_BYTES * len(first)
        and column.get_total_buffer_size() < 2**31
    )
