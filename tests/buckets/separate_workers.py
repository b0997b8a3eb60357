"""Dask workers that each keep to a folder of their own, and that can be told to die while they write a table's file."""

import multiprocessing.forkserver
import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dask
from distributed import Status, WorkerPlugin

from fastpart.io.sink import Sink
from tests.forking import CONTEXT
from tests.lineage.clusters import two_workers, wait_until

SPILL_DIR = "scratch"  # Each worker has one in its working directory, and the client has none.
MOMENTS = ["file begun", "task done"]


class _SeparateWorker(WorkerPlugin):
    def __init__(self, orders):
        self._orders, self._has_written = orders, False

    def setup(self, worker):
        self._home = Path(worker.local_directory)
        for name in ("tmp", f"work/{SPILL_DIR}"):
            (self._home / name).mkdir(parents=True)
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._home / "tmp")
        os.chdir(self._home / "work")
        write = Sink.write

        def write_and_watch(sink, create, *arguments, **options):
            @contextmanager
            def create_and_watch(number):
                with create(number) as stream:
                    self._has_written = True
                    self._die_if_ordered("file begun")
                    yield stream

            return write(sink, create_and_watch, *arguments, **options)

        Sink.write = write_and_watch

    def transition(self, key, start, finish, **_):
        """Dask calls this before it tells the scheduler that a task is done."""
        if (start, finish) == ("executing", "memory") and self._has_written:
            self._has_written = False
            self._die_if_ordered("task done")

    def _die_if_ordered(self, moment):
        for order in sorted(self._orders.glob(f"{moment}-*"), reverse=True):
            try:
                order.unlink()
            except FileNotFoundError:  # The other worker has taken it.
                continue
            if order.name == f"{moment}-0":
                shutil.rmtree(self._home, ignore_errors=True)  # Its disk is lost with it.
                os.kill(os.getpid(), signal.SIGKILL)
            return


class SeparateWorkers:
    def __init__(self, client, orders):
        self.client, self._orders = client, orders

    @contextmanager
    def losing_one(self, moment, after=0):
        """Within the block, one worker dies at that moment, once it has passed safely ``after`` times."""
        for number in range(after + 1):
            (self._orders / f"{moment}-{number}").touch()
        try:
            yield
        finally:
            left = list(self._orders.iterdir())
            for order in left:
                order.unlink()
        assert not left, "no worker died"
        # Dask does not replace a worker that dies while it is starting, so the next may die only after this.
        self.client.wait_for_workers(2, timeout=30)
        nannies = self.client.cluster.workers.values()
        wait_until(lambda: all(nanny.process.status == Status.running for nanny in nannies))


@contextmanager
def separate_workers(folder):
    orders = folder / "orders"
    orders.mkdir()
    # A new worker is forked from a process that has done the imports, which take seconds.
    multiprocessing.forkserver.ensure_running()
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": CONTEXT.get_start_method()}),
        two_workers(folder) as client,
    ):
        client.register_plugin(_SeparateWorker(orders))
        yield SeparateWorkers(client, orders)
