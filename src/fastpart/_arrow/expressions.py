"""Evaluates pyarrow expressions, and reads them as trees.

pyarrow has no call that shows an expression's parts. Its pickled form does: a list of steps, in a schema's metadata,
and one row that holds the literals and the options. An expression that cannot be read so is never pushed down.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from fastpart import _compute as pc
from fastpart._kernels.parquet.metadata import metadata_pairs

_Step = tuple[bytes, bytes]  # An operation, such as b"call" or b"literal", and its operand.
_CONNECTIVES = {"and": "and", "and_kleene": "and", "or": "or", "or_kleene": "or"}
_SMALL_TYPES = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def evaluate(expressions: Sequence[pc.Expression], table: pa.Table) -> list[pa.ChunkedArray]:
    from pyarrow import acero

    nodes = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions(list(expressions))),
    ]
    return acero.Declaration.from_sequence(nodes).to_table(use_threads=False).columns


def without_large_nulls(expression: pc.Expression) -> pc.Expression:
    """Replace the null literals of large_string and large_binary, on which Arrow's implicit casts abort the process."""
    if "null[large_" not in str(expression):
        return expression
    tree = ExpressionTree.of(expression)
    if tree is None:
        raise ValueError(
            f"cannot evaluate {expression}: give its null the type string or binary, or name its columns"
        )
    return expression if tree.root.function is None else tree.with_small_nulls().to_expression(tree.root)


@dataclass
class Term:
    """A part of an expression: a column, a literal, or a call of a function.

    Attributes:
        function: The function's name. Both kinds of "and" and of "or" have those names, and a chain is one call.
        column: The name of a whole column. It is None for a struct's field.
        steps: Where the term lies among the steps of the whole expression.
    """

    function: str | None = None
    arguments: list["Term"] = field(default_factory=list)
    options: pa.StructScalar | None = None
    column: str | None = None
    literal: pa.Scalar | None = None
    steps: slice = field(default_factory=lambda: slice(0))


class ExpressionTree:
    """An expression's ``root`` term, from which any part can be made an expression again."""

    def __init__(
        self, steps: list[_Step], constants: pa.RecordBatch, load: Callable[[Any], pc.Expression]
    ) -> None:
        self._steps, self._constants, self._load = steps, constants, load
        self._columns: dict[int, str] = {}  # The column that a step reads, or reads a field of.
        self.root = self._parse()

    @classmethod
    def of(cls, expression: pc.Expression) -> "ExpressionTree | None":
        """Return None if the expression cannot be read, as when it names a column by its position."""
        try:
            load, (pickled,) = expression.__reduce__()
            reader = pa.ipc.open_file(pickled)
            return cls(metadata_pairs(reader.schema), reader.get_batch(0), load)
        except (pa.ArrowException, ValueError, IndexError):
            return None

    def columns_in(self, term: Term) -> set[str]:
        return {
            self._columns[position]
            for position in range(term.steps.start, term.steps.stop)
            if position in self._columns
        }

    def is_deterministic(self, term: Term) -> bool:
        return (b"call", b"random") not in self._steps[term.steps]

    def with_small_nulls(self) -> "ExpressionTree":
        constants = [
            pa.nulls(1, _SMALL_TYPES[value.type])
            if value.null_count and value.type in _SMALL_TYPES
            else value
            for value in self._constants.columns
        ]
        return ExpressionTree(
            self._steps, pa.RecordBatch.from_arrays(constants, self._constants.schema.names), self._load
        )

    def to_expression(self, term: Term) -> pc.Expression:
        schema = self._constants.schema.with_metadata(pa.KeyValueMetadata(self._steps[term.steps]))
        stream = pa.BufferOutputStream()
        with pa.ipc.new_file(stream, schema) as writer:
            writer.write_batch(self._constants)
        return self._load(stream.getvalue())

    def _parse(self) -> Term:
        """Build the tree with a stack and no recursion, since a chain of thousands of conditions is as many levels deep."""
        open_calls, position = [Term()], 0
        while position < len(self._steps):
            start = position
            operation, operand = self._steps[position]
            position += 1
            if operation == b"call":
                open_calls.append(
                    Term(_CONNECTIVES.get(operand.decode(), operand.decode()), steps=slice(start, position))
                )
                continue
            if operation == b"options":
                open_calls[-1].options = self._constants.column(int(operand))[0]
                continue
            if operation == b"end":
                term = open_calls.pop()
                start = term.steps.start
            elif operation == b"literal":
                term = Term(literal=self._constants.column(int(operand))[0])
            elif operation == b"field_ref":
                term = Term(column=operand.decode())
                self._columns[start] = operand.decode()
            elif operation == b"nested_field_ref":
                term = Term()
                _, outermost_name = self._steps[position]
                self._columns[start] = outermost_name.decode()
                position += int(operand)
            else:
                raise ValueError(f"unknown step {operation!r}")
            term.steps, parent = slice(start, position), open_calls[-1]
            if term.function in ("and", "or") and term.function == parent.function:
                parent.arguments += term.arguments
            else:
                parent.arguments.append(term)
        (root,) = open_calls[0].arguments
        return root
