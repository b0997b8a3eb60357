"""Cheaper forms in which columns travel from a Parquet reader to a Parquet writer, and which no user sees.

Text that repeats stays a dictionary, and a decimal of up to 18 digits takes 8 bytes. Parquet stores both as it would
the plain form. A field that is carried has a mark, which holds the type that is meant.
"""

import base64
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import take_array
from fastpart._kernels.parquet.passthrough import low_halves, renumber
from fastpart.keys.buffers import from_numbers, null_mask, one_array, to_numbers
from fastpart.keys.casts import change_form
from fastpart.keys.types import contains_type, decoded_form, is_alike, map_type

CARRIED = b"fastpart:carried"
_TEXT, _CODES = (pa.string(), pa.large_string(), pa.string_view()), pa.dictionary(pa.int32(), pa.string())
_NARROW_DIGITS = 18


def may_carry(kind: pa.DataType) -> bool:
    """Tell whether a type has any text that could be carried. Users' own forms are left as they are."""
    if not kind.num_fields:
        return kind in _TEXT
    return _is_plain(kind) and contains_type(kind, _TEXT.__contains__)


def _is_plain(kind: pa.DataType) -> bool:
    if type(kind) in (pa.StructType, pa.ListType, pa.LargeListType, pa.MapType):
        return all(_is_plain(kind.field(at).type) for at in range(kind.num_fields))
    return not (kind.num_fields or isinstance(kind, pa.DictionaryType | pa.BaseExtensionType))


def carrier(field: pa.Field, repeats: Iterable[bool], narrows: bool) -> pa.Field:
    """Return the field as it travels, given for each of its leaves whether that repeats."""
    flags, kind = iter(repeats), field.type

    def coded(each: pa.DataType) -> pa.DataType:
        return _CODES if not each.num_fields and next(flags, False) and each in _TEXT else each

    is_narrow = (
        narrows and pa.types.is_decimal128(kind) and 0 <= kind.scale <= kind.precision <= _NARROW_DIGITS
    )
    carried = pa.decimal64(kind.precision, kind.scale) if is_narrow else map_type(kind, coded)
    return field if carried == kind else mark_passthrough(field, carried)


def mark_passthrough(field: pa.Field, carried: pa.DataType) -> pa.Field:
    mark = base64.b64encode(pa.schema([("", map_type(field.type, decoded_form))]).serialize())
    return field.with_type(carried).with_metadata((field.metadata or {}) | {CARRIED: mark})


def is_passthrough(field: pa.Field) -> bool:
    return CARRIED in (field.metadata or ())


def meant_type(field: pa.Field) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(field.metadata[CARRIED]))).types[0]


def coded_leaves(kind: pa.DataType) -> Sequence[bool]:
    """Tell for each of a carried type's leaves whether it is a dictionary."""
    if not kind.num_fields:
        return [kind == _CODES]
    return [flag for at in range(kind.num_fields) for flag in coded_leaves(kind.field(at).type)]


def as_carried(column: pa.Array, wanted: pa.Field, conform: Callable[[pa.Field], pa.Array]) -> pa.Array:
    """Bring what a file gave to a carried field's form. ``conform`` would give the column any plain type."""
    kind, own = wanted.type, column.type
    is_narrow = pa.types.is_decimal64(kind)
    if is_narrow:
        is_ready = own == pa.decimal128(kind.precision, kind.scale)
    else:
        is_ready = is_alike(own, kind) and coded_leaves(own) == coded_leaves(kind)
    if not is_ready:
        column = conform(pa.field(wanted.name, meant_type(wanted)))
    # pyarrow's checked cast takes as long as the writer would save.
    if is_narrow and (halves := low_halves(to_numbers(column, "V16").view(np.uint8))) is not None:
        return from_numbers(halves, null_mask(column), kind)
    return change_form(column, kind, wanted.name)


def with_used_entries(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return one array, whose dictionaries have no value of other files' rows."""

    def mended(leaf: pa.Array) -> pa.Array:
        if leaf.type != _CODES:
            return leaf
        used, codes = renumber(leaf)
        if len(used) == len(leaf.dictionary):
            return leaf
        entries = take_array(leaf.dictionary, used)
        return pa.DictionaryArray.from_arrays(from_numbers(codes, null_mask(leaf)), entries, safe=False)

    array = one_array(column)
    return take_array(array, np.arange(len(array)), mended) if array.type.num_fields else mended(array)
