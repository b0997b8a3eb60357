"""Real Spark reads our tables, and we read its."""

import datetime as dt
import runpy
import subprocess
import sysconfig
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.cli import cli
from tests.buckets.change.month import run_month
from tests.buckets.change.rows import events, in_order, read
from tests.buckets.table_kinds import Tables
from tests.buckets.test_folder_values import FOLDER_NAMES

pytestmark = pytest.mark.live

SETTINGS = {
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.sources.bucketing.autoBucketedScan.enabled": "false",
    "spark.sql.legacy.bucketedTableScan.outputOrdering": "true",  # Spark then relies on our order too.
    "spark.sql.session.timeZone": "America/Los_Angeles",
    "spark.sql.codegen.wholeStage": "false",  # Compiling takes longer than these queries.
}
START = dt.datetime(2020, 1, 1, tzinfo=dt.UTC)
VALUES = {
    "int": (pa.int32(), lambda n: n - 9),
    "bigint": (pa.int64(), lambda n: (n - 9) << 40),
    "string": (pa.string(), lambda n: "é😀x"[: n % 4] + str(n)),
    "date": (pa.date32(), lambda n: START.date() + dt.timedelta(n)),
    "timestamp": (pa.timestamp("ns", "Asia/Tokyo"), lambda n: START + dt.timedelta(microseconds=n * 999_999)),
    "decimal": (pa.decimal128(12, 2), lambda n: Decimal(n - 9) / 4),
    "wide": (pa.decimal128(25, 2), lambda n: Decimal(n - 9) * 64),
}
# Each of 30 keys twice, and four nulls.
ROWS = pa.table(
    {"n": range(64), "p": ["a/b", "é"] * 32}
    | {
        name: pa.array([make(n % 30) for n in range(60)] + [None] * 4, kind)
        for name, (kind, make) in VALUES.items()
    }
)


@pytest.fixture
def sql(spark):
    before = {name: spark.conf.get(name) for name in SETTINGS}
    for name, value in SETTINGS.items():
        spark.conf.set(name, value)
    spark.sql("CREATE DATABASE buckets")
    spark.sql("USE buckets")
    yield spark.sql
    spark.sql("USE default")
    spark.sql("DROP DATABASE buckets CASCADE")
    for name, value in before.items():
        spark.conf.set(name, value)


def declare(sql, table, name):
    for statement in table.ddl(name):
        sql(statement)


def plan(frame):
    return frame._jdf.queryExecution().executedPlan().toString()


def sparks_own(sql, source, by, folder):
    keys = ", ".join(by)
    sql(
        f"CREATE TABLE theirs USING parquet CLUSTERED BY ({keys}) SORTED BY ({keys}) INTO 4 BUCKETS "
        f"LOCATION '{folder}' AS SELECT /*+ COALESCE(1) */ * FROM {source}"
    )


@pytest.mark.parametrize("by", [*([name] for name in VALUES), ["string", "int"]], ids="-".join)
def test_spark_joins_without_a_shuffle_and_prunes(spark, sql, tmp_path, by):
    for half in (ROWS[:32], ROWS[32:]):
        table = fp.write_buckets(half, "ours", by, 4, by, partition_by="p", mode="append")
    declare(sql, table, "ours")
    spark.createDataFrame(ROWS.select(["n", *by])).createOrReplaceTempView("bucket_rows")
    sparks_own(sql, "bucket_rows", by, tmp_path / "theirs")
    joined = sql(f"SELECT ours.n, theirs.n, p FROM ours JOIN theirs USING ({', '.join(by)})")
    assert "Exchange" not in plan(joined)
    assert sorted(map(tuple, joined.collect())) == [
        (ours, theirs, ROWS["p"][ours].as_py())
        for ours in range(60)
        for theirs in (ours % 30, ours % 30 + 30)
    ]
    assert fp.verify_buckets("theirs", by, 4, by).ok
    if len(by) == 1:
        key = f"CAST('{ROWS[by[0]][7].as_py()}' AS {table.layout.columns[by[0]]})"
        for condition, rows in [(f"= {key}", [7, 37]), ("IS NULL", [60, 61, 62, 63])]:
            found = sql(f"SELECT n FROM ours WHERE {by[0]} {condition}")
            assert "SelectedBucketsCount: 1 out of 4" in plan(found)
            assert sorted(row.n for row in found.collect()) == rows


