import datetime as dt
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp


def save(tables, name="data_{}.parquet", **options):
    os.makedirs("t", exist_ok=True)
    for at, table in enumerate(tables):
        pq.write_table(pa.table(table), "t/" + name.format(at), **options)


@pytest.mark.parametrize("manifest", [True, False])
def test_buckets_folders_and_order_are_kept(manifest):
    for start in range(4):
        table = pa.table({"id": range(start, 400, 4), "p": ["a", "é/"] * 50})
        fp.write_buckets(table, "t", "id", 3, "id", partition_by="p", mode="append")
    if not manifest:
        os.remove("t/_fastpart.json")
    plan = fp.compact("t", "u", dry_run=True)
    assert (plan.files_before, plan.files_after, os.listdir()) == (24, 6, ["t"])
    done = fp.compact("t", "u")
    assert sorted(merge.inputs for merge in done.merges) == sorted(merge.inputs for merge in plan.merges)
    assert fp.verify_buckets("u", "id", 3, "id").ok and os.path.exists("u/_fastpart.json") == manifest
    assert pq.read_table("u").sort_by("id") == pq.read_table("t").sort_by("id")


@pytest.mark.parametrize("target", [3000, 20_000, 100_000])
def test_the_output_needs_no_further_merging(target):
    random = np.random.default_rng(0)
    save({"v": random.random(rows)} for rows in random.integers(0, 500, 60))
    done = fp.compact("t", "u", target)
    again = fp.compact("u", "v", target, dry_run=True)
    assert again.files_before == again.files_after == done.files_after == len(os.listdir("u")) < 60
    assert all(
        os.path.getsize(f"u/{merge.output}") <= target for merge in done.merges if len(merge.inputs) > 1
    )
    assert pq.read_table("u").sort_by("v") == pq.read_table("t").sort_by("v")


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("nulls_first", [False, True])
def test_an_order_in_the_footers_is_kept(descending, nulls_first):
    def ordered(values):
        values = sorted(values, reverse=descending)
        return [None, *values] if nulls_first else [*values, None]

    order = (pq.SortingColumn(0, descending, nulls_first),)
    save([{"v": ordered([1, 3])}, {"v": sorted([2, 4], reverse=descending)}], sorting_columns=order)
    file = pq.ParquetFile("u/" + fp.compact("t", "u").merges[0].output)
    assert file.read().to_pydict() == {"v": ordered([1, 2, 3, 4])}
    assert file.metadata.row_group(0).sorting_columns == order


def test_the_codec_int96_and_metadata_are_kept():
    table = pa.table({"t": [dt.datetime(9999, 1, 1)]}, metadata={"owner": "us"})
    save([table] * 2, compression="zstd", use_deprecated_int96_timestamps=True)
    file = pq.ParquetFile("u/" + fp.compact("t", "u").merges[0].output, coerce_int96_timestamp_unit="us")
    chunk = file.metadata.row_group(0).column(0)
    assert (chunk.compression, chunk.physical_type, file.metadata.metadata[b"owner"]) == (
        "ZSTD",
        "INT96",
        b"us",
    )
    assert file.read()["t"].cast(pa.timestamp("us")).to_pylist() == [dt.datetime(9999, 1, 1)] * 2


def test_the_caller_can_say_whether_names_give_buckets():
    save([{"v": [1]}] * 3, "x_{:05d}.parquet")
    assert fp.compact("t", "u", dry_run=True).files_after == 3
    assert fp.compact("t", "u", dry_run=True, bucketed=False).files_after == 1
    save([{"v": [1]}], "other.parquet")
    with pytest.raises(ValueError, match="bucketed=False"):
        fp.compact("t", "u")


def test_refusals_leave_nothing():
    save([{"v": [1]}] * 2)
    for out in ["t", "t/inner", "."]:
        with pytest.raises(ValueError, match="write elsewhere"):
            fp.compact("t", out)
    save([{"v": ["1"]}], "odd.parquet")
    with pytest.raises(ValueError, match="unlike schemas"):
        fp.compact("t", "u")
    Path("t/odd.parquet").write_bytes(b"PAR1" + b"\xff" * 30 + Path("t/data_0.parquet").read_bytes()[34:])
    with pytest.raises(ValueError, match=r"cannot read .*odd\.parquet"):
        fp.compact("t", "u")
    assert os.listdir() == ["t"] and len(os.listdir("t")) == 3


def test_a_date_in_a_name_is_no_bucket_and_hives_names_are_not_guessed_at():
    save([{"v": [1]}] * 3, "events_2024010{}.parquet")
    assert fp.compact("t", "u").files_after == 1
    save([{"v": [1]}] * 2, "00000{}_0")
    with pytest.raises(ValueError, match="as Hive names a bucket"):
        fp.compact("t/0*", "v")
    assert fp.compact("t/0*", "v", bucketed=False).files_after == 1


def test_buckets_whose_order_is_not_known_do_not_merge():
    save([{"v": [0, 2]}, {"v": [1, 3]}], "part-{}-x_00000.c000.parquet")
    with pytest.raises(ValueError, match=r"SORTED BY as sort_by=, or sort_by=\[\]"):
        fp.compact("t", "u", dry_run=True)
    assert fp.compact("t", "kept", 1).files_after == 2
    for out, order, rows in [("u", "v", [0, 1, 2, 3]), ("v", [], [0, 2, 1, 3])]:
        fp.compact("t", out, sort_by=order)
        assert pq.read_table(out)["v"].to_pylist() == rows


@pytest.mark.parametrize("codec", ["lz4", "brotli", "none"])
def test_bloom_filters_and_page_indexes_are_kept(codec):
    save(
        [{"a": [1], "b": ["x"]}] * 2,
        compression=codec,
        write_page_index=True,
        bloom_filter_options={"b": True},
    )
    old, new = (
        pq.read_metadata(name).row_group(0)
        for name in ("t/data_0.parquet", "u/" + fp.compact("t", "u").merges[0].output)
    )
    assert new.column(0).compression == old.column(0).compression and new.column(0).has_column_index
    assert [bool(new.column(at).bloom_filter_offset) for at in (0, 1)] == [False, True]
