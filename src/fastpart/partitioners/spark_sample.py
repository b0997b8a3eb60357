"""Spark's own range bounds, from the same random draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import check_count
from fastpart._kernels.rules.sampling import choose_bounds, resample, reservoir
from fastpart.keys import Types, key_table
from fastpart.partitioners.key_tables import concat_keys, rank_table, take_rows

_MOST_SAMPLES = 1e6
_OVERSAMPLING = 3.0


def sample_bounds(
    partitions: Sequence[Any],
    n: int,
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
    sketch_rdd_id = (
        rdd_id + 1 if sketch_rdd_id is None else check_count(sketch_rdd_id, "sketch_rdd_id", low=0)
    )
    wanted = min(float(check_count(hint, "hint") * n), _MOST_SAMPLES)
    if not isinstance(partitions, list | tuple):
        raise TypeError(
            f"partitions must be a list with one column for each, got {type(partitions).__name__}"
        )
    tables = [key_table([partition], types) for partition in partitions]
    if not tables:
        return []
    reservoir_size = math.ceil(_OVERSAMPLING * wanted / len(tables))
    fraction = min(wanted / max(sum(map(len, tables)), 1), 1.0)

    samples, weights, oversized = [], [], []
    for at, table in enumerate(tables):
        if fraction * len(table) > reservoir_size:
            oversized.append(table)
        else:
            samples.append(take_rows(table, reservoir(len(table), reservoir_size, at, sketch_rdd_id)))
            weights.append(len(table) / max(len(samples[-1]), 1))
    for table, rows in zip(oversized, resample(list(map(len, oversized)), fraction, rdd_id), strict=True):
        samples.append(take_rows(table, rows))
        weights.append(1 / fraction)

    candidates: pa.Table = concat_keys(samples)
    rows, starts = rank_table(candidates, order)
    ranks = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    if is_reversed:
        descending = np.argsort(-ranks, kind="stable")
        rows, ranks = rows[descending], len(starts) - 1 - ranks[descending]
    # Spark keeps each weight as a float, and adds them up as doubles.
    each_weight = np.repeat(np.array(weights, np.float32), list(map(len, samples)))
    totals = np.cumsum(each_weight[rows], dtype=np.float64)
    chosen = rows[choose_bounds(totals, ranks, n)]
    return take_rows(candidates, chosen[::-1] if is_reversed else chosen)
