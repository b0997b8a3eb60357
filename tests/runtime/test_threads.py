import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastpart as fp
from fastpart._runtime.threads import row_ranges, run_each

KEYS = np.arange(500_000) * 7919
SQL = fp.SqlHashPartitioner(200)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_thread_count_changes_nothing(set_threads, threads):
    set_threads(1)
    alone = SQL.assign(KEYS, KEYS[::-1])
    set_threads(threads)
    np.testing.assert_array_equal(SQL.assign(KEYS, KEYS[::-1]), alone)


def test_calls_from_many_threads(set_threads):
    set_threads(3)
    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda start: SQL.assign(KEYS[start:]), range(24)))
    for start, answer in enumerate(answers):
        np.testing.assert_array_equal(answer, answers[0][start:])


def meet_on_two_threads():
    meeting = threading.Barrier(2, timeout=20)
    return sorted(run_each(lambda _: meeting.wait(), range(2))), int(SQL.assign(KEYS).sum())


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_the_pool_works_after_a_fork(set_threads):
    set_threads(2)
    expected = meet_on_two_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(meet_on_two_threads).get(30) == expected


def test_the_first_bad_row_is_reported_whichever_thread_meets_it(set_threads):
    set_threads(4)
    ids = np.zeros(500_000, np.int64)
    ids[[260_001, 260_002, 499_999]] = 9
    with pytest.raises(ValueError, match="row 260001:"):
        fp.PartitionIdPassthrough(4).assign(ids)


def test_nested_calls_do_not_deadlock(set_threads):
    set_threads(2)
    assert run_each(lambda a: sum(run_each(lambda b: a * b, range(4))), range(4)) == [0, 6, 12, 18]


def test_a_failure_stops_new_items_and_waits_for_running_ones(set_threads):
    set_threads(2)
    began, ended = threading.Event(), []

    def work(item):
        if item == 0:
            began.wait(20)
            raise KeyError(item)
        began.set()
        time.sleep(0.05)
        ended.append(item)

    with pytest.raises(KeyError):
        run_each(work, range(1000))
    assert ended[0] == 1
    assert len(ended) < 999


@pytest.mark.parametrize("rows", [0, 199, 200, 777, 10**6])
def test_ranges_cover_every_row_once(set_threads, rows):
    set_threads(3)
    assert [row for start, stop in row_ranges(rows, 100) for row in range(start, stop)] == list(range(rows))


def test_the_thread_count_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("FASTPART_NUM_THREADS", "5")
    assert fp.get_num_threads() == 5
    for bad in ("0", "many", "-1"):
        monkeypatch.setenv("FASTPART_NUM_THREADS", bad)
        with pytest.raises(ValueError, match="FASTPART_NUM_THREADS"):
            SQL.assign(KEYS)


def test_ctrl_c_while_the_caller_waits_leaves_nothing_running(set_threads):
    set_threads(2)
    meeting, ended = threading.Barrier(2, timeout=20), []

    def work(_):
        meeting.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            ended.append(True)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            run_each(work, range(2))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert ended
