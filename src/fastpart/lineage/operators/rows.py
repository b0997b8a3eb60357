"""Steps on one partition at a time: filters, casts, sorts and the user's own functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, cast_batches, cast_rows, describe_schema, merge_small_tables
from fastpart._arrow.take import filter_rows, take_table, to_mask
from fastpart._runtime.budget import BATCH_BYTES, Budget
from fastpart.io.scan.opening import iter_sources
from fastpart.io.scan.source import Source
from fastpart.keys import key_table, order_keys
from fastpart.keys.buffers import from_numbers, one_array
from fastpart.keys.casts import cast_exactly
from fastpart.keys.types import is_alike_by_name, plain_type
from fastpart.lineage.operators.exchange import merged, shuffle_within_partition
from fastpart.partitioners import Partitioner, RangePartitioner
from fastpart.shuffle.bound_spec import BoundSpec


class Step(Protocol):
    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        """Return a partition's rows, given one stream for each dependency. Nothing is read until they are."""


class RangeFilter:
    """Keeps the keys from ``lo`` to ``hi``, by the very comparison that a range partitioner placed them with."""

    def __init__(
        self, schema: pa.Schema, keys: tuple[str, ...], types: Any, order: str, lo: Any, hi: Any
    ) -> None:
        self._keys, self._types, self._order = list(keys), types, order
        self._lo, self._hi = (
            None if end is None else RangePartitioner([end], order=order) for end in (lo, hi)
        )
        empty = self._key_columns(pa.Table.from_batches([], schema))
        for end in filter(None, (self._lo, self._hi)):
            end.assign(empty)  # Refuses an end that does not compare with the keys.
        kinds = [plain_type(kind) for kind in empty.schema.types]

        def exactly(end: Any) -> pa.Table | None:
            with suppress(ValueError):  # If the key's type cannot hold it, no key equals it.
                return key_table([[part] for part in (end if len(keys) > 1 else [end])], kinds)
            return None

        exact_lo = None if lo is None else exactly(lo)
        self._lo_bytes = exact_lo and order_keys(exact_lo, order=order, binary=True)[0]
        # Plain integers have one order, and comparing them is several times quicker than placing them.
        ends = {name: end for name, end in [("greater_equal", lo), ("less_equal", hi)] if end is not None}
        self._integer_ends = {}
        if len(keys) == 1 and pa.types.is_integer(kinds[0]) and kinds == empty.schema.types:
            found = {
                name: table[0][0]
                for name, end in ends.items()
                if type(end) is int and (table := exactly(end))
            }
            self._integer_ends = found if len(found) == len(ends) else {}

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            keep = self._within(self._key_columns(pa.Table.from_batches([batch])))
            yield from [batch] if keep.true_count == len(keep) else filter_rows(batch, keep)

    def _within(self, keys: pa.Table) -> pa.BooleanArray:
        if self._integer_ends and not keys[0].null_count:
            values = one_array(keys[0])
            return reduce(
                pc.and_, (pc.call_function(name, [values, end]) for name, end in self._integer_ends.items())
            )
        keep = np.ones(len(keys), np.bool_) if self._lo is None else self._lo.assign(keys) > 0
        if self._lo_bytes is not None and len(low := np.flatnonzero(~keep)):
            low_bytes = order_keys(take_table(keys, low), order=self._order, binary=True)
            keep[low] = to_mask(pc.equal(low_bytes, self._lo_bytes))
        if self._hi is not None:
            keep &= self._hi.assign(keys) == 0
        return from_numbers(keep)

    def _key_columns(self, table: pa.Table) -> pa.Table:
        keys = table.select(self._keys)
        return keys if self._types is None else key_table([keys], self._types)


@dataclass(frozen=True)
class Select:
    columns: list[str]

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return (batch.select(self.columns) for batch in inputs[0])


@dataclass(frozen=True)
class Cast:
    """Casts columns without loss or not at all, or changes only their form or whether they allow nulls."""

    schema: pa.Schema

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return cast_batches(inputs[0], self.schema)


@dataclass(frozen=True)
class Transform:
    """Passes each partition through one of fastpart's own functions."""

    function: Callable[[Batches], Batches]

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return self.function(inputs[0])


