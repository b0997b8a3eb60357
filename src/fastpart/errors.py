"""Every error and warning that fastpart defines.

All derive from `FastpartError`, and each also from the built-in type that a caller would expect, so that
``except ValueError`` and ``except OSError`` catch them too. A bad argument raises a plain ValueError or TypeError.
"""

from typing import Any


class FastpartError(Exception):
    """The base class of fastpart's own errors and warnings."""


# Keys and rows


class NonKeyColumn(str):
    """A column's name, marked so that a message says "column" and not "key column"."""


def describe_column(name: str | int | None) -> str:
    """Name a key column in a message, given its name or its position."""
    if name is None:
        return "the key"
    if isinstance(name, NonKeyColumn):
        return f"column {name!r}"
    return f"key column {name!r}" if isinstance(name, str) else f"key column {name + 1}"


class RefusedKeyError(FastpartError, ValueError):
    """A key has no certain partition.

    Attributes:
        column: The key column's name or position, or None if there is only one.
        row: The key's row, counted from 0.
        problem: What is wrong with the key.
    """

    def __init__(self, column: str | int | None, row: int, problem: str) -> None:
        super().__init__(f"{describe_column(column)}, row {row}: {problem}")
        self.column, self.row, self.problem = column, row, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.column, self.row, self.problem), self.__dict__

    def shifted(self, rows_before: int) -> "RefusedKeyError":
        """Return this error for a batch that comes after ``rows_before`` other rows."""
        return RefusedKeyError(self.column, self.row + rows_before, self.problem)


class AmbiguousKeyError(FastpartError, ValueError):
    """A key, or a column to sort by, could be of several types, so that its type must be given.

    Attributes:
        column: Its name in the source.
        choices: The types that it may have.
    """

    def __init__(self, finding: str, column: str, choices: list[str], is_key: bool = True) -> None:
        super().__init__(finding, column, choices, is_key)
        self.finding = finding
        self.column = column
        self.choices = choices
        self.is_key = is_key
        self.remedy = ""  # A caller that knows of another way out adds it to the message here.

    def __str__(self) -> str:
        options = ", ".join(f"types={{{self.column!r}: {choice!r}}}" for choice in self.choices)
        return f"{self.finding}. Say which type it has in the other system: {options}{self.remedy}"


class SchemaMismatchError(FastpartError, TypeError, ValueError):
    """Two parts of one source have different columns or types."""


class SumOverflowError(FastpartError, OverflowError, ValueError):
    """A sum or a mean does not fit its type."""


# Tables and files


class BrokenTableError(FastpartError, ValueError):
    """A file's rows are not in the bucket, or the order, that its table claims."""


class FileChangedError(FastpartError, OSError):
    """A file is no longer the one that was listed or opened."""


class WriteConflictError(FileChangedError):
    """Another writer has added, rewritten or deleted rows that a change depends on. The change has not been made."""


class CommitUnknownError(FastpartError, OSError):
    """The outcome of a write's commit is unknown. Its table is whole either way."""


class RecoveryError(FastpartError, OSError):
    """A write was cut short, and its files have been changed since, so that neither finishing nor undoing it is safe."""


class CommitWarning(FastpartError, UserWarning):
    """A write has committed, but something is left to do."""


# Memory and clusters


class MemoryLimitWarning(FastpartError, UserWarning):
    """One task needs more than the whole memory limit. The job goes on, and takes more memory than it was given."""


class NotEnoughMemoryError(FastpartError, MemoryError):
    """A cluster's workers have too little memory for a job. The message says how much they need."""


class RerunMismatchError(FastpartError, RuntimeError):
    """A task that ran again after a worker was lost gave other rows, or another order, than it had before."""


# These pass between fastpart's own modules, which catch them.


class KernelRefusalError(FastpartError):
    """Why a kernel stopped, as ``(reason, column, row)``. `keys.schemes` turns it into a message."""


class UnsupportedCastError(FastpartError, TypeError):
    """There is no exact cast between two types."""


class TaskCancelledError(FastpartError):
    """A task has stopped because another task of its job has failed."""


class NoFileLocksError(FastpartError):
    """The filesystem has no locks that work."""


class CatalogRequestError(FastpartError):
    """Carries an Iceberg catalog's error past PyIceberg's own handlers."""


# Copying Parquet column chunks. Both are caught where the file can be decoded instead.


class FooterError(FastpartError, ValueError):
    """A Parquet footer, index or page header is damaged, or has fields that fastpart does not know."""


class NotCopyableError(FastpartError):
    """A file's column chunks cannot be copied. The message says why."""
