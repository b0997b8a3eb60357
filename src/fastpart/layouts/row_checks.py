"""Checks that a file's rows are in the bucket and the order that its table claims.

Scans and `verify_buckets` use the same `RowChecker`, for every kind of table. A scan stops at the first fault.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches
from fastpart._arrow.take import to_mask
from fastpart._kernels.core.memory import pooled
from fastpart.errors import BrokenTableError
from fastpart.io.storage.location import Location
from fastpart.keys import Types
from fastpart.keys.names import SortColumn
from fastpart.partitioners import Partitioner
from fastpart.shuffle.ordering import plan_table_sort


class PlacementClaim(Protocol):
    """Says which rows may be in one file."""

    def mark_misplaced(self, batch: pa.RecordBatch) -> NDArray[np.bool_]: ...

    def explain_misplaced(self, row: pa.RecordBatch) -> str:
        """Complete the sentence "row 7 ...", given that one row."""


@dataclass(frozen=True)
class InBucket:
    """The claim that all keys belong in one bucket. Iceberg's file of null keys has the bucket -1."""

    partitioner: Partitioner
    keys: Sequence[str]
    types: Types
    bucket: int

    def mark_misplaced(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        return self.assign(batch) != self.bucket

    def explain_misplaced(self, row: pa.RecordBatch) -> str:
        return f"belongs in bucket {self.assign(row)[0]}"

    def assign(self, batch: pa.RecordBatch) -> NDArray[np.int32]:
        return self.partitioner.assign(
            batch.select(self.keys), types=self.types, out=pooled(len(batch), np.int32)
        )


class OrderClaim(NamedTuple):
    """Says how one file's rows are sorted.

    Attributes:
        compute_columns: Returns the sort columns of a batch, if they are not among the batch's own.
    """

    columns: Sequence[SortColumn]
    compute_columns: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None


class RowChecker:
    """Takes one file's batches in order, and keeps count of what contradicts the claims. It holds only the last row.

    Attributes:
        first_misplaced, first_unsorted: A sentence about the first row that breaks each claim, or None.
    """

    def __init__(self, placement: PlacementClaim | None = None, order: OrderClaim | None = None) -> None:
        self._placement = placement
        self._order = order if order and order.columns else None
        self._last_row: pa.RecordBatch | None = None
        self.num_rows = 0
        self.num_misplaced = 0
        self.first_misplaced: str | None = None
        self.first_unsorted: str | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        if self._placement:
            self._check_placement(batch, self._placement)
        if self._order and self.first_unsorted is None:
            self._check_order(batch, self._order)
        self.num_rows += batch.num_rows

    def _check_placement(self, batch: pa.RecordBatch, placement: PlacementClaim) -> None:
        is_misplaced = placement.mark_misplaced(batch)
        count = int(np.count_nonzero(is_misplaced))
        if count and not self.num_misplaced:
            row = int(is_misplaced.argmax())
            self.first_misplaced = (
                f"row {self.num_rows + row} {placement.explain_misplaced(batch.slice(row, 1))}"
            )
        self.num_misplaced += count

    def _check_order(self, batch: pa.RecordBatch, order: OrderClaim) -> None:
        names = [column.name for column in order.columns]
        keys = order.compute_columns(batch) if order.compute_columns else batch.select(names)
        row = None
        if self._last_row is not None:
            across_batches = pa.Table.from_batches([self._last_row, keys.slice(0, 1)])
            if _find_first_unsorted(across_batches, order.columns) is not None:
                row = 0
        if row is None:
            row = _find_first_unsorted(keys, order.columns)
        if row is not None:
            self.first_unsorted = f"row {self.num_rows + row} breaks the order by {', '.join(names)}"
        self._last_row = keys.slice(keys.num_rows - 1)


def _find_first_unsorted(rows: pa.RecordBatch | pa.Table, columns: Sequence[SortColumn]) -> int | None:
    """Return the first row that Spark would sort before the row above it."""
    is_unsorted = _mark_unsorted(rows, columns)
    return int(is_unsorted.argmax()) + 1 if is_unsorted.any() else None


def _mark_unsorted(rows: pa.RecordBatch | pa.Table, columns: Sequence[SortColumn]) -> NDArray[np.bool_]:
    """Tell for each row but the last whether Spark would sort the next row before it."""
    is_unsorted = None
    # From the least significant key to the most: each key decides a pair of rows unless they are tied in it.
    for sort_pass in reversed(plan_table_sort(rows, columns, allow_signed=True)):
        earlier, later = sort_pass.keys[:-1], sort_pass.keys[1:]
        if sort_pass.descending:
            earlier, later = later, earlier
        if is_unsorted is None:
            is_unsorted = _is_less(later, earlier)
        else:
            is_unsorted = _is_less(later, earlier) | (is_unsorted & ~_is_less(earlier, later))
    assert is_unsorted is not None
    return is_unsorted


def _is_less(left: Any, right: Any) -> NDArray[np.bool_]:
    return left < right if isinstance(left, np.ndarray) else to_mask(pc.less(left, right))


@dataclass(frozen=True)
class BucketSpec:
    """What a table claims of each of its files, and what plans rely on to skip a shuffle or a sort.

    Attributes:
        partitioner, keys, types: What gives each row its bucket.
        order: The columns by which each file ascends.
    """

    partitioner: Partitioner
    keys: tuple[str, ...]
    order: tuple[str, ...]
    types: Any = None

    def within(self, names: Sequence[str]) -> "BucketSpec":
        """Return as much of the claim as these columns can show. What is not read is not relied on."""
        keys = self.keys if set(self.keys).issubset(names) else ()
        return replace(self, keys=keys, order=tuple(takewhile(lambda name: name in names, self.order)))

    def checked(self, batches: Iterable[pa.RecordBatch], file: Location, bucket: int) -> Batches:
        """Yield one file's batches, and raise `BrokenTableError` for a misplaced or unsorted row."""
        count = self.partitioner.num_partitions
        placement = self._claim_bucket(bucket)
        checker = RowChecker(placement if self.keys else None, OrderClaim(list(map(SortColumn, self.order))))
        advice = "`fastpart verify` checks the whole table, and may tell why"
        for batch in batches:
            checker.add(batch)
            # A scan may have skipped row groups, so the checker's row numbers are not the file's.
            if checker.num_misplaced:
                row = batch.slice(int(placement.mark_misplaced(batch).argmax()), 1)
                finding = f"holds a key of bucket {placement.assign(row)[0]}"
                raise BrokenTableError(f"{file} is bucket {bucket} of {count}, but {finding}; {advice}")
            if checker.first_unsorted:
                raise BrokenTableError(f"{file} is not sorted by {', '.join(self.order)}; {advice}")
            yield batch

    def checked_together(
        self, batch: pa.RecordBatch, files: Sequence[Location], row_counts: Sequence[int], bucket: int
    ) -> Batches:
        """Do what `checked` does for a batch that holds several whole files, each of at least one row."""
        stops = list(accumulate(row_counts))
        if not self._is_true_of(batch, stops, bucket):  # Only a check of each file can name the one at fault.
            for file, num_rows, stop in zip(files, row_counts, stops, strict=True):
                list(self.checked([batch.slice(stop - num_rows, num_rows)], file, bucket))
        yield batch

    def _is_true_of(self, batch: pa.RecordBatch, file_stops: list[int], bucket: int) -> bool:
        if self.keys and self._claim_bucket(bucket).mark_misplaced(batch).any():
            return False
        if not self.order:
            return True
        is_unsorted = _mark_unsorted(batch, list(map(SortColumn, self.order)))
        between_files = is_unsorted[[stop - 1 for stop in file_stops[:-1]]]
        return bool(np.count_nonzero(is_unsorted) == np.count_nonzero(between_files))

    def _claim_bucket(self, bucket: int) -> InBucket:
        is_numbered = bucket < self.partitioner.num_partitions
        return InBucket(self.partitioner, self.keys, self.types, bucket if is_numbered else -1)
