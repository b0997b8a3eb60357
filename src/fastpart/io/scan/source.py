"""What every source of rows offers, whether it is files, a table in memory or a stream."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import Batches, as_table, cast_batches, cast_rows, slice_by_bytes
from fastpart._arrow.metadata import drop_stale_metadata
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.scan.inferred_types import InferredTypes, doubt_varchar
from fastpart.keys import Types, parse_type
from fastpart.keys.casts import cast_exactly
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, resolve_names
from fastpart.keys.types import VARCHAR, plain_type, with_field_names_of


@dataclass(frozen=True, kw_only=True, repr=False)
class Source:
    """A schema, and rows to come."""

    schema: pa.Schema
    keys: tuple[str, ...] = ()  # The columns that were named as keys, in the source's spelling.
    inferred_types: InferredTypes = field(default_factory=dict)

    @property
    def size(self) -> int:
        """What `batches` adds to its meter in all, or 0 if that is not known."""
        return 0

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        raise NotImplementedError

    def tables(self) -> Iterator[pa.Table]:
        """Yield the rows in whatever parts they come in."""
        return map(as_table, self.batches())

    def with_keys(self, names: Names | None) -> Self:
        return replace(self, keys=tuple(resolve_names(self.schema.names, names))) if names else self

    def with_types(self, types: Types, *, by_position: bool = False) -> Self:
        """Return a source that casts these columns, without loss or not at all, and has no doubt about them.

        Struct fields match by name. A partitioner's ``types`` go ``by_position``, as they do in ``assign``.
        """
        if types is None:
            return self
        schema, inferred_types = self.schema, dict(self.inferred_types)
        for at, kind in enumerate(types_in_order(types, schema.names, self.keys)):
            if kind is not None:
                old, new = schema.field(at), plain_type(parse_type(kind))
                if by_position:
                    new = with_field_names_of(new, old.type)
                inferred_types.pop(old.name, None)
                if isinstance(kind, str) and VARCHAR.search(kind):
                    inferred_types[old.name] = (doubt_varchar,)
                if old.type != new:
                    schema = schema.set(at, old.with_type(new).remove_metadata())
                    schema = drop_stale_metadata(schema, [old.name])
        return replace(self, schema=schema, inferred_types=inferred_types)


@dataclass(frozen=True, kw_only=True, repr=False)
class InMemory(Source):
    table: pa.Table

    @property
    def size(self) -> int:
        return self.table.num_rows

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        for batch in _sized(self.table.to_batches(), self.schema, budget.batch):
            yield batch
            if meter:
                meter.add(batch.num_rows)

    def tables(self) -> Iterator[pa.Table]:
        return iter([cast_rows(self.table, self.schema, cast_exactly)])


@dataclass(frozen=True, kw_only=True, repr=False)
class Stream(Source):
    """Rows on their way from elsewhere. They may be read only once."""

    start: Callable[[], Iterable[pa.RecordBatch]]

    def batches(self, *, budget: Budget = DEFAULT_BUDGET, meter: ProgressMeter | None = None) -> Batches:
        return _sized(self.start(), self.schema, budget.batch)

    def tables(self) -> Iterator[pa.Table]:
        return cast_batches(map(as_table, self.start()), self.schema)


def _sized(batches: Iterable[Any], schema: pa.Schema, batch_bytes: int) -> Batches:
    return cast_batches((part for batch in batches for part, _ in slice_by_bytes(batch, batch_bytes)), schema)
