"""Steps that keep rows by their keys: those in a range, in a set, or of one partition."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches
from fastpart._arrow.take import filter_rows, take_table, to_mask
from fastpart._runtime.budget import Budget
from fastpart.keys import key_table, order_keys
from fastpart.keys.buffers import from_numbers, to_numbers, to_single_array
from fastpart.keys.casts import decode
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.keys.types import plain_type
from fastpart.lineage.operators.base import Step
from fastpart.partitioners import Partitioner, RangePartitioner


class KeepRange(Step):
    """Keeps the keys from ``lo`` to ``hi``, both included, compared as a range partitioner compares them."""

    def __init__(
        self, schema: pa.Schema, keys: tuple[str, ...], types: Any, order: str, lo: Any, hi: Any
    ) -> None:
        self._keys, self._types, self._order = list(keys), types, order
        # A partitioner with one bound gives 0 to the keys up to and including it, and 1 to those above.
        self._split_at_lo = None if lo is None else RangePartitioner([lo], order=order)
        self._split_at_hi = None if hi is None else RangePartitioner([hi], order=order)
        no_keys = self._select_keys(pa.Table.from_batches([], schema))
        for partitioner in (self._split_at_lo, self._split_at_hi):
            if partitioner is not None:
                partitioner.assign(no_keys)  # Refuses an end that does not compare with the keys.
        key_types = no_keys.schema.types
        lo_key = None if lo is None else _cast_end(lo, key_types)
        self._lo_sort_key = None if lo_key is None else order_keys(lo_key, order=order, binary=True)[0]
        self._integer_comparisons = _list_integer_comparisons(lo, hi, key_types)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            keep = self._test_keys(self._select_keys(pa.Table.from_batches([batch])))
            if keep.true_count == len(keep):
                yield batch
            else:
                yield from filter_rows(batch, keep)

    def _test_keys(self, keys: pa.Table) -> pa.BooleanArray:
        if self._integer_comparisons and not keys[0].null_count:
            values = to_single_array(keys[0])
            tests = [pc.call_function(name, [values, end]) for name, end in self._integer_comparisons.items()]
            return reduce(pc.and_, tests)
        if self._split_at_lo is None:
            keep = np.ones(len(keys), np.bool_)
        else:
            keep = self._split_at_lo.assign(keys) > 0
        if self._lo_sort_key is not None and not keep.all():
            # Of the keys that are not above the lower end, those that equal it are kept.
            not_above = np.flatnonzero(~keep)
            sort_keys = order_keys(take_table(keys, not_above), order=self._order, binary=True)
            keep[not_above] = to_mask(pc.equal(sort_keys, self._lo_sort_key))
        if self._split_at_hi is not None:
            keep &= self._split_at_hi.assign(keys) == 0
        return from_numbers(keep)

    def _select_keys(self, table: pa.Table) -> pa.Table:
        keys = table.select(self._keys)
        return keys if self._types is None else key_table([keys], self._types)


def _cast_end(end: Any, key_types: list[pa.DataType]) -> pa.Table | None:
    """Return a range's end as one row of keys; or None if their types cannot hold it, so that no key equals it."""
    values = end if len(key_types) > 1 else [end]
    try:
        return key_table([[value] for value in values], list(map(plain_type, key_types)))
    except ValueError:
        return None


def _list_integer_comparisons(lo: Any, hi: Any, key_types: list[pa.DataType]) -> dict[str, pa.Scalar]:
    """Return the Arrow functions and operands that test a lone integer key, or nothing for any other key.

    Integers have only one order, and comparing them is several times quicker than partitioning them.
    """
    if len(key_types) > 1 or not pa.types.is_integer(key_types[0]):
        return {}
    comparisons = {}
    for function, end in (("greater_equal", lo), ("less_equal", hi)):
        if end is None:
            continue
        key = _cast_end(end, key_types) if type(end) is int else None
        if key is None:
            return {}
        comparisons[function] = key.column(0)[0]
    return comparisons


class KeySet:
    """Some keys, which rows match as in Spark's ``<=>``: null matches null, NaN matches NaN, and -0.0 matches 0.0."""

    def __init__(self, keys: pa.Table) -> None:
        self._names = keys.schema.names
        first_type = keys.schema.types[0]
        # For these types Arrow's equality is Spark's. Keys of any other are compared by their sort keys.
        self._compares_values = len(self._names) == 1 and (
            pa.types.is_integer(first_type) or first_type in (pa.string(), pa.date32())
        )
        self._values = (
            to_single_array(keys.column(0))
            if self._compares_values
            else make_sort_keys(keys, comparable="across_tables")
        )

    def match_rows(self, batch: pa.RecordBatch) -> pa.BooleanArray:
        """Return, for each row, whether it has one of the keys."""
        return pc.is_in(self._read_keys(batch), self._values)

    def keep_rows(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Yield the rows that have one of the keys."""
        for batch in batches:
            yield from filter_rows(batch, self.match_rows(batch))

    def find_rows(self, batches: Sequence[pa.RecordBatch]) -> NDArray[np.int32]:
        """Return, for each row of the batches, the position of its key in the set, or -1."""
        keys = pa.chunked_array([self._read_keys(batch) for batch in batches])
        positions = to_single_array(pc.index_in(keys, self._values))
        return np.where(to_mask(positions.is_valid()), to_numbers(positions), np.int32(-1))

    def _read_keys(self, batch: pa.RecordBatch) -> pa.Array:
        if self._compares_values:
            return decode(batch.column(self._names[0]))
        return make_sort_keys(batch.select(self._names), comparable="across_tables")


@dataclass(frozen=True)
class KeepKeys(Step):
    """Keeps the rows of partition ``i`` whose key is in ``key_sets[i]``."""

    key_sets: Sequence[KeySet]

    allows_large_batches = True

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        return self.key_sets[partition].keep_rows(inputs[0])


@dataclass(frozen=True)
class KeepPartition(Step):
    """Keeps the rows that a partitioner assigns to this partition."""

    partitioner: Partitioner
    keys: tuple[str, ...]
    types: Any

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        # One extra partition holds the keys that have none, to which the partitioner gives -1.
        wanted_id = partition if partition < self.partitioner.num_partitions else -1
        for batch in inputs[0]:
            ids = self.partitioner.assign(batch.select(self.keys), types=self.types)
            yield from filter_rows(batch, from_numbers(ids == wanted_id))
