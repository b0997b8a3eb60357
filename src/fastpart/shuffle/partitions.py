"""A finished shuffle's partitions, wherever their rows are."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from fastpart.shuffle.disk import Disk
from fastpart.shuffle.runs import RunReader
from fastpart.shuffle.sides import Sides
from fastpart.shuffle.take import Rows


class HeldPartitions:
    """Partitions that lie side by side in one table."""

    def __init__(self, table: pa.Table, bounds: Rows) -> None:
        self._table, self._bounds = table, bounds

    def get(self, part: int) -> pa.Table:
        start, stop = self._bounds[part : part + 2].tolist()
        return self._table.slice(start, stop - start)


@dataclass
class _Shelf:
    loading: threading.Lock = field(default_factory=threading.Lock)
    partitions: HeldPartitions | None = None


class SpilledPartitions:
    """Loads and finishes a shelf of partitions at a time, and keeps the latest for each reader."""

    def __init__(self, reader: RunReader, sides: Sides, disk: Disk, shelf_bytes: int, readers: int) -> None:
        self._reader, self._sides, self._disk = reader, sides, disk
        self._shelf_bytes, self._readers = shelf_bytes, readers
        self._shelves: OrderedDict[range, _Shelf] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, part: int) -> pa.Table | Iterator[pa.Table]:
        """Return a partition that has rows: as a table, or as a stream if it is too large for a shelf."""
        if self._reader.is_huge(part):
            tables = (table for table, _ in self._reader.stream(part))
            return self._sides.reduce_stream(tables, self._shelf_bytes, self._disk)
        parts = self._reader.shelf_of(part)
        with self._lock:
            shelf = self._shelves.setdefault(parts, _Shelf())
            self._shelves.move_to_end(parts)
            if len(self._shelves) > self._readers + 1:
                self._shelves.popitem(last=False)
        with shelf.loading:
            if shelf.partitions is None:
                loaded = self._reader.load(parts)
                assert loaded is not None
                shelf.partitions = HeldPartitions(*self._sides.reduce(*loaded[:2]))
        return shelf.partitions.get(part - parts.start)
