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
from fastpart.keys.buffers import from_numbers, one_array, to_numbers
from fastpart.keys.types import cache_by_schema, contains_type, is_list_view, is_view

RowIndices = NDArray[np.int64]
Mend = Callable[[pa.Array], pa.Array]

VIEW_WIDTH = 16
_OFFSET_LISTS = {
    each.id for each in (pa.list_(pa.null()), pa.large_list(pa.null()), pa.map_(pa.int8(), pa.null()))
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
        yield from (
            found
            for part in (column.flatten() if pa.types.is_struct(column.type) else [column.values])
            for found in dictionaries_in(part)
        )


def take_chunks(chunks: list[pa.Array], rows: RowIndices) -> list[pa.Array]:
    """Return the given rows of a column, in as many chunks as they need."""
    if (whole := concat_chunks(chunks)) is not None:
        return [take_array(whole, rows)]
    starts = np.cumsum([0, *map(len, chunks)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    return _take_apart(chunks, owners, rows - starts[owners])


def _take_apart(chunks: list[pa.Array], owners: RowIndices, rows: RowIndices) -> list[pa.Array]:
    """Pick from each chunk by itself, and halve the rows until what was picked can be joined."""
    if not len(rows):
        return []
    by_owner = np.argsort(owners, kind="stable")
    groups = np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1)
    picked = concat_chunks([take_array(chunks[owners[group[0]]], rows[group]) for group in groups])
    if picked is not None:
        return [take_array(picked, np.argsort(by_owner))]
    half = len(rows) // 2
    return _take_apart(chunks, owners[:half], rows[:half]) + _take_apart(chunks, owners[half:], rows[half:])


def take_table(table: pa.Table, rows: RowIndices) -> pa.Table:
    if not len(rows):
        return table.slice(0, 0)
    if _pyarrow_takes(table.schema):  # The common case, in one call.
        with suppress(*_CANNOT_JOIN):
            batches = table.to_batches()
            whole = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
            return pa.Table.from_batches([_take(whole, rows)], table.schema)
    columns = [pa.chunked_array(take_chunks(column.chunks, rows), column.type) for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


@cache_by_schema
def _pyarrow_takes(schema: pa.Schema) -> bool:
    kinds = schema.types
    return bool(kinds) and not any(
        isinstance(kind, pa.BaseExtensionType) or contains_type(kind, _needs_own_take) for kind in kinds
    )


def to_mask(mask: pa.Array | pa.ChunkedArray) -> Any:
    """Return a boolean column as a NumPy array, in which a null is False."""
    return to_numbers(one_array(pc.and_kleene(mask, mask.is_valid()).cast(pa.uint8())), np.bool_)


def filter_rows(batch: pa.RecordBatch, mask: pa.Array) -> list[pa.RecordBatch]:
    try:
        return [batch.filter(mask)]
    except pa.ArrowNotImplementedError:  # pyarrow cannot pick from every physical form.
        return take_table(pa.Table.from_batches([batch]), np.flatnonzero(to_mask(mask))).to_batches()


def take_array(array: pa.Array, rows: RowIndices, mend: Mend | None = None) -> pa.Array:
    """Return the given rows, which must be in range. ``mend`` then replaces each array that has no children."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, take_array(array.storage, rows, mend))
    if kind.num_fields and (mend or contains_type(kind, _needs_own_take)):
        if pa.types.is_run_end_encoded(kind):
            return _take_runs(array, rows, mend)
        by_field = pa.types.is_struct(kind) or pa.types.is_union(kind)
        return _take_fields(array, rows, mend) if by_field else _take_lists(array, rows, mend)
    if is_view(kind):
        views = pa.py_buffer(to_numbers(array, f"V{VIEW_WIDTH}").take(rows))
        taken = pa.Array.from_buffers(kind, len(rows), [_validity(array, rows), views, *array.buffers()[2:]])
    else:
        taken = _take(array, rows)
    return mend(taken) if mend else taken


def _take(values: Any, rows: RowIndices) -> Any:
    return pc.call_function("take", [values, from_numbers(rows)], pc.TakeOptions(boundscheck=False))


def _needs_own_take(kind: pa.DataType) -> bool:
    return is_view(kind) or pa.types.is_run_end_encoded(kind) or kind.id in _OFFSET_LISTS


def _validity(array: pa.Array, rows: RowIndices) -> pa.Buffer | None:
    return take_array(array.is_valid(), rows).buffers()[1] if array.null_count else None


def _integers(array: pa.Array) -> NDArray[Any]:
    return to_numbers(array, f"i{array.type.byte_width}")


def _take_runs(array: pa.RunEndEncodedArray, rows: RowIndices, mend: Mend | None) -> pa.Array:
    old_ends = _integers(array.run_ends)
    runs = np.searchsorted(old_ends, rows + array.offset, side="right")
    ends = np.flatnonzero(np.diff(runs, append=-1))
    children = [from_numbers((ends + 1).astype(old_ends.dtype)), take_array(array.values, runs[ends], mend)]
    return pa.Array.from_buffers(array.type, len(rows), [None], 0, 0, children)


def _take_fields(array: pa.Array, rows: RowIndices, mend: Mend | None) -> pa.Array:
    kind = array.type
    picks = [rows] * kind.num_fields
    if pa.types.is_struct(kind):
        buffers = [_validity(array, rows)]
    else:
        codes = to_numbers(array, np.int8)[rows]
        buffers = [None, pa.py_buffer(codes)]
        if kind.mode == "dense":
            places = np.frombuffer(array.buffers()[2], np.int32)[array.offset + rows]
            picks = [places[codes == code].astype(np.int64) for code in kind.type_codes]
            for code, picked in zip(kind.type_codes, picks, strict=True):
                places[codes == code] = np.arange(len(picked))
            buffers.append(pa.py_buffer(places))
    children = [take_array(array.field(at), picked, mend) for at, picked in enumerate(picks)]
    return pa.Array.from_buffers(kind, len(rows), buffers, children=children)


def _take_lists(array: pa.Array, rows: RowIndices, mend: Mend | None) -> pa.Array:
    kind, buffers = array.type, [_validity(array, rows)]
    if pa.types.is_fixed_size_list(kind):
        items = ((rows + array.offset)[:, None] * kind.list_size + np.arange(kind.list_size)).ravel()
    else:
        old = _integers(array.offsets)
        begins, stops = (old, old + _integers(array.sizes)) if is_list_view(kind) else (old[:-1], old[1:])
        valid = None if buffers[0] is None else np.frombuffer(buffers[0], np.uint8)
        offsets, items = items_of(begins, stops, rows, valid, len(array.values))
        if items is None:
            raise ValueError(f"these rows have too many items for one {kind}; use its large form")
        buffers += map(pa.py_buffer, [offsets, np.diff(offsets)] if is_list_view(kind) else [offsets])
    return pa.Array.from_buffers(kind, len(rows), buffers, children=[take_array(array.values, items, mend)])
