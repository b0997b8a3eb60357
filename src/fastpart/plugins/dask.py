"""Lays out a Dask DataFrame by a partitioner.

>>> import dask.dataframe as dd
>>> from fastpart.plugins.dask import repartition
>>> frame = repartition(dd.from_dict({"id": range(6)}, npartitions=2), fp.HashPartitioner(3), by="id")
>>> sorted(frame.partitions[1].compute()["id"])
[1, 4]
"""

import logging
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import require
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.io.scan.inferred_types import may_hide_type
from fastpart.keys import Types, key_table
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.plugins._ids import allow_unplaced, ids_as_series
from fastpart.shuffle.frames import as_frame

dd = require("dask.dataframe", "dask")
pd = require("pandas", "dask")

from fastpart.plugins._dask_lineage import select_values, trace_column  # noqa: E402

logger = logging.getLogger(__name__)

# The temporary columns that take the partition id and the index through Dask's shuffle.
_ID = "__fastpart_id__"
_INDEX = "__fastpart_index__"


def assign(frame: Any, partitioner: Partitioner | int, by: Any, *, types: Types = None) -> Any:
    """Return a lazy Dask Series, named "partition", with the partition id of each row.

    A key with no fixed partition, such as a null Kafka key, gets a null id.

    Args:
        frame: A Dask DataFrame.
        partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
        by: The names of the key columns, or of the index.
        types: The key's types in the other system, as in `Partitioner.assign`.

    Raises:
        TypeError: The partitioner does not support the key's type, or Dask has converted the key's Python objects to
            strings and ``types`` does not say what they were.
    """
    partitioner = allow_unplaced(partitioner)
    key = _KeyReader(frame, by, partitioner.translate_types(types))
    meta = ids_as_series(key.assign(frame._meta, partitioner), partitioner, frame._meta.index)
    return key.add_checks(frame.map_partitions(_assign_partition, key, partitioner, meta=meta), frame)


def repartition(
    frame: Any, partitioner: Partitioner | int, by: Any, *, types: Types = None, **shuffle_options: Any
) -> Any:
    """Return a Dask DataFrame with the same rows and index, in which partition ``i`` holds the keys whose id is ``i``.

    Dask's shuffle does not keep the order of rows. If the partitioner has ``unplaced=-1``, an extra last partition
    holds the rows whose id is -1.

    Args:
        frame, partitioner, by, types: As in `assign`.
        **shuffle_options: Keyword arguments for Dask's ``DataFrame.set_index``, which does the shuffle, such as
            ``shuffle_method``.

    Raises:
        TypeError: As in `assign`.
    """
    partitioner = as_partitioner(partitioner)
    key, meta = _KeyReader(frame, by, partitioner.translate_types(types)), frame._meta
    with_ids = frame.map_partitions(
        _add_id_column, key, partitioner, meta=_add_id_column(meta, key, partitioner), enforce_metadata=False
    )
    # Dask's `shuffle` would hash the ids again. Divisions are its public way to say where each value goes.
    count = partitioner.num_partitions
    if partitioner.unplaced is not None:
        count += 1
    logger.debug("shuffling %d Dask partitions into %d", frame.npartitions, count)
    moved = with_ids.set_index(_ID, divisions=list(range(count + 1)), **shuffle_options).clear_divisions()
    restored = moved.map_partitions(
        _restore_columns, meta.columns, meta.index.name, meta=meta, enforce_metadata=False
    )
    return key.add_checks(restored, frame)


class _KeyReader:
    """Reads a key as one type in every partition, whatever dtype pandas gave that partition's values.

    For each key column it holds the dtype and Arrow type of the frame's meta, and any type from ``types=``. It does
    not change after it is built, and it is pickled into each task.
    """

    def __init__(self, frame: Any, by: Any, types: Types) -> None:
        if not isinstance(frame, dd.DataFrame):
            raise TypeError(f"expected a Dask DataFrame, got {type(frame).__name__}")
        self._labels = list(by) if isinstance(by, list | tuple) else [by]
        if not self._labels or not all(isinstance(label, str | int) for label in self._labels):
            raise TypeError("by must name one or more columns, or the index")
        metas = self._select(frame._meta)
        self._dtypes = [meta.dtype for meta in metas]
        untyped = [pd.Series([], dtype=object, name=meta.name) for meta in metas]
        self._given_types = _read_types(untyped, types)
        self._meta_types = [
            None if _has_unknown_categories(meta) else _read_types([meta])[0] for meta in metas
        ]
        # The meta cannot tell what objects are, nor whether floats are integers with missing values.
        self._is_inferred = [
            given is None and isinstance(meta.dtype, np.dtype) and may_hide_type(meta)
            for meta, given in zip(metas, self._given_types, strict=True)
        ]

    def _select(self, part: Any) -> list[Any]:
        return as_frame(part).select(self._labels)

    def assign(self, part: Any, partitioner: Partitioner) -> Any:
        columns, types = self._select(part), list(self._given_types)
        for position, column in enumerate(columns):
            if types[position] is None and (
                self._is_inferred[position] or column.dtype != self._dtypes[position]
            ):
                types[position] = self._meta_types[position]
                if self._dtypes[position].kind in "iu" and column.dtype in (np.float32, np.float64):
                    _refuse_rounded_integers(column)
        return partitioner.assign(*columns, types=types)

    def add_checks(self, result: Any, frame: Any) -> Any:
        """Make computing ``result`` fail if a key's type is ambiguous, even when no single partition shows that."""
        checks: list[Any] = []
        for meta, given in zip(self._select(frame._meta), self._given_types, strict=True):
            if given is None:
                checks += _check_string_conversion(frame, meta.name)
        if any(self._is_inferred):
            checks.append(frame.reduction(self._sample, _check_samples, meta=True, split_every=False))
        if not checks:
            return result
        return result.map_partitions(_wait_for_checks, *checks, meta=result._meta, enforce_metadata=False)

    def _sample(self, part: Any) -> Any:
        """Return the first null, the first value and the first fraction of each column whose type is inferred."""
        columns = list(compress(self._select(part), self._is_inferred))
        rows: set[int] = set()
        for column in columns:
            if column.empty:
                continue
            is_null = column.isna().to_numpy()
            rows |= {int(is_null.argmax()), int(is_null.argmin())}
            if column.dtype.kind == "f":
                is_fraction = (column % 1 != 0).to_numpy() & ~is_null
                rows.add(int(is_fraction.argmax()))
        return pd.concat([column.iloc[sorted(rows)].reset_index(drop=True) for column in columns], axis=1)


