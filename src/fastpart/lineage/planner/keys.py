"""Resolves and checks a step's key columns, and chooses a partitioner for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from fastpart.errors import AmbiguousKeyError
from fastpart.io.scan.inferred_types import InferredTypes, check_keys, check_order
from fastpart.keys import Types
from fastpart.keys.names import Names, resolve_names
from fastpart.keys.types import plain_type
from fastpart.lineage.placement import Placement
from fastpart.lineage.plan import Node
from fastpart.partitioners import Partitioner, SqlHashPartitioner, as_partitioner
from fastpart.shuffle.bound_spec import BoundSpec

_TYPES_ADVICE = "give that to Dataset.read or Dataset.from_table"


def resolve_columns(node: Node, names: Names | None) -> tuple[str, ...]:
    """Return the names as the node's schema spells them."""
    return tuple(resolve_names(node.schema.names, names, as_key=True))


@contextmanager
def _advise_types_at_source() -> Iterator[None]:
    """If an error asks for ``types=``, which this step does not take, say which call does."""
    try:
        yield
    except AmbiguousKeyError as error:
        error.remedy = f"; {_TYPES_ADVICE}"
        raise
    except (TypeError, ValueError) as error:
        if "types=" in str(error):
            error.args = (f"{error}; {_TYPES_ADVICE}",)
        raise


def check_step_keys(
    node: Node, keys: tuple[str, ...], types: Types = None, partitioner: Partitioner | None = None
) -> None:
    """Refuse keys whose types were only inferred from text, for a step that has no ``types=`` of its own."""
    with _advise_types_at_source():
        check_keys(node, keys, types, partitioner)


def check_further_keys(node: Node, keys: tuple[str, ...], placement: Placement) -> None:
    """Check those of a step's keys that are only compared, since the others alone place the rows."""
    check_step_keys(node, tuple(key for key in keys if key not in placement.keys))


def infer_types_after_shuffle(parent: Node, spec: BoundSpec) -> InferredTypes:
    """Check the columns that a shuffle sorts by, and return the inferred types of its result's columns."""
    with _advise_types_at_source():
        check_order(parent, spec.ordered_inputs)
    if spec.combiner is None:
        return parent.inferred_types
    return {
        name: parent.inferred_types[column]
        for name, column in spec.combiner.picked.items()
        if column in parent.inferred_types
    }


def find_grouping_placement(node: Node, keys: tuple[str, ...]) -> Placement | None:
    """Return a node's placement, if it has put all rows with equal ``keys`` in one partition.

    A placement by some of the keys, in any order, has: rows that are equal in all of them are equal in those.
    """
    placement = node.placement
    if placement and set(placement.keys).issubset(keys) and placement.keeps_equal_keys_together:
        return placement
    return None


def choose_placement(node: Node, keys: tuple[str, ...], partitioner: Any, default_count: int) -> Placement:
    """Return the placement for a partitioner. For a count or None, use Spark SQL's hash."""
    is_count = hasattr(partitioner, "__index__")
    if partitioner is not None and not is_count:
        rule = as_partitioner(partitioner)
        check_step_keys(node, keys, partitioner=rule)
        return Placement.of(rule, node.schema, keys)
    check_step_keys(node, keys)
    rule = SqlHashPartitioner(partitioner if is_count else max(default_count, 1))
    types = [_choose_hashable_type(plain_type(node.schema.field(key).type)) for key in keys]
    return Placement.of(rule, node.schema, keys, types)


def _choose_hashable_type(data_type: pa.DataType) -> pa.DataType | None:
    """Choose a type for a key that the SQL hash takes only with ``types=``. Any will do that keeps equal keys equal."""
    if pa.types.is_duration(data_type) and data_type.unit != "us":
        return pa.int64()
    return pa.binary() if data_type == pa.uuid() else None
