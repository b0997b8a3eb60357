"""The steps that pass each partition, or each pair of them, through the user's function."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from fastpart._arrow.batches import Batches, cast_rows, describe_schema
from fastpart._runtime.budget import Budget
from fastpart.io.scan.opening import iter_sources
from fastpart.io.scan.source import Source
from fastpart.keys.casts import cast_exactly
from fastpart.keys.types import is_alike_by_name, plain_type
from fastpart.lineage.operators.base import Step


class MapPartitions(Step):
    """Casts what the function returns to `schema`, which is either declared or inferred from a call on no rows."""

    calls_user_function = True
    method_name = "map_partitions"

    def __init__(
        self,
        function: Callable[..., Any],
        input_schemas: Sequence[pa.Schema],
        schema: pa.Schema | None,
        with_index: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"{self.method_name} takes a function of streams of batches, got {function!r}")
        self._function, self._input_schemas, self._with_index = function, input_schemas, with_index
        self._is_declared = schema is not None
        self.schema: pa.Schema = self._infer_schema() if schema is None else pa.schema(schema)

    @property
    def label(self) -> str:
        return f"{self.method_name}({getattr(self._function, '__name__', type(self._function).__name__)})"

    def __call__(self, partition: int, inputs: Sequence[Batches], budget: Budget) -> Batches:
        for result in self._call_function(partition, inputs):
            for table in result.tables():
                if not table.num_rows:
                    continue
                for batch in table.to_batches():
                    yield batch if batch.schema.equals(self.schema) else self._cast_to_schema(batch)

    def _call_function(self, partition: int, inputs: Sequence[Iterable[pa.RecordBatch]]) -> Iterator[Source]:
        readers = list(map(pa.RecordBatchReader.from_batches, self._input_schemas, inputs))
        arguments = [partition, *readers] if self._with_index else readers
        return iter_sources(self._function(*arguments))

    def _infer_schema(self) -> pa.Schema:
        """Call the function on no rows. Where that shows no type, assume the input's; a wrong guess raises later."""
        inputs = [[_make_empty_batch(schema)] for schema in self._input_schemas]
        try:
            returned = next(self._call_function(0, inputs)).schema
        except Exception:  # The function may need rows. If it has a real fault, that shows when it runs.
            return self._input_schemas[0]
        input_types = {field.name: field.type for schema in reversed(self._input_schemas) for field in schema}
        fields = []
        for field in returned:
            is_unknown = field.type == pa.null() and field.name in input_types
            fields.append(field.with_type(input_types[field.name]) if is_unknown else field)
        return pa.schema(fields)

    def _cast_to_schema(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        remedy = f"give {self.method_name} its schema="
        if batch.schema.names == self.schema.names:
            pairs = zip(batch.schema.types, self.schema.types, strict=True)
            typed = [(got, wanted) for got, wanted in pairs if got != pa.null()]
            if self._is_declared or all(is_alike_by_name(got, wanted) for got, wanted in typed):
                return cast_rows(batch, self.schema)
            # pandas holds decimals as objects, from whose values pyarrow guesses a precision.
            if all(
                is_alike_by_name(_erase_precision(got), _erase_precision(wanted)) for got, wanted in typed
            ):
                try:
                    return cast_rows(batch, self.schema, cast_exactly)
                except ValueError as error:
                    raise ValueError(f"{error}; {remedy}") from None
        advice = "" if self._is_declared else f", as it seemed to on no rows; {remedy}"
        raise TypeError(
            f"the function returned {describe_schema(batch.schema)}, not {describe_schema(self.schema)}{advice}"
        )


class ZipPartitions(MapPartitions):
    """Gives the function one stream for each of two inputs."""

    reads_inputs_together = True
    method_name = "zip_partitions"


def _make_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _erase_precision(data_type: pa.DataType) -> pa.DataType:
    """Replace every decimal type within a type by the same one."""
    return plain_type(data_type, lambda leaf: pa.decimal128(1) if pa.types.is_decimal(leaf) else leaf)
