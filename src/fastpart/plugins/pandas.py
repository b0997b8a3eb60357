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
    """``by`` is column labels, index level names or whole columns. A series is its own key."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def assign(self, partitioner: Partitioner | int, by: Any = None, *, types: Types = None) -> Any:
        """Return each row's id as a series named "partition", with this index.

        The dtype is int32, or the nullable Int32 under a scheme that leaves some keys without a fixed place.
        """
        partitioner = allow_unplaced(partitioner)
        return ids_as_series(
            partitioner.assign(*self._select_keys(by), types=types), partitioner, self._data.index
        )

    def split(self, partitioner: Partitioner | int, by: Any = None, **options: Any) -> Parts:
        """Return each partition's rows with their index, as `fastpart.split` does."""
        return fp.split(self._data, partitioner, self._select_keys(by), **options)

    def skew(self, partitioner: Partitioner | int, by: Any = None, **options: Any) -> "SkewReport":
        """Report how evenly the rows spread, as `fastpart.skew` does.

        Its bytes are those of whole rows if ``by`` names columns, and otherwise of the keys.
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
