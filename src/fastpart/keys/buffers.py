"""NumPy memory as Arrow arrays and back. pyarrow's own conversions would import pandas."""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_to_arrow_type = lru_cache(64)(pa.from_numpy_dtype)
_FLOATS_AND_UNSIGNED = {
    _to_arrow_type(dtype).id: dtype for dtype in map(np.dtype, ["f2", "f4", "f8", "u1", "u2", "u4", "u8"])
}


def _pack_bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_parts(
    type_: pa.DataType,
    length: int,
    mask: NDArray[np.bool_] | None,
    *buffers: Any,
    children: list[pa.Array] | None = None,
) -> pa.Array:
    """Assemble an array. ``mask`` is true for null."""
    validity = None if mask is None else _pack_bits(~mask)
    return pa.Array.from_buffers(type_, length, [validity, *map(pa.py_buffer, buffers)], children=children)


def from_numbers(
    values: NDArray[Any], mask: NDArray[np.bool_] | None = None, type_: pa.DataType | None = None
) -> pa.Array:
    """Wrap fixed-width values, without a copy if they are contiguous, aligned and in native byte order."""
    if not (values.flags.c_contiguous and values.flags.aligned and values.dtype.isnative):
        values = np.require(values, values.dtype.newbyteorder("="), ["C", "A"])
    data = _pack_bits(values) if values.dtype == bool else values.view(np.uint8)
    return from_parts(type_ or _to_arrow_type(values.dtype), len(values), mask, data)


def to_single_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, copying only if it has several chunks."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def dtype_of(type_: pa.DataType) -> np.dtype[Any]:
    """Return the dtype that has a fixed-width type's bits. Dates and times are counts."""
    return _FLOATS_AND_UNSIGNED.get(type_.id) or np.dtype(f"i{type_.byte_width}")


def to_numbers(array: pa.Array, dtype: Any = None) -> NDArray[Any]:
    """View fixed-width values as a NumPy array. The values in null slots are arbitrary."""
    dtype = np.dtype(dtype or dtype_of(array.type))
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def null_mask(array: pa.Array) -> NDArray[np.bool_] | None:
    """Return an array that is true for each null, or None if there is no null."""
    if not array.null_count:
        return None
    validity = array.buffers()[0]
    has_flat_layout = pa.types.is_primitive(array.type) or array.type == pa.string()
    if validity is None or not has_flat_layout:
        return to_numbers(array.is_null().cast(pa.uint8()), bool)
    first_byte, first_bit = divmod(array.offset, 8)
    bits = ~np.frombuffer(validity, np.uint8, (first_bit + len(array) + 7) // 8, first_byte)
    return np.unpackbits(bits, bitorder="little")[first_bit : first_bit + len(array)].view(np.bool_)


def lists_of(lengths: NDArray[Any], mask: NDArray[np.bool_] | None, elements: pa.Array) -> pa.Array:
    """Assemble a large list array from each list's length and all of the elements."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return from_parts(pa.large_list(elements.type), len(lengths), mask, offsets, children=[elements])


def structs_of(
    names: list[str], length: int, mask: NDArray[np.bool_] | None, fields: list[pa.Array]
) -> pa.Array:
    """Assemble a struct array from its fields' arrays."""
    type_ = pa.struct([(name, field.type) for name, field in zip(names, fields, strict=True)])
    return from_parts(type_, length, mask, children=fields)
