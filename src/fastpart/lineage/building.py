"""The steps that take some planning: whether they need a shuffle, and what they know of their rows afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import check_choice
from fastpart.grouping import Plan
from fastpart.io.batches import describe
from fastpart.io.doubts import Doubts, check_keys, check_order, merge_doubts
from fastpart.io.footers import shared_metadata
from fastpart.io.schemas import merged_field
from fastpart.io.text_types import AmbiguousKeyError
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, resolve_names
from fastpart.keys.types import plain_type
from fastpart.lineage.dependencies import (
    CoalesceDependency,
    Dependency,
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.operators.exchange import in_place
from fastpart.lineage.operators.joins import JOINS, Join, Side, common_key_type, joined_schema, right_names
from fastpart.lineage.operators.rows import Cast, MapPartitions, RangeFilter, Select, Within
from fastpart.lineage.operators.scans import FileScan
from fastpart.lineage.placement import PendingRanges, Placement, reusable, settled
from fastpart.lineage.plan import Node, aligned, child, narrow
from fastpart.partitioners import Partitioner, RangePartitioner, SqlHashPartitioner, as_partitioner
from fastpart.shuffle.routing import count_parts
from fastpart.shuffle.sides import Sides

_WHERE_TYPES_GO = "give that to Dataset.read or Dataset.from_table"


def selected(parent: Node, columns: Names) -> Node:
    names = list(_keys(parent, columns))
    schema = pa.schema([parent.schema.field(name) for name in names])
    if isinstance(parent.scan, FileScan):
        return replace(parent, schema=schema, scan=replace(parent.scan, columns=names))
    return narrow(parent, f"select({', '.join(names)})", Select(names), schema)


def mapped(parent: Node, label: str, step: MapPartitions, keeps_keys: bool) -> Node:
    """A column that keeps its name and its type may be the same column, so it keeps its doubts."""
    same = {field.name for field in step.schema} & parent.doubts.keys()
    kinds = [
        dict(zip(each.names, map(plain_type, each.types), strict=True))
        for each in (parent.schema, step.schema)
        if same
    ]
    doubts = {name: parent.doubts[name] for name in same if kinds[0].get(name) == kinds[1][name]}
    node = narrow(parent, label, step, step.schema, doubts=doubts)
    return node if keeps_keys else replace(node, placement=None)


def pruned(parent: Node, keep: Callable[[int], object] | Iterable[int]) -> Node:
    dependency = PruneDependency(parent, keep)
    kept = dependency.kept
    hosts = parent.hosts and tuple(parent.hosts[at] for at in kept.tolist())
    sizes = None if parent.sizes is None else parent.sizes[kept]
    return child("prune", [dependency], parent.schema, len(kept), hosts=hosts, sizes=sizes)


def coalesced(parent: Node, label: str, plan: Plan) -> Node:
    dependency = CoalesceDependency(parent, plan)
    hosts = tuple(() if host is None else (host,) for host in plan.hosts)
    sizes = None if parent.sizes is None or not len(plan) else plan.weigh(parent.sizes).sizes
    return child(
        label, [dependency], parent.schema, len(plan), hosts=hosts if any(hosts) else None, sizes=sizes
    )


def in_range(parent: Node, lo: Any, hi: Any, by: Names | None) -> Node:
    placed = parent.placement
    if by is None and placed is None:
        raise ValueError("no partitioner has placed a key; name the columns, as in by=['id']")
    keys = placed.keys if by is None and placed else _keys(parent, by)
    placed = placed if placed and placed.keys == keys else None
    types, ranges = placed and placed.types, placed and settled(placed.rule)
    _check_keys(parent, keys, types)
    step = RangeFilter(
        parent.schema, keys, types, ranges.order if isinstance(ranges, RangePartitioner) else "sql", lo, hi
    )
    if isinstance(ranges, RangePartitioner):
        outermost = (0, ranges.num_partitions - 1)[:: 1 if ranges.ascending else -1]
        ends = [
            last if end is None else ranges.get_partition(end)
            for end, last in zip((lo, hi), outermost, strict=True)
        ]
        parent = pruned(parent, range(min(ends), max(ends) + 1))
    return narrow(parent, f"filter_by_range({lo!r}, {hi!r})", step)


def partitioned(
    parent: Node,
    partitioner: Partitioner | int,
    by: Names,
    sort_by: SortBy | None,
    types: Types,
    serializer: Any = "arrow",
) -> Node:
    wanted = Placement.of(rule := as_partitioner(partitioner), parent.schema, _keys(parent, by), types)
    check_keys(parent, wanted.keys, types, rule)
    if not wanted.agrees_with(parent.placement):
        label = f"partition_by({rule!r}, {', '.join(wanted.keys)})"
        return _shuffled(parent, label, wanted, serializer=serializer, sort_by=sort_by)
    if not sort_by:
        return parent
    sides = in_place(parent.schema, sort_by=sort_by)
    return narrow(parent, "sort within partitions", Within(sides), doubts=_doubts_after(parent, sides))


def sorted_by_key(
    parent: Node, by: Names, n: int, ascending: bool, serializer: Any, sample: Callable[[PendingRanges], None]
) -> Node:
    keys = _keys(parent, by)
    _check_keys(parent, keys)
    rule = (
        PendingRanges(selected(parent, keys), n, ascending, sample)
        if n > 1
        else RangePartitioner([], ascending, "sql")
    )
    label, ordering = f"sort_by_key({', '.join(keys)})", "ascending" if ascending else "descending"
    return _shuffled(
        parent, label, Placement.of(rule, parent.schema, keys), serializer=serializer, key_ordering=ordering
    )


def _keys(node: Node, by: Names | None) -> tuple[str, ...]:
    return tuple(resolve_names(node.schema.names, by, as_key=True))


@contextmanager
def _typed_at_the_source() -> Iterator[None]:
    """Say which call takes the ``types`` that a refusal asks for, where this step's would not do."""
    try:
        yield
    except AmbiguousKeyError as error:
        error.remedy = f"; {_WHERE_TYPES_GO}"
        raise
    except (TypeError, ValueError) as error:
        if "types=" in str(error):
            error.args = (f"{error}; {_WHERE_TYPES_GO}",)
        raise


