"""Combines a table's rows by key: values into states, states into fewer states, and states into results."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import RowIndices, concat_chunks, take_array, take_table
from fastpart._checks import check_choice
from fastpart._kernels.aggregate.combine import group_rows, group_runs
from fastpart._kernels.order.sort import sort_parts
from fastpart.keys.buffers import from_numbers, null_mask, to_numbers
from fastpart.keys.casts import change_form
from fastpart.keys.names import find_column
from fastpart.keys.order import plain_integers
from fastpart.keys.types import contains_type, decoded_form, plain_type
from fastpart.shuffle.aggregate.aggregator import Aggregator, user_function
from fastpart.shuffle.aggregate.functions import NAMES, Function, Groups, named_function
from fastpart.shuffle.ordering import comparable

Aggregations = str | Aggregator | Mapping[str, Any]

_GROUPING_BYTES = 96  # For each row, if every key is new: two hash tables, an id and a first row.
_MIN_SAMPLED_ROWS = 1 << 14


class Combiner:
    def __init__(self, schema: pa.Schema, keys: Sequence[str], aggregations: Aggregations) -> None:
        self.keys = list(dict.fromkeys(keys))
        self._inputs: list[str | None] = []
        self._functions: list[Function] = []
        key_fields = [schema.field(key) for key in self.keys]
        states, results = [], []
        self.picked = {
            key: key for key in self.keys
        }  # The results that are values of an input column, with its name.
        self.calls_user_functions = False
        for name, column, function in _outputs(schema, self.keys, aggregations):
            at = None if (column, function) == ("*", "count") else find_column(schema.names, column)
            kind = pa.int32() if at is None else _grouped_type(schema.types[at])
            if isinstance(function, Aggregator):
                bound, self.calls_user_functions = user_function(function, column, kind), True
            else:
                check_choice(function, f"the function for {name!r}, if it is no fp.Aggregator,", NAMES)
                bound = named_function(function, column, kind)
            self._inputs.append(None if at is None else schema.names[at])
            self._functions.append(bound)
            if function in ("min", "max") and at is not None:
                self.picked[name] = schema.names[at]
            states += [(f"{name}: state {step}", state.type) for step, state in enumerate(bound.states)]
            results.append((name, bound.type))
        self.state_schema, self.schema = pa.schema(key_fields + states), pa.schema(key_fields + results)
        if twice := [name for name in self.schema.names if self.schema.names.count(name) > 1]:
            raise ValueError(
                f"the output would have two columns named {twice[0]!r}; name the result, as in "
                f"{{'total': ({twice[0]!r}, 'sum')}}"
            )
        self.input_names = list(
            dict.fromkeys(self.keys + [name for name in self._inputs if name is not None])
        )
        self.row_bytes = _GROUPING_BYTES + sum(3 * _width(kind) for _, kind in states)

    def made_alike(self, table: pa.Table) -> pa.Table:
        """Return the columns that matter, with one NaN and one zero in the keys, so that a group has one home."""
        table = table.select(self.input_names)
        for at, field in enumerate(table.schema):
            if at < len(self.keys) and contains_type(field.type, pa.types.is_floating):
                chunks = [_alike(chunk) for chunk in table.column(at).chunks]
                table = table.set_column(at, field, pa.chunked_array(chunks, field.type))
        return table

    def with_whole_keys(self, table: pa.Table) -> pa.Table:
        """Join the chunks of the key columns of what `made_alike` gave, or else each later step would."""
        for at, column in enumerate(table.columns[: len(self.keys)]):
            if column.num_chunks > 1 and (whole := concat_chunks(column.chunks)) is not None:
                table = table.set_column(at, table.field(at), whole)
        return table

    def combine(
        self,
        table: pa.Table,
        merging: bool,
        bounds: Any = None,
        *,
        codes: Any = None,
        expected: float = 0,
        descending: bool | None = None,
    ) -> tuple[pa.Table, RowIndices]:
        """Return a row of states for each key in each part, and where the keys first appear.

        They come in that order, or sorted if ``descending`` is stated. ``codes`` may give the keys, if `comparable`,
        and ``expected`` their number.
        """
        keys, bounds = table.select(self.keys), [0, table.num_rows] if bounds is None else bounds
        codes = comparable(keys) if codes is None else codes
        ids, firsts = group_rows(codes, bounds, int(expected))
        if descending is not None:
            sort_parts(codes, firsts, firsts.searchsorted(bounds), descending)
            ranks = np.empty(len(firsts), np.int32)
            ranks[ids[firsts]] = np.arange(len(firsts), dtype=np.int32)
            ids = ranks.take(ids)
        groups = Groups(ids, len(firsts), descending is not None)
        return self._fold(table, take_table(keys, firsts), groups, merging), firsts

    def guess_keys(self, table: pa.Table, codes: Any) -> float:
        """Return about how many keys there are, from the repeats in a sample. Hot keys make it an underestimate."""
        rows = table.num_rows
        if rows < _MIN_SAMPLED_ROWS:
            return 0
        drawn = np.random.default_rng(0).integers(0, rows, 16 * math.isqrt(rows))
        sample = drawn[group_rows(drawn.view(np.uint64), [0, len(drawn)])[1]]
        keys = comparable(take_table(table.select(self.keys), sample)) if codes is None else codes[sample]
        _, distinct = group_rows(keys, [0, len(sample)])
        # If a row shares its key with r others, about r * n**2 / (2 * rows) of n sampled rows repeat a key.
        return rows / (1 + (len(sample) - len(distinct)) * 2 * rows / len(sample) ** 2)

    def uncombined(self, table: pa.Table) -> pa.Table:
        """Give each row a state of its own."""
        groups = Groups(np.arange(table.num_rows, dtype=np.int32), table.num_rows)
        return self._fold(table, table.select(self.keys), groups, False)

    def _fold(self, table: pa.Table, keys: pa.Table, groups: Groups, merging: bool) -> pa.Table:
        old_states, later = iter(table.columns[len(self.keys) :]), []
        for name, function in zip(self._inputs, self._functions, strict=True):
            if merging:
                later += [state.fold(groups, next(old_states), True) for state in function.states]
            else:
                values = (
                    pa.chunked_array([from_numbers(groups.ids)]) if name is None else _decoded(table[name])
                )
                later += [state.fold(groups, values, False) for state in function.states]
        return pa.Table.from_arrays(keys.columns + [state() for state in later], schema=self.state_schema)

    def combine_sorted(self, tables: Iterable[pa.Table], merging: bool) -> Iterator[pa.Table]:
        """Combine rows that come in key order. Each table's last key is held back, since the next may go on with it."""
        last = None
        for table in filter(len, tables):
            keys = table.select(self.keys)
            plain = plain_integers(*keys.columns)
            ids, firsts = group_runs(
                comparable(keys) if plain is None else plain.astype(np.int64, copy=False).view(np.uint64)
            )
            states = self._fold(table, take_table(keys, firsts), Groups(ids, len(firsts)), merging)
            if last is not None:
                seam = pa.concat_tables([last, states.slice(0, 1)])
                seam = (
                    seam
                    if len(group_runs(comparable(seam.select(self.keys)))[1]) > 1
                    else self.combine(seam, merging=True)[0]
                )
                states = pa.concat_tables([seam, states.slice(1)])
            last = states.slice(states.num_rows - 1)
            if states.num_rows > 1:
                yield states.slice(0, states.num_rows - 1)
        if last is not None:
            yield last

    def finish(self, table: pa.Table) -> pa.Table:
        keys, states = table.columns[: len(self.keys)], iter(table.columns[len(self.keys) :])
        results = [function.finish(*(next(states) for _ in function.states)) for function in self._functions]
        return pa.Table.from_arrays(keys + results, schema=self.schema)


