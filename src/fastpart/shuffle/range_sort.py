"""Sorts a table in memory into ranges, if numbers can stand for its keys and for the bounds."""

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._kernels.rules.sampling import ascends
from fastpart.keys.order import plain_integers
from fastpart.keys.packing import packed_keys
from fastpart.partitioners import RangePartitioner
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.ordering import SortKey
from fastpart.shuffle.routing import Routing


def sorted_into_ranges(sides: BoundSpec, table: pa.Table) -> tuple[pa.Table, RowIndices] | None:
    """Return what the shuffle would, and the partitions' bounds; or None if it is no such sort, or has nothing to gain."""
    spec, ranges = sides.spec, sides.spec.partitioner
    is_sort = spec.key_ordering and not (spec.sort_by or sides.combiner) and spec.types is None
    if not (
        is_sort and isinstance(ranges, RangePartitioner) and ranges.order == "sql" and len(ranges.bounds)
    ):
        return None
    keys, descending = table.select(sides.keys), spec.key_ordering == "descending"
    is_struct = (
        keys.num_columns > 1 and pa.types.is_struct(ranges.bounds.type) and not ranges.bounds.null_count
    )
    limits = ranges.bounds.flatten() if is_struct else [ranges.bounds]
    if [each.type for each in limits] != keys.schema.types:
        return None
    if (plain := plain_integers(*keys.columns)) is not None:
        own = plain_integers(*limits)
        if (
            own is None
            or descending
            or not ranges.ascending
            or not ascends(plain.astype(np.int64, copy=False))
        ):
            return None
        return table, np.concatenate([[0], plain.searchsorted(own, "right"), [len(table)]])
    both = [pa.chunked_array([*column.chunks, own]) for column, own in zip(keys.columns, limits, strict=True)]
    if (codes := packed_keys(pa.Table.from_arrays(both, sides.keys))) is None:
        return None
    codes, own = codes[: len(table)], codes[len(table) :]
    by_codes = RangePartitioner(own, ranges.ascending, ranges.order, ties=ranges.ties)
    routing = Routing(by_codes.assign(codes), sides.num_parts)
    routing.sort([SortKey(codes, descending)])
    return routing.move_table(table), routing.bounds
