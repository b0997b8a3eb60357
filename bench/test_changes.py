"""Deletes and upserts

Each round changes a fresh copy of the table. delta-rs has the same rows, with the same partition folders, in the files that it
writes by default. The nightly table has 6 million events in 30 day folders of 32 sorted buckets. fastpart syncs its files,
and the peers do not.
"""

import shutil
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import fastpart as fp
from bench.test_jobs import file, out  # noqa: F401
from fastpart.bench import nightly
from fastpart.bench.cases import restore
from fastpart.bench.peers import upsert_with_delta_rs
from fastpart.keys.types import plain_type
from tests.buckets.iceberg_tables import new_table

CONTENDERS = pytest.mark.parametrize("contender", ["fastpart", "delta-rs"])
KEY = "o_orderkey"


def read(contender, folder, columns):
    if contender == "fastpart":
        assert fp.verify_buckets(folder).ok
        return fp.Dataset.read(folder).select(columns).collect()
    return pa.concat_tables(pq.ParquetFile(path).read(columns) for path in DeltaTable(folder).file_uris())


@pytest.fixture(scope="module")
def events(tmp_path_factory, quick):
    """Return the events' users, and each contender's table."""
    folder, rows = tmp_path_factory.mktemp("events"), nightly.make_events(*([3000, 500, 3] if quick else []))
    fp.write_buckets(
        rows, folder / "fastpart", "user", 4 if quick else nightly.BUCKETS, "user", partition_by="day"
    )
    write_deltalake(folder / "delta-rs", rows, partition_by="day")
    yield rows["user"].to_numpy(), folder
    shutil.rmtree(folder)


@CONTENDERS
@pytest.mark.parametrize(("count", "floor"), [(1, 5), (100, 0.8)])
def test_delete(race, events, out, count, floor, contender):  # noqa: F811
    users, tables = events
    keys = np.random.default_rng(0).choice(users, count).tolist()
    work = {
        "fastpart": lambda: fp.delete(out, keys),
        "delta-rs": lambda: DeltaTable(out).delete(f'"user" IN ({", ".join(map(str, keys))})'),
    }[contender]
    case = f"delete {count} user{'s' if count > 1 else ''} from the nightly table"
    race(
        case,
        contender,
        work,
        goal=None if contender == "fastpart" else floor,
        rounds=3,
        warmup=0,
        setup=lambda: restore(tables / contender, out),
    )
    assert np.array_equal(
        np.sort(read(contender, out, ["user"])["user"]), np.sort(users[~np.isin(users, keys)])
    )


@cache
def read_orders(path):
    rows = pq.read_table(path)
    return rows.cast(pa.schema([(column.name, plain_type(column.type)) for column in rows.schema]))


def make_feed(rows, count):
    """Nine in ten rows change a stored one, and the others are new."""
    count = min(count, len(rows) // 2)
    feed = rows.take(np.random.default_rng(0).choice(len(rows), count, replace=False))
    keys = np.where(np.arange(count) % 10, feed[KEY], -feed[KEY].to_numpy())
    return feed.set_column(0, KEY, [keys]).set_column(1, "o_custkey", [np.full(count, -1)])


def check_upserted(found, rows, feed):
    assert len(found) == len(rows) + -(-len(feed) // 10)
    assert sorted(found.filter(pc.field("o_custkey") == -1)[KEY].to_pylist()) == sorted(feed[KEY].to_pylist())


@CONTENDERS
@pytest.mark.parametrize("count", [100, 15_000])
def test_upsert(race, file, out, count, contender):  # noqa: F811
    rows, original = read_orders(file("orders")), out.with_name("original")
    feed = make_feed(rows, count)
    if contender == "fastpart":
        fp.write_buckets(rows, original, KEY, 16, KEY)
    else:
        write_deltalake(original, rows)

    work = partial(upsert_with_delta_rs if contender == "delta-rs" else fp.upsert, feed, out, [KEY])
    case = f"upsert {count:,} rows into orders"
    race(
        case,
        contender,
        work,
        goal=None if contender == "fastpart" else 1.3,
        rounds=3,
        warmup=0,
        setup=lambda: restore(original, out),
    )
    check_upserted(read(contender, out, [KEY, "o_custkey"]), rows, feed)


@pytest.mark.parametrize("contender", ["fastpart", "PyIceberg"])
def test_upsert_into_iceberg(race, file, tmp_path, monkeypatch, quick, contender):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows, tables = read_orders(file("orders")).slice(0, 1_000_000), []
    feed = make_feed(rows, 100 if quick else 10_000)

    def load():
        tables.append(new_table(KEY, rows, 16, f"t{len(tables)}"))
        fp.write_buckets(rows, tables[-1])

    work = {
        "fastpart": lambda: fp.upsert(feed, tables[-1], KEY),
        "PyIceberg": lambda: tables[-1].upsert(feed, [KEY]),
    }[contender]
    race(
        "upsert 10,000 rows into Iceberg",
        contender,
        work,
        goal=None if contender == "fastpart" else 4,
        rounds=2,
        warmup=0,
        setup=load,
    )
    check_upserted(tables[-1].scan(selected_fields=(KEY, "o_custkey")).to_arrow(), rows, feed)
