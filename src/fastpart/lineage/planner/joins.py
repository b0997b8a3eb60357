"""Plans a join: which sides are shuffled, and which must be sorted."""

from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart.io.scan.inferred_types import merge_inferred_types
from fastpart.keys.types import plain_type
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.join_schemas import (
    FILTERING_JOINS,
    JOIN_TYPES,
    KEEPS_UNMATCHED_LEFT,
    KEEPS_UNMATCHED_RIGHT,
    JoinSide,
    JoinType,
    build_join_schema,
    find_common_key_type,
    name_right_columns,
)
from fastpart.lineage.operators.joins import Join
from fastpart.lineage.operators.partition_sorts import PartitionSort
from fastpart.lineage.operators.rows import Cast
from fastpart.lineage.placement import Placement, choose_existing_placement
from fastpart.lineage.plan import Node, PruneColumns, plan_aligned_child, plan_narrow_step
from fastpart.lineage.planner.keys import (
    check_step_keys,
    choose_placement,
    find_grouping_placement,
    resolve_columns,
)
from fastpart.lineage.planner.pushdown import prune_columns
from fastpart.lineage.planner.shuffles import place_without_shuffle
from fastpart.partitioners import Partitioner
from fastpart.shuffle.within_partition import bind_single_partition_spec


class _Input(NamedTuple):
    """One side of a join, with its keys cast to the types in which they are compared."""

    node: Node
    keys: tuple[str, ...]


def plan_join(
    left: Node, right: Node, by: Any, right_by: Any, partitioner: Any, how: JoinType, suffix: str
) -> Node:
    check_choice(how, "how", JOIN_TYPES)
    left_keys, right_keys = resolve_columns(left, by), resolve_columns(right, right_by)
    if len(left_keys) != len(right_keys):
        raise ValueError(f"by has {len(left_keys)} columns, but right_by has {len(right_keys)}")
    if how in FILTERING_JOINS:
        right = prune_columns(right, right_keys, keeps_order=False)
    key_types = [
        find_common_key_type(left.schema.field(left_key), right.schema.field(right_key))
        for left_key, right_key in zip(left_keys, right_keys, strict=True)
    ]
    left_input = _Input(_cast_keys(left, left_keys, key_types), left_keys)
    right_input = _Input(_cast_keys(right, right_keys, key_types), right_keys)

    placement = _choose_join_placement(left_input, right_input, partitioner)
    left_dependency, left_side = _plan_side(left_input, placement, partitioner, how in KEEPS_UNMATCHED_LEFT)
    right_dependency, right_side = _plan_side(
        right_input, placement, partitioner, how in KEEPS_UNMATCHED_RIGHT
    )

    result_names = {} if how in FILTERING_JOINS else name_right_columns(left_side, right_side, suffix)
    schema = build_join_schema(left_side, right_side, result_names)
    # The result's key columns take their values from either side.
    targets = result_names | dict(zip(right_keys, left_keys, strict=True))
    from_right = {
        targets[name]: inferred for name, inferred in right.inferred_types.items() if name in targets
    }

    def replan(wanted: set[str], prune_parent: PruneColumns) -> Node | None:
        right_columns = {name for name, result_name in result_names.items() if result_name in wanted}
        # A column of the left also stays if it is the reason for the suffix of a column of the right.
        left_columns = (wanted | right_columns).intersection(left.schema.names)
        pruned_left = prune_parent(left, left_columns.union(left_keys))
        pruned_right = prune_parent(right, right_columns.union(right_keys))
        if pruned_left is left and pruned_right is right:
            return None
        return plan_join(pruned_left, pruned_right, left_keys, right_keys, partitioner, how, suffix)

    arguments = left_keys if how == "inner" else (*left_keys, how)
    return plan_aligned_child(
        f"join({', '.join(arguments)})",
        [left_dependency, right_dependency],
        schema,
        placement.partition_count,
        step=Join(left_side, right_side, schema, how),
        placement=replace(placement, keys=left_keys),
        inferred_types=merge_inferred_types([left.inferred_types, from_right]),
        order=() if right_side.keeps_unmatched else left_keys,
        replan_with_columns=replan,
    )


def _choose_join_placement(left: _Input, right: _Input, partitioner: Any) -> Placement:
    """Return the placement that both sides are brought into."""
    counts = [left.node.max_partitions, right.node.max_partitions]
    placement = _reuse_placement(left, right, counts) if partitioner is None else None
    if placement is None:
        placement = choose_placement(left.node, left.keys, partitioner, max(counts))
    if not placement.keeps_equal_keys_together:
        raise ValueError(
            f"{partitioner!r} goes by a float's bits, so it could part keys that match, such as -0.0 and 0.0; "
            "join with a SqlHashPartitioner"
        )
    return placement


def _reuse_placement(left: _Input, right: _Input, counts: list[int]) -> Placement | None:
    """Return the placement of one of the sides, if one is worth keeping."""
    of_left = find_grouping_placement(left.node, left.keys)
    of_right = find_grouping_placement(right.node, right.keys)
    if of_left and of_right:
        # Prefer the fewer buckets: merging reads each bucket once, and splitting reads it several times.
        if of_left.divides(of_right):
            return of_left
        if of_right.divides(of_left):
            return of_right
    return choose_existing_placement([of_left, of_right], counts)


def _plan_side(
    side: _Input, placement: Placement, partitioner: Any, keeps_unmatched: bool
) -> tuple[Dependency, JoinSide]:
    """Bring one side into the join's placement, sorted by its keys."""
    node, keys = side
    check_step_keys(
        node, keys, placement.types, partitioner if isinstance(partitioner, Partitioner) else None
    )
    placed = place_without_shuffle(node, replace(placement, keys=keys))
    sort = None
    dependency: Dependency
    if placed is None:
        dependency = ShuffleDependency(
            node, placement.rule, keys, key_ordering="ascending", types=placement.types
        )
    else:
        dependency = OneToOneDependency(placed)
        if placed.order[: len(keys)] != keys:
            spec = bind_single_partition_spec(node.schema, keys, key_ordering="ascending")
            sort = PartitionSort(spec, inputs_are_immutable=not placed.has_batches_from_user)
    return dependency, JoinSide(node.schema, keys, keeps_unmatched, sort)


def _cast_keys(node: Node, keys: tuple[str, ...], key_types: list[pa.DataType]) -> Node:
    new_types = dict(zip(keys, key_types, strict=True))
    schema = pa.schema([field.with_type(new_types.get(field.name, field.type)) for field in node.schema])
    if schema.equals(node.schema):
        return node
    pairs = zip(node.schema, schema, strict=True)
    unchanged = [old.name for old, new in pairs if plain_type(old.type) == plain_type(new.type)]
    label = f"cast keys to {', '.join(map(str, key_types))}"
    return plan_narrow_step(node, label, Cast(schema), schema, order=node.order_within(unchanged))
