"""Each mode's commit fails, or is killed, at each of its steps. The table is always the old one or the new.

By default each case takes a share of the steps, which differs from case to case. HYPOTHESIS_PROFILE=long takes all.
"""

import os
import random
import threading
from contextlib import suppress

import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.io.storage.location import locate
from tests.io.faulty import KILLED, RAISED, RETURNED, UNKNOWN, faulty_writer, rows, write

OLD, NEW, RIVALS, LAST = [0, 1, 2, 3], [10, 11, 12, 13], [20, 21], [30]
BYSTANDERS = ["_notes", ".git/config", "day=0/_SUCCESS"]
MODES = ["error", "append", "overwrite", "replace"]


def chosen_steps(stride, *case):
    stride = 1 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else stride
    return range(random.Random(repr(case)).randrange(stride), 99, stride)


def ids(path, filesystem):
    try:
        return sorted(fp.Dataset.read(path, filesystem=filesystem).collect()["id"].to_pylist())
    except FileNotFoundError:
        return []


def outcomes(mode, has_committed, has_rival):
    """Return the rows after each order in which the writers that committed could have come."""
    old = [] if mode == "error" else OLD
    rivals = RIVALS if has_rival else []
    if not has_committed:
        return [old + rivals]
    return {"overwrite": [NEW, NEW + rivals], "replace": [NEW]}.get(mode, [old + NEW + rivals])


def try_step(folder, s3, mode, fault, step, with_rival):
    """Return whether the commit had such a step."""
    filesystem = s3 and s3.filesystem
    table, rival_committed = locate(folder, filesystem), []
    if mode != "error":
        write(rows(0, 4), folder, "error", filesystem)
        for name in BYSTANDERS:
            (table / name).parent.make_folder()
            (table / name).create().close()

    def rival():
        def wait(name, share):
            while name == "Writing" and share == 1 and process.is_alive() and not reached.wait(0.01):
                pass

        with suppress(ValueError, FileExistsError, OSError):
            rival_committed.append(write(rows(20, 22), folder, "append", filesystem, progress=wait))

    with faulty_writer(folder, mode, s3, fault, step) as (process, reached):
        second = threading.Thread(target=rival if with_rival else None)
        second.start()
        second.join()
        process.join(60)
        status = process.exitcode
    # In a store's outage, a writer cannot stop a request that may still be on its way.
    may_not_know = s3 and fault in ("silence", "outage")
    assert status in {RETURNED, RAISED, UNKNOWN if may_not_know else KILLED}
    assert status == RETURNED or reached.is_set() or rival_committed
    assert rival_committed or not with_rival or mode == "replace"
    verdicts = {RETURNED: [True], RAISED: [False]}.get(status, [True, False])
    found = ids(folder, filesystem)
    assert found in [each for verdict in verdicts for each in outcomes(mode, verdict, bool(rival_committed))]
    assert ids(f"{folder}/*/*.parquet", filesystem) == found

    write(rows(30, 31), folder, "append", filesystem, 2 if mode == "replace" and found == NEW else 1)
    assert sorted(pq.read_table(folder, filesystem=filesystem)["id"].to_pylist()) == found + LAST
    assert s3 or fp.verify_buckets(folder).ok
    present = [name for name, info in table.entries(recursive=True).items() if info.is_file]
    assert {name for name in present if not name.endswith(".parquet")} == {
        "_fastpart.json",
        *([] if mode == "error" else BYSTANDERS),
    }
    assert s3 or table.parent.names() == [table.name]
    table.delete_tree()  # moto's listings grow slower with every object in the bucket.
    return reached.is_set()


@pytest.mark.parametrize("with_rival", [False, True])
@pytest.mark.parametrize("fault", ["denial", "lost answer", "outage", "interrupt", "kill"])
@pytest.mark.parametrize("mode", MODES)
def test_on_a_disk(mode, fault, with_rival, tmp_path):
    steps = chosen_steps(3, mode, fault, with_rival)
    for step in steps:
        if not try_step(f"{tmp_path}/{step}/t", None, mode, fault, step, with_rival):
            break
    assert 8 < step < steps[-1]


@pytest.mark.parametrize("with_rival", [False, pytest.param(True, marks=pytest.mark.live)])
@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.live)])
@pytest.mark.parametrize("mode", MODES)
def test_on_s3(mode, is_killed, with_rival, s3):
    faults = random.Random(f"{mode} {with_rival}").choices(
        ["denial", "lost answer", "outage", "silence"], k=99
    )
    steps = chosen_steps(6 if with_rival or is_killed else 4, mode, is_killed, with_rival)
    for step in steps:
        if not try_step(s3.new_folder(), s3, mode, "kill" if is_killed else faults[step], step, with_rival):
            break
    assert 8 < step < steps[-1]
