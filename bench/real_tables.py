"""The Parquet files that whole jobs start from, each with its bucket key and a column to sort by."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.inputs import uuids
from tests.oracle.datasets import flights, write_tpch

KEYS = {
    "lineitem": ("l_orderkey", "l_partkey"),
    "partsupp": ("ps_partkey", "ps_suppkey"),
    "flights": ("tailnum", "time_hour"),
    "events": ("user", "at"),
    "wide": ("id", "c1"),
    "nested": ("id", "score"),
}


def events(rows, random):
    pages = pa.array([f"/shop/{at * 7919 % 10007}/item-{at}" for at in range(50_000)])
    return {
        "user": uuids(rows // 8).take(random.integers(0, rows // 8, rows)),
        "at": pa.array(
            1_700_000_000_000_000 + random.integers(0, 86_400_000_000, rows), pa.timestamp("us", "UTC")
        ),
        "page": pages.take(np.minimum(random.zipf(1.3, rows), len(pages)) - 1),
        "kind": pa.array(["view", "click", "cart", "buy"]).take(np.minimum(random.zipf(2.0, rows), 4) - 1),
        "value": pa.array(random.integers(0, 10_000, rows) / 100, mask=random.random(rows) < 0.7),
        "session": pa.array(random.integers(0, 1 << 62, rows), mask=random.random(rows) < 0.1),
    }


def wide(rows, random):
    rows //= 10
    makers = [
        lambda: random.random(rows),
        lambda: random.integers(0, 100_000, rows),
        lambda: random.integers(0, 20, rows, dtype=np.int32),
        lambda: pa.array([f"class {at}" for at in range(30)]).take(random.integers(0, 30, rows)),
    ]
    return {"id": random.permutation(rows)} | {f"c{at}": makers[at % 4]() for at in range(100)}


def nested(rows, random):
    rows //= 2
    ends = np.r_[0, random.integers(0, 6, rows).cumsum()].astype(np.int32)
    tags = pa.array([f"tag-{at}" for at in range(300)]).take(random.integers(0, 300, ends[-1]))
    return {
        "id": random.integers(0, rows, rows),
        "score": random.integers(0, 1 << 20, rows),
        "tags": pa.ListArray.from_arrays(ends, tags),
        "place": pa.StructArray.from_arrays([random.random(rows), random.random(rows)], ["x", "y"]),
    }


@cache
def table_file(name, folder, quick):
    path = Path(folder, f"{name}.parquet")
    if name in ("lineitem", "orders", "partsupp"):
        write_tpch(folder, 0.005 if quick else 1, name)
    elif name == "flights":
        pq.write_table(flights()[: 20_000 if quick else None], path)
    else:
        made = {"events": events, "wide": wide, "nested": nested}[name]
        pq.write_table(pa.table(made(20_000 if quick else 4_000_000, np.random.default_rng(0))), path)
    return str(path)
