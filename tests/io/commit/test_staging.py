"""Staged files are synced in bursts, but none is left out, and no failure is lost."""

import errno
import os
import threading

import pytest

from fastpart.io.commit import staging
from fastpart.io.storage.location import locate

COUNT = 101


@pytest.fixture
def area(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SYNC_BURST_INTERVAL_SECONDS", 3600)
    return staging.StagingArea(locate(str(tmp_path)), 1 << 20)


def inodes(folder):
    return sorted(each.stat().st_ino for each in folder.iterdir())


@pytest.fixture(autouse=True)
def syncs_by_fsync(monkeypatch):
    monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)


@pytest.mark.parametrize("count", [1, 2, COUNT])
def test_each_file_is_synced_once_by_the_end_of_the_wait(area, tmp_path, monkeypatch, count):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    for number in range(count):
        area.put(str(number), b"data")
    area.wait()
    assert len(synced) == count and sorted(synced) == inodes(tmp_path)


def test_failed_syncs_are_raised_and_leave_no_file_open(area, tmp_path, monkeypatch):
    tried = []

    def fail(descriptor):
        tried.append(os.fstat(descriptor).st_ino)
        raise OSError(errno.EIO, "the disk is broken")

    monkeypatch.setattr(os, "fsync", fail)
    for number in range(10):
        area.put(str(number), b"data")
    with pytest.raises(OSError, match="the disk is broken"):
        area.wait()
    assert sorted(tried) == inodes(tmp_path)  # The step that syncs a file also closes it.


def test_a_slow_disk_is_given_many_syncs_at_once(area, monkeypatch):
    waiting, enough_are_waiting = [], threading.Event()

    def wait_for_others(descriptor):
        waiting.append(descriptor)
        if len(waiting) >= 16:
            enough_are_waiting.set()
        assert enough_are_waiting.wait(60)

    monkeypatch.setattr(os, "fsync", wait_for_others)
    for number in range(COUNT):
        area.put(str(number), b"data")
    area.wait()
    assert len(waiting) == COUNT
