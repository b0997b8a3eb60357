"""Range bounds as typed Arrow columns: reading them, matching them to a key's type, and their JSON form."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.errors import RefusedKeyError, describe_column
from fastpart.keys import Types, cast_key, key_table, parse_type
from fastpart.keys.buffers import dtype_of, from_numbers, structs_of
from fastpart.keys.objects import Name, objects_to_arrow
from fastpart.keys.types import (
    MAX_PRECISION,
    is_list,
    is_number,
    map_type,
    plain_type,
    to_spark_type,
    type_name,
)

_MAX_INT64_DIGITS = 18  # A decimal of up to this precision is compared as a 64-bit integer.


def bounds_type(type_: pa.DataType) -> pa.DataType:
    """Return the one form in which bounds of a type are kept."""

    def change(plain: pa.DataType) -> pa.DataType:
        if pa.types.is_decimal(plain) and plain.precision > MAX_PRECISION >= plain.scale:
            return pa.decimal128(MAX_PRECISION, plain.scale)
        if pa.types.is_duration(plain):
            return pa.duration("us")
        return plain if plain == pa.uint64() else to_spark_type(plain)

    return plain_type(type_, change)


def read_bounds(bounds: Any, types: Types) -> pa.Array:
    """Return a copy of the bounds as an array, which is a struct array if they have several columns."""
    if isinstance(types, list | tuple) and len(types) > 1 and isinstance(bounds, list | tuple):
        types = pa.struct(
            [(f"_{position + 1}", parse_type(key_type)) for position, key_type in enumerate(types)]
        )
    table = key_table([bounds], types)
    columns = [cast_key(column, bounds_type(column.type), "bounds") for column in table.columns]
    # Concatenating copies, so later changes to the caller's memory do not reach the partitioner.
    fields = [pa.concat_arrays([pa.nulls(0, column.type), *column.chunks]) for column in columns]
    return fields[0] if len(fields) == 1 else structs_of(table.column_names, len(table), None, fields)


def comparable_form(type_: pa.DataType) -> str:
    """Return a text that two types share if their values have the same order keys."""
    type_ = plain_type(type_)
    if pa.types.is_integer(type_) and type_ != pa.uint64():
        return "bigint"
    if pa.types.is_decimal(type_):
        is_narrow = type_.precision <= _MAX_INT64_DIGITS
        precision = _MAX_INT64_DIGITS if is_narrow else max(type_.precision, MAX_PRECISION)
        return f"decimal({precision},{type_.scale})"
    if is_list(type_):
        return f"array<{comparable_form(type_.value_type)}>"
    if pa.types.is_struct(type_):
        return f"struct<{','.join(comparable_form(field.type) for field in type_)}>"
    if pa.types.is_temporal(type_):  # Leave out the width and the unit: "time64[us]" becomes "time".
        name, _, _ = str(type_).partition("[")
        return name.rstrip("0123456789")
    return str(type_)


def _can_compare(left: pa.DataType, right: pa.DataType) -> bool:
    if is_list(left) and is_list(right):
        return _can_compare(left.value_type, right.value_type)
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        return len(left) == len(right) and all(
            _can_compare(a.type, b.type) for a, b in zip(left, right, strict=True)
        )
    are_numbers = is_number(left) and is_number(right)
    return are_numbers or pa.null() in (left, right) or comparable_form(left) == comparable_form(right)


def common_type(bounds: pa.Array, key_type: pa.DataType, name: Name) -> pa.DataType:
    """Return the type in which to compare keys with bounds. The key's type is best, since only the bounds are cast."""
    if not _can_compare(bounds.type, key_type):
        raise TypeError(
            f"{describe_column(name)} has type {type_name(key_type)}, which does not compare with bounds of type "
            f"{type_name(bounds.type)}; cast one of them with types="
        )
    wanted = bounds_type(key_type)
    if key_type == pa.null() or comparable_form(wanted) == comparable_form(bounds.type):
        return bounds.type
    try:
        cast_key(bounds, wanted)
    except (RefusedKeyError, TypeError):
        both = (wanted, bounds.type)
        if not is_number(wanted):
            return bounds.type
        if any(map(pa.types.is_floating, both)):
            return pa.float64()
        return pa.decimal128(MAX_PRECISION, max(getattr(type_, "scale", 0) for type_ in both))
    return wanted


def round_down(bounds: pa.Array, key_type: pa.DataType, *, strictly: bool) -> tuple[int, pa.Array]:
    """Replace each bound with the greatest integer or float of ``key_type`` that is not above it.

    Keys of that type compare alike with both. Bounds below all such keys are left out, and their count returned.
    Rounding ``strictly`` also lowers a bound that the type can hold, so that a key which equals it lies above it.
    """
    dtype = dtype_of(key_type)
    values = bounds.drop_null().to_pylist()  # Python compares ints with floats exactly.
    if strictly:
        values = [value for value in values if value != -math.inf]
    round_values = _round_down_to_floats if dtype.kind == "f" else _round_down_to_integers
    floors = round_values(values, dtype, strictly=strictly)
    return len(bounds) - len(floors), from_numbers(floors)


def _round_down_to_floats(values: list[Any], dtype: np.dtype[Any], *, strictly: bool) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        nearest = np.array(values, dtype)
        lower = np.nextafter(nearest, dtype.type(-np.inf))
    pairs = zip(nearest.tolist(), values, strict=True)
    if strictly:
        lower[np.isnan(nearest)] = np.inf  # Spark orders NaN just above infinity.
        too_high = [not rounded < value for rounded, value in pairs]  # This is true for NaN too.
    else:
        too_high = [rounded > value for rounded, value in pairs]
    return np.where(too_high, lower, nearest)


def _round_down_to_integers(values: list[Any], dtype: np.dtype[Any], *, strictly: bool) -> NDArray[Any]:
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    floors = []
    for value in values:
        if strictly and math.isfinite(value):
            value = math.ceil(value) - 1
        if value < low:
            continue
        floors.append(math.floor(value) if value < high else high)  # NaN is above every integer.
    return np.array(floors, dtype)


def _to_json_type(type_: pa.DataType) -> pa.DataType:
    """Return a type of the same layout whose values JSON can hold without loss."""
    if pa.types.is_struct(type_):
        return pa.struct([(f"_{position + 1}", field.type) for position, field in enumerate(type_)])
    if pa.types.is_temporal(type_):
        return pa.int32() if type_.bit_width == 32 else pa.int64()
    return type_


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [_to_json(part) for part in value]
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    return value if isinstance(value, int | None) else str(value)


def _from_json(value: Any, type_: pa.DataType) -> Any:
    if isinstance(value, list) and is_list(type_):
        return [_from_json(part, type_.value_type) for part in value]
    if isinstance(value, list) and pa.types.is_struct(type_):
        return tuple(_from_json(part, field.type) for part, field in zip(value, type_, strict=True))
    return bytes.fromhex(value) if type_ == pa.binary() and value is not None else value


def bounds_to_json(bounds: pa.Array) -> dict[str, Any]:
    stored = cast_key(bounds, map_type(bounds.type, _to_json_type))
    return {"type": type_name(bounds.type), "bounds": _to_json(stored.to_pylist())}


def bounds_from_json(type_text: Any, values: Any) -> pa.Array:
    if not isinstance(values, list):
        raise ValueError("its bounds are not a list")
    type_ = parse_type(type_text)
    stored = map_type(type_, _to_json_type)
    array = objects_to_arrow([_from_json(value, type_) for value in values], stored, "bounds")
    return array if stored == type_ else cast_key(array, stored).view(type_)
