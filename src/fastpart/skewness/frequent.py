"""Finds the frequent keys of a stream in bounded memory."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastpart.hashes import spark_xxhash64
from fastpart.keys import logical_type, order_keys

# Up to this many distinct keys are counted exactly. Past it, a count is short by at most 1 row in this many.
CAPACITY = 1 << 16
_SMALLEST_KEPT = 1 << 15  # Gives the number of distinct keys to about 1%.
_HASHED_AS_THEY_ARE = (pa.int32(), pa.int64(), pa.string())


@dataclass(frozen=True)
class Tally:
    """One batch's keys, and how often each distinct one comes."""

    keys: pa.Table
    row_prints: NDArray[np.int64]
    prints: NDArray[np.int64]  # Ascending.
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, keys: pa.Table) -> "Tally":
        # Hashing several values themselves would confuse (1, null) with (null, 1).
        is_one_value = keys.num_columns == 1 and logical_type(keys.schema.types[0]) in _HASHED_AS_THEY_ARE
        row_prints = spark_xxhash64(keys if is_one_value else order_keys(*keys.columns, binary=True))
        return cls(keys, row_prints, *np.unique(row_prints, return_counts=True))


class FrequentKeys:
    """A Misra-Gries summary over 64-bit fingerprints, with the key that each stands for."""

    def __init__(self, schema: pa.Schema) -> None:
        self.keys = schema.empty_table()
        self.counts = np.empty(0, np.int64)  # Rows seen since each key was taken in.
        self.is_exact = True
        self._prints = np.empty(0, np.int64)
        self._credits = np.empty(0, np.int64)  # The counts, less what each eviction took from all keys.
        self._smallest = np.empty(0, np.int64)

    @property
    def num_distinct(self) -> int:
        if self.is_exact:
            return len(self.counts)
        covered = (int(self._smallest[-1]) + 2**63) / 2**64
        return max(round((len(self._smallest) - 1) / covered), CAPACITY + 1)

    def add(self, tally: Tally) -> None:
        low = np.sort(np.concatenate([self._smallest, tally.prints[:_SMALLEST_KEPT]]))
        self._smallest = low[np.concatenate([[True], low[1:] != low[:-1]])][:_SMALLEST_KEPT]
        at = np.searchsorted(tally.prints, self._prints).clip(max=len(tally.prints) - 1)
        seen = tally.prints[at] == self._prints
        gained = np.where(seen, tally.counts[at], 0)
        fresh = np.ones(len(tally.prints), bool)
        fresh[at[seen]] = False
        known = len(self._prints)
        prints = np.concatenate([self._prints, tally.prints[fresh]])
        counts = np.concatenate([self.counts + gained, tally.counts[fresh]])
        credits = np.concatenate([self._credits + gained, tally.counts[fresh]])
        if len(credits) > CAPACITY:
            self.is_exact = False
            credits -= np.partition(credits, -CAPACITY - 1)[-CAPACITY - 1]
        kept = np.flatnonzero(credits > 0)
        self._prints, self.counts, self._credits = prints[kept], counts[kept], credits[kept]
        old, new = kept[kept < known], kept[kept >= known]
        if len(old) < known:
            self.keys = self.keys.take(old)
        if len(new):
            rows = np.empty(len(new) + 1, np.int64)  # The last takes the rows of all other keys.
            matches = pc.index_in(pa.array(tally.row_prints), pa.array(prints[new])).fill_null(len(new))
            rows[matches.to_numpy()] = np.arange(len(matches))
            self.keys = pa.concat_tables([self.keys, tally.keys.take(rows[:-1])]).combine_chunks()
