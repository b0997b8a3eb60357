"""Steps that evaluate pyarrow expressions."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, as_table
from fastpart._arrow.expressions import ExpressionTree, evaluate, without_large_nulls
from fastpart._arrow.take import filter_rows, to_mask
from fastpart._runtime.budget import Budget
from fastpart.keys.buffers import to_single_array
from fastpart.lineage.operators.base import PartitionedTable, Projection, Step


def _check_expression(expression: pc.Expression, step: str) -> pc.Expression:
    if not isinstance(expression, pc.Expression):
        raise TypeError(
            f"{step} takes a pyarrow expression, such as pc.field('amount') > 0, got {type(expression).__name__}"
        )
    return without_large_nulls(expression)


def _infer_type(expression: pc.Expression, schema: pa.Schema, verb: str) -> pa.DataType:
    try:
        return evaluate([expression], pa.Table.from_batches([], schema))[0].type
    except pa.ArrowNotImplementedError as error:
        raise TypeError(f"cannot {verb} {expression}: {error}") from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot {verb} {expression}: {error}") from None


def list_columns_in(expression: pc.Expression, schema: pa.Schema) -> list[str] | None:
    """Return the columns that an expression names, or None if it refers to columns by position."""
    tree = ExpressionTree.of(expression)
    if tree is None:
        return None
    named = tree.columns_in(tree.root)
    return [name for name in schema.names if name in named]


class Filter(Step):
    """Keeps the rows for which an expression is true."""

    def __init__(self, expression: pc.Expression, schema: pa.Schema) -> None:
        self.expression, self._schema = _check_expression(expression, "filter"), schema
        result_type = _infer_type(self.expression, schema, "filter by")
        if result_type != pa.bool_():
            raise TypeError(f"a filter must be true or false, but {expression} is {result_type}")

    @cached_property
    def input_columns(self) -> list[str] | None:
        return list_columns_in(self.expression, self._schema)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            yield from filter_rows(batch, self.test_rows(as_table(batch)))

    @property
    def supports_small_jobs(self) -> bool:
        return True

    def run_on_all(
        self, inputs: Sequence[PartitionedTable], schema: pa.Schema, budget: Budget
    ) -> PartitionedTable:
        (parent,) = inputs
        keep = self.test_rows(parent.rows)
        batches: list[pa.RecordBatch] = []
        start = 0
        for batch in parent.rows.to_batches():
            batches += filter_rows(batch, keep.slice(start, batch.num_rows))
            start += batch.num_rows
        offsets = np.flatnonzero(to_mask(keep)).searchsorted(parent.offsets)
        return PartitionedTable(pa.Table.from_batches(batches, parent.rows.schema), offsets)

    def test_rows(self, table: pa.Table) -> pa.BooleanArray:
        return to_single_array(evaluate([self.expression], table)[0])


class WithColumns(Projection):
    """Computes columns. Each replaces the column that has its name, or else comes last."""

    def __init__(self, columns: Mapping[str, pc.Expression], schema: pa.Schema) -> None:
        self._expressions = {
            name: _check_expression(value, "with_columns") for name, value in columns.items()
        }
        fields = list(schema)
        for name, expression in self._expressions.items():
            field = pa.field(name, _infer_type(expression, schema, "compute"))
            if name in schema.names:
                fields[schema.names.index(name)] = field
            else:
                fields.append(field)
        self.schema = pa.schema(fields)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            results = evaluate(list(self._expressions.values()), as_table(batch))
            computed = dict(zip(self._expressions, map(to_single_array, results), strict=True))
            columns = [
                computed[name] if name in computed else batch.column(position)
                for position, name in enumerate(self.schema.names)
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
