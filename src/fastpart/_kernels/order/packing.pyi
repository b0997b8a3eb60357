from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Words = NDArray[np.uint64]

def pack_column(packed: _Words, used: int, values: NDArray[Any], nulls: _Bytes | None) -> int: ...
def strings_to_integers(offsets: NDArray[np.int32], text: _Bytes, words: NDArray[np.int64]) -> bool: ...
