"""A kernel's column as an Arrow array, for the casts and samples that pyarrow does."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._kernels.keys.columns import KINDS, Column
from fastpart._kernels.keys.objects import from_objects
from fastpart.errors import describe_column
from fastpart.keys.buffers import from_numbers, from_parts

# The reader of Python objects stores each of these kinds in an int64 array.
_OBJECT_TYPES = {
    KINDS["double"]: pa.float64(),
    KINDS["timestamp"]: pa.timestamp("us"),
    KINDS["time"]: pa.time64("us"),
    KINDS["duration"]: pa.duration("us"),
}
_STRING_BATCH_ROWS = (
    1 << 18
)  # NumPy's strings are converted through Python objects; this bounds their memory.
# NumPy's time units that Arrow lacks, by dtype kind: "M" is datetime64 and "m" is timedelta64.
_COARSE_UNITS = {"M": ("h", "m"), "m": ("D", "h", "m")}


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
    dtype_kind = values.dtype.kind
    if dtype_kind in "SUT":
        return _strings_to_arrow(values, mask, name)
    if dtype_kind in "mM" and kind != KINDS["unsupported"]:
        mask = np.isnat(values) if mask is None else np.isnat(values) | mask
        unit, _ = np.datetime_data(values.dtype)
        if unit in _COARSE_UNITS[dtype_kind]:
            values = values.astype(f"{dtype_kind}8[s]")
    elif dtype_kind == "f" and column.nan_is_null:
        mask = np.isnan(values) if mask is None else np.isnan(values) | mask
    elif dtype_kind == "V" and kind == KINDS["binary"]:
        return from_numbers(values, mask, pa.binary(values.itemsize))
    elif dtype_kind not in "biuf" or values.itemsize > 8:
        raise TypeError(f"{describe_column(name)} has NumPy type {values.dtype}, which cannot be a key")
    if kind == KINDS["date"]:
        return from_numbers(values.astype(np.int64), mask).cast(pa.int32()).view(pa.date32())
    if dtype_kind == "i" and kind in _OBJECT_TYPES:
        return from_numbers(values, mask, pa.timestamp("us", "UTC") if column.zoned else _OBJECT_TYPES[kind])
    return from_numbers(values, mask)


def _strings_to_arrow(values: Any, mask: Any, name: str | int | None) -> pa.Array:
    type_ = pa.large_binary() if values.dtype.kind == "S" else pa.large_string()
    null_markers = (getattr(values.dtype, "na_object", None),)
    chunks = [pa.nulls(0, type_)]
    for start in range(0, len(values), _STRING_BATCH_ROWS):
        objects = values[start : start + _STRING_BATCH_ROWS].astype(object)
        if mask is not None:
            objects[mask[start : start + _STRING_BATCH_ROWS]] = None
        column = from_objects(objects, null_markers, nan_is_null=True)
        if column is None:
            raise ValueError(f"{describe_column(name)} has a lone surrogate, which UTF-8 cannot hold")
        chunks.append(to_arrow(column).cast(type_))
    return pa.concat_arrays(chunks)
