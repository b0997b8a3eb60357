"""Times one cell of a grid: fastpart, its peers and a plain copy, all in one test."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from fastpart.bench.timing import best_within

COPY = "a plain copy"
OWN_HASH = "†"  # Marks a peer that places keys by another hash than ours.
SECONDS_A_CONTENDER = 0.04
ONCE_PAST_SECONDS = 0.6


@dataclass
class Job:
    """``check`` sees fastpart's answer. Each peer is its work and the check of its answer."""

    work: Callable
    check: Callable
    nbytes: int | None = None
    peers: dict[str, tuple[Callable, Callable]] = field(default_factory=dict)


def timed(work, quick):
    answer, first = best_within(0, work)
    if quick or first > ONCE_PAST_SECONDS:
        return answer, first
    del answer
    answer, best = best_within(max(SECONDS_A_CONTENDER, min(2 * first, 0.1)), work)
    return answer, min(first, best)


@cache
def copy_seconds(nbytes, quick):
    return timed(np.ones(nbytes, np.uint8).copy, quick)[1]


def race_cell(request, row, column, rows, job):
    race, benchmark, quick = map(request.getfixturevalue, ["race", "benchmark", "quick"])
    work = partial(timed, job.work, quick)
    assert job.check(race(f"{row}, {column}", "fastpart", work, rounds=1, warmup=0, self_timed=True))
    peers = {COPY: copy_seconds(job.nbytes, quick)} if job.nbytes else {}
    for name, (work, check) in job.peers.items():
        answer, peers[name] = timed(work, quick)
        assert check(answer), f"{name} gave a wrong answer"
    benchmark.extra_info.update(cell=[row, column], rows=rows, peers=peers)
