"""The memory limit on awkward inputs

Each case is a process of its own on two threads, under a limit of 128 MB. The goals are a peak of 400 MiB, of which
the idle process takes about 130, and at most three times the time with no limit.
"""

import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastpart.bench.keys import string_keys

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT = """
import re, time, fastpart as fp, pyarrow as pa, pyarrow.parquet as pq
fp.set_num_threads(2)
pa.array([0])
limit, began = {limit!r}, time.perf_counter()
rows = {job}
print(rows, time.perf_counter() - began, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
JOBS = {
    "write_buckets": "fp.write_buckets('in.parquet', 'out', 'id', 16, 'id', memory_limit=limit).num_rows",
    "skew": "fp.skew('in.parquet', 16, 'id', memory_limit=limit).sizes.sum()",
    "skew by them": "fp.skew('in.parquet', 16, 's', memory_limit=limit).sizes.sum()",
    "a full join": "fp.Dataset.from_table({'id': [None, 1]}).join(fp.Dataset.read('in.parquet'), 'id', 4, how='full')"
    ".write('out', memory_limit=limit) - 2",
}


def late_repeats(scale):
    codes = (np.arange(200_000 // scale) >= 1000).astype(np.int32)
    return {"id": np.arange(len(codes)), "s": pa.DictionaryArray.from_arrays(codes, ["", "x" * 8000])}, {}


def late_distinct(scale):
    short, long = pa.repeat("", 500_000 // scale), string_keys(8000 // scale, 100_000, 100_000)
    return {"id": np.arange(len(short) + len(long)), "s": pa.chunked_array([short, long])}, {
        "write_batch_size": 16
    }


def huge_strings(scale):
    return {"id": np.arange(800 // scale), "s": string_keys(800 // scale, 2**20, 2**20)}, {
        "write_batch_size": 1
    }


def wide(scale):
    random, rows = np.random.default_rng(0), 20_000 // scale
    return {"id": np.arange(rows)} | {f"c{at}": random.random(rows) for at in range(1000)}, {
        "row_group_size": 10_000
    }


def null_keys(scale):
    return {"id": pa.nulls(10_000_000 // scale, pa.int64()), "a": np.arange(10_000_000 // scale)}, {}


INPUTS = {
    "long repeated values that come late": (late_repeats, ["write_buckets", "skew", "skew by them"]),
    "long distinct values that come late": (late_distinct, ["write_buckets", "skew"]),
    "1 MB strings": (huge_strings, ["write_buckets", "skew", "skew by them"]),
    "1,000 columns": (wide, ["write_buckets", "skew"]),
    "null keys": (null_keys, ["a full join"]),
}


@pytest.mark.parametrize("contender", ["fastpart", "with no limit"])
@pytest.mark.parametrize(
    ("shape", "job"), [(shape, job) for shape, (_, jobs) in INPUTS.items() for job in jobs]
)
def test_peak(race, quick, tmp_path, shape, job, contender):
    if quick and (contender != "fastpart" or job.startswith("skew")):
        pytest.skip("each case starts a process")
    columns, options = INPUTS[shape][0](100 if quick else 1)
    pq.write_table(pa.table(columns), tmp_path / "in.parquet", store_schema=False, **options)

    def run():
        script = SCRIPT.format(limit="128MB" if contender == "fastpart" else None, job=JOBS[job])
        rows, seconds, peak = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()
        return (int(rows), int(peak) >> 10), float(seconds)

    goal = None if contender == "fastpart" else 1 / 3
    rows, peak = race(f"{shape}: {job}", contender, run, goal=goal, rounds=1, warmup=0, self_timed=True)
    race.note(f"peak {peak:,} MiB")
    shutil.rmtree(tmp_path)
    assert rows == len(columns["id"]) and (contender != "fastpart" or peak <= 400)