def test_names_paths_and_folder_values_reach_spark_as_they_were(sql):
    table = pa.table(
        {
            "a`b 'é": pa.array([1, 2, 3, 4], pa.uint32()),
            "s": [{"x y": 1}] * 4,
            "span": pa.array([1, 2, 3, None], pa.duration("s")),
            "p=q": ["../x", "a'b `[red]` $x$ é%41", "007", None],
            "at": pa.array([START.replace(microsecond=120, tzinfo=None)] * 4),
            "day": [dt.date(2020, 1, 2)] * 4,
            "d": [Decimal("1.50")] * 4,
            "f": [1e10, 0.1, float("inf"), None],
        }
    )
    names = table.schema.names
    done = fp.write_buckets(table, "it's [red] `$x$` ${x} é%41", names[0], 2, partition_by=names[3:])
    declare(sql, done, "odd")
    assert (
        sql("SELECT * FROM odd").toArrow().sort_by([(pa.compute.field(0), "ascending")]).to_pylist()
        == table.to_pylist()
    )


def test_spark_sees_the_column_that_assign_adds_to_its_files(spark, sql, tmp_path):
    sql("SELECT id, TIMESTAMP '9999-01-01 00:00:00Z' AS t FROM range(20)").write.parquet(str(tmp_path / "in"))
    cli(["assign", "in", "--by", "id", "--by", "t", "-n", "7", "-o", "out.parquet"], standalone_mode=False)
    placed = spark.read.parquet(str(tmp_path / "out.parquet"))
    assert placed.where("`partition` = pmod(hash(id, t), 7)").count() == 20


def test_tpch_orders_join_lineitem_after_compaction(sql, tmp_path):
    generator = Path(sysconfig.get_path("scripts"), "tpchgen-cli")
    options = ["--scale-factor=0.01", "--tables=orders,lineitem", "--output-dir=."]
    subprocess.run([generator, "parquet", *options], check=True, capture_output=True)
    orders, lineitem = (pq.read_table(f"{name}.parquet") for name in ("orders", "lineitem"))
    for part in (orders[:5000], orders[5000:]):
        table = fp.write_buckets(part, "small", "o_orderkey", 4, "o_orderkey", mode="append")
    fp.compact("small", "orders")
    sql(table.ddl("orders", location=str(tmp_path / "orders"))[0])
    sparks_own(sql, f"parquet.`{tmp_path}/lineitem.parquet`", ["l_orderkey"], tmp_path / "theirs")
    joined = sql(
        "SELECT l_orderkey, l_linenumber, o_totalprice FROM orders JOIN theirs ON o_orderkey = l_orderkey"
    )
    assert "Exchange" not in plan(joined) and "Sort [" not in plan(joined)
    price = dict(zip(orders["o_orderkey"].to_pylist(), orders["o_totalprice"].to_pylist(), strict=True))
    lines = zip(lineitem["l_orderkey"].to_pylist(), lineitem["l_linenumber"].to_pylist(), strict=True)
    assert sorted(zip(*joined.toArrow().to_pydict().values(), strict=True)) == sorted(
        (key, line, price[key]) for key, line in lines
    )
    assert fp.verify_buckets("theirs", "l_orderkey", 4, "l_orderkey").ok


