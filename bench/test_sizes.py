"""Every operation, by size

The table has an int64 key that comes about ten times, a row number and an amount. It goes to 200 partitions, or 8 at 1
and 100 rows, and to 8 buckets. For a plan, a row is a parent partition. A command is a whole process, start-up included.
"""

import itertools
import json
import shutil
import subprocess
import sys
from functools import cached_property, partial

import dask
import dask.dataframe as dd
import duckdb
import mmh3
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
import fastpart.plugins.dask
import fastpart.plugins.duckdb
import fastpart.plugins.pandas
import fastpart.plugins.polars
from bench.cells import OWN_HASH, Job, race_cell
from bench.inputs import drawn
from fastpart.bench.keys import PARTITIONS, ROWS, int64_keys

SIZES = [1, 100, 100_000, ROWS]
BUCKETS = 8
POLARS = f"Polars{OWN_HASH}"
OPERATIONS = {}


class Input:
    """One table in each form, and the right answers."""

    def __init__(self, size, rows, folder):
        self.size, self.rows, self.folder = size, rows, folder
        self.count = PARTITIONS if rows >= 100_000 else 8
        self.sql = fp.SqlHashPartitioner(self.count)
        distinct = int64_keys(max(rows // 10, 1))
        self.key_numbers = drawn(np.arange(len(distinct)), rows)
        self.keys, self.row = distinct[self.key_numbers], np.arange(rows)
        self.table = pa.table({"key": self.keys, "row": self.row, "amount": self.row % 1000})
        self.polars = pl.from_arrow(self.table)
        # On eight bytes, Spark's hash is the standard MurmurHash3.
        self.hashes = np.array([mmh3.hash(key.tobytes(), 42) for key in distinct])[self.key_numbers]
        self.ids = self.hashes % self.count
        self.sizes = np.bincount(self.ids, minlength=self.count)
        self.sample = slice(None, None, max(rows // 100, 1))
        self._numbers = itertools.count()

    def new_path(self):
        return self.folder / f"out-{next(self._numbers)}"

    @cached_property
    def pandas(self):
        return self.table.to_pandas()

    @cached_property
    def parquet(self):
        pq.write_table(self.table, self.folder / "in.parquet", use_dictionary=["amount"])
        return self.folder / "in.parquet"

    @cached_property
    def buckets(self):
        fp.write_buckets(self.table[: self.rows // 2], self.folder / "buckets", "key", BUCKETS)
        fp.write_buckets(self.table[self.rows // 2 :], self.folder / "buckets", "key", BUCKETS, mode="append")
        return self.folder / "buckets"

    def dataset(self):
        return fp.Dataset.from_table(self.table, min(self.rows, 8))

    def has_ids(self, ids):
        return np.array_equal(ids, self.ids)

    def has_every_row(self, parts):
        counts = np.bincount(np.concatenate([part["row"].to_numpy() for part in parts]))
        return len(counts) == self.rows and (counts == 1).all()

    def is_placed(self, parts):
        placed = all((self.ids[part["row"].to_numpy()] == id).all() for id, part in enumerate(parts))
        return placed and self.has_every_row(parts)

    def is_bucketed(self, folder):
        files = {file: int(file.name.split("_")[-1][:5]) for file in folder.glob("*.parquet")}
        parts = [pq.read_table(file, columns=["row"]) for file in files]
        buckets = np.repeat(list(files.values()), list(map(len, parts)))
        rows = pa.concat_tables(parts)["row"].to_numpy()
        return self.has_every_row(parts) and np.array_equal(self.hashes[rows] % BUCKETS, buckets)

    def has_sums(self, sums):
        """Weigh each sum by its key, in wrapping arithmetic."""
        weighed = sums["key"].to_numpy() @ sums["amount"].to_numpy() == self.keys @ (self.row % 1000)
        return weighed and len(sums) == np.count_nonzero(np.bincount(self.key_numbers))

    def own_ids(self, count=None):
        return pl.col("key").hash() % (count or self.count)

    def hash_peer(self):
        keys = self.polars["key"]
        return {POLARS: (lambda: keys.hash() % self.count, self.polars.select(self.own_ids())["key"].equals)}

    def split_peer(self):
        def work():
            return self.polars.with_columns(part=self.own_ids()).partition_by("part", include_key=False)

        return {POLARS: (work, self.has_every_row)}

    def sum_peer(self):
        return {"Polars": (lambda: self.polars.group_by("key").agg(pl.sum("amount")), self.has_sums)}


def operation(name):
    return lambda make_job: OPERATIONS.setdefault(name, make_job)


def by_hash(data, make):
    rule = make(data.count)
    expected = list(map(rule.get_partition, data.keys[data.sample].tolist()))
    check = data.has_ids if rule == data.sql else lambda ids: ids[data.sample].tolist() == expected
    return Job(partial(rule.assign, data.keys), check, data.keys.nbytes, data.hash_peer())


for name, make in {
    "SQL hash": fp.SqlHashPartitioner,
    "hashCode": fp.HashPartitioner,
    "PySpark": fp.PySparkPartitioner,
    "PythonPartitioner": fp.PythonPartitioner,
    "Kafka": fp.KafkaPartitioner,
    "Iceberg": fp.IcebergPartitioner,
    "Hive": partial(fp.HivePartitioner, version=2),
    "Flink": fp.FlinkPartitioner,
}.items():
    operation(f"assign: {name}")(partial(by_hash, make=make))


def beside_numpy(work, expression, nbytes):
    check = partial(np.array_equal, expression())
    return Job(work, check, nbytes, {"NumPy": (expression, check)})


@operation("assign: ranges")
def _(data):
    bounds = np.sort(int64_keys(data.count - 1, seed=1))
    check = partial(np.array_equal, np.searchsorted(bounds, data.keys))
    peers = {"Polars": (partial(pl.Series(bounds).search_sorted, data.polars["key"], side="left"), check)}
    return Job(partial(fp.RangePartitioner(bounds).assign, data.keys), check, data.keys.nbytes, peers)


@operation("assign: grid")
def _(data):
    i, j, grid = data.keys % 1000, data.row % 700, fp.GridPartitioner(1000, 700, 50, 70)
    return beside_numpy(partial(grid.assign, i, j), lambda: i // 50 + j // 70 * 20, 2 * i.nbytes)


@operation("assign: passthrough")
def _(data):
    work = partial(fp.PartitionIdPassthrough(data.count).assign, data.ids)
    return Job(work, data.has_ids, data.ids.nbytes)


def by_high_bits(key):
    return (key >> 40) % PARTITIONS


CUSTOM = fp.CustomPartitioner(PARTITIONS, by_high_bits)


@operation("assign: your own function")
def _(data):
    CUSTOM.assign(data.keys[:1])  # Compile it.
    return beside_numpy(partial(CUSTOM.assign, data.keys), partial(by_high_bits, data.keys), data.keys.nbytes)


def by_hash_function(data, function):
    sample = data.keys[data.sample].tolist()
    expected = [function([key])[0] for key in sample]
    keys = data.polars["key"]
    peers = {POLARS: (keys.hash, lambda found: found[data.sample].equals(pl.Series(sample).hash()))}
    work = partial(function, data.keys)
    return Job(work, lambda found: found[data.sample].tolist() == expected, data.keys.nbytes, peers)


for name in "spark_hash", "spark_xxhash64", "java_hash_code", "portable_hash":
    operation(f"hashes.{name}")(partial(by_hash_function, function=getattr(fp.hashes, name)))


@operation("hashes.non_negative_mod")
def _(data):
    work = partial(fp.hashes.non_negative_mod, data.keys, data.count)
    return beside_numpy(work, lambda: data.keys % data.count, data.keys.nbytes)


def is_even(data, share, bounds):
    largest = np.bincount(np.searchsorted(np.asarray(bounds), data.keys)).max()
    return largest <= share * data.rows / data.count + np.bincount(data.key_numbers).max()


@operation("RangePartitioner.fit")
def _(data):
    steps, check = np.arange(1, data.count) * data.rows // data.count, partial(is_even, data, 1.01)
    peers = {"NumPy": (lambda: np.sort(data.keys)[steps], check)}
    return Job(lambda: fp.RangePartitioner.fit(data.keys, data.count).bounds, check, data.keys.nbytes, peers)


@operation("RangePartitioner.sample")
def _(data):
    work = partial(fp.RangePartitioner.sample, np.array_split(data.keys, 8), data.count)
    return Job(lambda: work().bounds, partial(is_even, data, 2), data.keys.nbytes)


@operation("split")
def _(data):
    work = partial(fp.split, data.table, data.sql, "key")
    return Job(lambda: list(work()), data.is_placed, data.table.nbytes, data.split_peer())


def shuffled(data, **options):
    with fp.Shuffle(data.sql, "key", **options) as shuffle:
        return list(shuffle.write(data.table))


@operation("Shuffle")
def _(data):
    return Job(partial(shuffled, data), data.is_placed, data.table.nbytes, data.split_peer())


@operation("Shuffle, summing")
def _(data):
    work = partial(shuffled, data, aggregator={"amount": "sum"}, map_side_combine=True)
    return Job(lambda: pa.concat_tables(work()), data.has_sums, 2 * data.keys.nbytes, data.sum_peer())


def skew_job(data, work):
    def polars():
        counts = data.polars.lazy().group_by("key").len()
        return counts.group_by(data.own_ids()).agg(pl.sum("len"), top=pl.max("len")).collect()

    peers = {POLARS: (polars, lambda counts: counts["len"].sum() == data.rows)}
    return Job(work, lambda report: np.array_equal(report.sizes, data.sizes), data.keys.nbytes, peers)


operation("skew")(lambda data: skew_job(data, partial(fp.skew, data.table, data.sql, "key")))


@operation("round_robin")
def _(data):
    start = int(fp.round_robin(1, data.count)[0])
    return beside_numpy(
        partial(fp.round_robin, data.rows, data.count),
        lambda: np.arange(start, start + data.rows, dtype=np.int32) % data.count,
        4 * data.rows,
    )


@operation("coalesce")
def _(data):
    groups = min(data.count, data.rows)
    expected = np.diff(np.arange(groups + 1) * data.rows // groups)
    return Job(
        lambda: fp.coalesce(data.rows, data.count).assignment,
        lambda found: np.array_equal(found, np.repeat(np.arange(groups), expected)),
        4 * data.rows,
    )


def plan_job(data, plan):
    sizes = data.keys % 1000 + 1
    share = int(sizes.sum()) // data.count + 1

    def check(assignment):
        return np.bincount(assignment, sizes).max() <= share + 1000

    return Job(lambda: plan(sizes, share).assignment, check, sizes.nbytes)


operation("balance")(lambda data: plan_job(data, lambda sizes, _: fp.balance(sizes, data.count)))
operation("coalesce_adaptive")(partial(plan_job, plan=partial(fp.coalesce_adaptive, min_size=1)))


@operation("Dataset.filter")
def _(data):
    check = partial(np.array_equal, np.flatnonzero(data.keys > 0))
    peers = {"Polars": (lambda: data.polars.filter(pl.col("key") > 0)["row"], check)}
    return Job(
        lambda: data.dataset().filter(pc.field("key") > 0).collect()["row"], check, data.table.nbytes, peers
    )


@operation("Dataset: select, map, union, prune, coalesce")
def _(data):
    def work():
        rows = data.dataset().select("row").map_partitions(lambda batches: batches)
        return rows.union(rows).prune(range(rows.num_partitions)).coalesce(2).partitions()

    return Job(work, data.has_every_row)


@operation("Dataset.partition_by")
def _(data):
    return Job(
        lambda: data.dataset().partition_by(data.sql, "key").partitions(),
        data.is_placed,
        data.table.nbytes,
        data.split_peer(),
    )


@operation("Dataset.repartition")
def _(data):
    def check(parts):
        return data.has_every_row(parts) and np.ptp(list(map(len, parts))) <= 8

    return Job(lambda: data.dataset().repartition(data.count).partitions(), check, data.table.nbytes)


@operation("Dataset.sort_by_key")
def _(data):
    expected = np.sort(data.keys)

    def check(table):
        return np.array_equal(data.keys[table["row"].to_numpy()], expected)

    peers = {"Polars": (partial(data.polars.sort, "key", maintain_order=True), check)}
    return Job(
        lambda: data.dataset().sort_by_key("key", data.count).collect(), check, data.table.nbytes, peers
    )


@operation("Dataset.filter_by_range")
def _(data):
    check = partial(np.array_equal, np.flatnonzero((data.keys >= 0) & (data.keys <= 2**62)))
    peers = {"Polars": (lambda: data.polars.filter(pl.col("key").is_between(0, 2**62))["row"], check)}
    return Job(
        lambda: data.dataset().filter_by_range(0, 2**62, "key").collect()["row"],
        check,
        data.table.nbytes,
        peers,
    )


@operation("Dataset.combine_by_key")
def _(data):
    return Job(
        lambda: data.dataset().combine_by_key("key", {"amount": "sum"}, data.sql).collect(),
        data.has_sums,
        2 * data.keys.nbytes,
        data.sum_peer(),
    )


@operation("Dataset.join")
def _(data):
    names = data.polars.select(pl.col("key").unique()).with_columns(twin=~pl.col("key"))
    right = fp.Dataset.from_table(names.to_arrow(), 2)

    def check(joined):
        return data.has_every_row([joined]) and np.array_equal(
            ~data.keys[joined["row"].to_numpy()], joined["twin"]
        )

    peers = {"Polars": (partial(data.polars.join, names, "key"), check)}
    return Job(lambda: data.dataset().join(right, "key", data.sql).collect(), check, data.table.nbytes, peers)


def writing(data, write):
    """Return work that calls ``write`` on a new path, and returns that path."""

    def work():
        write(path := data.new_path())
        return path

    return work


def holds_every_row(data, path):
    return data.has_every_row([pq.read_table(path, columns=["row"])])


@operation("Dataset.read and write")
def _(data):
    check = partial(holds_every_row, data)
    polars = writing(data, lambda out: pl.scan_parquet(data.parquet).sink_parquet(out, compression="snappy"))
    work = writing(data, lambda out: fp.Dataset.read(data.parquet).write(out, format="parquet"))
    return Job(work, check, data.table.nbytes, {"Polars": (polars, check)})


@operation("write_buckets")
def _(data):
    def polars(out):
        rows = data.polars.lazy().with_columns(bucket=data.own_ids(BUCKETS))
        folders = pl.PartitionBy(out, key="bucket", include_key=False)
        rows.sink_parquet(folders, compression="snappy", mkdir=True)

    peers = {POLARS: (writing(data, polars), partial(holds_every_row, data))}
    work = writing(data, lambda out: fp.write_buckets(data.table, out, "key", BUCKETS))
    return Job(work, data.is_bucketed, data.table.nbytes, peers)


@operation("verify_buckets")
def _(data):
    work = partial(fp.verify_buckets, data.buckets)
    return Job(work, lambda found: found.ok and found.num_rows == data.rows, data.keys.nbytes)


@operation("compact")
def _(data):
    return Job(writing(data, partial(fp.compact, data.buckets)), data.is_bucketed, data.table.nbytes)


@operation("pandas: assign")
def _(data):
    from pandas.util import hash_pandas_object

    frame = data.pandas
    peer = (
        lambda: hash_pandas_object(frame["key"], index=False) % data.count,
        lambda ids: len(ids) == data.rows and ids.max() < data.count,
    )
    peers = {f"pandas{OWN_HASH}": peer}
    return Job(lambda: frame.fastpart.assign(data.sql, "key"), data.has_ids, data.keys.nbytes, peers)


@operation("pandas: split")
def _(data):
    frame = data.pandas
    peer = (lambda: [part for _, part in frame.groupby(frame["key"] % data.count)], data.has_every_row)
    peers = {f"pandas{OWN_HASH}": peer}
    return Job(lambda: list(frame.fastpart.split(data.sql, "key")), data.is_placed, data.table.nbytes, peers)


operation("pandas: skew")(lambda data: skew_job(data, partial(data.pandas.fastpart.skew, data.sql, "key")))


@operation("Polars: assign")
def _(data):
    ids = pl.col("key").fastpart.assign(data.sql)
    own = partial(data.polars.select, data.own_ids())
    peers = {POLARS: (own, (data.polars["key"].hash() % data.count).to_frame().equals)}
    return Job(lambda: data.polars.select(ids).to_series(), data.has_ids, data.keys.nbytes, peers)


@operation("Polars: split")
def _(data):
    work = partial(data.polars.fastpart.split, data.sql, "key")
    return Job(lambda: list(work()), data.is_placed, data.table.nbytes, data.split_peer())


operation("Polars: skew")(lambda data: skew_job(data, partial(data.polars.fastpart.skew, data.sql, "key")))


def sum_of_ids_job(data, total, host, own_hash):
    """``total`` sums an SQL expression, in which ``place`` is our function."""
    peer = (partial(total, own_hash), lambda found: 0 <= found < data.rows * data.count)
    peers = {f"{host}{OWN_HASH}" if host == "DuckDB" else host: peer}
    return Job(partial(total, "place(key)"), lambda found: found == data.ids.sum(), data.keys.nbytes, peers)


@operation("DuckDB: assign")
def _(data):
    connection = duckdb.connect()
    connection.from_arrow(data.table.select(["key"])).create("keys")
    fastpart.plugins.duckdb.register(connection, "place", data.sql)

    def total(call):
        return connection.execute(f"SELECT sum({call}) FROM keys").fetchone()[0]

    return sum_of_ids_job(data, total, "DuckDB", f"hash(key) % {data.count}")


@operation("Dask: assign")
def _(data):
    ids = fastpart.plugins.dask.assign(dd.from_pandas(data.pandas, 8), data.sql, "key")
    ids.compute()  # Dask's first call on a frame is far slower than the rest.
    return Job(ids.compute, data.has_ids, data.keys.nbytes)


@operation("Dask: repartition")
def _(data):
    frame = dd.from_pandas(data.pandas, 8)
    ours = fastpart.plugins.dask.repartition(frame, data.sql, "key", shuffle_method="tasks")
    own = frame.shuffle("key", npartitions=data.count, shuffle_method="tasks")
    peers = {f"Dask{OWN_HASH}": (partial(dask.compute, *own.to_delayed()), data.has_every_row)}
    return Job(partial(dask.compute, *ours.to_delayed()), data.is_placed, data.table.nbytes, peers)


def command(*arguments):
    line = [sys.executable, "-m", "fastpart", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, check=True, text=True).stdout


@operation("fastpart assign")
def _(data):
    run = partial(command, "assign", data.parquet, "--by", "key", "-n", data.count, "-o")
    return Job(
        writing(data, lambda out: run(f"{out}.parquet")),
        lambda out: data.has_ids(pq.read_table(f"{out}.parquet", columns=["partition"])[0]),
        data.table.nbytes,
    )


@operation("fastpart skew")
def _(data):
    work = partial(command, "skew", data.parquet, "--by", "key", "-n", data.count, "--json")
    return Job(work, lambda text: json.loads(text)["sizes"] == data.sizes.tolist(), data.keys.nbytes)


@operation("fastpart bucket")
def _(data):
    work = writing(data, partial(command, "bucket", "--by", "key", "-n", BUCKETS, data.parquet))
    return Job(work, data.is_bucketed, data.table.nbytes)


@operation("fastpart verify")
def _(data):
    work = partial(command, "verify", data.buckets)
    return Job(work, lambda text: f"{data.rows:,} row" in text, data.keys.nbytes)


@operation("fastpart compact")
def _(data):
    return Job(writing(data, partial(command, "compact", data.buckets)), data.is_bucketed, data.table.nbytes)


@pytest.fixture(scope="module", params=SIZES)
def data(request, scaled, quick, tmp_path_factory):
    if quick and request.param == 100_000:
        pytest.skip("in quick mode it has the rows of the next size")
    folder = tmp_path_factory.mktemp("sizes")
    yield Input(request.param, scaled(request.param), folder)
    shutil.rmtree(folder)


def race_size(request, name, data, job):
    race_cell(request, name, f"{data.size:,} row{'s' * (data.size > 1)}", data.size, job)


@pytest.mark.parametrize("name", OPERATIONS)
def test_size(request, quick, data, name):
    if quick and name.startswith("fastpart ") and data.size != 100:
        pytest.skip("each case starts a process")
    race_size(request, name, data, OPERATIONS[name](data))


def test_pyspark(request, quick, data):
    if quick:
        pytest.skip("Spark takes longer to start than the rest takes to run")
    from fastpart.plugins.pyspark import partition_udf

    spark = request.getfixturevalue("spark")
    spark.udf.register("place", partition_udf(data.sql))
    keys = spark.read.parquet(str(data.parquet))

    def total(call):
        return keys.selectExpr(f"sum({call})").collect()[0][0]

    job = sum_of_ids_job(data, total, "Spark", f"pmod(hash(key), {data.count})")
    if data.size == 1:
        job.work()  # Start Spark's Python workers.
    race_size(request, "PySpark: assign", data, job)
