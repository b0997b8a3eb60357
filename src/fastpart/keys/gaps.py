"""Notices integers that pandas turned into floats because some were missing: 1.0 does not hash as 1 does."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.errors import RefusedKeyError
from fastpart.keys.buffers import null_mask, to_numbers
from fastpart.keys.types import is_list

_FLOATS_AT_A_TIME = 1 << 14


def refuse_former_integers(values: Any, name: str | int | None) -> None:
    """Raise for a pandas column, or the lists or tuples in one, of whole floats with gaps."""
    if (row := _first_gap(values)) is not None:
        raise RefusedKeyError(
            name,
            row,
            "a gap among whole numbers suggests that pandas made floats of integers, which land elsewhere; "
            "say which they are with types=, such as 'int', 'bigint' or 'double'",
        )


def _first_gap(values: Any) -> int | None:
    if isinstance(values, np.ndarray):
        return _first_gap_in_floats(values) if values.dtype.kind == "f" and len(values) else None
    if not isinstance(values, pa.Array):
        return None
    if pa.types.is_struct(values.type):
        return min((row for row in map(_first_gap, values.flatten()) if row is not None), default=None)
    if is_list(values.type) and (element := _first_gap(values.flatten())) is not None:
        return int(np.searchsorted(to_numbers(values.offsets), element, side="right")) - 1
    if pa.types.is_floating(values.type) and (mask := null_mask(values)) is not None:
        return _first_gap_in_floats(np.where(mask, np.nan, to_numbers(values)))
    return None


def _first_gap_in_floats(values: NDArray[Any]) -> int | None:
    for start in range(0, len(values), _FLOATS_AT_A_TIME):
        some = values[start : start + _FLOATS_AT_A_TIME]
        if (np.floor(some) < some).any() or np.isinf(some).any():
            return None
        if start == 0 and not np.isnan(values.min()):
            return None
    gaps = np.isnan(values)
    return None if gaps.all() else int(gaps.argmax())
