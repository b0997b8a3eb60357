"""Combines a table's rows by key: values into states, states into fewer states, and states into results.

A state is a partial aggregate, such as the sum and the count from which a mean is finished.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.take import RowIndices, concat_chunks, take_array, take_table
from fastpart._checks import check_choice
from fastpart._kernels.aggregate.combine import group_rows, group_runs
from fastpart._kernels.order.sort import sort_parts
from fastpart.keys.buffers import from_numbers, null_mask, to_numbers
from fastpart.keys.casts import cast_physical_form
from fastpart.keys.names import find_column
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.keys.types import contains_type, plain_type, strip_encoding
from fastpart.shuffle.aggregate.aggregator import Aggregator, bind_aggregator
from fastpart.shuffle.aggregate.functions import FUNCTION_NAMES, Function, Groups, bind_named_function

Aggregations = str | Aggregator | Mapping[str, Any]

_GROUPING_BYTES_PER_ROW = 96  # If every key is new: two hash tables, a group id and a first row.
_STATE_COPIES = 3  # How many copies of a state column can exist while it is computed.
_MIN_ROWS_TO_SAMPLE = 1 << 14  # Grouping fewer rows costs little more than sampling them.


class CombinedRows(NamedTuple):
    states: pa.Table  # One row for each group.
    first_rows: RowIndices  # The input row where each group first appears.


class _Output(NamedTuple):
    """One result column, as the caller asked for it."""

    name: str
    column: str
    function: Any  # A name, or an `Aggregator`.


class _Aggregation(NamedTuple):
    """One result column, bound to the input's schema."""

    input_name: str | None  # None for a count of rows.
    function: Function


