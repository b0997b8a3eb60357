"""What is known of where a dataset's keys lie, and when that spares a shuffle."""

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


class PendingRanges:
    """Range bounds that come from a sample of ``keys``, a node of a plan.

    The first job that needs them takes the sample as one of its stages. ``sample`` does so now, for whoever asks sooner.
    """

    def __init__(self, keys: Any, n: int, ascending: bool, sample: Callable[[Self], None]) -> None:
        self.keys, self.n, self.ascending, self.sample = keys, n, ascending, sample
        self.found: RangePartitioner | None = None

    def __repr__(self) -> str:
        return "sampled ranges" if self.found is None else repr(self.found)


def settled(rule: Partitioner | PendingRanges) -> Partitioner:
    if not isinstance(rule, PendingRanges):
        return rule
    if rule.found is None:
        rule.sample(rule)
    assert rule.found is not None
    return rule.found


@dataclass(frozen=True, eq=False)
class Placement:
    """Each row is in the partition that ``rule`` gives its ``keys``."""

    rule: Partitioner | PendingRanges
    keys: tuple[str, ...]
    stored: tuple[pa.DataType, ...]  # The columns' plain types.
    hashed: tuple[pa.DataType, ...]  # What `types=` cast them to first.
    is_stored: bool = False  # Whether they are a table's buckets, which a hash modulo their count decides.

    @classmethod
    def of(
        cls, rule: Partitioner | PendingRanges, schema: pa.Schema, keys: tuple[str, ...], types: Any = None
    ) -> Self:
        stored = tuple(plain_type(schema.field(key).type) for key in keys)
        given = types_in_order(rule.own_types(types) if isinstance(rule, Partitioner) else types, keys)
        hashed = [
            own if kind is None else plain_type(parse_type(kind))
            for own, kind in zip(stored, given, strict=True)
        ]
        return cls(rule, keys, stored, tuple(hashed))

    @property
    def types(self) -> list[pa.DataType | None] | None:
        """The ``types=`` that places other rows in the same way."""
        casts = [None if own == kind else kind for own, kind in zip(self.stored, self.hashed, strict=True)]
        return casts if any(kind is not None for kind in casts) else None

    def agrees_with(self, other: "Placement | None", *, by_name: bool = True) -> bool:
        """Tell whether a key is sure to have the same partition under both."""
        return (
            other is not None
            and (self.stored, self.hashed) == (other.stored, other.hashed)
            and (not by_name or self.keys == other.keys)
            and (self.rule is other.rule or self._same_partitioner(other))
        )

    def divides(self, other: "Placement") -> bool:
        """Tell whether each partition of this is, by its id modulo their count, some whole partitions of the other."""
        ours, theirs = self.rule, other.rule
        return (
            (self.is_stored or other.is_stored)
            and (self.stored, self.hashed) == (other.stored, other.hashed)
            and isinstance(ours, Partitioner)
            and type(ours) is type(theirs)
            and isinstance(theirs, Partitioner)
            and json.loads(ours.to_json()) | {"n": 0} == json.loads(theirs.to_json()) | {"n": 0}
            and theirs.num_partitions % ours.num_partitions == 0
        )

    def _same_partitioner(self, other: "Placement") -> bool:
        # Sampled bounds are only worth finding if the other side has ranges too.
        ranged = [isinstance(each.rule, PendingRanges | RangePartitioner) for each in (self, other)]
        return ranged[0] == ranged[1] and settled(self.rule) == settled(other.rule)

    def holds_in(self, schema: pa.Schema) -> bool:
        """Tell whether a schema has the key columns, with the types that were placed."""
        return all(
            schema.names.count(key) == 1 and plain_type(schema.field(key).type) == kind
            for key, kind in zip(self.keys, self.stored, strict=True)
        )

    @property
    def keeps_equal_keys_together(self) -> bool:
        """Spark SQL holds -0.0 equal to 0.0, and all NaNs equal; rules that go by the bits part them."""
        pairs = zip(self.stored, self.hashed, strict=True)
        floats = [(own, kind) for own, kind in pairs if contains_type(own, pa.types.is_floating)]
        if not floats:
            return True
        return all(own == kind for own, kind in floats) and (
            isinstance(self.rule, SqlHashPartitioner | PendingRanges)
            or (isinstance(self.rule, RangePartitioner) and self.rule.order == "sql")
        )


def reusable(placements: Sequence[Placement | None], counts: Sequence[int]) -> Placement | None:
    """Return the placement that Spark's ``defaultPartitioner`` keeps: the widest, unless an input is ten times wider."""
    placed = [(count, each) for each, count in zip(placements, counts, strict=True) if each]
    if not placed:
        return None
    count, widest = max(placed, key=lambda pair: pair[0])
    return widest if math.log10(max(counts)) - math.log10(count) < 1 else None
