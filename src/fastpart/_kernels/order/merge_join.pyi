from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_Keys = NDArray[np.int64] | NDArray[np.uint64] | pa.LargeBinaryArray

NO_ROW: int

class MergeJoin:
    left_row: int
    right_row: int
    needs_left: bool
    needs_right: bool
    is_left_a_slice: bool
    lacks_left_rows: bool
    lacks_right_rows: bool
    def __init__(
        self, *, keeps_unmatched_left: bool, keeps_unmatched_right: bool, only_filters: bool
    ) -> None: ...
    def restart_left(self) -> None: ...
    def restart_right(self) -> None: ...
    def next_pairs(
        self,
        left_keys: _Keys,
        right_keys: _Keys,
        left_is_null: NDArray[Any] | None,
        max_pairs: int,
        *,
        is_left_at_end: bool,
        is_right_at_end: bool,
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
