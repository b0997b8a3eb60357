"""What rows weigh, batches of a given size and schema, and copies that hold no more than their rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import VIEW_WIDTH, Mend, concat_chunks, take_array
from fastpart.errors import SchemaMismatchError
from fastpart.keys.buffers import to_numbers
from fastpart.keys.casts import cast_exactly, change_form
from fastpart.keys.row_numbers import map_numbered
from fastpart.keys.types import cache_by_schema, contains_type, is_alike_by_name, is_list_view, is_view

Batches = Iterator[pa.RecordBatch]
Cast = Callable[[Any, pa.DataType, str], Any]

_PLAIN = {kind.id for kind in (pa.int32(), pa.int64(), pa.float64(), pa.string(), pa.large_string())}
_FIXED_WIDTH = {
    kind.id
    for kind in (
        pa.bool_(),
        pa.date32(),
        pa.timestamp("us"),
        pa.decimal64(1),
        pa.decimal128(1),
        *map(pa.from_numpy_dtype, "bhiqBHIQfd"),
    )
}
_SMALL_DICTIONARY = 4 << 10
_DICTIONARY_BYTES_PER_ROW = 16
_TEXT_OFFSETS = {pa.string().id: 4, pa.large_string().id: 8}


def describe_schema(schema: pa.Schema) -> str:
    return f"({', '.join(f'{field.name}: {field.type}' for field in schema)})"


def cast_rows(rows: Any, schema: pa.Schema, cast: Cast = change_form) -> Any:
    """Return a batch or a table under ``schema``, whose columns it has in the same order."""
    if rows.schema.equals(schema):
        return rows
    columns = []
    for column, field in zip(rows.columns, schema, strict=True):
        columns.append(column if column.type.equals(kind := field.type) else cast(column, kind, field.name))
        if not field.nullable and column.null_count:
            raise ValueError(f"column {field.name!r} has nulls, but is not nullable in the schema")
    return type(rows).from_arrays(columns, schema=schema)


def cast_batches(batches: Iterable[Any], schema: pa.Schema, cast: Cast = cast_exactly) -> Batches:
    return map_numbered(lambda batch: cast_rows(batch, schema, cast), batches)


def conform_to_schema(rows: Any, schema: pa.Schema) -> Any:
    """Return later rows of a stream under its schema, from which they may differ only in physical form and in the order of struct fields."""
    if rows.schema.equals(schema, check_metadata=True):
        return rows
    if rows.schema.names != schema.names:
        raise SchemaMismatchError(
            f"the batches have unlike schemas: the columns are {schema.names}, but one has {rows.schema.names}"
        )
    for field, own in zip(schema, rows.schema, strict=True):
        if (
            pa.types.is_dictionary(kind := own.type)
            and field.metadata
            and own.metadata not in (None, field.metadata)
        ):
            raise SchemaMismatchError(
                f"the batches have unlike schemas: column {field.name!r} has other members later"
            )
        if kind not in (field.type, pa.null()) and not is_alike_by_name(kind, field.type):
            raise SchemaMismatchError(
                f"the batches have unlike schemas: column {field.name!r} is {field.type} at first, but {kind} "
                "later; cast them all to one schema, since a key's type decides its partition"
            )
    return cast_rows(rows, schema)


def _shares_memory(kind: pa.DataType) -> bool:
    """A few rows of these types can keep a whole column alive, and would write all of it to disk."""
    return kind.id not in _PLAIN and contains_type(kind, _is_sharing)


def _is_sharing(kind: pa.DataType) -> bool:
    return is_view(kind) or is_list_view(kind) or pa.types.is_dictionary(kind) or pa.types.is_union(kind)


def estimate_bytes(table: pa.Table | pa.RecordBatch) -> int:
    """Return about how many bytes a `trim_buffers` copy of the rows takes."""
    bits, uneven = _shape(table.schema)
    total = len(table) * bits // 8  # Many times quicker than nbytes.
    for column in map(table.column, uneven):
        total += _weigh(column) if isinstance(column, pa.Array) else sum(map(_weigh, column.chunks))
    return total


@cache_by_schema
def _shape(schema: pa.Schema) -> tuple[int, list[int]]:
    """Return the bits that a row has in the columns of fixed width, and where the others are."""
    kinds = schema.types
    bits = sum(kind.bit_width for kind in kinds if kind.id in _FIXED_WIDTH)
    return bits, [at for at, kind in enumerate(kinds) if kind.id not in _FIXED_WIDTH]


def _weigh(array: pa.Array) -> int:
    kind = array.type
    if not len(array):
        return 0
    if kind.id in _FIXED_WIDTH:
        return len(array) * kind.bit_width // 8
    if isinstance(kind, pa.DictionaryType):
        entries = array.dictionary.get_total_buffer_size()
        per_row = max(entries // max(len(array.dictionary), 1), _DICTIONARY_BYTES_PER_ROW)
        return len(array) * kind.bit_width // 8 + min(entries, per_row * len(array))
    if kind.id in _TEXT_OFFSETS:
        offsets = (
            memoryview(array.buffers()[1])
            .cast("B")[: (array.offset + len(array) + 1) * (width := _TEXT_OFFSETS[kind.id])]
            .cast("i" if width == 4 else "q")
        )
        return offsets[-1] - offsets[array.offset] + width * len(array)
    if not _shares_memory(kind):
        return array.nbytes
    if isinstance(kind, pa.BaseExtensionType):
        return _weigh(array.storage)
    if is_view(kind):
        sizes = to_numbers(array, f"V{VIEW_WIDTH}").view(np.uint32)[::4]
        if array.null_count:  # A null's view may hold anything.
            sizes = sizes[to_numbers(array.is_valid().cast(pa.uint8()), np.bool_)]
        return VIEW_WIDTH * len(array) + int(sizes.sum(dtype=np.int64))
    if pa.types.is_struct(kind):
        return sum(_weigh(array.field(at)) for at in range(kind.num_fields))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = array.offsets
        return offsets.nbytes + _weigh(array.values[offsets[0].as_py() : offsets[-1].as_py()])
    return _trim(array).get_total_buffer_size()


def slice_by_bytes(table: Any, limit: int, row_bytes: int = 0) -> Iterator[tuple[Any, int]]:
    """Yield slices and their weights, none over ``limit`` with ``row_bytes`` more a row, unless it is one row."""
    weight, rows = estimate_bytes(table), table.num_rows
    if rows == 1 or weight + rows * row_bytes <= limit:
        if rows:
            yield table, weight
        return
    # Aiming a little low spares most slices a second cut.
    step = max(rows // max(-(-(weight + rows * row_bytes) * 9 // (8 * limit)), 2), 1) + (rows > 3)
    for start in range(0, rows, step):
        yield from slice_by_bytes(table.slice(start, step), limit, row_bytes)


def merge_small_tables(
    parts: Iterable[pa.Table | pa.RecordBatch],
    limit: int,
    row_bytes: int = 0,
    *,
    max_rows: int = 1 << 62,
    cuts: bool = False,
    keep: Callable[[pa.Table], pa.Table] | None = None,
    join: Callable[[list[pa.Table]], pa.Table] = pa.concat_tables,
) -> Iterator[pa.Table]:
    """Join small parts, without a copy, into tables of up to ``limit`` bytes, and cut them at ``max_rows``.

    A part of over half the limit is passed on before the next is asked for. The others pass through ``keep``, if it
    is given, and are then joined only with each other. If it ``cuts``, a part over the limit is `slice_by_bytes` first.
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
            weight = estimate_bytes(table) + len(table) * row_bytes
            if cuts and weight > limit and len(table) > 1:
                rest += reversed([piece for piece, _ in slice_by_bytes(table, limit, row_bytes)])
                continue
            weight += estimate_overhead_bytes(table)
            is_large = weight > limit // 2
            if waiting and (total + weight > limit or (is_large and keep)):
                yield flush()
            waiting.append(keep(table) if keep and not is_large else table)
            total, rows = total + weight, rows + len(table)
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
    return 512 * (1 + table.num_columns)


