"""Estimates how often a stream's rows are identical, since a salt that is a hash of the row cannot separate those."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import take_table
from fastpart.hashes import spark_xxhash64

_SAMPLED_ROWS = 8192
# Leaving a column out can only make rows look more alike, which is the safe side.
_COMPARED_COLUMNS = 32


class IdenticalRows:
    """The hashes of a uniform random sample of the rows. The sampling rate halves whenever there are too many."""

    def __init__(self) -> None:
        self._hashes = np.empty(0, np.int64)
        self._rate, self._num_rows = 1.0, 0
        self._random = np.random.default_rng(0)

    def add_each(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Yield the batches, and sample them on the way."""
        for batch in batches:
            self._add(batch)
            yield batch

    def _add(self, batch: pa.RecordBatch) -> None:
        self._num_rows += len(batch)
        while self._num_rows * self._rate > _SAMPLED_ROWS:
            self._rate /= 2
            self._hashes = self._hashes[self._random.random(len(self._hashes)) < 0.5]
        rows = self._random.choice(len(batch), self._random.binomial(len(batch), self._rate), replace=False)
        if not len(rows):
            return
        compared = pa.Table.from_batches([batch]).select(range(min(batch.num_columns, _COMPARED_COLUMNS)))
        hashes = np.zeros(len(rows), np.int64)
        for column in take_table(compared, rows).columns:
            with suppress(TypeError, ValueError):  # Spark has no hash for a map, for example.
                hashes = hashes * 31 + spark_xxhash64(column)
        self._hashes = np.concatenate([self._hashes, hashes])

    def estimate_match_chance(self) -> float:
        """Return the chance that two random draws give identical rows. It is 1 / rows if all rows differ."""
        _, counts = np.unique(self._hashes, return_counts=True)
        pairs = len(self._hashes) * (len(self._hashes) - 1)
        return float((counts * (counts - 1)).sum() / max(pairs, 1) + 1 / max(self._num_rows, 1))
