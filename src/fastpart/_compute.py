"""``pyarrow.compute``, imported on first use. The import is a tenth of a command's start-up, and some never need it."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    from pyarrow import compute

    return globals().setdefault(name, getattr(compute, name))
