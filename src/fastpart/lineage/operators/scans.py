"""Where a lineage starts: slices of a table, pieces of files, or a stream."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import Batches
from fastpart._arrow.take import take_array
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.grouping import balance
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment, plan_prefetch, select_fields
from fastpart.io.scan.pruning import ExpressionFilter, RowFilter, prune_row_groups
from fastpart.io.scan.source import Source
from fastpart.layouts.row_checks import BucketSpec
from fastpart.lineage.operators.exchange import close_all, merged
from fastpart.shuffle.merging import FAN_IN
from fastpart.shuffle.serializers import ArrowSerializer, align_buffer

_BATCH_ROWS = 1 << 20
# A large Parquet file is cut by its size alone, so that the partitions are the same on every machine.
_LEAST_CUT_BYTES, _MOST_CUT_BYTES, _CUTS = 16 << 20, 128 << 20, 8
_TASK_BYTES, _LEAST_PIECE_BYTES, _TASKS_PER_THREAD = 32 << 20, 4 << 20, 4
_MOST_KEYS = 1 << 16  # That a filter's values may make together.


class Input(Protocol):
    """One partition of a scan. It pickles without the others, and adds its size to ``meter``."""

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches: ...


class Scan(Protocol):
    @property
    def sizes(self) -> NDArray[Any]: ...

    def __getitem__(self, partition: int, /) -> Input: ...


@dataclass(frozen=True)
class Slice:
    """Rows in memory, on their way to a worker or back."""

    rows: pa.Table
    size: int = 0

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches:
        yield from self.rows.to_batches(_BATCH_ROWS)
        if meter:
            meter.add(self.size)

    def __sizeof__(self) -> int:  # Dask spills by this.
        return self.rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice by itself would pickle the whole table's buffers.
        return _load_slice, (
            self.rows.schema,
            list(map(ArrowSerializer().dumps, self.rows.to_batches(_BATCH_ROWS))),
        )


def _load_slice(schema: pa.Schema, data: list[Any]) -> Slice:
    batches = [ArrowSerializer().loads(align_buffer(each), schema) for each in data]
    return Slice(pa.Table.from_batches(batches, schema))


class TableScan:
    """A table cut as ``parallelize`` cuts a list."""

    def __init__(self, table: pa.Table, count: int) -> None:
        self.table, self.bounds = table, np.arange(count + 1) * table.num_rows // count
        self.sizes = np.diff(self.bounds) * -(-table.nbytes // max(table.num_rows, 1))

    def __getitem__(self, partition: int) -> Slice:
        start, stop = self.bounds[partition : partition + 2].tolist()
        return Slice(self.table.slice(start, stop - start), int(self.sizes[partition]))


class StreamScan:
    """A source as one partition, which can be read once and only in this process."""

    def __init__(self, source: Source) -> None:
        self._source, self.sizes = source, np.array([source.size])

    def __getitem__(self, partition: int) -> Source:
        return self._source


@dataclass(frozen=True)
class Pieces:
    pieces: Sequence[Fragment]
    columns: list[str] | None
    wanted: tuple[RowFilter, ...] = ()
    claim: BucketSpec | None = None
    bucket: int = 0
    merge_columns: Sequence[str] = ()  # Read besides ``columns``, only to merge sorted files in their order.

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches:
        pieces, wanted = self.pieces, self.wanted
        columns = self.columns and [*self.columns, *self.merge_columns]
        if any(piece.file.store.has_latency and not piece.ahead for piece in pieces):
            (pieces,), wanted = _fetching([pieces], columns, wanted, budget.in_transit), ()
        if not pieces:
            return iter(())
        files = [list(own) for _, own in groupby(pieces, lambda piece: piece.file.path)]
        claim = self.claim and self.claim.within(columns or pieces[0].schema.names)
        each = budget.for_streams(min(len(files), FAN_IN)) if claim and claim.order else budget

        def rows(file: list[Fragment]) -> Batches:
            parts = (part for piece in file for part in prune_row_groups(piece, wanted))
            batches = (batch for part in parts for batch in part.batches(columns, budget=each, meter=meter))
            return claim.checked(batches, file[0].file, self.bucket) if claim else batches

        if len(files) == 1:
            batches = rows(files[0])
        else:
            schema = select_fields(pieces[0].schema, columns)
            batches = merged(schema, claim.order if claim else (), list(map(rows, files)), budget.sorting)
        return _select_from(batches, self.columns) if self.merge_columns else batches


def _select_from(batches: Batches, columns: list[str] | None) -> Batches:
    try:
        for batch in batches:
            yield batch.select(columns)
    finally:
        close_all([batches])


def _fetching(
    groups: list[Sequence[Fragment]], columns: list[str] | None, wanted: tuple[RowFilter, ...], room: int
) -> list[list[Fragment]]:
    """Open a store's files all at once, and plan to fetch what is wanted of them ahead of its turn."""
    pieces = [piece for group in groups for piece in group]
    found = iter(run_each(lambda piece: prune_row_groups(piece, wanted), pieces, waits=True))
    kept = [[part for parts in islice(found, len(group)) for part in parts] for group in groups]
    ready = iter(plan_prefetch([part for own in kept for part in own], columns, room))
    return [list(islice(ready, len(own))) for own in kept]


