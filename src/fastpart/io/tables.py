"""Gives frames, streams and files one shape, for the functions that take any of them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa

from fastpart.io.formats import BATCH_BYTES, slices
from fastpart.io.paths import PATH_TYPES
from fastpart.io.source import Source, open_source
from fastpart.io.streams import Meter
from fastpart.keys import RefusedKeyError, cast_key, key_table, parse_type
from fastpart.keys.columns import refuse_polars_objects
from fastpart.keys.names import resolve_names
from fastpart.keys.types import plain_type
from fastpart.partitioners import SqlHashPartitioner


@dataclass
class Stream:
    """Rows in memory, or on their way from elsewhere. It reads like a `Source`, but only once."""

    schema: pa.Schema
    keys: tuple[str, ...]
    size: int  # Bytes, or 0 if unknown.
    arriving: Iterable[pa.RecordBatch] = field(repr=False)

    def batches(
        self, *, batch_bytes: int = BATCH_BYTES, meter: Meter | None = None
    ) -> Iterator[pa.RecordBatch]:
        for batch in self.arriving:
            for piece in slices(batch, batch_bytes):
                yield piece
                if meter:
                    meter.add(piece.nbytes)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def types_by_name(types: Any, keys: Sequence[str]) -> dict[str, pa.DataType]:
    """Take ``types`` by column name, or as `assign` does: one for each key, where None leaves it as it is."""
    if types is None:
        return {}
    if not isinstance(types, Mapping):
        types = [types] if isinstance(types, str | pa.DataType) else list(types)
        if len(types) != len(keys):
            raise ValueError(f"got {len(types)} types for {len(keys)} key columns")
        types = dict(zip(keys, types, strict=True))
    return {name: plain_type(parse_type(kind)) for name, kind in types.items() if kind is not None}


def with_types(schema: pa.Schema, types: Mapping[str, pa.DataType]) -> pa.Schema:
    named = dict(zip(resolve_names(schema.names, types), types.values(), strict=True))
    return pa.schema([column.with_type(named.get(column.name, column.type)) for column in schema])


def cast_batches(
    batches: Iterable[pa.RecordBatch],
    old: pa.Schema,
    new: pa.Schema,
    cast: Callable[..., pa.Array] = cast_key,
) -> Iterator[pa.RecordBatch]:
    """Cast each batch from one schema to the other, without loss or not at all."""
    rows_before = 0
    for batch in batches:
        if batch.schema.names != old.names or batch.schema.types != old.types:
            ours, theirs = (
                ", ".join(f"{one.name} {one.type}" for one in schema) for schema in (old, batch.schema)
            )
            raise ValueError(f"the batches have unlike schemas: ({ours}) and then ({theirs})")
        try:
            arrays = [
                column if column.type == wanted.type else cast(column, wanted.type, wanted.name)
                for column, wanted in zip(batch.columns, new, strict=True)
            ]
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None
        rows_before += batch.num_rows
        yield pa.RecordBatch.from_arrays(arrays, schema=new)


def plain_keys(batch: pa.RecordBatch, keys: Sequence[str]) -> pa.RecordBatch:
    """Return key columns in their plain form, the only one that all of pyarrow's functions take."""
    columns = [batch.column(key) for key in keys]
    return pa.RecordBatch.from_arrays(
        [cast_key(one, one.type, key) for one, key in zip(columns, keys, strict=True)], keys
    )


def is_dataset(data: object) -> bool:
    lineage = sys.modules.get("fastpart.lineage")  # Whoever holds one has imported it.
    return lineage is not None and isinstance(data, lineage.Dataset)


def open_rows(
    data: Any, by: str | Iterable[str], types: Any = None, *, only_measured: bool = False, **reading: Any
) -> Source | Stream:
    """Open paths, a table, a frame, an Arrow stream or an iterable of batches, with ``types`` applied.

    ``reading`` goes to `open_source`. A Dataset gives its schema and keys but no rows, since only an engine can run it.
    If other columns than the keys are ``only_measured``, text may stand in for pandas objects that Arrow cannot hold.
    """
    names = as_names(by)
    if not names:
        raise ValueError("by must name at least one key column")
    given = types_by_name(types, names)
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if isinstance(data[0] if is_list else data, PATH_TYPES):
        return open_source(data, keys=names, types=given, **reading)
    if isinstance(data, Source):
        return data.with_types(given).with_keys(names)
    if is_dataset(data):
        stated = dict(zip(resolve_names(data.schema.names, given), given.values(), strict=True))
        keys = resolve_names(data.schema.names, names)
        # Declaring a shuffle runs nothing, but refuses a key whose type would be a guess.
        if unstated := [key for key in keys if key not in stated]:
            data.partition_by(SqlHashPartitioner(1), unstated)
        return Stream(with_types(data.schema, given), tuple(keys), 0, ())
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        data = _from_pandas(data, names, given, only_measured)
    refuse_polars_objects(data, names if only_measured else None)
    schema, size, batches = _batches_of(data)
    typed = with_types(schema, given)
    return Stream(typed, tuple(resolve_names(typed.names, names)), size, cast_batches(batches, schema, typed))


def _from_pandas(frame: Any, keys: list[str], types: dict[str, pa.DataType], only_measured: bool) -> pa.Table:
    """Convert a frame, with a named index as columns. Keys take the route of `assign`, with its refusals."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    names = list(map(str, frame.columns))
    given = dict(zip(resolve_names(names, types), types.values(), strict=True))
    special = {*resolve_names(names, keys), *given}
    arrays = []
    for name, (_, series) in zip(names, frame.items(), strict=True):
        try:
            arrays.append(
                key_table([series], [given.get(name)]).column(0) if name in special else pa.array(series)
            )
        except (pa.ArrowException, OverflowError) as error:
            if name in special or not only_measured:
                raise TypeError(f"column {name!r} has no one Arrow type: {error}") from error
            arrays.append(pa.array(series.astype(str)))
    return pa.Table.from_arrays(arrays, names)


def _batches_of(data: Any) -> tuple[pa.Schema, int, Iterable[pa.RecordBatch]]:
    if isinstance(data, pa.RecordBatch | Mapping) or hasattr(data, "estimated_size"):  # The last is Polars.
        data = pa.table(data)
    if isinstance(data, pa.Table):
        return data.schema, data.nbytes, data.to_batches()
    if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pa.RecordBatchReader):
        data = pa.RecordBatchReader.from_stream(data)
    if isinstance(data, pa.RecordBatchReader):
        return data.schema, 0, data
    rest = iter(data if isinstance(data, Iterable) else [data])
    first = next(rest, None)
    if first is None:
        raise ValueError("the source has no batches and so no columns; give a pyarrow RecordBatchReader")
    if not isinstance(first, pa.RecordBatch | pa.Table):
        raise TypeError(
            f"expected a path, a table, a frame, a Dataset or a stream of batches, got {type(data).__name__}"
        )
    return first.schema, 0, chain.from_iterable(pa.table(part).to_batches() for part in chain([first], rest))
