"""Estimates the size of rows, makes batches of a given size and schema, and copies rows out of larger buffers."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import VIEW_WIDTH, LeafTransform, concat_chunks, take_array
from fastpart.errors import SchemaMismatchError
from fastpart.keys.buffers import to_numbers
from fastpart.keys.casts import cast_exactly, cast_physical_form
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.keys.types import cache_by_schema, contains_type, is_alike_by_name, is_list_view, is_view

Batches = Iterator[pa.RecordBatch]
Cast = Callable[[Any, pa.DataType, str], Any]

# Common types that never share buffers between rows, listed to spare them the full check.
_PLAIN_TYPE_IDS = {
    data_type.id for data_type in (pa.int32(), pa.int64(), pa.float64(), pa.string(), pa.large_string())
}
_FIXED_WIDTH_TYPE_IDS = {
    data_type.id
    for data_type in (
        pa.bool_(),
        pa.date32(),
        pa.timestamp("us"),
        pa.decimal64(1),
        pa.decimal128(1),
        *map(pa.from_numpy_dtype, "bhiqBHIQfd"),
    )
}
# A dictionary counts as small, and is not worth trimming, up to this size and this much more for each row that uses it.
_SMALL_DICTIONARY_BYTES = 4 << 10
_DICTIONARY_BYTES_PER_ROW = 16
_OFFSET_BYTES = {pa.string().id: 4, pa.large_string().id: 8}
_ARRAY_OVERHEAD_BYTES = 512  # The C++ and Python objects that describe one array or table.


def describe_schema(schema: pa.Schema) -> str:
    return f"({', '.join(f'{field.name}: {field.type}' for field in schema)})"


def cast_rows(rows: Any, schema: pa.Schema, cast: Cast = cast_physical_form) -> Any:
    """Return a batch or a table under ``schema``, whose columns it has in the same order."""
    if rows.schema.equals(schema):
        return rows
    columns = []
    for column, field in zip(rows.columns, schema, strict=True):
        data_type = field.type
        columns.append(column if column.type.equals(data_type) else cast(column, data_type, field.name))
        if not field.nullable and column.null_count:
            raise ValueError(f"column {field.name!r} has nulls, but is not nullable in the schema")
    return type(rows).from_arrays(columns, schema=schema)


def cast_batches(batches: Iterable[Any], schema: pa.Schema, cast: Cast = cast_exactly) -> Batches:
    return map_with_row_offsets(lambda batch: cast_rows(batch, schema, cast), batches)


def conform_to_schema(rows: Any, schema: pa.Schema) -> Any:
    """Cast a stream's later rows to its schema. They may differ only in physical form and in the order of struct fields."""
    if rows.schema.equals(schema, check_metadata=True):
        return rows
    if rows.schema.names != schema.names:
        raise SchemaMismatchError(
            f"the batches have unlike schemas: the columns are {schema.names}, but one has {rows.schema.names}"
        )
    for field, later_field in zip(schema, rows.schema, strict=True):
        data_type = later_field.type
        # Polars keeps the members of an Enum in its field's metadata.
        if (
            pa.types.is_dictionary(data_type)
            and field.metadata
            and later_field.metadata not in (None, field.metadata)
        ):
            raise SchemaMismatchError(
                f"the batches have unlike schemas: column {field.name!r} has other members later"
            )
        if data_type not in (field.type, pa.null()) and not is_alike_by_name(data_type, field.type):
            raise SchemaMismatchError(
                f"the batches have unlike schemas: column {field.name!r} is {field.type} at first, but {data_type} "
                "later; cast them all to one schema, since a key's type decides its partition"
            )
    return cast_rows(rows, schema)


def _shares_memory(data_type: pa.DataType) -> bool:
    """A few rows of these types can keep a whole column alive, and would write all of it to disk."""
    return data_type.id not in _PLAIN_TYPE_IDS and contains_type(data_type, _is_sharing_type)


