"""Walks nested Arrow types, and strips their physical form.

A type's physical form is how its values are stored: as a dictionary, run ends, views or large offsets. A plain type
has none of those.
"""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import pyarrow as pa

TypeChange: TypeAlias = Callable[[pa.DataType], pa.DataType]
Result = TypeVar("Result")

MAX_PRECISION = 38
WIDEST_DECIMAL = 76  # The digits of Arrow's widest decimal, which casts use as an intermediate type.
_MAX_CACHED_SCHEMAS = 8  # A job sees only a few schemas, and each look-up compares with all that are cached.

# The signed type that Spark reads each unsigned Parquet column as.
_SIGNED_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
}

_LARGE_TYPE_OF_VIEW = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_PLAIN_FORMS = {
    **dict.fromkeys([pa.large_string().id, pa.string_view().id], pa.string()),
    **dict.fromkeys([pa.large_binary().id, pa.binary_view().id, pa.binary(1).id], pa.binary()),
    pa.date64().id: pa.date32(),
}
_LIST_FACTORIES = {
    pa.ListType: pa.list_,
    pa.FixedSizeListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


def is_list(type_: pa.DataType) -> bool:
    return type(type_) in _LIST_FACTORIES


def is_view(type_: pa.DataType) -> bool:
    return type_.id in _LARGE_TYPE_OF_VIEW


def is_list_view(type_: pa.DataType) -> bool:
    return pa.types.is_list_view(type_) or pa.types.is_large_list_view(type_)


def is_number(type_: pa.DataType) -> bool:
    return pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_decimal(type_)


def is_same_nesting(type_: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types are both structs, both lists or both maps."""
    return any(test(type_) and test(other) for test in (pa.types.is_struct, is_list, pa.types.is_map))


def child_fields(type_: pa.DataType) -> list[pa.Field]:
    """Return a struct's fields, a list's item, or a map's key and value."""
    if pa.types.is_map(type_):
        return [type_.key_field, type_.item_field]
    return list(map(type_.field, range(type_.num_fields)))


def with_child_fields(type_: pa.DataType, fields: list[pa.Field]) -> pa.DataType:
    """Return a struct, a plain list or a map that has these in place of its `child_fields`."""
    if pa.types.is_struct(type_):
        return pa.struct(fields)
    if pa.types.is_map(type_):
        return pa.map_(*fields)
    return pa.list_(fields[0])


def map_type(type_: pa.DataType, change: TypeChange) -> pa.DataType:
    """Apply ``change`` to each type within this one, innermost first, and then to the result."""

    def map_field(field: pa.Field) -> pa.Field:
        return field.with_type(map_type(field.type, change))

    if isinstance(type_, pa.DictionaryType):
        type_ = pa.dictionary(type_.index_type, map_type(type_.value_type, change), type_.ordered)
    elif isinstance(type_, pa.RunEndEncodedType):
        type_ = pa.run_end_encoded(type_.run_end_type, map_type(type_.value_type, change))
    elif isinstance(type_, pa.MapType):
        type_ = pa.map_(map_field(type_.key_field), map_field(type_.item_field), type_.keys_sorted)
    elif isinstance(type_, pa.StructType):
        type_ = pa.struct(map(map_field, type_))
    elif isinstance(type_, pa.FixedSizeListType):
        type_ = pa.list_(map_field(type_.value_field), type_.list_size)
    elif build := _LIST_FACTORIES.get(type(type_)):
        type_ = build(map_field(type_.value_field))
    return change(type_)


def count_nesting(type_: pa.DataType) -> int:
    """Return how many lists, maps and structs lie around the innermost value of a plain type."""
    return max((1 + count_nesting(field.type) for field in child_fields(type_)), default=0)


def contains_type(type_: pa.DataType, test: Callable[[pa.DataType], bool]) -> bool:
    """Tell whether a type, or any type within it, passes ``test``."""
    if isinstance(type_, pa.BaseExtensionType):
        return contains_type(type_.storage_type, test)
    if isinstance(type_, pa.DictionaryType):
        return test(type_) or contains_type(type_.value_type, test)
    if not type_.num_fields:
        return test(type_)
    return test(type_) or any(
        contains_type(type_.field(index).type, test) for index in range(type_.num_fields)
    )


def cache_by_schema(describe: Callable[[pa.Schema], Result]) -> Callable[[pa.Schema], Result]:
    """Keep a function's last few answers. Comparing schemas is far quicker than hashing one, or than walking it."""
    recent: deque[tuple[pa.Schema, Result]] = deque(maxlen=_MAX_CACHED_SCHEMAS)

    def describe_with_cache(schema: pa.Schema) -> Result:
        for cached_schema, answer in tuple(recent):  # A copy, because another thread may add to the cache.
            if cached_schema.equals(schema):
                return answer
        answer = describe(schema)
        recent.appendleft((schema, answer))
        return answer

    return describe_with_cache


def plain_type(type_: pa.DataType, then: TypeChange | None = None) -> pa.DataType:
    """Return a type without its physical form: no dictionary, run ends, view or large offsets, at any depth.

    ``then`` may change each plain type further.
    """
    if then is None:
        return map_type(type_, _to_plain)
    return map_type(type_, lambda inner: then(_to_plain(inner)))


def _to_plain(type_: pa.DataType) -> pa.DataType:
    """Do as `plain_type` for the outermost level only."""
    if isinstance(type_, pa.DictionaryType | pa.RunEndEncodedType):
        return type_.value_type
    if type_.id in _PLAIN_FORMS:
        return _PLAIN_FORMS[type_.id]
    if isinstance(type_, pa.JsonType):
        return pa.string()
    if pa.types.is_decimal(type_) and type_.precision <= MAX_PRECISION:
        return pa.decimal128(type_.precision, type_.scale)
    if isinstance(type_, pa.MapType):
        return pa.map_(type_.key_type, type_.item_type)
    if is_list(type_):
        return pa.list_(type_.value_type)
    if pa.types.is_struct(type_):
        return pa.struct([(field.name, field.type) for field in type_])
    return type_


def strip_encoding(type_: pa.DataType) -> pa.DataType:
    """Undo the outermost dictionary, run ends or view, but keep offsets that can hold any amount of text."""
    if isinstance(type_, pa.DictionaryType | pa.RunEndEncodedType):
        return strip_encoding(type_.value_type)
    return _LARGE_TYPE_OF_VIEW.get(type_.id, type_)


def to_spark_type(type_: pa.DataType) -> pa.DataType:
    """Return the type that Spark holds a plain type as. Only the outermost level changes."""
    if pa.types.is_timestamp(type_):
        return pa.timestamp("us", "UTC" if type_.tz else None)
    if pa.types.is_time32(type_):
        return pa.time64("us")
    return _SIGNED_TYPES[type_] if pa.types.is_unsigned_integer(type_) else type_


def logical_type(type_: pa.DataType) -> pa.DataType:
    """Return the plain Arrow type of what Spark holds: times in microseconds, and integers signed.

    >>> logical_type(pa.dictionary(pa.int8(), pa.uint32()))
    DataType(int64)
    """
    return plain_type(type_, to_spark_type)
