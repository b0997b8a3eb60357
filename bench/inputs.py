"""Seeded keys of the less common kinds: UUIDs, URLs, words and decimals."""

from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpart.bench.keys import string_keys


def drawn(values, rows, seed=0):
    """Return ``rows`` random picks among ``values``, so that keys repeat."""
    return values.take(np.random.default_rng(seed).integers(len(values), size=rows))


def uuids(count):
    random = np.random.default_rng(0)
    return pa.array([str(UUID(bytes=random.bytes(16), version=4)) for _ in range(count)])


def urls(count):
    """Return URLs of 200 bytes, which first differ after 35."""
    site = "https://shop.example.com/catalogue/"
    query = "?utm_source=newsletter&utm_medium=email&session="
    page, session = string_keys(count, 20, 20, seed=1), string_keys(count, 97, 97, seed=2)
    return pc.binary_join_element_wise(site, page, query, session, "")


def words(count, first, last):
    """Return strings of 2 to 12 characters whose code points lie from ``first`` to ``last``."""
    random = np.random.default_rng(0)
    points = random.integers(first, last + 1, (count, 12), dtype=np.uint32)
    points[np.arange(12) >= random.integers(2, 13, (count, 1))] = 0
    return pa.array(points.view("U12").ravel().tolist())


def decimals(count, precision):
    """Return decimals with two places, of up to ``precision`` digits."""
    random = np.random.default_rng(0)
    low_digits = min(precision, 18)
    halves = np.empty((count, 2), np.int64)
    halves[:, 0] = random.integers(-(10**low_digits) + 1, 10**low_digits, count)
    reach = 10**precision >> 64
    halves[:, 1] = random.integers(-reach, reach, count) if reach else halves[:, 0] >> 63
    return pa.Array.from_buffers(pa.decimal128(precision, 2), count, [None, pa.py_buffer(halves)])
