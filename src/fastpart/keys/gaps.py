"""Notices integers that pandas turned into floats because some were missing: 1.0 does not hash as 1 does."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.errors import RefusedKeyError
from fastpart.keys.buffers import null_mask, to_numbers
from fastpart.keys.types import is_list

_BATCH_ROWS = 1 << 14  # Most real floats show a fraction in the first batch, which ends the search.


def refuse_former_integers(values: Any, name: str | int | None) -> None:
    """Raise for a pandas column, or the lists or tuples in one, if its floats are all whole and some are missing."""
    if (row := _find_first_missing(values)) is not None:
        raise RefusedKeyError(
            name,
            row,
            "a gap among whole numbers suggests that pandas made floats of integers, which land elsewhere; "
            "say which they are with types=, such as 'int', 'bigint' or 'double'",
        )


def _find_first_missing(values: Any) -> int | None:
    """Return the first row that has a missing value among whole floats, or None."""
    if isinstance(values, np.ndarray):
        return _find_first_nan(values) if values.dtype.kind == "f" and len(values) else None
    if not isinstance(values, pa.Array):
        return None
    if pa.types.is_struct(values.type):
        rows = [_find_first_missing(field) for field in values.flatten()]
        return min((row for row in rows if row is not None), default=None)
    if is_list(values.type) and (element := _find_first_missing(values.flatten())) is not None:
        return int(np.searchsorted(to_numbers(values.offsets), element, side="right")) - 1
    if pa.types.is_floating(values.type) and (mask := null_mask(values)) is not None:
        return _find_first_nan(np.where(mask, np.nan, to_numbers(values)))
    return None


def _find_first_nan(values: NDArray[Any]) -> int | None:
    for start in range(0, len(values), _BATCH_ROWS):
        batch = values[start : start + _BATCH_ROWS]
        if (np.floor(batch) < batch).any() or np.isinf(batch).any():
            return None
        if start == 0 and not np.isnan(values.min()):  # The minimum is NaN if any value is.
            return None
    is_missing = np.isnan(values)
    return None if is_missing.all() else int(is_missing.argmax())
