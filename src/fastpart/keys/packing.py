"""Packs key columns of integers and short strings side by side into one uint64 for each row."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._kernels.core.memory import pooled
from fastpart._kernels.order.packing import pack_column, strings_to_integers
from fastpart._runtime.threads import run_each
from fastpart.keys.buffers import null_mask, to_numbers, to_single_array
from fastpart.keys.order import SIGNED_INTEGER_TYPE_IDS

_MIN_ROWS = 512  # With fewer, the calls for each column cost more than packing saves.
_MIN_PARALLEL_ROWS = 1 << 18  # From here on, each column is prepared by a thread of its own.
_MAX_COLUMNS = 8  # More columns seldom fit in one key.
_MAX_STRING_BYTES = 7  # The eighth byte is needed for the string's length.
_KEY_BITS = 64


class _IntegerColumn(NamedTuple):
    values: NDArray[Any]
    is_null: NDArray[np.uint8] | None


def pack_keys(table: pa.Table | pa.RecordBatch) -> NDArray[np.uint64] | None:
    """Return integers that sort and group as the rows do in Spark SQL, or None if the columns do not fit in 64 bits.

    Each column gets the bits that its range of values needs, so the results of two calls are not comparable.
    """
    columns, num_rows = table.columns, len(table)
    if num_rows < _MIN_ROWS or not 0 < len(columns) <= _MAX_COLUMNS:
        return None
    if not all(column.type.id in SIGNED_INTEGER_TYPE_IDS or _has_short_strings(column) for column in columns):
        return None
    map_columns = run_each if num_rows >= _MIN_PARALLEL_ROWS else map
    packed, used_bits = pooled(num_rows, np.uint64), 0
    for integers in map_columns(_convert_to_integers, columns):
        if integers is None:
            return None
        used_bits = pack_column(packed, used_bits, integers.values, integers.is_null)
        if used_bits > _KEY_BITS:
            return None
    return packed


def _convert_to_integers(column: pa.Array | pa.ChunkedArray) -> _IntegerColumn | None:
    """Return integers that sort as the column's values do, or None if one of its strings is too long."""
    array = to_single_array(column)
    mask = null_mask(array)
    is_null = None if mask is None else mask.view(np.uint8)
    if array.type.id in SIGNED_INTEGER_TYPE_IDS:
        return _IntegerColumn(to_numbers(array), is_null)
    integers = pooled(len(array), np.int64)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)
    if not strings_to_integers(_view_offsets(array), data, integers):
        return None
    return _IntegerColumn(integers, is_null)


def _view_offsets(strings: pa.Array) -> NDArray[np.int32]:
    return np.frombuffer(strings.buffers()[1], np.int32, count=len(strings) + 1, offset=4 * strings.offset)


def _has_short_strings(column: pa.Array | pa.ChunkedArray) -> bool:
    """Judge by the mean length in the first chunk, so that chunks of long strings are not concatenated in vain."""
    if column.type != pa.string():
        return False
    first_chunk = column if isinstance(column, pa.Array) else next(filter(len, column.iterchunks()))
    offsets = _view_offsets(first_chunk)
    is_short = int(offsets[-1]) - int(offsets[0]) <= _MAX_STRING_BYTES * len(first_chunk)
    return is_short and column.get_total_buffer_size() < 2**31  # One array must be able to hold them all.
