"""Encodes keys as uint64 codes or as byte strings, whose plain order is Spark's order of the keys.

To sort or group rows, call `keys.sort_keys.make_sort_keys`, which comes here only if no cheaper form will do.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._checks import check_choice
from fastpart._kernels.keys.columns import KINDS, Column
from fastpart._kernels.order.encoding import OrderBytes, OrderCodes
from fastpart._runtime.threads import run_ranges
from fastpart.errors import KernelRefusalError
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, to_numbers, to_single_array
from fastpart.keys.columns import read_keys
from fastpart.keys.schemes import INTEGERS, Scheme
from fastpart.keys.types import kind_mask, plain_type

_NUMERIC_TYPES = f"boolean, {INTEGERS}, float, double, date, timestamp, time, duration, other duration"
_ORDERED_TYPES = f"{_NUMERIC_TYPES}, decimal, string, binary, uuid, array, struct"
ORDERS = {
    "sql": Scheme("Spark SQL's order", _ORDERED_TYPES),
    "jvm": Scheme(
        "the JVM's order",
        _ORDERED_TYPES.replace(", uuid", ""),
        {"null": "the JVM's order has no place for null; order='sql' puts nulls first"},
    ),
}
_CODED_KINDS = kind_mask(_NUMERIC_TYPES)
# Types that are stored as int32 or int64 and sort as those do. The one id stands for timestamps of every unit.
_SIGNED_DTYPES = {
    pa.int32().id: np.dtype(np.int32),
    pa.int64().id: np.dtype(np.int64),
    pa.date32().id: np.dtype(np.int32),
    pa.timestamp("us").id: np.dtype(np.int64),
}
SIGNED_INTEGER_TYPE_IDS = set(_SIGNED_DTYPES)
_MAX_CODED_DIGITS = 18  # A decimal of up to this precision fits in 64 bits.
_MIN_ROWS_PER_THREAD = 20_000


class _KernelOptions(NamedTuple):
    is_jvm: bool
    keeps_units: bool


def has_codes(columns: list[Column]) -> bool:
    """Tell whether the key is one column of values that each fit a uint64."""
    if len(columns) != 1:
        return False
    if columns[0].kind == KINDS["decimal"]:
        return plain_type(columns[0].values.type).precision <= _MAX_CODED_DIGITS
    return bool(_CODED_KINDS >> columns[0].kind & 1)


def order_keys(*sources: Any, order: str = "sql", binary: bool = False) -> NDArray[np.uint64] | pa.Array:
    """Return one value a row, such that those values sort and group as the keys do in Spark.

    They are uint64 for one column of numbers without nulls, unless ``binary`` is set, and otherwise byte strings.
    With ``binary``, the results of two calls are comparable if the key types are the same.

    >>> order_keys([float("nan"), 0.0, -1.5, -0.0]).argsort(stable=True).tolist()
    [2, 1, 3, 0]
    """
    check_choice(order, "order", ORDERS)
    return order_columns(read_keys(sources), order, binary, keep_units=True)


def order_columns(
    columns: list[Column], order: str, binary: bool = False, keep_units: bool = False
) -> NDArray[np.uint64] | pa.Array:
    """Encode columns that `read_keys` has described, as `order_keys` does.

    Times are converted to microseconds, as a range partitioner's bounds are, unless ``keep_units`` is set.
    """
    scheme, options = ORDERS[order], _KernelOptions(is_jvm=order == "jvm", keeps_units=keep_units)
    try:
        if not binary and has_codes(columns):
            try:
                return scheme.bind(OrderCodes(*options)).apply(columns).view(np.uint64)
            except KernelRefusalError as refusal:
                if refusal.args[0] != "null":  # A null has no code, but it has a byte string.
                    raise
        return _encode_as_bytes(columns, scheme, options)
    except KernelRefusalError as refusal:
        raise scheme.explain(refusal, columns) from None


def _encode_as_bytes(columns: list[Column], scheme: Scheme, options: _KernelOptions) -> pa.Array:
    length = scheme.bind(OrderBytes(*options)).check(columns)
    offsets = np.zeros(length + 1, np.int64)
    ends = offsets[1:]

    def encode_range(start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        kernel: Any = scheme.bind(OrderBytes(*options))
        kernel.apply_to_range(columns, start, stop, ends)
        return ends[start:stop], np.frombuffer(kernel if start < stop else b"", np.uint8)

    ranges = run_ranges(encode_range, length, _MIN_ROWS_PER_THREAD)
    if len(ranges) == 1:
        _, data = ranges[0]
        return from_parts(pa.large_binary(), length, None, offsets, data)
    data = np.empty(sum(len(range_data) for _, range_data in ranges), np.uint8)
    size = 0
    while ranges:  # Each range's bytes are freed as soon as they are copied.
        range_ends, range_data = ranges.pop(0)
        range_ends += size  # This is a view of the offsets.
        data[size : size + len(range_data)] = range_data
        size += len(range_data)
    return from_parts(pa.large_binary(), length, None, offsets, data)


def view_as_integers(*columns: Any) -> NDArray[Any] | None:
    """View the key as signed integers if it is one integer, date or timestamp column without nulls; or return None."""
    column = columns[0]
    dtype = _SIGNED_DTYPES.get(column.type.id)
    if len(columns) > 1 or dtype is None or column.null_count:
        return None
    return to_numbers(to_single_array(column), dtype)


def is_not_negative_zero(floats: pa.Array) -> pa.Array:
    """Return a column that, as the next sort key, puts -0.0 before the 0.0 that Spark holds equal to it."""
    values = to_numbers(floats)
    is_negative_zero = (values == 0) & np.signbit(values)
    is_null = null_mask(floats)
    if is_null is not None:
        is_negative_zero &= ~is_null
    return from_numbers(~is_negative_zero)


def ascending_rows(keys: NDArray[np.uint64] | pa.Array) -> NDArray[np.bool_]:
    """Tell for each sort key but the first whether it is greater than the one before."""
    if isinstance(keys, np.ndarray):
        return keys[1:] > keys[:-1]
    return to_numbers(pc.greater(keys[1:], keys[:-1]).cast(pa.uint8()), bool)


def rank_rows(keys: NDArray[np.uint64] | pa.Array) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return the row indices that sort the keys stably, and where among them each distinct key starts."""
    # Assigning keys does not sort, so start-up should not pay for this import.
    from fastpart._kernels.order.sort import argsort

    rows = argsort(keys)
    ordered = keys[rows] if isinstance(keys, np.ndarray) else keys.take(from_numbers(rows))
    return rows, np.flatnonzero(np.concatenate([[len(rows) > 0], ascending_rows(ordered)]))
