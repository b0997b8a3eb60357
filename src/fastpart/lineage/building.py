"""The steps that take some planning: whether they need a shuffle, and what they know of their rows afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import describe_schema
from fastpart._arrow.metadata import shared_metadata
from fastpart._arrow.schemas import merge_fields
from fastpart.errors import AmbiguousKeyError
from fastpart.grouping import Plan
from fastpart.io.scan.inferred_types import InferredTypes, check_keys, check_order, merge_inferred_types
from fastpart.io.scan.pruning import ExpressionFilter
from fastpart.keys import Types
from fastpart.keys.names import (
    Names,
    SortBy,
    SortColumn,
    find_column,
    has_column,
    match_names,
    parse_sort_by,
    resolve_names,
)
from fastpart.keys.types import is_alike, is_alike_by_name, plain_type
from fastpart.lineage.dependencies import (
    CoalesceDependency,
    Dependency,
    OneToOneDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
    SplitDependency,
)
from fastpart.lineage.operators.exchange import bind_single_partition_spec
from fastpart.lineage.operators.expressions import Filter, WithColumns, columns_in
from fastpart.lineage.operators.rows import (
    Cast,
    CombineSorted,
    KeepOwn,
    MapPartitions,
    Merge,
    RangeFilter,
    Select,
    Within,
)
from fastpart.lineage.operators.scans import FileScan
from fastpart.lineage.placement import PendingRanges, Placement, settled
from fastpart.lineage.plan import Node, Only, aligned, child, order_in, plan_narrow_step
from fastpart.lineage.pushdown import filtering, only, scanning, skipping
from fastpart.partitioners import Partitioner, RangePartitioner, SqlHashPartitioner, as_partitioner
from fastpart.shuffle.aggregate.combiner import Combiner
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import count_parts

_MOST_REREADS = 16  # Each part of a bucket that is split reads all of it. Past this, a shuffle is quicker.
_WHERE_TYPES_GO = "give that to Dataset.read or Dataset.from_table"


def selected(parent: Node, columns: Names, *, keeps_order: bool = True) -> Node:
    names = list(keys_of(parent, columns))
    if isinstance(parent.scan, FileScan):
        return scanning(parent, names, keeps_order)
    return filtering(
        only(parent, names, keeps_order=keeps_order), f"select({', '.join(names)})", Select(names)
    )


def in_order_of(parent: Node, stored: pa.Schema) -> Node:
    """Give columns and struct fields the order and the spelling that they have in ``stored``, if they are the same ones."""
    own = parent.schema
    positions = match_names(own.names, stored.names)
    if len(own) != len(stored) or None in positions:
        return parent
    fields = []
    for ours, theirs in zip(map(own.field, positions), stored, strict=True):
        is_turned = is_alike_by_name(ours.type, theirs.type) and not is_alike(ours.type, theirs.type)
        fields.append(
            ours.with_name(theirs.name).with_type(plain_type(theirs.type) if is_turned else ours.type)
        )
    if (schema := pa.schema(fields, own.metadata)).equals(own):
        return parent
    in_order = (
        selected(parent, [own.field(at).name for at in positions]) if own.names != schema.names else parent
    )
    return plan_narrow_step(in_order, "cast", Cast(schema), schema)


def filtered(parent: Node, expression: Any) -> Node:
    step, text = Filter(expression, parent.schema), str(expression)
    if parent.inputs and step.needed is not None:
        parent = skipping(
            parent,
            ExpressionFilter(
                step.expression,
                pa.schema([(name, plain_type(parent.schema.field(name).type)) for name in step.needed]),
            ),
        )
    return filtering(parent, f"filter{text}" if text[0] == "(" else f"filter({text})", step)


def with_columns(parent: Node, columns: dict[str, Any]) -> Node:
    names = parent.schema.names
    columns = {
        names[find_column(names, name)] if has_column(names, name) else name: each
        for name, each in columns.items()
    }
    step, kept = WithColumns(columns, parent.schema), set(names).difference(columns)
    copies = {
        name: old
        for name, each in columns.items()
        for old in parent.inferred_types
        if each.equals(pc.field(old))
    }
    inferred_types = {
        name: parent.inferred_types[old]
        for name, old in ({name: name for name in kept} | copies).items()
        if old in parent.inferred_types
    }
    placed = parent.placement if parent.placement and kept.issuperset(parent.placement.keys) else None

    def narrowed(wanted: set[str], only: Only) -> Node | None:
        made = {name: each for name, each in columns.items() if name in wanted}
        needed = [columns_in(each, parent.schema) for each in made.values()]
        if None in needed or (source := only(parent, (wanted & kept).union(*filter(None, needed)))) is parent:
            return None
        return with_columns(source, made) if made else source

    label = f"with_columns({', '.join(columns)})"
    return plan_narrow_step(
        parent,
        label,
        step,
        step.schema,
        placement=placed,
        inferred_types=inferred_types,
        order=order_in(parent, kept),
        narrowed=narrowed,
    )


def regrouped(parent: Node, wanted: Placement) -> Node | None:
    """Return the node placed as wanted with no shuffle, if it is, or if one count of buckets is a multiple of the other."""
    if (own := parent.placement) is None or own.keys != wanted.keys:
        return None
    if wanted.agrees_with(own):
        return parent
    is_fewer = wanted.divides(own)
    if not is_fewer and not own.divides(wanted):
        return None
    few, many = (settled(each.rule) for each in ((wanted, own) if is_fewer else (own, wanted)))
    owners = np.arange(count_parts(many)) % few.num_partitions
    owners[many.num_partitions :] = few.num_partitions  # Keys that have no bucket.
    link: Dependency
    if is_fewer:
        members, cuts = owners.argsort(kind="stable").astype(np.int32), np.r_[0, np.bincount(owners).cumsum()]
        link, step = (
            CoalesceDependency(parent, Plan(len(owners), members, cuts)),
            Merge(parent.schema, parent.order),
        )
    elif many.num_partitions <= _MOST_REREADS * few.num_partitions:
        link, step = SplitDependency(parent, owners), KeepOwn(many, own.keys, own.types)  # type: ignore[assignment]
    else:
        return None
    label, placed = f"{'merge' if is_fewer else 'split'} buckets", replace(wanted, is_stored=True)
    return child(
        label, [link], parent.schema, count_of(wanted), step=step, placement=placed, order=parent.order
    )


def mapped(parent: Node, label: str, step: MapPartitions, keeps_keys: bool) -> Node:
    """A column that keeps its name and its type may be the same column, so it keeps its inferred_types."""
    same = {field.name for field in step.schema} & parent.inferred_types.keys()
    kinds = [
        dict(zip(each.names, map(plain_type, each.types), strict=True))
        for each in (parent.schema, step.schema)
        if same
    ]
    inferred_types = {
        name: parent.inferred_types[name] for name in same if kinds[0].get(name) == kinds[1][name]
    }
    node = plan_narrow_step(parent, label, step, step.schema, inferred_types=inferred_types)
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
    keys = placed.keys if by is None and placed else keys_of(parent, by)
    placed = placed if placed and placed.keys == keys else None
    types, ranges = placed and placed.types, placed and settled(placed.rule)
    check_step_keys(parent, keys, types)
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
    return plan_narrow_step(parent, f"filter_by_range({lo!r}, {hi!r})", step)


def plan_shuffle(
    parent: Node,
    partitioner: Partitioner | int,
    by: Names,
    sort_by: SortBy | None,
    types: Types,
    serializer: Any = "arrow",
) -> Node:
    wanted = Placement.of(rule := as_partitioner(partitioner), parent.schema, keys_of(parent, by), types)
    check_keys(parent, wanted.keys, types, rule)
    if (placed := regrouped(parent, wanted)) is None:
        label = f"partition_by({rule!r}, {', '.join(wanted.keys)})"
        return _shuffled(parent, label, wanted, serializer=serializer, sort_by=sort_by)
    if not sort_by:
        return placed
    order = parse_sort_by(sort_by, parent.schema.names)
    if order == list(map(SortColumn, placed.order[: len(order)])):
        return plan_narrow_step(
            placed, "in order already", None, order=placed.order
        )  # No later step may spare the scan its merge.
    sides = bind_single_partition_spec(parent.schema, sort_by=sort_by)
    return plan_narrow_step(
        placed, "sort within partitions", Within(sides), inferred_types=_doubts_after(parent, sides)
    )


def sorted_by_key(
    parent: Node, by: Names, n: int, ascending: bool, serializer: Any, sample: Callable[[PendingRanges], None]
) -> Node:
    keys = keys_of(parent, by)
    check_step_keys(parent, keys)
    rule = (
        PendingRanges(selected(parent, keys, keeps_order=False), n, ascending, sample)
        if n > 1
        else RangePartitioner([], ascending, "sql")
    )
    label, ordering = f"sort_by_key({', '.join(keys)})", "ascending" if ascending else "descending"
    return _shuffled(
        parent, label, Placement.of(rule, parent.schema, keys), serializer=serializer, key_ordering=ordering
    )


def keys_of(node: Node, by: Names | None) -> tuple[str, ...]:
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


def check_step_keys(
    node: Node, keys: tuple[str, ...], types: Types = None, rule: Partitioner | None = None
) -> None:
    with _typed_at_the_source():
        check_keys(node, keys, types, rule)


def _shuffled(parent: Node, label: str, wanted: Placement, **options: Any) -> Node:
    link = ShuffleDependency(parent, wanted.rule, wanted.keys, types=wanted.types, **options)
    inferred_types = _doubts_after(parent, link.trial)
    return child(
        label, [link], link.schema, count_of(wanted), placement=wanted, inferred_types=inferred_types
    )


def _doubts_after(parent: Node, sides: BoundSpec) -> InferredTypes:
    """Check the columns that a shuffle orders, and return the inferred_types about its result."""
    with _typed_at_the_source():
        check_order(parent, sides.ordered_inputs)
    if sides.combiner is None:
        return parent.inferred_types
    return {
        name: parent.inferred_types[column]
        for name, column in sides.combiner.picked.items()
        if column in parent.inferred_types
    }


def count_of(placed: Placement) -> int | PendingRanges:
    return placed.rule if isinstance(placed.rule, PendingRanges) else count_parts(placed.rule)


def chosen(node: Node, keys: tuple[str, ...], partitioner: Any, default_count: int) -> Placement:
    """Return the placement for a partitioner, a count or None. Of a count, only the grouping of equal keys is asked."""
    if partitioner is not None and not hasattr(partitioner, "__index__"):
        check_step_keys(node, keys, None, rule := as_partitioner(partitioner))
        return Placement.of(rule, node.schema, keys)
    check_step_keys(node, keys)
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
        each if each.schema.equals(schema) else plan_narrow_step(each, "cast", Cast(schema), schema)
        for each in parents
    ]
    filled = [parent for parent in parents if parent.most_partitions]
    inferred_types = merge_inferred_types(parent.inferred_types for parent in parents)
    placed = filled[0].placement if filled else None
    if placed and all(placed.agrees_with(parent.placement) for parent in filled):
        return aligned(
            "union",
            list(map(OneToOneDependency, filled)),
            schema,
            filled[0].count,
            placement=placed,
            inferred_types=inferred_types,
        )
    counts = [parent.num_partitions for parent in parents]
    starts = [0, *accumulate(counts)]
    dependencies = list(map(RangeDependency, parents, [0] * len(parents), starts, counts))
    hosts = sizes = None
    if any(parent.hosts for parent in parents):
        hosts = tuple(chain.from_iterable(each.hosts or [()] * each.num_partitions for each in parents))
    if filled and all(parent.sizes is not None for parent in filled):
        sizes = np.concatenate([parent.sizes for parent in filled])
    return child(
        "union", dependencies, schema, starts[-1], hosts=hosts, sizes=sizes, inferred_types=inferred_types
    )


def _union_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Allow schemas to differ only in physical form, in nullability and in the order of struct fields."""
    first = schemas[0]
    if all(other.equals(first, check_metadata=True) for other in schemas[1:]):
        return first
    for other in schemas[1:]:
        if other.names != first.names or not all(map(is_alike_by_name, other.types, first.types)):
            raise ValueError(
                f"a union needs the same columns and types, got {describe_schema(first)} and {describe_schema(other)}"
            )
    fields = [reduce(merge_fields, column) for column in zip(*schemas, strict=True)]
    return pa.schema(fields, shared_metadata(schemas))


