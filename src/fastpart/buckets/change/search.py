"""Reads the key columns of a table's files, and notes the positions of the rows that must go."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.row_sets import RowSet, drop_rows
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart.io.scan.fragments import Fragment, plan_prefetch
from fastpart.io.scan.pruning import RowFilter, prune_files, prune_row_groups
from fastpart.layouts.changing import RowsToRemove
from fastpart.layouts.row_checks import BucketSpec


class SearchedFile:
    """One of a table's files, and the rows of it that have been marked to go. It is opened once, when it is first read."""

    def __init__(self, fragment: Fragment, bucket: int) -> None:
        self.listed, self.bucket = fragment, bucket
        self._opened: Fragment | None = None
        self._already_deleted: RowSet | None = None
        self._marked: RowSet | None = None

    def prune(self, filters: Sequence[RowFilter]) -> list[Fragment]:
        """Return its runs of row groups that can hold wanted rows."""
        if self._opened is None:
            opened = self.listed.open(keeps_footer=True)
            self._opened, self._already_deleted = opened.with_deleted_rows(), opened.read_deleted_rows()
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
        assert self._opened is not None
        if len(positions):
            if self._marked is None:
                self._marked = RowSet(self._opened.num_rows or 0)
            self._marked.add(positions)

    @property
    def num_marked(self) -> int:
        return 0 if self._marked is None else len(self._marked)

    def to_removal(self) -> RowsToRemove:
        assert (
            self._marked is not None and self._opened is not None and self._opened.metadata.stamp is not None
        )
        positions = RowSet(self._marked.num_rows)
        positions.update(self._marked)
        if self._already_deleted is not None:
            positions.update(self._already_deleted)
        return RowsToRemove(self.listed, self._opened.metadata.stamp, positions)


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
    if not candidates:
        return
    parts_by_file = candidates[0].listed.file.run_requests(lambda file: file.prune(filters), candidates)
    owners = [file for file, parts in zip(candidates, parts_by_file, strict=True) for _ in parts]
    parts = plan_prefetch(
        [part for parts in parts_by_file for part in parts], columns, budget.io_buffer_bytes
    )
    claim = spec and replace(spec.within(columns), order=())
    for file, part in zip(owners, parts, strict=True):
        batches, start = part.batches(columns, budget=budget), part.first_row
        for batch in claim.checked(batches, part.file, file.bucket) if claim else batches:
            yield from file.drop_deleted(batch, start)
            start += len(batch)
