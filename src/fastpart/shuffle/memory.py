"""How a memory limit is shared out, what tables weigh, and copies that hold no more than their rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from fastpart.keys.buffers import to_numbers
from fastpart.shuffle.take import (
    VIEW_WIDTH,
    holds,
    is_list_view,
    is_view,
    joined,
    take_array,
)

_KIB, _MIB = 1 << 10, 1 << 20
_PLAIN = {kind.id for kind in (pa.int32(), pa.int64(), pa.float64(), pa.string(), pa.large_string())}
_SMALL_DICTIONARY = 4 * _KIB
_DICTIONARY_BYTES_PER_ROW = 16


@dataclass(frozen=True)
class Budget:
    """Sizes in bytes. The floors keep a tiny limit from making each row a file operation."""

    held: int  # Rows wait in memory up to this. A spill moves them into as much again, while more arrive.
    block: int  # One thread's unit on the map side.
    shelf: int  # One thread's unit on the reduce side, which it needs several times over.
    segment: int  # The unit of the disk.

    @classmethod
    def of(cls, limit: int, threads: int) -> Self:
        shelf = max(limit // (8 * threads), 64 * _KIB)
        return cls(
            held=limit // 4,
            block=min(max(limit // (16 * threads), 64 * _KIB), 128 * _MIB),
            shelf=shelf,
            segment=min(max(shelf // 32, 8 * _KIB), _MIB),
        )


def _shares_memory(kind: pa.DataType) -> bool:
    """A few rows of these types can keep a whole column alive, and would write all of it to disk."""
    return kind.id not in _PLAIN and holds(kind, _is_sharing)


def _is_sharing(kind: pa.DataType) -> bool:
    return is_view(kind) or is_list_view(kind) or pa.types.is_dictionary(kind) or pa.types.is_union(kind)


def weigh(table: pa.Table) -> int:
    """Return about how many bytes a `trimmed` copy of the table takes."""
    return sum(_weigh(chunk) for column in table.columns for chunk in column.chunks)


def _weigh(array: pa.Array) -> int:
    kind = array.type
    if not len(array):
        return 0
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return len(array) * kind.bit_width // 8  # Many times quicker than nbytes.
    if not _shares_memory(kind):
        return array.nbytes
    if isinstance(kind, pa.BaseExtensionType):
        return _weigh(array.storage)
    if is_view(kind):
        sizes = to_numbers(array, f"V{VIEW_WIDTH}").view(np.uint32)[::4]
        if array.null_count:  # A null's view may hold anything.
            sizes = sizes[to_numbers(array.is_valid().cast(pa.uint8()), np.bool_)]
        return VIEW_WIDTH * len(array) + int(sizes.sum(dtype=np.int64))
    if pa.types.is_dictionary(kind):
        entries = array.dictionary.get_total_buffer_size()
        per_row = max(entries // max(len(array.dictionary), 1), _DICTIONARY_BYTES_PER_ROW)
        return _weigh(array.indices) + min(entries, per_row * len(array))
    if pa.types.is_struct(kind):
        return sum(_weigh(array.field(at)) for at in range(kind.num_fields))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = array.offsets
        return offsets.nbytes + _weigh(array.values[offsets[0].as_py() : offsets[-1].as_py()])
    return _trim(array).get_total_buffer_size()


def cut(table: pa.Table, limit: int, row_bytes: int = 0) -> Iterator[tuple[pa.Table, int]]:
    """Yield slices and their weights, none over ``limit`` with ``row_bytes`` more a row, unless it is one row."""
    weight, rows = weigh(table), table.num_rows
    if rows == 1 or weight + rows * row_bytes <= limit:
        if rows:
            yield table, weight
        return
    # Aiming a little low spares most slices a second cut.
    step = max(rows // max(-(-(weight + rows * row_bytes) * 9 // (8 * limit)), 2), 1) + (rows > 3)
    for start in range(0, rows, step):
        yield from cut(table.slice(start, step), limit, row_bytes)


def gather(tables: Iterable[pa.Table], limit: int, row_bytes: int = 0) -> Iterator[pa.Table]:
    """Join small tables, without a copy, into tables of up to ``limit`` bytes."""
    waiting: list[pa.Table] = []
    total = 0
    for table in tables:
        weight = weigh(table) + table.num_rows * row_bytes + overhead(table)
        if waiting and total + weight > limit:
            yield drain(waiting)
            total = 0
        waiting.append(table)
        total += weight
    if waiting:
        yield drain(waiting)


def drain(tables: list[pa.Table]) -> pa.Table:
    """Empty a list into one table, so that the table alone keeps the rows alive."""
    table = pa.concat_tables(tables)
    tables.clear()
    return table


def overhead(table: pa.Table) -> int:
    """Return about how many bytes describe a table, however few its rows."""
    return 512 * (1 + table.num_columns)


def copied(table: pa.Table) -> pa.Table:
    """Return a copy in few chunks, which keeps no larger table alive and which the caller cannot overwrite."""
    if not any(map(_shares_memory, table.schema.types)) and len(batches := table.to_batches()) == 1:
        return pa.Table.from_batches([pa.concat_batches(batches)])  # The common case, in one call.
    columns = []
    for column in table.columns:
        sharing = _shares_memory(column.type)
        chunks = [_trim(chunk) for chunk in column.chunks] if sharing else column.chunks
        if len(chunks) > 1 and (whole := joined(chunks)) is not None:
            chunks = [whole]
        elif not sharing:
            chunks = [pa.concat_arrays([chunk]) for chunk in chunks]
        columns.append(pa.chunked_array(chunks, column.type))
    return pa.Table.from_arrays(columns, schema=table.schema)


def trimmed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the batch without the data of rows that were sliced off, in the types that would write that too."""
    if not any(sharing := [_shares_memory(kind) for kind in batch.schema.types]):
        return batch
    columns = [_trim(each) if shares else each for each, shares in zip(batch.columns, sharing, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _trim(array: pa.Array) -> pa.Array:
    return take_array(array, np.arange(len(array)), _trim_leaf)


def _trim_leaf(array: pa.Array) -> pa.Array:
    kind = array.type
    if is_view(kind):
        plain = array.view(pa.binary_view()).cast(pa.large_binary())
        return plain.cast(pa.binary_view()).view(kind)
    # An ordered dictionary stays whole: joining parts of it would lose its order.
    if not pa.types.is_dictionary(kind) or kind.ordered:
        return array
    if array.dictionary.get_total_buffer_size() <= _SMALL_DICTIONARY + _DICTIONARY_BYTES_PER_ROW * len(array):
        return array
    recoded = array.indices.dictionary_encode()
    entries = take_array(
        array.dictionary, to_numbers(recoded.dictionary.cast(pa.int64()), np.int64), _trim_leaf
    )
    return pa.DictionaryArray.from_arrays(recoded.indices.cast(kind.index_type), entries, safe=False)
