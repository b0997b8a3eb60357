"""Tells which buckets, partition folders and row groups can hold the rows that are wanted.

Pruning must never change an answer. So a filter is used only where it is made of these forms, joined by and, or and not:
a column compared with a literal of a matching type, ``isin`` such literals, and tests for null. A part that names only
partition columns may have any form, since it is evaluated on their very values. Any other part may be true or false.
"""

import logging
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.expressions import ExpressionTree, Term, evaluate
from fastpart._arrow.take import take_array, to_mask
from fastpart.io.formats.interface import ColumnStatistics, RowGroupStatistics, StatisticsReader
from fastpart.io.formats.parquet.statistics import comparable_type, has_usable_statistics
from fastpart.io.scan.fragments import Fragment
from fastpart.keys.types import plain_type

logger = logging.getLogger(__name__)

_ORDERINGS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
# Each comparison with its two sides swapped.
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
    "equal": "equal",
    "not_equal": "not_equal",
}
_MAX_LISTED_KEYS = 4096
_MAX_FILTER_KEYS = 1 << 16  # The most combinations of a filter's values that are listed as keys.
_MAX_DEPTH = 64  # Of and, or and not within each other. What lies deeper is not used.


class RowFilter(Protocol):
    """Describes the wanted rows well enough to rule out row groups by their statistics."""

    @property
    def schema(self) -> pa.Schema:
        """The columns that decide, in their plain types."""

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]:
        """Tell for each row group whether it may hold a wanted row."""

    def may_be_under(self, fragments: Sequence[Fragment]) -> list[bool]:
        """Tell for each fragment whether its partition folder may hold a wanted row."""


class _ValueSet(NamedTuple):
    values: list[Any]  # In order, and of the column's `comparable_type`.
    has_null: bool
    is_range: bool = False  # Whether it has only the least and the greatest, and stands for all between them.

    @classmethod
    def of(cls, values: pa.Array | pa.ChunkedArray) -> Self:
        column_type = comparable_type(values.type)
        chunks = [chunk.view(column_type) for chunk in getattr(values, "chunks", [values])]
        distinct = {value for chunk in chunks for value in chunk.to_pylist()}
        return cls(sorted(distinct - {None}), None in distinct)

    @classmethod
    def covering(cls, values: pa.ChunkedArray) -> Self:
        """Return a set that has at least these values. A great many would hit nearly every row group in their range."""
        if len(values) - values.null_count <= _MAX_LISTED_KEYS:
            return cls.of(values)
        column_type = comparable_type(values.type)
        ends = pc.min_max(pa.chunked_array([chunk.view(column_type) for chunk in values.chunks], column_type))
        return cls([ends["min"].as_py(), ends["max"].as_py()], values.null_count > 0, is_range=True)

    def may_be_in(self, column: ColumnStatistics) -> bool:
        if self.has_null and column.has_nulls:
            return True
        if column.least is None:
            return False
        if self.is_range:
            return self.values[0] <= column.greatest and column.least <= self.values[-1]
        index = bisect_left(self.values, column.least)
        return index < len(self.values) and self.values[index] <= column.greatest


@dataclass(frozen=True)
class KeyFilter:
    """Rows that have one of some keys."""

    schema: pa.Schema
    values: dict[str, _ValueSet]

    @classmethod
    def of(cls, keys: pa.Table) -> Self:
        """``keys`` must have plain types."""
        schema = pa.schema([field for field in keys.schema if has_usable_statistics(field.type)])
        return cls(schema, {name: _ValueSet.covering(keys[name]) for name in schema.names})

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]:
        return [self._may_be_in_group(statistics) for statistics in row_groups]

    def may_be_under(self, fragments: Sequence[Fragment]) -> list[bool]:
        verdicts = {}
        for partition, example in {fragment.partition: fragment for fragment in fragments}.items():
            values = example.partition_values(self.schema)
            verdicts[partition] = self._may_be_in_group(
                {name: _describe_constant(value) for name, value in values.items()}
            )
        return [verdicts[fragment.partition] for fragment in fragments]

    def _may_be_in_group(self, statistics: RowGroupStatistics) -> bool:
        for name, column in statistics.items():  # noqa: SIM110 - A generator would double the time.
            if not self.values[name].may_be_in(column):
                return False
        return True


def _describe_constant(value: pa.Scalar) -> ColumnStatistics:
    comparable = pa.repeat(value, 1).view(comparable_type(value.type))[0].as_py()
    return ColumnStatistics(comparable, comparable, has_nulls=comparable is None)


