"""Where a lineage starts: the interface of a scan, and the scans of a table in memory and of a stream."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.io.scan.source import Source
from fastpart.lineage.arithmetic import divide_rounding_up
from fastpart.lineage.operators.base import PartitionedTable
from fastpart.shuffle.serializers import ArrowSerializer, align_buffer

# Bounds the working memory of the steps after a table's scan, and the size of one serialized message.
_MAX_BATCH_ROWS = 1 << 20


class ScanPartition(Protocol):
    """One partition of a scan. It pickles without the others, and adds its size to ``meter`` as it is read."""

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches: ...


class Scan(ABC):
    """The partitions of a source."""

    @property
    @abstractmethod
    def sizes(self) -> NDArray[Any]:
        """Each partition's bytes at the source."""

    @abstractmethod
    def __getitem__(self, partition: int, /) -> ScanPartition: ...

    @property
    def supports_small_jobs(self) -> bool:
        """Whether `read_all` may be called, and the partitions read again afterwards."""
        return False

    def estimate_decoded_bytes(self) -> int:
        return int(self.sizes.sum())

    def read_all(self, schema: pa.Schema, budget: Budget) -> PartitionedTable:
        def read_partition(partition: int) -> pa.Table:
            return pa.Table.from_batches(self[partition].batches(budget=budget, meter=None), schema)

        return PartitionedTable.concat(run_each(read_partition, range(len(self.sizes))))


@dataclass(slots=True)
class TableSlice:
    """Rows in memory, on their way to a task or back from one."""

    rows: pa.Table
    size: int = 0  # The bytes that reading them adds to the progress.

    def batches(self, *, budget: Budget, meter: ProgressMeter | None) -> Batches:
        yield from self.rows.to_batches(_MAX_BATCH_ROWS)
        if meter:
            meter.add(self.size)

    def __sizeof__(self) -> int:  # Dask spills by this.
        return self.rows.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a sliced table would copy the buffers of the whole table.
        messages = [ArrowSerializer().dumps(batch) for batch in self.rows.to_batches(_MAX_BATCH_ROWS)]
        return _load_slice, (self.rows.schema, messages)


def _load_slice(schema: pa.Schema, messages: list[Any]) -> TableSlice:
    batches = [ArrowSerializer().loads(align_buffer(message), schema) for message in messages]
    return TableSlice(pa.Table.from_batches(batches, schema))


class TableScan(Scan):
    """A table, cut as Spark's ``parallelize`` cuts a list."""

    def __init__(self, table: pa.Table, num_partitions: int) -> None:
        self.table = table
        self._offsets = np.arange(num_partitions + 1) * table.num_rows // num_partitions
        row_bytes = divide_rounding_up(table.nbytes, max(table.num_rows, 1))
        self._sizes = np.diff(self._offsets) * row_bytes

    @property
    def sizes(self) -> NDArray[Any]:
        return self._sizes

    def __getitem__(self, partition: int) -> TableSlice:
        start, stop = self._offsets[partition : partition + 2].tolist()
        return TableSlice(self.table.slice(start, stop - start), int(self._sizes[partition]))

    @property
    def supports_small_jobs(self) -> bool:
        return True

    def read_all(self, schema: pa.Schema, budget: Budget) -> PartitionedTable:
        return PartitionedTable(self.table, self._offsets)


class StreamScan(Scan):
    """A source as one partition, which can be read once and only in this process."""

    def __init__(self, source: Source) -> None:
        self._source, self._sizes = source, np.array([source.size])

    @property
    def sizes(self) -> NDArray[Any]:
        return self._sizes

    def __getitem__(self, partition: int) -> Source:
        return self._source
