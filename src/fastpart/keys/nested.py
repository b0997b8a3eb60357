"""Rebuilds structs, lists and maps, so that struct fields are matched by name and never by position."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, to_numbers
from fastpart.keys.names import match_names
from fastpart.keys.types import (
    child_fields,
    contains_type,
    is_list,
    is_same_nesting,
    map_type,
    strip_encoding,
)

# Takes a struct's type and the wanted type. For each wanted field, it returns the field's position in the struct,
# or a value to fill the field with, or None to fill it with nulls.
MatchFields = Callable[[pa.StructType, pa.StructType], Sequence[int | pa.Scalar | None]]


def match_fields_by_name(own: pa.StructType, wanted: pa.StructType) -> list[int | None]:
    """Match fields in any letter case, and refuse to drop one."""
    positions = match_names(own.names, wanted.names)
    if unmatched := [name for position, name in enumerate(own.names) if position not in positions]:
        raise TypeError(
            f"its field {unmatched[0]!r} is none of {wanted.names}, and struct fields match by name"
        )
    return positions


def align_fields(
    array: pa.Array, target: pa.DataType, name: str, match: MatchFields | None = None
) -> pa.Array:
    """Give the structs in a column, at any depth, the names and the order that their fields have in ``target``.

    A field that the column lacks is null. No value is cast. ``match`` replaces the matching by name.

    >>> align_fields(pa.array([{"B": 1}]), pa.struct({"a": pa.string(), "b": pa.int32()}), "s").to_pylist()
    [{'a': None, 'b': 1}]
    """
    target = strip_encoding(target)
    if not target.num_fields or (match is None and _has_same_field_names(array.type, target)):
        return array
    try:
        return _align(array, target, match or match_fields_by_name)
    except (TypeError, ValueError) as error:
        raise TypeError(f"column {name!r} of type {array.type} cannot become {target}: {error}") from None


def _has_same_field_names(own: pa.DataType, target: pa.DataType) -> bool:
    own, target = strip_encoding(own), strip_encoding(target)
    if not is_same_nesting(own, target):
        return True  # The cast that follows refuses the types if it must.
    if pa.types.is_struct(own) and own.names != target.names:
        return False
    pairs = zip(child_fields(own), child_fields(target), strict=True)
    return all(_has_same_field_names(field.type, target_field.type) for field, target_field in pairs)


def _align(array: pa.Array, target: pa.DataType, match: MatchFields) -> pa.Array:
    target = strip_encoding(target)
    if not is_same_nesting(strip_encoding(array.type), target):
        return array
    array = _decode_nested(array)
    wanted, children = child_fields(target), child_arrays(array)
    positions = match(array.type, target) if pa.types.is_struct(target) else list(range(len(wanted)))
    aligned = []
    for field, source in zip(wanted, positions, strict=True):
        if isinstance(source, int):
            aligned.append(_align(children[source], field.type, match))
        elif source is None:
            aligned.append(pa.nulls(len(array), make_fields_nullable(field.type)))
        else:
            aligned.append(pa.repeat(source, len(array)))
    if pa.types.is_struct(target):
        type_ = pa.struct([(field.name, child.type) for field, child in zip(wanted, aligned, strict=True)])
    elif pa.types.is_map(target):
        keys, values = aligned
        type_ = pa.map_(keys.type, values.type)
    else:
        type_ = pa.large_list(aligned[0].type)
    return with_children(array, type_, aligned)


def _decode_nested(array: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _decode_nested(array.dictionary.take(array.indices))
    return _decode_nested(pc.run_end_decode(array)) if pa.types.is_run_end_encoded(array.type) else array


def _as_list(array: pa.Array) -> pa.Array:
    """View a map as a list of entries, because not all of pyarrow's list functions take maps."""
    return array.cast(pa.list_(array.type.field(0))) if pa.types.is_map(array.type) else array


def child_arrays(array: pa.Array) -> list[pa.Array]:
    """Return a struct's fields, which are null wherever it is; a list's items; or a map's keys and values."""
    if pa.types.is_struct(array.type):
        return array.flatten()
    items = _as_list(array).flatten()
    return items.flatten() if pa.types.is_map(array.type) else [items]


