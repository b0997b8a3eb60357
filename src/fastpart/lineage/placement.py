"""What is known of which partition each key is in, and when that spares a shuffle."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from fastpart.keys import parse_type
from fastpart.keys.columns import types_in_order
from fastpart.keys.types import contains_type, plain_type
from fastpart.partitioners import Partitioner, RangePartitioner, SqlHashPartitioner
from fastpart.shuffle.routing import count_parts


class PendingRanges:
    """A sort's range partitioner, whose bounds come from a sample of ``keys``, a node of a plan.

    The first job that needs the bounds takes the sample as one of its stages, and stores them in ``partitioner``.
    ``sample`` runs a job for that alone. If sampling fails, nothing is stored, and the next job tries again.
    """

    def __init__(
        self, keys: Any, max_partitions: int, ascending: bool, sample: Callable[[Self], None]
    ) -> None:
        self.keys, self.max_partitions, self.ascending, self.sample = keys, max_partitions, ascending, sample
        self.partitioner: RangePartitioner | None = None

    def __repr__(self) -> str:
        return "sampled ranges" if self.partitioner is None else repr(self.partitioner)


def resolve_partitioner(rule: Partitioner | PendingRanges) -> Partitioner:
    """Return the partitioner, and sample its bounds now if no job has yet."""
    if not isinstance(rule, PendingRanges):
        return rule
    if rule.partitioner is None:
        rule.sample(rule)
    assert rule.partitioner is not None
    return rule.partitioner


@dataclass(frozen=True, eq=False)
class Placement:
    """Each row is in the partition that ``rule`` gives its ``keys``."""

    rule: Partitioner | PendingRanges
    keys: tuple[str, ...]
    column_types: tuple[pa.DataType, ...]  # The key columns' plain types.
    hashed_types: tuple[pa.DataType, ...]  # What `types=` cast them to before they were partitioned.
    is_bucketed: bool = False  # Whether the partitions are a table's buckets: a hash modulo their count.

    @classmethod
    def of(
        cls, rule: Partitioner | PendingRanges, schema: pa.Schema, keys: tuple[str, ...], types: Any = None
    ) -> Self:
        column_types = tuple(plain_type(schema.field(key).type) for key in keys)
        if isinstance(rule, Partitioner):
            types = rule.translate_types(types)
        hashed_types = tuple(
            column_type if stated is None else plain_type(parse_type(stated))
            for column_type, stated in zip(column_types, types_in_order(types, keys), strict=True)
        )
        return cls(rule, keys, column_types, hashed_types)

    @property
    def partition_count(self) -> int | PendingRanges:
        """The number of partitions, or the ranges that will decide it."""
        return self.rule if isinstance(self.rule, PendingRanges) else count_parts(self.rule)

    @property
    def types(self) -> list[pa.DataType | None] | None:
        """The ``types=`` that places other rows in the same way."""
        if self.column_types == self.hashed_types:
            return None
        pairs = zip(self.column_types, self.hashed_types, strict=True)
        return [None if hashed_type == column_type else hashed_type for column_type, hashed_type in pairs]

    def agrees_with(self, other: "Placement | None") -> bool:
        """Tell whether both place the same columns, and a key is sure to have the same partition under both."""
        if other is None or self.keys != other.keys or not self._has_types_of(other):
            return False
        if self.rule is other.rule:
            return True
        # Bounds are only worth sampling if the other side has ranges too.
        if self._has_ranges != other._has_ranges:
            return False
        return resolve_partitioner(self.rule) == resolve_partitioner(other.rule)

    def divides(self, other: "Placement") -> bool:
        """Tell whether the other's partition ``i`` lies wholly in partition ``i`` modulo the count of this one."""
        if not (self.is_bucketed or other.is_bucketed) or not self._has_types_of(other):
            return False
        fewer, more = self.rule, other.rule
        if (
            isinstance(fewer, PendingRanges)
            or isinstance(more, PendingRanges)
            or type(fewer) is not type(more)
        ):
            return False
        return (
            _describe_hash(fewer) == _describe_hash(more) and more.num_partitions % fewer.num_partitions == 0
        )

    def holds_in(self, schema: pa.Schema) -> bool:
        """Tell whether a schema has the key columns, with the types that were placed."""
        return all(
            schema.names.count(key) == 1 and plain_type(schema.field(key).type) == column_type
            for key, column_type in zip(self.keys, self.column_types, strict=True)
        )

    @property
    def keeps_equal_keys_together(self) -> bool:
        """Spark SQL holds -0.0 equal to 0.0, and all NaNs equal. A partitioner that goes by their bits parts them."""
        has_floats = False
        for column_type, hashed_type in zip(self.column_types, self.hashed_types, strict=True):
            if contains_type(column_type, pa.types.is_floating):
                if hashed_type != column_type:
                    return False
                has_floats = True
        if not has_floats or isinstance(self.rule, SqlHashPartitioner | PendingRanges):
            return True
        return isinstance(self.rule, RangePartitioner) and self.rule.order == "sql"

    @property
    def _has_ranges(self) -> bool:
        return isinstance(self.rule, PendingRanges | RangePartitioner)

    def _has_types_of(self, other: "Placement") -> bool:
        return self.column_types == other.column_types and self.hashed_types == other.hashed_types


def _describe_hash(partitioner: Partitioner) -> dict[str, Any]:
    """Return a partitioner's settings, but for its number of partitions."""
    return {name: value for name, value in json.loads(partitioner.to_json()).items() if name != "n"}


def choose_existing_placement(
    placements: Sequence[Placement | None], counts: Sequence[int]
) -> Placement | None:
    """Choose as Spark's ``defaultPartitioner`` does: the most partitions, unless an input has ten times as many."""
    placed = [index for index, placement in enumerate(placements) if placement is not None]
    if not placed:
        return None
    widest = max(placed, key=counts.__getitem__)
    return placements[widest] if math.log10(max(counts)) - math.log10(counts[widest]) < 1 else None
