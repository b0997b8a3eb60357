"""The memory limit on 32 threads

Each case is a process of its own, on TPC-H's lineitem under a limit of 256 MB. The times are CPU times, and the notes give the peak memory.
The goals on 32 threads are at most 1.5 times the CPU time of 2 threads, and a peak of 480 MiB, of which the idle process takes about 130.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from bench.many_threads_run import NUM_BUCKETS
from bench.real_tables import table_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MAX_PEAK_MIB = 480
CASES = {
    "write": "write lineitem into 48 buckets by l_suppkey",
    "join": "shuffle and join lineitem and orders, and write the result",
    "sum_by_key": "sum lineitem by l_orderkey",
    "compact": "compact four appends of lineitem",
    "upsert": "upsert a tenth of lineitem",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, quick):
    """Return a folder with lineitem and orders, lineitem as a table of four appends, and a feed of a tenth of it."""
    folder = tmp_path_factory.mktemp("many_threads")
    table_file("orders", folder, quick)
    lineitem = pq.read_table(table_file("lineitem", folder, quick))
    step = len(lineitem) // 4 + 1
    for start in range(0, len(lineitem), step):
        rows = lineitem.slice(start, step)
        fp.write_buckets(rows, folder / "table", "l_orderkey", NUM_BUCKETS, "l_orderkey", mode="append")
    feed = pq.read_table(folder / "table").take(np.arange(0, len(lineitem), 10))
    pq.write_table(feed, folder / "feed.parquet")
    answers = dict.fromkeys(["write", "join"], len(lineitem)) | {"compact": NUM_BUCKETS, "upsert": len(feed)}
    yield folder, answers | {"sum_by_key": pc.count_distinct(lineitem["l_orderkey"]).as_py()}
    shutil.rmtree(folder)


@pytest.mark.parametrize(("contender", "threads"), [("fastpart", 32), ("on 2 threads", 2)])
@pytest.mark.parametrize("job", CASES)
def test_cpu_and_peak(race, quick, inputs, tmp_path, job, contender, threads):
    if quick and contender != "fastpart":
        pytest.skip("each case starts a process")
    folder, answers = inputs
    if job in ("compact", "upsert"):
        shutil.copytree(folder / "table", tmp_path / "out")
    source = folder / ("feed.parquet" if job == "upsert" else "lineitem.parquet")
    script = Path(__file__).with_name("many_threads_run.py")
    arguments = [job, str(threads), "256MB", source, folder / "orders.parquet", tmp_path / "out"]

    def run():
        result = json.loads(subprocess.check_output([sys.executable, "-P", script, *arguments]))
        return result, result["cpu"]

    goal = None if contender == "fastpart" else 1 / 1.5
    case = f"32 threads in 256 MB: {CASES[job]}"
    result = race(case, contender, run, goal=goal, rounds=1, warmup=0, self_timed=True)
    race.note(f"{result['peak_mib']:,} MiB")
    shutil.rmtree(tmp_path)
    assert result["answer"] == answers[job] and result["peak_mib"] <= MAX_PEAK_MIB
