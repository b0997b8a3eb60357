"""Drives the scatter kernel: copies a column so that each partition's rows lie together, in their present order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.take import RowIndices, concat_chunks
from fastpart._kernels.core.memory import pooled
from fastpart._kernels.move import sources
from fastpart._kernels.move.scatter import Scatterer
from fastpart._runtime.threads import row_ranges, run_each
from fastpart.keys.buffers import from_parts, to_numbers
from fastpart.keys.types import is_view

MIN_TASK_ROWS = 1 << 15  # Fewer rows are not worth handing to another thread.
# The bytes in each offset of the string and binary types, by type id.
OFFSET_WIDTHS = {
    pa.string().id: 4,
    pa.binary().id: 4,
    pa.large_string().id: 8,
    pa.large_binary().id: 8,
}
_MAX_INT32_OFFSET = 2**31 - 1
_SIGNED_TYPE_BY_WIDTH = {1: pa.int8(), 2: pa.int16(), 4: pa.int32()}
_VALIDITY_BUFFER, _VALUES_BUFFER = 0, 1  # Positions among an Arrow array's buffers.


class _ArrayData(NamedTuple):
    """An Arrow array's contents, apart from its validity bitmap."""

    type: pa.DataType
    buffers: list[pa.Buffer]
    children: list[pa.Array] | None = None


