from typing import Any

import numpy as np
from numpy.typing import NDArray

def items_of(
    begins: NDArray[Any],
    stops: NDArray[Any],
    rows: NDArray[np.int64],
    valid: NDArray[np.uint8] | None,
    num_items: int,
) -> tuple[NDArray[Any], NDArray[np.int64] | None]: ...
