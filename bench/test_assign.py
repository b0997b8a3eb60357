"""Assigning keys

Ten million keys go to 200 partitions, or among the given bounds, and both sides allocate their output. Spark's
classes run in a warm, bare JVM loop over primitive arrays, with none of a job's other costs. Spark's remainder
branches on the hash's sign, so its SQL hash is also shown with a better one. NumPy gets its second
thread by taking half of the rows on each.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fastpart as fp
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys, string_keys
from fastpart.bench.timing import best_within, wake_cores
from tests.oracle.session import spark_jars

HERE = Path(__file__).parent
SECONDS_A_ROUND = 0.4


@pytest.fixture(scope="module", params=[1, 2])
def threads(request):
    fp.set_num_threads(request.param)
    yield request.param
    fp.set_num_threads(None)


@pytest.fixture
def run(race, quick, threads):
    """Race a contender that repeats its work for the seconds that it is given, and keeps its own best time."""

    def run(case, contender, repeat, goal=None):
        case = f"{case}, {threads} thread{'s' * (threads > 1)}"
        work = partial(repeat, 0 if quick else SECONDS_A_ROUND)
        setup = None if quick else partial(wake_cores, threads)
        return race(case, contender, work, goal=goal, setup=setup, rounds=3, warmup=0, self_timed=True)

    return run


def in_process(function, *arguments):
    return partial(best_within, work=partial(function, *arguments))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, scaled):
    """The keys as files, for the peers that run in other processes."""
    folder = tmp_path_factory.mktemp("assign")
    _, offsets, text = string_keys(scaled(ROWS)).buffers()
    for name, data in [("keys", int64_keys(scaled(ROWS))), ("offsets", offsets), ("text", text)]:
        (folder / name).write_bytes(data)
    yield folder
    for file in folder.iterdir():
        file.unlink()


@contextmanager
def peer_process(command, folder, **environment):
    """Yield a function that sends one request, and returns the ids and the best time by the peer's own clock."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=HERE.parent, env=os.environ | environment, **pipes) as process:

        def ask(*request):
            print(*request, file=process.stdin, flush=True)
            seconds = float(process.stdout.readline())
            return np.fromfile(folder / "ids", np.int32), seconds

        yield ask


@pytest.fixture(scope="module")
def jvm(folder, scaled, quick):
    # A heap that is already paged in, and the collector with the cheapest allocation.
    heap = [] if quick else ["-Xms2g", "-Xmx2g", "-XX:+AlwaysPreTouch", "-XX:+UseParallelGC"]
    program = [HERE / "SparkLoops.java", folder, str(scaled(ROWS)), str(PARTITIONS)]
    with peer_process(["java", *heap, "-cp", spark_jars(), *program], folder) as ask:
        yield ask


@pytest.fixture(scope="module")
def polars(folder, threads):
    command = [sys.executable, "-m", "bench.polars_search", folder]
    with peer_process(command, folder, POLARS_MAX_THREADS=str(threads)) as ask:
        yield ask


HASHES = {
    "hash-code": ("hashCode of int64", fp.HashPartitioner, int64_keys, "Spark's HashPartitioner", 3),
    "sql-int64": ("SQL hash of int64", fp.SqlHashPartitioner, int64_keys, "Spark's Murmur3_x86_32", 2.5),
    "sql-string": (
        "SQL hash of 4 to 32 byte strings",
        fp.SqlHashPartitioner,
        string_keys,
        "Spark's Murmur3_x86_32",
        2,
    ),
}


@pytest.mark.parametrize(
    ("loop", "contender"),
    [(loop, side) for loop in HASHES for side in ["fastpart", "spark", "tuned"][: 3 if "sql" in loop else 2]],
)
def test_hash(run, scaled, jvm, threads, loop, contender):
    case, partitioner_class, make_keys, peer, goal = HASHES[loop]
    partitioner, keys = partitioner_class(PARTITIONS), make_keys(scaled(ROWS))
    if contender == "tuned":
        loop, peer, goal = f"{loop}-tuned", "the same with a branch-free remainder", None
    if contender == "fastpart":
        ids = run(case, "fastpart", in_process(partitioner.assign, keys))
        expected, _ = jvm(loop, threads, 0)
    else:
        ids = run(case, peer, partial(jvm, loop, threads), goal)
        expected = partitioner.assign(keys)
    np.testing.assert_array_equal(ids, expected)


@pytest.mark.parametrize("ours", [True, False], ids=["fastpart", "polars"])
@pytest.mark.parametrize("count", [127, 1023, 50_000])
def test_range(run, scaled, folder, polars, count, ours):
    case = f"range of int64, {count:,} bounds"
    keys, bounds = int64_keys(scaled(ROWS)), np.sort(int64_keys(count, seed=1))
    bounds.tofile(folder / f"bounds-{count}")
    partitioner = fp.RangePartitioner(bounds)
    if ours:
        ids = run(case, "fastpart", in_process(partitioner.assign, keys))
        expected, _ = polars(count, 0)
    else:
        ids = run(case, "Polars search_sorted", partial(polars, count), goal=3)
        expected = partitioner.assign(keys)
    np.testing.assert_array_equal(ids, expected)


@pytest.mark.parametrize("ours", [True, False], ids=["fastpart", "numpy"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_grid(run, scaled, threads, dtype, ours):
    case = f"grid of {dtype} cells"
    partitioner = fp.GridPartitioner(100_000, 70_000, 5000, 7000)
    random = np.random.default_rng(0)
    i, j = (random.integers(size, size=scaled(ROWS), dtype=dtype) for size in (100_000, 70_000))

    def expression(i, j):
        return i // 5000 + j // 7000 * 20

    if ours:
        ids = run(case, "fastpart", in_process(partitioner.assign, i, j))
    else:
        with ThreadPoolExecutor(threads) as pool:
            shares = np.array_split(i, threads), np.array_split(j, threads)
            work = in_process(lambda: [*pool.map(expression, *shares)])
            ids = np.concatenate(run(case, "NumPy expression", work, goal=4))
    np.testing.assert_array_equal(ids, expression(i, j) if ours else partitioner.assign(i, j))