def copy_table(table: pa.Table, recent: deque[pa.Array] | None = None) -> pa.Table:
    """Return a copy in few chunks, which keeps no larger table alive.

    An ordered dictionary stays whole, however large. It is shared with the table, or else with an equal one among the
    ``recent`` copies; and only then can the caller overwrite nothing.
    """
    if not list_buffer_sharing_columns(table.schema) and len(batches := table.to_batches()) == 1:
        return pa.Table.from_batches([pa.concat_batches(batches)])  # The common case, in one call.
    columns = []
    for column in table.columns:
        sharing = _shares_memory(column.type)
        chunks = (
            [_trim(chunk, partial(_copy_leaf, recent)) for chunk in column.chunks]
            if sharing
            else column.chunks
        )
        if len(chunks) > 1 and (whole := concat_chunks(chunks)) is not None:
            chunks = [whole]
        elif not sharing:
            chunks = [pa.concat_arrays([chunk]) for chunk in chunks]
        columns.append(pa.chunked_array(chunks, column.type))
    return pa.Table.from_arrays(columns, schema=table.schema)


def trim_buffers(batch: pa.RecordBatch, columns: Iterable[int] | None = None) -> pa.RecordBatch:
    """Return the batch without the data of rows that were sliced off, in the types that would write that too."""
    for at in list_buffer_sharing_columns(batch.schema) if columns is None else columns:
        if not _is_lean(column := batch.column(at), len(batch)):
            batch = batch.set_column(at, batch.schema.field(at), _trim(column))
    return batch


