import datetime as dt
import json
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.io.formats.registry import get_format
from fastpart.io.manifest import Manifest
from fastpart.io.storage.location import locate
from fastpart.layouts.folder.registry import parse_layout
from fastpart.layouts.folder.spark import SparkLayout
from tests.io.files import count_rows, opened, read_all
from tests.io.stores import memory_store

bucket_of, file_name = SparkLayout.parse_bucket, SparkLayout.make_file_name
ORDERS = pa.table(
    {"id": [n * 37 % 101 for n in range(300)], "row": range(300), "shop": ["a", "b", None] * 100}
)


def by_bucket(path):
    found = {}
    for file in sorted(Path(path).rglob("*.parquet")):
        found.setdefault(bucket_of(file.name), []).extend(pq.ParquetFile(file).read().to_pylist())
    return found


def expected(table, count):
    ordered = table.sort_by("id")
    ids = fp.SqlHashPartitioner(count).assign(ordered["id"])
    return {bucket: ordered.filter(ids == bucket).to_pylist() for bucket in set(ids.tolist())}


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def parquet_file(table):
    pq.write_table(table, "in.parquet", row_group_size=64)
    return "in.parquet"


@pytest.mark.parametrize(
    "form",
    [
        pa.table,
        pa.Table.to_pandas,
        lambda table: table.to_pandas().set_index("id"),
        pl.from_arrow,
        lambda table: table.to_reader(50),
        lambda table: iter(table.to_batches(50)),
        lambda table: fp.Dataset.from_table(table, 3),
        parquet_file,
    ],
)
def test_each_bucket_is_one_sorted_file(form):
    done = fp.write_buckets(form(ORDERS), "t", by=["ID"], num_buckets=5, sort_by=["id"])
    assert by_bucket("t") == expected(ORDERS, 5)
    assert sorted(os.listdir("t")) == ["_fastpart.json", *(file.name for file in done.files)]
    assert (done.num_rows, len(done.files)) == (300, 5) and fp.verify_buckets("t").ok


def test_spilling_and_a_cap_on_files_change_no_row():
    random = np.random.default_rng(0)
    table = pa.table({"id": random.integers(0, 1 << 40, 150_000), "v": random.random(150_000)})
    done = fp.write_buckets(table, "t", "id", 3, "id", memory_limit="2MB", max_file_size="100KB")
    assert (
        all(70_000 < file.size <= 100 << 10 for file in done.files[:5])
        and max(f.size for f in done.files) <= 100 << 10
    )
    assert by_bucket("t") == expected(table, 3)


def test_empty_buckets_and_empty_tables():
    assert len(fp.write_buckets(ORDERS[:2], "t", "id", 9, partition_by="shop", write_empty=True).files) == 18
    assert fp.write_buckets(ORDERS[:0], "u", "id", 9).num_rows == 0
    assert pq.read_table("u") == ORDERS[:0] and fp.verify_buckets("u").ok
    fp.write_buckets(ORDERS[:0], "v", "id", 9, partition_by="shop")
    assert fp.verify_buckets("v").ok


@pytest.mark.parametrize(
    ("values", "folders"),
    [
        (["../x", "a'b", "é +}", "`[r]$x$"], ["..%2Fx", "a%27b", "é +}", "`%5Br%5D$x$"]),
        (["", None], ["__HIVE_DEFAULT_PARTITION__"]),
        (
            [dt.datetime(2020, 1, 2, 3, 4, 5, 120_000), dt.datetime(2020, 1, 10)],
            ["2020-01-02 03%3A04%3A05.12", "2020-01-10 00%3A00%3A00"],
        ),
        ([Decimal("1.50")], ["1.50"]),
        ([True], ["true"]),
    ],
)
def test_partition_folders_have_sparks_names(values, folders):
    done = fp.write_buckets(pa.table({"p": values, "id": [1] * len(values)}), "t", "id", 2, partition_by="p")
    assert sorted(os.listdir("t")) == sorted(["_fastpart.json", *(f"p={name}" for name in folders)])
    assert len(done.files) == len(folders) and done.num_rows == len(values)


def test_null_and_empty_folders_merge_in_order():
    table = pa.table({"p": ["", None, "", None], "q": ["x", "y", "y", "x"], "id": [1] * 4, "v": [1, 2, 3, 4]})
    done = fp.write_buckets(table, "t", "id", 1, "v", partition_by=["p", "q"])
    assert [row["v"] for row in by_bucket("t")[0]] == [1, 4, 2, 3] and len(done.files) == 2


def test_types_are_stored_as_spark_reads_them():
    table = pa.table(
        {
            "u32": pa.array([1], pa.uint32()),
            "u64": pa.array([2**63], pa.uint64()),
            "ns": pa.array([1000], pa.timestamp("ns", "Asia/Tokyo")),
            "coded": pa.array(["a"]).dictionary_encode(),
            "half": pa.array([np.float16(1.5)]),
            "nested": pa.array([[{"t": 1}]], pa.large_list(pa.struct({"t": pa.timestamp("s")}))),
            "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.uint8())),
            "nothing": pa.nulls(1),
            "view": pa.array([[1]], pa.list_view(pa.int8())),
        }
    )
    done = fp.write_buckets(table, "t", table.schema.names[:6], 50)
    assert [kind.replace("`", "") for kind in done.layout.columns.values()] == [
        *["bigint", "decimal(20,0)", "timestamp", "string", "float"],
        *["array<struct<t:timestamp_ntz>>", "map<string,smallint>", "int", "array<tinyint>"],
    ]
    assert pq.read_table("t").to_pylist() == table.to_pylist() and fp.verify_buckets("t").ok


