"""Room for results."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_POOLED_BYTES = 1 << 16


def pooled(count: int, dtype: Any = np.uint8) -> NDArray[Any]:
    """Arrow's pool reuses the pages of freed outputs, where NumPy has the system clear new ones each time."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(pa.allocate_buffer(size), dtype) if size > _POOLED_BYTES else np.empty(count, dtype)
