"""Spark's own range bounds, from the same random draws."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import check_count
from fastpart._kernels.rules.sampling import choose_bounds, resample, reservoir
from fastpart.keys import Types, key_table
from fastpart.partitioners.key_tables import concat_keys, rank_table, take_rows

logger = logging.getLogger(__name__)

# Both values are those of Spark's RangePartitioner.
_MAX_SAMPLES = 1e6
_OVERSAMPLING = 3.0


def sample_bounds(
    partitions: Sequence[Any],
    n: int,
    *,
    rdd_id: int,
    sketch_rdd_id: int | None,
    hint: int,
    order: str,
    types: Types,
    is_reversed: bool,
) -> Any:
    """Return the bounds in ascending order. If the order ``is_reversed``, they are chosen from the greatest key down."""
    n = check_count(n, "the number of partitions")
    rdd_id = check_count(rdd_id, "rdd_id", low=0)
    if sketch_rdd_id is None:
        sketch_rdd_id = rdd_id + 1
    else:
        sketch_rdd_id = check_count(sketch_rdd_id, "sketch_rdd_id", low=0)
    sample_size = min(float(check_count(hint, "hint") * n), _MAX_SAMPLES)
    if not isinstance(partitions, list | tuple):
        raise TypeError(
            f"partitions must be a list with one column for each, got {type(partitions).__name__}"
        )
    tables = [key_table([partition], types) for partition in partitions]
    if not tables:
        return []
    samples, weights = _draw_samples(tables, sample_size, rdd_id, sketch_rdd_id)
    candidates = concat_keys(samples)
    logger.debug(
        "sampled %d keys of %d input partitions as Spark does, for %d ranges", len(candidates), len(tables), n
    )
    rows, starts = rank_table(candidates, order)
    ranks = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    if is_reversed:
        descending = np.argsort(-ranks, kind="stable")
        rows, ranks = rows[descending], len(starts) - 1 - ranks[descending]
    # Spark keeps each weight as a float, and adds them up as doubles.
    row_weights = np.repeat(np.array(weights, np.float32), list(map(len, samples)))
    totals = np.cumsum(row_weights[rows], dtype=np.float64)
    chosen = rows[choose_bounds(totals, ranks, n)]
    return take_rows(candidates, chosen[::-1] if is_reversed else chosen)


def _draw_samples(
    tables: list[pa.Table], sample_size: float, rdd_id: int, sketch_rdd_id: int
) -> tuple[list[pa.Table], list[float]]:
    """Return a sample of each input partition, and the number of rows that each of its keys stands for."""
    reservoir_size = math.ceil(_OVERSAMPLING * sample_size / len(tables))
    num_rows = sum(map(len, tables))
    fraction = min(sample_size / max(num_rows, 1), 1.0)
    samples, weights, oversized = [], [], []
    for index, table in enumerate(tables):
        if fraction * len(table) > reservoir_size:
            oversized.append(table)
        else:
            sample = take_rows(table, reservoir(len(table), reservoir_size, index, sketch_rdd_id))
            samples.append(sample)
            weights.append(len(table) / max(len(sample), 1))
    # Spark samples a partition again, with RDD.sample, if a reservoir is too small for its share of the rows.
    for table, rows in zip(oversized, resample(list(map(len, oversized)), fraction, rdd_id), strict=True):
        samples.append(take_rows(table, rows))
        weights.append(1 / fraction)
    return samples, weights
