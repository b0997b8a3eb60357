import threading
from functools import partial

import pytest

from fastpart._runtime.pipeline import run_ahead


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_results_come_in_order_and_few_tasks_are_drawn_ahead(threads):
    drawn = []
    tasks = (drawn.append(number) or partial(int, number) for number in range(40))
    for expected, result in enumerate(run_ahead(tasks, threads)):
        assert result == expected and len(drawn) <= expected + threads
    assert len(drawn) == 40


def test_tasks_run_side_by_side():
    barrier = threading.Barrier(3, timeout=30)
    assert sorted(run_ahead([barrier.wait] * 3, 3)) == [0, 1, 2]


def test_the_first_error_is_raised_when_the_others_have_ended():
    ended = []

    def fail(number):
        ended.append(number)
        raise ValueError(number)

    with pytest.raises(ValueError, match="0"):
        list(run_ahead((partial(fail, number) for number in range(9)), 3))
    assert sorted(ended) == [0, 1, 2]
