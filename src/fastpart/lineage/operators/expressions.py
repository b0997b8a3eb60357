"""Steps that evaluate pyarrow expressions."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches, as_table
from fastpart._arrow.expressions import ExpressionTree, evaluate, without_large_nulls
from fastpart._arrow.take import filter_rows
from fastpart._runtime.budget import Budget
from fastpart.keys.buffers import one_array


def _checked(expression: pc.Expression, step: str) -> pc.Expression:
    if not isinstance(expression, pc.Expression):
        raise TypeError(
            f"{step} takes a pyarrow expression, such as pc.field('amount') > 0, got {type(expression).__name__}"
        )
    return without_large_nulls(expression)


def _type_of(expression: pc.Expression, schema: pa.Schema, verb: str) -> pa.DataType:
    try:
        return evaluate([expression], pa.Table.from_batches([], schema))[0].type
    except pa.ArrowNotImplementedError as error:
        raise TypeError(f"cannot {verb} {expression}: {error}") from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot {verb} {expression}: {error}") from None


def columns_in(expression: pc.Expression, schema: pa.Schema) -> list[str] | None:
    """Return the columns that an expression names, or None if it goes by their positions."""
    if (tree := ExpressionTree.of(expression)) is None:
        return None
    named = tree.columns_in(tree.root)
    return [name for name in schema.names if name in named]


class Filter:
    def __init__(self, expression: pc.Expression, schema: pa.Schema) -> None:
        self.expression, self._schema = _checked(expression, "filter"), schema
        if (kind := _type_of(self.expression, schema, "filter by")) != pa.bool_():
            raise TypeError(f"a filter must be true or false, but {expression} is {kind}")

    def mask(self, table: pa.Table) -> pa.ChunkedArray:
        return evaluate([self.expression], table)[0]

    @cached_property
    def needed(self) -> list[str] | None:
        return columns_in(self.expression, self._schema)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            yield from filter_rows(batch, one_array(self.mask(as_table(batch))))


class WithColumns:
    """A column takes the place of one that has its name, or else comes last."""

    def __init__(self, columns: Mapping[str, pc.Expression], schema: pa.Schema) -> None:
        self._columns = {name: _checked(each, "with_columns") for name, each in columns.items()}
        fields = list(schema)
        for name, expression in self._columns.items():
            at = schema.names.index(name) if name in schema.names else len(fields)
            fields[at : at + 1] = [pa.field(name, _type_of(expression, schema, "compute"))]
        self.schema = pa.schema(fields)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            made = dict(
                zip(
                    self._columns,
                    map(one_array, evaluate(list(self._columns.values()), as_table(batch))),
                    strict=True,
                )
            )
            columns = [
                made[name] if name in made else batch.column(at) for at, name in enumerate(self.schema.names)
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
