"""Writes rows from within one task, where no shuffle between tasks has put them in the table's order."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart.keys.names import parse_sort_by
from fastpart.layouts.writing import Distribution, WriteTask, WrittenFile
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.shuffler import Shuffle
from fastpart.shuffle.spec import ShuffleSpec


class SortingWriter:
    """Sorts rows from `TableWriter.prepare_rows` by bucket and then in the table's order, and writes them. It pickles."""

    def __init__(self, distribution: Distribution, schema: pa.Schema, task: WriteTask) -> None:
        self._spec = BoundSpec(
            ShuffleSpec(distribution.partitioner, distribution.by, sort_by=distribution.sort_by), schema
        )
        self._task = task
        self._order = parse_sort_by(distribution.sort_by, schema.names)
        self.num_columns = len(schema)

    def write(self, batches: Iterable[pa.RecordBatch], budget: Budget) -> list[WrittenFile]:
        """Rows that do not fit the budget spill."""
        files = []
        with Shuffle.of(self._spec, budget) as shuffle:
            shuffle.write(batches)
            for partition in np.flatnonzero(shuffle.sizes).tolist():
                files += self._task(partition, shuffle.read(partition))
        return files

    def write_partition(
        self, partition: int, batches: Iterable[pa.RecordBatch], sorted_by: list[str], budget: Budget
    ) -> list[WrittenFile]:
        """Write rows that are all of one partition. They are sorted again only if their order is not the table's."""
        if parse_sort_by(sorted_by)[: len(self._order)] == self._order:
            return self._task(partition, batches)
        return self.write(batches, budget)
