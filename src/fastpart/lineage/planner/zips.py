"""Plans `Dataset.zip_partitions`: the user's function on the partitions of two datasets that hold the same keys."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from fastpart.keys.names import Names
from fastpart.lineage.dependencies import Dependency, OneToOneDependency
from fastpart.lineage.operators.map_partitions import ZipPartitions
from fastpart.lineage.plan import Node, plan_aligned_child
from fastpart.lineage.planner.copartition import Side, copartition, needs_sort
from fastpart.lineage.planner.keys import check_step_keys, resolve_columns
from fastpart.lineage.planner.narrow import infer_types_after_function
from fastpart.lineage.planner.shuffles import plan_sort_within_partitions


def plan_zip(
    left: Side,
    right: Side,
    function: Callable[..., Any],
    schema: pa.Schema | None,
    partitioner: Any,
    sort_by: Names | None,
    right_sort_by: Names | None,
) -> Node:
    left_order, right_order = _resolve_order(left.node, sort_by), _resolve_order(right.node, right_sort_by)
    placed = copartition(left, right, partitioner, left_order, right_order)
    dependencies = [_sort_if_needed(placed.left, left_order), _sort_if_needed(placed.right, right_order)]
    parents = [dependency.parent for dependency in dependencies]
    step = ZipPartitions(function, [parent.schema for parent in parents], schema)
    return plan_aligned_child(
        step.label,
        dependencies,
        step.schema,
        placed.placement.partition_count,
        step=step,
        inferred_types=infer_types_after_function(parents, step.schema),
    )


def _resolve_order(node: Node, sort_by: Names | None) -> tuple[str, ...]:
    if not sort_by:
        return ()
    order = resolve_columns(node, sort_by)
    check_step_keys(node, order)
    return order


def _sort_if_needed(dependency: Dependency, order: tuple[str, ...]) -> Dependency:
    if not needs_sort(dependency, order):
        return dependency
    return OneToOneDependency(plan_sort_within_partitions(dependency.parent, list(order)))
