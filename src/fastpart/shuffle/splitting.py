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
    """The result of `split`. Each part is a view of one moved copy of the rows, made when it is asked for."""

    def __init__(self, slicer: Slicer, bounds: RowIndices) -> None:
        self._slicer, self._bounds = slicer, bounds

    @property
    def sizes(self) -> RowIndices:
        """The number of rows in each part."""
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
    """Return the rows of each partition, in their order, as the same kind of table as ``data``.

    Every partition has a part, even an empty one. Under ``unplaced=-1`` one more part holds the rows with no place.

    Args:
        data: A pyarrow table, batch or stream or an open `Table` (whose parts are pyarrow tables), a pandas or
            Polars frame, a NumPy array, or one column of any of them.
        partitioner: A partitioner, or a count for a `SqlHashPartitioner`.
        by: The key, as column names or as columns. A lone column is its own key.
        types: As in ``assign``. It decides only the placement.
        sort_by: A name, or a list of names and ``(name, "descending")`` pairs. It sorts each part as Spark SQL
            would, and ties keep their order.

    Raises:
        TypeError: The partitioner cannot take the key's type.
        RefusedKeyError: A key has no certain partition.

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
