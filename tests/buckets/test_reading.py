"""Datasets and look-ups that use a table's buckets."""

import datetime as dt
import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.cli import cli
from fastpart.keys.names import SortColumn
from fastpart.shuffle.merging import merge_streams
from tests.io.scan.watching import watch_reads
from tests.lineage.clusters import two_workers

KEYS = np.r_[9, 7, 10, np.random.default_rng(0).integers(0, 300, 897)]
ORDERS = pa.table(
    {
        "id": pa.array(KEYS, mask=KEYS == 7),
        "n": range(900),
        "day": KEYS % 3,
        "text": [f"t{at % 11}" for at in range(900)],
    }
)
NAMES = pa.table({"id": range(0, 400, 2), "name": list(map(str, range(200)))})
ID = pc.field("id")


def table(rows, path, count, sort_by="id", appends=1, **options):
    for part in np.array_split(np.arange(len(rows)), appends):
        fp.write_buckets(rows.take(part), path, "id", count, sort_by, mode="append", **options)
    return fp.open_table(path).dataset()


def bag(rows):
    rows = rows.collect() if isinstance(rows, fp.Dataset) else rows
    return sorted(map(repr, rows.select(sorted(rows.column_names)).to_pylist()))


@pytest.fixture
def reads(monkeypatch):
    return watch_reads(monkeypatch)


@pytest.mark.parametrize("appends", [1, 3, 20])
def test_a_partition_is_a_bucket_in_its_order(appends):
    table(ORDERS, "t", 4, appends=appends, partition_by="day")
    rows = fp.Dataset.read("t")
    assert (rows.partitioner, rows.keys) == (fp.SqlHashPartitioner(4), ["id"])
    for bucket, part in enumerate(rows.partitions()):
        assert set(rows.partitioner.assign(part["id"])) == {bucket}
        assert part["id"].to_pylist() == sorted(
            part["id"].to_pylist(), key=lambda key: -1 if key is None else key
        )
    assert bag(rows) == bag(ORDERS) and rows.count() == 900
    assert (
        fp.Dataset.read("t", 2).partitioner is None
        and fp.Dataset.read("t", types={"id": "int"}).partitioner is None
    )
    assert fp.Dataset.read("t/day=1").keys == fp.Dataset.read("t", types={"n": "int"}).keys == ["id"]


@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
@pytest.mark.parametrize(
    ("ours", "theirs", "sort_by"), [(4, 4, "id"), (12, 3, "id"), (2, 64, "id"), (8, 4, None)]
)
def test_joins_need_no_shuffle(how, ours, theirs, sort_by):
    joined = table(ORDERS, "a", ours, sort_by, 2).join(table(NAMES, "b", theirs), "id", how=how)
    assert len(joined.stages()) == 1 and joined.num_partitions == min(ours, theirs)
    expected = duckdb.sql(f"SELECT * FROM ORDERS {how} JOIN NAMES USING (id)").to_arrow_table()
    assert bag(joined) == bag(expected) and joined.count() == len(expected)


@pytest.mark.parametrize("count", [2, 8, 32])
def test_steps_on_the_key_take_any_multiple(count):
    rows, rule = table(ORDERS, "t", 8, appends=2), fp.SqlHashPartitioner(count)
    plain, wanted = fp.Dataset.from_table(ORDERS), {"n": ["sum", "max"], "text": "min"}
    for step in (
        lambda ds: ds.partition_by(rule, "id", sort_by="id"),
        lambda ds: ds.combine_by_key("id", wanted, rule),
    ):
        assert len(step(rows).stages()) == 1
        assert list(map(bag, step(rows).partitions())) == list(map(bag, step(plain).partitions()))
    assert len(rows.partition_by(6, "id").stages()) == 2


