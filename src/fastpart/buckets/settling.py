"""Settles a write's layout, from what its caller states, what the table has, and the source's columns."""

from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.buckets.conforming import in_table_terms, open_for, types_by_name
from fastpart.buckets.existing import Existing
from fastpart.io.base import Source
from fastpart.io.doubts import check_order
from fastpart.io.options import ReadOptions
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, as_names, has_column, parse_sort_by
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
    known = old.layout.schema if old and not is_replaced else pa.schema([])
    rows = open_for(known, source, keys, typed, reading, SqlHashPartitioner(1))
    schema, new_columns = rows.schema, []
    if old and not is_replaced:
        old = old.with_folder_types(rows)
        schema = in_table_terms(schema, old.layout.schema, list(typed))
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
    _check_folders(layout, mode, target)
    check_order(
        rows,
        [own for own, name in zip(rows.schema.names, schema.names, strict=False) if name in layout.sort_by],
    )
    return Settled(rows, schema, layout, old, new_columns)


def _check_folders(layout: Layout, mode: str, target: Target) -> None:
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
