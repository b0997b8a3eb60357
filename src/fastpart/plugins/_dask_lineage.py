"""Follows a column of a Dask DataFrame back through its expression, to the columns that its values may come from."""

from collections.abc import Iterator
from enum import Enum
from typing import Any


class _Place(Enum):
    INDEX = "index"
    SERIES = "the values of a series"


INDEX = _Place.INDEX  # It stands for the index, whatever its name.

# The steps that give columns other labels and leave them in their places.
_RELABELLING = {"RenameFrame", "ColumnsSetter", "AddPrefix", "AddSuffix"}


def trace_column(expression: Any, label: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each step that the values of a column or a named index may have passed, with their label there."""
    waiting, seen = [(expression, label if label in expression._meta.columns else INDEX)], set()
    while waiting:
        step, own_label = waiting.pop()
        if (step._name, own_label) not in seen:
            seen.add((step._name, own_label))
            yield step, own_label
            waiting += _find_origins(step, own_label)


def _find_origins(step: Any, label: Any) -> list[tuple[Any, Any]]:
    parents = [each for each in step.dependencies() if getattr(each._meta, "ndim", 0) in (1, 2)]
    kind = type(step).__name__
    if not parents:
        return []
    if label is INDEX:
        return _find_index_origins(step, parents)
    if kind in _RELABELLING and step.ndim == 2:
        pairs = zip(parents[0]._meta.columns, step._meta.columns, strict=True)
        return [(parents[0], old) for old, new in pairs if new == label]
    if kind == "Assign" and label in step.keys:
        value = dict(zip(step.keys, step.vals, strict=True))[label]
        return _list_places(value) if hasattr(value, "dependencies") else []
    if kind in ("Filter", "Assign", "Projection"):  # Their other operands give this column no value.
        parents = parents[:1]
    if kind == "Index":
        return [(parents[0], INDEX)]
    name = step._meta.name if label is _Place.SERIES else label
    named = [place for parent in parents for place in _find_named(parent, name)]
    if label is _Place.SERIES:  # An operation on several series may take its name from any one.
        named += [(parent, _Place.SERIES) for parent in parents if parent.ndim == 1]
    if kind == "Merge" and not named:
        names = [name.removesuffix(suffix) for suffix in step.suffixes if suffix and isinstance(name, str)]
        named = [place for parent in parents for own in names for place in _find_named(parent, own)]
    # A step that is not known, such as the user's own function, may make a new column from any other.
    return named or [place for parent in parents for place in _list_places(parent)]


def _find_index_origins(step: Any, parents: list[Any]) -> list[tuple[Any, Any]]:
    name = getattr(step._meta, "index", step._meta).name
    named = [place for parent in parents for place in _find_named(parent, name)] if name is not None else []
    return named or [(parent, INDEX) for parent in parents]


def _find_named(step: Any, name: Any) -> list[tuple[Any, Any]]:
    meta = step._meta
    if meta.ndim == 2 and name in meta.columns:
        return [(step, name)]
    if meta.ndim == 1 and meta.name == name:
        return [(step, _Place.SERIES)]
    return [(step, INDEX)] if name is not None and getattr(meta, "index", meta).name == name else []


def _list_places(step: Any) -> list[tuple[Any, Any]]:
    ndim = getattr(step._meta, "ndim", 0)
    if ndim == 2:
        return [(step, label) for label in [*step._meta.columns, INDEX]]
    return [(step, _Place.SERIES)] if ndim == 1 else []
