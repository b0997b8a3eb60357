"""Python objects that the compiled reader leaves: nested, mixed, decimal and other libraries' values."""

import datetime
import sys
import uuid
from decimal import Decimal
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._kernels.keys.columns import MAX_NESTING, Column, from_numpy
from fastpart._kernels.keys.objects import from_objects, group_by_class, unscaled_bytes
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.keys.buffers import from_numbers, from_parts, lists_of, structs_of
from fastpart.keys.casts import cast_key
from fastpart.keys.export import to_arrow
from fastpart.keys.names import match_names
from fastpart.keys.types import NANO_TIMESTAMP, WIDEST_DECIMAL, is_list, type_name

Name = str | int | None


def null_markers() -> tuple[object, ...]:
    """Return the objects, other than None, that stand for null in the libraries now loaded."""
    pandas, masked = sys.modules.get("pandas"), sys.modules.get("numpy.ma")
    return (getattr(pandas, "NA", None), getattr(pandas, "NaT", None), getattr(masked, "masked", None))


def read_plain_objects(items: Any, nan_is_null: bool) -> Column | None:
    return from_objects(items, null_markers(), nan_is_null)


def objects_to_arrow(
    items: Any, target: pa.DataType | None, name: Name, nan_is_null: bool = False, depth: int = 0
) -> pa.Array:
    """Convert a list or an object array, to ``target`` if one is given."""
    if depth > MAX_NESTING:
        raise ValueError(f"a key may be nested at most {MAX_NESTING} levels deep")
    if (column := read_plain_objects(items, nan_is_null)) is not None:
        return to_arrow(column) if target is None else cast_key(to_arrow(column), target, name)

    groups = group_by_class(items, null_markers(), nan_is_null)
    arrays = []
    for rows, values in groups:
        try:
            array = _convert_class(values, target, name, nan_is_null, depth)
            arrays.append(array if target is None else cast_key(array, target, name))
        except RefusedKeyError as error:
            raise RefusedKeyError(name, rows[error.row], error.problem) from None
    for (rows, values), array in zip(groups, arrays, strict=True):
        if array.type != arrays[0].type:
            raise TypeError(
                f"{describe_column(name)} mixes {type(groups[0][1][0]).__name__} ({type_name(arrays[0].type)}) with "
                f"{type(values[0]).__name__} ({type_name(array.type)}), first at row {rows[0]}; say with types= "
                "which one type the column has"
            )
    if len(arrays) == 1 and len(arrays[0]) == len(items):
        return arrays[0]
    places = np.full(len(items), -1)
    places[list(chain.from_iterable(rows for rows, _ in groups))] = np.arange(sum(map(len, arrays)))
    return pa.concat_arrays(arrays).take(from_numbers(places, places < 0))


def _convert_class(
    values: list[Any], target: pa.DataType | None, name: Name, nan_is_null: bool, depth: int
) -> pa.Array:
    """Convert values that are all of one class, none of them null."""
    first = values[0]
    if (column := from_objects(values)) is not None:
        return to_arrow(column)
    if isinstance(first, np.generic):
        return to_arrow(from_numpy(np.array(values), None, nan_is_null), name)
    if isinstance(first, pa.Scalar):
        return pa.array(values, first.type)
    if isinstance(first, int | Decimal):
        return _convert_digits(values, target, name)
    if isinstance(first, uuid.UUID):
        return objects_to_arrow(list(map(attrgetter("bytes"), values)), pa.uuid(), name)
    if isinstance(first, bytearray | memoryview) and target is not None:
        return objects_to_arrow(list(map(bytes, values)), None, name)
    if isinstance(first, datetime.datetime | datetime.timedelta) and hasattr(first, "to_numpy"):
        return _convert_pandas_times(values, name)
    if isinstance(first, pa.MonthDayNano):
        parts = np.array(list(map(tuple, values)), "i4,i4,i8")
        return from_numbers(parts, None, pa.month_day_nano_interval())
    wants_struct = target is not None and pa.types.is_struct(target) and target != NANO_TIMESTAMP
    wants_list = target is not None and is_list(target)
    if isinstance(first, dict) and target is not None and wants_struct:
        values = [_fields_in_order(value, target, name, row) for row, value in enumerate(values)]
    if isinstance(values[0], tuple | list | np.ndarray):
        if wants_struct or (isinstance(first, tuple) and not wants_list):
            return _convert_tuples(values, target if wants_struct else None, name, nan_is_null, depth)
        return _convert_lists(values, target if wants_list else None, name, nan_is_null, depth)
    if isinstance(first, str):
        row = next(row for row, text in enumerate(values) if from_objects([text]) is None)
        raise RefusedKeyError(name, row, "it has a lone surrogate, which UTF-8 cannot hold")
    hint: dict[type, str] = {
        dict: "; a map is never a key, and a struct needs types='struct<...>'",
        bytearray: "; pass bytes",
    }
    raise TypeError(
        f"{describe_column(name)} holds {type(first).__name__} values that cannot be keys{hint.get(type(first), '')}"
    )


