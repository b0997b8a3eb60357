"""Derives datasets from others: their dependencies, and what they inherit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastpart._checks import check_choice
from fastpart.keys.types import plain_type
from fastpart.lineage.dependencies import (
    Dependency,
    OneToOneDependency,
    RangeDependency,
    ShuffleDependency,
    key_names,
)
from fastpart.lineage.exchange import local_exchange
from fastpart.lineage.joins import JOINS, AlignKeys, Join, Side, common_key_type, joined_schema
from fastpart.lineage.placement import PendingRanges, Placement, reusable
from fastpart.lineage.sources import check_keys_are_typed
from fastpart.lineage.steps import Cast, Step, Within, describe
from fastpart.partitioners import Partitioner, SqlHashPartitioner
from fastpart.shuffle.routing import count_parts

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset


def child(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    count: int | PendingRanges,
    **known: Any,
) -> "Dataset":
    origins = {id(origin): origin for each in dependencies for origin in each.parent._origins}
    kind = type(dependencies[0].parent)
    return kind(schema, label, count, tuple(dependencies), _origins=tuple(origins.values()), **known)


def narrow(parent: "Dataset", label: str, step: Step, schema: pa.Schema | None = None) -> "Dataset":
    """Return a step on each partition. It stays placed for as long as it has the key columns."""
    schema = parent.schema if schema is None else schema
    placed = parent._placement if parent._placement and parent._placement.holds_in(schema) else None
    return aligned(label, [OneToOneDependency(parent)], schema, parent._count, _step=step, _placement=placed)


def aligned(
    label: str,
    dependencies: Sequence[Dependency],
    schema: pa.Schema,
    count: int | PendingRanges,
    **known: Any,
) -> "Dataset":
    """Return a dataset whose partition ``i`` reads partition ``i`` of each dependency, and so shares their hosts."""
    parents = [each.parent for each in dependencies if isinstance(each, OneToOneDependency)]
    located = [parent.hosts for parent in parents if parent.hosts]
    if len(located) > 1:
        located = [tuple(tuple(dict.fromkeys(chain(*hosts))) for hosts in zip(*located, strict=True))]
    is_sized = len(parents) == len(dependencies) and all(parent.sizes is not None for parent in parents)
    sizes = sum((parent.sizes for parent in parents[1:]), parents[0].sizes) if is_sized else None
    return child(
        label, dependencies, schema, count, hosts=located[0] if located else None, sizes=sizes, **known
    )


def placement(
    dataset: "Dataset", rule: Any, by: Any, types: Any = None, *, is_default: bool = False
) -> Placement:
    """Check a rule for some keys. A default one only has to keep equal keys together, whatever their type."""
    if not isinstance(rule, Partitioner | PendingRanges):
        raise TypeError(f"expected a partitioner, such as fp.SqlHashPartitioner(200), got {rule!r}")
    keys = key_names(dataset.schema, by)
    wanted = Placement.of(rule, dataset.schema, keys, types)
    asked = rule if isinstance(rule, Partitioner) and not is_default else None
    check_keys_are_typed(dataset._origins, dataset.schema, keys, types, asked)
    return wanted


def shuffled(parent: "Dataset", label: str, wanted: Placement, **options: Any) -> "Dataset":
    dependency = ShuffleDependency(parent, wanted.rule, wanted.keys, types=wanted.types, **options)
    return child(label, [dependency], dependency.schema, _count_of(wanted), _placement=wanted)


def _count_of(placed: Placement) -> int | PendingRanges:
    return placed.rule if isinstance(placed.rule, PendingRanges) else count_parts(placed.rule)


def _chosen(dataset: "Dataset", keys: tuple[str, ...], partitioner: Any, default_count: int) -> Placement:
    """Return the placement for a partitioner, a count or None. Of a count, only the grouping of equal keys is asked."""
    if partitioner is not None and not hasattr(partitioner, "__index__"):
        return placement(dataset, partitioner, keys)
    hashing = SqlHashPartitioner(max(default_count, 1) if partitioner is None else partitioner)
    types = [_hashable_as(plain_type(dataset.schema.field(key).type)) for key in keys]
    return placement(dataset, hashing, keys, types, is_default=True)


def _hashable_as(kind: pa.DataType) -> pa.DataType | None:
    """Choose a type for the keys that the SQL hash takes only with ``types=``, which these steps lack."""
    if pa.types.is_duration(kind) and kind.unit != "us":
        return pa.int64()
    return pa.binary() if kind == pa.uuid() else None


def union(parents: list["Dataset"]) -> "Dataset":
    schema = _union_schema([parent.schema for parent in parents])
    parents = [
        each if each.schema.equals(schema) else narrow(each, "cast", Cast(schema), schema) for each in parents
    ]
    filled = [parent for parent in parents if parent._most_partitions]
    placed = filled[0]._placement if filled else None
    if placed and all(placed.agrees_with(parent._placement) for parent in filled):
        return aligned(
            "union", list(map(OneToOneDependency, filled)), schema, filled[0]._count, _placement=placed
        )
    counts = [parent.num_partitions for parent in parents]
    starts = [0, *accumulate(counts)]
    dependencies = list(map(RangeDependency, parents, [0] * len(parents), starts, counts))
    hosts = sizes = None
    if any(parent.hosts for parent in parents):
        hosts = tuple(chain.from_iterable(each.hosts or [()] * each.num_partitions for each in parents))
    if filled and all(parent.sizes is not None for parent in filled):
        sizes = np.concatenate([parent.sizes for parent in filled])
    return child("union", dependencies, schema, starts[-1], hosts=hosts, sizes=sizes)


def _union_schema(schemas: list[pa.Schema]) -> pa.Schema:
    """Allow schemas to differ in physical form and in nullability alone."""
    merged = schemas[0]
    for other in schemas[1:]:
        if other.equals(merged):
            continue
        if other.names != merged.names or list(map(plain_type, other.types)) != list(
            map(plain_type, merged.types)
        ):
            raise ValueError(
                f"a union needs the same columns and types, got {describe(merged)} and {describe(other)}"
            )
        merged = pa.schema(
            pa.field(ours.name, _either(ours.type, theirs.type), ours.nullable or theirs.nullable)
            for ours, theirs in zip(merged, other, strict=True)
        )
    return merged


def _either(ours: pa.DataType, theirs: pa.DataType) -> pa.DataType:
    if ours == theirs:
        return ours
    # A batch with large offsets may not fit small ones.
    large = (kind for kind in (ours, theirs) if kind in (pa.large_string(), pa.large_binary()))
    return next(large, plain_type(ours))


def combined(
    parent: "Dataset", by: Any, aggregator: Any, partitioner: Any, map_side_combine: bool, serializer: Any
) -> "Dataset":
    if aggregator is None:
        raise TypeError("combine_by_key needs an aggregator, such as {'amount': 'sum'}")
    keys = key_names(parent.schema, by)
    placed = _usable(parent, keys)
    wanted = (
        placed
        if placed and partitioner is None
        else _chosen(parent, keys, partitioner, parent._most_partitions)
    )
    label = f"combine_by_key({', '.join(keys)})"
    options = {"aggregator": aggregator, "map_side_combine": map_side_combine}
    if wanted.agrees_with(placed):
        exchange = local_exchange(parent.schema, keys, **options)
        return narrow(parent, label, Within(exchange), exchange.schema)
    return shuffled(parent, label, wanted, serializer=serializer, **options)


def _usable(dataset: "Dataset", keys: tuple[str, ...]) -> Placement | None:
    """Return a dataset's placement, if it has put all rows with equal ``keys`` in one partition."""
    placed = dataset._placement
    return placed if placed and placed.keys == keys and placed.keeps_equal_keys_together else None


