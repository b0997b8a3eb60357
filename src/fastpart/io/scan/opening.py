"""Turns whatever a caller passes as rows into a `Source`."""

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
from fastpart.io.scan.inferred_types import (
    check_keys,
    check_python_values,
    may_hide_type,
    merge_inferred_types,
)
from fastpart.io.scan.source import InMemory, Source, Stream
from fastpart.io.storage.location import Location
from fastpart.keys import Types, key_table, parse_type
from fastpart.keys.columns import read_column, types_in_order
from fastpart.keys.names import Names, as_names, resolve_names
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.keys.types import contains_type, plain_type

# Queries that give their rows in parts, each as a module and a class in it.
_LAZY_CLASSES = [
    ("polars", "LazyFrame"),
    ("pyarrow.dataset", "Dataset"),
    ("pyarrow.dataset", "Scanner"),
    ("duckdb", "DuckDBPyRelation"),
]
_SCAN_BATCH_ROWS = 1 << 16  # For a pyarrow dataset, whose scanner cannot size its batches in bytes.


def is_path(data: Any) -> bool:
    """Tell whether this is a path, or a list of them."""
    if isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, str | os.PathLike | Location)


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

    def cast_and_check(source: Source) -> Source:
        source = source.with_keys(keys).with_types(types, by_position=options.types_by_position)
        check_inferred_types(source, partitioner)
        return source

    keys, options = as_names(by), reading or ReadOptions()
    if is_path(data):
        from fastpart.io.scan.files import open_files

        files = open_files(data, options, keys, types)
        check_inferred_types(files, partitioner)
        return files.checking_only_keys() if only_measured else files
    parts = map(cast_and_check, iter_sources(data, keys, types, only_measured))
    first = next(parts, None)
    if first is None:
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
    sources: list[Source] = []
    tables: list[pa.Table] = []
    for source in iter_sources(data, (), types):
        source = source.with_types(types)
        sources.append(source)
        tables += source.tables()
    schema = open_source(sources).schema
    tables = [conform_to_schema(table, schema) for table in tables]
    table = pa.concat_tables(tables) if tables else pa.Table.from_batches([], schema)
    inferred_types = merge_inferred_types(source.inferred_types for source in sources)
    return InMemory(schema=schema, table=table, inferred_types=inferred_types)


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
        scan = partial(data.to_batches, batch_size=_SCAN_BATCH_ROWS, batch_readahead=1, fragment_readahead=1)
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
        return bool(keys) and (_is_frame(keys[0]) or _is_lazy(keys[0]) or _is_dict_of_columns(keys[0]))
    return isinstance(keys, Iterator) or _is_lazy(keys) or _is_dict_of_columns(keys)


def read_key_columns(keys: Any, types: Types) -> pa.Table:
    """Read a column, a table or a tuple of columns as ``assign`` would."""
    if is_a(keys, "pandas", "DataFrame") and keys.columns.empty:
        keys = keys.index
    if isinstance(keys, tuple) and keys:
        is_tuple_of_columns = hasattr(keys[0], "__len__") and not isinstance(keys[0], str | bytes | tuple)
        if is_tuple_of_columns:
            return key_table(keys, types)
    return key_table([keys], types)


def iter_key_tables(data: Any, by: Names | None, types: Types) -> Iterator[pa.Table]:
    """Yield the key columns of a source, part by part. Without ``by``, all that it holds is the key."""

    def iter_parts(data: Any) -> Iterator[Any]:
        if by is None and not is_streamed(data):
            yield data
        elif is_sequence(data):
            yield from chain.from_iterable(map(iter_parts, data))
        else:
            (source,) = iter_sources(data, as_names(by), types)
            keys = source.schema.names if by is None else resolve_names(source.schema.names, by, as_key=True)
            check_keys(source, keys, types)
            empty = pa.Table.from_batches([], source.schema)
            yield from (table.select(keys) for table in chain([empty], source.tables()))

    return map_with_row_offsets(lambda part: read_key_columns(part, types), iter_parts(data))


def _is_frame(data: Any) -> bool:
    is_arrow = isinstance(data, pa.Table | pa.RecordBatch)
    return is_arrow or is_a(data, "pandas", "DataFrame") or is_a(data, "polars", "DataFrame")


def _is_series(data: Any) -> bool:
    return is_a(data, "pandas", "Series") or is_a(data, "polars", "Series")