def combined(
    parent: Node, by: Any, aggregator: Any, partitioner: Any, map_side_combine: bool, serializer: Any
) -> Node:
    if aggregator is None:
        raise TypeError("combine_by_key needs an aggregator, such as {'amount': 'sum'}")
    keys = keys_of(parent, by)
    placed = usable(parent, keys)
    wanted = (
        placed
        if placed and partitioner is None
        else chosen(parent, keys, partitioner, parent.most_partitions)
    )
    label = f"combine_by_key({', '.join(keys)})"
    options = {"aggregator": aggregator, "map_side_combine": map_side_combine}
    if parent.inputs:
        combiner = Combiner(parent.schema, keys, aggregator)
        # Only the user's own functions can tell in which order they get a key's values.
        parent = only(parent, combiner.input_names, keeps_order=combiner.calls_user_functions)
    if placed and (source := regrouped(parent, wanted)):
        sides = bind_single_partition_spec(source.schema, keys, **options)
        step = CombineSorted(sides) if source.order[: len(keys)] == keys else Within(sides)
        return plan_narrow_step(
            source, label, step, sides.schema, inferred_types=_doubts_after(source, sides), order=keys
        )
    return _shuffled(parent, label, wanted, serializer=serializer, **options)


def usable(node: Node, keys: tuple[str, ...]) -> Placement | None:
    """Return a node's placement, if it has put all rows with equal ``keys`` in one partition."""
    placed = node.placement
    return placed if placed and placed.keys == keys and placed.keeps_equal_keys_together else None