def _check_keys(
    node: Node, keys: tuple[str, ...], types: Types = None, rule: Partitioner | None = None
) -> None:
    with _typed_at_the_source():
        check_keys(node, keys, types, rule)


def _shuffled(parent: Node, label: str, wanted: Placement, **options: Any) -> Node:
    link = ShuffleDependency(parent, wanted.rule, wanted.keys, types=wanted.types, **options)
    doubts = _doubts_after(parent, link.trial)
    return child(label, [link], link.schema, _count_of(wanted), placement=wanted, doubts=doubts)


def _doubts_after(parent: Node, sides: Sides) -> Doubts:
    """Check the columns that a shuffle orders, and return the doubts about its result."""
    with _typed_at_the_source():
        check_order(parent, sides.ordered_inputs)
    if sides.combiner is None:
        return parent.doubts
    return {
        name: parent.doubts[column]
        for name, column in sides.combiner.picked.items()
        if column in parent.doubts
    }


def _count_of(placed: Placement) -> int | PendingRanges:
    return placed.rule if isinstance(placed.rule, PendingRanges) else count_parts(placed.rule)


def _chosen(node: Node, keys: tuple[str, ...], partitioner: Any, default_count: int) -> Placement:
    """Return the placement for a partitioner, a count or None. Of a count, only the grouping of equal keys is asked."""
    if partitioner is not None and not hasattr(partitioner, "__index__"):
        _check_keys(node, keys, None, rule := as_partitioner(partitioner))
        return Placement.of(rule, node.schema, keys)
    _check_keys(node, keys)
    hashing = SqlHashPartitioner(max(default_count, 1) if partitioner is None else partitioner)
    return Placement.of(
        hashing, node.schema, keys, [_hashable_as(plain_type(node.schema.field(key).type)) for key in keys]
    )


def _hashable_as(kind: pa.DataType) -> pa.DataType | None:
    """Choose a type for the keys that the SQL hash takes only with ``types=``, which these steps lack."""
    if pa.types.is_duration(kind) and kind.unit != "us":
        return pa.int64()
    return pa.binary() if kind == pa.uuid() else None


def union(parents: list[Node]) -> Node:
    schema = _union_schema([parent.schema for parent in parents])
    parents = [
        each if each.schema.equals(schema) else narrow(each, "cast", Cast(schema), schema) for each in parents
    ]
    filled = [parent for parent in parents if parent.most_partitions]
    doubts = merge_doubts(parent.doubts for parent in parents)
    placed = filled[0].placement if filled else None
    if placed and all(placed.agrees_with(parent.placement) for parent in filled):
        return aligned(
            "union",
            list(map(OneToOneDependency, filled)),
            schema,
            filled[0].count,
            placement=placed,
            doubts=doubts,
        )
    counts = [parent.num_partitions for parent in parents]
    starts = [0, *accumulate(counts)]
    dependencies = list(map(RangeDependency, parents, [0] * len(parents), starts, counts))
    hosts = sizes = None
    if any(parent.hosts for parent in parents):
        hosts = tuple(chain.from_iterable(each.hosts or [()] * each.num_partitions for each in parents))
    if filled and all(parent.sizes is not None for parent in filled):
        sizes = np.concatenate([parent.sizes for parent in filled])
    return child("union", dependencies, schema, starts[-1], hosts=hosts, sizes=sizes, doubts=doubts)


