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

_MIN_CATEGORICAL_ROWS = (
    50_000  # From this length on, a Polars categorical is read by its codes, and not exported.
)


def read_keys(sources: tuple[Any, ...], types: Types = None) -> list[Column]:
    """Describe key columns to the kernels, as ``types`` if those are given. A table stands for its columns."""
    if types is None:
        if (plain := read_plain(sources)) is not None:
            return plain
    elif isinstance(types, str) and len(sources) == 1:
        plain = read_plain(sources)
        if plain is not None and plain[0].retype(plain_kind(types)):
            return plain
    named_sources = [pair for source in sources for pair in _unpack_columns(source)]
    columns = []
    for position, key_type in enumerate(types_in_order(types, [name for name, _ in named_sources])):
        name, source = named_sources[position]
        label: Name = name
        if name is None and len(named_sources) > 1:
            label = position
        column = _read_source(source, key_type, label)
        if key_type is not None and not column.retype(plain_kind(key_type)):
            column = from_checked_arrow(
                cast_key(to_arrow(column, label), _parse_target_type(key_type), label), label
            )
        column.name = name
        columns.append(column)
    return columns


def key_table(sources: Sequence[Any], types: Types = None) -> pa.Table:
    """Return key columns of any form as an Arrow table. Those without a name are ``_1``, ``_2`` and so on."""
    columns = read_keys(tuple(sources), types)
    key_types = types_in_order(types, [column.name for column in columns])
    arrays = []
    for position, (column, key_type) in enumerate(zip(columns, key_types, strict=True)):
        label = label_of(columns, position)
        if column.length != columns[0].length:
            raise unequal_lengths(columns, position)
        array = to_arrow(column, label)
        arrays.append(array if key_type is None else cast_key(array, _parse_target_type(key_type), label))
    return pa.Table.from_arrays(
        arrays, [column.name or f"_{position + 1}" for position, column in enumerate(columns)]
    )


def read_column(source: Any, key_type: KeyType | None, name: str) -> pa.ChunkedArray:
    """Do as `key_table` for one column, which errors call ``name``. Named struct fields match by name."""
    ((_, values),) = _unpack_columns(source)
    array = to_arrow(_read_source(values, key_type, name), name)
    column = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    if key_type is None:
        return column
    target = _parse_target_type(key_type)
    if target.num_fields and column.num_chunks:
        column = pa.chunked_array([align_fields(chunk, target, name) for chunk in column.chunks])
    return cast_key(column, target, name)


def label_of(columns: list[Column], position: int) -> Name:
    """Return what an error calls a key column: its name, or else its position if there are several."""
    name = columns[position].name
    if name is None and len(columns) > 1:
        return position
    return name


def unequal_lengths(columns: list[Column], position: int) -> ValueError:
    return ValueError(
        f"key columns differ in length: {describe_column(label_of(columns, 0))} has {columns[0].length} rows, "
        f"and {describe_column(label_of(columns, position))} has {columns[position].length}"
    )


def from_checked_arrow(values: Any, name: Name) -> Column:
    """Validate an Arrow array or chunked array, and describe it to the kernels."""
    check_intact(values, name, full=False)
    return from_arrow(values, isinstance(values, pa.ChunkedArray))


def _parse_target_type(key_type: KeyType) -> pa.DataType:
    target = parse_type(key_type)
    if pa.types.is_duration(target):  # A duration of any unit means Spark's day-time interval.
        return pa.duration("us")
    return target


