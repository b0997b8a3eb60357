"""Gives a source the column names and types of the table that it is written to."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart.errors import NonKeyColumn
from fastpart.io.formats.parquet.passthrough import is_passthrough, mark_passthrough
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files, open_files
from fastpart.io.scan.opening import check_inferred_types, is_path, open_source
from fastpart.io.scan.source import Source
from fastpart.keys import Types, cast_key, logical_type
from fastpart.keys.casts import cast_physical_form
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import find_column, has_column, match_names
from fastpart.keys.nested import align_fields
from fastpart.keys.types import (
    is_alike_by_name,
    is_number,
    is_same_nesting,
    is_view,
    pair_child_fields,
    plain_type,
)
from fastpart.partitioners import Partitioner


def key_types_by_name(types: Types, keys: Sequence[str]) -> dict[str, Any]:
    """Return ``types=`` as a dict, whether it was given by name or with one type for each key."""
    if not isinstance(types, Mapping):
        types = dict(zip(keys, types_in_order(types, keys), strict=True))
    return {name: data_type for name, data_type in types.items() if data_type is not None}


def open_source_for_table(
    source: Any,
    table_schema: pa.Schema,
    keys: Sequence[str],
    stated_types: dict[str, Any],
    reading: ReadOptions,
    partitioner: Partitioner | None,
) -> Source:
    """Open a source. A column whose type would be a guess, as in CSV, gets the table's type if the table has one."""

    def look_up_types(names: Sequence[str]) -> dict[str, pa.DataType]:
        return {
            name: table_schema.types[find_column(table_schema.names, name)]
            for name in names
            if has_column(table_schema.names, name) and not has_column(list(stated_types), name)
        }

    rows: Source
    if is_path(source):
        types = stated_types
        if reading.infer_types and table_schema.names:  # The table's own columns must not be inferred.
            as_text = open_files(source, replace(reading, infer_types=False), keys, stated_types)
            types = stated_types | look_up_types(list(as_text.inferred_types))
        rows = open_files(source, reading, keys, types)
    else:
        # Only these casts are safe unasked. A timestamp's zone, or the order of a struct's fields, might be wrong.
        key_types = {
            name: data_type
            for name, data_type in look_up_types(keys).items()
            if is_number(data_type) or data_type in (pa.string(), pa.date32())
        }
        rows = open_source(source, keys, (stated_types | key_types) or None, partitioner=partitioner)
    source_schema = rows.stored_schema if isinstance(rows, Files) else rows.schema
    casts = {
        name: data_type
        for name, data_type in look_up_types(list(rows.inferred_types)).items()
        if can_cast_implicitly(source_schema.field(name).type, data_type)
    }
    rows = rows.with_types(casts or None)
    check_inferred_types(rows, partitioner)
    return rows


def select_stored_columns(
    source: pa.Schema, table_names: Sequence[str], control_columns: Sequence[str]
) -> pa.Schema:
    """Return a source's columns without those that only steer an upsert."""
    if not control_columns:
        return source
    stored = [
        column
        for column in source
        if has_column(table_names, column.name) or not has_column(control_columns, column.name)
    ]
    return pa.schema(stored, source.metadata)


def match_to_table(
    schema: pa.Schema, table_schema: pa.Schema, stated_names: Sequence[str], *, fills_fields: bool
) -> pa.Schema:
    """Give a source's columns the table's spelling and, where no meaning has to be guessed, its types.

    Args:
        stated_names: The columns whose types the caller has given, and which therefore keep them.
        fills_fields: Whether a struct may lack some of the table's fields.
    """
    for table_field, position in zip(
        table_schema, match_names(schema.names, table_schema.names), strict=True
    ):
        if position is None:
            continue
        field = schema.field(position)
        keeps_stated_type = has_column(stated_names, field.name) and not is_alike_by_name(
            field.type, table_field.type
        )
        is_cast = (
            not keeps_stated_type
            and logical_type(field.type) != table_field.type
            and can_cast_implicitly(field.type, table_field.type, fills_fields=fills_fields)
        )
        schema = schema.set(position, table_field if is_cast else field.with_name(table_field.name))
    return schema


def can_cast_implicitly(source: pa.DataType, target: pa.DataType, *, fills_fields: bool = False) -> bool:
    """Tell whether a cast that loses no value also keeps their meaning. Struct fields match by name."""
    source = logical_type(source)
    if source in (logical_type(target), pa.null()) or (source, target) == (pa.binary(), pa.uuid()):
        return True
    if source == pa.string() and not target.num_fields:
        return True
    if is_same_nesting(source, target):
        for source_field, target_field in pair_child_fields(source, target):
            if source_field is None:
                fits = fills_fields
            else:
                fits = target_field is not None and can_cast_implicitly(
                    source_field.type, target_field.type, fills_fields=fills_fields
                )
            if not fits:
                return False
        return True
    if pa.types.is_time(source):
        return pa.types.is_time(target)
    if pa.types.is_timestamp(source) or pa.types.is_date(source):  # pandas holds dates as timestamps.
        return {source, target} == {pa.date32(), pa.timestamp("us")}
    return (is_number(source) and is_number(target)) or (
        pa.types.is_integer(source) and target == pa.string()
    )


def use_passthrough_columns(
    rows: Source, stored_fields: Sequence[pa.Field], needed_plain: Collection[str]
) -> tuple[Source, dict[str, pa.Field]]:
    """Have a Parquet source keep its dictionaries on the way to the writer, where that pays.

    Args:
        stored_fields: What each of the source's columns is stored as, in the source's order.
        needed_plain: The stored names of the columns that must be decoded, such as those that place or sort rows.

    Returns:
        The source, and by name the stored fields of the columns that it now passes through.
    """
    if not isinstance(rows, Files):
        return rows, {}
    candidates = {
        name: field
        for name, field in zip(rows.schema.names, stored_fields, strict=False)
        if field.name not in needed_plain
    }
    rows = rows.with_passthrough({name: field.type for name, field in candidates.items()})
    passed = [
        mark_passthrough(candidates[field.name], field.type) for field in rows.schema if is_passthrough(field)
    ]
    return rows, {field.name: field for field in passed}


def cast_to_stored_type(column: pa.Array, data_type: pa.DataType, name: str) -> pa.Array:
    """Cast a column without loss, or raise an error that names it and the value."""
    if is_view(column.type) and plain_type(column.type) == plain_type(data_type):
        return cast_physical_form(column, data_type, name)
    column = align_fields(column, data_type, name)
    with suppress(TypeError):  # cast_key knows every physical form and names a bad value, but not every type.
        column = cast_key(column, data_type, NonKeyColumn(name))
    return cast_physical_form(column, data_type, name)
