"""Names the cause of an uneven spread, and tries other counts and salts on the keys that were seen."""

import json
from collections.abc import Iterator
from itertools import chain, count, islice
from math import isqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._arrow.take import to_mask
from fastpart._kernels.rules import sampling
from fastpart.partitioners import (
    GridPartitioner,
    Partitioner,
    PartitionIdPassthrough,
    RangePartitioner,
    SqlHashPartitioner,
)
from fastpart.skewness.frequent import FrequentKeys
from fastpart.skewness.report import EVEN, Advice, Cause

Sizes = NDArray[np.int64]

_STANDS_OUT = 3  # Times the rows of the average other key.
_HOT_SHARE = 0.25  # Of the mean partition.
_MAX_HOT_KEYS = 1000
_MAX_SALTED_KEYS = 1 << 20
_COUNTS_TRIED = 32
_SMALL_SALT, _FEW_KEYS_SALT = 256, 1024
_WORTH_IT = 0.9  # A change must cut the largest partition to this share.


def count_ids(ids: NDArray[np.int32], length: int, weights: NDArray[Any] | None = None) -> Sizes:
    """Return the rows, or their weights, in each partition. Unplaced rows are left out."""
    if weights is None:
        return sampling.count_ids(ids, length)
    if len(weights) and weights.min() == weights.max():  # As in a table of numbers. bincount holds the GIL.
        return np.rint(sampling.count_ids(ids, length) * weights[0]).astype(np.int64)
    return np.rint(np.bincount(ids + 1, weights, length + 1)[1:]).astype(np.int64)


def _is_hash(partitioner: Partitioner) -> bool:
    return not isinstance(partitioner, RangePartitioner | GridPartitioner | PartitionIdPassthrough)


def _with_counts(partitioner: Partitioner, counts: list[int]) -> list[Partitioner]:
    """Return the same rule for other counts, where the rule has such a thing."""
    try:
        state = json.loads(partitioner.to_json()) if _is_hash(partitioner) else None
        return [Partitioner.from_json(json.dumps(state | {"n": n})) for n in counts] if state else []
    except (TypeError, ValueError):  # The user's own function, or a count past Flink's maximum.
        return []


def _primes_above(start: int) -> Iterator[int]:
    return (n for n in count(start + 1) if all(n % factor for factor in range(2, isqrt(n) + 1)))


def rivals(partitioner: Partitioner) -> list[Partitioner]:
    """Return what to count beside the partitioner itself: a prime count shares no factor with a pattern in the keys."""
    return _with_counts(partitioner, list(islice(_primes_above(partitioner.num_partitions), 1)))


def hot_positions(frequent: FrequentKeys, sizes: Sizes) -> NDArray[np.intp]:
    """Return, largest first, the keys that overfill a partition alone, or stand out and fill a quarter of one."""
    counts, mean = frequent.counts, sizes.mean()
    is_hot = (counts > EVEN * mean) | ((counts >= _HOT_SHARE * mean) & _stands_out(frequent, sizes))
    hot = np.flatnonzero(is_hot & (counts > 1))
    return hot[np.argsort(-counts[hot], kind="stable")][:_MAX_HOT_KEYS]


def _stands_out(frequent: FrequentKeys, sizes: Sizes) -> NDArray[np.bool_]:
    others = frequent.num_distinct - 1
    return (frequent.counts * others >= _STANDS_OUT * (sizes.sum() - frequent.counts)) & (others > 0)


def find_cause(frequent: FrequentKeys, ids: NDArray[np.int32], sizes: Sizes) -> Cause | None:
    mean, fullest = sizes.mean(), sizes.argmax()
    if sizes[fullest] <= EVEN * mean:
        return None
    outliers = (ids == fullest) & _stands_out(frequent, sizes) & (frequent.counts >= _HOT_SHARE * mean)
    if frequent.counts[outliers].sum() >= (sizes[fullest] - mean) / 2:
        return "hot key"
    return "too few keys" if frequent.num_distinct < len(sizes) else "collisions"


