"""Seeded columns of keys. Treat them as read-only, since the latest of each is cached."""

from functools import lru_cache

import numpy as np
import numpy.typing as npt
import pyarrow as pa

ROWS = 10_000_000
PARTITIONS = 200


@lru_cache(maxsize=2)
def int64_keys(rows: int, seed: int = 0) -> npt.NDArray[np.int64]:
    """Return a NumPy array drawn from the whole range of int64."""
    return np.random.default_rng(seed).integers(-(2**63), 2**63, rows, dtype=np.int64)


@lru_cache(maxsize=1)
def string_keys(rows: int, shortest: int = 4, longest: int = 32, seed: int = 0) -> pa.Array:
    """Return an Arrow array of lower-case ASCII strings whose lengths are evenly spread."""
    random = np.random.default_rng(seed)
    offsets = np.concatenate([[0], random.integers(shortest, longest + 1, rows).cumsum()])
    letters = random.integers(ord("a"), ord("z") + 1, offsets[-1], dtype=np.uint8)
    return pa.StringArray.from_buffers(
        rows, pa.array(offsets, pa.int32()).buffers()[1], pa.py_buffer(letters)
    )
