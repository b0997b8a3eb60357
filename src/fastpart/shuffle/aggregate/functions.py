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
from fastpart._kernels.aggregate.combine import SUM_BYTES, narrow_sums, round_sums, sum_floats, sum_integers
from fastpart._kernels.core.memory import pooled
from fastpart._kernels.order.sort import argsort
from fastpart._kernels.rules.sampling import count_ids
from fastpart.errors import SumOverflowError
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, to_numbers, to_single_array
from fastpart.keys.sort_keys import make_sort_keys

FUNCTION_NAMES = ("sum", "min", "max", "count", "mean")

Deferred = Callable[[], Any]  # Computes a column when it is called.

_MAX_DIGITS = 38  # The greatest precision of Spark's decimals.
_COUNT_DIGITS = 18  # No key has more rows than this many digits can count.
_INT64_DIGITS = 19
# The kernel adds these as they are. A decimal128 has the sum's scale already.
_SUMMED_TYPE_IDS = {pa.int64().id, pa.decimal128(1).id}


class Groups:
    """Each row's group id, and the aggregations that have been asked of pyarrow for those groups.

    All requests are answered together by one group-by, when the first result is needed. Groups are numbered from 0
    in the order in which they appear.
    """

    def __init__(self, ids: NDArray[np.int32], count: int) -> None:
        self.ids, self.count = ids, count
        self._is_each_row_a_group = count == len(ids)
        self._requests: list[tuple[pa.ChunkedArray, str]] = []
        self._results: pa.Table | None = None

    def request(self, column: pa.ChunkedArray, function: str) -> Deferred:
        """Ask for pyarrow's aggregate ``function`` of a column, for each group."""
        if self._is_each_row_a_group:
            if function == "count":
                return lambda: column.is_valid().cast(pa.int64())
            return lambda: column
        result_name = f"{len(self._requests)}_{function}"  # As pyarrow names it.
        self._requests.append((column, function))
        return lambda: self._run_group_by()[result_name]

    def _run_group_by(self) -> pa.Table:
        if self._results is None:
            columns, aggregations = {"group": from_numbers(self.ids)}, []
            for index, (column, function) in enumerate(self._requests):
                columns[str(index)] = column
                aggregations.append((str(index), function))
            table = pa.Table.from_arrays(list(columns.values()), names=list(columns))
            results = table.group_by("group", use_threads=False).aggregate(aggregations)
            # pyarrow returns the groups in an order of its own.
            rows = np.empty(self.count, np.int32)
            rows[to_numbers(to_single_array(results["group"]), np.int32)] = np.arange(
                self.count, dtype=np.int32
            )
            self._results = results.take(from_numbers(rows))
        return self._results


class State(Protocol):
    """One column of partial aggregates: its type, and how it is computed."""

    @property
    def type(self) -> pa.DataType: ...

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        """Arrange for each group's state to be made from its values, or with ``merging`` from its states."""


class Function(NamedTuple):
    """An aggregate function, bound to the type of its values."""

    states: list[State]
    type: pa.DataType
    finish: Callable[..., Any]  # From a column of each state to a column of results.


class _Count:
    type = pa.int64()

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if merging:
            sums = _sum_in_128_bits(groups, to_single_array(column))
            return lambda: from_numbers(sums.view(np.int64)[::2])  # The low halves.
        if column.null_count or not pa.types.is_primitive(column.type):
            return groups.request(column, "count")
        return lambda: from_numbers(count_ids(groups.ids, groups.count))


@dataclass(frozen=True)
class _WideSum:
    """Integers or decimals, added in a decimal too wide to overflow."""

    type: pa.DataType

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if self.type.byte_width > 16:
            total = groups.request(column.cast(self.type), "sum")
            return lambda: total().cast(self.type)
        if column.type.id not in _SUMMED_TYPE_IDS:
            is_narrow_integer = pa.types.is_integer(column.type) and column.type != pa.uint64()
            column = column.cast(pa.int64() if is_narrow_integer else self.type)
        array = to_single_array(column)
        nulls = null_mask(array)
        is_all_null = None if nulls is None else count_ids(groups.ids[~nulls], groups.count) == 0
        sums = _sum_in_128_bits(groups, array, nulls)
        return lambda: from_parts(self.type, groups.count, is_all_null, sums)


