"""Blocks whose rows are in the order of their parts: how they are held, and how a part is made of their slices."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import as_table, compact_views, estimate_bytes, trim_buffers
from fastpart._arrow.take import RowIndices, take_table
from fastpart._kernels.move.gather import FORMS, Joiner
from fastpart.io.formats.parquet.passthrough import is_passthrough
from fastpart.keys.types import contains_type
from fastpart.shuffle.routing import OFFSET_WIDTHS, Ids, route_rows

_ITEMS, _BITS, _TEXT, _LIST, _STRUCT, _CODES = FORMS
_LIST_WIDTHS = {pa.ListType: 4, pa.MapType: 4, pa.LargeListType: 8}


class Block(NamedTuple):
    """Rows, and where each part's begin. Numbers may be held in fewer bytes than their type has."""

    table: pa.Table
    bounds: RowIndices
    schema: pa.Schema  # The true one.
    weight: int  # Under that schema.

    @classmethod
    def of(cls, table: pa.Table, ids: Ids, num_parts: int) -> "Block":
        narrowed = {at for at, each in enumerate(table.schema) if _may_narrow(each)}
        moved, bounds = route_rows(table, ids, num_parts, narrowed)
        return cls(compact_views(moved), bounds, table.schema, estimate_bytes(table))

    def restored(self) -> pa.Table:
        if self.table.schema.types == self.schema.types:
            return pa.Table.from_arrays(self.table.columns, schema=self.schema)
        return Blocks([self._replace(bounds=self.bounds[[0, -1]])]).rows(0)


class _Plan(NamedTuple):
    """How some columns are joined."""

    schema: pa.Schema
    own_schema: pa.Schema
    own: RowIndices  # Among the kernel's columns.
    others: list[int]
    coded: list[int]  # Among the others. Joining slices would merge their whole dictionaries.
    order: list[int]  # Of the kernel's columns, followed by the others.


class Blocks:
    """The kernel joins the columns of usual types, and pyarrow any others."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._schema = schema = blocks[0].schema
        self._batches, bounds = [], []
        for block in blocks:
            start = 0
            for batch in block.table.to_batches():
                self._batches.append(batch)
                bounds.append((block.bounds - start).clip(0, len(batch)))
                start += len(batch)
        self._bounds = np.stack(bounds, 1)
        layouts = {
            at: nodes for at, each in enumerate(schema) if (nodes := _nodes(each.type, is_passthrough(each)))
        }
        self._places = {at: place for place, at in enumerate(layouts)}
        self._joiner = Joiner(
            [batch.select(list(layouts)) for batch in self._batches],
            np.array([node for nodes in layouts.values() for node in nodes], np.int64).reshape(-1, 4),
            np.cumsum([0, *map(len, layouts.values())])[:-1],
        )
        self._plans: dict[tuple[str, ...] | None, _Plan] = {}

    def rows(
        self, part: int, names: tuple[str, ...] | None = None, order: RowIndices | None = None
    ) -> pa.Table:
        """Return a part's rows, or only some columns of them; as they came, or in the ``order`` that lists them."""
        plan = self._plans.get(names) or self._plans.setdefault(names, self._plan(names))
        starts, stops = self._bounds[part : part + 2]
        joined = partial(self._joiner.joined, plan.own_schema, plan.own, starts)
        try:
            table = as_table(joined(stops, order))
        except OverflowError:  # Each batch held its own slice.
            ends = starts + np.diag(stops - starts)
            table = pa.Table.from_batches([joined(own, None) for own in ends])
            table = table if order is None else take_table(table, order)
        if not plan.others:
            return table
        slices = [
            trim_buffers(batch.select(plan.others)[start:stop], plan.coded)
            for batch, start, stop in zip(self._batches, starts.tolist(), stops.tolist(), strict=True)
            if stop > start
        ]
        with suppress(pa.ArrowException):  # One array may not hold them all.
            slices = [pa.concat_batches(slices)] if len(slices) > 1 else slices
        others = pa.Table.from_batches(slices)
        columns = table.columns + (others if order is None else take_table(others, order)).columns
        return pa.Table.from_arrays([columns[at] for at in plan.order], schema=plan.schema)

    def _plan(self, names: tuple[str, ...] | None) -> _Plan:
        whole = self._schema
        wanted = range(len(whole)) if names is None else list(map(whole.names.index, names))
        own, others = ([at for at in wanted if (at in self._places) == is_own] for is_own in (True, False))
        found = {at: place for place, at in enumerate(own + others)}
        return _Plan(
            pa.schema(map(whole.field, wanted), whole.metadata),
            pa.schema(map(whole.field, own), whole.metadata),
            np.array([self._places[at] for at in own], np.int64),
            others,
            [
                place
                for place, at in enumerate(others)
                if contains_type(whole.field(at).type, pa.types.is_dictionary)
            ],
            [found[at] for at in wanted],
        )


def _may_narrow(field: pa.Field) -> bool:
    nodes = _nodes(field.type, is_passthrough(field))
    return nodes is not None and nodes[0][0] in (_ITEMS, _CODES) and not pa.types.is_floating(field.type)


def _nodes(kind: pa.DataType, may_recode: bool) -> list[tuple[int, int, int, int]] | None:
    """Describe a type to the kernel, or return None if it does not take it. A user's dictionary must keep its entries."""
    if pa.types.is_dictionary(kind):
        return [(_CODES, 4, 0, 1)] if may_recode else None
    if pa.types.is_boolean(kind):
        return [(_BITS, 0, 0, 1)]
    if kind.id in OFFSET_WIDTHS:
        return [(_TEXT, OFFSET_WIDTHS[kind.id], 0, 1)]
    if (pa.types.is_primitive(kind) and kind != pa.null()) or isinstance(kind, pa.FixedSizeBinaryType):
        return [(_ITEMS, kind.byte_width, 0, 1)]
    if type(kind) not in (pa.StructType, *_LIST_WIDTHS):
        return None
    children = [_nodes(kind.field(at).type, may_recode) for at in range(kind.num_fields)]
    if None in children:
        return None
    inner = [node for nodes in children for node in nodes or ()]
    width = _LIST_WIDTHS.get(type(kind), 0)
    return [(_LIST if width else _STRUCT, width, kind.num_fields, 1 + len(inner)), *inner]
