"""Finds the range bounds of a sort from a sample of each partition. The same rows always give the same bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import copy_table, list_buffer_sharing_columns
from fastpart._arrow.take import RowIndices, take_table
from fastpart._kernels.rules.sampling import low_draws
from fastpart.partitioners import RangePartitioner

_SAMPLES_PER_RANGE = 100
_LEAST_SAMPLES, _MOST_SAMPLES = 10_000, 1_000_000
_OVERSAMPLING = 3  # A partition up to this many times the mean needs no second look.
# Multiples of 2^32 over the golden ratio spread evenly, and follow no cycle that the data may have.
_GOLDEN = 0x9E3779B9


class Sample(NamedTuple):
    keys: pa.Table
    num_rows: int  # In the whole partition.


@dataclass(frozen=True)
class Sampler:
    """A task that keeps about ``quota`` of a partition's rows. Their places alone decide, so batching does not."""

    quota: int

    def __call__(self, partition: int, batches: pa.RecordBatchReader) -> Sample:
        tables, draws, seen = [pa.Table.from_batches([], batches.schema)], [np.zeros(0, np.uint32)], 0
        for batch in batches:
            first, seen = (seen + partition * _GOLDEN) % 2**32, seen + len(batch)
            rows = low_draws(first, len(batch), _GOLDEN, self._highest_draw(seen))
            tables.append(_picked(pa.Table.from_batches([batch]), rows))
            draws.append((rows + first).astype(np.uint32) * np.uint32(_GOLDEN))
        rows = np.flatnonzero(np.concatenate(draws) <= self._highest_draw(seen))
        return Sample(_picked(pa.concat_tables(tables), rows), seen)

    def _highest_draw(self, seen: int) -> int:
        return min((self.quota << 32) // max(seen, 1), 2**32 - 1)


def _picked(table: pa.Table, rows: RowIndices) -> pa.Table:
    """Return rows that keep no others alive."""
    taken = take_table(table, rows)
    return copy_table(taken) if list_buffer_sharing_columns(table.schema) or not len(rows) else taken


def find_ranges(
    run: Callable[[Sampler, RowIndices], list[Sample]], num_sources: int, n: int, ascending: bool
) -> RangePartitioner:
    """Return up to ``n`` even ranges. ``run`` samples some of the partitions."""
    wanted = min(max(_SAMPLES_PER_RANGE * n, _LEAST_SAMPLES), _MOST_SAMPLES)
    quota = max(-(-_OVERSAMPLING * wanted // max(num_sources, 1)), 4)
    samples = run(Sampler(quota), np.arange(num_sources))
    sizes = np.array([sample.num_rows for sample in samples], np.int64)
    if not (total := int(sizes.sum())):
        return RangePartitioner([], ascending, "sql")
    shares = np.minimum(sizes * (wanted / total), sizes)
    if len(large := np.flatnonzero(shares > quota)):
        quota = int(min(shares.max(), _OVERSAMPLING * wanted / len(large))) + 1
        for partition, sample in zip(large, run(Sampler(quota), large), strict=True):
            samples[partition] = sample
    # Repeat or drop each sampled row by how many rows it stands for, so that all count the same.
    counts = np.array([sample.keys.num_rows for sample in samples])
    weights = np.repeat(sizes / np.maximum(counts, 1), counts) * min(_OVERSAMPLING * wanted / total, 1)
    rows = np.repeat(np.arange(len(weights)), np.diff(weights.cumsum().round(), prepend=0).astype(np.int64))
    keys = take_table(pa.concat_tables([sample.keys for sample in samples]), rows)
    return RangePartitioner.fit(keys, n, ascending=ascending, order="sql")