def _view_bytes(array: pa.Array, width: int) -> NDArray[np.uint8]:
    """Return the bytes of an array's values, which are each ``width`` bytes wide."""
    if not len(array):
        return np.empty(0, np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)


def _sum_in_128_bits(
    groups: Groups, array: pa.Array, nulls: NDArray[np.bool_] | None = None
) -> NDArray[np.uint8]:
    """Return each group's sum in 128 bits. pyarrow's group-by would hash the group ids all over again."""
    width = array.type.byte_width
    sums = np.frombuffer(pa.allocate_buffer(16 * groups.count), np.uint8)
    valid = None if nulls is None else (~nulls).view(np.uint8)
    sum_integers(_view_bytes(array, width), width == 16, valid, groups.ids, sums)
    return sums


class _FloatSum:
    """Floats, added in a fixed-point form that gives the same sum in any order. It also counts them."""

    type = pa.binary(SUM_BYTES)

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        array = to_single_array(column if merging else column.cast(pa.float64()))
        items = _view_bytes(array, array.type.byte_width)
        nulls = null_mask(array)
        sums = np.frombuffer(pa.allocate_buffer(groups.count * SUM_BYTES), np.uint8)
        sum_floats(items, merging, None if nulls is None else (~nulls).view(np.uint8), groups.ids, sums)
        return lambda: from_parts(self.type, groups.count, None, sums)


@dataclass(frozen=True)
class _MinOrMax:
    type: pa.DataType
    function: str  # "min" or "max"

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        if pa.types.is_floating(self.type):
            coded = groups.request(
                _flip_float_bits(to_single_array(column), f"i{self.type.byte_width}"), self.function
            )
            return lambda: _flip_float_bits(to_single_array(coded()), f"f{self.type.byte_width}")
        if pa.types.is_duration(self.type):
            ticks = groups.request(column.cast(pa.int64()), self.function)
            return lambda: ticks().cast(self.type)
        if self.type.num_fields or isinstance(self.type, pa.BaseExtensionType):
            return self._fold_by_rank(groups, column)
        return groups.request(column, self.function)

    def _fold_by_rank(self, groups: Groups, column: pa.ChunkedArray) -> Deferred:
        """pyarrow cannot compare these. Of equal values the first wins, and a null only where all are null."""
        rows = argsort(make_sort_keys(column, comparable="within_table"), descending=self.function == "max")
        ranks = np.empty_like(rows)
        ranks[rows] = np.arange(len(rows))
        is_null = to_numbers(to_single_array(column.is_null()).cast(pa.uint8()), np.bool_)
        ranks[is_null] += len(rows)  # Nulls rank after every value.
        best_ranks = groups.request(from_numbers(ranks), "min")

        def take_best_values() -> pa.ChunkedArray:
            best_rows = rows[to_numbers(to_single_array(best_ranks()), np.int64) % len(rows)]
            return pa.chunked_array(take_chunks(column.chunks, best_rows))

        return take_best_values


def _flip_float_bits(array: pa.Array, dtype: str) -> pa.Array:
    """Turn floats into integers of the same order, with -0.0 below 0.0 and NaN on top, or turn them back."""
    width = array.type.byte_width
    values = to_numbers(array, f"f{width}")
    if pa.types.is_floating(array.type):
        values = np.where(np.isnan(values), np.nan, values)
    bits = values.view(f"i{width}")
    flipped = bits ^ ((bits >> (8 * width - 1)) & np.iinfo(bits.dtype).max)
    return from_numbers(flipped.view(dtype), null_mask(array))


def _finish_floats(sums: pa.ChunkedArray, mean: bool) -> pa.Array:
    totals, counts = round_sums(_view_bytes(to_single_array(sums), SUM_BYTES))
    return from_numbers(totals / np.maximum(counts, 1) if mean else totals, counts == 0)


def _cast_small_sums(sums: pa.Array, result_type: pa.DataType) -> pa.Array | None:
    """Cast decimal128 values many times quicker than pyarrow would; or return None unless all fit in an int64."""
    items = _view_bytes(sums, 16)
    if pa.types.is_decimal(result_type):
        return sums.view(result_type) if narrow_sums(items, None) else None
    integers = pooled(len(sums), np.int64)
    return from_numbers(integers, null_mask(sums)) if narrow_sums(items, integers) else None


