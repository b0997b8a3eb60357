"""A finished shuffle's partitions, wherever their rows are."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.spill.blocks import Block, Blocks
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.runs import RunReader


class HeldPartitions:
    """Partitions that lie side by side in one table."""

    def __init__(self, table: pa.Table, bounds: RowIndices) -> None:
        self._table, self._bounds = table, bounds

    def get(self, part: int) -> pa.Table:
        start, stop = self._bounds[part : part + 2].tolist()
        return self._table.slice(start, stop - start)


class RoutedPartitions:
    """Each partition is a slice of every block. Its reader joins and sorts them, in its own thread and cache."""

    def __init__(self, blocks: list[Block], sides: BoundSpec) -> None:
        self._blocks, self._order = Blocks(blocks), sides.order
        self._names = tuple(dict.fromkeys(column.name for column in sides.order))

    def get(self, part: int) -> pa.Table:
        if not self._order:
            return self._blocks.rows(part)
        order = argsort_table(self._blocks.rows(part, self._names), self._order)
        return self._blocks.rows(part, order=None if (order[1:] > order[:-1]).all() else order)


@dataclass
class _LoadedGroup:
    loading: threading.Lock = field(default_factory=threading.Lock)
    partitions: HeldPartitions | None = None


class SpilledPartitions:
    """Loads and finishes a group of partitions at a time, and keeps the latest for each reader."""

    def __init__(self, reader: RunReader, sides: BoundSpec, disk: Disk, budget: Budget) -> None:
        self._reader, self._sides, self._disk = reader, sides, disk
        self._group_bytes, self._readers = budget.group, budget.threads
        self._groups: OrderedDict[range, _LoadedGroup] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, part: int) -> pa.Table | Iterator[pa.Table]:
        """Return a partition that has rows: as a table, or as a stream if it is too large for a group."""
        if self._reader.is_huge(part):
            tables = (table for table, _ in self._reader.stream(part))
            return self._sides.reduce_stream(tables, self._group_bytes, self._disk)
        parts = self._reader.group_of(part)
        with self._lock:
            group = self._groups.setdefault(parts, _LoadedGroup())
            self._groups.move_to_end(parts)
            if len(self._groups) > self._readers + 1:
                self._groups.popitem(last=False)
        with group.loading:
            if group.partitions is None:
                loaded = self._reader.load(parts)
                assert loaded is not None
                group.partitions = HeldPartitions(*self._sides.reduce(*loaded[:2]))
        return group.partitions.get(part - parts.start)
