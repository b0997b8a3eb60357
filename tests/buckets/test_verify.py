import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp

TABLE = pa.table({"id": range(400), "shop": list("abcde") * 80})
SQL = fp.SqlHashPartitioner(8)


def lay_out(ids, name="x_{:05d}.parquet", table=TABLE):
    os.makedirs("t", exist_ok=True)
    for bucket in np.unique(ids):
        pq.write_table(table.filter(ids == bucket), "t/" + name.format(bucket))


def kinds(**options):
    found = fp.verify_buckets("t", **{"by": "id", "num_buckets": 8, **options})
    return [(problem.file, problem.kind) for problem in found.problems]


@pytest.mark.parametrize(
    ("ids", "explanation"),
    [
        (SQL.assign(TABLE["id"], types="int"), "id as int"),
        (SQL.assign(TABLE["id"].cast(pa.string())), "id as string"),
        (fp.SqlHashPartitioner(5).assign(TABLE["id"]), "5 buckets"),
        (fp.SqlHashPartitioner(16).assign(TABLE["id"]), "16 buckets"),
        (fp.SqlHashPartitioner(13).assign(TABLE["id"], types="int"), "id as int and 13 buckets"),
        (fp.IcebergPartitioner(8).assign(TABLE["id"]), "the scheme iceberg"),
        (np.random.default_rng(0).integers(0, 8, 400), None),
    ],
    ids=range(7),
)
def test_misplaced_rows_are_counted_and_explained(ids, explanation):
    lay_out(ids)
    found = fp.verify_buckets("t", by=["id"], num_buckets=8)
    assert not found.ok and found.misplaced_rows == np.count_nonzero(ids != SQL.assign(TABLE["id"]))
    assert found.explanations == ([f"They would be in place with {explanation}."] if explanation else [])


def test_the_order_of_key_columns_and_hives_names_are_explained():
    lay_out(SQL.assign(TABLE), "{:06d}_0")
    (explanation,) = fp.verify_buckets("t", ["shop", "id"], 8).explanations
    assert "where Hive puts it and the key (id, shop)" in explanation


def test_each_fault_is_reported_by_file():
    lay_out(SQL.assign(TABLE["id"]))
    assert kinds(sort_by="id") == []
    os.rename("t/x_00000.parquet", "t/part-0.parquet")
    pq.write_table(pq.read_table("t/x_00001.parquet").sort_by("shop"), "t/x_00001.parquet")
    pq.write_table(
        pq.read_table("t/x_00002.parquet").cast(pa.schema({"id": "int32", "shop": "string"})),
        "t/x_00002.parquet",
    )
    Path("t/x_00003.parquet").write_text("damaged")
    pq.write_table(TABLE.select(["shop"]), "t/x_00004.parquet")
    os.rename("t/x_00007.parquet", "t/x_00008.parquet")
    assert kinds(sort_by="id") == [
        ("part-0.parquet", "name"),
        ("x_00001.parquet", "order"),
        ("x_00002.parquet", "type"),
        ("x_00003.parquet", "unreadable"),
        ("x_00004.parquet", "type"),
        ("x_00008.parquet", "bucket"),
        ("x_00008.parquet", "misplaced"),
    ]


def test_order_is_sparks_and_holds_across_row_groups():
    os.mkdir("t")
    for values, ok in [
        ([None, -0.0, 0.0, np.nan], True),
        ([1.0, 3.0, 2.0, 4.0], False),
        ([1.0, 2.0, None], False),
    ]:
        pq.write_table(pa.table({"id": values}), "t/x_0.parquet", row_group_size=2)
        assert fp.verify_buckets("t", "id", 1, "id").ok == ok


def test_only_key_columns_are_read():
    lay_out(SQL.assign(TABLE["id"]))
    start = pq.read_metadata("t/x_00000.parquet").row_group(0).column(1).dictionary_page_offset
    with open("t/x_00000.parquet", "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 20)
    assert kinds() == [] and kinds(sort_by=["id", "shop"]) == [("x_00000.parquet", "unreadable")]


def test_a_file_outside_the_partition_folders_is_reported():
    name = fp.write_buckets(TABLE, "t", "id", 8, partition_by="shop").files[0].name
    os.rename(f"t/{name}", f"t/{Path(name).name}")
    assert kinds() == [(Path(name).name, "folder")]


def test_what_cannot_be_checked_is_an_error():
    lay_out(SQL.assign(TABLE["id"]))
    with pytest.raises(ValueError, match="give its key columns"):
        fp.verify_buckets("t")
    with pytest.raises(ValueError, match="no column 'nope'"):
        fp.verify_buckets("t", "nope", 8)
    with pytest.raises(FileNotFoundError):
        fp.verify_buckets("missing")


@pytest.mark.parametrize("seed", range(10))
def test_no_explanation_is_offered_that_chance_could_give(seed):
    """A few rows in random files fit some guess, among the hundreds that are tried."""
    random = np.random.default_rng(seed)
    Path("t").mkdir()
    for bucket in range(4):
        pq.write_table(pa.table({"id": random.integers(0, 1000, 2)}), f"t/x_{bucket:05}.parquet")
    assert fp.verify_buckets("t", "id", 4).explanations == []