def _holds_every_int64(result_type: pa.DataType, scale: int) -> bool:
    """Tell whether a type can hold any unscaled int64 of a decimal with this scale, as it is."""
    if pa.types.is_decimal128(result_type):
        return result_type.scale == scale and result_type.precision >= _INT64_DIGITS
    return pa.types.is_int64(result_type) and scale == 0


def _bounded_decimal(digits: int, scale: int) -> pa.DataType:
    return pa.decimal128(min(digits, _MAX_DIGITS), min(scale, _MAX_DIGITS))


def _divide_decimals(total: pa.ChunkedArray, count: pa.ChunkedArray, scale: int) -> pa.ChunkedArray:
    # The quotient is cut off 20 digits past the values' own, which cannot change how it rounds. Where the count is 0,
    # the total is null.
    wide = total.cast(pa.decimal256(_MAX_DIGITS + _COUNT_DIGITS, total.type.scale))
    return pc.round(
        pc.divide(wide, count.cast(pa.decimal256(19, 0))), scale, round_mode="half_towards_infinity"
    )


def _cast_result(values: pa.Array | pa.ChunkedArray, result_type: pa.DataType, name: str, column: str) -> Any:
    """Cast wide decimals to the function's result type, or raise `SumOverflowError`."""
    if pa.types.is_decimal128(values.type) and _holds_every_int64(result_type, values.type.scale):
        result = _cast_small_sums(to_single_array(values), result_type)
        if result is not None:
            return result
    try:
        return values.cast(result_type)
    except pa.ArrowInvalid:
        advice = "cast the column to a wider decimal or to a float"
        raise SumOverflowError(f"the {name} of column {column!r} overflows {result_type}; {advice}") from None


def bind_named_function(name: str, column: str, data_type: pa.DataType) -> Function:
    """Return one of `FUNCTION_NAMES` for values of ``data_type``. The results have Spark SQL's types."""
    if name == "count":
        return Function([_Count()], pa.int64(), lambda count: count)
    if name in ("min", "max"):
        return Function([_MinOrMax(data_type, name)], data_type, lambda extreme: extreme)
    if pa.types.is_floating(data_type):
        return Function([_FloatSum()], pa.float64(), lambda sums: _finish_floats(sums, mean=name == "mean"))
    if pa.types.is_integer(data_type):
        return _bind_integer_sum_or_mean(name, column, data_type)
    if pa.types.is_decimal(data_type) and 0 <= data_type.scale <= data_type.precision <= _MAX_DIGITS:
        return _bind_decimal_sum_or_mean(name, column, data_type)
    raise TypeError(
        f"cannot take the {name} of column {column!r}, which is {data_type}; "
        f"it takes integers, floats and decimals of up to {_MAX_DIGITS} digits"
    )


def _bind_integer_sum_or_mean(name: str, column: str, data_type: pa.DataType) -> Function:
    wide_sum = _WideSum(pa.decimal128(_MAX_DIGITS, 0))
    if name == "mean":
        return Function(
            [wide_sum, _Count()],
            pa.float64(),
            lambda total, count: pc.divide(total.cast(pa.float64()), count.cast(pa.float64())),
        )
    sum_type = pa.uint64() if data_type == pa.uint64() else pa.int64()
    return Function([wide_sum], sum_type, lambda total: _cast_result(total, sum_type, name, column))


def _bind_decimal_sum_or_mean(name: str, column: str, data_type: pa.DataType) -> Function:
    """As in Spark, a sum gains 10 digits of precision, and a mean 4 of precision and 4 of scale."""
    precision, scale = data_type.precision, data_type.scale
    if precision + _COUNT_DIGITS <= _MAX_DIGITS:
        wide_sum = _WideSum(pa.decimal128(_MAX_DIGITS, scale))
    else:
        wide_sum = _WideSum(pa.decimal256(76, scale))
    if name == "mean":
        mean_type = _bounded_decimal(precision + 4, scale + 4)
        return Function(
            [wide_sum, _Count()],
            mean_type,
            lambda total, count: _cast_result(
                _divide_decimals(total, count, mean_type.scale), mean_type, name, column
            ),
        )
    sum_type = _bounded_decimal(precision + 10, scale)
    return Function([wide_sum], sum_type, lambda total: _cast_result(total, sum_type, name, column))
