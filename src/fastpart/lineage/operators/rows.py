"""Steps that project, sort, aggregate or merge the rows of one partition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from fastpart._arrow.batches import Batches, cast_batches, merge_small_tables
from fastpart._runtime.budget import BATCH_BYTES, Budget
from fastpart.lineage.operators.base import PartitionedTable, Projection, Step
from fastpart.lineage.operators.exchange import (
    calls_user_code,
    merge_sorted_streams,
    shuffle_within_all_partitions,
)
from fastpart.lineage.operators.partition_sorts import PartitionSort
from fastpart.shuffle.bound_spec import BoundSpec


@dataclass(frozen=True)
class Select(Projection):
    columns: list[str]

    allows_large_batches = True

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return (batch.select(self.columns) for batch in inputs[0])


@dataclass(frozen=True)
class Cast(Projection):
    """Casts columns to a schema, and raises if a value would be lost."""

    schema: pa.Schema

    allows_large_batches = True

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return cast_batches(inputs[0], self.schema)


@dataclass(frozen=True)
class Transform(Step):
    """Passes each partition through one of fastpart's own functions."""

    function: Callable[[Batches], Batches]

    allows_large_batches = True

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return self.function(inputs[0])


@dataclass(frozen=True)
class _WithinPartitions(Step):
    """A step that gives what a shuffle with ``spec`` gives, but moves no row to another partition."""

    spec: BoundSpec

    @property
    def supports_small_jobs(self) -> bool:
        return not calls_user_code(self.spec)

    def run_on_all(
        self, inputs: Sequence[PartitionedTable], schema: pa.Schema, budget: Budget
    ) -> PartitionedTable:
        return shuffle_within_all_partitions(self.spec, inputs[0])


@dataclass(frozen=True)
class SortOrAggregate(_WithinPartitions):
    """Sorts or aggregates each partition by itself, and spills if it must."""

    inputs_are_immutable: bool

    @property
    def num_sorts(self) -> int:
        return 1

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return PartitionSort(self.spec, self.inputs_are_immutable)(inputs[0], budget)


class AggregateSorted(_WithinPartitions):
    """Aggregates a partition that is sorted by its keys, as it streams by."""

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        combiner = self.spec.combiner
        assert combiner is not None
        tables = map(
            combiner.normalize_keys, merge_small_tables(inputs[0], min(budget.batch_bytes, BATCH_BYTES))
        )
        for states in combiner.combine_sorted(tables, merging=False):
            yield from combiner.finish(states).to_batches()


@dataclass(frozen=True)
class MergeSorted(Step):
    """Merges several partitions that ascend by ``order`` into one."""

    schema: pa.Schema
    order: tuple[str, ...]

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return merge_sorted_streams(self.schema, self.order, inputs, budget.for_merge)
