import pickle
import random
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart._runtime.threads import run_each, spare_threads

MIB = 1 << 20


@pytest.fixture(autouse=True)
def many_threads():
    fp.set_num_threads(32)
    yield
    fp.set_num_threads(None)


class Gauge:
    """Keeps the highest value of a sum that several threads change.

    Until the sum has reached `expected_peak`, each thread waits for the others, which start late on a busy machine.
    """

    def __init__(self, expected_peak=0):
        self.value = self.peak = 0
        self.expected_peak = expected_peak
        self.lock = threading.Condition()

    def hold(self, amount, seconds=0.005):
        with self.lock:
            self.value += amount
            self.peak = max(self.peak, self.value)
            self.lock.notify_all()
            self.lock.wait_for(lambda: self.peak >= self.expected_peak, timeout=0.5)
        time.sleep(seconds)
        with self.lock:
            self.value -= amount


def run_tasks(budget, sizes, expected_tasks=0, **options):
    """Run a task that reserves each of the sizes. Return the most tasks and the most bytes that were held at once."""
    tasks, held = Gauge(expected_tasks), Gauge()

    def work(size):
        with Reservation() as memory:
            memory.reserve(size)
            held.hold(size)
            tasks.hold(1)
        return size

    assert budget.new_task_group(**options).run_each(work, sizes) == sizes
    assert budget.limiter.held_bytes == 0
    return tasks.peak, held.peak


def test_a_small_limit_gives_blocks_of_the_same_size_on_any_number_of_threads():
    many = Budget.of("256MB")
    fp.set_num_threads(2)
    assert many == Budget.of("256MB")
    fp.set_num_threads(32)
    assert (Budget.of("1GB").threads, Budget.of("64GB").threads) == (8, 32)


def test_small_tasks_run_beyond_the_planned_number_and_large_ones_below_it():
    budget = Budget.of("1GB")
    assert run_tasks(budget, [MIB] * 200, budget.threads + 1)[0] > budget.threads
    assert run_tasks(budget, [400 * MIB] * 12, 2)[0] == 2


def test_tasks_with_user_code_stay_at_the_planned_number():
    budget = Budget.of("512MB")
    assert run_tasks(budget, [MIB] * 60, 4, runs_user_code=True)[0] == budget.threads == 4


@pytest.mark.parametrize("seed", range(5))
def test_large_tasks_that_follow_small_ones_wait_for_room(seed):
    rng = random.Random(seed)
    sizes = [MIB] * 30 + [rng.choice([1, 50, 200]) * MIB for _ in range(40)]
    # The two oldest tasks never wait, so each may pass the limit by its own size.
    assert run_tasks(Budget.of("1GB"), sizes)[1] <= (1024 + 2 * 200 - 8 * 48) * MIB


def test_what_outlives_the_tasks_leaves_less_room_for_them():
    budget, shuffle = Budget.of("1GB"), Reservation()
    budget.new_task_group().run_each(shuffle.record, [1000 * MIB])
    tasks = Gauge(expected_peak=2)
    budget.new_task_group().run_each(lambda _: tasks.hold(1), range(20))
    assert tasks.peak == 2
    shuffle.record(0)
    assert budget.limiter.held_bytes == 0


def test_a_failure_frees_the_tasks_that_wait():
    budget = Budget.of("512MB")

    def work(number):
        with Reservation() as memory:
            memory.reserve(300 * MIB)
            if number == 1:
                raise KeyError(number)

    with pytest.raises(KeyError):
        budget.new_task_group().run_each(work, range(50))
    assert budget.limiter.held_bytes == 0


def test_a_job_within_a_task_of_a_full_limiter_does_not_stall():
    budget = Budget.of("256MB")

    def outer(_):
        with Reservation() as memory:
            memory.reserve(250 * MIB)
            return sum(budget.new_task_group().run_each(abs, range(10)))

    assert budget.new_task_group().run_each(outer, range(4)) == [45] * 4


def test_the_limit_bounds_the_threads_that_help_a_task():
    def count_helpers(_):
        running = Gauge(expected_peak=2)
        thread_ids = run_each(lambda _: running.hold(1) or threading.get_ident(), range(64))
        return spare_threads(), running.peak, len(set(thread_ids))

    assert Budget.of("256MB").new_task_group().run_each(count_helpers, [0]) == [(2, 2, 2)]
    assert spare_threads() == 32


def test_a_copy_of_a_budget_counts_from_zero():
    budget = Budget.of("1GB")
    with budget.new_task_group().start_task():
        assert budget.share(4).limiter.held_bytes > 0
        assert pickle.loads(pickle.dumps(budget)).limiter.held_bytes == 0


def test_a_join_key_that_cannot_fit_says_what_it_needs():
    hot = pa.table({"k": np.zeros(20, np.int64), "text": pa.repeat("x" * (8 * MIB), 20)})
    joined = fp.Dataset.from_table({"k": [0]}).join(fp.Dataset.from_table(hot), "k", 1)
    with pytest.warns(fp.MemoryLimitWarning, match="limit is 64.0 MiB.*needs a memory_limit of"):
        assert sum(len(batch) for batch in joined.to_reader(memory_limit="64MB")) == 20


@pytest.mark.parametrize("limit", ["2MB", "1GB"])
def test_rows_do_not_depend_on_the_threads(tmp_path, limit):
    keys = np.random.default_rng(0).integers(0, 5000, 60_000)
    text = pa.array([f"a string that is too long for its view {key}" for key in keys], pa.string_view())
    rows = fp.Dataset.from_table(pa.table({"k": keys, "text": text}), 12)
    plan = rows.join(rows.combine_by_key("k", {"text": "max"}, 7), "k", 40)
    many = plan.collect(memory_limit=limit)
    fp.set_num_threads(1)
    assert many.equals(plan.collect()) and many.num_rows == len(keys)
