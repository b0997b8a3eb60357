"""Reads the options that name columns, and matches those names to a table's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastpart._checks import check_choice

Names = str | Iterable[str]
SortBy = str | Iterable[Any]

DIRECTIONS = ("ascending", "descending")
_MAX_SHOWN_NAMES = 30  # How many column names an error message lists.


def find_column(names: Sequence[str], wanted: str) -> int:
    """Return the position of ``wanted``, ignoring letter case (as Spark does) and outer spaces.

    An exact match wins over the others.

    >>> find_column(["Id ", "name"], "id")
    0
    """
    if not isinstance(wanted, str):
        raise TypeError(f"a column name must be a string, got {wanted!r}")
    matches = [index for index, name in enumerate(names) if name == wanted]
    if not matches:
        matches = [index for index, name in enumerate(names) if _fold_name(name) == _fold_name(wanted)]
    if len(matches) > 1:
        raise ValueError(
            f"column {wanted!r} is ambiguous: it matches {', '.join(repr(names[index]) for index in matches)}"
        )
    if not matches:
        shown = ", ".join(map(repr, names[:_MAX_SHOWN_NAMES]))
        if len(names) > _MAX_SHOWN_NAMES:
            shown += ", ..."
        raise ValueError(f"there is no column {wanted!r}; the columns are {shown or 'none'}")
    return matches[0]


def has_column(names: Sequence[str], wanted: str) -> bool:
    """Tell whether any name matches, as in `find_column`."""
    return wanted in names or _fold_name(wanted) in map(_fold_name, names)


def _fold_name(name: str) -> str:
    return name.strip().lower()


def match_names(own: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """Return the position in ``own`` of each wanted name, or None. As in `find_column`, but no position is used twice.

    >>> match_names(["b", "a"], ["a", "A", "B"])
    [1, None, 0]
    """
    if own == wanted:
        return list(range(len(own)))
    own_positions = {name: position for position, name in enumerate(own)}
    positions = [own_positions.get(name) for name in wanted]
    # Exact matches are settled. Match what is left on both sides without regard to letter case.
    unmatched = defaultdict(list)
    for index, name in enumerate(wanted):
        if positions[index] is None:
            unmatched[_fold_name(name)].append(index)
    wanted_names = set(wanted)
    for position, name in enumerate(own):
        if name in wanted_names or _fold_name(name) not in unmatched:
            continue
        index, *others = unmatched[_fold_name(name)]
        if others or positions[index] is not None:
            raise ValueError(f"{name!r} is ambiguous: several names differ from it only in letter case")
        positions[index] = position
    return positions


def as_names(names: Names | None) -> list[str]:
    """Read an option that takes one name, several or none."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [names]
    return list(names)


def resolve_names(names: Sequence[str], wanted: Names | None, *, as_key: bool = False) -> list[str]:
    """Return the table's own spelling of `as_names`. ``as_key`` asks for at least one, and each only once."""
    found = [names[find_column(names, name)] for name in as_names(wanted)]
    if as_key and not found:
        raise ValueError("no column was named; name at least one")
    if as_key and len(set(found)) < len(found):
        raise ValueError(f"column {max(found, key=found.count)!r} is named twice")
    return found


class SortColumn(NamedTuple):
    """One column of a sort order."""

    name: Any
    descending: bool = False
    flips_nulls: bool = False  # If true, nulls are the greatest values. In Spark they are the least.


def parse_sort_by(sort_by: SortBy | None, names: Sequence[str] | None = None) -> list[SortColumn]:
    """Read a name, or a list of names and ``(name, direction)`` pairs. If ``names`` is given, use its spelling."""
    is_pair = isinstance(sort_by, tuple) and len(sort_by) == 2 and sort_by[1] in DIRECTIONS
    items: list[Any] = [sort_by] if is_pair or isinstance(sort_by, SortColumn) else as_names(sort_by)
    columns = []
    for item in items:
        column = _parse_sort_column(item)
        if names is not None:
            column = column._replace(name=names[find_column(names, column.name)])
        columns.append(column)
    return columns


def _parse_sort_column(item: Any) -> SortColumn:
    if isinstance(item, SortColumn):
        return item
    if not isinstance(item, tuple | list) or len(item) != 2:
        return SortColumn(item)
    name, direction = item
    check_choice(direction, f"the direction of sort column {name!r}", DIRECTIONS)
    return SortColumn(name, descending=direction == "descending")
