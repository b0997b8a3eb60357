"""A kernel's column as an Arrow array, for the casts and samples that pyarrow does."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._kernels.keys.columns import KINDS, Column
from fastpart._kernels.keys.objects import from_objects
from fastpart.errors import describe_column
from fastpart.keys.buffers import from_numbers, from_parts

# The object reader keeps all of these as int64.
_OBJECT_TYPES = {
    KINDS["double"]: pa.float64(),
    KINDS["timestamp"]: pa.timestamp("us"),
    KINDS["time"]: pa.time64("us"),
    KINDS["duration"]: pa.duration("us"),
}
_STRING_ROWS = 1 << 18  # NumPy's strings pass through Python objects, this many at a time.


def to_arrow(column: Column, name: str | int | None = None) -> Any:
    """Return an Arrow array or chunked array with the column's values, as they were before any `retype`."""
    values, mask, kind = column.values, column.mask, column.kind
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if kind == KINDS["void"]:
        return pa.nulls(column.length)
    if column.offsets is not None:
        type_ = pa.large_string() if kind == KINDS["string"] else pa.large_binary()
        return from_parts(type_, column.length, mask, column.offsets, values)
    letter = values.dtype.kind
    if letter in "SUT":
        return _strings_to_arrow(values, mask, name)
    if letter in "mM" and kind != KINDS["unsupported"]:
        mask = np.isnat(values) if mask is None else np.isnat(values) | mask
        if letter + np.datetime_data(values.dtype)[0] in ("Mh", "Mm", "mD", "mh", "mm"):
            values = values.astype(f"{letter}8[s]")
    elif letter == "f" and column.nan_is_null:
        mask = np.isnan(values) if mask is None else np.isnan(values) | mask
    elif letter == "V" and kind == KINDS["binary"]:
        return from_numbers(values, mask, pa.binary(values.itemsize))
    elif letter not in "biuf" or values.itemsize > 8:
        raise TypeError(f"{describe_column(name)} has NumPy type {values.dtype}, which cannot be a key")
    if kind == KINDS["date"]:
        return from_numbers(values.astype(np.int64), mask).cast(pa.int32()).view(pa.date32())
    if letter == "i" and kind in _OBJECT_TYPES:
        return from_numbers(values, mask, pa.timestamp("us", "UTC") if column.zoned else _OBJECT_TYPES[kind])
    return from_numbers(values, mask)


def _strings_to_arrow(values: Any, mask: Any, name: str | int | None) -> pa.Array:
    type_ = pa.large_binary() if values.dtype.kind == "S" else pa.large_string()
    nulls = (getattr(values.dtype, "na_object", None),)
    pieces = [pa.nulls(0, type_)]
    for start in range(0, len(values), _STRING_ROWS):
        objects = values[start : start + _STRING_ROWS].astype(object)
        if mask is not None:
            objects[mask[start : start + _STRING_ROWS]] = None
        if (column := from_objects(objects, nulls, True)) is None:
            raise ValueError(f"{describe_column(name)} has a lone surrogate, which UTF-8 cannot hold")
        pieces.append(to_arrow(column).cast(type_))
    return pa.concat_arrays(pieces)
