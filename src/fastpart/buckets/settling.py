"""Settles a write's layout, from what its caller states, what the table has, and the source's columns."""

from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.buckets.conforming import in_table_terms, open_for, types_by_name
from fastpart.buckets.existing import Existing
from fastpart.io.options import ReadOptions
from fastpart.io.partition_paths import folder_name, folder_values
from fastpart.io.scan.files import Files
from fastpart.io.scan.inferred_types import check_order
from fastpart.io.scan.source import Source
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column, match_names, parse_sort_by
from fastpart.keys.types import list_unmatched_fields, with_new_fields
from fastpart.layouts import SPARK, Layout, layout_class
from fastpart.layouts.targets import Target
from fastpart.partitioners import SqlHashPartitioner


class Stated(NamedTuple):
    """As in `write_buckets`."""

    by: Names | None
    num_buckets: int | None
    sort_by: SortBy | None
    partition_by: Names | None
    scheme: str | None
    types: Types
    add_columns: bool


class Settled(NamedTuple):
    rows: Source
    schema: pa.Schema  # As it is stored: the source's columns, and then those that it lacks.
    layout: Layout
    old: Existing | None
    new_columns: list[str]
    new_fields: list[str]  # The dotted paths of the struct fields that the table's own columns gain.


def settle(source: Any, reading: ReadOptions, target: Target, mode: str, stated: Stated) -> Settled:
    by, num_buckets, sort_by, partition_by, scheme, types, add_columns = stated
    kind = layout_class(scheme := scheme or (target.layout.scheme if target.layout else SPARK))
    keys = as_names(by) if by is not None or not target.layout else target.layout.by
    typed, is_replaced = types_by_name(types, keys), mode == "replace" and not target.prefix
    old = Existing.declared(target, add_columns and not is_replaced) if target.layout else None
    if old is None and mode not in ("error", "replace"):
        old = Existing.adopted(target, mode, by, num_buckets, sort_by, scheme, typed)
    if not keys:
        raise ValueError("by must name at least one key column")
    if old is None and num_buckets is None:
        raise ValueError(
            f"{target.named} holds no bucketed table to take the number of buckets from; give num_buckets="
        )
    guessed = old.layout.guessed_types if old else []
    certain = (
        [each for each in old.layout.schema if each.name not in guessed] if old and not is_replaced else []
    )
    rows = open_for(pa.schema(certain), source, keys, typed, reading, SqlHashPartitioner(1))
    schema, new_columns, new_fields = rows.schema, list[str](), list[str]()
    if old and not is_replaced:
        old = old.with_folder_types(rows, list(typed))
        guessed, known = old.layout.guessed_types, old.layout.schema
        if isinstance(rows, Files):  # Their text is cast only once it is known to stay the same.
            texts = [
                name
                for name in rows.inferred_types
                if has_column(guessed, name) and rows.stored_schema.field(name).type == pa.string()
            ]
            rows = rows.with_types(dict.fromkeys(texts, pa.string()) or None)
        if add_columns:
            known, new_fields = _with_fields_of_source(known, rows.schema)
        schema = in_table_terms(rows.schema, known, list(typed), fills_fields=add_columns)
        if add_columns:
            new_columns = [name for name in schema.names if name not in known.names]
            missing = [each for each in known if each.name not in (*schema.names, *old.layout.partition_by)]
            schema = pa.schema([*schema, *missing], schema.metadata)

    def inherited(names: list[str], taken: list[str]) -> list[str]:
        """A table that is replaced keeps as much of its order and its folders as the rows allow."""
        return [
            name
            for name in names
            if not is_replaced or has_column(schema.names, name) > has_column(taken, name)
        ]

    if old and sort_by is None:
        sort_by = inherited(old.layout.sort_by, as_names(partition_by))
    if old and partition_by is None:
        partition_by = inherited(
            old.layout.partition_by, [*keys, *(each.name for each in parse_sort_by(sort_by))]
        )
    if old and num_buckets is None:
        num_buckets = old.layout.num_buckets
    schema = kind.stored_schema(schema)
    layout = kind.plan(schema, rows.keys, num_buckets or 0, sort_by, partition_by, scheme)
    if old:
        layout = _continue_layout(layout, old.layout, list(typed), is_replaced)
    if old is None or is_replaced:
        guessed = [*layout.guessed_types, *_list_guessed_from_folders(rows)]
        layout = replace(layout, guessed_types=[name for name in layout.partition_by if name in guessed])
    _check_folders(layout, mode, target)
    check_order(
        rows,
        [own for own, name in zip(rows.schema.names, schema.names, strict=False) if name in layout.sort_by],
    )
    return Settled(rows, schema, layout, old, new_columns, new_fields)


def _with_fields_of_source(known: pa.Schema, source: pa.Schema) -> tuple[pa.Schema, list[str]]:
    """Return the table's columns with the struct fields that only the source has, and the paths of those."""
    fields, paths = list(known), []
    for at, position in enumerate(match_names(source.names, known.names)):
        if position is not None:
            own, kind = fields[at], source.field(position).type
            paths += list_unmatched_fields(kind, own.type, own.name)
            fields[at] = own.with_type(with_new_fields(own.type, kind))
    return pa.schema(fields), paths


def _continue_layout(layout: Layout, old: Layout, stated: list[str], is_replaced: bool) -> Layout:
    """Give a write's layout the table's order of columns, and note the types that are still only a guess."""
    guessed = [
        name
        for name in old.guessed_types
        if name in layout.partition_by
        and layout.columns[name] == old.columns[name]
        and not has_column(stated, name)
    ]
    if is_replaced:
        return replace(layout, guessed_types=guessed)
    in_files = [name for name in old.columns if name in layout.columns and name not in layout.partition_by]
    return replace(
        layout,
        columns={name: layout.columns[name] for name in in_files} | layout.columns,
        guessed_types=guessed,
    )


def _list_guessed_from_folders(rows: Source) -> list[str]:
    """Return the source's columns that are integers only because the names of its folders look so."""
    if not isinstance(rows, Files) or not rows.files:
        return []
    names = folder_values(rows.files[0].name)
    return [
        name
        for name in names
        if name in rows.inferred_types and pa.types.is_integer(rows.schema.field(name).type)
    ]


def _check_named_folder(target: Target) -> None:
    """Spark's overwrite of a partition would leave a folder of another spelling beside its own."""
    if not target.layout or not target.prefix:
        return
    given, layout = folder_values(target.prefix), target.layout
    for (name, text), own in zip(given.items(), layout.partition_of(target.prefix), strict=True):
        is_float = pa.types.is_floating(layout.schema.types[find_column(layout.schema.names, name)])
        if is_float and text != own and not target.folder.is_folder():
            raise ValueError(
                f"Spark names the folder of that value {folder_name(name, own)}; write to that one"
            )


def _check_folders(layout: Layout, mode: str, target: Target) -> None:
    _check_named_folder(target)
    if mode == "overwrite_partitions" and not (layout.partition_by or target.prefix):
        raise ValueError(
            f"{target.named} has no partition columns, so there are no partitions to overwrite; give mode='overwrite'"
        )
    for name in layout.partition_by:
        had = target.layout and name in target.layout.partition_by and target.layout.columns[name]
        if layout.columns[name] == "timestamp" != had:
            raise TypeError(
                f"Spark names the folders of timestamp {name!r} in each session's time zone, so its own could not be sure to match "
                "ours; partition by a date, a timestamp_ntz or a string"
            )