def test_ddl_quotes_names_and_paths(tmp_path):
    done = fp.write_buckets(
        pa.table({"a`b": [1], "p q": ["x"]}), "it's\\${x}", "a`b", 2, "a`b", partition_by="p q"
    )
    assert done.ddl("db.my`t") == [
        "CREATE TABLE `db`.`my``t` (\n  `a``b` bigint,\n  `p q` string\n) USING parquet\n"
        "PARTITIONED BY (`p q`) CLUSTERED BY (`a``b`) SORTED BY (`a``b`) INTO 2 BUCKETS\n"
        f"LOCATION 'file:{tmp_path}/it\\'s\\\\\\u0024{{x}}'",
        "MSCK REPAIR TABLE `db`.`my``t`",
    ]


@pytest.mark.parametrize("filesystem", [None, memory_store()], ids=["disk", "store"])
def test_modes(filesystem, tmp_path):
    def write(table, count=4, **options):
        fp.write_buckets(table, tmp_path / "t", "id", count, filesystem=filesystem, **options)
        assert fp.verify_buckets(tmp_path / "t", filesystem=filesystem).ok
        return count_rows(opened(tmp_path / "t", filesystem=filesystem))

    assert write(ORDERS, mode="append") == 300
    with pytest.raises(FileExistsError):
        write(ORDERS)
    assert write(pa.table({"shop": [None], "row": [1], "id": [1]}), mode="append") == 301
    for options in [{"count": 8}, {"types": "int"}, {"sort_by": "id"}, {"partition_by": "shop"}]:
        with pytest.raises(ValueError, match="layout differs"):
            write(ORDERS, mode="append", **options)
    assert write(ORDERS[:10], mode="overwrite") == 10


def test_overwrite_spares_other_folders_and_its_own_source():
    os.mkdir("notes")
    Path("notes/secret").write_text("keep")
    fp.write_buckets(ORDERS, "t", "id", 4)
    fp.write_buckets(ORDERS, "u", "id", 4)
    Path("u/notes.txt").write_text("keep")
    before = snapshot()
    for source, path, cause in [
        (ORDERS, "notes", "no _fastpart.json"),
        (ORDERS, "u", "notes.txt"),
        ("t", "t", "the input"),
        ("t/*_00001*", "./t", "the input"),
        (fp.Dataset.read("t").coalesce(1), "t", "the input"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=cause):
            fp.write_buckets(source, path, "id", 4, mode="overwrite")
    assert snapshot() == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("step", ["Reading", "Writing"])
def test_a_fault_leaves_the_old_table(fault, step):
    def fail(now, share):
        if now == step and share:
            raise fault

    fp.write_buckets(ORDERS, "t", "id", 4)
    before = snapshot()
    with pytest.raises(fault):
        fp.write_buckets(ORDERS, "t", "id", 8, mode="replace", progress=fail)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (ORDERS, {"num_buckets": 0}, "between 1 and 100000"),
        (ORDERS, {"num_buckets": 100_001}, "between 1 and 100000"),
        (ORDERS, {"by": []}, "at least one"),
        (ORDERS, {"by": ["id", "ID"]}, "each once"),
        (ORDERS, {"partition_by": "id"}, "partition column"),
        (ORDERS, {"sort_by": "nope"}, "no column"),
        (ORDERS, {"mode": "upsert"}, "mode"),
        (ORDERS, {"scheme": "kafka"}, "spark-sql"),
        (ORDERS, {"types": {"row": "tinyint"}}, "'row'"),
        (pa.table({"id": [1], "ID": [1]}), {}, "letter case"),
        (pa.table({"id": [1], "${env:HOME}": [1]}), {}, "variable"),
        (pa.table({"id": [1], ".p": [1]}), {"partition_by": ".p"}, "would not read"),
        (pa.table({"id": [1], "p": [b"x"]}), {"partition_by": "p"}, "folder's name"),
        (pa.table({"id": [1], "t": [dt.time(1)]}), {}, "cannot read column 't'"),
        (pa.table({"id": [1], "t": pa.array([1], pa.timestamp("ns"))}), {}, "'t'"),
        (pd.DataFrame({"id": [1, None]}), {}, "types="),
        ([pa.record_batch({"id": [1]}), pa.record_batch({"id": ["1"]})], {}, "unlike schemas"),
        (5, {}, "got int"),
    ],
)
def test_refusals_leave_nothing(source, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fp.write_buckets(source, "t", **{"by": "id", "num_buckets": 2, **options})
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("name", "bucket"),
    [("x_3", 3), ("x_1.y_2.parquet", 2), ("000003_0", 0), ("x_00003-a.parquet", None), ("x_٣", None)],
)
def test_bucket_names_read_as_in_spark(name, bucket):
    assert bucket_of(name) == bucket


