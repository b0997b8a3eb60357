"""Names the cause of an uneven spread, and tries other counts and salts on the keys that were seen."""

import json
import logging
from collections.abc import Iterator
from itertools import count, islice
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from fastpart.partitioners import (
    GridPartitioner,
    Partitioner,
    PartitionIdPassthrough,
    RangePartitioner,
    SqlHashPartitioner,
)
from fastpart.skewness.counting import EVEN, MAX_SALTED_KEYS, Sizes, count_ids, divide_evenly
from fastpart.skewness.frequent import FrequentKeys
from fastpart.skewness.report import Advice, Cause

_OUTLIER_FACTOR = 3  # A key is an outlier if it has this many times the rows of the average other key.
_HOT_SHARE = 0.25  # An outlier is hot if it has this share of the mean partition's rows.
_MAX_HOT_KEYS = 1000  # The most that a report lists.
_COUNTS_TRIED = 32  # How many other numbers of partitions are tried.
# Salts are tried up to the number of partitions, or up to these. Few keys need many values each to even out by chance.
_MAX_SALT, _MAX_SALT_FOR_FEW_KEYS = 256, 1024
_REQUIRED_RATIO = 0.9  # A change is advised only if it cuts the largest partition to this share.

logger = logging.getLogger(__name__)


def _is_hash(partitioner: Partitioner) -> bool:
    return not isinstance(partitioner, RangePartitioner | GridPartitioner | PartitionIdPassthrough)


def copy_with_counts(partitioner: Partitioner, counts: list[int]) -> list[Partitioner]:
    """Return the same rule for other counts, where the rule has such a thing."""
    if not _is_hash(partitioner):
        return []
    try:
        state = json.loads(partitioner.to_json())
        return [Partitioner.from_json(json.dumps(state | {"n": n})) for n in counts]
    except (TypeError, ValueError):  # The user's own function, or a count past Flink's maximum.
        return []


def _iter_primes_above(start: int) -> Iterator[int]:
    return (n for n in count(start + 1) if all(n % factor for factor in range(2, isqrt(n) + 1)))


def list_alternatives(partitioner: Partitioner) -> list[Partitioner]:
    """Return other partitioners to measure in the same pass. A prime count shares no factor with a pattern in the keys."""
    return copy_with_counts(partitioner, list(islice(_iter_primes_above(partitioner.num_partitions), 1)))


def find_hot_keys(frequent: FrequentKeys, sizes: Sizes) -> NDArray[np.intp]:
    """Return, largest first, the keys that overfill a partition alone, or stand out and fill a quarter of one."""
    counts, mean = frequent.counts, sizes.mean()
    is_hot = (counts > EVEN * mean) | ((counts >= _HOT_SHARE * mean) & _find_outliers(frequent, sizes))
    return rank_keys(frequent, is_hot & (counts > 1))


