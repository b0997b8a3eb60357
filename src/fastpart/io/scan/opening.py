"""The one way in: whatever a caller passes as rows becomes a `Source`."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import as_table, conform_to_schema
from fastpart._checks import is_a
from fastpart.errors import NonKeyColumn
from fastpart.io.options import ReadOptions
from fastpart.io.scan.inferred_types import check_keys, doubt_values, may_be_a_guess, merge_inferred_types
from fastpart.io.scan.source import InMemory, Source, Stream
from fastpart.keys import Types, key_table, parse_type
from fastpart.keys.columns import read_column, types_in_order
from fastpart.keys.names import Names, as_names, resolve_names
from fastpart.keys.row_numbers import map_numbered
from fastpart.keys.types import contains_type, plain_type

_LAZY = [
    ("polars", "LazyFrame"),
    ("pyarrow.dataset", "Dataset"),
    ("pyarrow.dataset", "Scanner"),
    ("duckdb", "DuckDBPyRelation"),
]
_LAZY_ROWS = 1 << 16


def is_path(data: Any) -> bool:
    """Tell whether this is a path, or a list of them."""
    return isinstance(data[0] if isinstance(data, list | tuple) and data else data, str | os.PathLike)


def is_sequence(data: Any) -> bool:
    """Tell whether this is several sources, one after another."""
    is_arrow = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    is_one = is_arrow or isinstance(data, str | bytes | Mapping | np.ndarray) or _is_series(data)
    return isinstance(data, Iterable) and not is_one


def open_source(
    data: Any,
    by: Names | None = None,
    types: Types = None,
    reading: ReadOptions | None = None,
    *,
    partitioner: Any = None,
    only_measured: bool = False,
) -> Source:
    """Open paths or anything that `iter_sources` takes, cast by ``types``, with the keys ``by`` checked.

    If the other columns are ``only_measured``, text may stand in for Python objects that Arrow cannot hold.
    """

    def checked(source: Source) -> Source:
        source = source.with_keys(keys).with_types(types, by_position=options.types_by_position)
        check_inferred_types(source, partitioner)
        return source

    keys, options = as_names(by), reading or ReadOptions()
    if is_path(data):
        from fastpart.io.scan.files import open_files

        files = open_files(data, options, keys, types)
        check_inferred_types(files, partitioner)
        return files.only_measured() if only_measured else files
    parts = map(checked, iter_sources(data, keys, types, only_measured))
    if (first := next(parts, None)) is None:
        raise ValueError("the source has no batches and so no columns; give a pyarrow RecordBatchReader")
    if not is_sequence(data):
        return first
    schema, parts_left = first.schema, chain([first], parts)
    batches = (conform_to_schema(batch, schema) for part in parts_left for batch in part.batches())
    return Stream(schema=schema, keys=first.keys, start=lambda: batches)


def check_inferred_types(source: Source, partitioner: Any) -> None:
    if source.inferred_types.keys() & source.keys:
        check_keys(source, source.keys, None, partitioner)


def load_source(data: Any, types: Types = None) -> InMemory:
    """Read all of what `iter_sources` takes into one table."""
    parts = [
        (source, list(source.tables()))
        for source in (each.with_types(types) for each in iter_sources(data, (), types))
    ]
    schema = open_source([source for source, _ in parts]).schema
    tables = [conform_to_schema(table, schema) for _, own in parts for table in own]
    table = pa.concat_tables(tables) if tables else pa.Table.from_batches([], schema)
    return InMemory(
        schema=schema,
        table=table,
        inferred_types=merge_inferred_types(source.inferred_types for source, _ in parts),
    )


def iter_sources(
    data: Any, keys: Sequence[str] = (), types: Types = None, only_measured: bool = False
) -> Iterator[Source]:
    """Yield a source for a table, a frame, a dict, a stream or a lazy query, or for each of a sequence of those.

    Python objects in ``keys``, and in columns that ``types`` names, are read as ``assign`` reads them.
    """
    if isinstance(data, pa.Table | pa.RecordBatch):
        yield InMemory(schema=data.schema, table=as_table(data))
    elif isinstance(data, pa.RecordBatchReader):
        yield Stream(schema=data.schema, start=lambda: data)
    elif isinstance(data, Source):
        yield data
    elif is_sequence(data):
        for item in data:
            yield from iter_sources(item, keys, types, only_measured)
    elif hasattr(data, "__fastpart_source__"):
        yield data.__fastpart_source__()
    elif is_a(data, "pandas", "DataFrame"):
        yield _from_pandas(data, keys, types, only_measured)
    elif isinstance(data, Mapping):
        columns = {str(name): column for name, column in data.items()}
        yield _from_columns(columns, _read_as_keys(columns, keys, types), keys if only_measured else None)
    elif is_a(data, "polars", "DataFrame"):
        yield from iter_sources(_from_polars(data, keys if only_measured else None))
    elif is_a(data, "polars", "LazyFrame"):
        schema = _from_polars(sys.modules["polars"].DataFrame(schema=data.collect_schema())).schema
        yield Stream(schema=schema, start=partial(_polars_batches, data))
    elif is_a(data, "pyarrow.dataset", "Dataset"):
        scan = partial(data.to_batches, batch_size=_LAZY_ROWS, batch_readahead=1, fragment_readahead=1)
        yield Stream(schema=data.schema, start=scan)
    elif is_a(data, "pyarrow.dataset", "Scanner"):
        yield Stream(schema=data.projected_schema, start=data.to_batches)
    elif isinstance(data, pa.Array | pa.ChunkedArray) or _is_series(data):
        raise TypeError("expected rows, but got a lone column; put it in a table")
    elif hasattr(data, "__arrow_c_array__"):
        yield from iter_sources(pa.record_batch(data))
    elif hasattr(data, "__arrow_c_stream__"):
        yield from iter_sources(pa.RecordBatchReader.from_stream(data))
    else:
        raise TypeError(
            "expected a pyarrow table, batch, stream or dataset, a pandas or Polars frame, a dict of columns or a "
            f"list of those, got {type(data).__name__}"
        )


def is_streamed(keys: Any) -> bool:
    """Tell whether keys that were given without ``by`` come in parts."""
    if isinstance(keys, list | tuple):
        return bool(keys) and (_is_frame(keys[0]) or _is_lazy(keys[0]) or _is_columns(keys[0]))
    return isinstance(keys, Iterator) or _is_lazy(keys) or _is_columns(keys)


def read_key_columns(keys: Any, types: Types) -> pa.Table:
    """Read a column, a table or a tuple of columns as ``assign`` would."""
    if is_a(keys, "pandas", "DataFrame") and keys.columns.empty:
        keys = keys.index
    are_columns = isinstance(keys, tuple) and keys and not isinstance(keys[0], str | bytes | tuple)
    return key_table(keys if are_columns and hasattr(keys[0], "__len__") else [keys], types)


def iter_key_tables(data: Any, by: Names | None, types: Types) -> Iterator[pa.Table]:
    """Yield the key columns of a source, part by part. Without ``by``, all that it holds is the key."""

    def parts(data: Any) -> Iterator[Any]:
        if by is None and not is_streamed(data):
            yield data
        elif is_sequence(data):
            yield from chain.from_iterable(map(parts, data))
        else:
            (source,) = iter_sources(data, as_names(by), types)
            keys = source.schema.names if by is None else resolve_names(source.schema.names, by, as_key=True)
            check_keys(source, keys, types)
            empty = pa.Table.from_batches([], source.schema)
            yield from (table.select(keys) for table in chain([empty], source.tables()))

    return map_numbered(lambda part: read_key_columns(part, types), parts(data))


def _is_frame(data: Any) -> bool:
    is_arrow = isinstance(data, pa.Table | pa.RecordBatch)
    return is_arrow or is_a(data, "pandas", "DataFrame") or is_a(data, "polars", "DataFrame")


def _is_series(data: Any) -> bool:
    return is_a(data, "pandas", "Series") or is_a(data, "polars", "Series")


def _is_columns(data: Any) -> bool:
    """A dict of plain values is one struct, not a table."""
    return isinstance(data, Mapping) and all(
        hasattr(each, "__len__") and not isinstance(each, str | bytes) for each in data.values()
    )


def _is_lazy(data: Any) -> bool:
    is_ours = isinstance(data, pa.RecordBatchReader | Source) or hasattr(data, "__fastpart_source__")
    return is_ours or any(is_a(data, *kind) for kind in _LAZY)


def _from_polars(frame: Any, names: Sequence[str] | None = None) -> pa.Table:
    for name in frame.columns if names is None else resolve_names(frame.columns, names):
        if isinstance(frame[name].dtype, sys.modules["polars"].Object):  # It would export their addresses.
            raise TypeError(f"column {name!r} holds Python objects, which Arrow cannot; convert it first")
    return frame.to_arrow()  # Its stream has string views, which few of pyarrow's functions take.


def _polars_batches(query: Any) -> Iterator[pa.RecordBatch]:
    return (batch for frame in query.collect_batches() for batch in frame.to_arrow().to_batches())


def _from_pandas(frame: Any, keys: Sequence[str], types: Types, only_measured: bool) -> InMemory:
    """Named levels of the index become the last columns. One without a name only numbers the rows."""
    index = frame.index
    levels = [at for at, name in enumerate(index.names) if name is not None and name not in frame.columns]
    named = [*frame.items(), *((index.names[at], index.get_level_values(at)) for at in levels)]
    columns = {str(name): column for name, column in named}
    if len(columns) < len(named):
        raise ValueError(f"the frame has two columns of one name: {[name for name, _ in named]}")
    exact = _read_as_keys(columns, keys, types)
    if not exact and len(levels) in (0, index.nlevels) and len({type(name) for name, _ in named}) < 2:
        with suppress(pa.ArrowException, OverflowError):  # Column by column, the one at fault is named.
            # Its metadata lets to_pandas restore the dtypes and the index.
            return _with_doubts(pa.Table.from_pandas(frame, preserve_index=bool(levels)), columns)
    return _from_columns(columns, exact, keys if only_measured else None)


def _read_as_keys(columns: dict[str, Any], keys: Sequence[str], types: Types) -> dict[str, pa.ChunkedArray]:
    """Convert what pyarrow would get wrong: columns of a stated type, and keys that are tuples."""
    keys, exact = resolve_names(list(columns), keys), {}
    for (name, column), kind in zip(columns.items(), types_in_order(types, list(columns), keys), strict=True):
        if (
            kind is not None
            and contains_type(parse_type(kind), pa.types.is_struct)
            and not may_be_a_guess(column)
        ):
            continue  # It is cast later, by name or by position as the caller needs.
        if kind is not None or (
            name in keys and may_be_a_guess(column) and isinstance(next(iter(column), 0), tuple)
        ):
            exact[name] = read_column(column, kind, name if name in keys else NonKeyColumn(name))
    return exact


def _from_columns(columns: dict[str, Any], exact: dict[str, Any], needed: Sequence[str] | None) -> InMemory:
    """Convert the other columns. One that is not ``needed`` may become its text."""
    arrays = {}
    for name, column in columns.items():
        if is_a(column, "polars", "Series"):
            column = _from_polars(column.to_frame(name)).column(0)
        try:
            arrays[name] = pa.table({name: exact.get(name, column)}).column(0)
        except (pa.ArrowException, OverflowError) as error:
            if needed is None or name in resolve_names(list(columns), needed):
                raise TypeError(f"column {name!r} has no one Arrow type: {error}") from error
            arrays[name] = pa.array(map(str, column), pa.string())
    return _with_doubts(pa.table(arrays), {name: each for name, each in columns.items() if name not in exact})


def _with_doubts(table: pa.Table, columns: dict[str, Any]) -> InMemory:
    inferred_types = {
        name: (partial(doubt_values, column),)
        for name, column in columns.items()
        if may_be_a_guess(column) and plain_type(table.schema.field(name).type) != pa.string()
    }
    return InMemory(schema=table.schema, table=table, inferred_types=inferred_types)
