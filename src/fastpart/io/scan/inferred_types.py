"""Columns whose type is a guess, and the one check that keeps such a guess from placing a key.

Text in CSV files and folder names, and pandas' floats and objects, do not say what they are in the other system.
Each such column carries its inferred_types through every step, whatever it is renamed to, until a type is stated for it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from fastpart.keys import Types
from fastpart.keys.columns import read_column, types_in_order
from fastpart.keys.types import contains_type

# What a column is used for, unless a partitioner must give it another system's ids: that equal keys meet, or its order.
COMPARED, ORDERED = "compared", "ordered"
# Given a column and its use, it looks at the values as they came, and raises or returns the type that ``assign`` would see.
InferredType = Callable[[pa.Field, Any], pa.DataType]
InferredTypes = Mapping[str, tuple[InferredType, ...]]


class Doubtful(Protocol):
    @property
    def schema(self) -> pa.Schema: ...
    @property
    def inferred_types(self) -> InferredTypes: ...


def may_be_a_guess(column: Any) -> bool:
    """Tell whether a column can hide what its values are: Python objects, and floats that were once integers."""
    return isinstance(column, list | tuple) or getattr(getattr(column, "dtype", None), "kind", "-") in "fO"


def doubt_values(values: Any, field: pa.Field, use: Any) -> pa.DataType:
    """The doubt about a pandas or Python column, which pyarrow converts more freely than ``assign`` does."""
    if use == ORDERED:
        return field.type
    is_placed = use != COMPARED
    found = read_column(values, None, field.name).type
    if (
        is_placed
        and contains_type(found, pa.types.is_struct)
        and not contains_type(field.type, pa.types.is_struct)
    ):
        raise TypeError(
            f"key column {field.name!r} holds tuples, which become lists in Arrow and may then land "
            "elsewhere; give each part a column of its own"
        )
    return found if is_placed else field.type


def doubt_varchar(field: pa.Field, use: Any) -> pa.DataType:
    """The doubt about a column that was stated to be a varchar, which Arrow cannot tell from a string."""
    if not isinstance(use, str) and use.own_types("varchar(1)") != "varchar(1)":
        raise TypeError(
            f"{use!r} hashes the varchar {field.name!r} unlike a string; say so again where it is placed, with types="
        )
    return field.type


def check_order(rows: Doubtful, names: Iterable[str]) -> None:
    """Refuse to order text that reads as numbers, in which "10" would come before "9"."""
    for name in names:
        for doubt in rows.inferred_types.get(name, ()):
            doubt(rows.schema.field(name), ORDERED)


def merge_inferred_types(each: Iterable[InferredTypes]) -> InferredTypes:
    merged: dict[str, tuple[InferredType, ...]] = {}
    for inferred_types in each:
        merged |= {
            name: tuple(dict.fromkeys(merged.get(name, ()) + own)) for name, own in inferred_types.items()
        }
    return merged


def check_keys(rows: Doubtful, keys: Sequence[str], types: Types = None, partitioner: Any = None) -> None:
    """Refuse keys whose type is a guess or that ``partitioner`` cannot take. Without one, they are only compared."""
    stated, fields = types_in_order(types, keys), []
    for key, kind in zip(keys, stated, strict=True):
        field = rows.schema.field(key)
        seen = [
            doubt(field, partitioner or COMPARED)
            for doubt in rows.inferred_types.get(key, ())
            if kind is None
        ]
        fields.append(
            field.with_type(next((each for each in seen if each not in (field.type, pa.null())), field.type))
        )
    if partitioner is not None:
        partitioner.assign(pa.Table.from_batches([], pa.schema(fields)), types=stated)
