"""A month of random work on one table, with a list of rows that says what the table should hold."""

import os
import random
import signal
import sys
from contextlib import suppress
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp
from tests.buckets.change.rows import EVENTS, create, read
from tests.io.faulty import CONTEXT


def draw_rows(draw):
    return [
        {
            "user": draw.choice([None, *range(12)]),
            "id": draw.randrange(6),
            "seen": draw.randrange(9),
            "note": f"{draw.random():.3}",
            "day": draw.randrange(4),
        }
        for _ in range(draw.randint(1, 12))
    ]


def draw_job(draw, rows):
    """Return a function's name, its arguments, and the rows that the table holds after it."""
    job, new = (
        draw.choice(["append", "upsert", "upsert", "delete", "overwrite_partitions", "compact"]),
        draw_rows(draw),
    )
    source = pa.Table.from_pylist(new, EVENTS.schema)
    if job == "append":
        return "write_buckets", {"source": source, "mode": job}, rows + new
    if job == "overwrite_partitions":
        days = {row["day"] for row in new[:2]}
        return (
            "write_buckets",
            {"source": source.slice(0, 2), "mode": job},
            [row for row in rows if row["day"] not in days] + new[:2],
        )
    if job == "compact":
        return "compact", {}, rows
    if job == "delete":
        users, before = [row["user"] for row in new[:3]], draw.randrange(12)
        left = [
            row for row in rows if row["user"] not in users or row["seen"] is None or row["seen"] >= before
        ]
        return "delete", {"keys": users, "where": pc.field("seen") < before}, left
    deletes = [draw.random() < 0.25 for _ in new]
    options = {"on": ["user", "id"], "latest_by": "seen", "delete_where": pc.field("gone")}
    return (
        "upsert",
        {"source": source.append_column("gone", [deletes]), **options},
        apply_feed(rows, new, deletes),
    )


def apply_feed(rows, feed, deletes):
    oldest_first = sorted(zip(feed, deletes, strict=True), key=lambda change: change[0]["seen"])
    for key, (new, is_delete) in {
        (row["user"], row["id"]): (row, is_delete) for row, is_delete in oldest_first
    }.items():
        matches = [row for row in rows if (row["user"], row["id"]) == key]
        if all(row["seen"] is None or row["seen"] <= new["seen"] for row in matches):
            rows = [row for row in rows if row not in matches] + ([] if is_delete else [new])
    return rows


def _run_until_killed(folder, function, arguments, steps):
    def kill_at_step(event, _):
        nonlocal steps
        if event in ("os.rename", "os.remove"):
            steps -= 1
            if steps < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.addaudithook(kill_at_step)
    getattr(fp, function)(**arguments)


def crash(draw, function, arguments):
    """A folder's writer is killed at some step of its commit. Iceberg's commit is one request, which lands or not."""
    if isinstance(arguments["path"], str):
        process = CONTEXT.Process(
            target=_run_until_killed, args=(os.getcwd(), function, arguments, draw.randrange(14))
        )
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return
    catalog = type(arguments["path"].catalog)
    commit, lands = catalog.commit_table, draw.random() < 0.5

    def interrupt(*request):
        if lands:
            commit(*request)
        raise KeyboardInterrupt

    with mock.patch.object(catalog, "commit_table", interrupt), suppress(fp.CommitUnknownError):
        getattr(fp, function)(**arguments)


def run_month(tables, seed):
    """Return the table, and the rows that it holds at the end."""
    draw, table, rows = random.Random(seed), create(tables), EVENTS.to_pylist()
    for _ in range(30):
        function, arguments, after = draw_job(draw, rows)
        arguments["path"] = table
        if draw.random() < 0.25:
            crash(draw, function, arguments)
            possible = [rows, after]
        else:
            getattr(fp, function)(**arguments)
            possible = [after]
        rows = read(table)
        assert rows in [sorted(state, key=repr) for state in possible]
    fp.compact(table)  # It also clears away a last commit that was cut short.
    assert fp.verify_buckets(table).ok
    return table, rows