MANIFEST_1 = {
    "version": 1,
    "columns": {"id": "bigint"},
    "by": ["id"],
    "num_buckets": 4,
    "sort_by": [],
    "partition_by": [],
    "scheme": "spark-sql",
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["id", "bigint", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("id"), inner),
)


@given(st.dictionaries(st.sampled_from([*MANIFEST_1, "other"]), JSON, max_size=2))
def test_a_manifest_reads_or_is_refused(changes):
    Path("_fastpart.json").write_text(json.dumps(MANIFEST_1 | changes))
    try:
        assert parse_layout(Manifest.read(locate("."))).by == ["id"]
    except ValueError as error:
        assert changes and "cannot read the manifest" in str(error)


def test_a_dataset_of_csv_follows_the_rule_for_keys():
    Path("a.csv").write_text("id,zip\n1,007\n")
    with pytest.raises(ValueError, match="reads as whole numbers"):
        fp.write_buckets(fp.Dataset.read("a.csv"), "t", "id", 200)
    done = fp.write_buckets(fp.Dataset.read("a.csv"), "t", "id", 200, types="int")
    assert by_bucket("t") == {43: [{"id": 1, "zip": "007"}]} and done.layout.columns["id"] == "int"


def test_a_dataset_that_was_placed_by_another_type_moves_again():
    placed = fp.Dataset.from_table(ORDERS, 2).partition_by(fp.SqlHashPartitioner(5), "id", types="int")
    fp.write_buckets(placed, "t", "id", 5)
    assert fp.verify_buckets("t").ok


def test_a_cluster_writes_the_same_buckets(tmp_path):
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path / "dask"),
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        for at, source in enumerate([ORDERS, parquet_file(ORDERS), fp.Dataset.from_table(ORDERS, 3)]):
            fp.write_buckets(source, f"t{at}", "id", 5, "id", engine=client)
            assert by_bucket(f"t{at}") == expected(ORDERS, 5)


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["7", None]),
        pa.array([7, -1]),
        pa.array([True, False]),
        pa.array([1e300, float("-inf")]),
        pa.array([Decimal("1.50"), None]),
        pa.array([1, 10**7], pa.timestamp("us")),
    ],
)
def test_folders_read_back_with_the_types_that_were_written(values):
    table, rule = pa.table({"id": [1, 2], "place": values}), fp.SqlHashPartitioner(200)
    done = fp.write_buckets(table, "a b%20", "id", 1, partition_by="place")
    assert fp.Dataset.read(done.path).collect().sort_by("id").equals(table)
    assert read_all(opened(done.path, keys=["place"]).as_stored()).sort_by("id").equals(table)
    assert fp.skew(done.path, rule, "place").sizes.tolist() == fp.skew(table, rule, "place").sizes.tolist()


@given(
    st.integers(0, 99_999),
    st.integers(0, 2000),
    st.sampled_from(get_format("parquet").codecs),
    st.uuids().map(str),
)
def test_a_file_name_gives_back_its_bucket(bucket, number, codec, job):
    assert bucket_of(file_name(job, bucket, number, codec)) == bucket


@given(st.lists(st.sampled_from(["_", ".", "_0", "12", "x", "-", "٣", " "]), max_size=8).map("".join))
def test_any_name_gives_its_last_number_that_ends_it_or_a_dot_follows(name):
    tails = [
        tail.partition(".")[0] for tail in (name[at + 1 :] for at, char in enumerate(name) if char == "_")
    ]
    numbers = [int(tail) for tail in tails if tail.isascii() and tail.isdigit()]
    assert bucket_of(name) == (numbers[-1] if numbers else None)


@given(st.integers(0, 130), st.integers(0, 9), st.binary(max_size=3))
def test_a_manifest_with_damaged_bytes_reads_or_is_refused(at, cut, junk):
    text = json.dumps(MANIFEST_1).encode()
    Path("_fastpart.json").write_bytes(text[:at] + junk + text[at + cut :])
    try:
        assert parse_layout(Manifest.read(locate("."))).by == ["id"]
    except ValueError as error:
        assert "cannot read the manifest" in str(error)


@pytest.mark.parametrize(
    "wrap", [pa.list_, lambda inner: pa.struct({"a": inner}), lambda inner: pa.map_(pa.string(), inner)]
)
def test_a_column_too_deep_for_the_manifest_is_refused(wrap):
    deepest = pa.int64()
    for _ in range(32):
        deepest = wrap(deepest)
    rows = pa.table({"id": [1], "fits": pa.nulls(1, deepest)})
    fp.write_buckets(rows, "t", "id", 2)
    deeper = rows.append_column("deep", pa.nulls(1, wrap(deepest)))
    with pytest.raises(ValueError, match="'deep' is nested more than 32 levels"):
        fp.write_buckets(deeper, "t", mode="append", add_columns=True)
    assert fp.open_table("t").lookup([1]).to_pylist() == rows.to_pylist()
