"""Counts ids once, then moves any number of columns so that each part's rows lie together."""

import math
from collections.abc import Callable, Container, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.take import RowIndices, concat_chunks, take_array, take_chunks, take_table
from fastpart._kernels.core.memory import pooled
from fastpart._kernels.move import sources
from fastpart._kernels.move.scatter import Scatterer
from fastpart._runtime.threads import row_ranges, run_each
from fastpart.keys.buffers import from_parts, to_numbers
from fastpart.keys.types import cache_by_schema, is_view
from fastpart.shuffle.ordering import SortKey, sort_rows

Ids = NDArray[np.int32]
Column = TypeVar("Column")
Moved = TypeVar("Moved")

# Spark's own limit for a shuffle of serialized rows. Each part costs some bytes even when it is empty.
MAX_PARTS = 2**24
MIN_TASK_ROWS = 1 << 15
_CACHED_ROWS = 1 << 17
_FEW_COLUMNS, _FEW_ROWS = 16, 1 << 13
_NARROW = {1: pa.int8(), 2: pa.int16(), 4: pa.int32()}
_MAX_NARROW_OFFSET = 2**31 - 1
OFFSET_WIDTHS = {
    pa.string().id: 4,
    pa.binary().id: 4,
    pa.large_string().id: 8,
    pa.large_binary().id: 8,
}


def count_parts(partitioner: Any) -> int:
    """Return how many parts a partitioner makes: its partitions, and one more for rows that have no place."""
    if partitioner.num_partitions > MAX_PARTS:
        raise ValueError(
            f"rows can be moved to at most {MAX_PARTS} partitions, not {partitioner.num_partitions}"
        )
    return partitioner.num_partitions + (partitioner.unplaced is not None)


def _block_rows(num_parts: int) -> int:
    """A block should fit the cache, yet give each part a run of rows that is worth a visit to its page."""
    return max(min(max(32 * num_parts, 1 << 12), 1 << 17), 4 * num_parts)


@cache_by_schema
def _plain_columns(schema: pa.Schema) -> list[int]:
    return [at for at, kind in enumerate(schema.types) if pa.types.is_primitive(kind)]


def _spans(counts: RowIndices) -> RowIndices:
    """Turn counts by task and part into places: task ``t`` fills ``places[t]`` to ``places[t + 1]``."""
    places = np.zeros((len(counts) + 1, counts.shape[1]), np.int64)
    np.add.accumulate(counts, axis=0, out=places[1:])
    places[:, 1:] += np.add.accumulate(places[-1, :-1])
    return places


