"""Plans the steps that partition by a key, and leaves out the shuffle where the rows are in place already."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastpart._arrow.take import RowIndices
from fastpart._checks import check_count
from fastpart.grouping import Plan
from fastpart.io.scan.inferred_types import check_keys
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, SortColumn, parse_sort_by
from fastpart.lineage.dependencies import CoalesceDependency, ShuffleDependency, SplitDependency
from fastpart.lineage.operators.base import Step
from fastpart.lineage.operators.key_filters import KeepPartition
from fastpart.lineage.operators.rows import AggregateSorted, MergeSorted, SortOrAggregate
from fastpart.lineage.placement import PendingRanges, Placement, resolve_partitioner
from fastpart.lineage.plan import Node, plan_child, plan_narrow_step
from fastpart.lineage.planner.keys import (
    check_further_keys,
    check_step_keys,
    choose_placement,
    find_grouping_placement,
    infer_types_after_shuffle,
    resolve_columns,
)
from fastpart.lineage.planner.narrow import plan_select
from fastpart.lineage.planner.pushdown import drop_order, prune_columns
from fastpart.partitioners import Partitioner, PartitionIdPassthrough, RangePartitioner, as_partitioner
from fastpart.shuffle.aggregate.combiner import Combiner
from fastpart.shuffle.routing import MAX_PARTS, count_parts
from fastpart.shuffle.within_partition import bind_single_partition_spec

logger = logging.getLogger(__name__)

# Each part of a bucket that is split reads the whole bucket. With more parts than this, a shuffle is quicker.
_MAX_PARTS_PER_BUCKET = 16


def plan_shuffle(
    parent: Node,
    partitioner: Partitioner | int,
    by: Names,
    sort_by: SortBy | None,
    types: Types,
    serializer: Any = "arrow",
) -> Node:
    """Plan `Dataset.partition_by`."""
    rule = as_partitioner(partitioner)
    wanted = Placement.of(rule, parent.schema, resolve_columns(parent, by), types)
    check_keys(parent, wanted.keys, types, rule)
    placed = place_without_shuffle(parent, wanted)
    if placed is None:
        label = f"partition_by({rule!r}, {', '.join(wanted.keys)})"
        return _add_shuffle(parent, label, wanted, serializer=serializer, sort_by=sort_by)
    if not sort_by:
        return placed
    order = parse_sort_by(sort_by, parent.schema.names)
    if order == list(map(SortColumn, placed.order[: len(order)])):
        # This node stops column pruning, which could otherwise let the scan skip the merge of its sorted files.
        return plan_narrow_step(placed, "in order already", None, order=placed.order)
    return plan_sort_within_partitions(placed, sort_by)


def plan_sort_within_partitions(parent: Node, sort_by: SortBy) -> Node:
    spec = bind_single_partition_spec(parent.schema, sort_by=sort_by)
    inferred_types = infer_types_after_shuffle(parent, spec)
    step = SortOrAggregate(spec, inputs_are_immutable=not parent.has_batches_from_user)
    return plan_narrow_step(parent, "sort within partitions", step, inferred_types=inferred_types)


def plan_repartition(parent: Node, num_partitions: int, serializer: Any) -> Node:
    partitioner = PartitionIdPassthrough(num_partitions)
    dependency = ShuffleDependency(parent, partitioner, by=None, serializer=serializer)
    return plan_child(
        f"repartition({num_partitions})", [dependency], parent.schema, partitioner.num_partitions
    )


def plan_sort(
    parent: Node,
    by: Names,
    max_partitions: int | None,
    ascending: bool,
    serializer: Any,
    sample: Callable[[PendingRanges], None],
) -> Node:
    """Plan `Dataset.sort_by_key`. ``sample`` finds the range bounds, if they are needed before an action."""
    if max_partitions is None:
        max_partitions = max(parent.max_partitions, 1)
    max_partitions = check_count(max_partitions, "the number of partitions", high=MAX_PARTS)
    keys = resolve_columns(parent, by)
    check_step_keys(parent, keys)
    rule: Partitioner | PendingRanges
    if max_partitions > 1:
        rule = PendingRanges(plan_select(parent, keys, keeps_order=False), max_partitions, ascending, sample)
    else:
        rule = RangePartitioner([], ascending, "sql")
    return _add_shuffle(
        parent,
        f"sort_by_key({', '.join(keys)})",
        Placement.of(rule, parent.schema, keys),
        serializer=serializer,
        key_ordering="ascending" if ascending else "descending",
    )


def plan_aggregation(
    parent: Node, by: Any, aggregator: Any, partitioner: Any, map_side_combine: bool, serializer: Any
) -> Node:
    """Plan `Dataset.combine_by_key`."""
    if aggregator is None:
        raise TypeError("combine_by_key needs an aggregator, such as {'amount': 'sum'}")
    keys = resolve_columns(parent, by)
    existing = find_grouping_placement(parent, keys)
    if existing and partitioner is None:
        wanted = existing
        check_further_keys(parent, keys, existing)
    else:
        wanted = choose_placement(parent, keys, partitioner, parent.max_partitions)
    label = f"combine_by_key({', '.join(keys)})"
    options = {"aggregator": aggregator, "map_side_combine": map_side_combine}
    if parent.inputs:
        combiner = Combiner(parent.schema, keys, aggregator)
        # Only the user's own functions can tell in which order they get a key's values.
        parent = prune_columns(parent, combiner.input_names, keeps_order=combiner.calls_user_functions)
        if not combiner.calls_user_functions:
            parent = drop_order(parent)
    placed = place_without_shuffle(parent, wanted) if existing else None
    if placed is None:
        return _add_shuffle(parent, label, wanted, serializer=serializer, **options)
    spec = bind_single_partition_spec(placed.schema, keys, **options)
    step: Step
    if placed.order[: len(keys)] == keys:
        step = AggregateSorted(spec)
    else:
        step = SortOrAggregate(spec, inputs_are_immutable=not placed.has_batches_from_user)
    inferred_types = infer_types_after_shuffle(placed, spec)
    return plan_narrow_step(placed, label, step, spec.schema, inferred_types=inferred_types, order=keys)


def _add_shuffle(parent: Node, label: str, placement: Placement, **options: Any) -> Node:
    dependency = ShuffleDependency(parent, placement.rule, placement.keys, types=placement.types, **options)
    return plan_child(
        label,
        [dependency],
        dependency.schema,
        placement.partition_count,
        placement=placement,
        inferred_types=infer_types_after_shuffle(parent, dependency.unsampled_spec),
    )


def place_without_shuffle(parent: Node, wanted: Placement) -> Node | None:
    """Return the rows placed as ``wanted``, or None if that takes a shuffle.

    It takes none if they are so placed already, or if one number of buckets is a multiple of the other.
    """
    current = parent.placement
    if current is None or current.keys != wanted.keys:
        return None
    if wanted.agrees_with(current):
        logger.debug("No shuffle is needed: the rows are already partitioned by %s", wanted.keys)
        return parent
    have, want = current.rule, wanted.rule
    fields: dict[str, Any] = {"placement": replace(wanted, is_bucketed=True), "order": parent.order}
    if wanted.divides(current):
        targets = _map_to_fewer_buckets(resolve_partitioner(have), resolve_partitioner(want))
        members = targets.argsort(kind="stable").astype(np.int32)
        offsets = np.r_[0, np.bincount(targets).cumsum()]
        merge = CoalesceDependency(parent, Plan(len(targets), members, offsets))
        fields["step"] = MergeSorted(parent.schema, parent.order)
        logger.debug("No shuffle is needed: the buckets of %r merge into those of %r", have, want)
        return plan_child("merge buckets", [merge], parent.schema, wanted.partition_count, **fields)
    if current.divides(wanted):
        fewer, more = resolve_partitioner(have), resolve_partitioner(want)
        if more.num_partitions <= _MAX_PARTS_PER_BUCKET * fewer.num_partitions:
            split = SplitDependency(parent, _map_to_fewer_buckets(more, fewer))
            fields["step"] = KeepPartition(more, current.keys, current.types)
            logger.debug("No shuffle is needed: the buckets of %r split into those of %r", have, want)
            return plan_child("split buckets", [split], parent.schema, wanted.partition_count, **fields)
    return None


def _map_to_fewer_buckets(more: Partitioner, fewer: Partitioner) -> RowIndices:
    """Return, for each partition of ``more``, the partition of ``fewer`` that holds its keys."""
    targets = np.arange(count_parts(more)) % fewer.num_partitions
    targets[more.num_partitions :] = (
        fewer.num_partitions
    )  # The extra partition, of the keys that have no bucket.
    return targets
