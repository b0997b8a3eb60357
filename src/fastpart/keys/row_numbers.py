"""Counts a refused key's row from the start of its table, when the table comes in parts."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from fastpart.errors import RefusedKeyError

Result = TypeVar("Result")


def map_with_row_offsets(work: Callable[[Any], Result], parts: Iterable[Any]) -> Iterator[Result]:
    """Do as `map` over consecutive parts of a table, with a refused key's row counted from the first part."""
    rows_before = 0
    for part in parts:
        try:
            result = work(part)
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None
        # A part that has no length, such as a file, has as many rows as its result.
        rows_before += len(part if isinstance(part, Sized) else result)  # type: ignore[arg-type]
        yield result
