"""Brings equal keys of two datasets into the same partitions, and shuffles only a side that needs it."""

from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.keys.types import plain_type
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.join_schemas import find_common_key_type
from fastpart.lineage.operators.rows import Cast
from fastpart.lineage.placement import Placement, choose_existing_placement
from fastpart.lineage.plan import Node, plan_narrow_step
from fastpart.lineage.planner.keys import (
    check_further_keys,
    check_step_keys,
    choose_placement,
    find_grouping_placement,
    resolve_columns,
)
from fastpart.lineage.planner.shuffles import place_without_shuffle
from fastpart.partitioners import Partitioner


class Side(NamedTuple):
    """One input of a join or a zip. Each of its keys is compared with the other side's at the same position."""

    node: Node
    keys: tuple[str, ...]


class Copartitioned(NamedTuple):
    """How a step reads its two sides, and the placement that they then share, in the left's column names."""

    left: Dependency
    right: Dependency
    placement: Placement


def resolve_sides(left: Node, right: Node, by: Any, right_by: Any) -> tuple[Side, Side]:
    left_keys, right_keys = resolve_columns(left, by), resolve_columns(right, right_by)
    if len(left_keys) != len(right_keys):
        raise ValueError(f"by has {len(left_keys)} columns, but right_by has {len(right_keys)}")
    return Side(left, left_keys), Side(right, right_keys)


def copartition(
    left: Side, right: Side, partitioner: Any, left_order: tuple[str, ...], right_order: tuple[str, ...]
) -> Copartitioned:
    """Cast both sides' keys to common types, and place them alike.

    A side that is shuffled comes sorted by its order. Whether another must still be sorted, `needs_sort` tells.
    """
    key_types = [
        find_common_key_type(left.node.schema.field(left_key), right.node.schema.field(right_key))
        for left_key, right_key in zip(left.keys, right.keys, strict=True)
    ]
    left, right = _cast_keys(left, key_types), _cast_keys(right, key_types)
    placement = _choose_shared_placement(left, right, partitioner)
    return Copartitioned(
        _place_side(left, placement, partitioner, left_order),
        _place_side(right, _rename_keys(placement, left, right), partitioner, right_order),
        placement,
    )


def needs_sort(dependency: Dependency, order: tuple[str, ...]) -> bool:
    """Tell whether a side that `copartition` was given this order for is not yet in it."""
    return not isinstance(dependency, ShuffleDependency) and dependency.parent.order[: len(order)] != order


def _choose_shared_placement(left: Side, right: Side, partitioner: Any) -> Placement:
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


def _reuse_placement(left: Side, right: Side, counts: list[int]) -> Placement | None:
    """Return the placement of one of the sides, if one is worth keeping. It may be by only some of the keys."""
    of_left = find_grouping_placement(left.node, left.keys)
    of_right = find_grouping_placement(right.node, right.keys)
    if of_right:
        of_right = _rename_keys(of_right, right, left)
    if of_left and of_right and of_left.keys == of_right.keys:
        # Prefer the fewer buckets: merging reads each bucket once, and splitting reads it several times.
        if of_left.divides(of_right):
            return of_left
        if of_right.divides(of_left):
            return of_right
    return choose_existing_placement([of_left, of_right], counts)


def _rename_keys(placement: Placement, source: Side, target: Side) -> Placement:
    """Return a placement of one side's columns as that of the columns which they are compared with."""
    return replace(placement, keys=tuple(target.keys[source.keys.index(key)] for key in placement.keys))


def _place_side(side: Side, placement: Placement, partitioner: Any, order: tuple[str, ...]) -> Dependency:
    node, keys = side
    given = partitioner if isinstance(partitioner, Partitioner) else None
    check_step_keys(node, placement.keys, placement.types, given)
    check_further_keys(node, keys, placement)
    placed = place_without_shuffle(node, placement)
    if placed is not None:
        return OneToOneDependency(placed)
    sorting: dict[str, Any] = (
        {"key_ordering": "ascending"} if order == placement.keys else {"sort_by": list(order)}
    )
    return ShuffleDependency(node, placement.rule, placement.keys, types=placement.types, **sorting)


def _cast_keys(side: Side, key_types: list[pa.DataType]) -> Side:
    node, keys = side
    new_types = dict(zip(keys, key_types, strict=True))
    schema = pa.schema([field.with_type(new_types.get(field.name, field.type)) for field in node.schema])
    if schema.equals(node.schema):
        return side
    pairs = zip(node.schema, schema, strict=True)
    unchanged = [old.name for old, new in pairs if plain_type(old.type) == plain_type(new.type)]
    label = f"cast keys to {', '.join(map(str, key_types))}"
    cast = plan_narrow_step(node, label, Cast(schema), schema, order=node.order_within(unchanged))
    return Side(cast, keys)
