"""A clock for work on several threads."""

from time import perf_counter


def best_within(seconds, work):
    """Repeat ``work`` without a pause for ``seconds``. Return its last answer and its best time.

    A virtual machine can take a tenth of a second to bring in a core that was idle, which outlasts a few short rounds.
    """
    best, deadline = float("inf"), perf_counter() + seconds
    while True:
        began = perf_counter()
        answer = work()
        best = min(best, perf_counter() - began)
        if perf_counter() > deadline:
            return answer, best
