from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

def number_lists(
    parents: list[Any], as_list: Callable[[Any, int], list[Any]]
) -> tuple[NDArray[np.int64], NDArray[np.int32], list[Any]]: ...
def number_texts(offsets: NDArray[Any], data: NDArray[np.uint8]) -> tuple[NDArray[np.int32], list[str]]: ...
