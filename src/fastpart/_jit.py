"""Users' own functions: compiling them with numba, and carrying them to other processes."""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fastpart._checks import require

_FUNCTIONS_KEPT = 128
_FIXED_MODULES = {"numpy", "numba", *sys.stdlib_module_names}


class UserFunction:
    """A function that pickles, be it a lambda, and equals its own copy.

    Its code, closure and globals are noted when this is made, so every process compiles the same thing.
    """

    def __init__(self, func: Callable[..., Any], frozen: bytes | None = None) -> None:
        if not callable(func):
            raise TypeError(f"expected a function, got {type(func).__name__}")
        self.func, self._frozen = func, frozen
        if frozen is None:
            # That matters only if it is sent away.
            with suppress(ImportError, TypeError, ValueError, pickle.PicklingError):
                self._frozen = require("cloudpickle", "jit").dumps(_detached(getattr(func, "py_func", func)))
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


def _detached(func: Any) -> Any:
    """Return a copy that pickles with its code and globals as they are now. An importable one would pickle as its name."""
    if not isinstance(func, FunctionType):
        return func
    names = sorted(_names_in(func.__code__))

    def noted(value: Any, path: tuple[ModuleType, ...] = ()) -> Any:
        """numba takes a module's attributes for constants too."""
        if (
            not isinstance(value, ModuleType)
            or value in path
            or value.__name__.partition(".")[0] in _FIXED_MODULES
        ):
            return value
        used = {name: noted(vars(value)[name], (*path, value)) for name in names if name in vars(value)}
        if not used or hasattr(value, "__getattr__"):  # Such a module has more than it shows.
            return value
        copy = ModuleType(f"{value.__name__} as it was")
        vars(copy).update(used)
        return copy

    scope = {
        name: noted(value)
        for name, value in func.__globals__.items()
        if name in names or name in ("__name__", "__package__")
    }
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    vars(copy).update(vars(func))
    return copy


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )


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
