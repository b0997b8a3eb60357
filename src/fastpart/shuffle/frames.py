"""Each library's tables as `split` needs them: columns by name, and rows moved with every dtype intact."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.take import concat_chunks
from fastpart._checks import is_a
from fastpart.keys.names import find_column
from fastpart.shuffle.routing import Routing

Slicer = Callable[[int, int], Any]

# Below this many rows, a library's own take costs less than a visit to each column.
_MIN_SCATTER_ROWS = 20_000


class Frame(ABC):
    """Wraps one library's table, which it never changes. `as_frame` picks the subclass."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    @abstractmethod
    def select(self, names: list[Any]) -> list[Any]:
        """Return the named columns as arguments for ``assign``."""

    @abstractmethod
    def move(self, routing: Routing) -> Slicer:
        """Move the rows, and return a function that slices the moved rows from a start to a stop."""

    def keys(self, by: Any) -> list[Any]:
        """Return what ``by`` stands for, as arguments for ``assign``."""
        if by is None:
            return [self.default_key()]
        items = list(by) if isinstance(by, list | tuple) else [by]
        if not items:
            raise ValueError("by names no key column")
        if all(isinstance(item, str) for item in items):
            return self.select(items)
        if all(map(np.isscalar, items)) and not self.has_labels(items):
            raise TypeError(
                "by takes column names or whole columns; to pass a list of values, write by=[values]"
            )
        columns = []
        for item in items:
            columns += self.select([item]) if np.isscalar(item) else [item]
        return columns

    def has_labels(self, labels: list[Any]) -> bool:
        """Tell whether these values, which are not all strings, name columns."""
        return False

    def default_key(self) -> Any:
        """Return the key to use when the caller names none."""
        raise TypeError("say which columns are the key, as in by=['id']")


class _Arrow(Frame):
    def select(self, names: list[Any]) -> list[Any]:
        all_names = self.data.schema.names
        return [self.data.select([find_column(all_names, name) for name in names])]

    def move(self, routing: Routing) -> Slicer:
        if isinstance(self.data, pa.Table):
            moved = routing.move_table(self.data)
        elif routing.num_rows and self.data.num_columns:
            columns = routing.move_table(pa.Table.from_batches([self.data])).columns
            moved = pa.RecordBatch.from_arrays(
                [concat_chunks(column.chunks) for column in columns], schema=self.data.schema
            )
        else:
            moved = self.data
        return lambda start, stop: moved.slice(start, stop - start)


class _Pandas(Frame):
    def select(self, names: list[Any]) -> list[Any]:
        return [self._find_series(name) for name in names]

    def has_labels(self, labels: list[Any]) -> bool:
        return len(set(labels)) == len(labels) and all(label in self.data.columns for label in labels)

    def _find_series(self, name: Any) -> Any:
        labels, levels = list(self.data.columns), list(self.data.index.names)
        if isinstance(name, Hashable) and labels.count(name) == 1:
            return self.data.iloc[:, labels.index(name)]
        if name is not None and name in levels and name not in labels:
            return self.data.index.get_level_values(name).to_series()
        named_levels = [level for level in levels if level is not None and level not in labels]
        position = find_column([str(label) for label in labels + named_levels], name)
        if position < len(labels):
            return self.data.iloc[:, position]
        return self._find_series(named_levels[position - len(labels)])

    def move(self, routing: Routing) -> Slicer:
        pandas, data = sys.modules["pandas"], self.data
        if len(data) < _MIN_SCATTER_ROWS or type(data) is not pandas.DataFrame:
            rows = data.take(routing.order).iloc
        else:
            arrays = routing.map_columns(
                partial(self._move_column, routing), [series for _, series in data.items()]
            )
            # A Series that states its dtype keeps pandas from inferring another for objects.
            columns = [pandas.Series(array, dtype=array.dtype, copy=False) for array in arrays]
            moved = pandas.DataFrame(dict(enumerate(columns)), index=pandas.RangeIndex(len(data)), copy=False)
            moved.index, moved.columns = self._move_index(routing, data.index), data.columns
            rows = moved.__finalize__(data).iloc
        return lambda start, stop: rows[start:stop]

    def _move_index(self, routing: Routing, index: Any) -> Any:
        pandas = sys.modules["pandas"]
        if isinstance(index, pandas.RangeIndex):
            is_default = index.start == 0 and index.step == 1
            labels = routing.order if is_default else index.start + index.step * routing.order
            return pandas.Index(labels, name=index.name, copy=False)
        if isinstance(index, pandas.MultiIndex):
            codes = [routing.move_numpy(np.asarray(level_codes)) for level_codes in index.codes]
            return pandas.MultiIndex(index.levels, codes, names=index.names, verify_integrity=False)
        labels = self._move_column(routing, index)
        return pandas.Index(labels, dtype=index.dtype, name=index.name, copy=False, tupleize_cols=False)

    @staticmethod
    def _move_column(routing: Routing, column: Any) -> Any:
        pandas, dtype, array = sys.modules["pandas"], column.dtype, column.array
        classes = pandas.arrays
        if isinstance(dtype, np.dtype):
            return routing.move_numpy(column.to_numpy())
        if isinstance(dtype, pandas.CategoricalDtype):
            return pandas.Categorical.from_codes(routing.move_numpy(array.codes), dtype=dtype, validate=False)
        if isinstance(dtype, pandas.DatetimeTZDtype):
            ticks = routing.move_numpy(array.view("i8"))
            return pandas.array(ticks.view(f"M8[{dtype.unit}]"), copy=False).view(dtype)
        if type(array) in (classes.IntegerArray, classes.FloatingArray, classes.BooleanArray):
            values = array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            return type(array)(routing.move_numpy(values), routing.move_numpy(array.isna()))
        if type(array) in (classes.ArrowExtensionArray, classes.ArrowStringArray):
            return pandas.array(dtype.__from_arrow__(routing.move_arrow(array.__arrow_array__())), copy=False)
        return array.take(routing.order)


