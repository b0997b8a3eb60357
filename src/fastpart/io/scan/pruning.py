"""Tells which buckets, partition folders and row groups can hold the rows that are wanted.

Pruning must never change an answer. So a filter is used only where it is made of these forms, joined by and, or and not:
a column compared with a literal of its own kind, ``isin`` such literals, and tests for null. A part that names only
partition columns may have any form, since it is evaluated on their very values. Any other part may be true or false.
"""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.expressions import ExpressionTree, Term, evaluate
from fastpart._arrow.take import to_mask
from fastpart.io.formats.parquet.statistics import (
    ColumnStatistics,
    RowGroupStatistics,
    comparable_type,
    has_usable_statistics,
    read_statistics,
)
from fastpart.io.scan.fragments import Fragment
from fastpart.keys.types import plain_type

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
_MAX_DEPTH = 64  # Of and, or and not within each other. What lies deeper is not used.


class RowFilter(Protocol):
    @property
    def schema(self) -> pa.Schema:
        """The columns that decide, in their plain types."""

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]: ...


class _ValueSet(NamedTuple):
    values: list[Any]  # In order, and of the column's `comparable_type`.
    has_null: bool

    @classmethod
    def of(cls, values: pa.Array | pa.ChunkedArray) -> Self:
        chunks = getattr(values, "chunks", [values])
        kind = comparable_type(values.type)
        distinct = {value for chunk in chunks for value in chunk.view(kind).to_pylist()}
        return cls(sorted(distinct - {None}), None in distinct)

    def may_be_in(self, column: ColumnStatistics) -> bool:
        if self.has_null and column.has_nulls:
            return True
        at = len(self.values) if column.least is None else bisect_left(self.values, column.least)
        return at < len(self.values) and self.values[at] <= column.greatest


@dataclass(frozen=True)
class KeyFilter:
    """Rows that have one of some keys."""

    schema: pa.Schema
    values: dict[str, _ValueSet]

    @classmethod
    def of(cls, keys: pa.Table) -> Self:
        schema = pa.schema([each for each in keys.schema if has_usable_statistics(each.type)])
        return cls(schema, {name: _ValueSet.of(keys[name]) for name in schema.names})

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]:
        return [all(self.values[name].may_be_in(own) for name, own in known.items()) for known in row_groups]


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

    def may_be_in(self, row_groups: list[RowGroupStatistics]) -> list[bool]:
        return self._may_be_true(partial(self._test_statistics, row_groups), len(row_groups))

    def may_be_under(self, pieces: Sequence[Fragment]) -> list[bool]:
        """Tell for each piece whether the condition can be true in its partition folder."""
        examples = {piece.partition: piece for piece in pieces}
        values = [piece.partition_values(self.schema) for piece in examples.values()]
        names = [name for name in self.schema.names if values and all(name in own for own in values)]
        if not names:
            return [True] * len(pieces)
        folders = pa.table({name: pa.array([own[name] for own in values]) for name in names})
        verdicts = self._may_be_true(partial(self._test_folders, folders), len(folders))
        by_partition = dict(zip(examples, verdicts, strict=True))
        return [by_partition[piece.partition] for piece in pieces]

    def values_of(self, name: str) -> pa.Array | None:
        """Return all the values of a column for which the condition can be true, or None if it does not list them."""
        return None if self._tree is None else self._list_values(self._tree.root, name, 0)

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
                return test(term) or unknown
            if depth > _MAX_DEPTH:
                return unknown
            true, false = np.array([find_outcomes(each, depth + 1) for each in term.arguments]).swapaxes(0, 1)
            if term.function == "invert":
                return _Outcomes(false[0], true[0])
            if term.function == "and":
                return _Outcomes(true.all(0), false.any(0))
            return _Outcomes(true.any(0), false.all(0))

        return (unknown if self._tree is None else find_outcomes(self._tree.root, 0)).true.tolist()

    def _test_folders(self, folders: pa.Table, term: Term) -> _Outcomes | None:
        assert self._tree is not None
        if self._tree.columns_in(term) <= set(folders.column_names) and self._tree.is_deterministic(term):
            with suppress(pa.ArrowException):  # If the fault is real, it shows when the rows are filtered.
                (result,) = evaluate([self._tree.to_expression(term)], folders)
                return _Outcomes(to_mask(result), to_mask(pc.invert(result)))
        return None

    def _test_statistics(self, row_groups: list[RowGroupStatistics], term: Term) -> _Outcomes | None:
        if term.steps.start not in self._tests_by_step:
            read = _read_column_test(term, self.schema)
            self._tests_by_step[term.steps.start] = read and (read, _ValueSet.of(read.literals))
        if (found := self._tests_by_step[term.steps.start]) is None:
            return None
        test, literals = found
        pairs = [
            _find_outcomes(test.function, literals, known[test.column])
            if test.column in known
            else (True, True)
            for known in row_groups
        ]
        return _Outcomes(*np.array(pairs, np.bool_).reshape(-1, 2).T)

    def _list_values(self, term: Term, name: str, depth: int) -> pa.Array | None:
        if term.function in ("and", "or") and depth <= _MAX_DEPTH:
            each = [self._list_values(argument, name, depth + 1) for argument in term.arguments]
            listed = [values for values in each if values is not None]
            if term.function == "and":
                return min(listed, key=len, default=None)
            return pa.concat_arrays(listed) if len(listed) == len(each) else None
        test = _read_column_test(term, self.schema)
        if test is not None and test.column == name and test.function in ("equal", "is_in", "is_null"):
            with suppress(pa.ArrowException):  # The column's type cannot hold a literal.
                return test.literals.cast(self.schema.field(name).type)
        return None


