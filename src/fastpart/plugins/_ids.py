"""Partition ids as nullable columns. A key with no fixed partition, such as a null Kafka key, gets a null id."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from fastpart.keys import Types
from fastpart.keys.buffers import from_parts
from fastpart.partitioners import Partitioner, as_partitioner


def allow_unplaced(partitioner: Partitioner | int) -> Partitioner:
    """Return the same rule with ``unplaced=-1``, if it has that option."""
    partitioner = as_partitioner(partitioner)
    if partitioner.unplaced is None and "unplaced" in partitioner._arguments:
        return type(partitioner)(**{**partitioner._arguments, "unplaced": -1})
    return partitioner


def arrow_ids(partitioner: Partitioner | int, types: Types) -> Callable[..., pa.Array]:
    """Return a function from key columns to an Arrow array of int32 ids."""
    partitioner = allow_unplaced(partitioner)

    def ids(*columns: Any) -> pa.Array:
        partitions = partitioner.assign(*columns, types=types)
        has_unplaced = partitioner.unplaced is not None and partitions.min(initial=0) < 0
        return from_parts(pa.int32(), len(partitions), partitions < 0 if has_unplaced else None, partitions)

    return ids


def ids_as_series(ids: Any, partitioner: Partitioner, index: Any) -> Any:
    """Return a pandas series. Its dtype depends on the partitioner alone, so every batch has the same one."""
    import pandas as pd

    values = ids if partitioner.unplaced is None else pd.arrays.IntegerArray(ids, ids < 0)
    return pd.Series(values, index=index, name="partition", copy=False)
