"""Adds a ``.fastpart`` namespace to Polars expressions and frames.

>>> import polars as pl
>>> import fastpart.plugins.polars
>>> frame = pl.LazyFrame({"name": ["Spark", None]})
>>> frame.select(pl.col("name").fastpart.assign(fp.SqlHashPartitioner(200))).collect().rows()
[(165,), (42,)]
"""

import logging
from typing import TYPE_CHECKING, Any

import fastpart as fp
from fastpart._checks import require
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.keys import Types
from fastpart.partitioners import Partitioner
from fastpart.plugins import _in_polars
from fastpart.plugins._ids import allow_unplaced, arrow_ids
from fastpart.plugins._native import Task, can_run, count_rows

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from fastpart.shuffle.splitting import Parts
    from fastpart.skewness.report import SkewReport

pl = require("polars", "polars")


@pl.api.register_expr_namespace("fastpart")
class ExprNamespace:
    """The ``.fastpart`` namespace of a Polars expression, as in ``pl.col("id").fastpart.assign(200)``."""

    def __init__(self, expr: Any) -> None:
        self._expr = expr

    def assign(self, partitioner: Partitioner | int, *more_keys: Any, types: Types = None) -> Any:
        """Return an Int32 expression, named "partition", for the partition id of each row.

        The key is every column of this expression, followed by ``more_keys``. A key with no fixed partition, such as a
        null Kafka key, gets a null id.

        Args:
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
            *more_keys: Further key columns, as names or expressions.
            types: The key's types in the other system, as in `Partitioner.assign`.

        Raises:
            TypeError: One of ``more_keys`` is neither a name nor an expression.
        """
        partitioner = allow_unplaced(partitioner)
        keys = [self._expr, *(pl.col(key) if isinstance(key, str) else key for key in more_keys)]
        for key in keys:
            if not isinstance(key, pl.Expr):
                raise TypeError(f"each further key must be a column name or an expression, got {key!r:.80}")
        if can_run(partitioner):
            logger.debug("%r runs as a native Polars plug-in", partitioner)
            return _call_natively(partitioner, keys, types).alias("partition")
        logger.debug("%r has no built-in kernel, so Polars calls Python for each batch", partitioner)
        return _call_through_python(partitioner, keys, types).alias("partition")


def _call_natively(partitioner: Partitioner, keys: list[Any], types: Types) -> Any:
    return pl.plugins.register_plugin_function(
        plugin_path=_in_polars.__file__,
        function_name="place",
        args=keys,
        kwargs={"task": Task(partitioner, types)},
        is_elementwise=True,
        input_wildcard_expansion=True,
        use_abs_path=True,
    )


def _call_through_python(partitioner: Partitioner, keys: list[Any], types: Types) -> Any:
    compute_ids = arrow_ids(partitioner, types)
    # Polars would run the function once for each column of pl.col("a", "b"), so those travel as a struct.
    is_packed = [key.meta.has_multiple_outputs() for key in keys]

    def place(inputs: list[Any]) -> Any:
        columns: list[Any] = []
        for series, packed in zip(inputs, is_packed, strict=True):
            columns += series.struct.unnest().get_columns() if packed else [series]
        if len(inputs) > 1:  # A literal arrives as one row.
            num_rows = count_rows(columns)
            columns = [
                column.new_from_index(0, num_rows) if len(column) == 1 else column for column in columns
            ]
        try:
            return pl.Series(compute_ids(*columns))
        except RefusedKeyError as error:
            # Polars rebuilds an error from its message alone. Leave out the row number, which counts within one batch.
            raise ValueError(f"{describe_column(error.column)}: {error.problem}") from None

    inputs = [pl.struct(key) if packed else key for key, packed in zip(keys, is_packed, strict=True)]
    return pl.map_batches(inputs, place, pl.Int32, is_elementwise=True)


@pl.api.register_dataframe_namespace("fastpart")
class FrameNamespace:
    """The ``.fastpart`` namespace of a Polars DataFrame, as in ``frame.fastpart.split(200, "id")``."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def split(self, partitioner: Partitioner | int, by: Any, **options: Any) -> "Parts":
        """Split the frame as `fastpart.split` does, and return a `Parts` sequence of Polars DataFrames.

        Args:
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
            by: The key, as column names or Polars expressions.
            **options: ``types`` and ``sort_by``, as in `fastpart.split`.
        """
        keys: list[Any] = []
        for key in by if isinstance(by, list | tuple) else [by]:
            keys += self._frame.select(key).get_columns() if isinstance(key, pl.Expr) else [key]
        return fp.split(self._frame, partitioner, keys, **options)

    def skew(self, partitioner: Partitioner | int, by: Any, **options: Any) -> "SkewReport":
        """Measure how evenly the rows spread over the partitions, as `fastpart.skew` does, and return a `SkewReport`.

        Args:
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
            by: The names of the key columns.
            **options: The keyword arguments of `fastpart.skew`, such as ``types``, ``memory_limit``, ``spill_dir`` and
                ``progress``.
        """
        return fp.skew(self._frame, partitioner, by, **options)
