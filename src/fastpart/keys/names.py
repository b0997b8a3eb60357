"""Reads the options that name columns, and matches those names to a table's."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastpart._checks import check_choice

Names = str | Iterable[str]
SortBy = str | Iterable[Any]

DIRECTIONS = ("ascending", "descending")
_NAMES_SHOWN = 30


def find_column(names: Sequence[str], wanted: str) -> int:
    """Return the position of ``wanted``, ignoring letter case (as Spark does) and outer spaces.

    An exact match wins over the others.

    >>> find_column(["Id ", "name"], "id")
    0
    """
    if not isinstance(wanted, str):
        raise TypeError(f"a column name must be a string, got {wanted!r}")
    matches = [at for at, name in enumerate(names) if name == wanted] or [
        at for at, name in enumerate(names) if name.strip().lower() == wanted.strip().lower()
    ]
    if len(matches) > 1:
        raise ValueError(
            f"column {wanted!r} is ambiguous: it matches {', '.join(repr(names[at]) for at in matches)}"
        )
    if not matches:
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if len(names) > _NAMES_SHOWN else "")
        raise ValueError(f"there is no column {wanted!r}; the columns are {shown or 'none'}")
    return matches[0]


def has_column(names: Sequence[str], wanted: str) -> bool:
    return wanted in names or any(name.strip().lower() == wanted.strip().lower() for name in names)


def match_names(own: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """Return the position in ``own`` of each wanted name, or None. As in `find_column`, but no position is used twice.

    >>> match_names(["b", "a"], ["a", "A", "B"])
    [1, None, 0]
    """
    if own == wanted:
        return list(range(len(own)))
    exact, wanted_exactly = {name: at for at, name in enumerate(own)}, set(wanted)
    positions = list(map(exact.get, wanted))
    by_folded_name = defaultdict(list)
    for at, name in enumerate(wanted):
        if positions[at] is None:
            by_folded_name[name.strip().lower()].append(at)
    for at, name in enumerate(own):
        if name not in wanted_exactly and (places := by_folded_name.get(name.strip().lower())):
            if len(places) > 1 or positions[places[0]] is not None:
                raise ValueError(f"{name!r} is ambiguous: several names differ from it only in letter case")
            positions[places[0]] = at
    return positions


def as_names(names: Names | None) -> list[str]:
    """Read an option that takes one name, several or none."""
    return (
        []
        if names is None
        else [names]
        if isinstance(names, str) or not isinstance(names, Iterable)
        else list(names)
    )


def resolve_names(names: Sequence[str], wanted: Names | None, *, as_key: bool = False) -> list[str]:
    """Return the table's own spelling of `as_names`. ``as_key`` asks for at least one, and each only once."""
    found = [names[find_column(names, name)] for name in as_names(wanted)]
    if as_key and not found:
        raise ValueError("no column was named; name at least one")
    if as_key and len(set(found)) < len(found):
        raise ValueError(f"column {max(found, key=found.count)!r} is named twice")
    return found


class SortColumn(NamedTuple):
    name: Any
    descending: bool = False
    flips_nulls: bool = False  # Whether nulls go to the other end than in Spark, where they are the least.


def parse_sort_by(sort_by: SortBy | None, names: Sequence[str] | None = None) -> list[SortColumn]:
    """Read a name, or a list of names and ``(name, direction)`` pairs; in the spelling of ``names``, if given."""
    is_pair = isinstance(sort_by, tuple) and len(sort_by) == 2 and sort_by[1] in DIRECTIONS
    items: list[Any] = [sort_by] if is_pair or isinstance(sort_by, SortColumn) else as_names(sort_by)
    columns = []
    for item in items:
        if not isinstance(item, SortColumn):
            name, direction = (
                item if isinstance(item, tuple | list) and len(item) == 2 else (item, "ascending")
            )
            check_choice(direction, f"the direction of sort column {name!r}", DIRECTIONS)
            item = SortColumn(name, direction == "descending")
        columns.append(item if names is None else item._replace(name=names[find_column(names, item.name)]))
    return columns
