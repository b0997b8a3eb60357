"""Matches the column names that a user gives to those of a table."""

from collections.abc import Iterable, Sequence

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


def resolve_names(names: Sequence[str], wanted: str | Iterable[str]) -> list[str]:
    """Return the table's own spelling of one name or of several."""
    return [names[find_column(names, name)] for name in ([wanted] if isinstance(wanted, str) else wanted)]
