"""Gives a source the names and types of the table that it is written to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart.io.formats.parquet.passthrough import is_passthrough, mark_passthrough
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files, open_files
from fastpart.io.scan.opening import check_inferred_types, is_path, open_source
from fastpart.io.scan.source import Source
from fastpart.keys import Types, logical_type
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import find_column, has_column, match_names
from fastpart.keys.types import is_alike_by_name, is_number, is_same_nesting, pair_child_fields
from fastpart.partitioners import Partitioner


def types_by_name(types: Types, keys: Sequence[str]) -> dict[str, Any]:
    pairs = (
        types.items() if isinstance(types, Mapping) else zip(keys, types_in_order(types, keys), strict=True)
    )
    return {name: kind for name, kind in pairs if kind is not None}


def open_for(
    known: pa.Schema,
    source: Any,
    keys: Sequence[str],
    types: dict[str, Any],
    reading: ReadOptions,
    rule: Partitioner | None,
) -> Source:
    """Open a source in which the columns whose types would be a guess have those of the table, if it has them."""

    def settled(names: Sequence[str]) -> dict[str, pa.DataType]:
        return {
            name: known.types[find_column(known.names, name)]
            for name in names
            if has_column(known.names, name) and not has_column(list(types), name)
        }

    rows: Source
    if is_path(source):
        stated = types
        if reading.infer_types and known.names:  # The table's own columns must not be inferred.
            text = open_files(source, replace(reading, infer_types=False), keys, types)
            stated = types | settled(list(text.inferred_types))
        rows = open_files(source, reading, keys, stated)
    else:
        # A timestamp's zone, or the order of a struct's fields, must not be taken for granted.
        plain = {
            name: kind
            for name, kind in settled(keys).items()
            if is_number(kind) or kind in (pa.string(), pa.date32())
        }
        rows = open_source(source, keys, (types | plain) or None, partitioner=rule)
    came = rows.stored_schema if isinstance(rows, Files) else rows.schema
    doubtful = settled(list(rows.inferred_types)).items()
    rows = rows.with_types(
        {name: kind for name, kind in doubtful if may_become(came.field(name).type, kind)} or None
    )
    check_inferred_types(rows, rule)
    return rows


def in_table_terms(
    schema: pa.Schema, known: pa.Schema, stated: Sequence[str], *, fills_fields: bool
) -> pa.Schema:
    """Give columns the table's spelling and, where no meaning has to be guessed, its types.

    If it ``fills_fields``, that includes the struct fields that the source lacks.
    """
    for wanted, at in zip(known, match_names(schema.names, known.names), strict=True):
        if at is None:
            continue
        own = schema.field(at)
        if has_column(stated, own.name) and not is_alike_by_name(own.type, wanted.type):
            is_cast = False
        else:
            is_cast = logical_type(own.type) != wanted.type and may_become(
                own.type, wanted.type, fills_fields=fills_fields
            )
        schema = schema.set(at, wanted if is_cast else own.with_name(wanted.name))
    return schema


def may_become(own: pa.DataType, wanted: pa.DataType, *, fills_fields: bool = False) -> bool:
    """Tell whether a cast that loses no value also keeps their meaning. Struct fields match by name."""
    own, types = logical_type(own), pa.types
    if (
        own in (logical_type(wanted), pa.null())
        or (own, wanted) == (pa.binary(), pa.uuid())
        or (own == pa.string() and not wanted.num_fields)
    ):
        return True
    if is_same_nesting(own, wanted):
        return all(
            fills_fields
            if ours is None
            else theirs is not None and may_become(ours.type, theirs.type, fills_fields=fills_fields)
            for ours, theirs in pair_child_fields(own, wanted)
        )
    if types.is_time(own):
        return types.is_time(wanted)
    if types.is_timestamp(own) or types.is_date(own):  # pandas holds dates as times.
        return {own, wanted} == {pa.date32(), pa.timestamp("us")}
    return (is_number(own) and is_number(wanted)) or (types.is_integer(own) and wanted == pa.string())


def with_carried(
    rows: Source, stored: Sequence[pa.Field], placing: Collection[str]
) -> tuple[Source, dict[str, pa.Field]]:
    """Have files give their columns, which become ``stored``, in carried forms. Return the stored fields that are so."""
    if not isinstance(rows, Files):
        return rows, {}
    pairs = {
        own: each for own, each in zip(rows.schema.names, stored, strict=False) if each.name not in placing
    }
    rows = rows.carried({own: each.type for own, each in pairs.items()})
    return rows, {
        pairs[own.name].name: mark_passthrough(pairs[own.name], own.type)
        for own in rows.schema
        if is_passthrough(own)
    }
