"""Picks rows from Arrow columns of any type and size.

pyarrow's own take has no kernel for views or run-end encoding at any depth, and it joins a column's chunks first,
which fails past 2 GiB of strings or past the range of a dictionary's indices. It is also slow on lists.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._kernels.move.lists import items_of
from fastpart.keys.buffers import from_numbers, to_numbers, to_single_array
from fastpart.keys.types import cache_by_schema, contains_type, is_list_view, is_view

RowIndices = NDArray[np.int64]
LeafTransform = Callable[[pa.Array], pa.Array]

VIEW_WIDTH = 16  # The bytes of one string view.
_OFFSET_LISTS = {
    data_type.id
    for data_type in (pa.list_(pa.null()), pa.large_list(pa.null()), pa.map_(pa.int8(), pa.null()))
}
_CANNOT_JOIN = (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError)


def concat_chunks(chunks: list[pa.Array]) -> pa.Array | None:
    """Return the chunks as one array, or None if one array of their type cannot hold them."""
    try:
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    except _CANNOT_JOIN:
        return None


def dictionaries_in(column: pa.Array) -> Iterator[pa.Array]:
    """Yield the entries of each dictionary at any depth."""
    if pa.types.is_dictionary(column.type):
        yield column.dictionary
    elif isinstance(column.type, pa.BaseExtensionType):
        yield from dictionaries_in(column.storage)
    elif column.type.num_fields:
        children = column.flatten() if pa.types.is_struct(column.type) else [column.values]
        for child in children:
            yield from dictionaries_in(child)


def take_chunks(chunks: list[pa.Array], rows: RowIndices) -> list[pa.Array]:
    """Return the given rows of a column, in as many chunks as they need."""
    whole = concat_chunks(chunks)
    if whole is not None:
        return [take_array(whole, rows)]
    starts = np.cumsum([0, *map(len, chunks)])
    chunk_indices = np.searchsorted(starts, rows, side="right") - 1
    return _take_by_chunk(chunks, chunk_indices, rows - starts[chunk_indices])


def _take_by_chunk(chunks: list[pa.Array], chunk_indices: RowIndices, rows: RowIndices) -> list[pa.Array]:
    """Take row ``rows[i]`` of chunk ``chunk_indices[i]``, halving the rows until what was taken fits one array."""
    if not len(rows):
        return []
    by_chunk = np.argsort(chunk_indices, kind="stable")
    groups = np.split(by_chunk, np.flatnonzero(np.diff(chunk_indices[by_chunk])) + 1)
    picked = concat_chunks([take_array(chunks[chunk_indices[group[0]]], rows[group]) for group in groups])
    if picked is not None:
        return [take_array(picked, np.argsort(by_chunk))]
    half = len(rows) // 2
    return _take_by_chunk(chunks, chunk_indices[:half], rows[:half]) + _take_by_chunk(
        chunks, chunk_indices[half:], rows[half:]
    )


def take_table(table: pa.Table, rows: RowIndices) -> pa.Table:
    if not len(rows):
        return table.slice(0, 0)
    if _can_pyarrow_take(table.schema):  # The common case, in one call.
        with suppress(*_CANNOT_JOIN):
            batches = table.to_batches()
            whole = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
            return pa.Table.from_batches([_take(whole, rows)], table.schema)
    columns = [pa.chunked_array(take_chunks(column.chunks, rows), column.type) for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


@cache_by_schema
def _can_pyarrow_take(schema: pa.Schema) -> bool:
    types = schema.types
    return bool(types) and not any(
        isinstance(data_type, pa.BaseExtensionType) or contains_type(data_type, _needs_own_take)
        for data_type in types
    )


def to_mask(mask: pa.Array | pa.ChunkedArray) -> Any:
    """Return a boolean column as a NumPy array, in which a null is False."""
    if not len(mask):
        return np.zeros(0, np.bool_)
    array = to_single_array(pc.and_kleene(mask, mask.is_valid()) if mask.null_count else mask)
    first_byte, first_bit = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[1], np.uint8, offset=first_byte)
    return np.unpackbits(bits, count=first_bit + len(array), bitorder="little")[first_bit:].view(np.bool_)


def filter_rows(batch: pa.RecordBatch, mask: pa.Array) -> list[pa.RecordBatch]:
    try:
        return [batch.filter(mask)]
    except pa.ArrowNotImplementedError:  # pyarrow cannot pick from every physical form.
        return take_table(pa.Table.from_batches([batch]), np.flatnonzero(to_mask(mask))).to_batches()


def take_array(array: pa.Array, rows: RowIndices, transform_leaf: LeafTransform | None = None) -> pa.Array:
    """Return the given rows, which must be in range. ``transform_leaf`` then replaces each array that has no children."""
    data_type = array.type
    if isinstance(data_type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(data_type, take_array(array.storage, rows, transform_leaf))
    if data_type.num_fields and (transform_leaf or contains_type(data_type, _needs_own_take)):
        if pa.types.is_run_end_encoded(data_type):
            return _take_runs(array, rows, transform_leaf)
        if pa.types.is_struct(data_type) or pa.types.is_union(data_type):
            return _take_fields(array, rows, transform_leaf)
        return _take_lists(array, rows, transform_leaf)
    if is_view(data_type):
        views = pa.py_buffer(to_numbers(array, f"V{VIEW_WIDTH}").take(rows))
        taken = pa.Array.from_buffers(
            data_type, len(rows), [_take_validity(array, rows), views, *array.buffers()[2:]]
        )
    else:
        taken = _take(array, rows)
    return transform_leaf(taken) if transform_leaf else taken


def _take(values: Any, rows: RowIndices) -> Any:
    return pc.call_function("take", [values, from_numbers(rows)], pc.TakeOptions(boundscheck=False))


def _needs_own_take(data_type: pa.DataType) -> bool:
    return is_view(data_type) or pa.types.is_run_end_encoded(data_type) or data_type.id in _OFFSET_LISTS


def _take_validity(array: pa.Array, rows: RowIndices) -> pa.Buffer | None:
    return take_array(array.is_valid(), rows).buffers()[1] if array.null_count else None


def _to_integers(array: pa.Array) -> NDArray[Any]:
    return to_numbers(array, f"i{array.type.byte_width}")


def _take_runs(
    array: pa.RunEndEncodedArray, rows: RowIndices, transform_leaf: LeafTransform | None
) -> pa.Array:
    old_ends = _to_integers(array.run_ends)
    runs = np.searchsorted(old_ends, rows + array.offset, side="right")
    ends = np.flatnonzero(np.diff(runs, append=-1))
    children = [
        from_numbers((ends + 1).astype(old_ends.dtype)),
        take_array(array.values, runs[ends], transform_leaf),
    ]
    return pa.Array.from_buffers(array.type, len(rows), [None], 0, 0, children)


def _take_fields(array: pa.Array, rows: RowIndices, transform_leaf: LeafTransform | None) -> pa.Array:
    data_type = array.type
    child_rows = [rows] * data_type.num_fields
    if pa.types.is_struct(data_type):
        buffers = [_take_validity(array, rows)]
    else:
        codes = to_numbers(array, np.int8)[rows]
        buffers = [None, pa.py_buffer(codes)]
        if data_type.mode == "dense":
            offsets = np.frombuffer(array.buffers()[2], np.int32)[array.offset + rows]
            child_rows = [offsets[codes == code].astype(np.int64) for code in data_type.type_codes]
            for code, picked in zip(data_type.type_codes, child_rows, strict=True):
                offsets[codes == code] = np.arange(len(picked))
            buffers.append(pa.py_buffer(offsets))
    children = [
        take_array(array.field(position), picked, transform_leaf)
        for position, picked in enumerate(child_rows)
    ]
    return pa.Array.from_buffers(data_type, len(rows), buffers, children=children)


def _take_lists(array: pa.Array, rows: RowIndices, transform_leaf: LeafTransform | None) -> pa.Array:
    data_type, buffers = array.type, [_take_validity(array, rows)]
    if pa.types.is_fixed_size_list(data_type):
        items = (
            (rows + array.offset)[:, None] * data_type.list_size + np.arange(data_type.list_size)
        ).ravel()
    else:
        old_offsets = _to_integers(array.offsets)
        starts, stops = (
            (old_offsets, old_offsets + _to_integers(array.sizes))
            if is_list_view(data_type)
            else (old_offsets[:-1], old_offsets[1:])
        )
        valid = None if buffers[0] is None else np.frombuffer(buffers[0], np.uint8)
        offsets, items = items_of(starts, stops, rows, valid, len(array.values))
        if items is None:
            raise ValueError(f"these rows have too many items for one {data_type}; use its large form")
        buffers.append(pa.py_buffer(offsets))
        if is_list_view(data_type):
            buffers.append(pa.py_buffer(np.diff(offsets)))
    return pa.Array.from_buffers(
        data_type, len(rows), buffers, children=[take_array(array.values, items, transform_leaf)]
    )
