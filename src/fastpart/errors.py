"""Every error and warning that fastpart defines.

All derive from `FastpartError`, and each also from the built-in type that a caller would expect, so that
``except ValueError`` and ``except OSError`` catch them too. A bad argument raises a plain ValueError or TypeError.
"""

from typing import Any


class FastpartError(Exception):
    """The base class of fastpart's own errors and warnings.

    Each subclass also inherits from a built-in type, so that ``except ValueError`` or ``except OSError`` catches it
    too.
    """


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
    """A key cannot be assigned a partition.

    For example, the value does not fit the type that was stated for it, or it is a null that the other system does not
    send to any fixed partition.

    Attributes:
        column: The key column's name or position, or None if there is only one column.
        row: The key's row number, counted from 0.
        problem: A description of what is wrong with the key.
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
    """The type of a key or sort column is uncertain, and the result would depend on it.

    For example, a CSV column of digits could be a string, an int or a bigint. State the type with ``types=``.

    Attributes:
        column: The column's name in the source.
        choices: The names of the types that it could have.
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
    """Two files or batches of one source have different columns or types."""


class SumOverflowError(FastpartError, OverflowError, ValueError):
    """An aggregation's sum or mean does not fit its result type."""


# Tables and files


class BrokenTableError(FastpartError, ValueError):
    """A table's files contradict its layout, as when rows are in the wrong bucket or are not sorted.

    Run `verify_buckets` to list the faults.
    """


class FileChangedError(FastpartError, OSError):
    """A file was replaced or removed after it was listed or opened. Open the table again, and retry."""


class WriteConflictError(FileChangedError):
    """Another writer changed rows that this write depends on. This write was not committed, so it is safe to retry."""


class CommitUnknownError(FastpartError, OSError):
    """The outcome of a commit is unknown. The table is consistent either way.

    Check the table's rows before you repeat an append, or they may be added twice.
    """


class RecoveryError(FastpartError, OSError):
    """An interrupted write can be neither finished nor rolled back safely, because its files have changed since.

    Nothing has been deleted. Restore the missing or changed file, and write again.
    """


class CommitWarning(FastpartError, UserWarning):
    """A write has committed, but something remains to be done, such as registering the table again."""


# Memory and clusters


class MemoryLimitWarning(FastpartError, UserWarning):
    """A single task needs more than the whole ``memory_limit``. The job continues, and exceeds the limit."""


class NotEnoughMemoryError(FastpartError, MemoryError):
    """A Dask cluster's workers have too little memory for a job. The message says how much they need."""


class RerunMismatchError(FastpartError, RuntimeError):
    """A task was retried after a Dask worker was lost, and produced different rows or a different row order.

    Functions that you pass to a `Dataset` must be deterministic.
    """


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