class Combiner:
    """The aggregations of one shuffle, bound to its input's schema. It holds no rows, so threads may share it.

    Attributes:
        input_names: The columns that it reads, with the keys first.
        state_schema: The keys, and then the states of each aggregation.
        schema: The keys, and then the results.
        picked: For each output whose values come unchanged from an input (a key, a minimum or a maximum), the
            name of that input.
        row_bytes: The working memory that combining needs for each row.
    """

    def __init__(self, schema: pa.Schema, keys: Sequence[str], aggregations: Aggregations) -> None:
        self.keys = list(dict.fromkeys(keys))
        self.picked = {key: key for key in self.keys}
        self.input_names = list(self.keys)
        self.calls_user_functions = False
        self._aggregations: list[_Aggregation] = []
        state_fields, result_fields = [], []
        for output in _parse_outputs(schema, self.keys, aggregations):
            aggregation = _bind_output(output, schema)
            input_name, function = aggregation
            self._aggregations.append(aggregation)
            if input_name is not None and input_name not in self.input_names:
                self.input_names.append(input_name)
            if input_name is not None and output.function in ("min", "max"):
                self.picked[output.name] = input_name
            if isinstance(output.function, Aggregator):
                self.calls_user_functions = True
            for index, state in enumerate(function.states):
                state_fields.append(pa.field(f"{output.name}: state {index}", state.type))
            result_fields.append(pa.field(output.name, function.type))
        key_fields = [schema.field(key) for key in self.keys]
        self._keys_with_floats = [
            index for index, field in enumerate(key_fields) if contains_type(field.type, pa.types.is_floating)
        ]
        self.state_schema = pa.schema(key_fields + state_fields)
        self.schema = pa.schema(key_fields + result_fields)
        _check_unique_names(self.schema.names)
        state_bytes = sum(_estimate_width(field.type) for field in state_fields)
        self.row_bytes = _GROUPING_BYTES_PER_ROW + _STATE_COPIES * state_bytes

    def normalize_keys(self, table: pa.Table) -> pa.Table:
        """Select the input columns, and normalize NaN and -0.0 in the keys so that equal keys get one partition."""
        table = table.select(self.input_names)
        for index in self._keys_with_floats:
            field = table.field(index)
            chunks = [_normalize_floats(chunk) for chunk in table.column(index).chunks]
            table = table.set_column(index, field, pa.chunked_array(chunks, field.type))
        return table

    def concat_key_chunks(self, table: pa.Table) -> pa.Table:
        """Concatenate each key column's chunks once, or else every later step would. The keys must come first."""
        for index, column in enumerate(table.columns[: len(self.keys)]):
            if column.num_chunks > 1:
                array = concat_chunks(column.chunks)
                if array is not None:
                    table = table.set_column(index, table.field(index), array)
        return table

    def combine(
        self,
        table: pa.Table,
        merging: bool,
        bounds: Any = None,
        *,
        sort_keys: Any = None,
        expected_keys: float = 0,
        descending: bool | None = None,
    ) -> CombinedRows:
        """Return one row of states for each key in each partition.

        Args:
            table: Input rows, or states if ``merging`` is set.
            bounds: Where each partition starts, and where the last one ends. By default there is one partition.
            sort_keys: The rows' keys from `make_sort_keys`, if the caller has them already.
            expected_keys: About how many distinct keys a partition has, to size the hash table.
            descending: The direction in which to sort each partition's groups. By default they come in the order
                in which they first appear.
        """
        keys = table.select(self.keys)
        if bounds is None:
            bounds = [0, table.num_rows]
        if sort_keys is None:
            sort_keys = make_sort_keys(keys, comparable="within_table")
        group_ids, first_rows = group_rows(sort_keys, bounds, int(expected_keys))
        states = self._fold(table, Groups(group_ids, len(first_rows)), merging)
        if descending is not None:
            sort_parts(sort_keys, first_rows, first_rows.searchsorted(bounds), descending)
            if states:  # Ordering the states is less work than renumbering the group of every row.
                unordered = pa.Table.from_arrays(states, names=self.state_schema.names[len(self.keys) :])
                states = take_table(unordered, group_ids[first_rows].astype(np.int64)).columns
        return CombinedRows(self._attach_keys(take_table(keys, first_rows), states), first_rows)

    def estimate_distinct_keys(self, table: pa.Table, sort_keys: Any) -> float:
        """Estimate the number of keys from the repeats in a sample; or return 0 if the table is too small to matter.

        Hot keys make it an underestimate. ``sort_keys`` are the rows' integer keys, or None.
        """
        num_rows = table.num_rows
        if num_rows < _MIN_ROWS_TO_SAMPLE:
            return 0
        drawn = np.random.default_rng(0).integers(0, num_rows, 16 * math.isqrt(num_rows))
        _, first_draws = group_rows(drawn.view(np.uint64), [0, len(drawn)])
        sample = drawn[first_draws]  # No row is in it twice.
        if sort_keys is None:
            sample_keys = make_sort_keys(
                take_table(table.select(self.keys), sample), comparable="within_table"
            )
        else:
            sample_keys = sort_keys[sample]
        _, distinct = group_rows(sample_keys, [0, len(sample)])
        # If a row shares its key with r others, about r * n**2 / (2 * num_rows) of n sampled rows repeat a key.
        others_per_row = (len(sample) - len(distinct)) * 2 * num_rows / len(sample) ** 2
        return num_rows / (1 + others_per_row)

    def make_state_per_row(self, table: pa.Table) -> pa.Table:
        """Turn values into states without grouping them."""
        groups = Groups(np.arange(table.num_rows, dtype=np.int32), table.num_rows)
        return self._attach_keys(table.select(self.keys), self._fold(table, groups, merging=False))

    def _fold(self, table: pa.Table, groups: Groups, merging: bool) -> list[Any]:
        """Return the columns of states, with a row for each group."""
        old_states = iter(table.columns[len(self.keys) :] if merging else ())
        deferred = []
        for input_name, function in self._aggregations:
            if merging:
                deferred += [state.fold(groups, next(old_states), merging=True) for state in function.states]
                continue
            if input_name is None:  # Any column without nulls serves to count rows.
                values = pa.chunked_array([from_numbers(groups.ids)])
            else:
                values = _decode_column(table[input_name])
            deferred += [state.fold(groups, values, merging=False) for state in function.states]
        return [compute() for compute in deferred]

    def _attach_keys(self, keys: pa.Table, states: list[Any]) -> pa.Table:
        return pa.Table.from_arrays(keys.columns + states, schema=self.state_schema)

    def combine_sorted(self, tables: Iterable[pa.Table], merging: bool) -> Iterator[pa.Table]:
        """Combine rows that come in key order. A table's states wait for the next, which may continue its last key."""
        waiting = None
        for table in filter(len, tables):
            keys = table.select(self.keys)
            group_ids, first_rows = _group_adjacent_rows(keys)
            folded = self._fold(table, Groups(group_ids, len(first_rows)), merging)
            states = self._attach_keys(take_table(keys, first_rows), folded)
            if waiting is not None:
                last_row = waiting.num_rows - 1
                boundary = pa.concat_tables([waiting.slice(last_row), states.slice(0, 1)])
                _, distinct = _group_adjacent_rows(boundary.select(self.keys))
                if len(distinct) == 1:
                    states = pa.concat_tables([self.combine(boundary, merging=True).states, states.slice(1)])
                    waiting = waiting.slice(0, last_row)
                if waiting.num_rows:
                    yield waiting
            waiting = states
        if waiting is not None:
            yield waiting

    def finish(self, table: pa.Table) -> pa.Table:
        """Turn states into results."""
        columns = table.columns[: len(self.keys)]
        states = iter(table.columns[len(self.keys) :])
        for _, function in self._aggregations:
            function_states = [next(states) for _ in function.states]
            columns.append(function.finish(*function_states))
        return pa.Table.from_arrays(columns, schema=self.schema)


