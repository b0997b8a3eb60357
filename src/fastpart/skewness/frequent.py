"""Finds the frequent keys of a stream in bounded memory."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import estimate_bytes
from fastpart._arrow.take import to_mask
from fastpart._kernels.aggregate.combine import group_rows
from fastpart._kernels.rules.sampling import count_ids
from fastpart.hashes import spark_xxhash64
from fastpart.keys import logical_type
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.shuffle.routing import Routing

# Up to this many distinct keys are counted exactly. Past it, a count is short by at most 1 row in this many.
CAPACITY = 1 << 16
_MAX_KEY_BYTES = 16 << 20  # Fewer keys are kept if together they would be larger.
# The k of a k-minimum-values sketch. This many of the lowest fingerprints give the number of distinct keys to about 1%.
_SKETCH_SIZE = 1 << 15
_HASHED_AS_THEY_ARE = (pa.int32(), pa.int64(), pa.string())


@dataclass(frozen=True)
class Tally:
    """One batch's summary: at most `CAPACITY` of its keys, and how often each comes."""

    keys: pa.Table
    rows: NDArray[np.int64]  # Where in ``keys`` each fingerprint's key is.
    fingerprints: NDArray[np.int64]
    counts: NDArray[np.int64]
    cutoff: int  # The greatest count among the keys that were left out, or 0.
    smallest: NDArray[np.int64]  # The lowest fingerprints of all its keys.

    @classmethod
    def of(cls, keys: pa.Table) -> "Tally":
        # Hashing several values themselves would confuse (1, null) with (null, 1).
        is_one_value = keys.num_columns == 1 and logical_type(keys.schema.types[0]) in _HASHED_AS_THEY_ARE
        fingerprints = spark_xxhash64(
            keys if is_one_value else make_sort_keys(*keys.columns, comparable="across_tables")
        )
        # By their top byte, so that each hash table fits the cache and the lowest fingerprints come first.
        routing = Routing((fingerprints >> 56).astype(np.int32) + 128, 256)
        fingerprints = routing.move_numpy(fingerprints)
        groups, firsts = group_rows(fingerprints.view(np.uint64), routing.bounds)
        fingerprints, counts = fingerprints[firsts], count_ids(groups, len(firsts))
        ends = firsts.searchsorted(routing.bounds)
        smallest = fingerprints[: ends[ends.searchsorted(min(_SKETCH_SIZE, len(fingerprints)))]]
        cutoff = _find_cutoff(counts)
        kept = np.flatnonzero(counts > cutoff)
        return cls(
            keys=keys,
            rows=routing.order[firsts[kept]],
            fingerprints=fingerprints[kept],
            counts=counts[kept],
            cutoff=cutoff,
            smallest=smallest,
        )


def _find_cutoff(counts: NDArray[np.int64], capacity: int = CAPACITY) -> int:
    """Return the least count that no more than ``capacity`` of these exceed."""
    return int(np.partition(counts, -capacity - 1)[-capacity - 1]) if len(counts) > capacity else 0


class FrequentKeys:
    """A Misra-Gries summary over 64-bit fingerprints, with the key that each stands for.

    It holds at most `CAPACITY` keys with their counts, and a sketch of the number of distinct keys. It is for one
    thread, and is of no use after a failed `add`.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.keys = schema.empty_table()
        self.counts = np.empty(0, np.int64)  # Rows seen since each key was taken in.
        self.is_exact = True
        self._fingerprints = np.empty(0, np.int64)
        self._credits = np.empty(0, np.int64)  # The counts, less what each eviction took from all keys.
        self._smallest = np.empty(0, np.int64)

    @property
    def num_distinct(self) -> int:
        if self.is_exact:
            return len(self.counts)
        if len(self._smallest) < _SKETCH_SIZE:
            return len(self._smallest)
        covered = (int(self._smallest[-1]) + 2**63) / 2**64
        return round((len(self._smallest) - 1) / covered)

    def find_keys_with_nulls(self) -> NDArray[np.bool_]:
        """Return whether each key has a null in any of its columns. A join matches no such key."""
        return np.logical_or.reduce([to_mask(column.is_null()) for column in self.keys.columns])

    def add(self, tally: Tally) -> None:
        self._add_to_sketch(tally.smallest)
        num_known = len(self._fingerprints)
        fingerprints = np.concatenate([self._fingerprints, tally.fingerprints])
        groups, firsts = group_rows(fingerprints.view(np.uint64), [0, len(fingerprints)])
        counts, credits = np.zeros((2, len(firsts)), np.int64)
        counts[:num_known], credits[:num_known] = self.counts, self._credits
        counts[groups[num_known:]] += tally.counts
        credits[groups[num_known:]] += tally.counts - tally.cutoff
        key_bytes = max(estimate_bytes(keys) // max(len(keys), 1) for keys in (self.keys, tally.keys))
        cutoff = _find_cutoff(credits, min(CAPACITY, _MAX_KEY_BYTES // max(key_bytes, 1) + 1))
        if cutoff or tally.cutoff:
            self.is_exact = False
        kept = np.flatnonzero(credits > cutoff)
        self._fingerprints = fingerprints[firsts[kept]]
        self.counts = counts[kept]
        self._credits = credits[kept] - cutoff
        old, new = kept[kept < num_known], firsts[kept[kept >= num_known]] - num_known
        if len(old) < num_known:
            self.keys = self.keys.take(old)
        if len(new):
            self.keys = pa.concat_tables([self.keys, tally.keys.take(tally.rows[new])]).combine_chunks()

    def _add_to_sketch(self, fingerprints: NDArray[np.int64]) -> None:
        if len(self._smallest) == _SKETCH_SIZE:
            fingerprints = fingerprints[fingerprints < self._smallest[-1]]
        merged = np.sort(np.concatenate([self._smallest, fingerprints]))
        is_first = np.concatenate([[True], merged[1:] != merged[:-1]])
        self._smallest = merged[is_first][:_SKETCH_SIZE]