@dataclass(frozen=True)
class FileScan:
    groups: list[list[Fragment]]
    columns: list[str] | None = None
    wanted: tuple[RowFilter, ...] = ()  # Row groups that can hold no such rows are skipped.
    claim: BucketSpec | None = None  # If each group is a bucket.
    keeps_order: bool = True  # Whether a bucket's rows must come in the table's order, whatever the columns.

    @classmethod
    def of(cls, source: Files, count: int | None, whole_files: bool) -> Self:
        if count is not None:
            pieces = list(source.files) if whole_files else source.pieces()
            plan = balance(
                [piece.size for piece in pieces], check_count(count, "num_partitions"), keep_order=True
            )
            return cls([[pieces[at] for at in group] for group in plan.groups])
        cut = min(max(source.size // _CUTS, _LEAST_CUT_BYTES), _MOST_CUT_BYTES)
        return cls([[piece] for piece in (source.files if whole_files else source.pieces(cut))])

    @classmethod
    def for_threads(cls, source: Files, threads: int) -> Self:
        """Cut files into tasks for a shuffle, whose result does not show them. Small files share one."""
        rounds = max(-(-source.size // (_TASK_BYTES * threads)), _TASKS_PER_THREAD)
        task_bytes = source.size // (rounds * threads) + 1
        pieces = source.pieces(max(task_bytes, _LEAST_PIECE_BYTES), on_average=True)
        starts = accumulate((piece.size for piece in pieces), initial=0)
        return cls([list(run) for _, run in groupby(pieces, lambda _: next(starts) // task_bytes)])

    @property
    def sizes(self) -> NDArray[Any]:
        return np.array([sum(piece.size for piece in group) for group in self.groups], np.int64)

    @property
    def is_remote(self) -> bool:
        return any(piece.file.store.has_latency for group in self.groups for piece in group)

    @cached_property
    def merge_columns(self) -> list[str]:
        """The sort columns that are not among `columns`, if they are needed to merge a bucket's files."""
        if self.claim is None or self.columns is None or not self.keeps_order:
            return []
        has_several_files = any(group and group[0].file.path != group[-1].file.path for group in self.groups)
        return [name for name in self.claim.order if name not in self.columns] if has_several_files else []

    def reading_ahead(self, partitions: Iterable[int], room: int) -> Self:
        """Return a scan for one job in this process, which reads these partitions in this order."""
        order = list(dict.fromkeys(partitions))
        columns = self.columns and [*self.columns, *self.merge_columns]
        fetching = _fetching([self.groups[at] for at in order], columns, self.wanted, room)
        groups = dict(zip(order, fetching, strict=True))
        return replace(self, groups=[groups.get(at, []) for at in range(len(self.groups))], wanted=())

    def skipping(self, condition: ExpressionFilter) -> Self:
        """Return a scan without the buckets and folders in which a condition cannot be true."""
        groups = self.groups
        values: list[Any] = [condition.values_of(key) for key in self.claim.keys] if self.claim else []
        if (
            self.claim
            and all(each is not None for each in values)
            and math.prod(map(len, values)) <= _MOST_KEYS
        ):
            rows = np.indices(tuple(map(len, values))).reshape(len(values), -1)
            buckets = set(
                (
                    self.claim.partitioner.assign(*map(take_array, values, rows), types=self.claim.types)
                    % len(groups)
                ).tolist()
            )
            groups = [group if at in buckets else [] for at, group in enumerate(groups)]
        verdicts = iter(condition.may_be_under([piece for group in groups for piece in group]))
        groups = [[piece for piece in group if next(verdicts)] for group in groups]
        return replace(self, groups=groups, wanted=(*self.wanted, condition))

    def count(self) -> int | None:
        """Return the number of rows, if the footers tell it."""
        pieces = [piece for group in self.groups for piece in group]
        counts = run_each(lambda piece: piece.count_rows(), pieces, waits=self.is_remote)
        return None if None in counts else sum(filter(None, counts))

    def __getitem__(self, partition: int) -> Pieces:
        return Pieces(
            self.groups[partition], self.columns, self.wanted, self.claim, partition, self.merge_columns
        )