def compact_views(table: pa.Table) -> pa.Table:
    """Give columns of views their own text, in the order of their rows and in one buffer a chunk."""
    for at in list_buffer_sharing_columns(table.schema):
        if is_view(kind := table.field(at).type):
            table = table.set_column(
                at, table.field(at), pa.chunked_array(map(_trim_leaf, table[at].chunks), kind)
            )
    return table


@cache_by_schema
def list_buffer_sharing_columns(schema: pa.Schema) -> list[int]:
    """Return the columns whose rows, when they are moved, may still point to their old memory."""
    return [at for at, kind in enumerate(schema.types) if _shares_memory(kind)]


def _is_lean(array: pa.Array, rows: int) -> bool:
    """Tell whether all that so many rows share with others is small dictionaries."""
    if isinstance(array, pa.DictionaryArray):
        return (
            array.dictionary.get_total_buffer_size() <= _SMALL_DICTIONARY + _DICTIONARY_BYTES_PER_ROW * rows
        )
    if isinstance(array, pa.StructArray):
        return all(_is_lean(array.field(at), rows) for at in range(array.type.num_fields))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return _is_lean(array.values, rows)
    return not _shares_memory(array.type)


def _trim(array: pa.Array, mend: Mend | None = None) -> pa.Array:
    return take_array(array, np.arange(len(array)), mend or _trim_leaf)


def _copy_leaf(recent: deque[pa.Array] | None, array: pa.Array) -> pa.Array:
    if not isinstance(array, pa.DictionaryArray):
        return _trim_leaf(array)
    if _is_lean(array, len(array)):
        entries = _trim(array.dictionary)
    elif not array.type.ordered or recent is None:
        return _trim_leaf(array)
    elif (entries := next(filter(partial(_is_same, array.dictionary), tuple(recent)), None)) is None:
        recent.appendleft(entries := _trim(array.dictionary))
    return pa.DictionaryArray.from_arrays(array.indices, entries, ordered=array.type.ordered, safe=False)


def _is_same(array: pa.Array, other: pa.Array) -> bool:
    if array.type == other.type and pa.types.is_floating(array.type):  # By bits, for NaN and -0.0.
        array, other = (each.view(pa.binary(each.type.byte_width)) for each in (array, other))
    return array.equals(other)


def _trim_leaf(array: pa.Array) -> pa.Array:
    kind = array.type
    if is_view(kind):
        plain = change_form(array.view(pa.string_view()), pa.large_string(), "")
        return plain.cast(pa.string_view()).view(kind)
    # An ordered dictionary stays whole: joining parts of it would lose its order.
    if not pa.types.is_dictionary(kind) or kind.ordered or _is_lean(array, len(array)):
        return array
    recoded = array.indices.dictionary_encode()
    entries = take_array(
        array.dictionary, to_numbers(recoded.dictionary.cast(pa.int64()), np.int64), _trim_leaf
    )
    return pa.DictionaryArray.from_arrays(recoded.indices.cast(kind.index_type), entries, safe=False)
