"""Seeded inputs that several benchmarks share. Treat them as read-only: the latest of each is kept."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

ROWS = 10_000_000
PARTITIONS = 200


@lru_cache(maxsize=2)
def int64_keys(rows, seed=0):
    """Return a NumPy array drawn from the whole range of int64."""
    return np.random.default_rng(seed).integers(-(2**63), 2**63, rows, dtype=np.int64)


@lru_cache(maxsize=1)
def string_keys(rows, shortest=4, longest=32, seed=0):
    """Return an Arrow array of lower-case ASCII strings whose lengths are evenly spread."""
    random = np.random.default_rng(seed)
    offsets = np.concatenate([[0], random.integers(shortest, longest + 1, rows).cumsum()])
    letters = random.integers(ord("a"), ord("z") + 1, offsets[-1], dtype=np.uint8)
    return pa.StringArray.from_buffers(
        rows, pa.array(offsets, pa.int32()).buffers()[1], pa.py_buffer(letters)
    )
