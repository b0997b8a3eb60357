"""Makes sort keys: one value for each row, which sorts and groups as the row's key does in Spark SQL.

`make_sort_keys` is the entry point. It picks the cheapest of these forms that meets the caller's need:

1. The column itself, if it is one column of integers, dates or timestamps without nulls. Nothing is copied.
2. One uint64, if all columns are integers or short strings whose ranges fit in 64 bits together (`keys.packing`).
3. The strings themselves, if the key is one string or binary column without nulls.
4. One uint64 for any other single column of numbers without nulls, and a byte string for the rest (`keys.order`).

The first three depend on the values, so keys that must be comparable across tables are always byte strings. A caller
that compares just two tables can ask `try_plain_keys` for both first.
"""

from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_choice
from fastpart.keys.buffers import to_single_array
from fastpart.keys.order import SIGNED_INTEGER_TYPE_IDS, order_keys, view_as_integers
from fastpart.keys.packing import pack_keys

Comparable = Literal["within_table", "across_tables"]
SortKeys: TypeAlias = NDArray[np.integer[Any]] | pa.Array

_STRING_TYPES = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


def make_sort_keys(*sources: Any, comparable: Comparable, allow_signed: bool = False) -> SortKeys:
    """Return a sort key for each row, as a NumPy array of integers or as an Arrow array of ``large_binary``.

    Args:
        sources: The key columns, in any form that ``assign`` takes. Only a single pyarrow table or batch can get
            one of the cheaper forms.
        comparable: With "within_table", the keys can be compared only with each other. With "across_tables", they
            can also be compared with those of any other table or batch whose columns have the same types.
        allow_signed: Whether integer keys may be int32 or int64, which saves a copy. Otherwise they are uint64, as
            the sorting and grouping kernels require.

    >>> keys = make_sort_keys(pa.table({"x": [float("nan"), 0.0, -1.5, -0.0]}), comparable="within_table")
    >>> keys.argsort(stable=True).tolist()
    [2, 1, 3, 0]
    """
    if comparable != "within_table":
        check_choice(comparable, "comparable", ("within_table", "across_tables"))
        return order_keys(*sources, binary=True)
    if len(sources) == 1 and isinstance(sources[0], pa.Table | pa.RecordBatch):
        table = sources[0]
        integers = try_integer_keys(table, allow_signed=allow_signed)
        if integers is not None:
            return integers
        if _is_one_string_column(table):
            return to_single_array(table.column(0).cast(pa.large_binary()))
    return order_keys(*sources)


def try_integer_keys(table: pa.Table | pa.RecordBatch, *, allow_signed: bool = False) -> NDArray[Any] | None:
    """Return the keys that are comparable within the table if they have form 1 or 2, and otherwise None.

    This is for a caller that has a cheaper plan than to encode every row as a byte string.
    """
    if table.num_columns == 1:
        column = table.column(0)
        if column.type.id in SIGNED_INTEGER_TYPE_IDS and not column.null_count:
            return view_as_integers(column) if allow_signed else order_keys(table)
    return pack_keys(table)


def try_plain_keys(table: pa.Table) -> SortKeys | None:
    """Return the keys of one column of numbers or strings without nulls, and otherwise None.

    They are int64, uint64 or the strings themselves, by the column's type alone. So they can be compared with what
    this function returns for any other table of that type.
    """
    if table.num_columns != 1:
        return None
    column = table.column(0)
    if column.null_count:
        return None
    integers = view_as_integers(column)
    if integers is not None:
        return integers.astype(np.int64, copy=False)
    if column.type in _STRING_TYPES:
        return to_single_array(column.cast(pa.large_binary()))
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return order_keys(table)
    return None


def _is_one_string_column(table: pa.Table | pa.RecordBatch) -> bool:
    if table.num_columns != 1 or not table.num_rows:
        return False
    column = table.column(0)
    return column.type in _STRING_TYPES and not column.null_count
