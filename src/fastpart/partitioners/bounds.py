"""Range bounds as typed Arrow columns: reading them, matching them to a key's type, and their JSON form."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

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
    """Return an array of our own, which is a struct array if the bounds have several columns."""
    if isinstance(types, list | tuple) and len(types) > 1 and isinstance(bounds, list | tuple):
        types = pa.struct([(f"_{at + 1}", parse_type(each)) for at, each in enumerate(types)])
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
        return (
            f"decimal({18 if type_.precision <= 18 else max(type_.precision, MAX_PRECISION)},{type_.scale})"
        )
    if is_list(type_):
        return f"array<{comparable_form(type_.value_type)}>"
    if pa.types.is_struct(type_):
        return f"struct<{','.join(comparable_form(field.type) for field in type_)}>"
    return str(type_).partition("[")[0].rstrip("0123456789") if pa.types.is_temporal(type_) else str(type_)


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
    """Return the type in which to compare: if it can be, the key's own, so that only the bounds are cast."""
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
        return pa.decimal128(MAX_PRECISION, max(getattr(each, "scale", 0) for each in both))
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
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            nearest = np.array(values, dtype)
            lower = np.nextafter(nearest, dtype.type(-np.inf))
        if strictly:
            lower[np.isnan(nearest)] = np.inf  # Spark orders NaN just above infinity.
        too_high = [
            not rounded < value if strictly else rounded > value
            for rounded, value in zip(nearest.tolist(), values, strict=True)
        ]
        floors = np.where(too_high, lower, nearest)
    else:
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        if strictly:
            values = [math.ceil(value) - 1 if math.isfinite(value) else value for value in values]
        floors = np.array(
            [math.floor(value) if value < high else high for value in values if not value < low], dtype
        )
    return len(bounds) - len(floors), from_numbers(floors)


def _for_json(type_: pa.DataType) -> pa.DataType:
    """Return a type of the same layout whose values JSON can hold whole."""
    if pa.types.is_struct(type_):
        return pa.struct([(f"_{at + 1}", field.type) for at, field in enumerate(type_)])
    if pa.types.is_temporal(type_):
        return pa.int32() if type_.bit_width == 32 else pa.int64()
    return type_


def _to_json(value: Any) -> Any:
    if isinstance(value, list | dict):
        return [_to_json(part) for part in (value.values() if isinstance(value, dict) else value)]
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
    stored = cast_key(bounds, map_type(bounds.type, _for_json))
    return {"type": type_name(bounds.type), "bounds": _to_json(stored.to_pylist())}


def bounds_from_json(type_text: Any, values: Any) -> pa.Array:
    if not isinstance(values, list):
        raise ValueError("its bounds are not a list")
    type_ = parse_type(type_text)
    stored = map_type(type_, _for_json)
    array = objects_to_arrow([_from_json(value, type_) for value in values], stored, "bounds")
    return array if stored == type_ else cast_key(array, stored).view(type_)