class _Polars(Frame):
    def select(self, names: list[Any]) -> list[Any]:
        all_names = self.data.columns
        return [self.data.to_series(find_column(all_names, name)) for name in names]

    def move(self, routing: Routing) -> Slicer:
        polars = sys.modules["polars"]
        if len(self.data) < _MIN_SCATTER_ROWS or not self.data.width:
            moved = self.data[routing.order]
        else:
            columns = routing.map_columns(partial(self._move_column, routing), self.data.get_columns())
            moved = polars.DataFrame(dict(zip(self.data.columns, columns, strict=True)))
        return lambda start, stop: moved.slice(start, stop - start)

    @staticmethod
    def _move_column(routing: Routing, series: Any) -> Any:
        polars, dtype = sys.modules["polars"], series.dtype
        # Only these types go to Arrow and back unchanged and without a copy.
        is_number = dtype.is_numeric() and not str(dtype).endswith("Int128")
        if not (is_number or dtype.is_temporal() or dtype in (polars.String, polars.Binary, polars.Boolean)):
            return series.gather(routing.order)
        return polars.Series(routing.move_arrow(pa.chunked_array(series)))


class _NumPy(Frame):
    def select(self, names: list[Any]) -> list[Any]:
        all_names = self.data.dtype.names
        if not all_names:
            raise TypeError(
                "this array has no named columns; pass the key columns themselves, as in by=[keys]"
            )
        return [self.data[all_names[find_column(all_names, name)]] for name in names]

    def default_key(self) -> Any:
        return self.data if self.data.ndim == 1 and not self.data.dtype.names else super().default_key()

    def move(self, routing: Routing) -> Slicer:
        # A subclass, such as a masked array, holds more than its buffer.
        moved = routing.move_numpy(self.data) if type(self.data) is np.ndarray else self.data[routing.order]
        return lambda start, stop: moved[start:stop]


class _Column(Frame):
    """A lone column, as a table of one column that is its own key."""

    def __init__(self, data: Any, table: Frame, unwrap: Callable[[Any], Any]) -> None:
        super().__init__(data)
        self._table, self._unwrap = table, unwrap

    def select(self, names: list[Any]) -> list[Any]:
        return self._table.select(names)

    def default_key(self) -> Any:
        return self.data

    def move(self, routing: Routing) -> Slicer:
        moved = self._unwrap(self._table.move(routing)(0, len(self)))
        rows = getattr(moved, "iloc", moved)
        return lambda start, stop: rows[start:stop]


def as_frame(data: Any) -> Frame:
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _Arrow(data)
    if isinstance(data, np.ndarray) and data.ndim:
        return _NumPy(data)
    if is_a(data, "pandas", "DataFrame"):
        return _Pandas(data)
    if is_a(data, "polars", "DataFrame"):
        return _Polars(data)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        table = pa.RecordBatch if isinstance(data, pa.Array) else pa.Table
        return _Column(data, _Arrow(table.from_arrays([data], names=[""])), lambda moved: moved.column(0))
    if is_a(data, "pandas", "Series"):
        return _Column(data, _Pandas(data.to_frame()), lambda moved: moved.iloc[:, 0].rename(data.name))
    if is_a(data, "polars", "Series"):
        return _Column(data, _Polars(data.to_frame()), lambda moved: moved.to_series())
    if isinstance(data, pa.RecordBatchReader):
        return _Arrow(data.read_all())
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__"):
        return _Arrow(pa.table(data))
    if hasattr(data, "__fastpart_source__"):
        source = data.__fastpart_source__()
        return _Arrow(pa.Table.from_batches(source.batches(), source.schema))
    raise TypeError(
        f"cannot split a {type(data).__name__}; pass a pyarrow table, batch or stream, "
        "a pandas or Polars frame, or a NumPy array"
    )
