"""What a manifest entry says of a data file's columns, in the form by which files are skipped without being opened."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.conversions import from_bytes
from pyiceberg.transforms import (
    DayTransform,
    HourTransform,
    IdentityTransform,
    MonthTransform,
    TruncateTransform,
    YearTransform,
)

from fastpart.io.formats.interface import ColumnStatistics

_NUMPY_UNITS: dict[Any, str] = {
    YearTransform: "Y",
    MonthTransform: "M",
    DayTransform: "D",
    HourTransform: "h",
}


def read_bounds(
    entry: Any, field_id: int, iceberg_type: Any, data_type: pa.DataType
) -> ColumnStatistics | None:
    """Return what the entry's counts and bounds say of a column. A bound may be shortened, but is still a bound."""
    null_count = (entry.null_value_counts or {}).get(field_id)
    if null_count == entry.record_count:
        return ColumnStatistics(None, None, True)
    lower, upper = (entry.lower_bounds or {}).get(field_id), (entry.upper_bounds or {}).get(field_id)
    if lower is None or upper is None:
        return None

    def decode(bound: bytes) -> Any:
        if data_type in (pa.string(), pa.binary()):
            return bound
        if pa.types.is_integer(data_type) or pa.types.is_temporal(data_type):
            return int.from_bytes(
                bound, "little", signed=True
            )  # It has 4 bytes if the column was an int at the time.
        return from_bytes(iceberg_type, bound)

    return ColumnStatistics(decode(lower), decode(upper), null_count != 0)


def read_partition_range(transform: Any, value: Any, data_type: pa.DataType) -> ColumnStatistics | None:
    """Return the range of a column's values that have one value of a partition field."""
    is_ordered = (
        isinstance(transform, IdentityTransform | TruncateTransform) or type(transform) in _NUMPY_UNITS
    )
    if not is_ordered:
        return None
    if value is None:
        return ColumnStatistics(None, None, True)
    if isinstance(value, str):
        value = value.encode()
    if isinstance(transform, IdentityTransform):
        is_comparable = isinstance(value, int) or not pa.types.is_temporal(data_type)
        return ColumnStatistics(value, value, False) if is_comparable else None
    if isinstance(transform, TruncateTransform):
        if data_type == pa.string():
            return ColumnStatistics(value, value + b"\xff", False)  # No byte of UTF-8 is that large.
        # Truncating the least integers overflows, and gives values near the greatest.
        is_safe = pa.types.is_integer(data_type) and value + transform.width < 2**31
        return ColumnStatistics(value, value + transform.width - 1, False) if is_safe else None
    if not isinstance(value, int) or value <= 0:  # Old writers put times before 1970 in the wrong partition.
        return None
    own_unit, column_unit = _NUMPY_UNITS[type(transform)], getattr(data_type, "unit", "D")
    start, stop = (
        np.array([value, value + 1], f"datetime64[{own_unit}]")
        .astype(f"datetime64[{column_unit}]")
        .astype(np.int64)
        .tolist()
    )
    return ColumnStatistics(start, stop - 1, False) if start < stop else None
