"""Plans a union: partition by partition if all parents are partitioned alike, and else end to end."""

from functools import reduce
from itertools import chain

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import describe_schema
from fastpart._arrow.metadata import shared_metadata
from fastpart._arrow.schemas import merge_fields
from fastpart.io.scan.inferred_types import merge_inferred_types
from fastpart.keys.types import is_alike_by_name
from fastpart.lineage.dependencies import OneToOneDependency, RangeDependency
from fastpart.lineage.operators.rows import Cast
from fastpart.lineage.plan import Node, plan_aligned_child, plan_child, plan_narrow_step


def plan_union(parents: list[Node]) -> Node:
    schema = _merge_schemas([parent.schema for parent in parents])
    parents = [_cast_if_needed(parent, schema) for parent in parents]
    inferred_types = merge_inferred_types(parent.inferred_types for parent in parents)
    with_partitions = [parent for parent in parents if parent.max_partitions]
    placement = with_partitions[0].placement if with_partitions else None
    if placement and all(placement.agrees_with(parent.placement) for parent in with_partitions):
        return plan_aligned_child(
            "union",
            list(map(OneToOneDependency, with_partitions)),
            schema,
            with_partitions[0].partition_count,
            placement=placement,
            inferred_types=inferred_types,
        )

    dependencies, count = [], 0
    for parent in parents:
        dependencies.append(
            RangeDependency(parent, in_start=0, out_start=count, length=parent.num_partitions)
        )
        count += parent.num_partitions
    hosts = sizes = None
    if any(parent.hosts for parent in parents):
        hosts = tuple(chain.from_iterable(parent.hosts or [()] * parent.num_partitions for parent in parents))
    if with_partitions and all(parent.sizes is not None for parent in with_partitions):
        sizes = np.concatenate([parent.sizes for parent in with_partitions])
    return plan_child(
        "union", dependencies, schema, count, hosts=hosts, sizes=sizes, inferred_types=inferred_types
    )


def _cast_if_needed(node: Node, schema: pa.Schema) -> Node:
    return node if node.schema.equals(schema) else plan_narrow_step(node, "cast", Cast(schema), schema)


def _merge_schemas(schemas: list[pa.Schema]) -> pa.Schema:
    """Allow schemas to differ only in physical form, in nullability and in the order of struct fields."""
    first, *others = schemas
    if all(other.equals(first, check_metadata=True) for other in others):
        return first
    for other in others:
        if other.names != first.names or not all(map(is_alike_by_name, other.types, first.types)):
            raise ValueError(
                f"a union needs the same columns and types, got {describe_schema(first)} and {describe_schema(other)}"
            )
    fields = [reduce(merge_fields, column) for column in zip(*schemas, strict=True)]
    return pa.schema(fields, shared_metadata(schemas))
