"""Fitted ranges and the user's own function: ten million keys into 200 partitions."""

from functools import partial

import numpy as np
import pytest

import fastpart as fp
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys

both_sides = pytest.mark.parametrize("ours", [True, False], ids=["fastpart", "peer"])
SHAPES = {
    "int64": int64_keys,
    "log-normal doubles": lambda rows: np.random.default_rng(0).lognormal(size=rows),
}


@both_sides
@pytest.mark.parametrize("shape", SHAPES)
def test_fit(race, scaled, shape, ours):
    keys, case = SHAPES[shape](scaled(ROWS)), f"fit, {shape}"
    if ours:
        bounds = race(case, "fastpart", partial(fp.RangePartitioner.fit, keys, PARTITIONS)).bounds.to_numpy()
    else:
        quantiles = partial(np.quantile, keys, np.arange(1, PARTITIONS) / PARTITIONS, method="lower")
        bounds = race(case, "np.quantile", quantiles, goal=5, rounds=3)
    sizes = np.bincount(np.searchsorted(bounds, keys), minlength=PARTITIONS)
    if ours:
        race.note(f"largest partition {sizes.max() / sizes.mean():.4f} times the mean")
    assert sizes.max() <= 1.01 * sizes.mean()


def by_high_and_low_bits(key):
    return ((key >> 20) ^ (key & 1023)) % PARTITIONS


@both_sides
def test_custom(race, scaled, ours):
    keys, case = int64_keys(scaled(ROWS)), "a compiled CustomPartitioner"
    if ours:
        ids = race(
            case, "fastpart", partial(fp.CustomPartitioner(PARTITIONS, by_high_and_low_bits).assign, keys)
        )
    else:
        values = keys.tolist()
        ids = race(
            case,
            "the Python loop",
            lambda: list(map(by_high_and_low_bits, values)),
            goal=30,
            rounds=2,
            warmup=0,
        )
    np.testing.assert_array_equal(ids, by_high_and_low_bits(keys))