def _read_column_test(term: Term, schema: pa.Schema) -> _ColumnTest | None:
    """Return a term as one of the safe forms, if it is one."""
    function, arguments = term.function, term.arguments
    if function is None:  # A boolean column by itself.
        function, arguments = "equal", [term, Term(literal=pa.scalar(True))]
    if function in _MIRRORED and arguments[0].literal is not None:
        function, arguments = _MIRRORED[function], arguments[::-1]
    if not arguments or (column := arguments[0].column) not in schema.names:
        return None
    kind = schema.field(column).type
    if not has_usable_statistics(kind):
        return None
    if function in ("is_null", "is_valid"):
        literals = pa.nulls(1, kind)
    elif function == "is_in" and term.options is not None:
        literals = _make_comparable(term.options["value_set"].values, kind)
    elif function in _MIRRORED and arguments[1].literal is not None and arguments[1].literal.is_valid:
        literals = _make_comparable(pa.repeat(arguments[1].literal, 1), kind)
    else:
        return None
    return None if literals is None else _ColumnTest(str(column), function, literals)


def _make_comparable(literals: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Return literals in a type that compares with a column's statistics exactly as Arrow compares them with its rows."""
    types, own = pa.types, plain_type(literals.type)
    if types.is_integer(own) and (types.is_integer(kind) or types.is_decimal(kind)):
        is_safe, kind = True, own
    elif types.is_decimal(own):
        is_safe, kind = types.is_decimal(kind), own
    elif types.is_timestamp(kind):
        is_safe = (types.is_timestamp(own) and bool(own.tz) == bool(kind.tz)) or (
            own == pa.date32() and not kind.tz
        )
    else:
        is_safe = own == kind
    with suppress(pa.ArrowException):
        return literals.cast(kind) if is_safe else None
    return None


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
    may_equal, may_differ = literals.may_be_in(column), not column.least == column.greatest == literal
    return (may_equal, may_differ) if function == "equal" else (may_differ, may_equal)


def prune_row_groups(piece: Fragment, wanted: Sequence[RowFilter]) -> list[Fragment]:
    """Open a piece, and return its runs of row groups that can hold rows of all that is ``wanted``."""
    if not wanted or piece.format != "parquet":
        return [piece.opened()]
    piece = piece.opened(keeps_footer=True)
    sizes = piece.contents.row_groups or ()
    groups = list(piece.row_groups or range(len(sizes)))
    for each in wanted:
        verdicts = each.may_be_in(read_statistics(piece, each.schema, groups))
        groups = [group for group, is_kept in zip(groups, verdicts, strict=True) if is_kept]
    runs = (
        [group for _, group in run] for _, run in groupby(enumerate(groups), lambda pair: pair[1] - pair[0])
    )
    return [
        replace(piece, row_groups=range(run[0], run[-1] + 1), size=sum(sizes[at][1] for at in run))
        for run in runs
    ]
