"""Steps that evaluate pyarrow expressions."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.batches import Batches, as_table
from fastpart.io.budget import Budget
from fastpart.io.take import kept_rows
from fastpart.keys.buffers import one_array


def _evaluate(expressions: Sequence[pc.Expression], table: pa.Table) -> list[pa.ChunkedArray]:
    from pyarrow import acero

    nodes = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions(list(expressions))),
    ]
    return acero.Declaration.from_sequence(nodes).to_table(use_threads=False).columns


def _type_of(expression: pc.Expression, schema: pa.Schema, step: str, verb: str) -> pa.DataType:
    if not isinstance(expression, pc.Expression):
        raise TypeError(
            f"{step} takes a pyarrow expression, such as pc.field('amount') > 0, got {type(expression).__name__}"
        )
    try:
        return _evaluate([expression], pa.Table.from_batches([], schema))[0].type
    except pa.ArrowNotImplementedError as error:
        raise TypeError(f"cannot {verb} {expression}: {error}") from None
    except pa.ArrowInvalid as error:
        raise ValueError(f"cannot {verb} {expression}: {error}") from None


def columns_in(expression: pc.Expression, schema: pa.Schema) -> list[str] | None:
    """Return the columns that an expression names, or None if it goes by their positions."""
    text = str(expression)

    def is_needed(at: int) -> bool:
        try:
            _evaluate([expression], pa.Table.from_batches([], schema.remove(at)))
        except pa.ArrowException:
            return True
        return False

    return (
        None
        if "FieldPath" in text
        else [name for at, name in enumerate(schema.names) if name in text and is_needed(at)]
    )


class Filter:
    def __init__(self, expression: pc.Expression, schema: pa.Schema) -> None:
        self._expression, self._schema = expression, schema
        if (kind := _type_of(expression, schema, "filter", "filter by")) != pa.bool_():
            raise TypeError(f"a filter must be true or false, but {expression} is {kind}")

    def mask(self, table: pa.Table) -> pa.ChunkedArray:
        return _evaluate([self._expression], table)[0]

    @cached_property
    def needed(self) -> list[str] | None:
        return columns_in(self._expression, self._schema)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            yield from kept_rows(batch, one_array(self.mask(as_table(batch))))


class WithColumns:
    """A column takes the place of one that has its name, or else comes last."""

    def __init__(self, columns: Mapping[str, pc.Expression], schema: pa.Schema) -> None:
        self._columns, fields = dict(columns), list(schema)
        for name, expression in columns.items():
            at = schema.names.index(name) if name in schema.names else len(fields)
            fields[at : at + 1] = [pa.field(name, _type_of(expression, schema, "with_columns", "compute"))]
        self.schema = pa.schema(fields)

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for batch in inputs[0]:
            made = dict(
                zip(
                    self._columns,
                    map(one_array, _evaluate(list(self._columns.values()), as_table(batch))),
                    strict=True,
                )
            )
            columns = [
                made[name] if name in made else batch.column(at) for at, name in enumerate(self.schema.names)
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=self.schema)
