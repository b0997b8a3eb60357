"""One schema for files that were written at different times, or by different tools."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from fastpart._arrow.metadata import UTC_TIME, drop_stale_metadata, shared_metadata
from fastpart.keys.names import find_column, has_column
from fastpart.keys.types import is_alike, plain_type, widen_types


def merge_fields(ours: pa.Field, theirs: pa.Field) -> pa.Field | None:
    """Return a field that holds every value of both, or None if there is none."""
    kinds, marks = [ours.type, theirs.type], [ours.metadata or {}, theirs.metadata or {}]
    if pa.null() in kinds:
        return (theirs if ours.type == pa.null() else ours).with_name(ours.name).with_nullable(True)
    shared = {key: value for key, value in marks[0].items() if marks[1].get(key) == value}
    nullable = ours.nullable or theirs.nullable
    if ours.type == theirs.type and (marks[0] == marks[1] or not pa.types.is_dictionary(ours.type)):
        kind = ours.type
    elif (kind := widen_types(*kinds)) is None:
        return None
    elif all(
        map(pa.types.is_dictionary, kinds)
    ):  # Their members differ, so that no order or narrow code holds.
        kind = pa.dictionary(pa.int32(), kind)
    elif kind in (pa.string(), pa.binary()):  # A batch with large offsets may not fit small ones.
        kind = next(
            (
                each
                for each in kinds
                if each in (pa.large_string(), pa.large_binary()) and plain_type(each) == kind
            ),
            kind,
        )
    if (UTC_TIME in marks[0]) != (UTC_TIME in marks[1]):
        return None
    return pa.field(ours.name, kind, nullable, shared or None)


def merge_schemas(files: Sequence[tuple[Any, pa.Schema]]) -> tuple[pa.Schema, dict[str, list[pa.DataType]]]:
    """Match columns by name, whatever the letter case, and widen them without loss. Also return each one's types."""
    first, schema = files[0]
    fields = list(schema)
    seen = {field.name: {field.type: first} for field in fields}
    distinct = [schema]
    for file, other in files[1:]:
        if any(other.equals(each, check_metadata=True) for each in distinct[-2:]):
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
            ours = fields[at := find_column(names, theirs.name)]
            if at in matched:
                raise ValueError(
                    f"{file} has two columns named {ours.name!r}, so cannot be matched to {first} by name"
                )
            matched.add(at)
            if (merged := merge_fields(ours, theirs)) is None:
                kind, where = next(reversed(seen[ours.name].items()))
                raise ValueError(
                    f"the files have unlike schemas: column {ours.name!r} is {kind} in {where} but {theirs.type} in {file}"
                    + ", and only one of them is in UTC" * (kind == theirs.type)
                )
            fields[at] = merged
            seen[ours.name].setdefault(theirs.type, file)
        fields = [field if at in matched else field.with_nullable(True) for at, field in enumerate(fields)]
    if len(distinct) > 1:
        distinct = [_drop_metadata_of_widened_columns(each, fields) for each in distinct]
    return pa.schema(fields, shared_metadata(distinct)), {name: list(kinds) for name, kinds in seen.items()}


def _drop_metadata_of_widened_columns(schema: pa.Schema, common: list[pa.Field]) -> pa.Schema:
    """What pandas says of a column, such as that it is Int32, does not hold for a wider type or another name."""
    if not schema.metadata:
        return schema
    kinds = {field.name: field.type for field in common}
    changed = [own.name for own in schema if own.name not in kinds or not is_alike(own.type, kinds[own.name])]
    return drop_stale_metadata(schema, changed) if changed else schema
