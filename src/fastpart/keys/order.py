"""Keys as values that sort and group as Spark's do."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._checks import check_choice
from fastpart._kernels.keys.columns import KINDS, Column
from fastpart._kernels.order.encoding import OrderBytes, OrderCodes
from fastpart._runtime.threads import run_ranges
from fastpart.errors import KernelRefusalError
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, one_array, to_numbers
from fastpart.keys.columns import read_keys
from fastpart.keys.schemes import INTEGERS, Scheme
from fastpart.keys.types import kind_mask, plain_type

_NUMBERS = f"boolean, {INTEGERS}, float, double, date, timestamp, time, duration, other duration"
_ORDERED = f"{_NUMBERS}, decimal, string, binary, uuid, array, struct"
ORDERS = {
    "sql": Scheme("Spark SQL's order", _ORDERED),
    "jvm": Scheme(
        "the JVM's order",
        _ORDERED.replace(", uuid", ""),
        {"null": "the JVM's order has no place for null; order='sql' puts nulls first"},
    ),
}
_CODED = kind_mask(_NUMBERS)
COUNTS = {kind.id for kind in (pa.int32(), pa.int64(), pa.date32(), pa.timestamp("us"))}
_MIN_ROWS_PER_THREAD = 20_000


def has_codes(columns: list[Column]) -> bool:
    """Tell whether the key is one column of values that each fit a uint64."""
    if len(columns) != 1:
        return False
    if columns[0].kind == KINDS["decimal"]:
        return plain_type(columns[0].values.type).precision <= 18
    return bool(_CODED >> columns[0].kind & 1)


def order_keys(*sources: Any, order: str = "sql", binary: bool = False) -> NDArray[np.uint64] | pa.Array:
    """Return one value a row, such that those values sort and group as the keys do in Spark.

    They are uint64 for one column of numbers without nulls, unless ``binary`` is set, and otherwise byte strings.
    Those of two calls compare if the key types are the same.

    >>> order_keys([float("nan"), 0.0, -1.5, -0.0]).argsort(stable=True).tolist()
    [2, 1, 3, 0]
    """
    check_choice(order, "order", ORDERS)
    return order_columns(read_keys(sources), order, binary, keep_units=True)


def order_columns(
    columns: list[Column], order: str, binary: bool = False, keep_units: bool = False
) -> NDArray[np.uint64] | pa.Array:
    """Do as `order_keys`, but with times in microseconds unless ``keep_units`` is set."""
    scheme, options = ORDERS[order], (order == "jvm", keep_units)
    try:
        if not binary and has_codes(columns):
            try:
                return scheme.bind(OrderCodes(*options)).apply(columns).view(np.uint64)
            except KernelRefusalError as refusal:
                if refusal.args[0] != "null":
                    raise
        return _encode(columns, scheme, options)
    except KernelRefusalError as refusal:
        raise scheme.explain(refusal, columns) from None


def _encode(columns: list[Column], scheme: Scheme, options: tuple[bool, bool]) -> pa.Array:
    length = scheme.bind(OrderBytes(*options)).check(columns)
    offsets = np.zeros(length + 1, np.int64)
    ends = offsets[1:]

    def encode_range(start: int, stop: int) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        kernel: Any = scheme.bind(OrderBytes(*options))
        kernel.apply_to_range(columns, start, stop, ends)
        return ends[start:stop], np.frombuffer(kernel if start < stop else b"", np.uint8)

    pieces, size = run_ranges(encode_range, length, _MIN_ROWS_PER_THREAD), 0
    if len(pieces) == 1:
        return from_parts(pa.large_binary(), length, None, offsets, pieces[0][1])
    data = np.empty(sum(len(piece) for _, piece in pieces), np.uint8)
    while pieces:  # Each piece is freed as soon as it is copied.
        piece_ends, piece = pieces.pop(0)
        piece_ends += size
        data[size : size + len(piece)] = piece
        size += len(piece)
    return from_parts(pa.large_binary(), length, None, offsets, data)


def plain_integers(*columns: Any) -> NDArray[Any] | None:
    """Return a lone column of signed counts without nulls as it lies, since it orders and groups as it is."""
    column = columns[0]
    if len(columns) > 1 or column.type.id not in COUNTS or column.null_count:
        return None
    return to_numbers(one_array(column))


def is_not_negative_zero(floats: pa.Array) -> pa.Array:
    """Return a column that, as the next sort key, puts -0.0 before the 0.0 that Spark holds equal to it."""
    values = to_numbers(floats)
    is_negative_zero = (values == 0) & np.signbit(values)
    if (is_null := null_mask(floats)) is not None:
        is_negative_zero &= ~is_null
    return from_numbers(~is_negative_zero)


def ascending_rows(keys: NDArray[np.uint64] | pa.Array) -> NDArray[np.bool_]:
    """Tell for each of `order_keys`' values but the first whether it is above the one before."""
    if isinstance(keys, np.ndarray):
        return keys[1:] > keys[:-1]
    return to_numbers(pc.greater(keys[1:], keys[:-1]).cast(pa.uint8()), bool)


def rank_rows(keys: NDArray[np.uint64] | pa.Array) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return the stable order of `order_keys`' values, and where in that order each distinct value starts."""
    from fastpart._kernels.order.sort import (
        argsort,
    )  # Only sampling needs it, so start-up does not pay for it.

    rows = argsort(keys)
    ordered = keys[rows] if isinstance(keys, np.ndarray) else keys.take(from_numbers(rows))
    return rows, np.flatnonzero(np.concatenate([[len(rows) > 0], ascending_rows(ordered)]))
