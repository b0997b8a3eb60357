"""Converts the Python objects that the compiled reader does not take: nested, mixed, decimal and library values."""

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

Name = str | int | None  # What an error calls a column: its name, its position, or None for the only one.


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
    _refuse_mixed_types(groups, arrays, name)
    if len(arrays) == 1 and len(arrays[0]) == len(items):
        return arrays[0]
    # Put the groups' values back in row order. A row that is in no group is null.
    grouped_rows = list(chain.from_iterable(rows for rows, _ in groups))
    indices = np.full(len(items), -1)
    indices[grouped_rows] = np.arange(len(grouped_rows))
    return pa.concat_arrays(arrays).take(from_numbers(indices, mask=indices < 0))


def _refuse_mixed_types(groups: list[Any], arrays: list[pa.Array], name: Name) -> None:
    """Raise unless every class of value, as `group_by_class` found them, became the same Arrow type."""
    for (rows, values), array in zip(groups, arrays, strict=True):
        if array.type != arrays[0].type:
            _, first_values = groups[0]
            raise TypeError(
                f"{describe_column(name)} mixes {type(first_values[0]).__name__} ({type_name(arrays[0].type)}) with "
                f"{type(values[0]).__name__} ({type_name(array.type)}), first at row {rows[0]}; say with types= "
                "which one type the column has"
            )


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
        return _convert_decimals(values, target, name)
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
        values = [_dict_to_tuple(value, target, name, row) for row, value in enumerate(values)]
    if isinstance(values[0], tuple | list | np.ndarray):
        if wants_struct or (isinstance(first, tuple) and not wants_list):
            return _convert_tuples(values, target if wants_struct else None, name, nan_is_null, depth)
        return _convert_lists(values, target if wants_list else None, name, nan_is_null, depth)
    if isinstance(first, str):
        row = next(row for row, text in enumerate(values) if from_objects([text]) is None)
        raise RefusedKeyError(name, row, "it has a lone surrogate, which UTF-8 cannot hold")
    hints: dict[type, str] = {
        dict: "; a map is never a key, and a struct needs types='struct<...>'",
        bytearray: "; pass bytes",
    }
    raise TypeError(
        f"{describe_column(name)} holds {type(first).__name__} values that cannot be keys{hints.get(type(first), '')}"
    )


def _dict_to_tuple(value: dict[Any, Any], target: pa.StructType, name: Name, row: int) -> tuple[Any, ...]:
    positions, parts = match_names(list(map(str, value)), target.names), list(value.values())
    num_matched = len(positions) - positions.count(None)
    if num_matched < len(value):
        raise RefusedKeyError(name, row, f"its fields {list(value)} are not those of {type_name(target)}")
    return tuple(None if position is None else parts[position] for position in positions)


def _convert_pandas_times(values: list[Any], name: Name) -> pa.Array:
    array = to_arrow(from_numpy(np.array(list(map(methodcaller("to_numpy"), values)))), name)
    is_duration = pa.types.is_duration(array.type)
    zone = "UTC" if getattr(values[0], "tzinfo", None) else None
    try:  # Microseconds, as Python's own classes have, unless there is a finer part.
        return array.cast(pa.duration("us") if is_duration else pa.timestamp("us", zone))
    except pa.ArrowInvalid:
        return array if is_duration else array.view(pa.timestamp(array.type.unit, zone))


def _convert_decimals(values: list[Any], target: pa.DataType | None, name: Name) -> pa.Array:
    """Read decimals and huge integers. Without a target, they get a type that only PySpark's rule accepts."""
    numbers = list(map(Decimal, values))
    if target is None or not pa.types.is_decimal(target):
        exponents = set(map(attrgetter("exponent"), map(Decimal.as_tuple, numbers)))
        scale = max((-exponent for exponent in exponents if isinstance(exponent, int)), default=0)
        target = pa.decimal256(WIDEST_DECIMAL, min(max(scale, 0), WIDEST_DECIMAL))
    data = unscaled_bytes(numbers, target.precision, target.scale, target.byte_width)
    row = len(data) // target.byte_width  # The data stops before the first number that does not fit.
    if row < len(numbers):
        raise RefusedKeyError(
            name, row, f"{numbers[row]:.80} cannot be read as {type_name(target)} without loss"
        )
    return from_parts(target, len(numbers), None, data)


def _convert_tuples(
    values: list[Any], target: pa.DataType | None, name: Name, nan_is_null: bool, depth: int
) -> pa.Array:
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    size = int(sizes[0]) if target is None else len(target)
    wrong_rows = np.flatnonzero(sizes != size)
    if len(wrong_rows):
        row = int(wrong_rows[0])
        raise RefusedKeyError(name, row, f"it has {sizes[row]} elements where {size} were expected")
    elements = list(chain.from_iterable(values))
    fields = []
    for position in range(size):
        field_type = None if target is None else target.field(position).type
        fields.append(objects_to_arrow(elements[position::size], field_type, name, nan_is_null, depth + 1))
    return structs_of([f"_{position + 1}" for position in range(size)], len(values), None, fields)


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
