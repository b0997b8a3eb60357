"""Finds the rows of some keys, and reads only the buckets that they fall in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import cast_rows
from fastpart._arrow.take import filter_rows, take_table
from fastpart._runtime.threads import run_each
from fastpart.io.scan.fragments import Fragment, choose_passthrough_schema, select_fields
from fastpart.io.scan.pruning import KeyFilter, prune_row_groups
from fastpart.keys import order_keys
from fastpart.keys.buffers import one_array
from fastpart.keys.casts import decode
from fastpart.keys.columns import read_column
from fastpart.keys.names import Names, resolve_names
from fastpart.keys.types import plain_type
from fastpart.layouts.stored import StoredTable

_FEW_FILES, _FEW_KEYS = 2, 4


def lookup_rows(stored: StoredTable, names: list[str], keys: Any, columns: Names | None) -> pa.Table:
    if not names:
        raise ValueError("the table has no bucket key to look up; filter its dataset instead")
    wanted = _typed_keys(
        keys, pa.schema([(name, plain_type(stored.files.schema.field(name).type)) for name in names])
    )
    wanted = _with_both_zeros(wanted)
    shown = None if columns is None else resolve_names(stored.files.schema.names, columns, as_key=True)
    read = shown and list(dict.fromkeys(shown + names))
    schema = select_fields(stored.files.schema, read)
    others = {each.name: each.type for each in schema if each.name not in names}
    claim, visits = stored.claim and replace(stored.claim, order=()), []
    ids = claim.partitioner.assign(wanted, types=claim.types) % len(stored.buckets) if claim else None
    for bucket in (
        range(len(stored.buckets) * bool(len(wanted))) if ids is None else sorted(set(ids.tolist()))
    ):
        own = wanted if ids is None else take_table(wanted, (ids == bucket).nonzero()[0])
        bounded, matches = KeyFilter.of(own), _matcher(own)
        visits += [(piece, bucket, bounded, matches) for piece in stored.buckets[bucket]]

    carried: list[pa.Schema] = []

    def visit(
        piece: Fragment, bucket: int, own: KeyFilter, matches: Callable[[pa.RecordBatch], pa.Array]
    ) -> list[pa.RecordBatch]:
        parts = prune_row_groups(piece, [own])
        # Few rows are kept, so text that repeats is spelled out only for those. The first file tells which does.
        if parts and len(visits) > _FEW_FILES:
            if not carried:
                carried.append(choose_passthrough_schema(parts[:1], piece.schema, others, narrows=False))
            parts = [replace(part, schema=carried[0]) for part in parts]
        batches = (batch for part in parts for batch in part.batches(read))
        kept = [
            rows
            for batch in (claim.checked(batches, piece.file, bucket) if claim else batches)
            for rows in filter_rows(batch, matches(batch))
            if len(rows)
        ]
        return cast_rows(pa.Table.from_batches(kept), schema).to_batches() if kept else []

    found = run_each(
        lambda each: visit(*each), visits, waits=bool(visits) and visits[0][0].file.store.has_latency
    )
    rows = pa.Table.from_batches([batch for own in found for batch in own], schema)
    return rows if shown is None else rows.select(shown)


def _typed_keys(keys: Any, schema: pa.Schema) -> pa.Table:
    if isinstance(keys, str | bytes) or not (
        hasattr(keys, "__iter__") or hasattr(keys, "__arrow_c_stream__") or hasattr(keys, "column_names")
    ):
        keys = [keys]
    if hasattr(keys, "columns") or isinstance(keys, dict):
        named = {
            str(name): name for name in getattr(keys, "column_names", None) or getattr(keys, "columns", keys)
        }
        parts = [keys[named[name]] for name in resolve_names(list(named), schema.names)]
    elif len(schema) == 1:
        parts = [keys if hasattr(keys, "dtype") or hasattr(keys, "type") else list(keys)]
    else:
        rows = list(keys)
        if odd := [row for row in rows if not isinstance(row, tuple | list) or len(row) != len(schema)]:
            raise ValueError(f"each key is a tuple of {', '.join(schema.names)}, in a list; got {odd[0]!r}")
        parts = [[row[at] for row in rows] for at in range(len(schema))]
    return pa.Table.from_arrays(
        [read_column(part, each.type, each.name) for part, each in zip(parts, schema, strict=True)],
        schema.names,
    )


def _with_both_zeros(keys: pa.Table) -> pa.Table:
    """0.0 and -0.0 are equal keys, but Hive's hash may put them in different buckets."""
    for at, column in enumerate(keys.schema):
        if pa.types.is_floating(column.type):
            zeros = keys.filter(pc.equal(keys.column(at), 0.0))
            keys = pa.concat_tables([keys, zeros.set_column(at, column, pc.negate(zeros.column(at)))])
    return keys


def _matcher(keys: pa.Table) -> Callable[[pa.RecordBatch], pa.Array]:
    """Return what tells the rows that have one of these keys, by Spark's equality."""
    kind, names = keys.schema.types[0], keys.schema.names
    if len(names) == 1 and (pa.types.is_integer(kind) or kind in (pa.string(), pa.date32())):
        values = one_array(keys.column(0))
        if len(values) <= _FEW_KEYS and not values.null_count:
            return lambda batch: reduce(
                pc.or_, map(partial(pc.equal, decode(batch.column(names[0]))), values)
            )
        return lambda batch: pc.is_in(decode(batch.column(names[0])), values)
    coded = order_keys(keys, binary=True)
    return lambda batch: pc.is_in(order_keys(batch.select(names), binary=True), coded)