def test_an_order_that_was_asked_for_outlasts_its_column():
    rows = table(ORDERS, "t", 1, "n", 3, partition_by="day").partition_by(1, "id", sort_by="n")
    assert rows.select("text").collect()["text"].equals(ORDERS["text"])


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=5), st.integers(1, 5))
def test_a_merge_is_stable(runs, size):
    tables = [
        pa.table({"k": pa.array(sorted(run), pa.int8()), "run": pa.array([at] * len(run), pa.int8())})
        for at, run in enumerate(runs)
    ]
    merged = merge_streams([each.to_batches(size) for each in tables], [SortColumn("k")])
    assert [(row["k"], row["run"]) for part in merged for row in part.to_pylist()] == sorted(
        (k, at) for at, run in enumerate(runs) for k in run
    )


@pytest.mark.parametrize("fault", ["holds a key of bucket", "is not sorted"])
def test_a_file_that_belies_its_table_is_named(fault):
    table(ORDERS, "a", 4)
    first, second = sorted(Path("a").glob("*.parquet"))[:2]
    rows = pq.read_table(first)
    pq.write_table(
        rows[::-1]
        if "sorted" in fault
        else pa.concat_tables([rows, pq.read_table(second)[-1:]]).sort_by("id"),
        first,
    )
    rows, names = fp.Dataset.read("a"), table(NAMES, "b", 4)
    for job in (rows.join(names, "id").count, rows.combine_by_key("id", {"n": "sum"}).collect):
        with pytest.raises(fp.BrokenTableError, match=f"{first.name} .*{fault}"):
            job()


def test_only_what_is_needed_is_opened_and_decoded(reads):
    rows = table(ORDERS, "t", 8, partition_by="day")
    assert not reads.opened
    found = rows.filter((ID == 9) & (pc.add(pc.field("day"), 1) == 1)).select("n").collect()
    assert found["n"].to_pylist() == np.flatnonzero(KEYS == 9).tolist()
    assert len(set(reads.opened)) == 1 and reads.columns == {"id", "n"}
    reads.opened.clear()
    assert rows.filter(ID.isin([9, 10]) | (ID == 9)).count() == np.isin(KEYS, [9, 10]).sum()
    assert len(set(reads.opened)) <= 6
    reads.columns.clear()
    rows.with_columns(twice=pc.field("n") * 2, unused=pc.utf8_upper(pc.field("text"))).join(
        table(NAMES, "b", 8), "id"
    ).select("twice").collect()
    assert reads.columns == {"id", "n"}


def test_row_groups_are_skipped_in_any_parquet_file(reads):
    pq.write_table(ORDERS, "plain.parquet", row_group_size=100)
    assert (
        fp.Dataset.read("plain.parquet").filter(pc.field("n") >= 750).count() == 150
        and len(reads.row_counts) == 2
    )


def _tests(name, values):
    column, value = pc.field(name), st.sampled_from(values)
    compared = st.builds(
        lambda how, each: getattr(pc, how)(column, each),
        st.sampled_from(["equal", "not_equal", "less", "greater_equal"]),
        value,
    )
    return (
        compared
        | st.lists(value, min_size=1, max_size=3).map(column.isin)
        | st.sampled_from([column.is_null(), column.is_valid()])
    )


def test_skipping_never_loses_a_row():
    rows = pa.table(
        {
            "id": [None, None, *range(38)],
            "s": [None, "é", *"abcdefghijklmnopqrs" * 2],
            "f": [1.0, float("nan")] * 20,
            "day": [1, None, 2, 2] * 10,
        }
    )
    pq.write_table(rows, "plain.parquet", row_group_size=2)
    sources = [fp.Dataset.read("plain.parquet"), table(rows, "t", 5, partition_by="day")]
    leaves = (
        _tests("id", [0, 5, 6, 37, 99])
        | _tests("s", ["a", "k", "é"])
        | _tests("f", [1.0, 5.0])
        | _tests("day", [1, 2])
    )

    @given(
        st.lists(
            st.recursive(
                leaves,
                lambda each: st.builds(
                    lambda a, b, how: [a & b, a | b, ~a][how], each, each, st.integers(0, 2)
                ),
                max_leaves=3,
            ),
            min_size=4,
            max_size=4,
        )
    )
    def check(conditions):
        for condition in conditions:
            assert [bag(each.filter(condition)) for each in sources] == [
                bag(fp.Dataset.from_table(rows).filter(condition))
            ] * 2

    check()


