"""Where a lineage starts: slices of a table, pieces of files, or a stream."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart.grouping import balance
from fastpart.io.base import Source
from fastpart.io.batches import Batches
from fastpart.io.budget import Budget
from fastpart.io.files import Files
from fastpart.io.pieces import Piece, reading_ahead
from fastpart.io.progress import Meter
from fastpart.shuffle.serializers import ArrowSerializer, realigned

_BATCH_ROWS = 1 << 20
# A large Parquet file is cut by its size alone, so that the partitions are the same on every machine.
_LEAST_CUT_BYTES, _MOST_CUT_BYTES, _CUTS = 16 << 20, 128 << 20, 8
_TASK_BYTES, _TASKS_PER_THREAD = 16 << 20, 4


class Input(Protocol):
    """One partition of a scan. It pickles without the others, and adds its size to ``meter``."""

    def batches(self, *, budget: Budget, meter: Meter | None) -> Batches: ...


class Scan(Protocol):
    @property
    def sizes(self) -> NDArray[Any]: ...

    def __getitem__(self, partition: int, /) -> Input: ...


@dataclass(frozen=True)
class Slice:
    """Rows in memory, on their way to a worker or back."""

    rows: pa.Table
    size: int = 0

    def batches(self, *, budget: Budget, meter: Meter | None) -> Batches:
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
    batches = [ArrowSerializer().loads(realigned(each), schema) for each in data]
    return Slice(pa.Table.from_batches(batches, schema))


class TableScan:
    """A table cut as ``parallelize`` cuts a list."""

    def __init__(self, table: pa.Table, count: int) -> None:
        self._table, self._bounds = table, np.arange(count + 1) * table.num_rows // count
        self.sizes = np.diff(self._bounds) * -(-table.nbytes // max(table.num_rows, 1))

    def __getitem__(self, partition: int) -> Slice:
        start, stop = self._bounds[partition : partition + 2].tolist()
        return Slice(self._table.slice(start, stop - start), int(self.sizes[partition]))


class StreamScan:
    """A source as one partition, which can be read once and only in this process."""

    def __init__(self, source: Source) -> None:
        self._source, self.sizes = source, np.array([source.size])

    def __getitem__(self, partition: int) -> Source:
        return self._source


@dataclass(frozen=True)
class Pieces:
    pieces: Sequence[Piece]
    columns: list[str] | None

    def batches(self, *, budget: Budget, meter: Meter | None) -> Batches:
        is_planned = any(piece.ahead for piece in self.pieces)
        for piece in (
            self.pieces if is_planned else reading_ahead(self.pieces, self.columns, budget.in_transit)
        ):
            yield from piece.batches(self.columns, budget=budget, meter=meter)


@dataclass(frozen=True)
class FileScan:
    groups: list[list[Piece]]
    columns: list[str] | None = None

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
        pieces = source.pieces(_TASK_BYTES)
        task_bytes = min(_TASK_BYTES, source.size // (_TASKS_PER_THREAD * threads) + 1)
        starts = accumulate((piece.size for piece in pieces), initial=0)
        return cls([list(run) for _, run in groupby(pieces, lambda _: next(starts) // task_bytes)])

    @property
    def sizes(self) -> NDArray[Any]:
        return np.array([sum(piece.size for piece in group) for group in self.groups], np.int64)

    @property
    def is_remote(self) -> bool:
        return not all(piece.file.is_local for group in self.groups for piece in group)

    def reading_ahead(self, partitions: Iterable[int], room: int) -> Self:
        """Return a scan for one job in this process, which reads these partitions in this order."""
        order = list(dict.fromkeys(partitions))
        ready = iter(reading_ahead([piece for at in order for piece in self.groups[at]], self.columns, room))
        groups = {at: list(islice(ready, len(self.groups[at]))) for at in order}
        return replace(self, groups=[groups.get(at, group) for at, group in enumerate(self.groups)])

    def __getitem__(self, partition: int) -> Pieces:
        return Pieces(self.groups[partition], self.columns)
