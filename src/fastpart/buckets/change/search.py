"""Reads the key columns of a table's files, and notes the positions of the rows that must go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.row_sets import RowSet, drop_rows
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart.io.formats.access import make_changed_error
from fastpart.io.scan.fragments import Fragment, plan_prefetch
from fastpart.io.scan.pruning import RowFilter, prune_files, prune_row_groups
from fastpart.io.scan.reading import FragmentReader
from fastpart.io.storage.store import Stamp
from fastpart.layouts.changing import RowsToRemove
from fastpart.layouts.row_checks import BucketSpec

# Reading the key columns of such a file is quicker than choosing its row groups.
_MAX_SMALL_FILE_BYTES = 512 << 10


class SearchedFile:
    """One of a table's files, and the rows of it that have been marked to go.

    Its stamp is taken no later than its first rows are read. So if it is replaced meanwhile, the commit will notice.
    """

    def __init__(self, fragment: Fragment, bucket: int) -> None:
        self.listed, self.bucket = fragment, bucket
        self._opened: Fragment | None = None
        self._stamp: Stamp | None = None
        self._num_rows = 0
        self._already_deleted: RowSet | None = None
        self._marked: RowSet | None = None

    @property
    def is_small(self) -> bool:
        listed = self.listed
        return (
            listed.size <= _MAX_SMALL_FILE_BYTES and listed.can_be_held_open and not listed.has_deleted_rows
        )

    def take_stamp(self) -> None:
        if self._stamp is None:
            file = self.listed.file
            self._stamp = file.store.stamp_file(file.path)
            if self._stamp is None:
                raise make_changed_error(file)

    def number_all_rows(self, batch: pa.RecordBatch) -> "StoredRows":
        """Give positions to a batch that holds the whole file."""
        self._num_rows = len(batch)
        return StoredRows(self, batch, np.arange(len(batch)))

    def prune(self, filters: Sequence[RowFilter]) -> list[Fragment]:
        """Return its runs of row groups that can hold wanted rows."""
        if self._opened is None:
            opened = self.listed.open(keeps_footer=True)
            self._opened, self._already_deleted = opened.with_deleted_rows(), opened.read_deleted_rows()
            self._stamp, self._num_rows = self._stamp or opened.metadata.stamp, opened.num_rows or 0
        return prune_row_groups(self._opened, filters)

    def drop_deleted(self, batch: pa.RecordBatch, start: int) -> Iterator["StoredRows"]:
        """Give the batch that begins at ``start`` its positions, and leave out the rows that delete files have removed."""
        positions = np.arange(start, start + len(batch))
        if self._already_deleted is None:
            yield StoredRows(self, batch, positions)
            return
        positions = positions[~self._already_deleted.mark(start, len(batch))]
        for live in drop_rows([batch], self._already_deleted, start):
            yield StoredRows(self, live, positions[: len(live)])
            positions = positions[len(live) :]

    def mark(self, positions: RowIndices) -> None:
        if len(positions):
            if self._marked is None:
                self._marked = RowSet(self._num_rows)
            self._marked.add(positions)

    @property
    def num_marked(self) -> int:
        return 0 if self._marked is None else len(self._marked)

    def to_removal(self) -> RowsToRemove:
        assert self._marked is not None and self._stamp is not None
        positions = RowSet(self._marked.num_rows)
        positions.update(self._marked)
        if self._already_deleted is not None:
            positions.update(self._already_deleted)
        return RowsToRemove(self.listed, self._stamp, positions)


class StoredRows(NamedTuple):
    file: SearchedFile
    rows: pa.RecordBatch
    positions: RowIndices  # Each row's, in its file.


def read_stored_rows(
    files: Sequence[SearchedFile],
    columns: list[str],
    filters: Sequence[RowFilter],
    spec: BucketSpec | None,
    budget: Budget,
) -> Iterator[StoredRows]:
    """Yield these columns of all the row groups that can hold rows of the filters, and check that they are in their bucket."""
    candidates = [
        file
        for file, may_match in zip(files, prune_files([file.listed for file in files], filters), strict=True)
        if may_match
    ]
    claim = spec and replace(spec.within(columns), order=())
    searched = set()
    for bucket, small_files in groupby(
        (file for file in candidates if file.is_small), lambda file: file.bucket
    ):
        for rows in _read_small_files(list(small_files), bucket, columns, claim, budget):
            searched.add(rows.file)
            yield rows
    if others := [file for file in candidates if file not in searched]:
        yield from _read_row_groups(others, columns, filters, claim, budget)


def _read_small_files(
    files: list[SearchedFile], bucket: int, columns: list[str], claim: BucketSpec | None, budget: Budget
) -> Iterator[StoredRows]:
    """Yield the whole of each file that can be read together with others, and leave out the rest."""
    for file in files:
        file.take_stamp()
    by_path = {file.listed.file.path: file for file in files}
    reader = FragmentReader(columns, [], budget, meter=None)
    for joined in reader.read_files([[file.listed] for file in files]):
        if joined.row_counts is None:
            continue
        (batch,) = joined.batches
        if claim:
            (batch,) = claim.checked_together(batch, joined.files, joined.row_counts, bucket)
        start = 0
        for location, num_rows in zip(joined.files, joined.row_counts, strict=True):
            yield by_path[location.path].number_all_rows(batch.slice(start, num_rows))
            start += num_rows


def _read_row_groups(
    files: list[SearchedFile],
    columns: list[str],
    filters: Sequence[RowFilter],
    claim: BucketSpec | None,
    budget: Budget,
) -> Iterator[StoredRows]:
    parts_by_file = files[0].listed.file.run_requests(lambda file: file.prune(filters), files)
    owners = [file for file, parts in zip(files, parts_by_file, strict=True) for _ in parts]
    parts = plan_prefetch(
        [part for parts in parts_by_file for part in parts], columns, budget.io_buffer_bytes
    )
    for file, part in zip(owners, parts, strict=True):
        batches, start = part.batches(columns, budget=budget), part.first_row
        for batch in claim.checked(batches, part.file, file.bucket) if claim else batches:
            yield from file.drop_deleted(batch, start)
            start += len(batch)
