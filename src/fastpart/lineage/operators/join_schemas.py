"""The kinds of join, and the key types and columns of a join's result."""

from dataclasses import dataclass
from typing import Literal, get_args

import pyarrow as pa

from fastpart.keys.types import map_type, plain_type, widen_types
from fastpart.lineage.operators.partition_sorts import PartitionSort

JoinType = Literal["inner", "left", "right", "full", "semi", "anti"]
JOIN_TYPES: tuple[JoinType, ...] = get_args(JoinType)
KEEPS_UNMATCHED_LEFT = ("left", "full", "anti")
KEEPS_UNMATCHED_RIGHT = ("right", "full")
FILTERING_JOINS = ("semi", "anti")  # These only choose rows of the left.


@dataclass(frozen=True)
class JoinSide:
    schema: pa.Schema
    keys: tuple[str, ...]
    keeps_unmatched: bool
    sort: PartitionSort | None  # None if the rows arrive sorted by the keys.


def find_common_key_type(left: pa.Field, right: pa.Field) -> pa.DataType:
    """Return the type in which both key columns are compared."""
    if left.type == right.type and not isinstance(left.type, pa.DictionaryType | pa.RunEndEncodedType):
        return left.type
    common_type = widen_types(left.type, right.type)
    # Structs are compared field by field, so both must have the same fields in the same order.
    shapes = {_describe_nesting(field.type) for field in (left, right) if field.type != pa.null()}
    if common_type is None or len(shapes) > 1:
        raise TypeError(
            f"cannot join key {left.name!r} of type {left.type} to {right.name!r} of type {right.type}; "
            "cast one side first, with map_partitions"
        )
    return common_type


def _describe_nesting(data_type: pa.DataType) -> str:
    """Return a type's nesting and field names, without the types of its leaves."""
    return str(map_type(plain_type(data_type), lambda part: part if part.num_fields else pa.null()))


def name_right_columns(left: JoinSide, right: JoinSide, suffix: str) -> dict[str, str]:
    """Return the result's name for each column of the right that is not a key."""
    left_names, right_names = left.schema.names, right.schema.names
    result_names = {}
    for name in right_names:
        if name in right.keys:
            continue
        result_names[name] = name
        if name in left_names:
            result_names[name] = with_suffix = name + suffix
            if with_suffix in left_names or with_suffix in right_names:
                raise ValueError(
                    f"the join would have two columns named {with_suffix!r}; choose another suffix"
                )
    return result_names


def build_join_schema(left: JoinSide, right: JoinSide, result_names: dict[str, str]) -> pa.Schema:
    """Return the left's columns, and then those of the right that are in ``result_names``."""
    fields = [field.with_nullable(field.nullable or right.keeps_unmatched) for field in left.schema]
    for field in right.schema:
        if field.name in result_names:
            is_nullable = field.nullable or left.keeps_unmatched
            fields.append(field.with_name(result_names[field.name]).with_nullable(is_nullable))
    return pa.schema(fields)
