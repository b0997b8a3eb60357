"""Follows a text column of a Dask DataFrame back through its expression, to the columns that its values may come from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class _IndexLevel:
    """The label of one level of an index."""

    position: int


_SERIES = object()  # It stands for the values of a series, as a label does for those of a column.

# The steps that give columns other labels and leave them in their places.
_RELABELLING = {"RenameFrame", "ColumnsSetter", "AddPrefix", "AddSuffix"}
_USER_FUNCTIONS = {"Apply", "Map", "MapPartitions"}

ColumnRef = tuple[Any, Any]  # A step, and a column's label, `_SERIES` or an `_IndexLevel` there.


def trace_column(expression: Any, name: Any) -> Iterator[ColumnRef]:
    """Yield each step that the text of a column or a named index may have passed, with its label there."""
    pending, seen = _find_named(expression, name), set()
    while pending:
        step, label = pending.pop()
        if (step._name, label) not in seen and _may_pass_text_on(step, label):
            seen.add((step._name, label))
            yield step, label
            pending += _find_origins(step, label)


def select_values(data: Any, label: Any) -> Any:
    """Return the part of a pandas object that has a label from `trace_column`."""
    if isinstance(label, _IndexLevel):
        return _get_index(data).get_level_values(label.position)
    return data if label is _SERIES else data[label]


def _may_pass_text_on(step: Any, label: Any) -> bool:
    """Tell whether a step's column may hold strings that Dask made of other objects.

    The trace ends at a column that the user has parsed, or has made text on purpose with ``astype(str)``.
    """
    step_class, dtype = type(step).__name__, getattr(select_values(step._meta, label), "dtype", None)
    if isinstance(dtype, pd.StringDtype) and step_class == "AsType" and not isinstance(label, _IndexLevel):
        asked = step.operand("dtypes")
        return isinstance(asked, dict) and label not in asked
    if pd.api.types.is_object_dtype(dtype):
        return step_class not in _USER_FUNCTIONS or bool(_find_named(step.frame, label))
    return isinstance(dtype, pd.StringDtype | pd.CategoricalDtype)


def _find_origins(step: Any, label: Any) -> list[ColumnRef]:
    """Return the columns of a step's inputs that one of its columns may come from."""
    parents = list(filter(_is_column_or_frame, step.dependencies()))
    step_class = type(step).__name__
    if not parents:
        return []
    if isinstance(label, _IndexLevel):
        name = _get_index(step._meta).names[label.position]
        named = [column for parent in parents for column in _find_named(parent, name) if name is not None]
        return named or [column for parent in parents for column in _list_index_levels(parent)]
    if step_class in _RELABELLING and step.ndim == 2:
        pairs = zip(parents[0]._meta.columns, step._meta.columns, strict=True)
        return [(parents[0], old) for old, new in pairs if new == label]
    if step_class == "Assign" and label in step.keys:
        value = dict(zip(step.keys, step.vals, strict=True))[label]
        return _list_columns(value) if _is_column_or_frame(value) else []
    if step_class in ("Filter", "Assign", "Projection"):  # Their other operands give this column no value.
        parents = parents[:1]
    if step_class == "Index":
        return _list_index_levels(parents[0])
    name = step._meta.name if label is _SERIES else label
    named = [column for parent in parents for column in _find_named(parent, name)]
    if label is _SERIES:  # An operation on several series may take its name from any one.
        named += [(parent, _SERIES) for parent in parents if parent.ndim == 1]
    if not named and step_class == "Merge" and isinstance(name, str):
        for parent, suffix in zip((step.left, step.right), step.suffixes, strict=True):
            named += _find_named(parent, name.removesuffix(suffix or ""))
    if (
        not named and step_class.startswith("Groupby") and isinstance(name, tuple)
    ):  # A column and an aggregate.
        named = _find_named(parents[0], name[0])
    # A step that is not known, such as the user's own function, may make a new column from any other.
    return named or [column for parent in parents for column in _list_columns(parent)]


def _is_column_or_frame(operand: Any) -> bool:
    try:
        return isinstance(operand._meta, pd.DataFrame | pd.Series | pd.Index)
    except (AttributeError, NotImplementedError):  # A plain value, or a delayed one.
        return False


def _get_index(data: Any) -> Any:
    return data if isinstance(data, pd.Index) else data.index


def _find_named(step: Any, name: Any) -> list[ColumnRef]:
    """Return the column, series or index levels of a step that have a name."""
    meta = step._meta
    if meta.ndim == 2 and name in list(meta.columns):
        return [(step, name)]
    if meta.ndim == 1 and meta.name == name:
        return [(step, _SERIES)]
    levels = enumerate(_get_index(meta).names)
    return [(step, _IndexLevel(position)) for position, level in levels if level == name and name is not None]


def _list_index_levels(step: Any) -> list[ColumnRef]:
    return [(step, _IndexLevel(position)) for position in range(_get_index(step._meta).nlevels)]


def _list_columns(step: Any) -> list[ColumnRef]:
    if step._meta.ndim == 2:
        return [(step, label) for label in step._meta.columns] + _list_index_levels(step)
    return [(step, _SERIES)]
