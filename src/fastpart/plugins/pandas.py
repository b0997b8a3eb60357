"""Adds a ``.fastpart`` accessor to pandas frames and series.

>>> import pandas as pd
>>> import fastpart.plugins.pandas
>>> pd.Series(["Spark", None], index=["a", "b"]).fastpart.assign(fp.SqlHashPartitioner(200)).to_dict()
{'a': 165, 'b': 42}
"""

from typing import TYPE_CHECKING, Any

import fastpart as fp
from fastpart._checks import require
from fastpart.keys import Types, key_table
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.plugins._ids import allow_unplaced, ids_as_series
from fastpart.shuffle.frames import as_frame
from fastpart.shuffle.splitting import Parts

if TYPE_CHECKING:
    from fastpart.skewness.report import SkewReport

pd = require("pandas", "pandas")


@pd.api.extensions.register_dataframe_accessor("fastpart")
@pd.api.extensions.register_series_accessor("fastpart")
class Accessor:
    """The ``.fastpart`` accessor of a pandas DataFrame or Series, as in ``frame.fastpart.assign(200, "id")``."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def assign(self, partitioner: Partitioner | int, by: Any = None, *, types: Types = None) -> Any:
        """Compute the partition id of each row.

        Args:
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
            by: The key, as column labels, names of index levels, or the columns themselves. A Series is its own key by
                default.
            types: The key's types in the other system, as in `Partitioner.assign`.

        Returns:
            A Series named "partition", with the same index. Its dtype is int32, or the nullable Int32 for a partitioner
                that gives some keys no fixed partition. Those keys get a null id.

        Raises:
            ValueError: A column in ``by`` has a different index or length from the data.
            TypeError: The partitioner does not support the key's type.
            RefusedKeyError: A key has no defined partition, or does not fit ``types``.
        """
        partitioner = allow_unplaced(partitioner)
        return ids_as_series(
            partitioner.assign(*self._select_keys(by), types=types), partitioner, self._data.index
        )

    def split(self, partitioner: Partitioner | int, by: Any = None, **options: Any) -> Parts:
        """Split the data as `fastpart.split` does, and return a `Parts` sequence. The rows keep their index labels.

        Args:
            partitioner, by: As in `assign`.
            **options: ``types`` and ``sort_by``, as in `fastpart.split`.
        """
        return fp.split(self._data, partitioner, self._select_keys(by), **options)

    def skew(self, partitioner: Partitioner | int, by: Any = None, **options: Any) -> "SkewReport":
        """Measure how evenly the rows spread over the partitions, as `fastpart.skew` does, and return a `SkewReport`.

        The report counts the bytes of whole rows if ``by`` names columns, and otherwise only those of the keys.

        Args:
            partitioner, by: As in `assign`.
            **options: The keyword arguments of `fastpart.skew`, such as ``types``, ``memory_limit``, ``spill_dir`` and
                ``progress``.
        """
        labels = by if isinstance(by, list | tuple) else [by]
        if self._data.ndim == 2 and all(isinstance(label, str) for label in labels):
            return fp.skew(self._data, partitioner, by, **options)
        keys = self._select_keys(by)
        types = as_partitioner(partitioner).translate_types(options.pop("types", None))
        return fp.skew(key_table(keys, types), partitioner, **options)

    def _select_keys(self, by: Any) -> list[Any]:
        # The usual case skips the general search, which costs as much as placing 10,000 keys.
        if isinstance(by, str) and self._data.ndim == 2 and by in self._data.columns:
            column = self._data[by]
            if column.ndim == 1:  # A repeated label selects a frame.
                return [column]
        # pandas users expect a series to align by label, and ids are given by position.
        for given in by if isinstance(by, list | tuple) else [by]:
            if isinstance(given, pd.Series | pd.DataFrame) and not given.index.equals(self._data.index):
                raise ValueError("a key in `by` has another index than the data; reindex it first")
        keys = as_frame(self._data).keys(by)
        if len(keys[0]) != len(self._data):
            raise ValueError(f"the key has {len(keys[0])} rows, but the data has {len(self._data)}")
        return keys
