"""The interface of a step, which is all that an engine knows of an operator."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._arrow.take import RowIndices
from fastpart._runtime.budget import Budget

# The most rows, in bytes, that a small job reads or that one of its steps makes. It holds them all and cannot spill.
MAX_SMALL_JOB_BYTES = 64 << 20


class PartitionedTable(NamedTuple):
    """All the partitions of a node in one table. Partition ``i`` is rows ``offsets[i]`` to ``offsets[i + 1]``."""

    rows: pa.Table
    offsets: RowIndices

    @classmethod
    def concat(cls, partitions: Sequence[pa.Table]) -> "PartitionedTable":
        return cls(pa.concat_tables(partitions), np.cumsum([0, *map(len, partitions)]))

    @property
    def num_partitions(self) -> int:
        return len(self.offsets) - 1

    def split(self) -> list[pa.Table]:
        return [self.rows.slice(start, stop - start) for start, stop in pairwise(self.offsets.tolist())]


class Step(ABC):
    """Computes a partition from one stream of batches for each dependency."""

    # Whether it holds only a batch or two and runs no user code, so that its input may come in larger batches.
    allows_large_batches = False
    calls_user_function = False
    # Whether it reads its inputs side by side, and not one after another.
    reads_inputs_together = False
    # Whether it needs no more of its inputs than that equal keys meet. A small job then skips their shuffles,
    # and partitions the step's result instead.
    matches_by_key = False
    # Whether it leaves a table's bucket unread where its other input, a shuffle, has no rows.
    skips_buckets = False

    @abstractmethod
    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        """Return a partition's rows. The inputs are not read until the result is."""

    @property
    def num_sorts(self) -> int:
        """How many sorts and aggregations it runs at once. Each gets a share of the memory limit."""
        return 0

    @property
    def supports_small_jobs(self) -> bool:
        """Whether `run_on_all` may be called."""
        return False

    def run_on_all(
        self, inputs: Sequence[PartitionedTable], schema: pa.Schema, budget: Budget
    ) -> PartitionedTable | None:
        """Compute all partitions in one pass, with the rows that a call for each would give, under ``schema``.

        Return None if the result is too large to hold.
        """
        raise NotImplementedError(f"{type(self).__name__} runs only on one partition at a time")


class Projection(Step):
    """A step that makes one row of each row, whatever its partition."""

    @property
    def supports_small_jobs(self) -> bool:
        return True

    def run_on_all(
        self, inputs: Sequence[PartitionedTable], schema: pa.Schema, budget: Budget
    ) -> PartitionedTable:
        (parent,) = inputs
        batches = self(0, [iter(parent.rows.to_batches())], budget)
        return PartitionedTable(pa.Table.from_batches(batches, schema), parent.offsets)
