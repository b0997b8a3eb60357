"""The named aggregations. Each keeps states that merge to the same result however the rows were grouped.

That rules out what pyarrow would do by itself: its integer and decimal sums wrap, its float sums depend on the order
of the rows, and its minimum and maximum skip NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.take import take_chunks
from fastpart._kernels.aggregate.combine import SUM_BYTES, round_sums, sum_floats, sum_integers
from fastpart._kernels.order.sort import argsort
from fastpart._kernels.rules.sampling import count_ids
from fastpart.errors import SumOverflowError
from fastpart.keys import order_keys
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, one_array, to_numbers

Deferred = Callable[[], Any]

_MAX_DIGITS, _LONG_DIGITS = 38, 20
_COUNT_DIGITS = 18  # No key has more rows than this many digits can count.


class Groups:
    """Each row's group, numbered from 0 as they appear unless ``are_ranked``.

    What `ask` is given is answered by one pyarrow group-by.
    """

    def __init__(self, ids: NDArray[np.int32], count: int, are_ranked: bool = False) -> None:
        self.ids, self.count, self._are_rows = ids, count, count == len(ids) and not are_ranked
        self._asked: list[tuple[pa.ChunkedArray, str]] = []
        self._answers: pa.Table | None = None

    def ask(self, column: pa.ChunkedArray, function: str) -> Deferred:
        if self._are_rows:  # Each row is a group of its own.
            return lambda: column.is_valid().cast(pa.int64()) if function == "count" else column
        name = f"{len(self._asked)}_{function}"
        self._asked.append((column, function))
        return lambda: self._answer()[name]

    def _answer(self) -> pa.Table:
        if self._answers is None:
            columns = {str(at): column for at, (column, _) in enumerate(self._asked)}
            table = pa.Table.from_arrays(
                [from_numbers(self.ids), *columns.values()], names=["group", *columns]
            )
            wanted = [(str(at), function) for at, (_, function) in enumerate(self._asked)]
            answers = table.group_by("group", use_threads=False).aggregate(wanted)
            places = np.empty(self.count, np.int32)
            places[to_numbers(one_array(answers["group"]), np.int32)] = np.arange(self.count, dtype=np.int32)
            self._answers = answers.take(from_numbers(places))
        return self._answers


class State(Protocol):
    @property
    def type(self) -> pa.DataType: ...

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        """Arrange for each group's state to be made from its values, or with ``merging`` from its states."""


class Function(NamedTuple):
    states: list[State]
    type: pa.DataType
    finish: Callable[..., Any]  # From a column of each state to a column of results.


class _Count:
    type = pa.int64()

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if merging:
            sums = _add_up(groups, one_array(column))
            return lambda: from_numbers(sums.view(np.int64)[::2])
        if column.null_count or not pa.types.is_primitive(column.type):
            return groups.ask(column, "count")
        return lambda: from_numbers(count_ids(groups.ids, groups.count))


@dataclass(frozen=True)
class _WideSum:
    """Integers or decimals, added in a decimal too wide to overflow."""

    type: pa.DataType

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if self.type.byte_width > 16:
            total = groups.ask(column.cast(self.type), "sum")
            return lambda: total().cast(self.type)
        is_narrow = pa.types.is_integer(column.type) and column.type != pa.uint64()
        is_ready = pa.types.is_decimal128(column.type)  # The scale is the same.
        array = one_array(column if is_ready else column.cast(pa.int64() if is_narrow else self.type))
        nulls = null_mask(array)
        empty = None if nulls is None else count_ids(groups.ids[~nulls], groups.count) == 0
        sums = _add_up(groups, array, nulls)
        return lambda: from_parts(self.type, groups.count, empty, sums)


def _add_up(groups: Groups, array: pa.Array, nulls: NDArray[np.bool_] | None = None) -> NDArray[np.uint8]:
    """Return each group's sum in 128 bits. pyarrow's group-by would hash the groups' numbers all over again."""
    width = array.type.byte_width
    sums = np.frombuffer(pa.allocate_buffer(16 * groups.count), np.uint8)
    valid = None if nulls is None else (~nulls).view(np.uint8)
    sum_integers(to_numbers(array, f"V{width}").view(np.uint8), width == 16, valid, groups.ids, sums)
    return sums


class _FloatSum:
    type = pa.binary(SUM_BYTES)

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        array = one_array(column if merging else column.cast(pa.float64()))
        items = to_numbers(array, f"V{array.type.byte_width}").view(np.uint8)
        nulls = null_mask(array)
        sums = np.frombuffer(pa.allocate_buffer(groups.count * SUM_BYTES), np.uint8)
        sum_floats(items, merging, None if nulls is None else (~nulls).view(np.uint8), groups.ids, sums)
        return lambda: from_parts(self.type, groups.count, None, sums)


