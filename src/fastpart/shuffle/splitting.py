"""`split`: one table in, a table for each partition out."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fastpart._arrow.take import RowIndices
from fastpart.keys.names import SortBy, parse_sort_by
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.shuffle.frames import Slicer, as_frame
from fastpart.shuffle.ordering import plan_sort
from fastpart.shuffle.routing import Routing, count_parts


class Parts(Sequence[Any]):
    """The result of `split`: a sequence with one table for each partition.

    The parts are slices of one reordered copy of the rows, so keeping any part keeps that whole copy in memory. To
    pickle them, convert the sequence to a list first.
    """

    def __init__(self, slicer: Slicer, bounds: RowIndices) -> None:
        self._slicer, self._bounds = slicer, bounds

    @property
    def sizes(self) -> RowIndices:
        """The number of rows in each part, as a NumPy array."""
        return np.diff(self._bounds)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, part: Any) -> Any:
        if isinstance(part, slice):
            return [self[index] for index in range(len(self))[part]]
        try:
            part = range(len(self))[part]
        except IndexError:
            raise IndexError(f"there is no part {part}; the parts are 0..{len(self) - 1}") from None
        return self._slicer(*self._bounds[part : part + 2].tolist())

    def __iter__(self) -> Iterator[Any]:
        return (self._slicer(start, stop) for start, stop in pairwise(self._bounds.tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("parts are views and do not pickle; pickle list(parts)")

    def __repr__(self) -> str:
        return f"<Parts: {self._bounds[-1]} rows in {len(self)} parts>"


def split(
    data: Any,
    partitioner: Partitioner | int,
    by: Any = None,
    *,
    types: Any = None,
    sort_by: SortBy | None = None,
) -> Parts:
    """Split a table that is in memory into one table for each partition.

    Rows keep their order within a partition. For data that is larger than memory, use `Shuffle`.

    Args:
        data: A pyarrow table, batch or stream; an open `Table`; a pandas or Polars DataFrame; a NumPy array; or a
            single column.
        partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
        by: The key, as column names or as the columns themselves. If ``data`` is a single column, it is its own key.
        types: The key's types in the other system, as in `Partitioner.assign`. The rows are not cast.
        sort_by: The columns by which to sort each part: a name, or a list of names and ``(name, "descending")`` pairs.
            The sort is stable, and uses Spark SQL's ordering.

    Returns:
        A `Parts` sequence with one part for each partition, including the empty ones. Each part has the same type as
            ``data``, except that a stream or a `Table` gives pyarrow tables. If the partitioner has ``unplaced=-1``, an
            extra last part holds the rows whose id is -1.

    Raises:
        TypeError: The partitioner does not support the key's type.
        RefusedKeyError: A key has no defined partition, or does not fit ``types``.
        ValueError: A column is unknown, or the key's length differs from the data's.

    >>> table = pa.table({"id": [1, 2, 3, 4, 5], "name": list("abcde")})
    >>> parts = fp.split(table, fp.HashPartitioner(2), by="id", sort_by=[("name", "descending")])
    >>> parts.sizes.tolist(), parts[1]["name"].to_pylist()
    ([2, 3], ['e', 'c', 'a'])
    """
    partitioner = as_partitioner(partitioner)
    num_parts, sort_columns = count_parts(partitioner), parse_sort_by(sort_by)
    frame = as_frame(data)
    ids = partitioner.assign(*frame.keys(by), types=types)
    if len(ids) != len(frame):
        raise ValueError(f"the key has {len(ids)} rows, but the data has {len(frame)}")
    routing = Routing(ids, num_parts)
    routing.sort(plan_sort(sort_columns, frame.select))
    return Parts(frame.move(routing), routing.bounds)