class Routing:
    """Where each row goes: to its part, and there in its present order or in that of `sort`.

    Id -1 means the last part. Part ``i`` is rows ``bounds[i]`` to ``bounds[i + 1]`` of each moved column. To make
    neighbouring parts one, drop the bounds between them.
    """

    def __init__(self, ids: Ids, num_parts: int) -> None:
        self.num_rows = len(ids)
        # Each task keeps a count for every part, so it needs more rows than there are parts.
        ranges = row_ranges(len(ids), max(MIN_TASK_ROWS, 8 * num_parts))
        counts = np.empty((len(ranges), num_parts), np.int64)
        block_rows = _block_rows(num_parts)

        def count(task: int) -> Scatterer:
            start, stop = ranges[task]
            return Scatterer(ids[start:stop], start, block_rows, counts[task])

        self._scatterers = run_each(count, range(len(ranges)))
        for scatterer in self._scatterers:
            if scatterer.lowest < -1 or scatterer.highest >= num_parts:
                wrong = scatterer.lowest if scatterer.lowest < -1 else scatterer.highest
                raise ValueError(f"partition id {wrong} is outside 0..{num_parts - 1}")
        self._places = _spans(counts)
        self.bounds: RowIndices = np.concatenate((self._places[0], self._places[-1, -1:]))
        self._sorted: RowIndices | None = None
        self._sort_tasks: list[RowIndices] = []
        self._order: RowIndices | None = None

    def sort(self, keys: Sequence[SortKey]) -> None:
        """Order the rows of each part by keys that are in the input's order. Call it before moving columns."""
        if not keys or self.num_rows < 2:
            return
        moved = [SortKey(self._move_keys(key.values), key.descending) for key in keys]
        rows = np.arange(self.num_rows)
        self._sort_tasks = self.whole_parts()
        run_each(lambda bounds: sort_rows(moved, rows, bounds), self._sort_tasks)
        self._sorted = rows

    def whole_parts(self) -> list[RowIndices]:
        """Cut `bounds` into tasks of about equal size, that suit the threads and the cache."""
        starts = [start for start, _ in row_ranges(self.num_rows, MIN_TASK_ROWS // 2)]
        if self.num_rows > len(starts) * _CACHED_ROWS:
            starts = list(range(0, self.num_rows, _CACHED_ROWS))
        cuts = sorted({*np.searchsorted(self.bounds, starts).tolist(), len(self.bounds) - 1})
        return [self.bounds[first : last + 1] for first, last in pairwise(cuts)]

    @property
    def order(self) -> RowIndices:
        """The input row that comes to each place."""
        if self._order is None:
            self._order = self._finish_numpy(self._scatter(sources.row_numbers(self.num_rows)).view(np.int64))
        return self._order

    def each(self, move: Callable[[Column], Moved], columns: Sequence[Column]) -> list[Moved]:
        """Call ``move`` on each column; side by side if the columns are too short to be shared out."""
        if len(self._scatterers) == 1 and self.num_rows * len(columns) >= 4 * MIN_TASK_ROWS:
            return run_each(move, columns)
        return [move(column) for column in columns]

    def move_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        """Move the rows of an array, along its first axis."""
        width = array.itemsize * math.prod(array.shape[1:])
        if array.dtype.hasobject or not width or not len(array):
            return array.take(self.order, axis=0)
        rows = array if array.ndim == 1 else np.ascontiguousarray(array).reshape(len(array), -1)
        source = sources.numpy_source(rows.view(f"V{width}").reshape(-1))
        return self._finish_numpy(self._scatter(source).view(array.dtype).reshape(array.shape))

    def move_table(self, table: pa.Table, narrowed: Container[int] = ()) -> pa.Table:
        """The numbers or codes of ``narrowed`` columns may come as the narrowest signed integers that hold their bits."""
        if not self.num_rows or not table.num_columns:
            return table
        # Short columns cost more to set up than to move, so pyarrow takes those of numbers in one call.
        is_short = table.num_columns > _FEW_COLUMNS and self.num_rows < _FEW_ROWS
        moved: dict[int, pa.ChunkedArray] = {}
        if is_short and (plain := _plain_columns(table.schema)):
            moved.update(zip(plain, take_table(table.select(plain), self.order).columns, strict=True))
        others = [at for at in range(table.num_columns) if at not in moved]
        results = self.each(lambda at: self.move_arrow(table.column(at), at in narrowed), others)
        moved.update(zip(others, results, strict=True))
        columns = [moved[at] for at in range(len(moved))]
        if narrowed:
            return pa.Table.from_arrays(columns, table.column_names)
        return pa.Table.from_arrays(columns, schema=table.schema)

    def move_arrow(self, column: pa.ChunkedArray, narrows: bool = False) -> pa.ChunkedArray:
        if not self.num_rows:
            return column
        chunks = column.chunks
        whole = self._scatter_arrow(chunks, column.type, narrows)
        if whole is not None:
            moved = [whole] if self._sorted is None else self._take(whole, self._sorted)
        elif (whole := concat_chunks(chunks)) is not None:
            moved = self._take(whole, self.order)
        else:
            moved = take_chunks(chunks, self.order)
        return pa.chunked_array(moved, column.type if whole is None else whole.type)

    def _run(self, work: Callable[[int, Scatterer], None]) -> None:
        run_each(lambda task: work(*task), enumerate(self._scatterers))

    def _take(self, array: pa.Array, rows: RowIndices) -> list[pa.Array]:
        tasks = self._sort_tasks or self.whole_parts()
        return run_each(lambda bounds: take_array(array, rows[bounds[0] : bounds[-1]]), tasks)

    def _move_keys(self, keys: Any) -> Any:
        if self._places.shape[1] == 1:
            return keys
        return (
            self.move_numpy(keys) if isinstance(keys, np.ndarray) else self._scatter_arrow([keys], keys.type)
        )

    def _finish_numpy(self, scattered: NDArray[Any]) -> NDArray[Any]:
        if (rows := self._sorted) is None:
            return scattered
        out = pooled(scattered.nbytes).view(scattered.dtype).reshape(scattered.shape)
        spans = [slice(bounds[0], bounds[-1]) for bounds in self._sort_tasks]
        # The default mode would write through a buffer.
        run_each(lambda span: scattered.take(rows[span], axis=0, out=out[span], mode="clip"), spans)
        return out

    def _scatter(self, source: sources.ColumnChunks) -> NDArray[np.uint8]:
        out = pooled(self.num_rows * source.width)
        self._run(lambda task, scatterer: scatterer.move_items(source, self._places[task], out))
        return out

    def _scatter_bits(self, chunks: list[pa.Array], which: int) -> pa.Buffer:
        return pa.py_buffer(np.packbits(self._scatter(sources.bit_source(chunks, which)), bitorder="little"))

    def _scatter_arrow(
        self, chunks: list[pa.Array], kind: pa.DataType, narrows: bool = False
    ) -> pa.Array | None:
        """Return the chunks' rows by part, or None if the kernels cannot make one array of them."""
        if isinstance(kind, pa.BaseExtensionType):
            storage = self._scatter_arrow([chunk.storage for chunk in chunks], kind.storage_type)
            return None if storage is None else pa.ExtensionArray.from_storage(kind, storage)
        if pa.types.is_dictionary(kind):
            return self._scatter_dictionary(chunks, kind, narrows)
        buffers: list[Any] | None
        children = None
        if kind.id in OFFSET_WIDTHS:
            buffers = self._scatter_text(chunks, OFFSET_WIDTHS[kind.id])
        elif is_view(kind):
            views = self._scatter(sources.view_source(chunks))
            buffers = [pa.py_buffer(views), *(text for chunk in chunks for text in chunk.buffers()[2:])]
        elif pa.types.is_boolean(kind):
            buffers = [self._scatter_bits(chunks, 1)]
        elif pa.types.is_struct(kind):
            children = [
                self._scatter_arrow([chunk.field(at) for chunk in chunks], field.type)
                for at, field in enumerate(kind)
            ]
            buffers = None if any(child is None for child in children) else []
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
            buffers, children = self._scatter_lists(chunks) or (None, None)
        elif not kind.num_fields and not pa.types.is_null(kind) and not pa.types.is_union(kind):
            source = sources.value_source(chunks, kind.byte_width, narrows)
            kind = kind if source.width == kind.byte_width else _NARROW[source.width]
            buffers = [pa.py_buffer(self._scatter(source))]
        else:
            return None
        if buffers is None:
            return None
        nulls = sum(chunk.null_count for chunk in chunks)
        validity = self._scatter_bits(chunks, 0) if nulls else None
        return pa.Array.from_buffers(kind, self.num_rows, [validity, *buffers], nulls, children=children)

    def _scatter_dictionary(
        self, chunks: list[pa.Array], kind: pa.DataType, narrows: bool
    ) -> pa.Array | None:
        dictionary = chunks[0].dictionary
        # Equality calls -0.0 and 0.0 the same, so only joining can tell dictionaries of floats apart.
        exact = len(chunks) == 1 or dictionary.type.id in OFFSET_WIDTHS
        if not exact or not all(chunk.dictionary.equals(dictionary) for chunk in chunks[1:]):
            whole = concat_chunks(chunks)
            return None if whole is None else self._scatter_dictionary([whole], kind, narrows)
        indices = self._scatter_arrow([chunk.indices for chunk in chunks], kind.index_type, narrows)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered, safe=False)

    def _scatter_lists(self, chunks: list[pa.Array]) -> tuple[list[pa.Buffer], list[pa.Array]] | None:
        """Move lists of numbers or of codes, none of them null, as strings of their bytes."""
        kind = chunks[0].type.value_type
        is_coded = pa.types.is_dictionary(kind)
        stored = kind.index_type if is_coded else kind
        if not (pa.types.is_integer(stored) or pa.types.is_floating(stored)):
            return None
        # A null list that has items would keep them, and Parquet's writer refuses that.
        if (
            any(chunk.null_count or chunk.values.null_count for chunk in chunks)
            or (whole := concat_chunks(chunks)) is None
        ):
            return None
        items, offsets, shift = whole.values, to_numbers(whole.offsets), stored.byte_width.bit_length() - 1
        data = to_numbers(items.indices if is_coded else items).view(np.uint8)
        text = from_parts(
            pa.large_binary(), len(whole), None, np.left_shift(offsets, shift, dtype=np.int64), data
        )
        buffers = self._scatter_text([text], 8)
        assert buffers is not None
        ends, moved = buffers
        child = pa.Array.from_buffers(stored, moved.size >> shift, [None, moved])
        if is_coded:
            child = pa.DictionaryArray.from_arrays(child, items.dictionary, ordered=kind.ordered, safe=False)
        return [pa.py_buffer((np.frombuffer(ends, np.int64) >> shift).astype(offsets.dtype))], [child]

    def _scatter_text(self, chunks: list[pa.Array], width: int) -> list[pa.Buffer] | None:
        source, places = sources.text_source(chunks, width == 8), self._places
        sizes = np.zeros_like(places[1:])
        self._run(lambda task, scatterer: scatterer.count_text(source, sizes[task]))
        spans = _spans(sizes)
        total = int(spans[-1, -1])
        if width == 4 and total > _MAX_NARROW_OFFSET:
            return None
        offsets, text = pooled((self.num_rows + 1) * width), pooled(total)
        offsets.view(f"i{width}")[-1] = total
        self._run(
            lambda task, scatterer: scatterer.move_text(
                source, places[task], offsets, spans[task], spans[task + 1], text
            )
        )
        return [pa.py_buffer(offsets), pa.py_buffer(text)]


def route_rows(
    table: pa.Table, ids: Any, num_parts: int, narrowed: Container[int] = ()
) -> tuple[pa.Table, RowIndices]:
    """Return a copy of the rows in the order of their parts, and the parts' bounds."""
    routing = Routing(ids, num_parts)
    return routing.move_table(table, narrowed), routing.bounds


def checked_ids(ids: Any, num_rows: int, num_parts: int, unplaced: bool) -> Ids:
    """Return an id for each row, from one id or an array of them, as a copy without -1."""
    given = np.asarray(ids)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers without nulls, got {given.dtype}")
    if given.shape not in ((), (num_rows,)):
        raise ValueError(f"there are {given.size} ids for {num_rows} rows")
    for extreme in (int(given.min()), int(given.max())) if given.size else ():
        if not -unplaced <= extreme < num_parts:
            raise ValueError(f"partition id {extreme} is outside 0..{num_parts - 1}")
    own = np.broadcast_to(given, num_rows).astype(np.int32)
    if unplaced:
        own[own < 0] = num_parts - 1
    return own