@dataclass(frozen=True)
class _Extreme:
    type: pa.DataType
    function: str

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if pa.types.is_floating(self.type):
            coded = groups.ask(_ordered_bits(one_array(column), f"i{self.type.byte_width}"), self.function)
            return lambda: _ordered_bits(one_array(coded()), f"f{self.type.byte_width}")
        if pa.types.is_duration(self.type):
            ticks = groups.ask(column.cast(pa.int64()), self.function)
            return lambda: ticks().cast(self.type)
        if self.type.num_fields or isinstance(self.type, pa.BaseExtensionType):
            return self._fold_by_rank(groups, column)
        return groups.ask(column, self.function)

    def _fold_by_rank(self, groups: Groups, column: pa.ChunkedArray) -> Deferred:
        """pyarrow cannot compare these. Of equal values the first wins, and a null only where all are null."""
        rows = argsort(order_keys(column), self.function == "max")
        ranks = np.empty_like(rows)
        ranks[rows] = np.arange(len(rows))
        ranks += len(rows) * to_numbers(one_array(column.is_null()).cast(pa.uint8()), np.bool_)
        best = groups.ask(from_numbers(ranks), "min")
        return lambda: pa.chunked_array(
            take_chunks(column.chunks, rows[to_numbers(one_array(best()), np.int64) % len(rows)])
        )


def _ordered_bits(array: pa.Array, into: str) -> pa.Array:
    """Turn floats into integers of the same order, with -0.0 below 0.0 and NaN on top, or turn them back."""
    width = array.type.byte_width
    values = to_numbers(array, f"f{width}")
    if pa.types.is_floating(array.type):
        values = np.where(np.isnan(values), np.nan, values)
    bits = values.view(f"i{width}")
    flipped = bits ^ ((bits >> (8 * width - 1)) & np.iinfo(bits.dtype).max)
    return from_numbers(flipped.view(into), null_mask(array))


def _finish_floats(sums: pa.ChunkedArray, mean: bool) -> pa.Array:
    totals, counts = round_sums(to_numbers(one_array(sums), f"V{SUM_BYTES}").view(np.uint8))
    return from_numbers(totals / np.maximum(counts, 1) if mean else totals, counts == 0)


def _fits_a_long(sums: pa.Array) -> bool:
    high = to_numbers(sums, "V16").view(np.int64)[1::2]
    return not len(high) or (high.min() >= -1 and high.max() <= 0)


def _decimal(digits: int, scale: int) -> pa.DataType:
    return pa.decimal128(min(digits, _MAX_DIGITS), min(scale, _MAX_DIGITS))


def _decimal_mean(total: pa.ChunkedArray, count: pa.ChunkedArray, scale: int) -> pa.ChunkedArray:
    # The quotient is cut off 20 digits past the values' own, which cannot change how it rounds. Where the count is 0,
    # the total is null.
    wide = total.cast(pa.decimal256(_MAX_DIGITS + _COUNT_DIGITS, total.type.scale))
    return pc.round(
        pc.divide(wide, count.cast(pa.decimal256(19, 0))), scale, round_mode="half_towards_infinity"
    )


def named_function(name: str, column: str, kind: pa.DataType) -> Function:
    """Return one of `NAMES` for values of type ``kind``. The results have Spark SQL's types."""
    if name == "count":
        return Function([_Count()], pa.int64(), lambda count: count)
    if name in ("min", "max"):
        return Function([_Extreme(kind, name)], kind, lambda extreme: extreme)
    if pa.types.is_floating(kind):
        return Function([_FloatSum()], pa.float64(), lambda sums: _finish_floats(sums, name == "mean"))

    def narrowed(wide: pa.ChunkedArray, narrow: pa.DataType) -> pa.ChunkedArray:
        if (
            pa.types.is_decimal128(wide.type)
            and pa.types.is_decimal128(narrow)
            and narrow.scale == wide.type.scale
        ):
            parts = wide.chunks if isinstance(wide, pa.ChunkedArray) else [wide]
            if narrow.precision >= _LONG_DIGITS and all(
                map(_fits_a_long, parts)
            ):  # Many times quicker to see.
                return pa.chunked_array([part.view(narrow) for part in parts], narrow)
        try:
            return wide.cast(narrow)
        except pa.ArrowInvalid:
            advice = "cast the column to a wider decimal or to a float"
            raise SumOverflowError(f"the {name} of column {column!r} overflows {narrow}; {advice}") from None

    if pa.types.is_integer(kind):
        total = _WideSum(pa.decimal128(_MAX_DIGITS, 0))
        if name == "mean":
            return Function(
                [total, _Count()],
                pa.float64(),
                lambda total, count: pc.divide(total.cast(pa.float64()), count.cast(pa.float64())),
            )
        result = kind if kind == pa.uint64() else pa.int64()
    elif pa.types.is_decimal(kind) and 0 <= kind.scale <= kind.precision <= _MAX_DIGITS:
        fits = kind.precision + _COUNT_DIGITS <= _MAX_DIGITS
        total = _WideSum(_decimal(_MAX_DIGITS, kind.scale) if fits else pa.decimal256(76, kind.scale))
        if name == "mean":
            result = _decimal(kind.precision + 4, kind.scale + 4)
            return Function(
                [total, _Count()],
                result,
                lambda total, count: narrowed(_decimal_mean(total, count, result.scale), result),
            )
        result = _decimal(kind.precision + 10, kind.scale)
    else:
        raise TypeError(
            f"cannot take the {name} of column {column!r}, which is {kind}; "
            f"it takes integers, floats and decimals of up to {_MAX_DIGITS} digits"
        )
    return Function([total], result, lambda total: narrowed(total, result))


NAMES = ("sum", "min", "max", "count", "mean")
