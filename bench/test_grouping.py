"""Coalescing: 100,000 parents with 3 replicas on 200 hosts, into 1,000 groups, on one thread.

Spark's time is the best warm run of DefaultPartitionCoalescer alone, by the JVM's own clock.
"""

import heapq

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from tests.grouping.layouts import Layout, log_normal, named
from tests.oracle.jvm import java
from tests.oracle.spark_grouping import flatten, time_coalesce

GROUPS = 1000
# Each form of the locations, and how many times faster than Spark it should be.
FORMS = {
    "lists of names": (named, 8),
    "an array of host numbers": (np.asarray, 25),
    "an Arrow column of host numbers": (lambda matrix: pa.array(matrix.tolist()), 25),
    "an Arrow column of names": (lambda matrix: pa.array(named(matrix)), 25),
}


@pytest.fixture(scope="module")
def matrix(scaled):
    return Layout().matrix(scaled(100_000))


@pytest.fixture(scope="module")
def spark_run(spark, matrix, quick):
    with java("Coalesce", spark=spark) as jvm:
        return time_coalesce(jvm, {"": (named(matrix), GROUPS, 0.1)}, rounds=1 if quick else 30)[""]


@pytest.mark.parametrize("contender", ["fastpart", "Spark"])
@pytest.mark.parametrize("form", FORMS)
def test_coalesce(race, matrix, spark_run, form, contender):
    convert, goal = FORMS[form]
    case, locations = f"coalesce from {form}", convert(matrix)
    if contender == "Spark":
        race(case, contender, lambda: spark_run, goal=goal, rounds=1, self_timed=True)
        plan = fp.coalesce(locations, GROUPS)
    else:
        plan = race(case, contender, lambda: fp.coalesce(locations, GROUPS), rounds=30)
    assert flatten(plan) == spark_run[0]


def largest_first_with_heapq(sizes, count):
    heap, assignment = [(0, group) for group in range(count)], [0] * len(sizes)
    for parent in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        load, assignment[parent] = heap[0]
        heapq.heapreplace(heap, (load + sizes[parent], assignment[parent]))
    return assignment


@pytest.mark.parametrize("contender", ["fastpart", "with locations", "keep_order", "a heapq loop"])
@pytest.mark.parametrize("parents", [100_000, 1_000_000])
def test_balance(race, scaled, parents, contender):
    sizes = log_normal(scaled(parents))
    count, as_list, matrix = len(sizes) // 100, sizes.tolist(), Layout().matrix(len(sizes))
    work = {
        "fastpart": lambda: fp.balance(sizes, count).assignment,
        "with locations": lambda: fp.balance(sizes, count, matrix).assignment,
        "keep_order": lambda: fp.balance(sizes, count, keep_order=True).assignment,
        "a heapq loop": lambda: largest_first_with_heapq(as_list, count),
    }[contender]
    largest = np.bincount(
        race(f"balance {parents:,} log-normal sizes", contender, work, rounds=3), sizes
    ).max()
    mean = sizes.sum() / count
    assert largest <= (mean + sizes.max() if contender == "keep_order" else 1.05 * max(mean, sizes.max()))


@pytest.mark.parametrize("contender", ["fastpart", "NumPy"])
def test_round_robin(race, scaled, contender):
    rows = scaled(10_000_000)
    work = {
        "fastpart": lambda: fp.round_robin(rows, 200),
        "NumPy": lambda: np.arange(29, rows + 29, dtype=np.int32) % 200,
    }[contender]
    ids = race("round_robin of 10 million rows", contender, work)
    np.testing.assert_array_equal(ids, (np.arange(rows) + 29) % 200)
