"""Fixtures that every benchmark shares. A module's docstring heads its printed table."""

import inspect

import pytest

import fastpart as fp
from fastpart.bench.timing import wake_cores
from tests.oracle.session import spark_session

QUICK_ROWS = 20_000


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="small inputs and one round: check the answers only"
    )


@pytest.fixture(scope="session")
def quick(request):
    return request.config.getoption("--quick")


@pytest.fixture(scope="session")
def scaled(quick):
    """Return a function that shrinks a row count in quick mode."""
    return lambda rows: min(rows, QUICK_ROWS) if quick else rows


@pytest.fixture(scope="session")
def spark(quick):
    with spark_session(memory="2g" if quick else "8g") as session:
        yield session


@pytest.fixture
def set_threads():
    yield fp.set_num_threads
    fp.set_num_threads(None)


@pytest.fixture
def race(benchmark, request, quick):
    """Time one contender on one case, and return its answer for the test to check.

    Tests that give the same ``case`` are compared with that case's contender named "fastpart". On a peer, ``goal``
    is how many times faster fastpart should be (0.5: at most twice as slow). With ``self_timed``, ``work``
    returns ``(answer, seconds)`` from its own clock, as a JVM loop does. ``race.note(text)`` adds a remark, such
    as peak memory, to the row.
    """

    def run(case, contender, work, *, goal=None, rounds=5, warmup=1, calls=1, setup=None, self_timed=False):
        benchmark.group = case
        info = benchmark.extra_info
        info.update(section=inspect.getdoc(request.module), contender=contender, goal=goal)
        if quick:
            rounds, warmup, calls = 1, 0, 1
        elif fp.get_num_threads() > 1:
            wake_cores()

        def own_clock():
            answer, seconds = work()
            info["seconds"] = min(seconds, info.get("seconds", seconds))
            return answer

        timed = own_clock if self_timed else work
        return benchmark.pedantic(timed, setup=setup, rounds=rounds, warmup_rounds=warmup, iterations=calls)

    run.note = lambda text: benchmark.extra_info.update(note=text)
    return run
