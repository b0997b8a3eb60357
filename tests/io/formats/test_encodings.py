"""How columns are encoded changes no value, and no reader's idea of their types."""

from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

COUNT = 60_000
RANDOM = np.random.default_rng(0)
ROWS = pa.table(
    {
        "id": np.arange(COUNT),
        "few": RANDOM.choice([1 << 40, 3, -9], COUNT),
        "close": pa.array(RANDOM.integers(0, 1 << 20, COUNT), mask=RANDOM.random(COUNT) < 0.1),
        "far": RANDOM.integers(0, 1 << 62, COUNT),
        "outlier": np.r_[np.arange(COUNT - 1), 1 << 40],
        "kind": pa.array(["a", None, "bb"]).take(RANDOM.integers(0, 3, COUNT)),
        "own": pa.array(["secret of even", "secret of odd"]).take(np.arange(COUNT) % 2),
        "text": [f"{each:x}" for each in RANDOM.integers(0, 1 << 60, COUNT)],
        "place": pa.StructArray.from_arrays(
            [RANDOM.random(COUNT), RANDOM.integers(0, 3, COUNT)], ["x", "floor"]
        ),
        "half": np.arange(COUNT) % 2,
    }
)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(ROWS, "in.parquet", row_group_size=7000)


def test_each_column_gets_the_encoding_that_suits_it():
    (file,) = fp.write_buckets("in.parquet", "t", "id", 1).files
    group = pq.read_metadata(path := f"t/{file.name}").row_group(0)
    chunks = {each.path_in_schema: each for each in map(group.column, range(group.num_columns))}
    assert {name for name, each in chunks.items() if "DELTA_BINARY_PACKED" in each.encodings} >= {
        "id",
        "close",
    }
    assert {name for name, each in chunks.items() if each.has_dictionary_page} >= {
        "few",
        "kind",
        "place.floor",
    }
    assert all(
        set(chunks[name].encodings) == {"PLAIN", "RLE"} for name in ("far", "outlier", "text", "place.x")
    )
    assert all(each.statistics.has_min_max for each in chunks.values())
    assert pq.read_table(path) == ROWS and pl.read_parquet(path).equals(pl.from_arrow(ROWS))
    assert duckdb.read_parquet(path).to_arrow_table().to_pydict() == ROWS.to_pydict()


@pytest.mark.parametrize("limit", [None, "1MB"])
def test_a_carried_dictionary_holds_only_its_own_files_values(limit):
    fp.write_buckets(
        "in.parquet", "t", "id", 4, "id", partition_by="half", compression="none", memory_limit=limit
    )
    assert not any(b"secret of odd" in each.read_bytes() for each in Path("t/half=0").iterdir())
    assert fp.Dataset.read("t").collect().sort_by("id") == ROWS


def test_carried_text_stays_text():
    pq.write_table(ROWS[:5].drop_columns("kind"), "less.parquet", use_dictionary=False)
    fp.Dataset.read(["in.parquet", "less.parquet"]).write("copy")
    assert (
        CliRunner()
        .invoke(cli, ["assign", "in.parquet", "--by", "id", "-n", "2", "-o", "out.parquet"])
        .exit_code
        == 0
    )
    assert pq.read_table("copy")[:COUNT] == ROWS == pq.read_table("out.parquet").drop_columns("partition")
    assert not pq.read_schema("out.parquet").field("kind").metadata


def written(table, **options):
    fp.write_buckets(table, "t", "id", 1, **options)
    (file,) = Path("t").glob("*.parquet")
    return pq.read_metadata(file).row_group(0).column(1)


@pytest.mark.parametrize("kind", [pa.int32(), pa.int64(), pa.timestamp("us")])
@pytest.mark.parametrize("gap", [[], [None] * 3])
@pytest.mark.parametrize(("jump", "is_packed"), [(1 << 20, True), (1 << 29, False)])
def test_a_wide_difference_is_seen_between_batches_and_across_nulls(kind, gap, jump, is_packed):
    parts = [pa.array([*range(500), *gap], kind), pa.array(range(jump, jump + 500), kind)]
    fp.Dataset.from_table(pa.table({"a": pa.chunked_array(parts)}), 1).write("t", delta_encoding=True)
    (file,) = Path("t").glob("*.parquet")
    assert ("DELTA_BINARY_PACKED" in pq.read_metadata(file).row_group(0).column(0).encodings) == is_packed


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("is_hidden", [False, True])
def test_only_a_nan_that_is_not_null_costs_a_column_its_bounds(kind, is_hidden):
    values = np.r_[np.arange(999), np.nan].astype(kind)
    column = pa.array(values, mask=np.isnan(values) & is_hidden)
    assert written(pa.table({"id": np.arange(1000), "a": column})).is_stats_set == is_hidden