def _union_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Allow schemas to differ in physical form and in nullability alone."""
    first = schemas[0]
    if all(other.equals(first, check_metadata=True) for other in schemas[1:]):
        return first
    for other in schemas[1:]:
        if other.names != first.names or list(map(plain_type, other.types)) != list(
            map(plain_type, first.types)
        ):
            raise ValueError(
                f"a union needs the same columns and types, got {describe(first)} and {describe(other)}"
            )
    fields = [reduce(merged_field, column) for column in zip(*schemas, strict=True)]
    return pa.schema(fields, shared_metadata(schemas))


def combined(
    parent: Node, by: Any, aggregator: Any, partitioner: Any, map_side_combine: bool, serializer: Any
) -> Node:
    if aggregator is None:
        raise TypeError("combine_by_key needs an aggregator, such as {'amount': 'sum'}")
    keys = _keys(parent, by)
    placed = _usable(parent, keys)
    wanted = (
        placed
        if placed and partitioner is None
        else _chosen(parent, keys, partitioner, parent.most_partitions)
    )
    label = f"combine_by_key({', '.join(keys)})"
    options = {"aggregator": aggregator, "map_side_combine": map_side_combine}
    if wanted.agrees_with(placed):
        sides = in_place(parent.schema, keys, **options)
        return narrow(parent, label, Within(sides), sides.schema, doubts=_doubts_after(parent, sides))
    return _shuffled(parent, label, wanted, serializer=serializer, **options)


def _usable(node: Node, keys: tuple[str, ...]) -> Placement | None:
    """Return a node's placement, if it has put all rows with equal ``keys`` in one partition."""
    placed = node.placement
    return placed if placed and placed.keys == keys and placed.keeps_equal_keys_together else None


def joined(left: Node, right: Node, by: Any, right_by: Any, partitioner: Any, how: str, suffix: str) -> Node:
    check_choice(how, "how", JOINS)
    names = [_keys(left, by), _keys(right, right_by)]
    if len(names[0]) != len(names[1]):
        raise ValueError(f"by has {len(names[0])} columns, but right_by has {len(names[1])}")
    kinds = [
        common_key_type(left.schema.field(ours), right.schema.field(theirs))
        for ours, theirs in zip(*names, strict=True)
    ]
    parents = [_with_key_types(each, keys, kinds) for each, keys in zip((left, right), names, strict=True)]
    placed = list(map(_usable, parents, names))
    counts = [parent.most_partitions for parent in parents]
    wanted = reusable(placed, counts) if partitioner is None else None
    wanted = wanted or _chosen(parents[0], names[0], partitioner, max(counts))
    if not wanted.keeps_equal_keys_together:
        raise ValueError(
            f"{partitioner!r} goes by a float's bits, so it could part keys that match, such as -0.0 and 0.0; "
            "join with a SqlHashPartitioner"
        )
    asked = partitioner if isinstance(partitioner, Partitioner) else None
    dependencies: list[Dependency] = []
    sides = []
    for parent, keys, own, is_outer in zip(parents, names, placed, JOINS[how], strict=True):
        _check_keys(parent, keys, wanted.types, asked)
        if wanted.agrees_with(own, by_name=False):
            dependencies.append(OneToOneDependency(parent))
            sorting = in_place(parent.schema, keys, key_ordering="ascending")
        else:
            dependencies.append(
                ShuffleDependency(parent, wanted.rule, keys, key_ordering="ascending", types=wanted.types)
            )
            sorting = None
        sides.append(Side(parent.schema, keys, is_outer, sorting))
    renamed = right_names(sides[0], sides[1], suffix)
    schema = joined_schema(sides[0], sides[1], renamed)
    renamed |= dict(zip(names[1], names[0], strict=True))  # A key's values come from either side.
    doubts = merge_doubts(
        [left.doubts, {renamed[name]: each for name, each in right.doubts.items() if name in renamed}]
    )
    label = f"join({', '.join(names[0])}{f', {how}' * (how != 'inner')})"
    step, wanted = Join(sides[0], sides[1], schema), replace(wanted, keys=names[0])
    return aligned(label, dependencies, schema, _count_of(wanted), step=step, placement=wanted, doubts=doubts)


def _with_key_types(node: Node, keys: tuple[str, ...], kinds: list[pa.DataType]) -> Node:
    wanted = dict(zip(keys, kinds, strict=True))
    schema = pa.schema([field.with_type(wanted.get(field.name, field.type)) for field in node.schema])
    if schema.equals(node.schema):
        return node
    return narrow(node, f"cast keys to {', '.join(map(str, kinds))}", Cast(schema), schema)
