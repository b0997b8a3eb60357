"""A small cache for what a job works out once and then uses for each of its files."""

from collections import deque
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_MAX_ENTRIES = 8  # A job's files have very few different schemas.


class JobCache(Generic[Value]):
    """Holds the most recent values, each under a key that is compared by equality.

    It belongs to one job's source or sink, and is freed with it. Threads may share it; at worst two of them work out
    the same value. Only finished values are added, so a failure leaves it as it was. It is empty when unpickled.
    """

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: deque[tuple[Any, Value, object]] = deque(maxlen=_MAX_ENTRIES)

    def get(self, key: Any) -> Value | None:
        for known_key, value, _ in tuple(self._entries):  # A copy, since another thread may add to it.
            if known_key == key:
                return value
        return None

    def add(self, key: Any, value: Value, *, keep_alive: object = None) -> None:
        """``keep_alive`` holds any objects whose ``id`` is in the key, so that no other object can get that id."""
        self._entries.appendleft((key, value, keep_alive))

    def __reduce__(self) -> tuple[Any, ...]:
        return JobCache, ()
