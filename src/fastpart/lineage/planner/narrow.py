"""Plans the steps that need no shuffle: projections, filters, user functions, pruning and coalescing."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.grouping import Plan, coalesce
from fastpart.io.scan.inferred_types import InferredTypes, merge_inferred_types
from fastpart.io.scan.pruning import ExpressionFilter
from fastpart.keys.names import Names, find_column, has_column, match_names
from fastpart.keys.types import is_alike, is_alike_by_name, plain_type
from fastpart.lineage.dependencies import CoalesceDependency, PruneDependency
from fastpart.lineage.operators.expressions import Filter, WithColumns, list_columns_in
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.operators.key_filters import KeepRange
from fastpart.lineage.operators.map_partitions import MapPartitions
from fastpart.lineage.operators.rows import Cast, Select
from fastpart.lineage.placement import resolve_partitioner
from fastpart.lineage.plan import Node, PruneColumns, plan_child, plan_narrow_step
from fastpart.lineage.planner.keys import check_step_keys, resolve_columns
from fastpart.lineage.planner.pushdown import (
    plan_filter_step,
    plan_select_step,
    project_scan,
    prune_columns,
    push_down_filter,
)
from fastpart.partitioners import RangePartitioner

logger = logging.getLogger(__name__)


def plan_select(parent: Node, columns: Names, *, keeps_order: bool = True) -> Node:
    names = list(resolve_columns(parent, columns))
    if isinstance(parent.scan, FileScan):
        return project_scan(parent, names, keeps_order)
    pruned = prune_columns(parent, names, keeps_order=keeps_order)
    return plan_select_step(pruned, f"select({', '.join(names)})", Select(names))


def match_stored_schema(parent: Node, stored: pa.Schema) -> Node:
    """Give columns and struct fields the order and the spelling that they have in ``stored``, if they are the same ones."""
    positions = match_names(parent.schema.names, stored.names)
    if len(parent.schema) != len(stored) or None in positions:
        return parent
    reordered = [parent.schema.field(position) for position in positions]
    fields = []
    for field, stored_field in zip(reordered, stored, strict=True):
        data_type = field.type
        if is_alike_by_name(data_type, stored_field.type) and not is_alike(data_type, stored_field.type):
            data_type = plain_type(stored_field.type)  # The same struct fields, in the stored order.
        fields.append(field.with_name(stored_field.name).with_type(data_type))
    schema = pa.schema(fields, parent.schema.metadata)
    if schema.equals(parent.schema):
        return parent
    if schema.names != parent.schema.names:
        parent = plan_select(parent, [field.name for field in reordered])
    return plan_narrow_step(parent, "cast", Cast(schema), schema)


def plan_filter(parent: Node, expression: Any) -> Node:
    step = Filter(expression, parent.schema)
    if parent.inputs and step.input_columns is not None:
        parent = push_down_filter(
            parent, ExpressionFilter.of(step.expression, parent.schema, step.input_columns)
        )
    text = str(expression)
    return plan_filter_step(parent, f"filter{text}" if text.startswith("(") else f"filter({text})", step)


def plan_with_columns(parent: Node, columns: dict[str, Any]) -> Node:
    names = parent.schema.names
    expressions = {}
    for name, expression in columns.items():
        spelling = names[find_column(names, name)] if has_column(names, name) else name
        expressions[spelling] = expression
    step = WithColumns(expressions, parent.schema)
    unchanged = set(names).difference(expressions)
    keeps_keys = parent.placement is not None and unchanged.issuperset(parent.placement.keys)

    def replan(wanted: set[str], prune_parent: PruneColumns) -> Node | None:
        kept = {name: expression for name, expression in expressions.items() if name in wanted}
        needed = wanted & unchanged
        for expression in kept.values():
            input_columns = list_columns_in(expression, parent.schema)
            if input_columns is None:
                return None
            needed.update(input_columns)
        pruned = prune_parent(parent, needed)
        if pruned is parent:
            return None
        return plan_with_columns(pruned, kept) if kept else pruned

    return plan_narrow_step(
        parent,
        f"with_columns({', '.join(expressions)})",
        step,
        step.schema,
        placement=parent.placement if keeps_keys else None,
        inferred_types=_inherit_inferred_types(parent, expressions),
        order=parent.order_within(unchanged),
        replan_with_columns=replan,
    )


def _inherit_inferred_types(parent: Node, expressions: dict[str, pc.Expression]) -> InferredTypes:
    """A column keeps its inferred type if it is unchanged, and passes it to any plain copy of itself."""
    inherited = {}
    for old_name, inferred_type in parent.inferred_types.items():
        if old_name not in expressions and old_name in parent.schema.names:
            inherited[old_name] = inferred_type
        for name, expression in expressions.items():
            if expression.equals(pc.field(old_name)):
                inherited[name] = inferred_type
    return inherited


def plan_map_partitions(
    parent: Node, function: Callable[..., Any], schema: pa.Schema | None, with_index: bool, keeps_keys: bool
) -> Node:
    step = MapPartitions(function, [parent.schema], schema, with_index)
    inferred_types = infer_types_after_function([parent], step.schema)
    node = plan_narrow_step(parent, step.label, step, step.schema, inferred_types=inferred_types)
    return node if keeps_keys else replace(node, placement=None)


def infer_types_after_function(parents: list[Node], schema: pa.Schema) -> InferredTypes:
    """A column that keeps its name and its type may be the same column, so it keeps its inferred type."""
    by_parent = []
    for parent in parents:
        input_types = {field.name: plain_type(field.type) for field in parent.schema}
        kept = {field.name for field in schema if input_types.get(field.name) == plain_type(field.type)}
        by_parent.append({name: inferred for name, inferred in parent.inferred_types.items() if name in kept})
    return merge_inferred_types(by_parent)


def plan_prune(parent: Node, keep: Callable[[int], object] | Iterable[int]) -> Node:
    dependency = PruneDependency(parent, keep)
    kept = dependency.kept
    hosts = None if parent.hosts is None else tuple(parent.hosts[partition] for partition in kept.tolist())
    sizes = None if parent.sizes is None else parent.sizes[kept]
    return plan_child("prune", [dependency], parent.schema, len(kept), hosts=hosts, sizes=sizes)


def plan_coalesce(parent: Node, target: int | Plan) -> Node:
    """Merge partitions into the groups of a plan, or into at most ``target`` groups as Spark chooses them."""
    if isinstance(target, Plan):
        plan, label = target, f"coalesce({len(target)})"
    else:
        plan, label = coalesce(parent.hosts or parent.num_partitions, target), f"coalesce({target})"
    dependency = CoalesceDependency(parent, plan)
    hosts = tuple(() if host is None else (host,) for host in plan.hosts)
    sizes = None if parent.sizes is None or not len(plan) else plan.weigh(parent.sizes).sizes
    return plan_child(
        label, [dependency], parent.schema, len(plan), hosts=hosts if any(hosts) else None, sizes=sizes
    )


def plan_range_filter(parent: Node, lo: Any, hi: Any, by: Names | None) -> Node:
    placement = parent.placement
    if by is not None:
        keys = resolve_columns(parent, by)
    elif placement is not None:
        keys = placement.keys
    else:
        raise ValueError("no partitioner has placed a key; name the columns, as in by=['id']")
    types = partitioner = None
    if placement is not None and placement.keys == keys:
        types, partitioner = placement.types, resolve_partitioner(placement.rule)
    check_step_keys(parent, keys, types)
    if isinstance(partitioner, RangePartitioner):
        step = KeepRange(parent.schema, keys, types, partitioner.order, lo, hi)
        kept = _find_partitions_in_range(partitioner, lo, hi)
        logger.debug("filter_by_range reads %d of %d partitions", len(kept), partitioner.num_partitions)
        parent = plan_prune(parent, kept)
    else:
        step = KeepRange(parent.schema, keys, types, "sql", lo, hi)
    return plan_narrow_step(parent, f"filter_by_range({lo!r}, {hi!r})", step)


def _find_partitions_in_range(partitioner: RangePartitioner, lo: Any, hi: Any) -> range:
    last = partitioner.num_partitions - 1
    of_lowest_key, of_highest_key = (0, last) if partitioner.ascending else (last, 0)
    if lo is not None:
        of_lowest_key = partitioner.get_partition(lo)
    if hi is not None:
        of_highest_key = partitioner.get_partition(hi)
    return range(min(of_lowest_key, of_highest_key), max(of_lowest_key, of_highest_key) + 1)
