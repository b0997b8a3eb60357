from contextlib import contextmanager

from distributed import Client, LocalCluster


@contextmanager
def two_workers(folder):
    """Yield a client of two worker processes on loopback, with one thread each and no dashboard."""
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(folder),
        silence_logs="CRITICAL",
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client
