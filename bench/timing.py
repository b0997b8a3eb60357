"""Clocks for work on several threads. A virtual machine's host may keep two idle cores on one for a second or more."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from time import perf_counter

PATIENCE_SECONDS = 3
REST_SECONDS = 30  # On a busy machine the cores never wake, and hundreds of cases must not each wait.
_next_try = 0.0


def best_within(seconds, work):
    """Repeat ``work`` without a pause for ``seconds``. Return its last answer and its best time."""
    best, deadline = float("inf"), perf_counter() + seconds
    while True:
        began = perf_counter()
        answer = work()
        best = min(best, perf_counter() - began)
        if perf_counter() > deadline:
            return answer, best


def wake_cores(count=2):
    """Keep ``count`` threads busy until they really run side by side."""
    global _next_try
    if perf_counter() < _next_try:
        return
    data = bytes(2**23)
    _, alone = best_within(0.01, partial(sha256, data))
    deadline = perf_counter() + PATIENCE_SECONDS
    with ThreadPoolExecutor(count) as pool:
        while perf_counter() < deadline:
            if best_within(0, lambda: [*pool.map(sha256, [data] * count)])[1] < 1.3 * alone:
                return
    _next_try = perf_counter() + REST_SECONDS
