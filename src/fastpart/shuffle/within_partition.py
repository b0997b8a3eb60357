"""Sorts or aggregates one stream as a single partition, and spills as any shuffle does."""

from typing import Any

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart.keys.names import Names
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.shuffler import Shuffle
from fastpart.shuffle.spec import ShuffleSpec

_SINGLE_PARTITION = PartitionIdPassthrough(1)


def bind_single_partition_spec(schema: pa.Schema, by: Names | None = None, **options: Any) -> BoundSpec:
    """Return settings for `shuffle_within_partition`, under which no row changes its partition."""
    return BoundSpec(ShuffleSpec(_SINGLE_PARTITION, by, **options), schema)


def shuffle_within_partition(spec: BoundSpec, batches: Batches, budget: Budget) -> Batches:
    """Sort or aggregate a stream as one partition."""
    with Shuffle.of(spec, budget) as shuffle:
        yield from shuffle.write(batches, ids=0).read(0)
