from typing import Any

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Words = NDArray[np.uint64]

def append_numbers(packed: _Words, used: int, values: NDArray[Any], nulls: _Bytes | None) -> int: ...
def text_words(offsets: NDArray[np.int32], text: _Bytes, words: NDArray[np.int64]) -> bool: ...
