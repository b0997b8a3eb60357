"""Plans a join: what it reads of each side, which sides must be sorted, and the columns of its result."""

from typing import Any

from fastpart._checks import check_choice
from fastpart.io.scan.inferred_types import merge_inferred_types
from fastpart.lineage.dependencies import Dependency, ShuffleDependency
from fastpart.lineage.operators.join_schemas import (
    FILTERING_JOINS,
    JOIN_TYPES,
    KEEPS_UNMATCHED_LEFT,
    KEEPS_UNMATCHED_RIGHT,
    JoinSide,
    JoinType,
    build_join_schema,
    name_right_columns,
)
from fastpart.lineage.operators.joins import Join
from fastpart.lineage.operators.partition_sorts import PartitionSort
from fastpart.lineage.plan import Node, PruneColumns, plan_aligned_child
from fastpart.lineage.planner.copartition import Side, copartition, needs_sort, resolve_sides
from fastpart.lineage.planner.lookups import push_down_join_keys
from fastpart.lineage.planner.pushdown import prune_columns
from fastpart.shuffle.within_partition import bind_single_partition_spec


def plan_join(
    left: Node, right: Node, by: Any, right_by: Any, partitioner: Any, how: JoinType, suffix: str
) -> Node:
    check_choice(how, "how", JOIN_TYPES)
    (_, left_keys), (_, right_keys) = resolve_sides(left, right, by, right_by)
    if how in FILTERING_JOINS:
        right = prune_columns(right, right_keys, keeps_order=False)
    keeps_left, keeps_right = how in KEEPS_UNMATCHED_LEFT, how in KEEPS_UNMATCHED_RIGHT
    left_read = left if keeps_left else push_down_join_keys(left, left_keys, right, right_keys)
    right_read = right if keeps_right else push_down_join_keys(right, right_keys, left, left_keys)

    left_dependency, right_dependency, placement = copartition(
        Side(left_read, left_keys), Side(right_read, right_keys), partitioner, left_keys, right_keys
    )
    left_side = _describe_side(left_dependency, left_keys, keeps_left)
    right_side = _describe_side(right_dependency, right_keys, keeps_right)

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

    # Where the keys were not known in time for the plan, the tasks find out which buckets to skip.
    skips_left = not keeps_left and left_read is left and _may_skip_buckets(left_dependency, right_dependency)
    skips_right = (
        not keeps_right and right_read is right and _may_skip_buckets(right_dependency, left_dependency)
    )
    skips_buckets = skips_left or skips_right
    if skips_buckets:
        reads_right_first = skips_left
    else:  # The smaller side is the likelier to have empty partitions, which spare reading the other's.
        reads_right_first = not keeps_left and _count_file_bytes(right) < _count_file_bytes(left)
    step = Join(left_side, right_side, schema, how, reads_right_first, skips_buckets)
    arguments = left_keys if how == "inner" else (*left_keys, how)
    return plan_aligned_child(
        f"join({', '.join(arguments)})",
        [left_dependency, right_dependency],
        schema,
        placement.partition_count,
        step=step,
        placement=placement,
        inferred_types=merge_inferred_types([left.inferred_types, from_right]),
        order=() if keeps_right else left_keys,
        replan_with_columns=replan,
    )


def _describe_side(dependency: Dependency, keys: tuple[str, ...], keeps_unmatched: bool) -> JoinSide:
    node = dependency.parent
    sort = None
    if needs_sort(dependency, keys):
        spec = bind_single_partition_spec(node.schema, keys, key_ordering="ascending")
        sort = PartitionSort(spec, inputs_are_immutable=not node.has_batches_from_user)
    return JoinSide(node.schema, keys, keeps_unmatched, sort)


def _count_file_bytes(node: Node) -> int:
    return sum(files.size for files in node.inputs)


def _may_skip_buckets(side: Dependency, other: Dependency) -> bool:
    """Tell whether a side is read from a table's buckets, into which the other side is shuffled."""
    if isinstance(side, ShuffleDependency) or not isinstance(other, ShuffleDependency):
        return False
    return bool(side.parent.placement.is_bucketed)
