"""Places rows by an Iceberg table's partition spec and sort order, through one shuffle."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyiceberg.partitioning import PartitionKey

from fastpart.hashes import spark_hash
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import SortColumn
from fastpart.keys.order import ascending_rows
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.layouts.iceberg.layout import find_bucket_field
from fastpart.layouts.iceberg.transforms import DerivedField, SortOrder, SortTerm, make_partition_key
from fastpart.layouts.writing import Distribution
from fastpart.partitioners import PartitionIdPassthrough

_TASK_COLUMN = "fastpart: task"
_TASKS_WITHOUT_BUCKETS = 32


class PartitionRows(NamedTuple):
    partition: bytes | None  # It is equal for the rows of one Iceberg partition within a task.
    rows: pa.RecordBatch


class RowPlacement:
    """Gives each row its write task, and an order within the task. It holds no rows.

    The first bucket field chooses the task. A task's rows are sorted by the other partition fields, which cut them into
    files, and then by the table's sort order. Values that are not columns are computed before the shuffle, and added.

    Attributes:
        source_columns: The table's columns that decide where a row goes.
        sort_order_id: The sort order that the files can be listed under, if any.
    """

    def __init__(self, metadata: Any) -> None:
        self._spec, self._schema = metadata.spec(), metadata.schema()
        self._fields = [_derive_partition_field(field, self._schema) for field in self._spec.fields]
        self._computed: dict[str, DerivedField | SortTerm] = {}
        self._bucket: DerivedField | None = None
        bucket_field = find_bucket_field(self._spec, self._schema)
        for field, derived in zip(self._spec.fields, self._fields, strict=True):
            if field is bucket_field:
                self._bucket = derived
            else:
                self._add_computed(derived)
        self._partition_columns = list(self._computed)

        order = SortOrder.of(metadata.sort_order(), self._schema)
        self._order = [SortColumn(name) for name in self._partition_columns]
        self._order += [term.as_sort_column(term.column or self._add_computed(term)) for term in order.terms]
        is_order_certain = order.is_whole and all(term.has_one_order for term in order.terms)
        self.sort_order_id = metadata.default_sort_order_id if is_order_certain else None
        sources = [*self._fields, *(term.source for term in order.terms)]
        self.source_columns = {source.path[0] for source in sources if source.path}

    def _add_computed(self, source: DerivedField | SortTerm) -> str:
        name = f"fastpart: {len(self._computed)}"
        self._computed[name] = source
        return name

    @property
    def distribution(self) -> Distribution:
        return Distribution(PartitionIdPassthrough(self._num_tasks), [_TASK_COLUMN], self._order)

    @property
    def _num_tasks(self) -> int:
        if self._bucket:
            return self._bucket.transform.num_buckets + 1  # The last is for null keys.
        return _TASKS_WITHOUT_BUCKETS if self._fields else 1

    def add_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Append the columns that `distribution` names."""
        for name, source in self._computed.items():
            batch = batch.append_column(name, source.values(batch))
        return batch.append_column(_TASK_COLUMN, from_numbers(self._assign_tasks(batch)))

    def _assign_tasks(self, batch: pa.RecordBatch) -> NDArray[np.int32]:
        if self._bucket and (partitioner := self._bucket.partitioner):
            tasks = partitioner.assign(batch.select(self._bucket.path))
            tasks[tasks < 0] = partitioner.num_partitions
            return tasks
        if self._partition_columns:
            return (
                spark_hash(make_sort_keys(batch.select(self._partition_columns), comparable="across_tables"))
                % self._num_tasks
            )
        return np.zeros(len(batch), np.int32)

    def split_by_partition(self, batch: pa.RecordBatch) -> Iterator[PartitionRows]:
        """Cut a batch of one task's sorted rows where the partition changes."""
        if not self._partition_columns:
            yield PartitionRows(None, batch)
            return
        keys = make_sort_keys(batch.select(self._partition_columns), comparable="across_tables")
        starts = [0, *(np.flatnonzero(ascending_rows(keys)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
            yield PartitionRows(keys[start].as_py(), batch.slice(start, stop - start))

    def find_partition_key(self, row: pa.RecordBatch) -> PartitionKey | None:
        """Return the partition of one row, or None if the table has no partition fields."""
        if not self._fields:
            return None
        return make_partition_key(self._spec, self._schema, [field.values(row) for field in self._fields])


def _derive_partition_field(field: Any, schema: Any) -> DerivedField:
    derived = DerivedField.of(field, schema)
    if derived is None:
        raise NotImplementedError(
            f"the table is partitioned by {field.name!r}, whose column has been dropped"
        )
    if derived.is_float:
        raise NotImplementedError(
            f"the table is partitioned by the floats of {field.name!r}, and readers disagree on the partitions of zeros and NaN"
        )
    return derived
