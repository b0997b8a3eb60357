"""Recommends a bucket count from the size that the rows would have as a bucketed Parquet table.

The count is not known until all rows are read. So the pass counts bytes in many fine partitions, called slots here.
A bucket is a hash modulo the count, so the buckets of any count that divides `NUM_SLOTS` are sums of slots. Writing a
sample of the rows as a real table then tells how far they compress.
"""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastpart._arrow.take import take_table
from fastpart._runtime.budget import Budget
from fastpart.layouts.folder.layout import MAX_BUCKETS
from fastpart.layouts.folder.registry import LAYOUTS
from fastpart.partitioners import HivePartitioner, IcebergPartitioner, Partitioner, SqlHashPartitioner
from fastpart.skewness.counting import Sizes
from fastpart.skewness.sample import SampledRows

NUM_SLOTS = 720_720  # It has 240 divisors, among them every number up to 16.
MIN_TARGET_BYTES = 16 << 10  # A smaller Parquet file is mostly its footer.
SAMPLE_BYTES = 16 << 20
_TABLE_SCHEMES = (*LAYOUTS, "iceberg")
_MAX_GROWTH = 4  # Skew may raise the count to this many times what an even spread needs.
# If no count meets the target, the least is taken whose largest bucket is this near the best.
_NEARLY_BEST = 1.1
# A slot with this share of the bytes is compressed apart from the rest, since one key's rows are often much alike.
_HEAVY_SHARE = 0.02
_MIN_HEAVY_BYTES = 64 << 10  # For a smaller slot, the footer of its own file would distort the estimate.
_MAX_ROUNDS = 3  # Of writing the sample, since smaller files compress less and so call for more buckets.

logger = logging.getLogger(__name__)


class BucketEstimate(NamedTuple):
    bucket_bytes: NDArray[np.float64]  # The stored size of each bucket at the recommended count.
    oversized_slots: NDArray[np.intp]  # Those that exceed the target alone.


def check_bucket_rule(partitioner: Partitioner) -> None:
    if not isinstance(partitioner, SqlHashPartitioner | HivePartitioner | IcebergPartitioner):
        raise _wrong_scheme(type(partitioner).__name__)


def check_bucket_scheme(name: str) -> None:
    if name not in _TABLE_SCHEMES:
        raise _wrong_scheme(repr(name))


def _wrong_scheme(given: str) -> ValueError:
    return ValueError(
        f"target_size= recommends a table's bucket count, so the scheme must be one of {', '.join(_TABLE_SCHEMES)}; "
        f"got {given}"
    )


def _choose_write_options(rule: Partitioner) -> dict[str, Any]:
    """Return the options under which a folder's files are encoded as those of the rule's own tables are by default."""
    if isinstance(rule, IcebergPartitioner):
        return {"compression": "zstd", "delta_encoding": False}
    return {"scheme": f"hive-v{rule.version}"} if isinstance(rule, HivePartitioner) else {}


def fold_slots(slots: NDArray[Any], num_buckets: int) -> NDArray[Any]:
    """Return each bucket's total, for a count that divides `NUM_SLOTS`."""
    return slots.reshape(-1, num_buckets).sum(axis=0)


@dataclass(frozen=True)
class BucketSizer:
    """Estimates stored sizes by writing parts of a sample as tables in a temporary folder."""

    sample: SampledRows
    by: list[str]
    target_bytes: int
    budget: Budget

    def estimate(
        self, rule: Partitioner, slot_bytes: Sizes, sample_slots: NDArray[np.int32]
    ) -> BucketEstimate:
        """Choose the count, given each slot's size as Arrow data and the slot of each row of the sample."""
        stored = np.zeros(NUM_SLOTS)
        is_heavy = slot_bytes > max(_HEAVY_SHARE * slot_bytes.sum(), _MIN_HEAVY_BYTES)
        heavy = np.intersect1d(np.flatnonzero(is_heavy), sample_slots)
        for slot in heavy:
            stored[slot] = slot_bytes[slot] * self._measure_ratio(sample_slots == slot, rule, 1)
        is_light, light_bytes = ~np.isin(sample_slots, heavy), slot_bytes.copy()
        light_bytes[heavy] = 0
        sampled_share = self.sample.row_bytes[is_light].sum() / max(light_bytes.sum(), 1)
        num_files = 1
        for _ in range(_MAX_ROUNDS):
            slots = stored + light_bytes * self._measure_ratio(is_light, rule, num_files)
            count = _choose_count(slots, self.target_bytes)
            logger.debug(
                "with the sample in %d files, %d buckets hold %d bytes", num_files, count, slots.sum()
            )
            # As many files as make each about as large as a real bucket.
            previous, num_files = num_files, min(max(round(count * sampled_share), 1), count)
            if num_files == previous:
                break
        return BucketEstimate(fold_slots(slots, count), np.flatnonzero(slots > self.target_bytes))

    def _measure_ratio(self, is_chosen: NDArray[np.bool_], rule: Partitioner, num_files: int) -> float:
        """Return the stored size of some of the sample's rows over their size as Arrow data."""
        from fastpart.buckets.write import write_buckets

        arrow_bytes = self.sample.row_bytes[is_chosen].sum()
        if not arrow_bytes:
            return 1.0
        rows = take_table(self.sample.rows, np.flatnonzero(is_chosen))
        with TemporaryDirectory(prefix="fastpart-", dir=self.budget.spill_dir) as folder:
            table = write_buckets(
                rows, Path(folder, "sample"), self.by, num_files, **_choose_write_options(rule)
            )
        return float(table.size / arrow_bytes)


def _choose_count(slots: NDArray[np.float64], target_bytes: int) -> int:
    """Return the least count that keeps every bucket within the target, not counting one oversized slot in each."""
    oversized = np.flatnonzero(slots > target_bytes)

    def measure_largest(count: int) -> float:
        unavoidable = np.zeros(count)
        np.maximum.at(unavoidable, oversized % count, slots[oversized])
        return float((fold_slots(slots, count) - unavoidable).max())

    numbers = np.arange(1, MAX_BUCKETS + 1)
    divisors = numbers[NUM_SLOTS % numbers == 0].tolist()
    fewest = min(max(math.ceil(np.minimum(slots, target_bytes).sum() / target_bytes), 1), divisors[-1])
    largest_by_count = {}
    for count in divisors:
        if fewest <= count <= _MAX_GROWTH * fewest:
            largest_by_count[count] = measure_largest(count)
            if largest_by_count[count] <= target_bytes:
                return count
    best = min(largest_by_count.values())
    return next(count for count, largest in largest_by_count.items() if largest <= _NEARLY_BEST * best)
