"""The numba loop around a user's partition function. Importing this imports numba."""

from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from fastpart._jit import UserFunction


def _values_at(columns: tuple[NDArray[Any], ...], row: int) -> tuple[Any, ...]:
    return tuple(column[row] for column in columns)


@overload(_values_at, strict=False)
def _compile_values_at(columns: Any, row: Any) -> Any:
    # numba builds a tuple only of a length that it knows, so this unrolls when it compiles.
    if len(columns) == 0:
        return lambda columns, row: ()
    # Narrow numbers widen as they do on their way into Python. Unsigned ones would else wrap below 0, or turn to floats.
    stored = columns[0].dtype
    is_narrow_integer = isinstance(stored, numba.types.Integer) and stored.bitwidth < 64
    wide = numba.int64 if is_narrow_integer else numba.float64 if stored == numba.float32 else stored
    return lambda columns, row: (wide(columns[0][row]),) + _values_at(columns[1:], row)  # noqa: RUF005


def _checked_result(result: Any) -> Any:
    return result


@overload(_checked_result, strict=False)
def _compile_checked_result(result: Any) -> Any:
    if not isinstance(result, numba.types.Integer | numba.types.Boolean):
        raise numba.TypingError(f"a partition function must return an integer, not {result}")
    return lambda result: np.int64(result)


@lru_cache(maxsize=128)
def _loop(function: UserFunction) -> Any:
    place = function.compiled()

    @numba.njit(nogil=True)
    def loop(columns: Any, count: int, out: Any) -> tuple[int, int]:
        for row in range(len(out)):
            result = _checked_result(place(*_values_at(columns, row)))
            if not 0 <= result < count:
                return row, result
            out[row] = result
        return -1, 0

    return loop


def loop_over(function: UserFunction, columns: tuple[NDArray[Any], ...]) -> Any:
    """Return ``loop(columns, count, out)``, compiled for such columns. It gives the first bad row, or -1, and its result."""
    loop = _loop(function)
    loop(columns, 1, np.empty(0, np.int32))
    return loop