def _parse_outputs(schema: pa.Schema, keys: list[str], aggregations: Aggregations) -> Iterator[_Output]:
    if isinstance(aggregations, str | Aggregator):
        aggregations = {name: aggregations for name in schema.names if name not in keys}
        if not aggregations:
            raise ValueError("every column is a key; to count each key's rows, write {'n': ('*', 'count')}")
    if not isinstance(aggregations, Mapping):
        raise TypeError(
            f"aggregator must be like {{'amount': 'sum'}} or an fp.Aggregator, got {aggregations!r}"
        )
    for name, request in aggregations.items():
        if isinstance(request, tuple) and len(request) == 2:
            yield _Output(name, *request)
            continue
        column = schema.names[find_column(schema.names, name)]
        if isinstance(request, list):
            for index, function in enumerate(request):
                suffix = function if isinstance(function, str) else index
                yield _Output(f"{column}_{suffix}", column, function)
        else:
            yield _Output(column, column, request)


def _bind_output(output: _Output, schema: pa.Schema) -> _Aggregation:
    if (output.column, output.function) == ("*", "count"):
        input_name, data_type = None, pa.int32()
    else:
        field = schema.field(find_column(schema.names, output.column))
        input_name, data_type = field.name, _choose_value_type(field.type)
    if isinstance(output.function, Aggregator):
        return _Aggregation(input_name, bind_aggregator(output.function, output.column, data_type))
    check_choice(
        output.function, f"the function for {output.name!r}, if it is no fp.Aggregator,", FUNCTION_NAMES
    )
    return _Aggregation(input_name, bind_named_function(output.function, output.column, data_type))


def _check_unique_names(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(
                f"the output would have two columns named {name!r}; name the result, as in "
                f"{{'total': ({name!r}, 'sum')}}"
            )


def _group_adjacent_rows(keys: pa.Table) -> tuple[NDArray[np.int32], RowIndices]:
    """Return each row's group and each group's first row, given that equal keys are adjacent."""
    sort_keys = make_sort_keys(keys, comparable="within_table", allow_signed=True)
    if isinstance(sort_keys, np.ndarray) and sort_keys.dtype != np.uint64:
        sort_keys = sort_keys.astype(np.int64, copy=False).view(np.uint64)  # Only equality matters here.
    return group_runs(sort_keys)


def _estimate_width(data_type: pa.DataType) -> int:
    try:
        return data_type.byte_width
    except ValueError:
        return 8 * max(data_type.num_fields, 1)


def _choose_value_type(data_type: pa.DataType) -> pa.DataType:
    """Return a type for the same values that pyarrow's group-by takes."""
    data_type = strip_encoding(data_type)
    if pa.types.is_decimal(data_type) and data_type.byte_width < 16:
        return plain_type(data_type)
    return data_type


def _decode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    data_type = _choose_value_type(column.type)
    if data_type == column.type:
        return column
    return pa.chunked_array([cast_physical_form(chunk, data_type, "") for chunk in column.chunks], data_type)


def _normalize_floats(array: pa.Array) -> pa.Array:
    """Replace every NaN by the same NaN, and -0.0 by 0.0, at any depth."""
    data_type = array.type
    if pa.types.is_floating(data_type):
        values = to_numbers(array, f"f{data_type.byte_width}")
        with np.errstate(invalid="ignore"):
            return from_numbers(np.where(np.isnan(values), np.nan, values + 0), null_mask(array))
    if not contains_type(data_type, pa.types.is_floating):
        return array
    if pa.types.is_dictionary(data_type):
        dictionary = _normalize_floats(array.dictionary)
        return pa.DictionaryArray.from_arrays(array.indices, dictionary, ordered=data_type.ordered)
    return take_array(array, np.arange(len(array)), _normalize_floats)
