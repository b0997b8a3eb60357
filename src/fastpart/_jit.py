"""Users' own functions: compiling them with numba, and sending them to other processes."""

import logging
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fastpart._checks import require

logger = logging.getLogger(__name__)

_MAX_CACHED_FUNCTIONS = 128
# The attributes of these modules do not change, so a snapshot need not copy them.
_FIXED_MODULES = {"numpy", "numba", *sys.stdlib_module_names}


class UserFunction:
    """Wraps a function, even a lambda, so that it can be pickled and equals its unpickled copy.

    It holds a pickled snapshot of the function's code, closure and globals, taken at construction, so every process
    compiles the same thing. A function that cannot be pickled has no snapshot, and works in this process only.
    """

    def __init__(self, func: Callable[..., Any], snapshot: bytes | None = None) -> None:
        if not callable(func):
            raise TypeError(f"expected a function, got {type(func).__name__}")
        self.func, self._snapshot = func, snapshot
        if snapshot is None:
            # A failure to pickle matters only if the function is later sent to another process.
            with suppress(ImportError, TypeError, ValueError, pickle.PicklingError):
                self._snapshot = require("cloudpickle", "jit").dumps(
                    _copy_with_globals(getattr(func, "py_func", func))
                )
        self._identity = self._snapshot or os.urandom(16)

    def compiled(self) -> Any:
        """Return the function as `compile_function` does."""
        return compile_function(self.func) if self._snapshot is None else _compile_snapshot(self._snapshot)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _thaw, (self._snapshot or require("cloudpickle", "jit").dumps(self.func),)


def _copy_with_globals(func: Any) -> Any:
    """Return a copy that pickles with its current code and globals. An importable function would pickle by name."""
    if not isinstance(func, FunctionType):
        return func
    names = sorted(_list_used_names(func.__code__))

    def copy_if_module(value: Any, parents: tuple[ModuleType, ...] = ()) -> Any:
        """Copy the attributes of a module that the function uses, since numba treats those as constants too."""
        if (
            not isinstance(value, ModuleType)
            or value in parents
            or value.__name__.partition(".")[0] in _FIXED_MODULES
        ):
            return value
        used = {
            name: copy_if_module(vars(value)[name], (*parents, value))
            for name in names
            if name in vars(value)
        }
        if not used or hasattr(value, "__getattr__"):  # Its attributes cannot all be listed.
            return value
        copy = ModuleType(f"{value.__name__} as it was")
        vars(copy).update(used)
        return copy

    scope = {
        name: copy_if_module(value)
        for name, value in func.__globals__.items()
        if name in names or name in ("__name__", "__package__")
    }
    copy = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    vars(copy).update(vars(func))
    return copy


def _list_used_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that some code uses, including in its nested functions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _list_used_names(constant)
    return names


def _thaw(snapshot: bytes) -> UserFunction:
    """Unpickle a `UserFunction`. Stored pickles refer to this function by its name."""
    return UserFunction(pickle.loads(snapshot), snapshot)


@lru_cache(maxsize=_MAX_CACHED_FUNCTIONS)
def _compile_snapshot(snapshot: bytes) -> Any:
    return compile_function(pickle.loads(snapshot))


def compile_function(func: Callable[..., Any]) -> Any:
    """Return a numba function that releases the GIL and checks its indices. It compiles on its first call."""
    logger.debug("compiling the function %s with numba", getattr(func, "__name__", type(func).__name__))
    return require("numba", "jit").njit(nogil=True, boundscheck=True)(getattr(func, "py_func", func))


def compile_errors() -> tuple[type[Exception], ...]:
    """Return what numba raises for a function that it cannot compile."""
    errors = require("numba.core.errors", "jit")
    return errors.NumbaError, errors.UnsupportedBytecodeError, TypeError
