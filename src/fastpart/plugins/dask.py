"""Lays out a Dask DataFrame by a partitioner.

>>> import dask.dataframe as dd
>>> from fastpart.plugins.dask import repartition
>>> frame = repartition(dd.from_dict({"id": range(6)}, npartitions=2), fp.HashPartitioner(3), by="id")
>>> sorted(frame.partitions[1].compute()["id"])
[1, 4]
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import require
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.io.scan.inferred_types import may_be_a_guess
from fastpart.keys import Types, key_table
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.plugins._ids import allow_unplaced, ids_as_series
from fastpart.shuffle.frames import as_frame

dd = require("dask.dataframe", "dask")
pd = require("pandas", "dask")

from fastpart.plugins._dask_lineage import select_values, trace_column  # noqa: E402

_ID, _INDEX = "__fastpart_id__", "__fastpart_index__"


def assign(frame: Any, partitioner: Partitioner | int, by: Any, *, types: Types = None) -> Any:
    """Return each row's id as a Dask series named "partition". ``by`` names columns, or the index."""
    partitioner = allow_unplaced(partitioner)
    key = _Key(frame, by, partitioner.own_types(types))
    meta = ids_as_series(key.ids(frame._meta, partitioner), partitioner, frame._meta.index)
    return key.checked(frame.map_partitions(_ids_of_part, key, partitioner, meta=meta), frame)


def repartition(
    frame: Any, partitioner: Partitioner | int, by: Any, *, types: Types = None, **shuffle_options: Any
) -> Any:
    """Return the same rows and index, with exactly the keys of id ``i`` in partition ``i``.

    Under ``unplaced=-1`` one more partition holds the rows with no place. Other options, such as
    ``shuffle_method``, go to Dask's shuffle, which does not keep the order of rows.
    """
    partitioner = as_partitioner(partitioner)
    key, meta = _Key(frame, by, partitioner.own_types(types)), frame._meta
    labelled = frame.map_partitions(
        _label, key, partitioner, meta=_label(meta, key, partitioner), enforce_metadata=False
    )
    # Dask's `shuffle` would hash the ids again. Divisions are its public way to say where each value goes.
    count = partitioner.num_partitions + (partitioner.unplaced is not None)
    moved = labelled.set_index(_ID, divisions=list(range(count + 1)), **shuffle_options).clear_divisions()
    restored = moved.map_partitions(
        _unlabel, meta.columns, meta.index.name, meta=meta, enforce_metadata=False
    )
    return key.checked(restored, frame)


class _Key:
    """Reads a key as one type in every partition, whatever dtype pandas gave that partition's values."""

    def __init__(self, frame: Any, by: Any, types: Types) -> None:
        if not isinstance(frame, dd.DataFrame):
            raise TypeError(f"expected a Dask DataFrame, got {type(frame).__name__}")
        self._labels = list(by) if isinstance(by, list | tuple) else [by]
        if not self._labels or not all(isinstance(label, str | int) for label in self._labels):
            raise TypeError("by must name one or more columns, or the index")
        metas = self._select(frame._meta)
        self._dtypes = [meta.dtype for meta in metas]
        self._given = _types_of([pd.Series([], dtype=object, name=meta.name) for meta in metas], types)
        self._of_meta = [None if _has_unknown_categories(meta) else _types_of([meta])[0] for meta in metas]
        # The meta cannot tell what objects are, nor whether floats are integers with gaps.
        self._in_doubt = [
            given is None and isinstance(meta.dtype, np.dtype) and may_be_a_guess(meta)
            for meta, given in zip(metas, self._given, strict=True)
        ]

    def _select(self, part: Any) -> list[Any]:
        return as_frame(part).select(self._labels)

    def ids(self, part: Any, partitioner: Partitioner) -> Any:
        columns, types = self._select(part), list(self._given)
        for at, column in enumerate(columns):
            if types[at] is None and (self._in_doubt[at] or column.dtype != self._dtypes[at]):
                types[at] = self._of_meta[at]
                if self._dtypes[at].kind in "iu" and column.dtype in (np.float32, np.float64):
                    _refuse_rounded_integers(column)
        return partitioner.assign(*columns, types=types)

    def checked(self, result: Any, frame: Any) -> Any:
        """Make ``result`` fail where a key's whole column is in doubt, though no one partition shows it."""
        checks: list[Any] = []
        for meta, given in zip(self._select(frame._meta), self._given, strict=True):
            if given is None:
                checks += _check_string_conversion(frame, meta.name)
        if any(self._in_doubt):
            checks.append(frame.reduction(self._sample, _check_samples, meta=True, split_every=False))
        if not checks:
            return result
        return result.map_partitions(_first, *checks, meta=result._meta, enforce_metadata=False)

    def _sample(self, part: Any) -> Any:
        """Return the first gap, value and fraction of each column in doubt."""
        columns = [each for each, doubted in zip(self._select(part), self._in_doubt, strict=True) if doubted]
        rows: set[int] = set()
        for column in columns if len(part) else []:
            gaps = column.isna().to_numpy()
            rows |= {int(gaps.argmax()), int(gaps.argmin())}
            if column.dtype.kind == "f":
                rows.add(int(((column % 1 != 0).to_numpy() & ~gaps).argmax()))
        return pd.concat([column.iloc[sorted(rows)].reset_index(drop=True) for column in columns], axis=1)