@pytest.mark.parametrize(
    ("kind", "values", "asked"),
    [
        (pa.int32(), [1, 2, None], "2"),
        (pa.string(), ["1", "2", None], 2),
        (pa.date32(), [dt.date(2020, 1, 1), dt.date(2020, 1, 2), None], "2020-01-02"),
        (pa.decimal128(9, 2), [Decimal(1), Decimal("2.5"), None], 2.5),
        (pa.decimal128(30, 2), [Decimal(-1), Decimal(-2), None], -2),
        (pa.timestamp("us", "UTC"), [1, 10**6, None], "1970-01-01T01:00:01+01:00"),
        (pa.float64(), [1.0, -0.0, None], 0),
        (pa.float64(), [1.0, float("nan"), None], float("nan")),
    ],
)
def test_a_lookup_casts_its_keys(kind, values, asked):
    table(pa.table({"id": pa.array(values, kind), "n": [0, 1, 2]}), "t", 2)
    opened = fp.open_table("t")
    assert opened.lookup([asked, asked], ["n"]).to_pydict() == {"n": [1]}
    assert opened.lookup([None])["n"].to_pylist() == [2] and opened.lookup([]).schema == opened.schema


def test_a_lookup_reads_its_bucket_and_row_group_alone(reads):
    table(pa.table({"id": range(200_000), "n": range(200_000)}), "t", 4, memory_limit="256KB")
    assert fp.open_table("t").lookup(np.array([123_456]))["n"].to_pylist() == [123_456]
    assert (len(reads.opened), len(reads.row_counts)) == (1, 1)
    with pytest.raises(fp.RefusedKeyError, match=r"1\.5"):
        fp.open_table("t").lookup([1.5])


def test_keys_of_several_columns_and_the_command():
    fp.write_buckets(ORDERS, "t", ["text", "n"], 4)
    opened = fp.open_table("t")
    for keys in (
        [("t3", 3), ("t3", 4)],
        pa.table({"N": [3], "text": ["t3"]}),
        pl.DataFrame({"text": ["t3"], "n": [3]}),
    ):
        assert opened.lookup(keys).to_pylist() == ORDERS[3:4].to_pylist()
    with pytest.raises(ValueError, match="tuple of text, n"):
        opened.lookup(["t3", 3])
    assert CliRunner().invoke(cli, ["lookup", "t", "t3,3", "--columns", "n"]).stdout == "n\n3\n"


def test_a_table_without_a_manifest_opens_by_its_ddl():
    table(ORDERS, "t", 4, partition_by="day")
    with pytest.raises(ValueError, match="num_buckets is 4 in the table, but 8 was given"):
        fp.open_table("t", "id", 8)
    Path("t/_fastpart.json").unlink()
    with pytest.raises(ValueError, match="give by= and num_buckets="):
        fp.open_table("t")
    opened = fp.open_table("t", by="ID", num_buckets=4, sort_by="id", types={"day": "bigint"})
    assert bag(opened.dataset()) == bag(ORDERS) and "`day` bigint" in opened.ddl("t")[0]
    with pytest.raises(fp.BrokenTableError, match="holds a key of bucket"):
        fp.open_table("t", "id", 8).dataset().collect()
    with pytest.raises(fp.BrokenTableError, match="not named for any of the table's 2"):
        fp.open_table("t", "id", 2)


def test_a_table_that_was_overwritten_meanwhile_raises():
    rows = table(ORDERS, "t", 2)
    fp.write_buckets(ORDERS, "t", mode="overwrite")
    with pytest.raises(OSError, match="changed or gone"):
        rows.collect()