def _is_sharing_type(data_type: pa.DataType) -> bool:
    return (
        is_view(data_type)
        or is_list_view(data_type)
        or pa.types.is_dictionary(data_type)
        or pa.types.is_union(data_type)
    )


def estimate_bytes(table: pa.Table | pa.RecordBatch) -> int:
    """Return about how many bytes a `trim_buffers` copy of the rows takes."""
    fixed_bits, variable_columns = _measure_row_width(table.schema)
    total = len(table) * fixed_bits // 8  # Many times quicker than nbytes.
    for column in map(table.column, variable_columns):
        total += (
            _estimate_array_bytes(column)
            if isinstance(column, pa.Array)
            else sum(map(_estimate_array_bytes, column.chunks))
        )
    return total


class _RowWidth(NamedTuple):
    fixed_bits: int  # Of one row, in all columns of fixed width.
    variable_columns: list[int]  # The positions of the other columns.


@cache_by_schema
def _measure_row_width(schema: pa.Schema) -> _RowWidth:
    types = schema.types
    return _RowWidth(
        fixed_bits=sum(data_type.bit_width for data_type in types if data_type.id in _FIXED_WIDTH_TYPE_IDS),
        variable_columns=[
            position for position, data_type in enumerate(types) if data_type.id not in _FIXED_WIDTH_TYPE_IDS
        ],
    )


