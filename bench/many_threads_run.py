"""Runs one job in a process of its own, and prints its answer, its time, its CPU time and its peak memory as JSON."""

import json
import re
import sys
import time
from pathlib import Path

import pyarrow as pa

import fastpart as fp

NUM_BUCKETS = 48


def write(lineitem, orders, folder, limit):
    return fp.write_buckets(lineitem, folder, "l_suppkey", NUM_BUCKETS, memory_limit=limit).num_rows


def join(lineitem, orders, folder, limit):
    joined = fp.Dataset.read(lineitem).join(
        fp.Dataset.read(orders), "l_orderkey", NUM_BUCKETS, right_by="o_orderkey"
    )
    return joined.write(folder, memory_limit=limit)


def sum_by_key(lineitem, orders, folder, limit):
    sums = fp.Dataset.read(lineitem).combine_by_key(
        "l_orderkey", {"l_quantity": "sum", "l_extendedprice": "sum"}, NUM_BUCKETS
    )
    return sums.write(folder, memory_limit=limit)


def compact(lineitem, orders, folder, limit):
    return fp.compact(folder, memory_limit=limit).files_after


def upsert(lineitem, orders, folder, limit):
    return fp.upsert(lineitem, folder, on=["l_orderkey", "l_linenumber"], memory_limit=limit).updated


JOBS = {job.__name__: job for job in (write, join, sum_by_key, compact, upsert)}


def main(job, threads, limit, lineitem, orders, folder):
    fp.set_num_threads(int(threads))
    pa.set_cpu_count(int(threads))  # As on a machine with that many cores.
    pa.array([0])  # It imports pandas, as most users' programs have, so that counts towards the peak.
    began, cpu_before = time.perf_counter(), time.process_time()
    answer = JOBS[job](lineitem, orders, folder, None if limit == "none" else limit)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps({"answer": answer, "seconds": seconds, "cpu": cpu_seconds, "peak_mib": peak_kib >> 10}))


if __name__ == "__main__":
    main(*sys.argv[1:])
