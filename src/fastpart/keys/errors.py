"""How a refused key is reported."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

Result = TypeVar("Result")


class AnyColumn(str):
    """The name of a column that need not be a key."""


def describe_column(name: str | int | None) -> str:
    """Name a key column, given its name or its position."""
    if name is None:
        return "the key"
    if isinstance(name, AnyColumn):
        return f"column {name!r}"
    return f"key column {name!r}" if isinstance(name, str) else f"key column {name + 1}"


class RefusedKeyError(ValueError):
    """A key has no certain partition. ``row`` counts from 0."""

    def __init__(self, column: str | int | None, row: int, problem: str) -> None:
        super().__init__(f"{describe_column(column)}, row {row}: {problem}")
        self.column, self.row, self.problem = column, row, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.column, self.row, self.problem), self.__dict__

    def shifted(self, rows_before: int) -> "RefusedKeyError":
        """Return this error for a batch that comes after ``rows_before`` other rows."""
        return RefusedKeyError(self.column, self.row + rows_before, self.problem)


def map_numbered(work: Callable[[Any], Result], parts: Iterable[Any]) -> Iterator[Result]:
    """Do as `map` over consecutive parts of a table, with a refused key's row counted from the first part."""
    rows_before = 0
    for part in parts:
        try:
            result = work(part)
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None
        rows_before += len(part if isinstance(part, Sized) else result)  # type: ignore[arg-type]
        yield result
