"""Finds the rows of some keys, and reads only the buckets that they fall in."""

from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.keys.columns import read_column
from fastpart.keys.names import Names, resolve_names
from fastpart.keys.types import plain_type
from fastpart.layouts.bucketed_files import BucketedFiles


def lookup_rows(
    stored: BucketedFiles, by: list[str], keys: Any, columns: Names | None, where: "pc.Expression | None"
) -> pa.Table:
    """Return the rows whose columns ``by`` hold any of ``keys`` and that pass ``where``, bucket by bucket and file by file."""
    # Imported here, so that opening a table does not load the engines.
    from fastpart.buckets.querying.scans import Condition
    from fastpart.lineage.jobs import Job
    from fastpart.lineage.planner.lookups import plan_lookup

    schema = stored.files.schema
    key_table = read_wanted_keys(keys, schema, by)
    condition = Condition(where, schema)
    returned = None if columns is None else resolve_names(schema.names, columns, as_key=True)
    needed = None if returned is None else condition.add_columns_to(returned + by)
    rows = Job.of().collect(condition.apply(plan_lookup(stored, key_table, needed, condition.for_skipping)))
    return rows if returned is None else rows.select(returned)


def read_wanted_keys(keys: Any, table_schema: pa.Schema, by: list[str]) -> pa.Table:
    """Cast keys, in any form that `Table.lookup` takes, to a table of the key columns."""
    if not by:
        raise ValueError("the table has no bucket key, so give a condition on its columns instead of keys")
    schema = pa.schema([(name, plain_type(table_schema.field(name).type)) for name in by])
    if _is_single_value(keys):
        keys = [keys]
    if hasattr(keys, "columns") or isinstance(keys, dict):
        columns = _select_key_columns(keys, schema.names)
    elif len(schema) > 1:
        columns = _transpose_tuples(list(keys), schema.names)
    elif hasattr(keys, "dtype") or hasattr(keys, "type"):  # An array or a series.
        columns = [keys]
    else:
        columns = [list(keys)]
    arrays = [
        read_column(column, field.type, field.name) for column, field in zip(columns, schema, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema.names)


def _is_single_value(keys: Any) -> bool:
    if isinstance(keys, str | bytes):
        return True
    return not any(hasattr(keys, name) for name in ("__iter__", "__arrow_c_stream__", "column_names"))


def _select_key_columns(table: Any, names: list[str]) -> list[Any]:
    """Return the key columns of an Arrow table, a data frame or a dict, whose labels need not be strings."""
    labels = getattr(table, "column_names", None) or getattr(table, "columns", table)
    labels_by_name = {str(label): label for label in labels}
    return [table[labels_by_name[name]] for name in resolve_names(list(labels_by_name), names)]


def _transpose_tuples(keys: list[Any], names: list[str]) -> list[list[Any]]:
    for key in keys:
        if not isinstance(key, tuple | list) or len(key) != len(names):
            raise ValueError(f"each key is a tuple of {', '.join(names)}, in a list; got {key!r}")
    return [[key[position] for key in keys] for position in range(len(names))]