class ColumnScatter:
    """Counts the partition ids once, and then scatters any number of columns by them.

    The rows are cut into tasks, one for each thread, and each task fills its own range of every partition. It holds
    the ids and four bytes for each row. A column that fails to move leaves it usable.

    Attributes:
        bounds: Partition ``i`` is rows ``bounds[i]`` to ``bounds[i + 1]`` of each scattered column.
    """

    def __init__(self, ids: NDArray[np.int32], num_parts: int) -> None:
        self.num_rows, self.num_parts = len(ids), num_parts
        # Each task keeps a count for every partition, so it needs more rows than there are partitions.
        ranges = row_ranges(len(ids), max(MIN_TASK_ROWS, 8 * num_parts))
        self.num_tasks = len(ranges)
        counts = np.empty((self.num_tasks, num_parts), np.int64)
        block_rows = _choose_block_rows(num_parts)

        def count_ids(task: int) -> Scatterer:
            start, stop = ranges[task]
            return Scatterer(ids[start:stop], start, block_rows, counts[task])

        self._scatterers = run_each(count_ids, range(self.num_tasks))
        for scatterer in self._scatterers:
            if scatterer.lowest < -1 or scatterer.highest >= num_parts:
                wrong = scatterer.lowest if scatterer.lowest < -1 else scatterer.highest
                raise ValueError(f"partition id {wrong} is outside 0..{num_parts - 1}")
        self._row_starts = _compute_starts(counts)
        self.bounds: RowIndices = np.concatenate((self._row_starts[0], self._row_starts[-1, -1:]))

    def scatter_values(self, source: sources.ColumnChunks) -> NDArray[np.uint8]:
        """Return the bytes of fixed-width values, scattered."""
        out = pooled(self.num_rows * source.width)
        self._run_tasks(lambda task, scatterer: scatterer.move_items(source, self._row_starts[task], out))
        return out

    def scatter_arrow(
        self, chunks: list[pa.Array], data_type: pa.DataType, narrow: bool = False
    ) -> pa.Array | None:
        """Return the chunks' rows scattered, or None if the kernel cannot make one array of them.

        With ``narrow``, values or dictionary indices may come back as the narrowest signed integers that hold them.
        """
        if isinstance(data_type, pa.BaseExtensionType):
            storage = self.scatter_arrow([chunk.storage for chunk in chunks], data_type.storage_type)
            return None if storage is None else pa.ExtensionArray.from_storage(data_type, storage)
        if pa.types.is_dictionary(data_type):
            return self._scatter_dictionary(chunks, data_type, narrow)
        data = self._scatter_data(chunks, data_type, narrow)
        if data is None:
            return None
        null_count = sum(chunk.null_count for chunk in chunks)
        validity = self._scatter_bitmap(chunks, _VALIDITY_BUFFER) if null_count else None
        buffers = [validity, *data.buffers]
        return pa.Array.from_buffers(data.type, self.num_rows, buffers, null_count, children=data.children)

    def _scatter_data(
        self, chunks: list[pa.Array], data_type: pa.DataType, narrow: bool
    ) -> _ArrayData | None:
        if data_type.id in OFFSET_WIDTHS:
            return self._scatter_strings(chunks, data_type)
        if is_view(data_type):
            views = pa.py_buffer(self.scatter_values(sources.view_source(chunks)))
            data_buffers = [buffer for chunk in chunks for buffer in chunk.buffers()[2:]]
            return _ArrayData(data_type, [views, *data_buffers])
        if pa.types.is_boolean(data_type):
            return _ArrayData(data_type, [self._scatter_bitmap(chunks, _VALUES_BUFFER)])
        if pa.types.is_struct(data_type):
            return self._scatter_structs(chunks, data_type)
        if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
            return self._scatter_lists(chunks, data_type)
        if data_type.num_fields or pa.types.is_null(data_type) or pa.types.is_union(data_type):
            return None
        source = sources.value_source(chunks, data_type.byte_width, narrow)
        if source.width != data_type.byte_width:
            data_type = _SIGNED_TYPE_BY_WIDTH[source.width]
        return _ArrayData(data_type, [pa.py_buffer(self.scatter_values(source))])

    def _scatter_bitmap(self, chunks: list[pa.Array], buffer_index: int) -> pa.Buffer:
        byte_per_row = self.scatter_values(sources.bit_source(chunks, buffer_index))
        return pa.py_buffer(np.packbits(byte_per_row, bitorder="little"))

    def _scatter_dictionary(
        self, chunks: list[pa.Array], data_type: pa.DataType, narrow: bool
    ) -> pa.Array | None:
        if not _share_one_dictionary(chunks):
            array = concat_chunks(chunks)
            if array is None:
                return None
            chunks = [array]
        indices = self.scatter_arrow([chunk.indices for chunk in chunks], data_type.index_type, narrow)
        return pa.DictionaryArray.from_arrays(
            indices, chunks[0].dictionary, ordered=data_type.ordered, safe=False
        )

    def _scatter_structs(self, chunks: list[pa.Array], data_type: pa.DataType) -> _ArrayData | None:
        children = []
        for index, field in enumerate(data_type):
            child = self.scatter_arrow([chunk.field(index) for chunk in chunks], field.type)
            if child is None:
                return None
            children.append(child)
        return _ArrayData(data_type, [], children)

    def _scatter_lists(self, chunks: list[pa.Array], data_type: pa.DataType) -> _ArrayData | None:
        """Move lists of numbers or of dictionary indices, if nothing is null, as if each were a string of bytes."""
        item_type = data_type.value_type
        is_dictionary = pa.types.is_dictionary(item_type)
        stored_type = item_type.index_type if is_dictionary else item_type
        if not (pa.types.is_integer(stored_type) or pa.types.is_floating(stored_type)):
            return None
        # A null list that has items would keep them, and Parquet's writer refuses that.
        if any(chunk.null_count or chunk.values.null_count for chunk in chunks):
            return None
        lists = concat_chunks(chunks)
        if lists is None:
            return None

        items, item_offsets = lists.values, to_numbers(lists.offsets)
        log_width = stored_type.byte_width.bit_length() - 1
        byte_offsets = np.left_shift(item_offsets, log_width, dtype=np.int64)
        item_bytes = to_numbers(items.indices if is_dictionary else items).view(np.uint8)
        strings = from_parts(pa.large_binary(), len(lists), None, byte_offsets, item_bytes)
        scattered = self._scatter_strings([strings], strings.type)
        assert scattered is not None  # 64-bit offsets do not overflow.

        offsets_buffer, data_buffer = scattered.buffers
        child = pa.Array.from_buffers(stored_type, data_buffer.size >> log_width, [None, data_buffer])
        if is_dictionary:
            child = pa.DictionaryArray.from_arrays(
                child, items.dictionary, ordered=item_type.ordered, safe=False
            )
        offsets = (np.frombuffer(offsets_buffer, np.int64) >> log_width).astype(item_offsets.dtype)
        return _ArrayData(data_type, [pa.py_buffer(offsets)], [child])

    def _scatter_strings(self, chunks: list[pa.Array], data_type: pa.DataType) -> _ArrayData | None:
        offset_width = OFFSET_WIDTHS[data_type.id]
        source = sources.text_source(chunks, large=offset_width == 8)
        byte_counts = np.zeros((self.num_tasks, self.num_parts), np.int64)
        self._run_tasks(lambda task, scatterer: scatterer.count_text(source, byte_counts[task]))
        byte_starts = _compute_starts(byte_counts)
        total_bytes = int(byte_starts[-1, -1])
        if offset_width == 4 and total_bytes > _MAX_INT32_OFFSET:
            return None
        offsets, data = pooled((self.num_rows + 1) * offset_width), pooled(total_bytes)
        offsets.view(f"i{offset_width}")[-1] = total_bytes

        def move(task: int, scatterer: Scatterer) -> None:
            scatterer.move_text(
                source, self._row_starts[task], offsets, byte_starts[task], byte_starts[task + 1], data
            )

        self._run_tasks(move)
        return _ArrayData(data_type, [pa.py_buffer(offsets), pa.py_buffer(data)])

    def _run_tasks(self, work: Callable[[int, Scatterer], Any]) -> None:
        run_each(lambda task: work(task, self._scatterers[task]), range(self.num_tasks))


def _choose_block_rows(num_parts: int) -> int:
    """A block should fit the CPU cache, yet give each partition enough rows to be worth a visit to its memory page."""
    cached_rows = min(max(32 * num_parts, 1 << 12), 1 << 17)
    return max(cached_rows, 4 * num_parts)


def _compute_starts(counts: RowIndices) -> RowIndices:
    """Turn counts by task and partition into positions: task ``t`` fills ``starts[t, p]`` to ``starts[t + 1, p]``."""
    starts = np.zeros((len(counts) + 1, counts.shape[1]), np.int64)
    np.add.accumulate(counts, axis=0, out=starts[1:])
    starts[:, 1:] += np.add.accumulate(starts[-1, :-1])
    return starts


def _share_one_dictionary(chunks: list[pa.Array]) -> bool:
    if len(chunks) == 1:
        return True
    dictionary = chunks[0].dictionary
    # Arrow's equality calls -0.0 and 0.0 the same, so it is trusted only for strings.
    if dictionary.type.id not in OFFSET_WIDTHS:
        return False
    return all(chunk.dictionary.equals(dictionary) for chunk in chunks[1:])
