"""Reads every form of key column that users pass, once, and without a copy where the memory allows."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from fastpart._checks import is_a
from fastpart._kernels.keys.columns import Column, from_arrow, from_numpy
from fastpart._kernels.rules.driver import read_plain
from fastpart.errors import describe_column
from fastpart.keys.buffers import from_numbers
from fastpart.keys.casts import cast_key, check_intact
from fastpart.keys.export import to_arrow
from fastpart.keys.gaps import refuse_former_integers
from fastpart.keys.names import find_column
from fastpart.keys.nested import align_fields
from fastpart.keys.objects import Name, objects_to_arrow, read_plain_objects
from fastpart.keys.types import KeyType, parse_type, plain_kind

Types: TypeAlias = KeyType | Sequence[KeyType | None] | Mapping[str, KeyType | None] | None

_LONG_CATEGORICAL = 50_000


def read_keys(sources: tuple[Any, ...], types: Types = None) -> list[Column]:
    """Describe key columns to the kernels, as ``types`` if those are given. A table stands for its columns."""
    if types is None:
        if (plain := read_plain(sources)) is not None:
            return plain
    elif isinstance(types, str) and len(sources) == 1:
        plain = read_plain(sources)
        if plain is not None and plain[0].retype(plain_kind(types)):
            return plain
    named = [pair for source in sources for pair in _unpack(source)]
    columns = []
    for at, key_type in enumerate(types_in_order(types, [name for name, _ in named])):
        name, source = named[at]
        label = name if name is not None else at if len(named) > 1 else None
        column = _read(source, key_type, label)
        if key_type is not None and not column.retype(plain_kind(key_type)):
            column = from_checked_arrow(cast_key(to_arrow(column, label), _target(key_type), label), label)
        column.name = name
        columns.append(column)
    return columns


def key_table(sources: Sequence[Any], types: Types = None) -> pa.Table:
    """Return key columns of any form as an Arrow table. Those without a name are ``_1``, ``_2`` and so on."""
    columns, arrays = read_keys(tuple(sources), types), []
    for at, (column, key_type) in enumerate(
        zip(columns, types_in_order(types, [column.name for column in columns]), strict=True)
    ):
        label = label_of(columns, at)
        if column.length != columns[0].length:
            raise unequal_lengths(columns, at)
        array = to_arrow(column, label)
        arrays.append(array if key_type is None else cast_key(array, _target(key_type), label))
    return pa.Table.from_arrays(arrays, [column.name or f"_{at + 1}" for at, column in enumerate(columns)])


def read_column(source: Any, key_type: KeyType | None, name: str) -> pa.ChunkedArray:
    """Do as `key_table` for one column, which a refusal calls ``name``. Struct fields that have names match by them."""
    ((_, values),) = _unpack(source)
    array = to_arrow(_read(values, key_type, name), name)
    column = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    if key_type is None:
        return column
    target = _target(key_type)
    if target.num_fields and column.num_chunks:
        column = pa.chunked_array([align_fields(chunk, target, name) for chunk in column.chunks])
    return cast_key(column, target, name)


def label_of(columns: list[Column], at: int) -> Name:
    name = columns[at].name
    return name if name is not None else at if len(columns) > 1 else None


def unequal_lengths(columns: list[Column], at: int) -> ValueError:
    return ValueError(
        f"key columns differ in length: {describe_column(label_of(columns, 0))} has {columns[0].length} rows, "
        f"and {describe_column(label_of(columns, at))} has {columns[at].length}"
    )


def from_checked_arrow(values: Any, name: Name) -> Column:
    check_intact(values, name, full=False)
    return from_arrow(values, isinstance(values, pa.ChunkedArray))


def _target(key_type: KeyType) -> pa.DataType:
    target = parse_type(key_type)
    return (
        pa.duration("us") if pa.types.is_duration(target) else target
    )  # Whoever says duration means an interval.


def types_in_order(
    types: Types, names: Sequence[str | None], keys: Sequence[str] | None = None
) -> list[KeyType | None]:
    """Return the type that ``types=``, in any of its forms, gives each column.

    A lone type or a list goes with ``keys``, which by default are all the columns.
    """
    each: list[KeyType | None] = [None] * len(names)
    if types is None:
        return each
    if not isinstance(types, Mapping):
        listed, count = list(types) if isinstance(types, list | tuple) else [types], len(keys or names)
        if len(listed) != count:
            raise ValueError(f"types= needs one type for each of the {count} key columns, got {len(listed)}")
        each, types = (each, dict(zip(keys, listed, strict=True))) if keys else (listed, {})
    for wanted, key_type in types.items():
        each[find_column([name or "" for name in names], wanted)] = key_type
    for key_type in each:
        if not isinstance(key_type, str | None):
            parse_type(key_type)  # Its error is clearer than the cache's about an unhashable.
    return each


def _unpack(source: Any) -> list[tuple[str | None, Any]]:
    """Return the named columns that one argument stands for, with other libraries' Arrow data as pyarrow's."""
    if isinstance(source, (pa.Array, pa.ChunkedArray, list)):
        return [(None, source)]
    if isinstance(source, np.ndarray):
        names = source.dtype.names
        return [(name, source[name]) for name in names] if names else [(None, source)]
    if isinstance(source, pa.Table | pa.RecordBatch):
        return list(zip(source.schema.names, source.columns, strict=True))
    if is_a(source, "pandas", "Series"):
        return [(None if source.name is None else str(source.name), source)]
    if is_a(source, "polars", "Series"):
        return [(source.name or None, _from_polars(source))]
    if is_a(source, "polars", "DataFrame"):
        return [pair for series in source.get_columns() for pair in _unpack(series)]
    if is_a(source, "pandas", "DataFrame"):
        return [(str(name), series) for name, series in source.items()]
    if is_a(source, "pandas", "MultiIndex"):
        return _unpack(source.to_frame(index=False, allow_duplicates=True))
    if is_a(source, "pandas", "Index") or is_a(source, "pandas.api.extensions", "ExtensionArray"):
        return _unpack(sys.modules["pandas"].Series(source, copy=False))
    if hasattr(source, "__arrow_c_array__") or hasattr(source, "__arrow_c_stream__"):
        return _unpack_foreign(source)
    if isinstance(source, tuple | range):
        return [(None, list(source))]
    raise TypeError(
        f"a key column must be a list, a NumPy or Arrow array, a series or a table, got {type(source).__name__}; "
        "for one key, call get_partition"
    )


def _from_polars(series: Any) -> Any:
    polars, dtype = sys.modules["polars"], series.dtype
    if isinstance(dtype, polars.Object):  # It would export its objects' addresses.
        return series.to_list()
    if hasattr(getattr(dtype, "categories", None), "to_series") and len(series) >= _LONG_CATEGORICAL:
        # Its own export renumbers every row, which takes several times as long as placing them.
        entries = _import_stream(dtype.categories.to_series()).combine_chunks()
        chunks = _import_stream(series.to_physical()).chunks
        return pa.chunked_array(
            [pa.DictionaryArray.from_arrays(codes, entries, safe=False) for codes in chunks]
        )
    return _import_stream(series)


def _import_stream(source: Any) -> pa.ChunkedArray:
    try:
        return pa.chunked_array(source)
    except pa.ArrowInvalid as error:
        found = getattr(source, "dtype", type(source).__name__)
        raise ValueError(f"cannot read this {found} as a key column: {error}") from None


def _unpack_foreign(source: Any) -> list[tuple[str | None, Any]]:
    values = _import_stream(source) if hasattr(source, "__arrow_c_stream__") else pa.array(source)
    if not pa.types.is_struct(values.type) or values.null_count:
        return [(None, values)]
    # Arrow exports a table as a struct. Several columns and a struct of them are the same key in any case.
    check_intact(values, None, full=False)
    return list(zip(values.type.names, values.flatten(), strict=True)) or [(None, values)]


def _read(source: Any, key_type: KeyType | None, name: Name, nan_is_null: bool = False) -> Column:
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return from_checked_arrow(source, name)
    if isinstance(source, list):
        return _read_objects(source, key_type, name, nan_is_null)
    if not isinstance(source, np.ndarray):
        return _read_pandas(source, key_type, name)
    if source.ndim != 1:
        hint = "pass its columns one by one, as *keys.T" if source.ndim else "for one key, call get_partition"
        raise ValueError(f"{describe_column(name)} has {source.ndim} dimensions; {hint}")
    values, mask = np.asarray(source), None
    if is_a(source, "numpy.ma", "MaskedArray") and np.ma.getmask(source) is not np.ma.nomask:
        mask = np.ma.getmaskarray(source)
    if values.dtype == object:
        return _read_objects(
            values if mask is None else np.where(mask, np.array(None), values), key_type, name, nan_is_null
        )
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W"):
        values = values.astype("M8[D]")
    return from_numpy(values, mask, nan_is_null)


def _read_objects(items: Any, key_type: KeyType | None, name: Name, nan_is_null: bool) -> Column:
    if (column := read_plain_objects(items, nan_is_null)) is not None:
        return column
    target = None if key_type is None else _target(key_type)
    return from_checked_arrow(objects_to_arrow(items, target, name, nan_is_null), name)


def _read_pandas(series: Any, key_type: KeyType | None, name: Name) -> Column:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, np.dtype) or getattr(dtype, "storage", None) == "python":
        column = _read(np.asarray(series.values), key_type, name, nan_is_null=True)
        if key_type is None:
            refuse_former_integers(column.values, name)
        return column
    array = series.array
    # pandas has no public way to a nullable column's values and mask without a copy.
    if isinstance(getattr(array, "_mask", None), np.ndarray):
        return from_numpy(array._data, array._mask)
    if isinstance(dtype, pandas.SparseDtype):
        return _read_pandas(series.sparse.to_dense(), key_type, name)
    if isinstance(dtype, pandas.CategoricalDtype):
        codes, entries = array.codes, key_table([array.categories]).column(0).combine_chunks()
        gaps = codes < 0 if codes.min(initial=0) < 0 else None
        if gaps is not None and key_type is None and dtype.categories.dtype.kind == "f":
            refuse_former_integers(np.asarray(array), name)
        indices = from_numbers(codes, gaps)
        return from_checked_arrow(pa.DictionaryArray.from_arrays(indices, entries, safe=False), name)
    try:
        return from_checked_arrow(pa.array(array, from_pandas=True), name)
    except pa.ArrowException as error:
        problem = f"has pandas type {dtype}, which cannot be a key: {error}"
        raise TypeError(f"{describe_column(name)} {problem}") from None
