"""Plans a join: which sides are shuffled, and which must be sorted."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart.io.scan.inferred_types import merge_inferred_types
from fastpart.keys.types import plain_type
from fastpart.lineage.building import check_step_keys, chosen, count_of, keys_of, regrouped, usable
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.exchange import bind_single_partition_spec
from fastpart.lineage.operators.joins import (
    FILTERS,
    JOINS,
    Join,
    Side,
    common_key_type,
    joined_schema,
    right_names,
)
from fastpart.lineage.operators.rows import Cast
from fastpart.lineage.placement import Placement, reusable
from fastpart.lineage.plan import Node, Only, aligned, order_in, plan_narrow_step
from fastpart.lineage.pushdown import only
from fastpart.partitioners import Partitioner


def joined(left: Node, right: Node, by: Any, right_by: Any, partitioner: Any, how: str, suffix: str) -> Node:
    check_choice(how, "how", JOINS)
    names = [keys_of(left, by), keys_of(right, right_by)]
    if len(names[0]) != len(names[1]):
        raise ValueError(f"by has {len(names[0])} columns, but right_by has {len(names[1])}")
    right = only(right, names[1], keeps_order=False) if how in FILTERS else right
    kinds = [
        common_key_type(left.schema.field(ours), right.schema.field(theirs))
        for ours, theirs in zip(*names, strict=True)
    ]
    parents = [_with_key_types(each, keys, kinds) for each, keys in zip((left, right), names, strict=True)]
    wanted = _meeting(parents, names, partitioner)
    dependencies: list[Dependency] = []
    sides = []
    for parent, keys, is_outer in zip(parents, names, JOINS[how], strict=True):
        check_step_keys(
            parent, keys, wanted.types, partitioner if isinstance(partitioner, Partitioner) else None
        )
        sorting = None
        if (placed := regrouped(parent, replace(wanted, keys=keys))) is None:
            dependencies.append(
                ShuffleDependency(parent, wanted.rule, keys, key_ordering="ascending", types=wanted.types)
            )
        else:
            dependencies.append(OneToOneDependency(placed))
            if placed.order[: len(keys)] != keys:
                sorting = bind_single_partition_spec(parent.schema, keys, key_ordering="ascending")
        sides.append(Side(parent.schema, keys, is_outer, sorting))
    renamed = {} if how in FILTERS else right_names(sides[0], sides[1], suffix)
    schema = joined_schema(sides[0], sides[1], renamed)
    given = renamed | dict(zip(names[1], names[0], strict=True))  # A key's values come from either side.
    inferred_types = merge_inferred_types(
        [
            left.inferred_types,
            {given[name]: each for name, each in right.inferred_types.items() if name in given},
        ]
    )

    def narrowed(needed: set[str], only: Only) -> Node | None:
        theirs = {old for old, name in renamed.items() if name in needed}
        # A column of the left is kept too if one of the right owes it its suffix.
        fewer = (
            only(left, {*names[0], *(needed | theirs).intersection(left.schema.names)}),
            only(right, {*names[1], *theirs}),
        )
        if fewer == (left, right):
            return None
        return joined(*fewer, names[0], names[1], partitioner, how, suffix)

    return aligned(
        f"join({', '.join(names[0])}{f', {how}' * (how != 'inner')})",
        dependencies,
        schema,
        count_of(wanted),
        step=Join(sides[0], sides[1], schema, how),
        placement=replace(wanted, keys=names[0]),
        inferred_types=inferred_types,
        order=() if sides[1].is_outer else names[0],
        narrowed=narrowed,
    )


def _meeting(parents: list[Node], names: list[tuple[str, ...]], partitioner: Any) -> Placement:
    """Return the placement in which the sides meet."""
    ours, theirs = placed = list(map(usable, parents, names))
    counts, wanted = [parent.most_partitions for parent in parents], None
    if partitioner is None:
        if ours and theirs:  # Merging buckets reads each once.
            wanted = ours if ours.divides(theirs) else theirs if theirs.divides(ours) else None
        wanted = wanted or reusable(placed, counts)
    wanted = wanted or chosen(parents[0], names[0], partitioner, max(counts))
    if not wanted.keeps_equal_keys_together:
        raise ValueError(
            f"{partitioner!r} goes by a float's bits, so it could part keys that match, such as -0.0 and 0.0; "
            "join with a SqlHashPartitioner"
        )
    return wanted


def _with_key_types(node: Node, keys: tuple[str, ...], kinds: list[pa.DataType]) -> Node:
    wanted = dict(zip(keys, kinds, strict=True))
    schema = pa.schema([field.with_type(wanted.get(field.name, field.type)) for field in node.schema])
    if schema.equals(node.schema):
        return node
    same = [
        old.name
        for old, new in zip(node.schema, schema, strict=True)
        if plain_type(old.type) == plain_type(new.type)
    ]
    return plan_narrow_step(
        node, f"cast keys to {', '.join(map(str, kinds))}", Cast(schema), schema, order=order_in(node, same)
    )
