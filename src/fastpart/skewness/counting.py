"""Arithmetic on the rows and bytes of partitions."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._kernels.rules import sampling

Sizes = NDArray[np.int64]

EVEN = 1.25  # The imbalance up to which a spread counts as even.
MAX_SALTED_KEYS = 1 << 20  # The most pairs of a key and a salt value that one trial places.


def measure_imbalance(sizes: Sizes) -> float:
    return float(sizes.max() / sizes.mean()) if sizes.any() else 1.0


def divide_evenly(total: Any, num_parts: Any, parts: NDArray[Any]) -> Sizes:
    """Return what each of these parts gets of a total. The first parts get the remainder, one each."""
    quotient, remainder = divmod(total, num_parts)
    return np.where(parts < remainder, quotient + 1, quotient)


def count_ids(ids: NDArray[np.int32], length: int, weights: NDArray[Any] | None = None) -> Sizes:
    """Return the rows, or their weights, in each partition. Unplaced rows are left out."""
    if weights is None:
        return sampling.count_ids(ids, length)
    if len(weights) and weights.min() == weights.max():  # As in a table of numbers. bincount holds the GIL.
        return np.rint(sampling.count_ids(ids, length) * weights[0]).astype(np.int64)
    return np.rint(np.bincount(ids + 1, weights, length + 1)[1:]).astype(np.int64)


def estimate_row_bytes(batch: pa.RecordBatch) -> NDArray[np.float64]:
    """Share a batch's bytes out by the lengths of each row's strings and lists, and the rest evenly."""
    widths = np.zeros(batch.num_rows)
    shared_bytes = 0.0
    for column in batch.columns:
        if column.type in (pa.string_view(), pa.binary_view()):
            column = column.cast(pa.large_binary())
        if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            lengths, item_bytes = pc.binary_length(column), 1.0
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            items = column.flatten()
            lengths, item_bytes = pc.list_value_length(column), items.nbytes / max(len(items), 1)
        else:
            shared_bytes += column.nbytes
            continue
        value_bytes = lengths.fill_null(0).to_numpy() * item_bytes
        widths += value_bytes
        shared_bytes += column.nbytes - value_bytes.sum()
    return widths + shared_bytes / batch.num_rows
