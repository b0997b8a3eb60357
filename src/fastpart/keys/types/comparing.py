"""Compares and merges nested Arrow types, matching struct fields by name."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from fastpart.keys.names import match_names
from fastpart.keys.types.forms import (
    child_fields,
    is_same_nesting,
    plain_type,
    strip_encoding,
    with_child_fields,
)


def pair_child_fields(own: pa.DataType, wanted: pa.DataType) -> list[tuple[pa.Field | None, pa.Field | None]]:
    """Pair the `child_fields` of two types of the same nesting. Struct fields are paired by name.

    The pairs are in the order of ``wanted``. A field that only one type has is paired with None, and the fields
    that only ``own`` has come last.
    """
    own_fields, wanted_fields = child_fields(own), child_fields(wanted)
    if not pa.types.is_struct(own):
        return list(zip(own_fields, wanted_fields, strict=True))
    positions = match_names(own.names, wanted.names)
    pairs = []
    for position, wanted_field in zip(positions, wanted_fields, strict=True):
        own_field = None if position is None else own_fields[position]
        pairs.append((own_field, wanted_field))
    unmatched = [(field, None) for position, field in enumerate(own_fields) if position not in positions]
    return pairs + unmatched


def with_new_fields(type_: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Add to a plain type the struct fields, at any depth, that only ``other`` has."""
    other = strip_encoding(other)
    if not is_same_nesting(type_, other):
        return type_
    fields = []
    for other_field, field in pair_child_fields(other, type_):
        if field is None:
            fields.append(other_field)
        elif other_field is None:
            fields.append(field)
        else:
            fields.append(field.with_type(with_new_fields(field.type, other_field.type)))
    return with_child_fields(type_, fields)


def list_unmatched_fields(type_: pa.DataType, other: pa.DataType, name: str) -> list[str]:
    """Return the dotted paths of the struct fields that a column of this name has, and that ``other`` lacks."""
    type_, other = strip_encoding(type_), strip_encoding(other)
    if not is_same_nesting(type_, other):
        return []
    paths = []
    for field, other_field in pair_child_fields(type_, other):
        if field is None:
            continue
        path = f"{name}.{field.name}" if pa.types.is_struct(type_) else name
        if other_field is None:
            paths.append(path)
        else:
            paths += list_unmatched_fields(field.type, other_field.type, path)
    return paths


def with_field_names_of(type_: pa.DataType, model: pa.DataType) -> pa.DataType:
    """Name a type's struct fields as ``model`` names those at the same positions, so that a cast goes by position."""
    model = strip_encoding(model)
    if not is_same_nesting(type_, model) or type_.num_fields != model.num_fields:
        return type_
    fields = []
    for field, model_field in zip(child_fields(type_), child_fields(model), strict=True):
        fields.append(model_field.with_type(with_field_names_of(field.type, model_field.type)))
    return with_child_fields(type_, fields)


def is_alike(type_: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types differ in no more than their physical form."""
    return type_ == other or plain_type(type_) == plain_type(other)


def is_alike_by_name(type_: pa.DataType, other: pa.DataType) -> bool:
    """Do as `is_alike`, but let struct fields differ in their order and letter case too."""
    type_, other = plain_type(type_), plain_type(other)
    if not is_same_nesting(type_, other):
        return type_ == other
    return all(
        field is not None and other_field is not None and is_alike_by_name(field.type, other_field.type)
        for field, other_field in pair_child_fields(type_, other)
    )


def widen_types(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Return the plain type that holds every value of both types, or None if there is none.

    Struct fields match by name, and the result has the fields of both structs.
    """
    one, other = plain_type(one), plain_type(other)
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if is_same_nesting(one, other):
        return _widen_children(one, other)
    # A float cannot hold every integer or decimal.
    if pa.types.is_floating(one) != pa.types.is_floating(other):
        return None
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and one.tz and other.tz:
        other = pa.timestamp(other.unit, one.tz)
    both = [one, other]
    mixes_signs = pa.uint64() in both and any(map(pa.types.is_signed_integer, both))
    if mixes_signs or any(map(pa.types.is_decimal, both)):
        both = list(map(_integer_to_decimal, both))
    schemas = [pa.schema({"": type_}) for type_ in both]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None


def _widen_children(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    fields = []
    for other_field, field in pair_child_fields(other, one):
        if field is None:
            fields.append(other_field)
        elif other_field is None:
            fields.append(field)
        else:
            widened = widen_types(field.type, other_field.type)
            if widened is None:
                return None
            fields.append(field.with_type(widened))
    return with_child_fields(one, fields)


def _integer_to_decimal(type_: pa.DataType) -> pa.DataType:
    """Return a decimal type that holds every value of an integer type. Any other type is returned as it is."""
    if not pa.types.is_integer(type_):
        return type_
    num_digits = len(str(2**type_.bit_width))
    return pa.decimal128(num_digits)


def find_duplicate_name(names: Sequence[str], types: Sequence[pa.DataType]) -> str | None:
    """Return a name that two columns, or two fields of a struct within one, share if letter case is ignored."""
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            return name
    for type_ in types:
        fields = child_fields(strip_encoding(type_))
        if duplicate := find_duplicate_name(
            [field.name for field in fields], [field.type for field in fields]
        ):
            return duplicate
    return None
