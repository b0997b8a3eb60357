"""Argument checks and optional imports that every layer shares."""

import operator
import sys
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import Any

MAX_JAVA_INT = 2**31 - 1


def check_count(value: Any, name: str, *, low: int = 1, high: int = MAX_JAVA_INT) -> int:
    """Return ``value`` as a Python int, or raise if it is not a whole number in ``low..high``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = operator.index(value)
    if not low <= count <= high:
        raise ValueError(f"{name} must be between {low} and {high}, got {count}")
    return count


def check_choice(value: object, name: str, choices: Collection[object]) -> None:
    """Raise unless ``value`` is one of ``choices``, and of the same type: True is not 1."""
    is_choice = any(isinstance(value, type(choice)) and value == choice for choice in choices)
    if isinstance(value, bool) or not is_choice:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def is_a(value: object, module: str, class_name: str) -> bool:
    """Test for a class of an optional library without importing it. If it is not loaded, no value has that class."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, class_name, ()))


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"this needs {package}, which is not installed; run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in the fastpart checkout',
            name=package,
        ) from error