def test_the_items_of_lists_have_statistics():
    lists = pa.ListArray.from_arrays(np.arange(101), np.arange(100.0))
    assert written(pa.table({"id": np.arange(100), "a": lists})).statistics.max == 99


def chunks_in(folder):
    footers = map(pq.read_metadata, Path(folder).rglob("*.parquet"))
    return [footer.row_group(0).column(at) for footer in footers for at in range(footer.num_columns)]


def has_delta_encoding(folder):
    return any("DELTA_BINARY_PACKED" in chunk.encodings for chunk in chunks_in(folder))


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
@pytest.mark.parametrize("asked", [None, False, True])
def test_delta_encoding_is_the_default_only_in_sparks_layout(scheme, asked):
    for _ in range(2):
        fp.write_buckets(ROWS[:500], "t", "id", 1, scheme=scheme, delta_encoding=asked, mode="append")
    assert has_delta_encoding("t") == (scheme == "spark-sql" if asked is None else asked)
    fp.compact("t", "kept")
    assert has_delta_encoding("kept") == (scheme == "spark-sql" and asked is not False)
    fp.compact("t", "stated", delta_encoding=scheme == "hive-v2")
    assert has_delta_encoding("stated") == (scheme == "hive-v2")


def test_plain_files_get_delta_encoding_only_on_request():
    fp.Dataset.from_table(ROWS[:500], 2).write("plain")
    fp.compact("plain", "merged")
    for folder, flags in ("default", []), ("asked", ["--delta-encoding"]):
        Path(folder).mkdir()
        CliRunner().invoke(
            cli, ["assign", "plain", "--by", "id", "-n", "2", "-o", f"{folder}/a.parquet", *flags]
        )
    assert list(map(has_delta_encoding, ["plain", "merged", "default", "asked"])) == [
        False,
        False,
        False,
        True,
    ]


def test_hives_layout_stores_decimals_as_bytes():
    prices = pa.array(range(500), pa.int32()).cast(pa.decimal128(12, 2))
    rows = pa.table(
        {"id": range(500), "price": prices, "nested": pa.StructArray.from_arrays([prices], ["price"])}
    )
    pq.write_table(rows, "prices.parquet")
    for source in rows, "prices.parquet":
        fp.write_buckets(source, "t", "id", 1, scheme="hive-v1", mode="append", delta_encoding=True)
    fp.compact("t", "merged")
    for folder in "t", "merged":
        assert {chunk.physical_type for chunk in chunks_in(folder) if "price" in chunk.path_in_schema} == {
            "FIXED_LEN_BYTE_ARRAY"
        }
        assert pq.read_table(folder) == pa.concat_tables([rows, rows])


def test_a_dotted_name_may_be_the_path_of_a_field():
    rows = pa.table(
        {"id": range(900), "a": [{"b": "text", "c": np.nan}] * 900, "a.b": range(900), "a.c": [1.5] * 900}
    )
    fp.write_buckets(rows, "t", "id", 1)
    assert pq.read_table("t").drop_columns("a") == rows.drop_columns("a")
    assert [chunk.is_stats_set for chunk in chunks_in("t")] == [True, True, False, True, True]


@pytest.mark.parametrize("kind", ["numbers", "text"])
@pytest.mark.parametrize(("rows", "distinct"), [(6000, 2400), (60_000, 24_000), (300_000, 60_000)])
def test_many_values_that_each_repeat_a_little_take_no_more_room_than_in_polars(kind, rows, distinct):
    values = np.random.default_rng(0).integers(0, 1 << 62, distinct)
    values = pa.array(values if kind == "numbers" else [f"{each:x}-{each * 7:x}" for each in values.tolist()])
    table = pa.table({"a": values.take(np.random.default_rng(1).integers(0, distinct, rows))})
    fp.Dataset.from_table(table, 1).write("t")
    pl.from_arrow(table).write_parquet("polars.parquet", compression="snappy")
    (file,) = Path("t").glob("*.parquet")
    assert pq.read_table(file) == table and file.stat().st_size < 1.03 * Path("polars.parquet").stat().st_size


@pytest.mark.parametrize(("run", "is_coded"), [(4, False), (400, True)])
def test_values_that_repeat_only_in_short_runs_stay_plain(run, is_coded):
    values = np.repeat(np.random.default_rng(0).random(COUNT // run), run)
    assert written(pa.table({"id": np.arange(COUNT), "a": values})).has_dictionary_page == is_coded