def _outputs(
    schema: pa.Schema, keys: list[str], aggregations: Aggregations
) -> Iterator[tuple[str, str, Any]]:
    """Yield each result's name, its column and its function."""
    if isinstance(aggregations, str | Aggregator):
        aggregations = {name: aggregations for name in schema.names if name not in keys}
        if not aggregations:
            raise ValueError("every column is a key; to count each key's rows, write {'n': ('*', 'count')}")
    if not isinstance(aggregations, Mapping):
        raise TypeError(
            f"aggregator must be like {{'amount': 'sum'}} or an fp.Aggregator, got {aggregations!r}"
        )
    for name, wanted in aggregations.items():
        if isinstance(wanted, tuple) and len(wanted) == 2:
            yield name, *wanted
            continue
        column = schema.names[find_column(schema.names, name)]
        if isinstance(wanted, list):
            yield from (
                (f"{column}_{each if isinstance(each, str) else at}", column, each)
                for at, each in enumerate(wanted)
            )
        else:
            yield column, column, wanted


def _width(kind: pa.DataType) -> int:
    try:
        return kind.byte_width
    except ValueError:
        return 8 * max(kind.num_fields, 1)


def _grouped_type(kind: pa.DataType) -> pa.DataType:
    """Return a form that pyarrow's group-by takes."""
    kind = decoded_form(kind)
    return plain_type(kind) if pa.types.is_decimal(kind) and kind.byte_width < 16 else kind


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if (kind := _grouped_type(column.type)) == column.type:
        return column
    return pa.chunked_array([change_form(chunk, kind, "") for chunk in column.chunks], kind)


def _alike(array: pa.Array) -> pa.Array:
    kind = array.type
    if pa.types.is_floating(kind):
        values = to_numbers(array, f"f{kind.byte_width}")
        with np.errstate(invalid="ignore"):
            return from_numbers(np.where(np.isnan(values), np.nan, values + 0), null_mask(array))
    if not contains_type(kind, pa.types.is_floating):
        return array
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(array.indices, _alike(array.dictionary), ordered=kind.ordered)
    return take_array(array, np.arange(len(array)), _alike)
