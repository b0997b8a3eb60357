import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

_Bytes = NDArray[np.uint8]

SUM_BYTES: int

def group_rows(
    keys: NDArray[np.uint64] | pa.LargeBinaryArray, bounds: ArrayLike, expected: int = 0
) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
def group_runs(
    keys: NDArray[np.uint64] | pa.LargeBinaryArray,
) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
def sum_integers(
    items: _Bytes, are_wide: bool, valid: _Bytes | None, groups: NDArray[np.int32], out: _Bytes
) -> None: ...
def narrow_sums(sums: _Bytes, out: NDArray[np.int64] | None) -> bool: ...
def sum_floats(
    items: _Bytes, are_sums: bool, valid: _Bytes | None, groups: NDArray[np.int32], out: _Bytes
) -> None: ...
def round_sums(sums: _Bytes) -> tuple[NDArray[np.float64], NDArray[np.int64]]: ...
