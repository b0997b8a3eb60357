"""Each mode's writer stalls at each of its steps while rivals commit. The table has the rows of the calls that returned.

By default each case takes a share of the steps on S3, which differs from case to case. HYPOTHESIS_PROFILE=long takes all.
"""

import os
import random
import warnings
from contextlib import suppress
from functools import partial
from itertools import count

import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.io.storage.location import locate
from tests.io.commit.stalls import PLACES, expire_markers, refuse_file_locks, stalling_on_disk, stalling_on_s3
from tests.io.faulty import rows

OLD, NEW, RIVALS = rows(0, 4), rows(10, 12), rows(20, 22)


def write(source, mode, path, filesystem, num_buckets=None):
    with suppress(FileNotFoundError):
        num_buckets = num_buckets or fp.open_table(path, filesystem=filesystem).layout.num_buckets
    fp.write_buckets(
        source, path, "id", num_buckets or 1, partition_by="day", mode=mode, filesystem=filesystem
    )


def rebucket(num_buckets, path, filesystem):
    write(fp.Dataset.read(path, filesystem=filesystem), "replace", path, filesystem, num_buckets)


def compact(path, filesystem):
    fp.compact(path, filesystem=filesystem)


def pairs(table):
    return sorted(zip(table["id"].to_pylist(), table["day"].to_pylist(), strict=True))


def without_days_of(new, old):
    return [row for row in old if row[1] not in new["day"].to_pylist()]


# Each call, and what it makes of the table's rows.
MODES = {
    "error": (partial(write, NEW, "error", num_buckets=1), lambda old: None if old else pairs(NEW)),
    "first append": (partial(write, NEW, "append", num_buckets=1), lambda old: old + pairs(NEW)),
    "append": (partial(write, NEW, "append", num_buckets=1), lambda old: old + pairs(NEW)),
    "overwrite": (partial(write, NEW, "overwrite", num_buckets=1), lambda _: pairs(NEW)),
    "overwrite_partitions": (
        partial(write, NEW, "overwrite_partitions", num_buckets=1),
        lambda old: without_days_of(NEW, old) + pairs(NEW),
    ),
    "replace": (partial(rebucket, 2), list),
    "compact": (compact, list),
}
APPEND = partial(write, RIVALS, "append"), lambda old: old + pairs(RIVALS)
RIVAL_CALLS = {
    "append and compact": [APPEND, (compact, list)],
    "overwrite": [(partial(write, RIVALS, "overwrite"), lambda _: pairs(RIVALS))],
    "append and replace": [APPEND, (partial(rebucket, 3), list)],
}


def call(function, path, filesystem):
    """Return whether it committed, or None if it says that this is unknown."""
    try:
        function(path, filesystem)
    except fp.CommitUnknownError:
        return None
    except (OSError, ValueError):
        return False
    return True


def list_serial_results(start, own, has_committed, rivals):
    """Return the rows after each order in which the calls that committed could have come."""
    orders = [] if has_committed else [rivals]
    if has_committed is not False:
        orders += [[*rivals[:at], own, *rivals[at:]] for at in range(len(rivals) + 1)]
    results = []
    for order in orders:
        state = start
        for effect in order:
            state = None if state is None else effect(state)
        results.append(state and sorted(state))
    return results


def try_step(path, s3, mode, rival_calls, step, always_expires):
    """Return whether the writer had such a step."""
    filesystem, start, rival_effects, rival_outcomes = s3 and s3.filesystem, [], [], []
    if mode not in ("error", "first append"):
        write(OLD[:2], "error", path, filesystem)
        write(OLD[2:], "append", path, filesystem)
        start = pairs(OLD)

    def rival():
        expire_markers(path, s3)
        for function, effect in rival_calls:
            rival_outcomes.append(call(function, path, filesystem))
            if rival_outcomes[-1]:
                rival_effects.append(effect)

    function, effect = MODES[mode]
    with stalling_on_s3(step, rival, s3) if s3 else stalling_on_disk(step, rival) as (stall, own_filesystem):
        has_committed = call(function, path, own_filesystem)
    assert has_committed or stall.was_reached
    assert all(rival_outcomes) or not always_expires
    found = pairs(fp.Dataset.read(path, filesystem=filesystem).collect())
    assert found in list_serial_results(start, effect, has_committed, rival_effects), (step, has_committed)
    assert pairs(pq.read_table(path, filesystem=filesystem)) == found, step
    assert fp.verify_buckets(path, filesystem=filesystem).ok, step
    entries = locate(path, filesystem).entries(recursive=True)
    assert [name for name in entries if entries[name].is_file and ".parquet" not in name] == [
        "_fastpart.json"
    ], step
    locate(path, filesystem).delete_tree()  # moto's listings grow slower with every object in the bucket.
    return stall.was_reached


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", PLACES)
def test_the_table_holds_the_rows_of_the_calls_that_returned(place, mode, request, tmp_path, monkeypatch):
    s3 = request.getfixturevalue("s3") if place == "s3" else None
    if place == "disk":  # A stalled process keeps its lock on a file, so its rivals give up.
        monkeypatch.setenv("FASTPART_LOCK_TIMEOUT", "0")
    if place == "disk without locks":
        refuse_file_locks(monkeypatch)
    is_long, chance = os.environ.get("HYPOTHESIS_PROFILE") == "long", random.Random(place + mode)
    stride = 19 if s3 and not is_long else 1
    with warnings.catch_warnings(action="ignore", category=fp.CommitWarning):
        for step in count(chance.randrange(stride), stride):
            rivals = list(RIVAL_CALLS) if is_long else [chance.choice(list(RIVAL_CALLS))]
            for at, name in enumerate(rivals):
                path = s3.new_folder() if s3 else f"{tmp_path}/{step}-{at}/t"
                was_reached = try_step(path, s3, mode, RIVAL_CALLS[name], step, place != "disk")
            if not was_reached:
                break
    assert step > 8