@dataclass(frozen=True)
class Within:
    """Sorts or aggregates each partition by itself, and spills if it must."""

    sides: BoundSpec

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return shuffle_within_partition(self.sides, inputs[0], budget)


@dataclass(frozen=True)
class CombineSorted:
    """Aggregates each partition as it streams by, given that it comes in the order of its keys."""

    sides: BoundSpec

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        combiner = self.sides.combiner
        assert combiner is not None
        tables = map(combiner.made_alike, merge_small_tables(inputs[0], min(budget.batch, BATCH_BYTES)))
        for states in combiner.combine_sorted(tables, merging=False):
            yield from combiner.finish(states).to_batches()


@dataclass(frozen=True)
class Merge:
    """Makes several sorted partitions one."""

    schema: pa.Schema
    order: tuple[str, ...]

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return merged(self.schema, self.order, inputs, budget.sorting)


@dataclass(frozen=True)
class KeepOwn:
    """Keeps the rows that a partitioner gives this partition."""

    partitioner: Partitioner
    keys: tuple[str, ...]
    types: Any

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        own = partition if partition < self.partitioner.num_partitions else -1
        for batch in inputs[0]:
            yield from filter_rows(
                batch, from_numbers(self.partitioner.assign(batch.select(self.keys), types=self.types) == own)
            )


class MapPartitions:
    def __init__(
        self, function: Callable[..., Any], source: pa.Schema, schema: pa.Schema | None, with_index: bool
    ) -> None:
        if not callable(function):
            raise TypeError(f"map_partitions takes a function of a stream of batches, got {function!r}")
        self._function, self._source, self._with_index = function, source, with_index
        self._is_declared = schema is not None
        self.schema: pa.Schema = self._try_on_no_rows() if schema is None else pa.schema(schema)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for table in (table for source in self._apply(partition, inputs[0]) for table in source.tables()):
            for batch in table.to_batches() if table.num_rows else ():
                yield batch if batch.schema.equals(self.schema) else self._conformed(batch)

    def _apply(self, partition: int, batches: Iterable[pa.RecordBatch]) -> Iterator[Source]:
        reader = pa.RecordBatchReader.from_batches(self._source, batches)
        return iter_sources(self._function(partition, reader) if self._with_index else self._function(reader))

    def _try_on_no_rows(self) -> pa.Schema:
        """Where the trial shows nothing, go by the input. `_conformed` refuses rows that belie the guess."""
        empty = pa.RecordBatch.from_arrays(
            [pa.nulls(0, field.type) for field in self._source], schema=self._source
        )
        try:
            found = next(self._apply(0, [empty])).schema
        except Exception:  # The function may well need rows; a real fault shows when it runs.
            return self._source
        known = dict(zip(self._source.names, self._source.types, strict=True))
        return pa.schema(
            [
                each.with_type(known.get(each.name, each.type)) if each.type == pa.null() else each
                for each in found
            ]
        )

    def _conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        pairs = zip(batch.schema.types, self.schema.types, strict=False)
        alike = all(got == pa.null() or is_alike_by_name(got, wanted) for got, wanted in pairs)
        if batch.schema.names == self.schema.names and (alike or self._is_declared):
            return cast_rows(batch, self.schema)
        # pandas holds decimals as objects, from whose values pyarrow guesses a precision.
        pairs = zip(batch.schema.types, self.schema.types, strict=False)
        if batch.schema.names == self.schema.names and all(
            got == pa.null() or is_alike_by_name(_any_decimal(got), _any_decimal(wanted))
            for got, wanted in pairs
        ):
            try:
                return cast_rows(batch, self.schema, cast_exactly)
            except ValueError as error:
                raise ValueError(f"{error}; give map_partitions its schema=") from None
        advice = "" if self._is_declared else ", as it seemed to on no rows; give map_partitions its schema="
        raise TypeError(
            f"the function returned {describe_schema(batch.schema)}, not {describe_schema(self.schema)}{advice}"
        )


def _any_decimal(kind: pa.DataType) -> pa.DataType:
    return plain_type(kind, lambda each: pa.decimal128(1) if pa.types.is_decimal(each) else each)