def _types_of(columns: list[Any], types: Types = None) -> list[pa.DataType | None]:
    return [None if pa.types.is_null(each) else each for each in key_table(columns, types).schema.types]


def _has_unknown_categories(meta: Any) -> bool:
    return isinstance(meta.dtype, pd.CategoricalDtype) and not dd.utils.has_known_categories(meta)


def _check_string_conversion(frame: Any, label: Any) -> Iterator[Any]:
    """Refuse a key whose objects Dask printed as strings: "1" lands elsewhere than 1.

    A pandas source is checked at once. For a lazy one, this yields a check to compute.
    """
    for step, own_label in trace_column(frame.expr, label):
        if type(step).__name__ == "FromPandas" and step.pyarrow_strings_enabled:
            _refuse_all_but_text(step.operand("frame")._data, own_label, label)
        elif (
            type(step).__name__ == "ArrowStringConversion"
            and _objects(step.frame._meta, own_label) is not None
        ):
            source = dd.dask_expr.new_collection(step.frame)
            yield source.reduction(
                _refuse_all_but_text, all, meta=True, chunk_kwargs={"label": own_label, "key": label}
            )


def _objects(data: Any, label: Any) -> Any:
    """Return the column or the index that `trace_column` calls so, if it holds Python objects."""
    values = select_values(data, label)
    return values if getattr(values, "dtype", None) == np.dtype(object) else None


def _refuse_all_but_text(data: Any, label: Any, key: Any) -> bool:
    values = _objects(data, label)
    kind = "empty" if values is None else pd.api.types.infer_dtype(values.dropna())
    if kind not in ("string", "empty"):
        origin = "" if values.name == key else f", which may come from {values.name!r},"
        raise TypeError(
            f"Dask turned the {kind} values of key column {key!r}{origin} into strings; say what they are with "
            "types=, or build the frame under dask.config.set({'dataframe.convert-string': False})"
        )
    return True


def _refuse_rounded_integers(column: Any) -> None:
    if (column.abs() >= 2.0 ** (np.finfo(column.dtype).nmant + 1)).any():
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


def _first(part: Any, *_checks: bool) -> Any:
    return part


def _ids_of_part(part: Any, key: _Key, partitioner: Partitioner) -> Any:
    return ids_as_series(key.ids(part, partitioner), partitioner, part.index)


def _label(part: Any, key: _Key, partitioner: Partitioner) -> Any:
    ids = key.ids(part, partitioner)
    ids[ids < 0] = partitioner.num_partitions
    # Plain string labels suit every shuffle, and cannot clash with ours.
    numbered = part.set_axis([str(at) for at in range(part.shape[1])], axis=1)
    return numbered.assign(**{_ID: ids, _INDEX: part.index})


def _unlabel(part: Any, columns: Any, index_name: Any) -> Any:
    return part.set_index(_INDEX).rename_axis(index=[index_name]).set_axis(columns, axis=1)
