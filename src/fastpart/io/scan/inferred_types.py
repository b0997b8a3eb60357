"""Columns whose type is inferred, and the checks that keep a wrong inference from placing or ordering a key.

Text in CSV files and folder names, and pandas' floats and objects, do not say what they are in the other system.
Each such column keeps its checks through every step, whatever it is renamed to, until a type is stated for it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Protocol

import pyarrow as pa

from fastpart.errors import AmbiguousKeyError
from fastpart.keys import Types, spark_type_name
from fastpart.keys.columns import read_column, types_in_order
from fastpart.keys.types import contains_type

# A column's use is one of these two, or else the partitioner that must give it another system's ids.
COMPARED: Final = "compared"  # Equal keys must meet, as in a join.
ORDERED: Final = "ordered"  # Rows are sorted by it.
# A check. Given a column and its use, it looks at the values as they came, and raises or returns the type that
# ``assign`` would see.
InferredType = Callable[[pa.Field, Any], pa.DataType]
InferredTypes = Mapping[str, tuple[InferredType, ...]]  # By column.


class HasInferredTypes(Protocol):
    @property
    def schema(self) -> pa.Schema: ...
    @property
    def inferred_types(self) -> InferredTypes: ...


def may_hide_type(column: Any) -> bool:
    """Tell whether a column can hide what its values are: Python objects, and floats that were once integers."""
    if isinstance(column, list | tuple):
        return True
    dtype = getattr(column, "dtype", None)
    return getattr(dtype, "kind", None) in ("f", "O")


def check_python_values(values: Any, field: pa.Field, use: Any) -> pa.DataType:
    """The check for a pandas or Python column, which pyarrow converts more freely than ``assign`` does."""
    if use == ORDERED:
        return field.type
    key_type = read_column(values, None, field.name).type  # This raises for values that cannot be keys.
    if use == COMPARED:
        return field.type
    if contains_type(key_type, pa.types.is_struct) and not contains_type(field.type, pa.types.is_struct):
        raise TypeError(
            f"key column {field.name!r} holds tuples, which become lists in Arrow and may then land "
            "elsewhere; give each part a column of its own"
        )
    return key_type


def accept_type(field: pa.Field, use: Any) -> pa.DataType:
    """The check for a column whose type only stands in until a table gives one, and cannot misplace a row."""
    return field.type


def check_varchar(field: pa.Field, use: Any) -> pa.DataType:
    """The check for a column that was stated to be a varchar, which Arrow cannot tell from a string."""
    if use not in (COMPARED, ORDERED) and use.translate_types("varchar(1)") != "varchar(1)":
        raise TypeError(
            f"{use!r} hashes the varchar {field.name!r} unlike a string; say so again where it is placed, with types="
        )
    return field.type


def check_merged_type(name: str, types_in_files: list[pa.DataType], field: pa.Field, use: Any) -> pa.DataType:
    """The check for a column that was widened because it has different types in different files."""
    type_names = [
        spark_type_name(data_type) for data_type in [field.type, *types_in_files] if data_type != pa.null()
    ]
    choices = list(dict.fromkeys(type_names))
    if use not in (COMPARED, ORDERED) and len(choices) > 1:
        finding = f"key {field.name!r} is {' in some files and '.join(choices)} in others, and each type lands in different partitions"
        raise AmbiguousKeyError(finding, name, choices)
    return field.type


def check_order(rows: HasInferredTypes, names: Iterable[str]) -> None:
    """Refuse to order text that reads as numbers, in which "10" would come before "9"."""
    for name in names:
        for check in rows.inferred_types.get(name, ()):
            check(rows.schema.field(name), ORDERED)


def merge_inferred_types(sources: Iterable[InferredTypes]) -> InferredTypes:
    """Return for each column the checks that it has in any of the sources, each once."""
    merged: dict[str, tuple[InferredType, ...]] = {}
    for inferred_types in sources:
        for name, checks in inferred_types.items():
            merged[name] = tuple(dict.fromkeys(merged.get(name, ()) + checks))
    return merged


def check_keys(
    rows: HasInferredTypes, keys: Sequence[str], types: Types = None, partitioner: Any = None
) -> None:
    """Refuse keys whose type is ambiguous or that ``partitioner`` cannot take. Without one, they are only compared."""
    stated_types = types_in_order(types, keys)
    fields = []
    for key, stated_type in zip(keys, stated_types, strict=True):
        field = rows.schema.field(key)
        if stated_type is None:
            seen_types = [check(field, partitioner or COMPARED) for check in rows.inferred_types.get(key, ())]
            other_types = [seen for seen in seen_types if seen not in (field.type, pa.null())]
            if other_types:
                field = field.with_type(other_types[0])
        fields.append(field)
    if partitioner is not None:
        partitioner.assign(pa.Table.from_batches([], pa.schema(fields)), types=stated_types)
