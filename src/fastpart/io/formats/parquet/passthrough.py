"""Passthrough columns: cheaper forms in which columns go from a Parquet reader to a Parquet writer.

Text that repeats stays a dictionary, and a decimal of up to 18 digits is a decimal64, which takes half the memory.
Parquet stores both as it would the plain form, and no user sees them. A passthrough field's metadata holds its
original type.
"""

import base64
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import take_array
from fastpart._kernels.parquet.passthrough import narrow_to_int64, renumber_indices
from fastpart.keys.buffers import from_numbers, null_mask, to_numbers, to_single_array
from fastpart.keys.casts import cast_physical_form
from fastpart.keys.types import contains_type, is_alike, map_type, strip_encoding

ORIGINAL_TYPE_KEY = b"fastpart:carried"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_TEXT_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_MAX_DECIMAL64_DIGITS = 18


def has_passthrough_text(data_type: pa.DataType) -> bool:
    """Tell whether a type has text that could stay a dictionary. Users' own dictionaries are left as they are."""
    if not data_type.num_fields:
        return data_type in _TEXT_TYPES
    return _is_plain(data_type) and contains_type(data_type, lambda child: child in _TEXT_TYPES)


def _is_plain(data_type: pa.DataType) -> bool:
    """Tell whether a type is made only of ordinary structs, lists and maps, with no dictionary or extension."""
    if type(data_type) in (pa.StructType, pa.ListType, pa.LargeListType, pa.MapType):
        return all(_is_plain(data_type.field(index).type) for index in range(data_type.num_fields))
    return not (data_type.num_fields or isinstance(data_type, pa.DictionaryType | pa.BaseExtensionType))


def to_passthrough_field(field: pa.Field, repetitive_leaves: Iterable[bool]) -> pa.Field:
    """Return a field's passthrough form, given for each of its leaves whether it repeats; or itself if it has none."""
    leaf_flags = iter(repetitive_leaves)

    def encode_leaf(data_type: pa.DataType) -> pa.DataType:
        if data_type.num_fields:
            return data_type
        is_repetitive = next(leaf_flags, False)
        return _TEXT_DICTIONARY if is_repetitive and data_type in _TEXT_TYPES else data_type

    if _fits_decimal64(field.type):
        passthrough_type = pa.decimal64(field.type.precision, field.type.scale)
    else:
        passthrough_type = map_type(field.type, encode_leaf)
    return field if passthrough_type == field.type else mark_passthrough(field, passthrough_type)


def _fits_decimal64(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_decimal128(data_type)
        and 0 <= data_type.scale <= data_type.precision <= _MAX_DECIMAL64_DIGITS
    )


def mark_passthrough(field: pa.Field, passthrough_type: pa.DataType) -> pa.Field:
    """Give a field a passthrough type, and record its original one."""
    original = pa.schema([("", map_type(field.type, strip_encoding))])
    metadata = (field.metadata or {}) | {ORIGINAL_TYPE_KEY: base64.b64encode(original.serialize())}
    return field.with_type(passthrough_type).with_metadata(metadata)


def is_passthrough(field: pa.Field) -> bool:
    return ORIGINAL_TYPE_KEY in (field.metadata or ())


def original_type(field: pa.Field) -> pa.DataType:
    serialized = base64.b64decode(field.metadata[ORIGINAL_TYPE_KEY])
    return pa.ipc.read_schema(pa.py_buffer(serialized)).field(0).type


def find_dictionary_leaves(data_type: pa.DataType) -> Sequence[bool]:
    """Tell for each leaf of a passthrough type whether it is a dictionary."""
    if not data_type.num_fields:
        return [data_type == _TEXT_DICTIONARY]
    flags: list[bool] = []
    for index in range(data_type.num_fields):
        flags += find_dictionary_leaves(data_type.field(index).type)
    return flags


def cast_to_passthrough(
    column: pa.Array, wanted: pa.Field, cast_to_plain: Callable[[pa.Field], pa.Array]
) -> pa.Array:
    """Bring a column from a file to a passthrough form. ``cast_to_plain`` returns the column as any plain field."""
    is_decimal64 = pa.types.is_decimal64(wanted.type)
    if is_decimal64:
        has_right_values = column.type == pa.decimal128(wanted.type.precision, wanted.type.scale)
    else:
        has_same_dictionaries = find_dictionary_leaves(column.type) == find_dictionary_leaves(wanted.type)
        has_right_values = has_same_dictionaries and is_alike(column.type, wanted.type)
    if not has_right_values:
        column = cast_to_plain(pa.field(wanted.name, original_type(wanted)))
    if is_decimal64:
        # pyarrow's checked cast takes as long as the writer would save.
        unscaled = narrow_to_int64(to_numbers(column, "V16").view(np.uint8))
        if unscaled is not None:
            return from_numbers(unscaled, null_mask(column), wanted.type)
    return cast_physical_form(column, wanted.type, wanted.name)


def drop_unused_entries(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one array whose dictionaries hold only its own values, so that no file holds those of another's rows."""

    def compact_leaf(leaf: pa.Array) -> pa.Array:
        if leaf.type != _TEXT_DICTIONARY:
            return leaf
        used, indices = renumber_indices(leaf)
        if len(used) == len(leaf.dictionary):
            return leaf
        entries = take_array(leaf.dictionary, used)
        return pa.DictionaryArray.from_arrays(from_numbers(indices, null_mask(leaf)), entries, safe=False)

    array = to_single_array(column)
    if array.type.num_fields:
        return take_array(array, np.arange(len(array)), compact_leaf)
    return compact_leaf(array)