def test_a_week_of_writes_in_turn(spark, sql, tmp_path):
    job, counts = runpy.run_path(Path(__file__).parents[2] / "examples/nightly_table.py"), []

    def agree():
        theirs = sql("SELECT * FROM orders JOIN customers USING (customer)")
        ours = job["joined"](tmp_path)
        assert "Exchange" not in plan(theirs) and len(ours.stages()) == 1
        ducks = duckdb.sql(
            "SELECT * FROM read_parquet('orders/*/*.parquet', union_by_name = true) JOIN 'customers/*.parquet' USING (customer)"
        )
        found = [
            sorted(map(repr, rows.select(theirs.columns).to_pylist()))
            for rows in (theirs.toArrow(), ours.collect(), ducks.to_arrow_table())
        ]
        assert found[0] == found[1] == found[2]
        counts.append(len(found[0]))

    for _ in job["week"](spark, tmp_path):
        agree()
    sql("ALTER TABLE orders ADD COLUMNS (rush boolean)")
    sql("INSERT OVERWRITE orders SELECT id, 1, 'x', true, 8 FROM range(5)")
    (tmp_path / "orders/_fastpart.json").unlink(missing_ok=True)
    fp.write_buckets(job["sales"](8), "orders", "customer", 4, "customer", mode="append", add_columns=True)
    sql("REFRESH TABLE orders")
    agree()
    assert counts == [49, 89, 136, 144, 189, 219, 219, 214, 214, 47]


def test_timestamp_folders_are_the_ones_that_spark_adds(sql, tmp_path):
    times = pa.array([START.replace(tzinfo=None), START.replace(microsecond=120_000, tzinfo=None)])
    declare(
        sql, fp.write_buckets(pa.table({"id": [1, 2], "at": times}), "t", "id", 1, partition_by="at"), "t"
    )
    ours = sorted(Path("t").glob("at=*"))
    sql(
        "INSERT INTO t VALUES (3, TIMESTAMP_NTZ '2020-01-01 00:00:00'), (4, TIMESTAMP_NTZ '2020-01-01 00:00:00.12')"
    )
    assert sorted(Path("t").glob("at=*")) == ours and fp.Dataset.read("t").count() == 4


@pytest.mark.parametrize("kind", FOLDER_NAMES, ids=str)
def test_spark_names_the_folders_of_floats_alike(spark, tmp_path, kind):
    values = pa.array(FOLDER_NAMES[kind]).cast(kind)
    spark.createDataFrame(pa.table({"id": range(len(values)), "p": values})).write.partitionBy("p").parquet(
        str(tmp_path / "t")
    )
    assert sorted(each.name for each in Path("t").glob("p=*")) == sorted(
        f"p={name}" for name in FOLDER_NAMES[kind]
    )


def test_spark_finds_a_nan_in_a_late_row_group_and_a_new_field(sql):
    fp.write_buckets(
        {"id": range(100_000), "x": [1.0] * 99_999 + [float("nan")], "s": [{"a": 1}] * 100_000},
        "t",
        "id",
        1,
        memory_limit="1MB",
    )
    with pytest.warns(fp.CommitWarning):
        wider = fp.write_buckets(
            {"id": [-1], "x": [9.0], "s": [{"b": "new", "A": 2}]}, "t", mode="append", add_columns=True
        )
    declare(sql, wider, "wider")
    assert list(map(tuple, sql("SELECT id, s.a, s.b FROM wider WHERE x > 5 ORDER BY id").collect())) == [
        (-1, 2, "new"),
        (99_999, 1, None),
    ]


def test_spark_sees_no_change_after_a_compaction(spark, tmp_path):
    columns = "id, timestamp'9999-12-31 10:00:00' AS at, 1.5 AS price, array(named_struct('a', map(1, 'b'))) AS nested"
    spark.sql(f"SELECT {columns} FROM range(0, 4, 1, 2)").write.parquet(folder := str(tmp_path / "t"))

    def read():
        return (rows := spark.read.parquet(folder)).schema, rows.orderBy("id").toArrow().to_pylist()

    before = read()
    assert fp.compact(folder).files_after == 1 and read() == before


def test_it_joins_a_month_of_changes_without_a_shuffle(sql):
    table, _ = run_month(Tables("spark-sql"), seed=2)
    fp.upsert(events((1, 1, 99, "last", 0)), table, ["user", "id"])
    declare(sql, fp.open_table(table), "month")
    declare(sql, fp.write_buckets({"user": range(12)}, "users", "user", 4, "user"), "users")
    joined = sql("SELECT * FROM month LEFT JOIN users USING (`user`)")
    assert "Exchange" not in plan(joined) and in_order(joined.toArrow()) == read(table)
