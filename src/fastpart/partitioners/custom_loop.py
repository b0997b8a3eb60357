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
    # Widen narrow numbers as Python does. Otherwise unsigned ones would wrap, or become floats.
    stored = columns[0].dtype
    wide = stored
    if isinstance(stored, numba.types.Integer) and stored.bitwidth < 64:
        wide = numba.int64
    elif stored == numba.float32:
        wide = numba.float64
    return lambda columns, row: (wide(columns[0][row]),) + _values_at(columns[1:], row)  # noqa: RUF005


def _check_result_type(result: Any) -> Any:
    return result


@overload(_check_result_type, strict=False)
def _compile_result_check(result: Any) -> Any:
    if not isinstance(result, numba.types.Integer | numba.types.Boolean):
        raise numba.TypingError(f"a partition function must return an integer, not {result}")
    return lambda result: np.int64(result)


@lru_cache(maxsize=128)
def _build_loop(function: UserFunction) -> Any:
    place = function.compiled()

    @numba.njit(nogil=True)
    def loop(columns: Any, count: int, out: Any) -> tuple[int, int]:
        for row in range(len(out)):
            result = _check_result_type(place(*_values_at(columns, row)))
            if not 0 <= result < count:
                return row, result
            out[row] = result
        return -1, 0

    return loop


def compile_loop(function: UserFunction, columns: tuple[NDArray[Any], ...]) -> Any:
    """Return ``loop(columns, count, out)``, compiled for columns of these types.

    The loop returns the first row whose result is out of range, and that result. The row is -1 if there is none.
    """
    loop = _build_loop(function)
    loop(columns, 1, np.empty(0, np.int32))
    return loop
