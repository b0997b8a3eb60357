"""Checks the sizes and numbers that the planners take."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._sizes import parse_size

# Far above any real job, and low enough that a slip such as a byte count is refused before it fills memory.
MAX_PARENTS = 100_000_000
# Leaves room to add two sums in 64 bits.
MAX_TOTAL_SIZE = 2**62


def read_sizes(sizes: Any, *, allow_rows: bool = False) -> NDArray[Any]:
    """Return a new int64 or float64 array of sizes; with ``allow_rows``, the sum of several rows of them."""
    if np.ma.is_masked(sizes):
        sizes = sizes.astype(np.float64).filled(np.nan)
    try:
        array = np.asarray(list(sizes) if isinstance(sizes, Iterator) else sizes)
        if array.dtype == object and array.ndim and not any(isinstance(size, str) for size in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"sizes must be one number for each parent: {error}") from None
    if array.ndim != 1 and not (allow_rows and array.ndim == 2):
        got = f"shape {array.shape}" if array.ndim else type(sizes).__name__
        raise TypeError(f"sizes must be a list or column with one number for each parent, got {got}")
    if array.size and array.dtype.kind not in "iuf":
        raise TypeError(f"sizes must be numbers, got {array.dtype} values such as {array.item(0)!r}")
    if not array.size:
        return np.zeros(0, np.int64)
    valid = (array >= 0) & (array < np.inf)
    if not valid.all():
        position = int(valid.argmin())
        raise ValueError(
            f"sizes must be finite and not negative, but parent {position % array.shape[-1]} has {array.item(position)}"
        )
    if float(array.max()) >= MAX_TOTAL_SIZE or array.sum(dtype=np.float64) >= MAX_TOTAL_SIZE:
        raise ValueError("sizes must add up to less than 2**62; give them in a larger unit")
    array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return array.sum(axis=0) if array.ndim == 2 else array


def read_target_size(size: Any) -> float:
    """Return a positive number in any unit, or the bytes in a text such as "128MB"."""
    if isinstance(size, str):
        return float(parse_size(size, "target_size"))
    if not 0 < _check_number(size, "target_size") < np.inf:
        raise ValueError(f"target_size must be finite and above 0, got {size!r}")
    return float(size)


def read_share(share: Any, name: str) -> float:
    """Return a number in 0..1."""
    if not 0 <= _check_number(share, name) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {share!r}")
    return float(share)


def _check_number(value: Any, name: str) -> Any:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return value
