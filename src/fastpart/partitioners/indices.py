"""Partitioners whose keys are positions: partition ids, and the cells of a matrix."""

import math
from typing import Self

from fastpart._checks import MAX_JAVA_INT, check_count
from fastpart._kernels.rules.integers import Grid, Passthrough
from fastpart.keys.schemes import INTEGERS, Scheme
from fastpart.partitioners.base import Partitioner


class PartitionIdPassthrough(Partitioner):
    """A partitioner for keys that are already partition ids.

    A null key goes to partition 0. An id outside ``0..n-1`` raises `RefusedKeyError`.

    Args:
        n: The number of partitions.

    >>> fp.PartitionIdPassthrough(4).assign([3, None]).tolist()
    [3, 0]
    """

    def __init__(self, n: int) -> None:
        n = check_count(n, "the number of partitions")
        advice = {"out of range": f"an id must lie in 0..{n - 1}", "shape": "an id is one column"}
        self._define(n, Scheme("PartitionIdPassthrough", INTEGERS, advice), Passthrough(n), n=n)


class GridPartitioner(Partitioner):
    """Spark MLlib's ``GridPartitioner``, which divides a matrix into rectangles, numbered in column-major order.

    A key is a cell ``(i, j)``, a triple ``(i, j, k)`` whose last element is ignored, or a partition id.

    Args:
        rows, cols: The numbers of rows and columns in the matrix.
        rows_per_part, cols_per_part: The numbers of rows and columns in each rectangle.

    Raises:
        ValueError: The grid would have more than 2^31 - 1 partitions.

    >>> fp.GridPartitioner(10, 7, 3, 2).get_partition((4, 5))
    9
    """

    rows: int
    cols: int
    rows_per_part: int
    cols_per_part: int
    _num_positional = 2

    def __init__(self, rows: int, cols: int, rows_per_part: int, cols_per_part: int) -> None:
        given = {"rows": rows, "cols": cols, "rows_per_part": rows_per_part, "cols_per_part": cols_per_part}
        sizes = {name: check_count(size, name) for name, size in given.items()}
        rows, cols, rows_per_part, cols_per_part = sizes.values()
        row_parts = (rows + rows_per_part - 1) // rows_per_part
        col_parts = (cols + cols_per_part - 1) // cols_per_part
        count = row_parts * col_parts
        if count > MAX_JAVA_INT:
            raise ValueError(
                f"this grid has {count} partitions, more than {MAX_JAVA_INT}; make its parts larger"
            )
        advice = {
            "out of range": f"a cell needs i in 0..{rows - 1} and j in 0..{cols - 1}, and an id lies in 0..{count - 1}",
            "shape": "a key is (i, j), (i, j, k) or an id",
        }
        self._define(
            count, Scheme("GridPartitioner", f"{INTEGERS}, struct", advice), Grid(*sizes.values()), **sizes
        )

    @classmethod
    def suggest(cls, rows: int, cols: int, n: int) -> Self:
        """Return the `GridPartitioner` that MLlib chooses for a suggested number of partitions.

        Args:
            rows, cols: The numbers of rows and columns in the matrix.
            n: The suggested number of partitions. The result may have more or fewer.

        >>> fp.GridPartitioner.suggest(1000, 999, 200).num_partitions
        225
        """
        # Multiplying by the reciprocal and rounding halves up are both Spark's, and both can change the result.
        scale = 1 / math.sqrt(check_count(n, "the number of partitions"))
        height = math.floor(max(scale * check_count(rows, "rows"), 1) + 0.5)
        width = math.floor(max(scale * check_count(cols, "cols"), 1) + 0.5)
        return cls(rows, cols, height, width)
