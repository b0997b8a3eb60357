"""Runs all the partitions of a small job as one table, since each task costs more Python time than its few rows do."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import estimate_bytes
from fastpart._arrow.take import RowIndices, take_table, to_mask
from fastpart._runtime.budget import Budget
from fastpart._runtime.threads import run_each
from fastpart.keys.names import SortColumn
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.expressions import Filter, WithColumns
from fastpart.lineage.operators.joins import Join
from fastpart.lineage.operators.rows import Cast, CombineSorted, Select, Within
from fastpart.lineage.operators.scans import FileScan, TableScan
from fastpart.lineage.placement import settled
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import parents_first
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.routing import Routing, route_rows
from fastpart.shuffle.spec import ShuffleSpec

_PARTITION_BYTES, _MOST_BYTES, _MOST_NODES = 256 << 10, 64 << 20, 64
_FEW_PARTITIONS = 4
_DECODED = 8  # A file's rows take about this many times its bytes.


class Whole(NamedTuple):
    """Partition ``i`` is rows ``bounds[i]`` to ``bounds[i + 1]``."""

    rows: pa.Table
    bounds: RowIndices


def run_at_once(last: Node, budget: Budget) -> Whole | None:
    """Return the very rows that tasks would; or None if the job is large, or has a step that must see each partition."""
    nodes = parents_first(last, lambda node: [each.parent for each in node.dependencies])
    widest = max(node.most_partitions for node in nodes)
    if widest <= _FEW_PARTITIONS or len(nodes) > _MOST_NODES or not all(map(_is_blind, nodes)):
        return None
    size = sum(int(node.scan.sizes.sum()) * (_DECODED if node.inputs else 1) for node in nodes if node.scan)
    if size > min(_PARTITION_BYTES * widest, _MOST_BYTES, budget.held // 4):
        return None

    @cache
    def parts(node: Node) -> Whole:
        step, links = node.step, node.dependencies
        if isinstance(node.scan, TableScan):
            return Whole(node.scan.table, node.scan.bounds)
        if scan := node.scan:
            tables = run_each(
                lambda at: pa.Table.from_batches(scan[at].batches(budget=budget, meter=None), node.schema),
                range(node.num_partitions),
            )
            return Whole(pa.concat_tables(tables), np.cumsum([0, *map(len, tables)]))
        if isinstance(step, Join):
            return _joined(node, step, [parts(each.parent).rows for each in links], budget)
        rows, bounds = parts(links[0].parent)
        if isinstance(links[0], ShuffleDependency):
            return _reduced(links[0].sides, rows, None)
        if isinstance(step, Within | CombineSorted):
            return _reduced(step.sides, rows, bounds)
        if isinstance(step, Filter):
            kept = np.flatnonzero(to_mask(step.mask(rows)))
            return Whole(take_table(rows, kept), kept.searchsorted(bounds))
        batches = rows.to_batches()
        return Whole(
            pa.Table.from_batches(step(0, [iter(batches)], budget) if step else batches, node.schema), bounds
        )

    try:
        rows, bounds = parts(last)
    except (
        ValueError,
        TypeError,
        OverflowError,
        pa.ArrowException,
    ):  # The tasks meet it too, and say in which partition.
        return None
    return Whole(pa.Table.from_arrays(rows.columns, schema=last.schema), bounds)


def _is_blind(node: Node) -> bool:
    """Tell whether a node runs none of the user's functions, and goes by rows' values alone."""

    def is_ours(sides: BoundSpec) -> bool:
        is_built_in = type(sides.spec.serializer).__module__.startswith("fastpart.")
        return is_built_in and not (sides.combiner and sides.combiner.calls_user_functions)

    def is_plain(link: Dependency) -> bool:
        return isinstance(link, OneToOneDependency) or (
            isinstance(link, ShuffleDependency) and bool(link.by) and is_ours(link.trial)
        )

    if node.scan:
        return node.most_partitions > 0 and (
            isinstance(node.scan, TableScan) or (isinstance(node.scan, FileScan) and not node.scan.is_remote)
        )
    if isinstance(node.step, Within | CombineSorted):
        return is_ours(node.step.sides)
    is_known = node.step is None or isinstance(node.step, Filter | Select | Cast | WithColumns)
    return all(map(is_plain, node.dependencies)) and (
        isinstance(node.step, Join) or (is_known and len(node.dependencies) == 1)
    )


def _reduced(sides: BoundSpec, rows: pa.Table, bounds: RowIndices | None) -> Whole:
    """Shuffle rows; or, given their ``bounds``, sort or aggregate each part where it is."""
    count = sides.num_parts if bounds is None else len(bounds) - 1
    if not len(rows):
        return Whole(pa.Table.from_batches([], sides.schema), np.zeros(count + 1, np.int64))
    block, ids = sides.map(
        rows, None if bounds is None else np.arange(count, dtype=np.int32).repeat(np.diff(bounds))
    )
    return Whole(*sides.reduce(block, Routing(ids, count)))


def _joined(node: Node, step: Join, tables: list[pa.Table], budget: Budget) -> Whole:
    """Equal keys share a partition, so the whole join, dealt out in its order, gives each partition its own."""
    assert node.placement is not None
    streams = []
    for rows, side, link in zip(tables, (step.left, step.right), node.dependencies, strict=True):
        if isinstance(link, ShuffleDependency):
            link.sides.map(rows, None)  # Refuses what the shuffle would.
        streams.append(
            iter(take_table(rows, argsort_table(rows, list(map(SortColumn, side.keys)))).to_batches())
        )
    batches, room = [], min(_MOST_BYTES, budget.held // 2)
    for batch in step.merge(streams, budget):
        batches.append(batch)
        if (room := room - estimate_bytes(batch)) < 0:
            raise OverflowError("so many rows match that they must stream")
    rows = pa.Table.from_batches(batches, node.schema)
    sides = BoundSpec(
        ShuffleSpec(settled(node.placement.rule), node.placement.keys, node.placement.types), node.schema
    )
    return Whole(*route_rows(*sides.map(rows, None), sides.num_parts))