def types_in_order(
    types: Types, names: Sequence[str | None], keys: Sequence[str] | None = None
) -> list[KeyType | None]:
    """Return the type that ``types=``, in any of its forms, gives each column.

    A lone type or a list goes with ``keys``, which by default are all the columns.
    """
    column_types: list[KeyType | None] = [None] * len(names)
    if types is None:
        return column_types
    types_by_name: Mapping[str, KeyType | None] = {}
    if isinstance(types, Mapping):
        types_by_name = types
    else:
        listed = list(types) if isinstance(types, list | tuple) else [types]
        num_keys = len(keys or names)
        if len(listed) != num_keys:
            raise ValueError(
                f"types= needs one type for each of the {num_keys} key columns, got {len(listed)}"
            )
        if keys:
            types_by_name = dict(zip(keys, listed, strict=True))
        else:
            column_types = listed
    for wanted, key_type in types_by_name.items():
        column_types[find_column([name or "" for name in names], wanted)] = key_type
    for key_type in column_types:
        if not isinstance(key_type, str | None):
            parse_type(
                key_type
            )  # Raise its clear error now, before a cache complains of an unhashable value.
    return column_types


def _unpack_columns(source: Any) -> list[tuple[str | None, Any]]:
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
        return [pair for series in source.get_columns() for pair in _unpack_columns(series)]
    if is_a(source, "pandas", "DataFrame"):
        return [(str(name), series) for name, series in source.items()]
    if is_a(source, "pandas", "MultiIndex"):
        return _unpack_columns(source.to_frame(index=False, allow_duplicates=True))
    if is_a(source, "pandas", "Index") or is_a(source, "pandas.api.extensions", "ExtensionArray"):
        return _unpack_columns(sys.modules["pandas"].Series(source, copy=False))
    if hasattr(source, "__arrow_c_array__") or hasattr(source, "__arrow_c_stream__"):
        return _unpack_arrow_export(source)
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
    if hasattr(getattr(dtype, "categories", None), "to_series") and len(series) >= _MIN_CATEGORICAL_ROWS:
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
        description = getattr(source, "dtype", type(source).__name__)
        raise ValueError(f"cannot read this {description} as a key column: {error}") from None


def _unpack_arrow_export(source: Any) -> list[tuple[str | None, Any]]:
    values = _import_stream(source) if hasattr(source, "__arrow_c_stream__") else pa.array(source)
    if not pa.types.is_struct(values.type) or values.null_count:
        return [(None, values)]
    # Arrow exports a table as a struct. Several columns and a struct of them are the same key in any case.
    check_intact(values, None, full=False)
    return list(zip(values.type.names, values.flatten(), strict=True)) or [(None, values)]


def _read_source(source: Any, key_type: KeyType | None, name: Name, nan_is_null: bool = False) -> Column:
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
        if mask is not None:
            values = np.where(mask, np.array(None), values)
        return _read_objects(values, key_type, name, nan_is_null)
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W"):
        values = values.astype("M8[D]")
    return from_numpy(values, mask, nan_is_null)


def _read_objects(items: Any, key_type: KeyType | None, name: Name, nan_is_null: bool) -> Column:
    if (column := read_plain_objects(items, nan_is_null)) is not None:
        return column
    target = None if key_type is None else _parse_target_type(key_type)
    return from_checked_arrow(objects_to_arrow(items, target, name, nan_is_null), name)


def _read_pandas(series: Any, key_type: KeyType | None, name: Name) -> Column:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, np.dtype) or getattr(dtype, "storage", None) == "python":
        column = _read_source(np.asarray(series.values), key_type, name, nan_is_null=True)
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
        has_nulls = codes.min(initial=0) < 0  # pandas gives a null the code -1.
        mask = codes < 0 if has_nulls else None
        if has_nulls and key_type is None and dtype.categories.dtype.kind == "f":
            refuse_former_integers(np.asarray(array), name)
        indices = from_numbers(codes, mask)
        return from_checked_arrow(pa.DictionaryArray.from_arrays(indices, entries, safe=False), name)
    try:
        return from_checked_arrow(pa.array(array, from_pandas=True), name)
    except pa.ArrowException as error:
        problem = f"has pandas type {dtype}, which cannot be a key: {error}"
        raise TypeError(f"{describe_column(name)} {problem}") from None