def _read_types(columns: list[Any], types: Types = None) -> list[pa.DataType | None]:
    """Return each column's Arrow type, or None where nothing tells it."""
    return [None if pa.types.is_null(type_) else type_ for type_ in key_table(columns, types).schema.types]


def _has_unknown_categories(meta: Any) -> bool:
    return isinstance(meta.dtype, pd.CategoricalDtype) and not dd.utils.has_known_categories(meta)


def _check_string_conversion(frame: Any, label: Any) -> Iterator[Any]:
    """Refuse a key whose objects Dask printed as strings: "1" lands elsewhere than 1.

    A pandas source is checked at once. For a lazy one, this yields a check to compute.
    """
    for step, step_label in trace_column(frame.expr, label):
        if type(step).__name__ == "FromPandas" and step.pyarrow_strings_enabled:
            _refuse_all_but_text(step.operand("frame")._data, step_label, label)
        elif (
            type(step).__name__ == "ArrowStringConversion"
            and _select_objects(step.frame._meta, step_label) is not None
        ):
            source = dd.dask_expr.new_collection(step.frame)
            yield source.reduction(
                _refuse_all_but_text, all, meta=True, chunk_kwargs={"label": step_label, "key": label}
            )


def _select_objects(data: Any, label: Any) -> Any:
    """Return the values that have a label from `trace_column` if they are Python objects, or else None."""
    values = select_values(data, label)
    return values if getattr(values, "dtype", None) == np.dtype(object) else None


def _refuse_all_but_text(data: Any, label: Any, key: Any) -> bool:
    values = _select_objects(data, label)
    inferred = "empty" if values is None else pd.api.types.infer_dtype(values.dropna())
    if inferred not in ("string", "empty"):
        origin = "" if values.name == key else f", which may come from {values.name!r},"
        raise TypeError(
            f"Dask turned the {inferred} values of key column {key!r}{origin} into strings; say what they are with "
            "types=, or build the frame under dask.config.set({'dataframe.convert-string': False})"
        )
    return True


def _refuse_rounded_integers(column: Any) -> None:
    exact_below = 2.0 ** (np.finfo(column.dtype).nmant + 1)
    if (column.abs() >= exact_below).any():
        raise ValueError(
            f"key column {column.name!r} holds integers too large for the floats that pandas made of them, "
            "because of a gap; read it with dtype_backend='numpy_nullable'"
        )


def _check_samples(samples: Any) -> bool:
    try:
        key_table([samples])
    except RefusedKeyError as error:
        # The row is one of the samples, and means nothing to the caller.
        raise ValueError(f"{describe_column(error.column)}: {error.problem}") from None
    return True


def _wait_for_checks(part: Any, *_checks: bool) -> Any:
    """Return the partition unchanged. The other arguments only make Dask compute the checks first."""
    return part


def _assign_partition(part: Any, key: _KeyReader, partitioner: Partitioner) -> Any:
    return ids_as_series(key.assign(part, partitioner), partitioner, part.index)


def _add_id_column(part: Any, key: _KeyReader, partitioner: Partitioner) -> Any:
    ids = key.assign(part, partitioner)
    ids[ids < 0] = partitioner.num_partitions
    # Plain string labels suit every shuffle, and cannot clash with ours.
    numbered = part.set_axis([str(position) for position in range(part.shape[1])], axis=1)
    return numbered.assign(**{_ID: ids, _INDEX: part.index})


def _restore_columns(part: Any, columns: Any, index_name: Any) -> Any:
    return part.set_index(_INDEX).rename_axis(index=[index_name]).set_axis(columns, axis=1)
