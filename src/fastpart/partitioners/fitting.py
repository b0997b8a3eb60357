"""Even range bounds, from an exact count of all rows.

No sample of a sensible size gives partitions within 1% of each other. So a sample only supplies candidate bounds, some
hundreds for each partition; the rows between each two are counted, and the best cuts are chosen among them.
"""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.grouping.balance import cut_runs, least_limit
from fastpart._kernels.rules.sampling import running_totals
from fastpart._runtime.budget import Budget
from fastpart.keys import Types
from fastpart.keys.names import Names
from fastpart.partitioners.key_counts import BuildRanges, KeyCounter, open_key_counter

logger = logging.getLogger(__name__)

_SAMPLES_PER_PARTITION = 320  # A partition then ends up about 0.3% above the mean.
_MIN_SAMPLES = 1 << 15  # A sample of this size is cheap, even for a few partitions.
_MIN_SAMPLE_SHARE = 0.75  # A sample is drawn again if a partition gets less than this share of its samples.
_MANY_REPEATS = (
    4  # With more draws than this for each distinct key, repeats are counted before they are sorted.
)
# Below these strides, taking every row costs less than a sample and a second pass.
_MIN_STRIDE = 2
_MIN_STRIDE_WITH_REPEATS = 8


def fit_bounds(
    keys: Any,
    by: Names | None,
    n: int,
    order: str,
    types: Types,
    budget: Budget,
    build_ranges: BuildRanges,
    *,
    starts_ranges: bool,
) -> Any:
    """Return the bounds of up to ``n`` even ranges.

    Each bound is the greatest key of the range below it, or with ``starts_ranges`` the least key of the range above it.
    """
    n = check_count(n, "the number of partitions")
    with open_key_counter(keys, by, order, types, budget, build_ranges) as counter:
        if not counter.num_rows:
            return counter.get_empty_bounds()
        counts = _count_candidates(counter, n)
        num_ranges = min(n, len(counts))
        logger.debug(
            "fitting %d ranges (%d requested) to %d rows, from %d candidate bounds",
            num_ranges,
            n,
            counter.num_rows,
            len(counts),
        )
        cuts = _choose_cuts(counts, num_ranges)
        last_keys = counter.take_candidates(cuts[1:-1] - 1)
        return counter.find_next_keys(last_keys) if starts_ranges else last_keys


def _count_candidates(counter: KeyCounter, n: int) -> NDArray[np.int64]:
    """Sample enough candidate bounds for ``n`` ranges, and return the exact number of rows that each one adds."""
    sample_size = max(_SAMPLES_PER_PARTITION * n, _MIN_SAMPLES)
    stride = max(counter.num_rows // sample_size, 1)
    has_repeats = False
    while True:
        counts = counter.sample(stride, has_repeats)
        logger.debug("sampled 1 row in %d, and found %d distinct keys", stride, len(counts))
        if stride == 1:  # Every row was drawn, so these counts are exact.
            return counts
        totals = running_totals(counts)
        num_drawn = totals[-1]
        samples_per_range = least_limit(totals, n, 0, num_drawn)
        if samples_per_range >= _MIN_SAMPLE_SHARE * _SAMPLES_PER_PARTITION:
            break
        # Hot keys used up the sample, so take a denser one until the other partitions have their share of it.
        has_repeats = num_drawn > _MANY_REPEATS * len(counts) and counter.can_tally
        stride = int(stride * samples_per_range / _SAMPLES_PER_PARTITION)
        if stride < (_MIN_STRIDE_WITH_REPEATS if has_repeats else _MIN_STRIDE):
            stride = 1
    counts = counter.count()
    has_rows_above_candidates = counts[-1] > 0
    return counts if has_rows_above_candidates else counts[:-1]


def _choose_cuts(counts: NDArray[np.int64], n: int, *, around_hot_keys: bool = True) -> NDArray[np.int64]:
    """Return the ``n + 1`` positions in ``counts`` at which ``n`` even ranges begin and end."""
    totals = running_totals(counts)
    # The least size that every range can keep to, except for those that hold a single hot key.
    limit = least_limit(totals, n, 0, totals[-1])
    cuts = cut_runs(totals, running_totals(counts, int(limit)), n, limit)
    hot_ranges = np.flatnonzero(counts[cuts[:-1]] > limit)
    if around_hot_keys and len(hot_ranges):
        # The ranges before a hot key may end in a small remainder, so even out those between each two hot keys.
        for first, stop in zip([0, *(hot_ranges + 1)], [*hot_ranges, n], strict=True):
            if stop - first > 1:
                between = counts[cuts[first] : cuts[stop]]
                cuts[first : stop + 1] = cuts[first] + _choose_cuts(
                    between, stop - first, around_hot_keys=False
                )
    return cuts