def advise(
    partitioner: Partitioner,
    cause: Cause,
    frequent: FrequentKeys,
    ids: NDArray[np.int32],
    sizes: Sizes,
    counted: list[Sizes],
) -> Advice | None:
    """Return the best change found. ``counted`` holds the sizes under `rivals`."""
    n = len(sizes)
    if cause == "hot key" and (aside := _without_nulls(frequent, ids, sizes)):
        return aside
    options = []
    if cause != "hot key":
        if frequent.is_exact:  # The summary is then the whole input, so that any count can be tried.
            start = n + 1 if cause == "collisions" else max(frequent.num_distinct, 2)
            others = _with_counts(partitioner, list(range(start, start + min(_COUNTS_TRIED, start))))
            counted = [count_ids(p.assign(frequent.keys), p.num_partitions, frequent.counts) for p in others]
        options = [Advice(other) for other in counted if other.max() <= sizes.max()]
    recount = min(options, key=lambda advice: advice.imbalance, default=None)
    if recount and recount.imbalance <= EVEN:
        return next(advice for advice in options if advice.imbalance <= EVEN)
    best, to_beat = None, sizes.max() / sizes.mean()
    salts = (
        _best_salt(partitioner, frequent, ids, sizes, all_keys=every)
        for every in (False, True)[cause != "hot key" :]
    )
    for advice in chain([recount], salts):  # From the least trouble to the most.
        if advice and advice.imbalance <= max(_WORTH_IT * to_beat, EVEN):
            best, to_beat = advice, advice.imbalance
        if to_beat <= EVEN:
            break
    return best


def _without_nulls(frequent: FrequentKeys, ids: NDArray[np.int32], sizes: Sizes) -> Advice | None:
    """A key with a null in it joins nothing, so its rows need no salt: they can stay out of the shuffle."""
    has_null = np.logical_or.reduce([to_mask(column.is_null()) for column in frequent.keys.columns])
    rest = sizes - count_ids(ids, len(sizes), frequent.counts * has_null)
    return Advice(rest, without_nulls=True) if rest.max() <= _WORTH_IT * sizes.max() else None


def _best_salt(
    partitioner: Partitioner,
    frequent: FrequentKeys,
    ids: NDArray[np.int32],
    sizes: Sizes,
    *,
    all_keys: bool,
) -> Advice | None:
    """Return the least salt that does about as well as any up to the number of partitions, or a few hundred.

    A join copies the other side's rows for each value of a salt. Keys that the summary dropped are taken to spread evenly.
    """
    n, total = len(sizes), int(sizes.sum())
    counts = np.where(ids < 0, 0, frequent.counts)
    salted = np.arange(len(ids)) if all_keys else hot_positions(frequent, sizes)
    unsalted = np.setdiff1d(np.arange(len(counts)), salted)

    def spread(positions: NDArray[np.intp], factor: int) -> Sizes:
        rows, salts = np.repeat(positions, factor), np.tile(np.arange(factor, dtype=np.int32), len(positions))
        columns = [*frequent.keys.take(rows).columns, salts]
        try:
            placed = (partitioner if _is_hash(partitioner) else SqlHashPartitioner(n)).assign(*columns)
        except (TypeError, ValueError):  # The rule takes one column, so any good hash must stand in for it.
            placed = SqlHashPartitioner(n).assign(rows, salts)
        return count_ids(placed, n, counts[rows] // factor + (salts < counts[rows] % factor))

    if not len(salted) or (all_keys and not frequent.is_exact):
        return None
    rest = total - int(counts.sum())
    base = spread(unsalted, 1) + rest // n + (np.arange(n) < rest % n)
    # Few keys need many values each before chance evens them out.
    most = max(n, _FEW_KEYS_SALT if frequent.num_distinct < n else _SMALL_SALT)
    tried, factor = [], 2
    while factor * len(salted) <= _MAX_SALTED_KEYS and factor <= min(2 * counts[salted].max() - 1, most):
        tried.append(Advice(base + spread(salted, factor), salt=factor, salt_all_keys=all_keys))
        if tried[-1].imbalance <= EVEN:
            return tried[-1]
        factor *= 2
    lowest = min((advice.imbalance for advice in tried), default=0)
    return next((advice for advice in tried if advice.imbalance <= EVEN * lowest), None)
