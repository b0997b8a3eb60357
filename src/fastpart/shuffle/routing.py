"""Moves the columns of a table so that each partition's rows lie together, sorted if that is asked for.

Here and in the rest of the shuffle, a "part" is a partition, or the extra last one for rows that have no partition.
"""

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
from fastpart._runtime.threads import row_ranges, run_each, spare_threads
from fastpart.keys.types import cache_by_schema
from fastpart.shuffle.ordering import SortPass, sort_rows
from fastpart.shuffle.scatter import MIN_TASK_ROWS, ColumnScatter

Ids = NDArray[np.int32]
Column = TypeVar("Column")
Moved = TypeVar("Moved")

# Spark's own limit for a shuffle of serialized rows. Each part costs some bytes even when it is empty.
MAX_PARTS = 2**24
_MAX_CACHED_ROWS = 1 << 17  # About as many rows as a task can sort or take within the CPU cache.
# In a table that is both wider and shorter than this, setting up the kernel for a column costs more than moving it.
_WIDE_TABLE_COLUMNS = 16
_SHORT_TABLE_ROWS = 1 << 13
_SHORT_COLUMN_ROWS = 1 << 20
_MIN_COLUMNS_PER_THREAD = 4


def count_parts(partitioner: Any) -> int:
    """Return how many parts a partitioner makes: its partitions, and one more if it may leave rows unplaced."""
    if partitioner.num_partitions > MAX_PARTS:
        raise ValueError(
            f"rows can be moved to at most {MAX_PARTS} partitions, not {partitioner.num_partitions}"
        )
    if partitioner.unplaced is None:
        return partitioner.num_partitions
    return partitioner.num_partitions + 1