def _estimate_array_bytes(array: pa.Array) -> int:
    data_type = array.type
    if not len(array):
        return 0
    if data_type.id in _FIXED_WIDTH_TYPE_IDS:
        return len(array) * data_type.bit_width // 8
    if isinstance(data_type, pa.DictionaryType):
        dictionary_bytes = array.dictionary.get_total_buffer_size()
        per_row = max(dictionary_bytes // max(len(array.dictionary), 1), _DICTIONARY_BYTES_PER_ROW)
        return len(array) * data_type.bit_width // 8 + min(dictionary_bytes, per_row * len(array))
    if data_type.id in _OFFSET_BYTES:
        width, stop = _OFFSET_BYTES[data_type.id], array.offset + len(array)
        offset_buffer = memoryview(array.buffers()[1]).cast("B")[: (stop + 1) * width]
        offsets = offset_buffer.cast("i" if width == 4 else "q")
        return offsets[stop] - offsets[array.offset] + width * len(array)
    if not _shares_memory(data_type):
        return array.nbytes
    if isinstance(data_type, pa.BaseExtensionType):
        return _estimate_array_bytes(array.storage)
    if is_view(data_type):
        sizes = to_numbers(array, f"V{VIEW_WIDTH}").view(np.uint32)[::4]  # A view starts with its length.
        if array.null_count:  # A null's view may hold anything.
            sizes = sizes[to_numbers(array.is_valid().cast(pa.uint8()), np.bool_)]
        return VIEW_WIDTH * len(array) + int(sizes.sum(dtype=np.int64))
    if pa.types.is_struct(data_type):
        return sum(_estimate_array_bytes(array.field(position)) for position in range(data_type.num_fields))
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_map(data_type):
        offsets = array.offsets
        return offsets.nbytes + _estimate_array_bytes(array.values[offsets[0].as_py() : offsets[-1].as_py()])
    return _trim(array).get_total_buffer_size()


def slice_by_bytes(table: Any, limit: int, row_bytes: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield slices with their bytes. Each is one row, or fits ``limit`` with ``row_bytes`` added for every row."""
    size, rows = estimate_bytes(table), table.num_rows
    total = size + rows * row_bytes
    if rows == 1 or total <= limit:
        if rows:
            yield table, size
        return
    # Aiming at 8/9 of the limit spares most slices a second cut.
    num_slices = max(math.ceil(total * 9 / (8 * limit)), 2)
    step = max(rows // num_slices, 1)
    if rows > 3:  # Round up, so that no tiny slice is left at the end.
        step += 1
    for start in range(0, rows, step):
        yield from slice_by_bytes(table.slice(start, step), limit, row_bytes)


def merge_small_tables(
    parts: Iterable[pa.Table | pa.RecordBatch],
    limit: int,
    row_bytes: int = 0,
    *,
    max_rows: int = 1 << 62,
    split_large: bool = False,
    keep: Callable[[pa.Table], pa.Table] | None = None,
    join: Callable[[list[pa.Table]], pa.Table] = pa.concat_tables,
) -> Iterator[pa.Table]:
    """Join small parts, without a copy, into tables of up to ``limit`` bytes, and cut them at ``max_rows``.

    A part of over half the limit is passed on before the next is asked for.

    Args:
        parts: Tables or batches of one schema.
        limit: The bytes up to which parts are joined.
        row_bytes: Extra bytes to count for each row, for the work that the caller will do on it.
        max_rows: The most rows in one result.
        split_large: Whether a part over the limit is cut with `slice_by_bytes` first.
        keep: Applied to each small part before it waits, as to copy it. Small parts then join only each other.
        join: Makes one table of several.
    """
    waiting: list[pa.Table] = []
    total = rows = 0

    def flush() -> pa.Table:
        nonlocal waiting, total, rows
        tables, waiting, total, rows = waiting, [], 0, 0
        return tables[0] if len(tables) == 1 else join(tables)

    for table in map(as_table, parts):
        rest = [table]
        while rest:
            table = rest.pop()
            if rows + len(table) > max_rows:
                rest.append(table.slice(max_rows - rows))
                table = table.slice(0, max_rows - rows)
            size = estimate_bytes(table) + len(table) * row_bytes
            if split_large and size > limit and len(table) > 1:
                rest += reversed([part for part, _ in slice_by_bytes(table, limit, row_bytes)])
                continue
            size += estimate_overhead_bytes(table)
            is_large = size > limit // 2
            if waiting and (total + size > limit or (is_large and keep)):
                yield flush()
            waiting.append(keep(table) if keep and not is_large else table)
            total, rows = total + size, rows + len(table)
            del table
            if is_large or rows == max_rows:
                yield flush()
    if waiting:
        yield flush()


def as_table(rows: pa.Table | pa.RecordBatch) -> pa.Table:
    return rows if isinstance(rows, pa.Table) else pa.Table.from_batches([rows])


def drain_into_table(tables: list[pa.Table]) -> pa.Table:
    """Empty a list into one table, so that the table alone keeps the rows alive."""
    table = pa.concat_tables(tables)
    tables.clear()
    return table


def estimate_overhead_bytes(table: pa.Table) -> int:
    """Return about how many bytes describe a table, however few its rows."""
    return _ARRAY_OVERHEAD_BYTES * (1 + table.num_columns)


def copy_table(table: pa.Table, recent: deque[pa.Array] | None = None) -> pa.Table:
    """Return a copy in few chunks, which keeps no larger table alive.

    An ordered dictionary stays whole, however large. Without ``recent``, the copy shares it with the table. With
    ``recent``, the dictionaries that were copied last, it is shared with an equal one of those or else copied, so
    that the caller may overwrite the table's buffers.
    """
    if not list_buffer_sharing_columns(table.schema):
        batches = table.to_batches()
        if len(batches) == 1:  # The common case, in one call.
            return pa.Table.from_batches([pa.concat_batches(batches)])
    columns = []
    for column in table.columns:
        chunks, shares_memory = column.chunks, _shares_memory(column.type)
        if shares_memory:
            chunks = [_trim(chunk, partial(_copy_leaf, recent)) for chunk in chunks]
        whole = concat_chunks(chunks) if len(chunks) > 1 else None
        if whole is not None:
            chunks = [whole]
        elif not shares_memory:
            chunks = [pa.concat_arrays([chunk]) for chunk in chunks]
        columns.append(pa.chunked_array(chunks, column.type))
    return pa.Table.from_arrays(columns, schema=table.schema)


def trim_buffers(batch: pa.RecordBatch, columns: Iterable[int] | None = None) -> pa.RecordBatch:
    """Return the batch without the data of rows that were sliced off, in the types that would write that too."""
    if columns is None:
        columns = list_buffer_sharing_columns(batch.schema)
    for position in columns:
        column = batch.column(position)
        if not _needs_no_trim(column, len(batch)):
            batch = batch.set_column(position, batch.schema.field(position), _trim(column))
    return batch


def compact_views(table: pa.Table) -> pa.Table:
    """Give columns of views their own text, in the order of their rows and in one buffer a chunk."""
    for position in list_buffer_sharing_columns(table.schema):
        field = table.field(position)
        if is_view(field.type):
            table = table.set_column(
                position, field, pa.chunked_array(map(_trim_leaf, table[position].chunks), field.type)
            )
    return table


@cache_by_schema
def list_buffer_sharing_columns(schema: pa.Schema) -> list[int]:
    """Return the columns whose rows, when they are moved, may still point to their old memory."""
    return [position for position, data_type in enumerate(schema.types) if _shares_memory(data_type)]


def _needs_no_trim(array: pa.Array, rows: int) -> bool:
    """Tell whether an array shares no buffer with other rows, except dictionaries that are small for ``rows`` rows."""
    if isinstance(array, pa.DictionaryArray):
        return (
            array.dictionary.get_total_buffer_size()
            <= _SMALL_DICTIONARY_BYTES + _DICTIONARY_BYTES_PER_ROW * rows
        )
    if isinstance(array, pa.StructArray):
        return all(_needs_no_trim(array.field(position), rows) for position in range(array.type.num_fields))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return _needs_no_trim(array.values, rows)
    return not _shares_memory(array.type)


def _trim(array: pa.Array, transform_leaf: LeafTransform | None = None) -> pa.Array:
    return take_array(array, np.arange(len(array)), transform_leaf or _trim_leaf)


def _copy_leaf(recent: deque[pa.Array] | None, array: pa.Array) -> pa.Array:
    if not isinstance(array, pa.DictionaryArray):
        return _trim_leaf(array)
    if _needs_no_trim(array, len(array)):
        entries = _trim(array.dictionary)
    elif not array.type.ordered or recent is None:
        return _trim_leaf(array)
    else:
        entries = next(filter(partial(_is_same, array.dictionary), tuple(recent)), None)
        if entries is None:
            entries = _trim(array.dictionary)
            recent.appendleft(entries)
    return pa.DictionaryArray.from_arrays(array.indices, entries, ordered=array.type.ordered, safe=False)


def _is_same(array: pa.Array, other: pa.Array) -> bool:
    if array.type == other.type and pa.types.is_floating(array.type):  # By bits, for NaN and -0.0.
        bits = pa.binary(array.type.byte_width)
        return array.view(bits).equals(other.view(bits))
    return array.equals(other)


def _trim_leaf(array: pa.Array) -> pa.Array:
    """Drop the text or the dictionary entries that no row of an array without children uses."""
    data_type = array.type
    if is_view(data_type):
        plain = cast_physical_form(array.view(pa.string_view()), pa.large_string(), "")
        return plain.cast(pa.string_view()).view(data_type)
    # An ordered dictionary stays whole: joining parts of it would lose its order.
    if not pa.types.is_dictionary(data_type) or data_type.ordered or _needs_no_trim(array, len(array)):
        return array
    recoded = array.indices.dictionary_encode()
    entries = take_array(
        array.dictionary, to_numbers(recoded.dictionary.cast(pa.int64()), np.int64), _trim_leaf
    )
    return pa.DictionaryArray.from_arrays(recoded.indices.cast(data_type.index_type), entries, safe=False)