def test_other_libraries_take_a_dataset_as_it_is():
    rows = table(ORDERS, "t", 4).with_columns(n=pc.field("n") + 1)
    assert duckdb.sql("SELECT sum(n) AS total FROM rows").to_arrow_table()["total"][0].as_py() == 450 * 901
    assert pl.DataFrame(rows)["n"].sum() == 450 * 901 and pa.table(rows).equals(rows.collect())
    assert (
        rows.head(5).equals(rows.collect()[:5])
        and rows.head(0).schema == rows.schema
        and len(rows.head(10**6)) == 900
    )
    assert rows.keys == ["id"] and rows.with_columns(id=ID + 1).partitioner is None


def test_pandas_keeps_its_decimals_and_its_gaps():
    money = pa.table({"id": [1, 2], "price": pa.array([Decimal("1.50"), None], pa.decimal128(15, 2))})
    assert (
        fp.Dataset.from_table(money, 2)
        .map_partitions(lambda rows: rows.read_pandas())
        .collect()
        .equals(money)
    )
    fp.write_buckets(ORDERS.to_pandas().astype({"id": "Int64"}), "t", "id", 2)
    assert fp.Dataset.read("t").collect().to_pandas()["id"].dtype == "Int64"


def test_on_a_store(s3):
    path = s3.new_folder()
    for half in (ORDERS[:450], ORDERS[450:]):
        fp.write_buckets(half, path, "id", 4, "id", mode="append", filesystem=s3.filesystem)
    opened = fp.open_table(path, filesystem=s3.filesystem)
    assert bag(opened.dataset().filter(ID < 50)) == bag(ORDERS.filter(ID < 50))
    assert bag(opened.lookup([9])) == bag(ORDERS.filter(ID == 9))
    assert fp.compact(path, filesystem=s3.filesystem).files_after == 4
    assert bag(fp.Dataset.read(path, filesystem=s3.filesystem)) == bag(ORDERS)


def test_on_dask(tmp_path):
    joined = (
        table(ORDERS, "a", 8, appends=2)
        .filter(ID > 4)
        .join(table(NAMES, "b", 4), "id")
        .combine_by_key("id", {"n": "sum"}, 8)
    )
    with two_workers(tmp_path) as client:
        assert joined.collect(client).equals(joined.collect()) and joined.head(3, client).equals(
            joined.head(3)
        )
        assert joined.count(client) == joined.count()


def test_a_table_of_the_first_release_takes_all_of_this():
    from tests.buckets.released.write import ROWS

    shutil.copytree(Path(__file__).parent / "released/hourly", "t")
    assert bag(fp.Dataset.read("t")) == bag(ROWS) and bag(fp.open_table("t").lookup([3])) == bag(ROWS[3:4])
    fp.write_buckets(ROWS, "t", mode="append")
    fp.write_buckets(ROWS[:1], "t", mode="overwrite_partitions")
    fp.compact("t")
    with pytest.warns(fp.CommitWarning):
        fp.write_buckets("t", "t", num_buckets=3, mode="replace")
    odd = ROWS.take(list(range(1, 12, 2)))
    assert bag(fp.Dataset.read("t")) == bag(pa.concat_tables([ROWS[:1], odd, odd])) and fp.verify_buckets("t")


@pytest.mark.parametrize(
    "kind",
    [pa.timestamp("s"), pa.timestamp("ms", "UTC"), pa.timestamp("ns"), pa.date64(), pa.date32()],
    ids=str,
)
def test_times_are_skipped_in_the_unit_that_they_are_stored_in(kind, reads):
    days = pa.array([dt.datetime(2020, 1, day) for day in range(1, 9)]).cast(kind)
    pq.write_table(pa.table({"at": days}), "times.parquet", row_group_size=2)
    rows = fp.Dataset.read("times.parquet")
    assert rows.filter(pc.field("at") > days.cast(rows.schema.types[0])[5]).count() == 2
    assert len(reads.row_counts) == 1 or kind in (pa.timestamp("s"), pa.date64())
