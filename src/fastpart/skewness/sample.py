"""Keeps a bounded sample of a stream's rows that compresses as a bucket of all the rows would."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import copy_table, merge_small_tables
from fastpart._arrow.take import take_table
from fastpart.hashes import spark_xxhash64
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.skewness.counting import estimate_row_bytes

# A key is frequent in a table if its slot among this many has `_FREQUENT_FACTOR` times the mean slot's rows.
_KEY_SLOTS, _FREQUENT_FACTOR = 4096, 8
# Keys are drawn anew after this many times the sample's bytes, so that no key can fill the sample alone.
_REDRAW_FACTOR = 64


class SampledRows(NamedTuple):
    rows: pa.Table
    row_bytes: NDArray[np.float64]  # Each row's size as Arrow data, as it was counted in the stream.
    priorities: NDArray[np.int64]


class RowSample:
    """The rows with the lowest random priorities, up to a number of bytes. Every row is equally likely to be kept.

    A bucket holds all the rows of its keys, and they compress well together. So a key's rows share one priority.
    The rows of a frequent key each get their own, since the sample should hold neither all of those nor none.
    """

    def __init__(self, schema: pa.Schema, keys: Sequence[str], max_bytes: int) -> None:
        self._keys, self._max_bytes = list(keys), max_bytes
        self._parts = [SampledRows(pa.Table.from_batches([], schema), np.empty(0), np.empty(0, np.int64))]
        self._max_priority = np.iinfo(np.int64).max
        self._random = np.random.default_rng(0)
        self._seen_bytes = self._held_bytes = 0.0

    def add_each(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the rows, and sample them on the way. Small batches are joined, so that frequent keys show."""
        for table in merge_small_tables(filter(len, batches), self._max_bytes // 2):
            parts = [batch for batch in table.to_batches() if len(batch)]
            self._add(table, np.concatenate([estimate_row_bytes(batch) for batch in parts]))
            yield from parts

    def _add(self, table: pa.Table, row_bytes: NDArray[np.float64]) -> None:
        draw = np.full(len(table), self._seen_bytes // (_REDRAW_FACTOR * self._max_bytes), np.int32)
        sort_keys = make_sort_keys(*table.select(self._keys).columns, comparable="across_tables")
        priorities = spark_xxhash64(sort_keys, draw)
        slots = priorities % _KEY_SLOTS
        is_frequent = np.bincount(slots)[slots] > _FREQUENT_FACTOR * max(len(table) / _KEY_SLOTS, 1)
        priorities[is_frequent] = self._random.integers(-(2**63), 2**63, np.count_nonzero(is_frequent))
        kept = np.flatnonzero(priorities <= self._max_priority)
        self._parts.append(_take(SampledRows(table, row_bytes, priorities), kept))
        self._seen_bytes += row_bytes.sum()
        self._held_bytes += row_bytes[kept].sum()
        if self._held_bytes > 2 * self._max_bytes:
            self.collect()

    def collect(self) -> SampledRows:
        """Drop the rows that are past the limit, and return the others in the order in which they came."""
        tables, row_bytes, priorities = zip(*self._parts, strict=True)
        held = SampledRows(pa.concat_tables(tables), np.concatenate(row_bytes), np.concatenate(priorities))
        order = np.argsort(held.priorities, kind="stable")
        count = int(held.row_bytes[order].cumsum().searchsorted(self._max_bytes)) + 1
        if count < len(order):
            self._max_priority = held.priorities[order[count - 1]]
            held = _take(held, np.sort(order[:count]))
        self._parts, self._held_bytes = [held], held.row_bytes.sum()
        return held


def _take(sample: SampledRows, rows: NDArray[np.intp]) -> SampledRows:
    table = copy_table(take_table(sample.rows, rows))
    return SampledRows(table, sample.row_bytes[rows], sample.priorities[rows])
