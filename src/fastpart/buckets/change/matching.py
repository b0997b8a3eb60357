"""The task of an upsert: matches one bucket's source rows to its stored rows, and writes the source rows that apply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, as_table, cast_rows, estimate_bytes, merge_small_tables
from fastpart._arrow.take import RowIndices, take_table, to_mask
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart.buckets.change.applying import RowChanges, SearchResult
from fastpart.buckets.change.feed import DELETES, Feed
from fastpart.buckets.change.search import SearchedFile, StoredRows, read_stored_rows
from fastpart.io.scan.pruning import KeyFilter
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.keys.types import plain_type
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.sorted_writes import SortingWriter
from fastpart.lineage.operators.key_filters import KeySet

_COPIES_OF_SLICE = 3  # Its rows, the hash table of their keys, and the rows that are written.
_MIN_PROBE_ROWS = 1 << 17


@dataclass(frozen=True)
class UpsertTask:
    """It pickles. It takes one partition of the source, sorted by `Feed.order`, in slices that fit its budget.

    For each slice it reads the ``on`` columns of the row groups that can match. So it holds one slice, and one bit for
    each stored row of the files that have a match.

    Attributes:
        is_by_bucket: Whether a partition is one bucket. If not, there is only one, and it searches all the files.
    """

    feed: Feed
    table: BucketedFiles
    is_by_bucket: bool
    new_rows: SortingWriter
    budget: Budget

    def __call__(self, partition: int, batches: Iterable[pa.RecordBatch]) -> SearchResult | None:
        """Return None if the partition has no source rows."""
        buckets = [partition] if self.is_by_bucket else range(len(self.table.buckets))
        files = [
            SearchedFile(fragment, bucket) for bucket in buckets for fragment in self.table.buckets[bucket]
        ]
        outcomes: list[_Outcome] = []

        def rows_to_write() -> Batches:
            for source in self._read_slices(batches):
                outcome, is_written = self._apply(source, files)
                outcomes.append(outcome)
                rows = source if is_written.all() else take_table(source, np.flatnonzero(is_written))
                yield from rows.select(range(self.new_rows.num_columns)).to_batches()

        if self.is_by_bucket:
            new_files = self.new_rows.write_partition(
                partition, rows_to_write(), self.feed.order, self.budget
            )
        else:
            new_files = self.new_rows.write(rows_to_write(), self.budget)
        if not outcomes:
            return None
        with_matches = [file for file in files if file.num_marked]
        updated = sum(outcome.updated for outcome in outcomes)
        counts = RowChanges(
            inserted=sum(outcome.inserted for outcome in outcomes),
            updated=updated,
            deleted=sum(file.num_marked for file in with_matches) - updated,
        )
        return SearchResult(counts, [file.to_removal() for file in with_matches], new_files)

    def _read_slices(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        tables = merge_small_tables(
            (batch for batch in batches if len(batch)), self.budget.spill_threshold_bytes
        )
        winners = (table for table in self.feed.keep_winners(tables) if len(table))
        # `keep_winners` holds back a last row, which must not cost a search of its own.
        with Reservation() as memory:
            for table in merge_small_tables(winners, self.budget.spill_threshold_bytes * 3 // 2):
                memory.reserve(_COPIES_OF_SLICE * estimate_bytes(table))
                yield table

    def _apply(self, source: pa.Table, files: list[SearchedFile]) -> tuple["_Outcome", NDArray[np.bool_]]:
        """Mark the stored rows that these source rows replace or delete, and tell which source rows are to be written."""
        matches = list(self._find_matches(source, files))
        has_match, is_outdated = np.zeros((2, len(source)), np.bool_)
        for match in matches:
            has_match[match.source_rows] = True
            is_outdated[match.source_rows[match.is_stored_newer]] = True
        for match in matches:
            match.file.mark(match.positions[~is_outdated[match.source_rows]])
        is_written = ~is_outdated & ~to_mask(source[DELETES])
        return _Outcome(
            inserted=int((is_written & ~has_match).sum()), updated=int((is_written & has_match).sum())
        ), is_written

    def _find_matches(self, source: pa.Table, files: list[SearchedFile]) -> Iterator["_Match"]:
        on, latest = self.feed.on, self.feed.stored_latest
        source_keys = cast_rows(
            source.select(on), pa.schema([(name, plain_type(source[name].type)) for name in on])
        )
        columns = list(dict.fromkeys([*on, latest] if latest else on))
        stored = read_stored_rows(
            files, columns, [KeyFilter.of(source_keys)], self.table.bucket_spec, self.budget
        )
        wanted = KeySet(source_keys)
        # Each probe builds a hash table of the source's keys, so it should try at least as many stored rows.
        for parts in _group_by_rows(stored, max(len(source), _MIN_PROBE_ROWS)):
            source_rows = wanted.find_rows([part.rows for part in parts])
            start = 0
            for part in parts:
                own_source_rows = source_rows[start : start + len(part.rows)]
                start += len(part.rows)
                found = np.flatnonzero(own_source_rows >= 0)
                if len(found):
                    matched = own_source_rows[found].astype(np.int64)
                    yield _Match(
                        part.file,
                        part.positions[found],
                        matched,
                        _mark_stored_newer(as_table(part.rows), found, source, matched, latest),
                    )


class _Outcome(NamedTuple):
    inserted: int
    updated: int


class _Match(NamedTuple):
    """Stored rows of one file, each with the source row that has its ``on`` values."""

    file: SearchedFile
    positions: RowIndices
    source_rows: RowIndices
    is_stored_newer: NDArray[np.bool_]


def _group_by_rows(parts: Iterable[StoredRows], min_rows: int) -> Iterator[list[StoredRows]]:
    group, num_rows = [], 0
    for part in parts:
        group.append(part)
        num_rows += len(part.rows)
        if num_rows >= min_rows:
            yield group
            group, num_rows = [], 0
    if group:
        yield group


def _mark_stored_newer(
    stored: pa.Table, stored_rows: RowIndices, source: pa.Table, source_rows: RowIndices, latest: str | None
) -> NDArray[np.bool_]:
    """The source wins a tie. It also beats a stored null, which sorts first."""
    if latest is None:
        return np.zeros(len(stored_rows), np.bool_)
    stored_values = make_sort_keys(
        take_table(stored.select([latest]), stored_rows), comparable="across_tables"
    )
    source_values = make_sort_keys(
        take_table(source.select([latest]), source_rows), comparable="across_tables"
    )
    return to_mask(pc.greater(stored_values, source_values))
