"""Finds the range bounds of a sort from a sample of each partition. The same rows always give the same bounds."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import copy_table, list_buffer_sharing_columns
from fastpart._arrow.take import RowIndices, take_table
from fastpart._kernels.rules.sampling import low_draws
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.partitioners import RangePartitioner

logger = logging.getLogger(__name__)

# The sample's size in rows: enough for even ranges, and few enough to sort in one process.
_SAMPLE_ROWS_PER_RANGE = 100
_MIN_SAMPLE_ROWS = 10_000
_MAX_SAMPLE_ROWS = 1_000_000
_MIN_ROWS_PER_PARTITION = 4
_OVERSAMPLING = 3  # A partition of up to this many times the mean size need not be sampled twice.
# A row's draw is its position times this, modulo 2^32. Multiples of 2^32 over the golden ratio spread evenly, and
# follow no cycle that the data may have.
_DRAW_MULTIPLIER = 0x9E3779B9


class Sample(NamedTuple):
    keys: pa.Table
    num_rows: int  # In the whole partition.


@dataclass(frozen=True)
class Sampler:
    """A task that keeps about ``quota`` rows of a partition, chosen by position so that batching has no effect."""

    quota: int

    def __call__(self, partition: int, batches: pa.RecordBatchReader) -> Sample:
        candidates = [pa.Table.from_batches([], batches.schema)]
        draws = [np.zeros(0, np.uint32)]
        num_rows = 0
        for batch in batches:
            first_position = (num_rows + partition * _DRAW_MULTIPLIER) % 2**32
            num_rows += len(batch)
            rows = low_draws(first_position, len(batch), _DRAW_MULTIPLIER, self._max_draw(num_rows))
            candidates.append(_copy_rows(pa.Table.from_batches([batch]), rows))
            draws.append((rows + first_position).astype(np.uint32) * np.uint32(_DRAW_MULTIPLIER))
        # The threshold fell as more rows came, so some of the early candidates no longer pass it.
        rows = np.flatnonzero(np.concatenate(draws) <= self._max_draw(num_rows))
        return Sample(_copy_rows(pa.concat_tables(candidates), rows), num_rows)

    def _max_draw(self, num_rows: int) -> int:
        return min((self.quota << 32) // max(num_rows, 1), 2**32 - 1)


def _copy_rows(table: pa.Table, rows: RowIndices) -> pa.Table:
    """Return rows that share no buffer with the table, so that they do not keep it in memory."""
    taken = take_table(table, rows)
    return copy_table(taken) if list_buffer_sharing_columns(table.schema) or not len(rows) else taken


def find_ranges(
    run: Callable[[Sampler, RowIndices], list[Sample]], num_sources: int, max_ranges: int, ascending: bool
) -> RangePartitioner:
    """Return up to ``max_ranges`` even ranges. ``run`` runs a sampler on the given source partitions."""
    sample_rows = min(max(_SAMPLE_ROWS_PER_RANGE * max_ranges, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
    oversampled_rows = _OVERSAMPLING * sample_rows
    quota = max(divide_rounding_up(oversampled_rows, max(num_sources, 1)), _MIN_ROWS_PER_PARTITION)
    samples = run(Sampler(quota), np.arange(num_sources))
    partition_rows = np.array([sample.num_rows for sample in samples], np.int64)
    total_rows = int(partition_rows.sum())
    if not total_rows:
        return RangePartitioner([], ascending, "sql")

    fair_shares = np.minimum(partition_rows * (sample_rows / total_rows), partition_rows)
    undersampled = np.flatnonzero(fair_shares > quota)
    if len(undersampled):
        logger.debug("Sampling %d of %d partitions again, as they are large", len(undersampled), num_sources)
        quota = int(min(fair_shares.max(), oversampled_rows / len(undersampled))) + 1
        for partition, sample in zip(undersampled, run(Sampler(quota), undersampled), strict=True):
            samples[partition] = sample

    keys = _resample_evenly(samples, partition_rows, min(oversampled_rows / total_rows, 1))
    return RangePartitioner.fit(keys, max_ranges, ascending=ascending, order="sql")


def _resample_evenly(samples: list[Sample], partition_rows: RowIndices, fraction: float) -> pa.Table:
    """Repeat or drop each sampled key by how many rows it stands for, so that all keys have the same weight."""
    sample_sizes = np.array([sample.keys.num_rows for sample in samples])
    weights = np.repeat(partition_rows / np.maximum(sample_sizes, 1), sample_sizes) * fraction
    repeats = np.diff(weights.cumsum().round(), prepend=0).astype(np.int64)
    keys = pa.concat_tables([sample.keys for sample in samples])
    return take_table(keys, np.repeat(np.arange(len(weights)), repeats))
