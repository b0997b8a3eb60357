"""Runs one spilling shuffle in a process of its own, and prints its time and its peak memory as JSON."""

import json
import sys
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp
from fastpart._runtime.threads import run_each
from fastpart.bench.keys import int64_keys, string_keys

BATCH_ROWS = 16_384
WORKLOADS = {  # Partitions, distinct keys, and the shuffle's options.
    "200 partitions": (200, 2**62, {}),
    "10,000 partitions": (10_000, 2**62, {}),
    "1,000 sorted partitions": (1000, 2**62, {"key_ordering": "ascending"}),
    "one hot key": (200, 1, {}),
    "one hot key, sorted by a string": (200, 1, {"sort_by": "text"}),
    "one hot key, summed": (200, 1, {"aggregator": {"amount": "sum", "text": "max", "ones": "sum"}}),
    "distinct keys, summed": (
        200,
        2**62,
        {"aggregator": {"amount": "sum", "ones": "sum"}, "map_side_combine": True},
    ),
}


def make_batch(number, distinct):
    keys = (int64_keys(BATCH_ROWS) * (2 * number + 1)) % distinct
    columns = {"key": keys, "amount": keys / 7, "ones": np.ones(BATCH_ROWS, np.int64)}
    return pa.record_batch(columns | {"text": string_keys(BATCH_ROWS)})


def run(workload, limit, batches):
    count, distinct, options = WORKLOADS[workload]
    with fp.Shuffle(fp.SqlHashPartitioner(count), "key", memory_limit=limit, **options) as shuffle:
        shuffle.write(make_batch(number, distinct) for number in range(batches)).finish()
        rows = run_each(
            lambda at: sum(pc.sum(batch["ones"]).as_py() or 0 for batch in shuffle.read(at)), range(count)
        )
        assert sum(rows) == batches * BATCH_ROWS
        return shuffle.stats


def watch_memory(peak):
    """The system's own high-water mark would include the process that started this one."""
    process = psutil.Process()
    while True:
        peak[0] = max(peak[0], process.memory_info().rss)
        time.sleep(0.002)


def main(workload, limit, size):
    run(workload, limit, 1)  # Loads the code, which is part of the idle size.
    idle, peak = psutil.Process().memory_info().rss, [0]
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    start = time.perf_counter()
    stats = run(workload, limit, size // make_batch(0, 1).nbytes + 1)
    seconds = time.perf_counter() - start
    print(
        json.dumps(
            {"seconds": seconds, "idle": idle, "above_idle": max(peak[0] - idle, 0), **stats._asdict()}
        )
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
