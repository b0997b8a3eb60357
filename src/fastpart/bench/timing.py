"""Measures work on several threads, and formats the times."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from time import perf_counter
from typing import Any

WAKE_TIMEOUT_SECONDS = 3
WAKE_RETRY_SECONDS = 30  # On a busy machine the cores never wake, and hundreds of cases must not each wait.
_next_try = 0.0


def best_within(seconds: float, work: Callable[[], Any]) -> tuple[Any, float]:
    """Repeat ``work`` without a pause for ``seconds``. Return its last answer and its best time."""
    best, deadline = float("inf"), perf_counter() + seconds
    while True:
        began = perf_counter()
        answer = work()
        best = min(best, perf_counter() - began)
        if perf_counter() > deadline:
            return answer, best


def wake_cores(count: int = 2) -> None:
    """Keep ``count`` threads busy until they really run side by side.

    The host of a virtual machine may run two idle virtual cores on one real core for a second or more.
    """
    global _next_try
    if perf_counter() < _next_try:
        return
    data = bytes(2**23)
    _, alone = best_within(0.01, partial(sha256, data))
    deadline = perf_counter() + WAKE_TIMEOUT_SECONDS
    with ThreadPoolExecutor(count) as pool:
        while perf_counter() < deadline:
            if best_within(0, lambda: [*pool.map(sha256, [data] * count)])[1] < 1.3 * alone:
                return
    _next_try = perf_counter() + WAKE_RETRY_SECONDS


def format_seconds(seconds: float) -> str:
    for unit, size in [("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)]:
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_ratio(ratio: float, digits: int = 3) -> str:
    """Round down, so that a missed goal never reads as met."""
    places = max(digits - 1 - math.floor(math.log10(ratio)), 0)
    if ratio < 1:
        places = min(places, 1 - math.floor(math.log10(ratio)))
    return f"{math.floor(ratio * 10**places) / 10**places:,.{places}f}x"
