"""How a refused key is reported."""

from typing import Any


def describe_column(name: str | int | None) -> str:
    """Name a key column, given its name or its position."""
    if name is None:
        return "the key"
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
