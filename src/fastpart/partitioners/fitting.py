"""Even range bounds, from an exact count of all rows.

No sample of a sensible size gives partitions within 1% of each other. So a sample only supplies candidate bounds, some
hundreds for each partition; the rows between each two are counted, and the best cuts are chosen among them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.grouping.balance import cut_runs, least_limit
from fastpart._kernels.rules.sampling import running_totals
from fastpart._runtime.budget import Budget
from fastpart.keys import Types
from fastpart.keys.names import Names
from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.census import census_of

_SAMPLES_PER_PARTITION = 320  # A partition then ends up about 0.3% above the mean.
_LEAST_SAMPLES = 1 << 15
_TALLY_BELOW_STRIDE = 8  # Counting all repeated keys then costs less than a sample and a second pass.


def fit_bounds(
    keys: Any,
    by: Names | None,
    n: int,
    order: str,
    types: Types,
    budget: Budget,
    ranges_of: Callable[[pa.Table], Partitioner],
    *,
    starts_ranges: bool,
) -> Any:
    """Return the greatest key of each range but the last; or, if a bound ``starts_ranges``, the least of each but the first."""
    n = check_count(n, "the number of partitions")
    with census_of(keys, by, order, types, budget, ranges_of) as census:
        if not census.num_rows:
            return census.no_keys()
        stride = max(census.num_rows // max(_SAMPLES_PER_PARTITION * n, _LEAST_SAMPLES), 1)
        has_repeats = False
        while True:
            counts = census.sample(stride, has_repeats)
            if stride == 1:
                break
            # Hot keys use up the sample, so take a denser one until the other partitions have their share of it.
            totals = running_totals(counts)
            share = least_limit(totals, n, 0, totals[-1])
            has_repeats = totals[-1] > 4 * len(counts) and census.can_tally
            if share >= 0.75 * _SAMPLES_PER_PARTITION:
                break
            stride = int(stride * share / _SAMPLES_PER_PARTITION)
            stride = 1 if stride < (_TALLY_BELOW_STRIDE if has_repeats else 2) else stride
        if stride > 1:
            counts = census.count()
            counts = counts if counts[-1] else counts[:-1]
        last_keys = census.candidates(_cut(counts, min(n, len(counts)))[1:-1] - 1)
        return census.find_next_keys(last_keys) if starts_ranges else last_keys


def _cut(counts: NDArray[np.int64], n: int, around_hot_keys: bool = True) -> NDArray[np.int64]:
    totals = running_totals(counts)
    # The least size that the partitions can keep to, but for those that hold one key alone.
    limit = least_limit(totals, n, 0, totals[-1])
    cuts = cut_runs(totals, running_totals(counts, int(limit)), n, limit)
    hot = np.flatnonzero(counts[cuts[:-1]] > limit)
    if around_hot_keys and len(hot):
        # The run before a hot key may end in a small remainder, so even out each run by itself.
        for first, last in zip([0, *(hot + 1)], [*hot, n], strict=True):
            if last - first > 1:
                cuts[first : last + 1] = cuts[first] + _cut(
                    counts[cuts[first] : cuts[last]], last - first, False
                )
    return cuts
