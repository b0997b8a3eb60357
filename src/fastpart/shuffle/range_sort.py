"""A faster path for sorting one table into ranges in memory, when integers can stand for its keys.

The usual path encodes the keys twice: once to find each row's range, and once to sort it. This one packs the keys and
the range bounds together, once. If a single integer key is in order already, it moves no row at all. The `sort` cases
of bench/test_untuned.py show the gain.
"""

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._kernels.rules.sampling import ascends
from fastpart.keys.order import view_as_integers
from fastpart.keys.sort_keys import try_integer_keys
from fastpart.partitioners import RangePartitioner
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.ordering import SortPass
from fastpart.shuffle.routing import Routing


def try_sort_into_ranges(bound_spec: BoundSpec, table: pa.Table) -> tuple[pa.Table, RowIndices] | None:
    """Return what `BoundSpec.map` and `BoundSpec.reduce` would give for a table, or None if this path cannot help."""
    spec, partitioner = bound_spec.spec, bound_spec.spec.partitioner
    if not spec.key_ordering or bound_spec.combiner or spec.types is not None:
        return None
    if (
        not isinstance(partitioner, RangePartitioner)
        or partitioner.order != "sql"
        or not len(partitioner.bounds)
    ):
        return None
    keys, descending = table.select(bound_spec.keys), spec.key_ordering == "descending"
    bounds = _tabulate_bounds(partitioner.bounds, keys.schema)
    if bounds is None:
        return None

    values = view_as_integers(*keys.columns)
    if (
        values is not None
    ):  # The column is its own sort key, so only rows that are in order have anything to gain.
        bound_values = view_as_integers(*bounds.columns)
        if bound_values is None or descending or not partitioner.ascending:
            return None
        if not ascends(values.astype(np.int64, copy=False)):
            return None
        return table, np.concatenate([[0], values.searchsorted(bound_values, "right"), [len(table)]])

    # Packed keys are comparable only within one table, so the bounds are appended to the keys.
    packed = try_integer_keys(pa.concat_tables([keys, bounds]))
    if packed is None:
        return None
    pack_keys, packed_bounds = packed[: len(table)], packed[len(table) :]
    packed_partitioner = RangePartitioner(
        packed_bounds, partitioner.ascending, partitioner.order, ties=partitioner.ties
    )
    routing = Routing(packed_partitioner.assign(pack_keys), bound_spec.num_parts)
    routing.sort([SortPass(pack_keys, descending)])
    return routing.move_table(table), routing.bounds


def _tabulate_bounds(bounds: pa.Array, key_schema: pa.Schema) -> pa.Table | None:
    """Return the range bounds as a table with the keys' schema, or None if their types differ from the keys'."""
    if len(key_schema) > 1 and pa.types.is_struct(bounds.type) and not bounds.null_count:
        columns = bounds.flatten()
    else:
        columns = [bounds]
    if [column.type for column in columns] != key_schema.types:
        return None
    return pa.Table.from_arrays(columns, schema=key_schema)