def _is_dict_of_columns(data: Any) -> bool:
    """A dict of plain values is one struct, not a table."""
    return isinstance(data, Mapping) and all(
        hasattr(value, "__len__") and not isinstance(value, str | bytes) for value in data.values()
    )


def _is_lazy(data: Any) -> bool:
    is_ours = isinstance(data, pa.RecordBatchReader | Source) or hasattr(data, "__fastpart_source__")
    return is_ours or any(is_a(data, module, name) for module, name in _LAZY_CLASSES)


def _from_polars(frame: Any, names: Sequence[str] | None = None) -> pa.Table:
    """Convert a frame. Raise if any of its columns, or of those in ``names``, holds Python objects."""
    checked_names = frame.columns if names is None else resolve_names(frame.columns, names)
    for name in checked_names:
        if isinstance(frame[name].dtype, sys.modules["polars"].Object):  # It would export their addresses.
            raise TypeError(f"column {name!r} holds Python objects, which Arrow cannot; convert it first")
    return frame.to_arrow()  # Its stream has string views, which few of pyarrow's functions take.


def _polars_batches(query: Any) -> Iterator[pa.RecordBatch]:
    return (batch for frame in query.collect_batches() for batch in frame.to_arrow().to_batches())


def _from_pandas(frame: Any, keys: Sequence[str], types: Types, only_measured: bool) -> InMemory:
    """Named levels of the index become the last columns. One without a name only numbers the rows."""
    index = frame.index
    levels = [
        level for level, name in enumerate(index.names) if name is not None and name not in frame.columns
    ]
    named = list(frame.items())
    named += [(index.names[level], index.get_level_values(level)) for level in levels]
    columns = {str(name): column for name, column in named}
    if len(columns) < len(named):
        raise ValueError(f"the frame has two columns of one name: {[name for name, _ in named]}")
    converted = _read_as_keys(columns, keys, types)
    has_mixed_name_types = len({type(name) for name, _ in named}) > 1
    keeps_all_levels_or_none = len(levels) in (0, index.nlevels)
    if not converted and keeps_all_levels_or_none and not has_mixed_name_types:
        with suppress(pa.ArrowException, OverflowError):  # The conversion below names the column at fault.
            # Its metadata lets to_pandas restore the dtypes and the index.
            return _with_type_checks(pa.Table.from_pandas(frame, preserve_index=bool(levels)), columns)
    return _from_columns(columns, converted, keys if only_measured else None)


def _read_as_keys(columns: dict[str, Any], keys: Sequence[str], types: Types) -> dict[str, pa.ChunkedArray]:
    """Convert what pyarrow would get wrong: columns of a stated type, and keys that are tuples."""
    keys = resolve_names(list(columns), keys)
    stated_types = types_in_order(types, list(columns), keys)
    converted = {}
    for (name, column), stated_type in zip(columns.items(), stated_types, strict=True):
        if stated_type is None:
            is_converted = (
                name in keys and may_hide_type(column) and isinstance(next(iter(column), None), tuple)
            )
        else:
            # A column that has Arrow structs already is cast later, by name or by position as the caller needs.
            is_converted = not contains_type(parse_type(stated_type), pa.types.is_struct) or may_hide_type(
                column
            )
        if is_converted:
            converted[name] = read_column(column, stated_type, name if name in keys else NonKeyColumn(name))
    return converted


def _from_columns(
    columns: dict[str, Any], converted: dict[str, Any], needed: Sequence[str] | None
) -> InMemory:
    """Convert the columns that are not yet ``converted``. One that is not ``needed`` may become its text."""
    arrays = {}
    for name, column in columns.items():
        if is_a(column, "polars", "Series"):
            column = _from_polars(column.to_frame(name)).column(0)
        try:
            arrays[name] = pa.table({name: converted.get(name, column)}).column(0)
        except (pa.ArrowException, OverflowError) as error:
            if needed is None or name in resolve_names(list(columns), needed):
                raise TypeError(f"column {name!r} has no one Arrow type: {error}") from error
            arrays[name] = pa.array(map(str, column), pa.string())
    unchecked = {name: column for name, column in columns.items() if name not in converted}
    return _with_type_checks(pa.table(arrays), unchecked)


def _with_type_checks(table: pa.Table, columns: dict[str, Any]) -> InMemory:
    inferred_types = {
        name: (partial(check_python_values, column),)
        for name, column in columns.items()
        if may_hide_type(column) and plain_type(table.schema.field(name).type) != pa.string()
    }
    return InMemory(schema=table.schema, table=table, inferred_types=inferred_types)
