"""What more cores would not speed up

py-spy samples each job while it runs on one thread, and counts the samples in which that thread holds the GIL. The
other share is the time for which only one of all the cores works, waits for the GIL and for the disk included.
"""

import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import fastpart as fp
from bench.test_jobs import BUCKETS, OURS, THEIRS, bucketed, file, joined, summed  # noqa: F401

SAMPLES_A_SECOND = 250
JOBS = {
    "write lineitem into 64 buckets": lambda source, items, orders, out: (
        fp.write_buckets(source, out, OURS[0], BUCKETS).num_rows
    ),
    "write lineitem into 64 sorted buckets": lambda source, items, orders, out: (
        fp.write_buckets(source, out, OURS[0], BUCKETS, "l_partkey").num_rows
    ),
    "join lineitem and orders": lambda source, items, orders, out: len(joined(items, orders)),
    "sum lineitem by its key": lambda source, items, orders, out: len(summed(items)),
    "look up 100 keys in lineitem": lambda source, items, orders, out: len(
        fp.open_table(items).lookup(range(1, 6_000_000, 60_000))
    ),
}


def measured(job, paths):
    return JOBS[job](*paths)


def repeat(job, seconds, *paths):
    """Run in the process that py-spy watches. Print the CPU time of the rounds that count."""
    fp.set_num_threads(1)
    JOBS[job](*paths)
    spent = 0
    while spent < float(seconds):
        shutil.rmtree(paths[-1], ignore_errors=True)
        began = time.process_time()
        measured(job, paths)
        spent += time.process_time() - began
    print("spent", spent)


@pytest.mark.parametrize("job", JOBS)
def test_serial_shares(race, file, tmp_path, quick, job):  # noqa: F811
    paths = [
        file("lineitem"),
        bucketed(file("lineitem"), OURS[0]),
        bucketed(file("orders"), THEIRS[0]),
        str(tmp_path / "out"),
    ]
    shares = []

    def work():
        began, used = time.perf_counter(), time.process_time()
        rows = measured(job, paths)
        wall, used, cores = time.perf_counter() - began, time.process_time() - used, fp.get_num_threads()
        shares.append((cores * wall - used) / max(cores - 1, 1) / used)
        return rows

    assert race(
        f"{job}, by its shares",
        "fastpart",
        work,
        rounds=2,
        setup=lambda: shutil.rmtree(paths[-1], ignore_errors=True),
    )
    shutil.rmtree(paths[-1], ignore_errors=True)
    if quick:  # A container may not let one process watch another.
        return
    spy = [
        Path(sysconfig.get_path("scripts"), "py-spy"),
        "record",
        "--gil",
        "--nonblocking",
        "-f",
        "raw",
        "-r",
        str(SAMPLES_A_SECOND),
    ]
    child = [
        sys.executable,
        "-c",
        "import sys; from bench.test_serial import repeat; repeat(*sys.argv[1:])",
        job,
        "3",
        *paths,
    ]
    printed = subprocess.run(
        [*spy, "-o", tmp_path / "stacks", "--", *child], capture_output=True, text=True
    ).stdout
    held = sum(
        int(line.split()[-1])
        for line in (tmp_path / "stacks").read_text().splitlines()
        if "measured (" in line
    )
    spent = float(printed.partition("spent")[2].split()[0])
    race.note(f"{held / SAMPLES_A_SECOND / spent:.1%} holds the GIL; {min(shares):.1%} runs alone")
    shutil.rmtree(tmp_path)
