"""The partitions of a finished shuffle that spilled."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from fastpart._arrow.batches import cast_rows
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation, TaskGroup
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.memory.partitions import ContiguousPartitions
from fastpart.shuffle.spill.disk import Disk
from fastpart.shuffle.spill.runs import RunReader

logger = logging.getLogger(__name__)

_WORKING_COPIES = 3  # Rows as they were read, in order of partition, and sorted or aggregated.


@dataclass
class _CachedGroup:
    loading: threading.Lock = field(default_factory=threading.Lock)
    partitions: ContiguousPartitions | None = None


class SpilledPartitions:
    """Loads and finishes a group of neighbouring partitions at a time.

    It caches the groups that were used last: one for each thread, and one more. A group that fails to load is not
    cached, and nor is a partition that is larger than a group should be.
    """

    def __init__(
        self, reader: RunReader, bound_spec: BoundSpec, disk: Disk, budget: Budget, loads: TaskGroup
    ) -> None:
        self._loads = loads
        self._reader, self._bound_spec, self._disk = reader, bound_spec, disk
        self._group_bytes, self._max_cached_groups = budget.group_bytes, budget.threads + 1
        self._groups: OrderedDict[range, _CachedGroup] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, part: int) -> pa.Table | Iterator[pa.Table]:
        """Return a partition that has rows: as a table, or as a stream if it is too large for a group."""
        if self._reader.is_oversized(part):
            logger.debug("Partition %d is too large to load, so it is streamed from disk", part)
            return self._stream(part)
        parts = self._reader.find_group(part)
        num_bytes = self._reader.estimate_bytes(parts)
        group = self._get_cached_group(parts) if num_bytes <= self._group_bytes else _CachedGroup()
        with self._loads.ensure_task(), Reservation() as memory:
            if group.partitions is None:
                memory.reserve(_WORKING_COPIES * num_bytes)
            with group.loading:
                if group.partitions is None:
                    loaded = self._reader.load(parts)
                    assert loaded is not None
                    group.partitions = ContiguousPartitions(
                        *self._bound_spec.reduce(self._prepare(loaded.table), loaded.routing)
                    )
        return cast_rows(group.partitions.get(part - parts.start), self._bound_spec.schema)

    def _get_cached_group(self, parts: range) -> _CachedGroup:
        with self._lock:
            group = self._groups.setdefault(parts, _CachedGroup())
            self._groups.move_to_end(parts)
            if len(self._groups) > self._max_cached_groups:
                self._groups.popitem(last=False)
        return group

    def _stream(self, part: int) -> Iterator[pa.Table]:
        with Reservation() as memory:
            memory.reserve(_WORKING_COPIES * self._group_bytes)
            tables = (self._prepare(table) for table, _ in self._reader.stream(part))
            for table in self._bound_spec.reduce_stream(tables, self._group_bytes, self._disk):
                yield cast_rows(table, self._bound_spec.schema)

    def _prepare(self, table: pa.Table) -> pa.Table:
        """Views were spilled with offsets. A sort is quicker in that form, but a combiner needs the types that it knows."""
        return table if self._bound_spec.combiner is None else cast_rows(table, self._bound_spec.block_schema)
