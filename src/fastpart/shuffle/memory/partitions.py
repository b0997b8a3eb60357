"""The partitions of a finished shuffle that did not spill."""

from collections.abc import Sequence

import pyarrow as pa

from fastpart._arrow.take import RowIndices
from fastpart.keys.names import SortColumn
from fastpart.shuffle.memory.blocks import BlockReader, RoutedBlock
from fastpart.shuffle.ordering import argsort_table


class ContiguousPartitions:
    """Finished partitions that lie side by side in one table. Reading one copies nothing."""

    def __init__(self, table: pa.Table, bounds: RowIndices) -> None:
        self._table, self._bounds = table, bounds

    def get(self, part: int) -> pa.Table:
        start, stop = self._bounds[part : part + 2].tolist()
        return self._table.slice(start, stop - start)


class RoutedPartitions:
    """Partitions that are each a slice of every block.

    The thread that reads a partition gathers and sorts it, so its rows are still in the CPU cache when that thread
    goes on to use them. Nothing is kept between reads.
    """

    def __init__(self, blocks: list[RoutedBlock], order: Sequence[SortColumn]) -> None:
        self._reader, self._order = BlockReader(blocks), order
        self._sort_names = tuple(dict.fromkeys(column.name for column in order))

    def get(self, part: int) -> pa.Table:
        if not self._order:
            return self._reader.read(part)
        rows = argsort_table(self._reader.read(part, self._sort_names), self._order)
        is_already_sorted = (rows[1:] > rows[:-1]).all()
        return self._reader.read(part, order=None if is_already_sorted else rows)
