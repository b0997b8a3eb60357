"""How many CPUs this process may keep busy."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _own_quota() or count, _worker_threads() or count)


@cache
def _own_quota() -> int | None:
    return quota("/proc/self/cgroup", "/sys/fs/cgroup")


def quota(groups: str, root: str) -> int | None:
    """Return the tightest CPU quota of this process's control group and those above it, rounded up."""
    folders = [Path(root), Path(root, "cpu")]
    with suppress(OSError):
        for line in Path(groups).read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [Path(root, "cpu" * bool(controllers), each) for each in (own, *own.parents)]
    found = []
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                found += [math.ceil(allowed / period)] * (allowed > 0)
    return min(found, default=None)


def _worker_threads() -> int | None:
    """Within a Dask task, return the threads that its worker was given."""
    state = getattr(sys.modules.get("distributed.worker"), "thread_state", None)
    worker = getattr(state, "execution_state", {}).get("worker")
    return None if worker is None else worker.state.nthreads
