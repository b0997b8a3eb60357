"""One schema for files that were written at different times, or by different tools."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from fastpart._arrow.metadata import UTC_TIME, drop_stale_metadata, shared_metadata
from fastpart.keys.names import find_column, has_column
from fastpart.keys.types import is_alike, plain_type, widen_types


def merge_fields(ours: pa.Field, theirs: pa.Field) -> pa.Field | None:
    """Return a field that holds every value of both, or None if there is none."""
    if ours.type == pa.null():
        return theirs.with_name(ours.name).with_nullable(True)
    if theirs.type == pa.null():
        return ours.with_nullable(True)
    our_metadata, their_metadata = ours.metadata or {}, theirs.metadata or {}
    if (UTC_TIME in our_metadata) != (UTC_TIME in their_metadata):
        return None
    if ours.type == theirs.type and (our_metadata == their_metadata or not pa.types.is_dictionary(ours.type)):
        data_type = ours.type
    else:
        data_type = _find_common_type(ours.type, theirs.type)
    if data_type is None:
        return None
    shared = {key: value for key, value in our_metadata.items() if their_metadata.get(key) == value}
    return pa.field(ours.name, data_type, ours.nullable or theirs.nullable, shared or None)


def _find_common_type(ours: pa.DataType, theirs: pa.DataType) -> pa.DataType | None:
    common = widen_types(ours, theirs)
    if common is None:
        return None
    if pa.types.is_dictionary(ours) and pa.types.is_dictionary(theirs):
        return pa.dictionary(
            pa.int32(), common
        )  # Their entries differ, so no order or narrow index type holds.
    for data_type in ours, theirs:  # A batch with large offsets may not fit small ones.
        if data_type in (pa.large_string(), pa.large_binary()) and plain_type(data_type) == common:
            return data_type
    return common


def merge_schemas(files: Sequence[tuple[Any, pa.Schema]]) -> tuple[pa.Schema, dict[str, list[pa.DataType]]]:
    """Match columns by name, whatever the letter case, and widen them without loss. Also return each one's types."""
    first, schema = files[0]
    fields = list(schema)
    seen = {
        field.name: {field.type: first} for field in fields
    }  # Each column's types, with a file that has each.
    distinct = [schema]
    for file, other in files[1:]:
        if any(other.equals(recent, check_metadata=True) for recent in distinct[-2:]):
            continue
        distinct.append(other)
        if other.remove_metadata().equals(pa.schema(fields), check_metadata=True):
            continue
        names = [field.name for field in fields]
        if not any(has_column(names, name) for name in other.names):
            raise ValueError(f"{first} and {file} have no column in common")
        matched = set()
        for theirs in other:
            if not has_column(names, theirs.name):
                fields.append(theirs.with_nullable(True))
                seen[theirs.name] = {theirs.type: file}
                continue
            position = find_column(names, theirs.name)
            ours = fields[position]
            if position in matched:
                raise ValueError(
                    f"{file} has two columns named {ours.name!r}, so cannot be matched to {first} by name"
                )
            matched.add(position)
            merged = merge_fields(ours, theirs)
            if merged is None:
                last_type, last_file = next(reversed(seen[ours.name].items()))
                note = ", and only one of them is in UTC" if last_type == theirs.type else ""
                raise ValueError(
                    f"the files have unlike schemas: column {ours.name!r} is {last_type} in {last_file} but "
                    f"{theirs.type} in {file}{note}"
                )
            fields[position] = merged
            seen[ours.name].setdefault(theirs.type, file)
        fields = [
            field if position in matched else field.with_nullable(True)
            for position, field in enumerate(fields)
        ]
    if len(distinct) > 1:
        distinct = [_drop_metadata_of_widened_columns(schema, fields) for schema in distinct]
    return pa.schema(fields, shared_metadata(distinct)), {name: list(types) for name, types in seen.items()}


def _drop_metadata_of_widened_columns(schema: pa.Schema, common: list[pa.Field]) -> pa.Schema:
    """What pandas says of a column, such as that it is Int32, does not hold for a wider type or another name."""
    if not schema.metadata:
        return schema
    types = {field.name: field.type for field in common}
    changed = [
        field.name
        for field in schema
        if field.name not in types or not is_alike(field.type, types[field.name])
    ]
    return drop_stale_metadata(schema, changed) if changed else schema
