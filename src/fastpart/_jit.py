"""Users' own functions: compiling them with numba, and carrying them to other processes."""

import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from fastpart._checks import require

_FUNCTIONS_KEPT = 128


class UserFunction:
    """A function that pickles, be it a lambda, and equals its own copy.

    Its code, closure and globals are noted when this is made, so every process compiles the same thing.
    """

    def __init__(self, func: Callable[..., Any], frozen: bytes | None = None) -> None:
        if not callable(func):
            raise TypeError(f"expected a function, got {type(func).__name__}")
        self.func, self._frozen = func, frozen
        if frozen is None:
            with suppress(
                ImportError, TypeError, pickle.PicklingError
            ):  # That matters only if it is sent away.
                self._frozen = require("cloudpickle", "jit").dumps(getattr(func, "py_func", func))
        self._identity = self._frozen or os.urandom(16)

    def compiled(self) -> Any:
        """Return the function as `compile_function` does."""
        return compile_function(self.func) if self._frozen is None else _compile_frozen(self._frozen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _thaw, (self._frozen or require("cloudpickle", "jit").dumps(self.func),)


def _thaw(frozen: bytes) -> UserFunction:
    return UserFunction(pickle.loads(frozen), frozen)


@lru_cache(maxsize=_FUNCTIONS_KEPT)
def _compile_frozen(frozen: bytes) -> Any:
    return compile_function(pickle.loads(frozen))


def compile_function(func: Callable[..., Any]) -> Any:
    """Return a numba function that releases the GIL and checks its indices. It compiles on its first call."""
    return require("numba", "jit").njit(nogil=True, boundscheck=True)(getattr(func, "py_func", func))


def compile_errors() -> tuple[type[Exception], ...]:
    """Return what numba raises for a function that it cannot compile."""
    errors = require("numba.core.errors", "jit")
    return errors.NumbaError, errors.UnsupportedBytecodeError, TypeError