def with_children(array: pa.Array, type_: pa.DataType, children: list[pa.Array]) -> pa.Array:
    """Return an array of ``type_`` with the nulls and lengths of ``array``, and new `child_arrays`."""
    mask = null_mask(array)
    if pa.types.is_struct(type_):
        return from_parts(type_, len(array), mask, children=children)
    if pa.types.is_map(type_):
        children = [from_parts(type_.field(0).type, len(children[0]), None, children=children)]
    lengths = to_numbers(pc.list_value_length(_as_list(array)))
    offsets = np.zeros(len(array) + 1, np.int64 if pa.types.is_large_list(type_) else np.int32)
    np.cumsum(lengths if mask is None else np.where(mask, 0, lengths), out=offsets[1:])
    if pa.types.is_large_list(type_) or pa.types.is_list(type_) or pa.types.is_map(type_):
        return from_parts(type_, len(array), mask, offsets, children=children)
    return from_parts(pa.list_(type_.value_field), len(array), mask, offsets, children=children).cast(type_)


def leaf_arrays(array: pa.Array) -> list[pa.Array]:
    """Return the values of each column that Parquet makes of an array, in plain form."""
    if isinstance(array.type, pa.BaseExtensionType):
        return leaf_arrays(array.storage)
    array = _decode_nested(array)
    if not array.type.num_fields:
        return [array]
    return [leaf for child in child_arrays(array) for leaf in leaf_arrays(child)]


def has_required_fields(type_: pa.DataType) -> bool:
    """Tell whether any struct within a type has a field that may not be null."""
    return bool(type_.num_fields) and type_ != make_fields_nullable(type_)


def make_fields_nullable(type_: pa.DataType) -> pa.DataType:
    """Return the type with every struct field, at any depth, made nullable."""

    def with_nullable_fields(inner: pa.DataType) -> pa.DataType:
        return (
            pa.struct([field.with_nullable(True) for field in inner]) if pa.types.is_struct(inner) else inner
        )

    return map_type(type_, with_nullable_fields) if contains_type(type_, pa.types.is_struct) else type_


def with_exact_fields(array: pa.Array, target: pa.DataType, name: str) -> pa.Array:
    """Give a column, whose values have the right types already, exactly the fields of ``target``.

    In a row whose struct is null, a required field may be null too. pyarrow's cast and its Parquet writer both refuse
    that, so those hidden nulls are cleared. Any other null in a required field is an error.
    """
    if not is_same_nesting(array.type, target):
        return array
    num_null_structs = array.null_count if pa.types.is_struct(target) else 0
    children = []
    for field, child in zip(child_fields(target), child_arrays(array), strict=True):
        if not field.nullable and child.null_count > num_null_structs:
            raise ValueError(f"the field {field.name!r} of column {name!r} has nulls, but is required")
        child = with_exact_fields(child, field.type, name)
        if child.null_count and not field.nullable:
            child = _drop_validity(child)
        children.append(child)
    return with_children(array, target, children)


def _drop_validity(array: pa.Array) -> pa.Array:
    """Drop an array's validity bitmap, so that the arbitrary values in its null slots count as values."""
    type_ = array.type
    if isinstance(type_, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type_, _drop_validity(array.storage))
    if pa.types.is_dictionary(type_):
        entries = array.dictionary
        if not len(entries):  # Code 0 needs an entry to refer to.
            entries = _drop_validity(pa.nulls(1, type_.value_type))
        codes = np.where(np.asarray(null_mask(array)), 0, to_numbers(array.indices))
        return pa.DictionaryArray.from_arrays(from_numbers(codes), entries, ordered=type_.ordered)
    if pa.types.is_struct(type_):  # `with_exact_fields` has just built it, so it is no slice.
        return from_parts(type_, len(array), None, children=list(map(array.field, range(type_.num_fields))))
    _, *buffers = array.buffers()
    children = None
    if is_list(type_) or pa.types.is_map(type_):
        children = [array.values]
        buffers = buffers[: type_.num_buffers - 1]  # The rest are the child's.
    return pa.Array.from_buffers(
        type_, len(array), [None, *buffers], null_count=0, offset=array.offset, children=children
    )