class _Outcomes(NamedTuple):
    """For each folder or row group, whether a condition may be true for some row, and whether it may be false."""

    true: NDArray[np.bool_]
    false: NDArray[np.bool_]


class _ColumnTest(NamedTuple):
    """One of the safe forms: ``function`` of a column and of some ``literals``, which compare with it exactly."""

    column: str
    function: str
    literals: pa.Array


@dataclass(frozen=True)
class ExpressionFilter:
    """Rows for which an expression is true."""

    expression: pc.Expression
    schema: pa.Schema

    @classmethod
    def of(cls, expression: pc.Expression, schema: pa.Schema, columns: Sequence[str]) -> Self:
        """``columns`` are those of the schema that the expression names."""
        return cls(expression, pa.schema([(name, plain_type(schema.field(name).type)) for name in columns]))

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]:
        return self._may_be_true(partial(self._test_statistics, row_groups), len(row_groups))

    def may_be_under(self, fragments: Sequence[Fragment]) -> list[bool]:
        """Tell for each fragment whether the condition can be true in its partition folder."""
        folders = read_folder_values(fragments, self.schema)
        if not folders.num_columns:
            return [True] * len(fragments)
        verdicts = self._may_be_true(partial(self._test_folders, folders), len(folders))
        logger.debug(
            "skipping %d of %d partition folders by the filter", verdicts.count(False), len(verdicts)
        )
        partitions = dict.fromkeys(fragment.partition for fragment in fragments)
        by_partition = dict(zip(partitions, verdicts, strict=True))
        return [by_partition[fragment.partition] for fragment in fragments]

    def list_keys(self, names: Sequence[str]) -> pa.Table | None:
        """Return all the values of some columns for which the condition can be true, or None if it does not list them."""
        return None if self._tree is None else self._list_keys(self._tree.root, names, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpressionFilter, (self.expression, self.schema)

    @cached_property
    def _tree(self) -> ExpressionTree | None:
        return ExpressionTree.of(self.expression)

    @cached_property
    def _tests_by_step(self) -> dict[int, tuple[_ColumnTest, _ValueSet] | None]:
        """Each term is read once, however many files it is tried on."""
        return {}

    def _may_be_true(self, test: Callable[[Term], _Outcomes | None], count: int) -> list[bool]:
        unknown = _Outcomes(np.ones(count, np.bool_), np.ones(count, np.bool_))

        def find_outcomes(term: Term, depth: int) -> _Outcomes:
            if term.function not in ("and", "or", "invert"):
                return test(term) or test(_without_null_guard(term)) or unknown
            if depth > _MAX_DEPTH:
                return unknown
            arguments = [find_outcomes(argument, depth + 1) for argument in term.arguments]
            if term.function == "invert":
                (argument,) = arguments
                return _Outcomes(true=argument.false, false=argument.true)
            true: Any = np.array([argument.true for argument in arguments])
            false: Any = np.array([argument.false for argument in arguments])
            if term.function == "and":
                return _Outcomes(true.all(axis=0), false.any(axis=0))
            return _Outcomes(true.any(axis=0), false.all(axis=0))

        if self._tree is None:
            return [True] * count
        return find_outcomes(self._tree.root, 0).true.tolist()

    def _test_folders(self, folders: pa.Table, term: Term) -> _Outcomes | None:
        assert self._tree is not None
        if self._tree.columns_in(term) <= set(folders.column_names) and self._tree.is_deterministic(term):
            with suppress(pa.ArrowException):  # If the fault is real, it shows when the rows are filtered.
                (result,) = evaluate([self._tree.to_expression(term)], folders)
                return _Outcomes(to_mask(result), to_mask(pc.invert(result)))
        return None

    def _test_statistics(self, row_groups: list[RowGroupStatistics], term: Term) -> _Outcomes | None:
        step = term.steps.start
        if step not in self._tests_by_step:
            test = _read_column_test(term, self.schema)
            self._tests_by_step[step] = None if test is None else (test, _ValueSet.of(test.literals))
        parsed = self._tests_by_step[step]
        if parsed is None:
            return None
        test, literals = parsed
        true, false = np.ones((2, len(row_groups)), np.bool_)
        for index, statistics in enumerate(row_groups):
            if test.column in statistics:
                true[index], false[index] = _find_outcomes(test.function, literals, statistics[test.column])
        return _Outcomes(true, false)

    def _list_keys(self, term: Term, names: Sequence[str], depth: int) -> pa.Table | None:
        """``(a = 1 and b = 2) or (a = 3 and b = 4)`` lists two keys, where the values of each column would make four."""
        by_argument = []
        if len(names) > 1 and term.function in ("and", "or") and depth <= _MAX_DEPTH:
            by_argument = [self._list_keys(argument, names, depth + 1) for argument in term.arguments]
        listed = [keys for keys in by_argument if keys is not None]
        if term.function == "or" and by_argument:
            return pa.concat_tables(listed) if len(listed) == len(by_argument) else None
        values_by_column: list[Any] = [self._list_values(term, name, depth) for name in names]
        if all(values is not None for values in values_by_column):
            counts = tuple(map(len, values_by_column))
            if math.prod(counts) <= _MAX_FILTER_KEYS:
                combinations = np.indices(counts).reshape(len(counts), -1)
                listed.append(pa.table(list(map(take_array, values_by_column, combinations)), list(names)))
        return min(listed, key=len, default=None)

    def _list_values(self, term: Term, name: str, depth: int) -> pa.Array | None:
        term = _without_null_guard(term)
        if term.function in ("and", "or") and depth <= _MAX_DEPTH:
            by_argument = [self._list_values(argument, name, depth + 1) for argument in term.arguments]
            listed = [values for values in by_argument if values is not None]
            if term.function == "and":
                return min(listed, key=len, default=None)
            return pa.concat_arrays(listed) if len(listed) == len(by_argument) else None
        test = _read_column_test(term, self.schema)
        if test is not None and test.column == name and test.function in ("equal", "is_in", "is_null"):
            with suppress(pa.ArrowException):  # The column's type cannot hold a literal.
                return test.literals.cast(self.schema.field(name).type)
        return None


def read_folder_values(fragments: Sequence[Fragment], schema: pa.Schema) -> pa.Table:
    """Return a row for each partition folder, with those of the schema's columns that all the folders give a value."""
    examples = {fragment.partition: fragment for fragment in fragments}
    rows = [fragment.partition_values(schema) for fragment in examples.values()]
    names = [name for name in schema.names if rows and all(name in row for row in rows)]
    return pa.table({name: pa.array([row[name] for row in rows]) for name in names})


def _without_null_guard(term: Term) -> Term:
    """Return ``x`` for ``if_else(c, x, null)``, which is true or false only where ``x`` is. Engines write SQL's IN so."""
    if term.function == "if_else":
        _, first, second = term.arguments
        for branch, other in ((first, second), (second, first)):
            if other.literal is not None and not other.literal.is_valid:
                return branch
    return term


def _read_column_test(term: Term, schema: pa.Schema) -> _ColumnTest | None:
    """Return a term as one of the safe forms, if it is one."""
    function, arguments = term.function, term.arguments
    if function is None:  # A boolean column by itself.
        function, arguments = "equal", [term, Term(literal=pa.scalar(True))]
    if function in _MIRRORED and arguments[0].literal is not None:
        function, arguments = _MIRRORED[function], arguments[::-1]
    if not arguments or arguments[0].column not in schema.names:
        return None
    column = arguments[0].column
    column_type = schema.field(column).type
    if not has_usable_statistics(column_type):
        return None
    if function in ("is_null", "is_valid"):
        literals = pa.nulls(1, column_type)
    elif function == "is_in" and term.options is not None:
        literals = _make_comparable(term.options["value_set"].values, column_type)
    elif function in _MIRRORED and arguments[1].literal is not None and arguments[1].literal.is_valid:
        literals = _make_comparable(pa.repeat(arguments[1].literal, 1), column_type)
    else:
        return None
    return None if literals is None else _ColumnTest(str(column), function, literals)


def _make_comparable(literals: pa.Array, column_type: pa.DataType) -> pa.Array | None:
    """Return literals in a type that compares with a column's statistics exactly as Arrow compares them with its rows."""
    common_type = _find_common_type(plain_type(literals.type), column_type)
    if common_type is None:
        return None
    try:
        return literals.cast(common_type)
    except pa.ArrowException:
        return None


def _find_common_type(literal_type: pa.DataType, column_type: pa.DataType) -> pa.DataType | None:
    types = pa.types
    # Python compares integers and decimals exactly, whatever their widths.
    if types.is_integer(literal_type) and (types.is_integer(column_type) or types.is_decimal(column_type)):
        return literal_type
    if types.is_decimal(literal_type):
        return literal_type if types.is_decimal(column_type) else None
    if types.is_timestamp(column_type) and types.is_timestamp(literal_type):
        is_safe = bool(literal_type.tz) == bool(column_type.tz)
    elif types.is_timestamp(column_type):
        is_safe = literal_type == pa.date32() and not column_type.tz
    else:
        is_safe = literal_type == column_type
    return column_type if is_safe else None


def _find_outcomes(function: str, literals: _ValueSet, column: ColumnStatistics) -> tuple[bool, bool]:
    """Tell whether a test may be true, and whether it may be false, for a row of a column with these statistics."""
    has_values = column.least is not None
    if function == "is_null":
        return column.has_nulls, has_values
    if function == "is_valid":
        return has_values, column.has_nulls
    if function == "is_in":
        return literals.may_be_in(column), True
    if not has_values:  # A comparison with null is neither true nor false.
        return False, False
    (literal,) = literals.values
    if function in _ORDERINGS:
        at_ends = [_ORDERINGS[function](end, literal) for end in (column.least, column.greatest)]
        return any(at_ends), not all(at_ends)
    may_equal = literals.may_be_in(column)
    may_differ = column.least != literal or column.greatest != literal
    return (may_equal, may_differ) if function == "equal" else (may_differ, may_equal)


def prune_files(fragments: Sequence[Fragment], wanted: Sequence[RowFilter]) -> list[bool]:
    """Tell for each fragment, without opening it, whether it may hold rows that pass all the ``wanted`` filters."""
    by_folder = [row_filter.may_be_under(fragments) for row_filter in wanted]
    return [
        all(verdicts) and passes_listed_statistics(fragment, wanted)
        for fragment, *verdicts in zip(fragments, *by_folder, strict=True)
    ]


def passes_listed_statistics(fragment: Fragment, wanted: Sequence[RowFilter]) -> bool:
    for row_filter in wanted:
        statistics = fragment.read_listed_statistics(row_filter.schema)
        if statistics and row_filter.may_be_in([statistics]) == [False]:
            logger.debug("skipping %s by what its table lists of it", fragment.name)
            return False
    return True


def prune_row_groups(fragment: Fragment, wanted: Sequence[RowFilter]) -> list[Fragment]:
    """Open a fragment, and return its runs of row groups that may hold rows that pass all the ``wanted`` filters."""
    if not wanted or not fragment.file_format.has_row_groups:
        return [fragment.open()]
    if not fragment.is_open and not passes_listed_statistics(fragment, wanted):
        return []
    fragment = fragment.open(keeps_footer=True)
    sizes = fragment.metadata.row_groups or ()
    candidates = fragment.row_groups or range(len(sizes))
    readers = get_statistics_readers(fragment, wanted)
    kept = choose_row_groups(fragment.name, fragment.metadata.footer, candidates, wanted, readers)
    if kept and len(kept) == len(candidates):
        return [fragment]
    return [
        replace(fragment, row_groups=run, size=sum(sizes[index].stored_bytes for index in run))
        for run in _find_consecutive_runs(kept)
    ]


def get_statistics_readers(fragment: Fragment, wanted: Sequence[RowFilter]) -> list[StatisticsReader]:
    """Return what reads the statistics for each filter, from any file that is like this open one."""

    def make_reader(schema: pa.Schema) -> StatisticsReader:
        positions = fragment.find_file_columns(schema.names)
        columns = {position: schema.field(name) for name, position in positions.items()}
        return fragment.file_format.make_statistics_reader(fragment.metadata, columns)

    cache = fragment.get_cache().statistics_readers
    return [fragment.get_shared(cache, make_reader, row_filter.schema) for row_filter in wanted]


def choose_row_groups(
    file_name: str,
    footer: Any,
    candidates: Sequence[int],
    wanted: Sequence[RowFilter],
    readers: Sequence[StatisticsReader],
) -> list[int]:
    """Return those of a file's row groups whose statistics pass all the filters."""
    kept = list(candidates)
    for row_filter, read_statistics in zip(wanted, readers, strict=True):
        kept = list(compress(kept, row_filter.may_be_in(read_statistics(footer, kept))))
    if len(kept) < len(candidates):
        num_skipped = len(candidates) - len(kept)
        logger.debug(
            "skipping %d of %d row groups of %s by their statistics", num_skipped, len(candidates), file_name
        )
    return kept


def _find_consecutive_runs(indices: list[int]) -> list[range]:
    runs: list[range] = []
    for index in indices:
        if runs and runs[-1].stop == index:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    return runs
