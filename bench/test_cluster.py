"""On a Dask cluster with less memory than the data

TPC-H's lineitem at scale 5 takes about 6 GB in memory. Each job runs once, on two new worker processes of 1 GB and one thread
each. It must end within 110 s, with no worker restarted. dask.dataframe gets the same workers, and 90 s.
"""

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from time import perf_counter

import dask.dataframe as dd
import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from distributed import KilledWorker

import fastpart as fp
from tests.lineage.clusters import two_workers
from tests.oracle.datasets import write_tpch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BUCKETS = 64
WORKER_MEMORY = "1GB"
MAX_SECONDS = 110
MAX_PEER_SECONDS = 90
WRITE, JOIN = f"lineitem into {BUCKETS} buckets", "lineitem joined with orders, to Parquet"
# Each job's rows as a query of its inputs, and some columns of each input to compare.
EXPECTED = {
    WRITE: ("'{0}/lineitem.parquet'", "l_orderkey, l_linenumber, l_comment"),
    JOIN: (
        "'{0}/lineitem.parquet' JOIN '{0}/orders.parquet' ON l_orderkey = o_orderkey",
        "l_orderkey, l_linenumber, l_comment, o_custkey",
    ),
}


def run_fastpart(job, client, tables, output):
    if job == WRITE:
        fp.write_buckets(tables / "lineitem.parquet", output, "l_orderkey", BUCKETS, engine=client)
    else:
        lineitem, orders = (fp.Dataset.read(tables / f"{name}.parquet") for name in ("lineitem", "orders"))
        lineitem.join(orders, "l_orderkey", right_by="o_orderkey").write(output, client)


def to_pandas_type(arrow_type):
    """pandas cannot move the rows of a string view."""
    return pd.ArrowDtype(pa.string() if arrow_type == pa.string_view() else arrow_type)


def run_dask_dataframe(job, client, tables, output):
    # With its default partitions, and decimals as Python objects, it would need far more memory.
    lineitem, orders = (
        dd.read_parquet(
            tables / f"{name}.parquet", blocksize="16MiB", arrow_to_pandas={"types_mapper": to_pandas_type}
        )
        for name in ("lineitem", "orders")
    )
    if job == WRITE:
        rows = lineitem.shuffle("l_orderkey", npartitions=BUCKETS, shuffle_method="p2p")
    else:
        rows = lineitem.merge(orders, left_on="l_orderkey", right_on="o_orderkey", shuffle_method="p2p")
    client.compute(rows.to_parquet(output, write_index=False, compute=False)).result(MAX_PEER_SECONDS)


def read_peak_mib():
    """`resource` would count the memory of the process that started the worker."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


def summarize(rows, columns):
    return duckdb.sql(f"SELECT count(*), sum(hash({columns})) FROM {rows}").fetchall()


@pytest.fixture(scope="module")
def tables(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("tpch")
    write_tpch(folder, 0.005 if quick else 5, "lineitem,orders")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def measure(tables, tmp_path_factory):
    """Return a function that runs a job on new workers and checks its rows. It gives the seconds, the peak and the restarts."""

    def run(work, job):
        folder = tmp_path_factory.mktemp("cluster")
        try:
            with two_workers(folder / "workers", WORKER_MEMORY) as client:
                processes, began = set(client.run(os.getpid).values()), perf_counter()
                work(job, client, tables, folder / "out")
                seconds = perf_counter() - began
                peak = max(client.run(read_peak_mib).values())
                restarts = len(processes - set(client.run(os.getpid).values()))
            rows, columns = EXPECTED[job]
            assert summarize(f"'{folder}/out/*.parquet'", columns) == summarize(rows.format(tables), columns)
            if work is run_fastpart and job == WRITE:
                assert not fp.verify_buckets(folder / "out").problems
            return seconds, peak, restarts
        finally:
            shutil.rmtree(folder)

    return run


@pytest.fixture(scope="module")
def measure_peer(measure, quick):
    """Return a function that gives dask.dataframe's seconds for a job, or None, and a remark."""

    @cache
    def run(job):
        if quick:
            return None, "dask.dataframe was not run"
        try:
            seconds, peak, _ = measure(run_dask_dataframe, job)
        except TimeoutError:
            return None, f"dask.dataframe did not end within {MAX_PEER_SECONDS} s"
        except (KilledWorker, MemoryError):
            return None, "dask.dataframe ran out of memory"
        return seconds, f"dask.dataframe took {seconds:.0f} s, and peaked at {peak:,} MiB"

    return run


def name_case(job):
    return f"At scale 5, {job}, on Dask workers"


@pytest.mark.parametrize("job", [WRITE, JOIN])
def test_fastpart(race, measure, measure_peer, job):
    def run():
        outcome = measure(run_fastpart, job)
        return outcome, outcome[0]

    seconds, peak, restarts = race(name_case(job), "fastpart", run, rounds=1, warmup=0, self_timed=True)
    peer_seconds, remark = measure_peer(job)
    race.note(f"{seconds:.0f} s on two workers of 1 GB, which peaked at {peak:,} MiB; {remark}")
    assert not restarts and seconds <= min(MAX_SECONDS, peer_seconds or MAX_SECONDS)


@pytest.mark.parametrize("job", [WRITE, JOIN])
def test_dask_dataframe(race, measure_peer, job):
    seconds, remark = measure_peer(job)
    if seconds is None:
        pytest.skip(remark)
    race(
        name_case(job), "dask.dataframe", lambda: (None, seconds), goal=2, rounds=1, warmup=0, self_timed=True
    )
