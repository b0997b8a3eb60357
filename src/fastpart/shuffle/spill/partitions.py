"""A finished shuffle's partitions, wherever their rows are."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from fastpart._kernels.threads import run_each
from fastpart.io.batches import trimmed
from fastpart.io.budget import Budget
from fastpart.io.carrying import has_few_entries, is_carried
from fastpart.io.take import Rows
from fastpart.keys.types import holds
from fastpart.shuffle.sides import Sides
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.runs import RunReader


class HeldPartitions:
    """Partitions that lie side by side in one table."""

    def __init__(self, table: pa.Table, bounds: Rows) -> None:
        self._table, self._bounds = table, bounds

    def get(self, part: int) -> pa.Table:
        start, stop = self._bounds[part : part + 2].tolist()
        return self._table.slice(start, stop - start)


class RoutedPartitions:
    """Each partition is a slice of every block. Its reader joins and sorts them, in its own thread and cache.

    Joining slices merges their whole dictionaries. So that no partition pays for the entries of all, small carried
    ones are merged once here, and any others are cut down to each slice's rows.
    """

    def __init__(self, blocks: list[tuple[pa.Table, Rows]], sides: Sides) -> None:
        """The blocks are taken out of their list."""
        bounds, table = [own for _, own in blocks], pa.concat_tables([table for table, _ in blocks])
        schema, columns, self._sides, self._blocks = table.schema, table.columns, sides, []
        del blocks[:], table
        coded = [at for at, kind in enumerate(schema.types) if holds(kind, pa.types.is_dictionary)]
        shared = [at for at in coded if is_carried(schema.field(at)) and has_few_entries(columns[at])]
        self._unshared = sorted(set(coded).difference(shared))

        def share(at: int) -> None:
            columns[at] = columns[at].unify_dictionaries()

        run_each(share, shared if len(bounds) > 1 else [])
        rest = pa.Table.from_arrays(columns, schema=schema)
        for own in bounds:  # A batch is sliced several times quicker than a table.
            block, rest, start = rest.slice(0, own[-1]), rest.slice(own[-1]), 0
            for batch in block.to_batches():
                self._blocks.append((batch, (own - start).clip(0, len(batch)).tolist()))
                start += len(batch)

    def get(self, part: int) -> pa.Table:
        slices = [
            trimmed(batch.slice(bounds[part], size), self._unshared)
            for batch, bounds in self._blocks
            if (size := bounds[part + 1] - bounds[part])
        ]
        with suppress(pa.ArrowException):  # One array may not hold them all.
            slices = [pa.concat_batches(slices)] if len(slices) > 1 else slices
        return self._sides.sorted(pa.Table.from_batches(slices))


@dataclass
class _LoadedGroup:
    loading: threading.Lock = field(default_factory=threading.Lock)
    partitions: HeldPartitions | None = None


class SpilledPartitions:
    """Loads and finishes a group of partitions at a time, and keeps the latest for each reader."""

    def __init__(self, reader: RunReader, sides: Sides, disk: Disk, budget: Budget) -> None:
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
