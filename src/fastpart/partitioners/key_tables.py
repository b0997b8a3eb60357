"""Tables of sampled keys, shared by `RangePartitioner.fit` and `RangePartitioner.sample`."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.errors import RefusedKeyError
from fastpart.keys import cast_key, read_keys
from fastpart.keys.buffers import from_numbers
from fastpart.keys.casts import check_intact
from fastpart.keys.order import order_columns, rank_rows
from fastpart.keys.types import type_name
from fastpart.partitioners.bounds import bounds_type


def as_bounds_types(table: pa.Table) -> pa.Table:
    """Cast each column to its `bounds_type`."""
    names = table.column_names
    columns = [
        cast_key(column, bounds_type(column.type), name) for name, column in zip(names, table, strict=True)
    ]
    return pa.Table.from_arrays(columns, names)


def take_rows(table: pa.Table, rows: NDArray[np.int64]) -> pa.Table:
    """Return some rows, each column cast to its `bounds_type`."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not pa.types.is_primitive(column.type):
            check_intact(column, name, full=True)
    try:
        return as_bounds_types(table.take(from_numbers(rows)))
    except pa.ArrowNotImplementedError:  # pyarrow cannot pick from every physical form.
        return as_bounds_types(table).take(from_numbers(rows))
    except RefusedKeyError as error:
        raise RefusedKeyError(error.column, int(rows[error.row]), error.problem) from None


def concat_keys(tables: list[pa.Table]) -> pa.Table:
    """Join tables with the same key types. Empty tables and all-null columns take the types of the others."""
    tables = [table for table in tables if len(table)] or tables[:1]
    model = min(tables, key=lambda table: table.schema.types.count(pa.null()))
    for index, table in enumerate(tables):
        if table.num_columns == model.num_columns:
            columns = [
                pa.nulls(len(table), field.type) if column.type == pa.null() else column
                for column, field in zip(table.columns, model.schema, strict=True)
            ]
            tables[index] = pa.Table.from_arrays(columns, model.column_names)
        if model.schema.types != tables[index].schema.types:
            left = ", ".join(map(type_name, model.schema.types))
            right = ", ".join(map(type_name, tables[index].schema.types))
            raise TypeError(f"some keys have type {left} and others {right}; say with types= which is right")
    return pa.concat_tables(tables)


def rank_table(table: pa.Table, order: str) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """Return the rows in stable key order, and where in that order each distinct key starts."""
    try:
        return rank_rows(order_columns(read_keys((table,)), order))
    except RefusedKeyError as error:  # Leave out the row number, which counts within the sample.
        raise ValueError(f"key column {error.column!r}: {error.problem}") from None
