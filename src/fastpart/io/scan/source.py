"""What every source of rows offers, whether it is files, a table in memory or a stream."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import Batches, as_table, cast_batches, cast_rows, slice_by_bytes
from fastpart._arrow.metadata import drop_stale_metadata
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.scan.inferred_types import InferredTypes, check_varchar
from fastpart.keys import Types, parse_type
from fastpart.keys.casts import cast_exactly
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, resolve_names
from fastpart.keys.types import VARCHAR, plain_type, with_field_names_of


@dataclass(frozen=True, kw_only=True, repr=False)
class Source:
    """A schema, and rows to come.

    Attributes:
        schema: That of every batch.
        keys: The columns that were named as keys, in the source's spelling.
        inferred_types: The checks for the columns whose types are inferred.
    """

    schema: pa.Schema
    keys: tuple[str, ...] = ()
    inferred_types: InferredTypes = field(default_factory=dict)

    @property
    def size(self) -> int:
        """How far `batches` advances its progress meter in all, or 0 if that is not known."""
        return 0

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        raise NotImplementedError

    def tables(self) -> Iterator[pa.Table]:
        """Yield the rows in whatever parts they come in."""
        return map(as_table, self.batches())

    def with_keys(self, names: Names | None) -> Self:
        return replace(self, keys=tuple(resolve_names(self.schema.names, names))) if names else self

    def with_types(self, types: Types, *, by_position: bool = False) -> Self:
        """Return a source that casts these columns, without loss or not at all, and no longer counts their types as inferred.

        Struct fields match by name. A partitioner's ``types`` go ``by_position``, as they do in ``assign``.
        """
        if types is None:
            return self
        schema, inferred_types = self.schema, dict(self.inferred_types)
        for position, stated_type in enumerate(types_in_order(types, schema.names, self.keys)):
            if stated_type is None:
                continue
            column, new_type = schema.field(position), plain_type(parse_type(stated_type))
            if by_position:
                new_type = with_field_names_of(new_type, column.type)
            inferred_types.pop(column.name, None)
            if isinstance(stated_type, str) and VARCHAR.search(stated_type):
                inferred_types[column.name] = (check_varchar,)
            if column.type != new_type:
                schema = schema.set(position, column.with_type(new_type).remove_metadata())
                schema = drop_stale_metadata(schema, [column.name])
        return replace(self, schema=schema, inferred_types=inferred_types)


@dataclass(frozen=True, kw_only=True, repr=False)
class InMemory(Source):
    """A table, which can be read any number of times. It is cast to the schema as it is read."""

    table: pa.Table

    @property
    def size(self) -> int:
        return self.table.num_rows

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        for batch in _slice_and_cast(self.table.to_batches(), self.schema, budget.batch_bytes):
            yield batch
            if meter:
                meter.add(batch.num_rows)

    def tables(self) -> Iterator[pa.Table]:
        return iter([cast_rows(self.table, self.schema, cast_exactly)])


@dataclass(frozen=True, kw_only=True, repr=False)
class Stream(Source):
    """Rows on their way from elsewhere. They may be read only once, so a failed read cannot be tried again."""

    start: Callable[[], Iterable[pa.RecordBatch]]

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        return _slice_and_cast(self.start(), self.schema, budget.batch_bytes)

    def tables(self) -> Iterator[pa.Table]:
        return cast_batches(map(as_table, self.start()), self.schema)


def _slice_and_cast(batches: Iterable[Any], schema: pa.Schema, batch_bytes: int) -> Batches:
    slices = (part for batch in batches for part, _ in slice_by_bytes(batch, batch_bytes))
    return cast_batches(slices, schema)
