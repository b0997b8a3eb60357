"""Counts rows, bytes and keys under several partitioners in one pass."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import cast_rows, merge_small_tables
from fastpart._runtime.threads import run_each, spare_threads, work_and_fetch
from fastpart.errors import RefusedKeyError
from fastpart.keys.buffers import from_numbers, to_numbers, to_single_array
from fastpart.keys.casts import cast_exactly
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.partitioners import Partitioner
from fastpart.skewness.counting import Sizes, count_ids, estimate_row_bytes
from fastpart.skewness.frequent import FrequentKeys, Tally

# Keys are counted in chunks of up to this size: large enough to hide the cost of merging each one's summary.
_CHUNK_ROWS, _CHUNK_BYTES = 1 << 19, 12 << 20
_MAX_CHUNKS_AT_ONCE = 4  # This bounds the memory, whatever the number of threads.

logger = logging.getLogger(__name__)


class Totals:
    """The running totals under one partitioner.

    Attributes:
        key_schema: The types in which this partitioner reads the keys.
        sizes: The rows in each partition.
        bytes: Their size as Arrow data, or empty unless it ``counts_bytes``.
        moved_rows: The rows that the pass's first partitioner places elsewhere.
    """

    def __init__(self, partitioner: Partitioner, key_schema: pa.Schema, *, counts_bytes: bool = True) -> None:
        self.partitioner, self.key_schema, self.counts_bytes = partitioner, key_schema, counts_bytes
        self.sizes = np.zeros(partitioner.num_partitions, np.int64)
        self.bytes = np.zeros(partitioner.num_partitions if counts_bytes else 0, np.int64)
        self.moved_rows = 0

    def cast_keys(self, keys: pa.Table) -> pa.Table:
        return cast_rows(keys, self.key_schema, cast_exactly)

    def assign(self, keys: pa.Table) -> NDArray[np.int32]:
        return self.partitioner.assign(self.cast_keys(keys))


class _Chunk(NamedTuple):
    rows_before: int
    keys: pa.Table
    row_bytes: NDArray[np.float64]


def _iter_chunks(batches: Iterable[pa.RecordBatch], keys: pa.Schema) -> Iterator[_Chunk]:
    """Keep only the keys, in their plain form, and the size of each row, gathered into large chunks."""

    def keep_keys_and_sizes(batch: pa.RecordBatch) -> pa.RecordBatch:
        key_columns = cast_rows(batch.select(keys.names), keys, cast_exactly)
        return key_columns.append_column("", from_numbers(estimate_row_bytes(batch)))

    rows_before = 0
    parts = map_with_row_offsets(keep_keys_and_sizes, filter(len, batches))
    for table in merge_small_tables(parts, _CHUNK_BYTES, max_rows=_CHUNK_ROWS):
        row_bytes = to_numbers(to_single_array(table.column(len(keys))))
        yield _Chunk(rows_before, table.remove_column(len(keys)), row_bytes)
        rows_before += table.num_rows


class _Counts(NamedTuple):
    """What one chunk adds to one `Totals`."""

    sizes: Sizes
    bytes: Sizes | int
    moved_rows: int


class SkewCounter:
    """One pass, which fills in some `Totals` and finds the frequent keys. After a failure it is of no use."""

    def __init__(self, totals: Sequence[Totals], key_schema: pa.Schema) -> None:
        self._totals = totals
        self.frequent = FrequentKeys(key_schema)
        self.num_rows = 0

    def count_batches(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Count a few chunks side by side while the next are read. They are added in order, whatever the threads."""
        chunks = _iter_chunks(batches, self.frequent.keys.schema)
        chunks_at_once = min(spare_threads(), _MAX_CHUNKS_AT_ONCE)
        rounds = iter(lambda: list(islice(chunks, chunks_at_once)), [])
        next_round = list(islice(rounds, 1))
        while next_round:
            work_and_fetch(self._add_chunks, next_round, rounds)
        logger.debug(
            "counted %d rows, with %s counts of keys",
            self.num_rows,
            "exact" if self.frequent.is_exact else "estimated",
        )

    def _add_chunks(self, chunks: list[_Chunk]) -> None:
        for all_counts, tally in run_each(self._count_chunk, chunks):
            for totals, counts in zip(self._totals, all_counts, strict=True):
                totals.sizes += counts.sizes
                totals.bytes += counts.bytes
                totals.moved_rows += counts.moved_rows
            self.num_rows += tally.keys.num_rows
            self.frequent.add(tally)

    def _count_chunk(self, chunk: _Chunk) -> tuple[list[_Counts], Tally]:
        all_counts, first_ids = [], None
        for totals in self._totals:
            try:
                ids = totals.assign(chunk.keys)
            except RefusedKeyError as error:
                raise error.shifted(chunk.rows_before) from None
            if first_ids is None:
                first_ids = ids
            length = len(totals.sizes)
            all_counts.append(
                _Counts(
                    sizes=count_ids(ids, length),
                    bytes=count_ids(ids, length, chunk.row_bytes) if totals.counts_bytes else 0,
                    moved_rows=int(np.count_nonzero(ids != first_ids)),
                )
            )
        return all_counts, Tally.of(chunk.keys)
