"""Turns a Polars predicate into a pyarrow expression that is true at least wherever the predicate is.

The expression only chooses the files to read, and Polars still tests every row. So a part is translated only where
both libraries are known to agree, and any other part counts as true. They disagree on floats, for one: NaN is the
greatest value in Polars, and is neither greater nor less than any in Arrow.

Polars shows an expression's parts only as JSON, whose form may change. A form that is not known skips nothing.
"""

import io
import json
import logging
import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fastpart.io.formats.parquet.statistics import has_usable_statistics
from fastpart.io.scan.files import Files
from fastpart.io.scan.pruning import read_folder_values
from fastpart.keys.types import plain_type

logger = logging.getLogger(__name__)

_Part = dict[str, Any]  # A part of an expression, as JSON.

_COMPARISONS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtEq": operator.le,
    "Gt": operator.gt,
    "GtEq": operator.ge,
}
# The comparisons with the lower and the upper bound that each kind of is_between stands for.
_BOUNDS = {"Both": ("GtEq", "LtEq"), "Left": ("GtEq", "Lt"), "Right": ("Gt", "LtEq"), "None": ("Gt", "Lt")}
_ERRORS = (pl.exceptions.PolarsError, pa.ArrowException)


def translate_for_skipping(predicate: pl.Expr, files: Files, schema: pl.Schema) -> pc.Expression | None:
    """Return None if no part of the predicate can rule out a file."""
    try:
        root = json.loads(predicate.meta.serialize(format="json"))
        return _Translator(files, schema).translate(root, outcome=True)
    except (*_ERRORS, RecursionError) as error:
        logger.debug("The Polars filter skips no file, since it cannot be read: %s", error)
        return None


@dataclass(frozen=True)
class _Translator:
    files: Files
    schema: pl.Schema

    def translate(self, part: _Part, outcome: bool) -> pc.Expression | None:
        """Return an expression that is true at least where ``part`` has this outcome. None stands for every row."""
        match part:
            case {"Function": {"function": {"Boolean": "Not"}, "input": [argument]}}:
                return self.translate(argument, not outcome)
            case {
                "BinaryExpr": {
                    "op": "And" | "LogicalAnd" | "Or" | "LogicalOr" as name,
                    "left": left,
                    "right": right,
                }
            }:
                sides = [self.translate(side, outcome) for side in (left, right)]
                known = [side for side in sides if side is not None]
                needs_both = name.endswith("And") == outcome  # An "or" is false where both its sides are.
                if needs_both and known:
                    return reduce(operator.and_, known)
                return reduce(operator.or_, known) if len(known) == len(sides) else None
        try:
            test = self._translate_test(part)
            if test is not None:
                return test if outcome else ~test
            return self._list_folders(part, outcome)
        except (
            _ERRORS
        ):  # The column's type cannot hold a literal. A real fault shows when the rows are filtered.
            return None

    def _translate_test(self, part: _Part) -> pc.Expression | None:
        """Return an expression that is true where ``part`` is true, and false where it is false."""
        match part:
            case {"Column": name} if self.schema[name] == pl.Boolean:
                return pc.field(name)
            case {"BinaryExpr": {"op": name, "left": left, "right": right}}:
                return self._compare(name, left, right)
            case {"Function": {"function": {"Boolean": function}, "input": [column, *arguments]}}:
                return self._translate_function(function, column, arguments)
        return None

    def _translate_function(
        self, function: Any, column: _Part, arguments: list[_Part]
    ) -> pc.Expression | None:
        name = self._read_column(column)
        if name is None:
            return None
        match function, arguments:
            case "IsNull", []:
                return pc.field(name).is_null()
            case "IsNotNull", []:
                return pc.field(name).is_valid()
            case {"IsIn": _}, [{"Literal": _} as literal]:
                lists = _evaluate(literal)
                if len(lists) != 1 or lists.dtype != pl.List or lists.has_nulls():
                    return None
                values = self._cast_to_column(lists[0], name)
                return None if values is None else pc.field(name).isin(values)
            case {"IsBetween": {"closed": closed}}, [_, _] if closed in _BOUNDS:
                lower, upper = map(self._compare, _BOUNDS[closed], [column] * 2, arguments)
                return None if lower is None or upper is None else lower & upper
        return None

    def _compare(self, comparison: str, left: _Part, right: _Part) -> pc.Expression | None:
        column, literal = (right, left) if "Literal" in left else (left, right)
        name = self._read_column(column)
        if name is None or "Literal" not in literal or comparison not in (*_COMPARISONS, "EqValidity"):
            return None
        values = self._cast_to_column(_evaluate(literal), name)
        if values is None or len(values) != 1:
            return None
        if comparison == "EqValidity":  # eq_missing, for which null equals null, as it does for isin.
            return pc.field(name).isin(values)
        sides = (pc.field(name), pc.scalar(values[0]))
        return _COMPARISONS[comparison](*(sides if column is left else reversed(sides)))

    def _read_column(self, part: _Part) -> str | None:
        """Return the name of a column whose values both libraries order alike, if ``part`` has just its values."""
        match part:
            case {"Column": name} if has_usable_statistics(self._get_arrow_type(name)):
                return name
            case {"Cast": {"expr": {"Column": name} as column}}:
                # Polars widens a column to the type of the literal that it is compared with.
                (target,) = pl.LazyFrame(schema=self.schema).select(_load(part)).collect_schema().dtypes()
                return self._read_column(column) if _is_widening(self.schema[name], target) else None
        return None

    def _cast_to_column(self, values: pl.Series, name: str) -> pa.Array | None:
        """Return literals in a column's type, if Polars compares the two exactly. Arrow refuses a cast that loses."""
        column_type, literal_type = self.schema[name], values.dtype
        is_exact = (
            literal_type == column_type
            or _is_widening(literal_type, column_type)
            or _is_widening(column_type, literal_type)
            or (column_type.is_decimal() and literal_type.is_decimal())
        )
        return values.to_arrow().cast(self._get_arrow_type(name)) if is_exact else None

    def _list_folders(self, part: _Part, outcome: bool) -> pc.Expression | None:
        """Let Polars itself test the folders' values, if ``part`` names one partition column and nothing else."""
        if "AnonymousFunction" in json.dumps(part):  # A user's function is called only for rows.
            return None
        expression = _load(part)
        names = set(expression.meta.root_names())
        if len(names) != 1:
            return None
        (name,) = names
        folders = read_folder_values(self.files.files, pa.schema([(name, self._get_arrow_type(name))]))
        if not folders.num_columns:
            return None
        frame = pl.DataFrame(folders, schema={name: self.schema[name]})
        has_outcome = frame.select(expression.eq_missing(outcome)).to_series().to_arrow()
        return pc.field(name).isin(folders[name].filter(has_outcome).combine_chunks())

    def _get_arrow_type(self, name: str) -> pa.DataType:
        return plain_type(self.files.schema.field(name).type)


def _is_widening(source: pl.DataType, target: pl.DataType) -> bool:
    """Tell whether a cast between two types of numbers keeps every value."""
    if source.is_integer() and target.is_integer():
        ends = pl.select(least=source.min(), greatest=source.max())
        return ends.cast(target, strict=False).row(0) == ends.row(0)
    if source.is_decimal() and target.is_decimal():
        added_scale = target.scale - source.scale
        return 0 <= added_scale <= target.precision - source.precision
    return False


def _load(part: _Part) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(part)), format="json")


def _evaluate(literal: _Part) -> pl.Series:
    return pl.select(_load(literal)).to_series()