def rank_keys(frequent: FrequentKeys, is_chosen: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the positions of the chosen keys, most frequent first, and no more than a report lists."""
    chosen = np.flatnonzero(is_chosen)
    return chosen[np.argsort(-frequent.counts[chosen], kind="stable")][:_MAX_HOT_KEYS]


def _find_outliers(frequent: FrequentKeys, sizes: Sizes) -> NDArray[np.bool_]:
    others = frequent.num_distinct - 1
    return (frequent.counts * others >= _OUTLIER_FACTOR * (sizes.sum() - frequent.counts)) & (others > 0)


def find_cause(frequent: FrequentKeys, ids: NDArray[np.int32], sizes: Sizes) -> Cause | None:
    mean, fullest = sizes.mean(), sizes.argmax()
    if sizes[fullest] <= EVEN * mean:
        return None
    outliers = (ids == fullest) & _find_outliers(frequent, sizes) & (frequent.counts >= _HOT_SHARE * mean)
    if frequent.counts[outliers].sum() >= (sizes[fullest] - mean) / 2:
        return "hot key"
    return "too few keys" if frequent.num_distinct < len(sizes) else "collisions"


def advise(
    partitioner: Partitioner,
    cause: Cause,
    frequent: FrequentKeys,
    ids: NDArray[np.int32],
    sizes: Sizes,
    alternative_sizes: list[Sizes],
) -> Advice | None:
    """Return the best change found. ``alternative_sizes`` holds the partitions' rows under `list_alternatives`."""
    if cause == "hot key":
        without_nulls = _try_without_nulls(frequent, ids, sizes)
        if without_nulls:
            return without_nulls

    def try_changes() -> Iterator[Advice | None]:
        """Go from the least trouble for the user to the most."""
        if cause == "hot key":
            yield _try_salts(partitioner, frequent, ids, sizes, all_keys=False)
        else:
            yield _try_other_counts(partitioner, cause, frequent, sizes, alternative_sizes)
        yield _try_salts(partitioner, frequent, ids, sizes, all_keys=True)

    best, to_beat = None, sizes.max() / sizes.mean()
    for advice in try_changes():
        if advice is None:
            continue
        logger.debug(
            "%r on %d partitions would give an imbalance of %.2f",
            advice,
            advice.num_partitions,
            advice.imbalance,
        )
        if advice.imbalance <= max(_REQUIRED_RATIO * to_beat, EVEN):
            best, to_beat = advice, advice.imbalance
        if to_beat <= EVEN:
            break
    return best


def _try_other_counts(
    partitioner: Partitioner,
    cause: Cause,
    frequent: FrequentKeys,
    sizes: Sizes,
    alternative_sizes: list[Sizes],
) -> Advice | None:
    """Return the first number of partitions that gives an even spread, or else the one that comes closest."""
    if frequent.is_exact:  # The summary is then the whole input, so that any count can be tried.
        start = len(sizes) + 1 if cause == "collisions" else max(frequent.num_distinct, 2)
        others = copy_with_counts(partitioner, list(range(start, start + min(_COUNTS_TRIED, start))))
        alternative_sizes = [
            count_ids(other.assign(frequent.keys), other.num_partitions, frequent.counts) for other in others
        ]
    options = [Advice(other_sizes) for other_sizes in alternative_sizes if other_sizes.max() <= sizes.max()]
    for advice in options:
        if advice.imbalance <= EVEN:
            return advice
    return min(options, key=lambda advice: advice.imbalance, default=None)


def _try_without_nulls(frequent: FrequentKeys, ids: NDArray[np.int32], sizes: Sizes) -> Advice | None:
    """A key with a null in it joins nothing, so its rows need no salt: they can stay out of the shuffle."""
    has_null = frequent.find_keys_with_nulls()
    rest = sizes - count_ids(ids, len(sizes), np.where(has_null, frequent.counts, 0))
    return Advice(rest, without_nulls=True) if rest.max() <= _REQUIRED_RATIO * sizes.max() else None


def _try_salts(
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
    salted = np.arange(len(ids)) if all_keys else find_hot_keys(frequent, sizes)
    unsalted = np.setdiff1d(np.arange(len(counts)), salted)

    def spread(positions: NDArray[np.intp], factor: int) -> Sizes:
        """Return the rows in each partition when these keys are salted with ``factor`` values."""
        rows, salts = np.repeat(positions, factor), np.tile(np.arange(factor, dtype=np.int32), len(positions))
        columns = [*frequent.keys.take(rows).columns, salts]
        try:
            placed = (partitioner if _is_hash(partitioner) else SqlHashPartitioner(n)).assign(*columns)
        except (TypeError, ValueError):  # The rule takes one column, so any good hash must stand in for it.
            placed = SqlHashPartitioner(n).assign(rows, salts)
        return count_ids(placed, n, divide_evenly(counts[rows], factor, salts))

    if not len(salted) or (all_keys and not frequent.is_exact):
        return None
    rest = total - int(counts.sum())
    base = spread(unsalted, 1) + divide_evenly(rest, n, np.arange(n))
    max_salt = max(n, _MAX_SALT_FOR_FEW_KEYS if frequent.num_distinct < n else _MAX_SALT)
    tried, factor = [], 2
    while factor * len(salted) <= MAX_SALTED_KEYS and factor <= min(2 * counts[salted].max() - 1, max_salt):
        tried.append(Advice(base + spread(salted, factor), salt=factor, salt_all_keys=all_keys))
        if tried[-1].imbalance <= EVEN:
            return tried[-1]
        factor *= 2
    lowest = min((advice.imbalance for advice in tried), default=0)
    return next((advice for advice in tried if advice.imbalance <= EVEN * lowest), None)