def _fields_in_order(value: dict[Any, Any], target: pa.StructType, name: Name, row: int) -> tuple[Any, ...]:
    positions, parts = match_names(list(map(str, value)), target.names), list(value.values())
    if len(positions) - positions.count(None) < len(value):
        raise RefusedKeyError(name, row, f"its fields {list(value)} are not those of {type_name(target)}")
    return tuple(None if at is None else parts[at] for at in positions)


def _convert_pandas_times(values: list[Any], name: Name) -> pa.Array:
    array = to_arrow(from_numpy(np.array(list(map(methodcaller("to_numpy"), values)))), name)
    is_duration, zone = (
        pa.types.is_duration(array.type),
        "UTC" if getattr(values[0], "tzinfo", None) else None,
    )
    try:  # Microseconds, as Python's own classes have, unless there is a finer part.
        return array.cast(pa.duration("us") if is_duration else pa.timestamp("us", zone))
    except pa.ArrowInvalid:
        return array if is_duration else array.view(pa.timestamp(array.type.unit, zone))


def _convert_digits(values: list[Any], target: pa.DataType | None, name: Name) -> pa.Array:
    """Read decimals and huge integers. Without a target, they get a type that only PySpark's rule accepts."""
    numbers = list(map(Decimal, values))
    if target is None or not pa.types.is_decimal(target):
        exponents = set(map(attrgetter("exponent"), map(Decimal.as_tuple, numbers)))
        scale = max((-exponent for exponent in exponents if isinstance(exponent, int)), default=0)
        target = pa.decimal256(WIDEST_DECIMAL, min(max(scale, 0), WIDEST_DECIMAL))
    data = unscaled_bytes(numbers, target.precision, target.scale, target.byte_width)
    if (row := len(data) // target.byte_width) < len(numbers):
        raise RefusedKeyError(
            name, row, f"{numbers[row]:.80} cannot be read as {type_name(target)} without loss"
        )
    return from_parts(target, len(numbers), None, data)


def _convert_tuples(
    values: list[Any], target: pa.DataType | None, name: Name, nan_is_null: bool, depth: int
) -> pa.Array:
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    size = int(sizes[0]) if target is None else len(target)
    if (odd := np.flatnonzero(sizes != size)).size:
        raise RefusedKeyError(
            name, int(odd[0]), f"it has {sizes[odd[0]]} elements where {size} were expected"
        )
    elements = list(chain.from_iterable(values))
    fields = [
        objects_to_arrow(
            elements[at::size], None if target is None else target[at].type, name, nan_is_null, depth + 1
        )
        for at in range(size)
    ]
    return structs_of([f"_{at + 1}" for at in range(size)], len(values), None, fields)


def _convert_lists(
    values: list[Any], target: pa.DataType | None, name: Name, nan_is_null: bool, depth: int
) -> pa.Array:
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    element_type = None if target is None else target.value_type
    try:
        elements = objects_to_arrow(
            list(chain.from_iterable(values)), element_type, name, nan_is_null, depth + 1
        )
    except RefusedKeyError as error:
        row = int(np.searchsorted(np.cumsum(lengths), error.row, side="right"))
        raise RefusedKeyError(name, row, error.problem) from None
    return lists_of(lengths, None, elements)
