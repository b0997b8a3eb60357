"""The table that a nightly job keeps: a folder a day, each with one file a bucket."""

from pathlib import Path

import numpy as np
import pyarrow as pa

import fastpart as fp

EVENTS, USERS, DAYS, BUCKETS = 6_000_000, 500_000, 30, 32
KINDS = ("view", "click", "search", "cart", "purchase", "refund")
COUNTRIES = ("US", "DE", "IN", "BR", "JP", "FR", "GB", "NG")
FIRST_MICROSECOND = 1_700_006_400 * 10**6
MICROSECONDS_A_DAY = 86_400 * 10**6


def make_events(rows: int = EVENTS, users: int = USERS, days: int = DAYS, seed: int = 0) -> pa.Table:
    """Return events in the order of their times. Each has its own ``id``, and a ``user`` below ``users``."""
    random = np.random.default_rng(seed)
    elapsed = np.sort(random.integers(0, days * MICROSECONDS_A_DAY, rows))
    return pa.table(
        {
            "user": random.integers(0, users, rows),
            "id": np.arange(rows),
            "seen": pa.array(FIRST_MICROSECOND + elapsed, pa.timestamp("us", "UTC")),
            "kind": pa.array(KINDS).take(random.integers(0, len(KINDS), rows)),
            "cents": random.integers(0, 10_000, rows),
            "score": random.random(rows),
            "day": (elapsed // MICROSECONDS_A_DAY).astype(np.int32),
        }
    )


def make_users(users: int = USERS, seed: int = 1) -> pa.Table:
    """Return one row for each user."""
    random = np.random.default_rng(seed)
    return pa.table(
        {
            "user": np.arange(users),
            "country": pa.array(COUNTRIES).take(random.integers(0, len(COUNTRIES), users)),
            "age": random.integers(18, 90, users, np.int32),
        }
    )


def write_nightly(
    folder: Path,
    rows: int = EVENTS,
    users: int = USERS,
    days: int = DAYS,
    buckets: int = BUCKETS,
    sort_by: str | None = "user",
) -> str:
    """Write the events in buckets by ``user`` and folders by ``day``, and return the folder's path."""
    fp.write_buckets(
        make_events(rows, users, days), str(folder), "user", buckets, sort_by, partition_by="day"
    )
    return str(folder)


def write_users(folder: Path, users: int = USERS, buckets: int = BUCKETS) -> str:
    """Write the users in sorted buckets that line up with the events', and return the folder's path."""
    fp.write_buckets(make_users(users), str(folder), "user", buckets, "user")
    return str(folder)
