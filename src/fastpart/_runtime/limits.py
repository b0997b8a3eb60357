"""How many CPUs and how much memory this process may use: the machine's, or less in a container or a Dask worker."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal


def count_usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _read_own_cpu_quota() or count, _count_worker_threads() or count)


def default_memory_limit() -> int:
    """Return half of the machine's memory, or half of the container's if that is less."""
    return _read_usable_memory(int(time.monotonic())) // 2


@cache
def _read_own_cpu_quota() -> int | None:
    return read_cpu_quota(Path("/"))


@lru_cache(maxsize=1)
def _read_usable_memory(_second: int) -> int:
    """The limit can change, but reading it costs as much as a small shuffle. So an answer is kept for a second."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(machine, read_memory_limit(Path("/")) or machine)


def read_cpu_quota(root: Path) -> int | None:
    """Return the tightest CPU quota of this process's cgroup and those above it, rounded up."""
    quotas = []
    for folder in _list_cgroup_folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2, and -1 in version 1.
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if allowed > 0:
                    quotas.append(math.ceil(allowed / period))
    return min(quotas, default=None)


def read_memory_limit(root: Path) -> int | None:
    """Return the tightest memory limit of this process's cgroup and those above it, in bytes."""
    limits = []
    for folder in _list_cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # No limit is "max" in version 2.
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _list_cgroup_folders(root: Path, controller: Literal["cpu", "memory"]) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of those above it, in cgroup versions 1 and 2.

    Some may not exist, since a container sees its own cgroup at the top of the mount.
    """
    version_2_mount = root / "sys/fs/cgroup"
    version_1_mount = version_2_mount / controller
    yield from (version_2_mount, version_1_mount)
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = version_1_mount if controllers else version_2_mount
            cgroup = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (cgroup, *cgroup.parents))


def _count_worker_threads() -> int | None:
    """Within a Dask task, return the threads that its worker was given."""
    state = getattr(sys.modules.get("distributed.worker"), "thread_state", None)
    worker = getattr(state, "execution_state", {}).get("worker")
    return None if worker is None else worker.state.nthreads
