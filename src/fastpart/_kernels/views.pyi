from typing import Any

import numpy as np
from numpy.typing import NDArray

def spell_out(
    views: NDArray[np.uint8],
    nulls: NDArray[np.uint8] | None,
    addresses: NDArray[np.int64],
    sizes: NDArray[np.int64],
    offsets: NDArray[Any],
) -> NDArray[np.uint8] | None: ...
