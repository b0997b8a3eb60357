import os

import pytest

from fastpart._runtime.limits import default_memory_limit, read_cpu_quota, read_memory_limit


def make_cgroups(root, membership, files):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "4096"}, 4096),
        ("5:cpu:/\n4:memory:/hidden/from/us", {"memory/memory.limit_in_bytes": "4096"}, 4096),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_a_containers_memory_limit_is_read(tmp_path, membership, files, limit):
    assert read_memory_limit(make_cgroups(tmp_path, membership, files)) == limit


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota_is_read(tmp_path, membership, files, cpus):
    assert read_cpu_quota(make_cgroups(tmp_path, membership, files)) == cpus


def test_the_default_limit_leaves_half_of_the_machine():
    assert 0 < default_memory_limit() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
