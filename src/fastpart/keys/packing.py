"""Narrow keys as one number a row."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._kernels.memory import pooled
from fastpart._kernels.packing import append_numbers, text_words
from fastpart.keys.buffers import null_mask, one_array, to_numbers
from fastpart.keys.order import COUNTS

_LEAST_ROWS, _MOST_TEXT_BYTES = 512, 7


def packed_keys(table: pa.Table | pa.RecordBatch) -> NDArray[np.uint64] | None:
    """Return numbers that order and group as the rows do in Spark SQL, if the columns' ranges fit in 64 bits together.

    Those of two calls do not compare.
    """
    columns, rows = table.columns, len(table)
    if (
        rows < _LEAST_ROWS
        or not columns
        or not all(each.type.id in COUNTS or _is_short(each) for each in columns)
    ):
        return None
    packed, used = pooled(rows, np.uint64), 0
    for column in map(one_array, columns):
        if column.type.id in COUNTS:
            values = to_numbers(column)
        else:
            values = pooled(rows, np.int64)
            if not text_words(_offsets(column), np.frombuffer(column.buffers()[2] or b"", np.uint8), values):
                return None
        nulls = null_mask(column)
        if (
            used := append_numbers(packed, used, values, None if nulls is None else nulls.view(np.uint8))
        ) > 64:
            return None
    return packed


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