def joined(
    left: "Dataset", right: "Dataset", by: Any, right_by: Any, partitioner: Any, how: str, suffix: str
) -> "Dataset":
    check_choice(how, "how", JOINS)
    names = [key_names(left.schema, by), key_names(right.schema, right_by)]
    if len(names[0]) != len(names[1]):
        raise ValueError(f"by has {len(names[0])} columns, but right_by has {len(names[1])}")
    kinds = [
        common_key_type(left.schema.field(ours), right.schema.field(theirs))
        for ours, theirs in zip(*names, strict=True)
    ]
    parents = [_with_key_types(each, keys, kinds) for each, keys in zip((left, right), names, strict=True)]
    placed = list(map(_usable, parents, names))
    counts = [parent._most_partitions for parent in parents]
    wanted = reusable(placed, counts) if partitioner is None else None
    wanted = wanted or _chosen(parents[0], names[0], partitioner, max(counts))
    if not wanted.keeps_equal_keys_together:
        raise ValueError(
            f"{partitioner!r} goes by a float's bits, so it could part keys that match, such as -0.0 and 0.0; "
            "join with a SqlHashPartitioner"
        )
    dependencies: list[Dependency] = []
    sides = []
    for parent, keys, own, is_outer in zip(parents, names, placed, JOINS[how], strict=True):
        check_keys_are_typed(parent._origins, parent.schema, keys, wanted.types)
        if wanted.agrees_with(own, by_name=False):
            dependencies.append(OneToOneDependency(parent))
            sorting = local_exchange(parent.schema, keys, key_ordering="ascending")
        else:
            dependencies.append(
                ShuffleDependency(parent, wanted.rule, keys, key_ordering="ascending", types=wanted.types)
            )
            sorting = None
        sides.append(Side(parent.schema, keys, is_outer, sorting))
    schema = joined_schema(sides[0], sides[1], suffix)
    label = f"join({', '.join(names[0])}{f', {how}' * (how != 'inner')})"
    step, wanted = Join(sides[0], sides[1], schema), replace(wanted, keys=names[0])
    return aligned(label, dependencies, schema, _count_of(wanted), _step=step, _placement=wanted)


def _with_key_types(dataset: "Dataset", keys: tuple[str, ...], kinds: list[pa.DataType]) -> "Dataset":
    wanted = dict(zip(keys, kinds, strict=True))
    schema = pa.schema([field.with_type(wanted.get(field.name, field.type)) for field in dataset.schema])
    if schema.equals(dataset.schema):
        return dataset
    return narrow(dataset, f"cast keys to {', '.join(map(str, kinds))}", AlignKeys(schema), schema)
