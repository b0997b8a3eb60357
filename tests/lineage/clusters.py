import time
from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster


@contextmanager
def two_workers(folder, memory_limit="auto"):
    """Yield a client of two worker processes on loopback, with one thread each and no dashboard."""
    # A worker that was fetching from a killed one would else try to connect for 30 seconds.
    with dask.config.set({"distributed.comm.timeouts.connect": "5s"}):
        cluster = LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
            local_directory=str(folder),
            silence_logs="CRITICAL",
        )
        with cluster, Client(cluster, set_as_default=False) as client:
            yield client


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