class Routing:
    """Where each row goes: to its part, and there in its present order or in that of `sort`. Id -1 means the last part.

    It holds a few bytes for each row, and none of the rows. A column that fails to move leaves it usable.

    Attributes:
        bounds: Part ``i`` is rows ``bounds[i]`` to ``bounds[i + 1]`` of each moved column. To make neighbouring
            parts one, drop the bounds between them.
    """

    def __init__(self, ids: Ids, num_parts: int) -> None:
        self._scatter = ColumnScatter(ids, num_parts)
        self.num_rows, self.bounds = len(ids), self._scatter.bounds
        self._sorted_rows: RowIndices | None = None  # Indices into the scattered rows.
        self._sort_tasks: list[RowIndices] = []
        self._order: RowIndices | None = None

    def sort(self, passes: Sequence[SortPass]) -> None:
        """Order the rows of each part, by keys that are in the input's order. Call it before moving columns."""
        if not passes or self.num_rows < 2:
            return
        scattered = [SortPass(self._scatter_keys(keys), descending) for keys, descending in passes]
        rows = np.arange(self.num_rows)
        self._sort_tasks = self.split_into_tasks()
        run_each(lambda bounds: sort_rows(scattered, rows, bounds), self._sort_tasks)
        self._sorted_rows = rows

    def split_into_tasks(self) -> list[RowIndices]:
        """Cut `bounds` into runs of whole parts, of about equal size, that suit the threads and the CPU cache."""
        starts = [start for start, _ in row_ranges(self.num_rows, MIN_TASK_ROWS // 2)]
        if self.num_rows > len(starts) * _MAX_CACHED_ROWS:
            starts = list(range(0, self.num_rows, _MAX_CACHED_ROWS))
        cuts = sorted({*np.searchsorted(self.bounds, starts).tolist(), len(self.bounds) - 1})
        return [self.bounds[first : last + 1] for first, last in pairwise(cuts)]

    @property
    def order(self) -> RowIndices:
        """For each output row, the index of its input row."""
        if self._order is None:
            scattered = self._scatter.scatter_values(sources.row_numbers(self.num_rows))
            self._order = self._apply_sort(scattered.view(np.int64))
        return self._order

    def map_columns(self, move: Callable[[Column], Moved], columns: Sequence[Column]) -> list[Moved]:
        """Call ``move`` on each column; in parallel if one column is too short to keep several threads busy."""
        is_worth_threads = self.num_rows * len(columns) >= 4 * MIN_TASK_ROWS
        if is_worth_threads and (self._scatter.num_tasks == 1 or self._has_many_short_columns(len(columns))):
            return run_each(move, columns)
        return [move(column) for column in columns]

    def move_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        """Move the rows of an array, along its first axis."""
        row_bytes = array.itemsize * math.prod(array.shape[1:])
        if array.dtype.hasobject or not row_bytes or not len(array):
            return array.take(self.order, axis=0)
        rows = array if array.ndim == 1 else np.ascontiguousarray(array).reshape(len(array), -1)
        scattered = self._scatter.scatter_values(sources.numpy_source(rows.view(f"V{row_bytes}").reshape(-1)))
        return self._apply_sort(scattered.view(array.dtype).reshape(array.shape))

    def move_table(self, table: pa.Table, narrowed: Container[int] = ()) -> pa.Table:
        """Move every column. Those at the positions in ``narrowed`` may change type, as in `move_arrow`."""
        if not self.num_rows or not table.num_columns:
            return table
        moved: dict[int, pa.ChunkedArray] = {}
        if table.num_columns > _WIDE_TABLE_COLUMNS and self.num_rows < _SHORT_TABLE_ROWS:
            primitive = _list_primitive_columns(table.schema)
            if primitive:  # pyarrow takes these in one call.
                moved.update(
                    zip(primitive, take_table(table.select(primitive), self.order).columns, strict=True)
                )
        others = [index for index in range(table.num_columns) if index not in moved]
        results = self.map_columns(
            lambda index: self.move_arrow(table.column(index), index in narrowed), others
        )
        moved.update(zip(others, results, strict=True))
        columns = [moved[index] for index in range(table.num_columns)]
        if narrowed:
            return pa.Table.from_arrays(columns, table.column_names)
        return pa.Table.from_arrays(columns, schema=table.schema)

    def move_arrow(self, column: pa.ChunkedArray, narrow: bool = False) -> pa.ChunkedArray:
        """Move one column. With ``narrow``, it may come back as the narrowest signed integers that hold its values."""
        if not self.num_rows:
            return column
        chunks = column.chunks
        scattered = self._scatter.scatter_arrow(chunks, column.type, narrow)
        if scattered is not None:
            moved = [scattered] if self._sorted_rows is None else self._take(scattered, self._sorted_rows)
            return pa.chunked_array(moved, scattered.type)
        array = concat_chunks(chunks)
        if array is not None:
            return pa.chunked_array(self._take(array, self.order), array.type)
        return pa.chunked_array(take_chunks(chunks, self.order), column.type)

    def _has_many_short_columns(self, num_columns: int) -> bool:
        """Threads that share a column wait for each other at its end. Many short columns even out without that."""
        return (
            self.num_rows <= _SHORT_COLUMN_ROWS and num_columns >= _MIN_COLUMNS_PER_THREAD * spare_threads()
        )

    def _take(self, array: pa.Array, rows: RowIndices) -> list[pa.Array]:
        tasks = self._sort_tasks or self.split_into_tasks()
        return run_each(lambda bounds: take_array(array, rows[bounds[0] : bounds[-1]]), tasks)

    def _scatter_keys(self, keys: Any) -> Any:
        if self._scatter.num_parts == 1:
            return keys
        if isinstance(keys, np.ndarray):
            return self.move_numpy(keys)
        return self._scatter.scatter_arrow([keys], keys.type)

    def _apply_sort(self, scattered: NDArray[Any]) -> NDArray[Any]:
        rows = self._sorted_rows
        if rows is None:
            return scattered
        out = pooled(scattered.nbytes).view(scattered.dtype).reshape(scattered.shape)
        spans = [slice(bounds[0], bounds[-1]) for bounds in self._sort_tasks]
        # In its default mode, `take` would write to a temporary array first.
        run_each(lambda span: scattered.take(rows[span], axis=0, out=out[span], mode="clip"), spans)
        return out


@cache_by_schema
def _list_primitive_columns(schema: pa.Schema) -> list[int]:
    return [index for index, data_type in enumerate(schema.types) if pa.types.is_primitive(data_type)]


def route_rows(
    table: pa.Table, ids: Any, num_parts: int, narrowed: Container[int] = ()
) -> tuple[pa.Table, RowIndices]:
    """Return a copy of the rows in the order of their parts, and the parts' bounds."""
    routing = Routing(ids, num_parts)
    return routing.move_table(table, narrowed), routing.bounds


def normalize_ids(ids: Any, num_rows: int, partitioner: Any) -> Ids:
    """Check a caller's id or array of ids. Return a new array with one for each row, and the last part for -1."""
    num_parts, allows_unplaced = count_parts(partitioner), partitioner.unplaced is not None
    given = np.asarray(ids)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers without nulls, got {given.dtype}")
    if given.shape not in ((), (num_rows,)):
        raise ValueError(f"there are {given.size} ids for {num_rows} rows")
    if given.size:
        lowest_allowed = -1 if allows_unplaced else 0
        for extreme in (int(given.min()), int(given.max())):
            if not lowest_allowed <= extreme < num_parts:
                raise ValueError(f"partition id {extreme} is outside 0..{num_parts - 1}")
    normalized = np.broadcast_to(given, num_rows).astype(np.int32)
    if allows_unplaced:
        normalized[normalized < 0] = num_parts - 1
    return normalized
