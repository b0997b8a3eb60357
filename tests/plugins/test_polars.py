import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import fastpart as fp
import fastpart.plugins.polars
from tests.plugins.cases import CASES, IDS, SPARK, TABLE

FRAME = pl.from_arrow(TABLE)


@pytest.mark.parametrize(("partitioner", "key", "expected"), CASES, ids=IDS)
def test_ids_are_those_of_the_direct_call(partitioner, key, expected):
    ids = pl.col(key[0]).fastpart.assign(partitioner, *key[1:])
    for rows in slice(None), slice(2), slice(0):
        assert FRAME[rows].select(ids)["partition"].to_list() == expected[rows]
    batches = pl.concat([FRAME[:2].lazy(), FRAME[2:].lazy()])
    assert batches.select(ids).collect(engine="streaming")["partition"].to_list() == expected


@pytest.mark.parametrize(
    "ids",
    [
        pl.col("int", "text").fastpart.assign(SPARK),
        pl.col("^(int|text)$").fastpart.assign(SPARK),
        pl.struct("int", "text").fastpart.assign(SPARK),
        pl.col("int").fastpart.assign(SPARK, pl.col("text").cast(pl.Categorical)),
        pl.col("int").cast(pl.Int64).fastpart.assign(SPARK, "text", types={"int": "int"}),
    ],
)
def test_ways_to_name_several_columns(ids):
    result = FRAME.lazy().with_columns(ids)
    assert result.collect_schema() == {**FRAME.schema, "partition": pl.Int32}
    assert result.collect()["partition"].to_list() == SPARK.assign(TABLE.select(["int", "text"])).tolist()


@pytest.mark.parametrize("rows", [0, 1, 6])
def test_a_literal_or_a_column_twice(rows):
    ids = pl.lit("eu").fastpart.assign(SPARK, "int", pl.col("int") // 2)
    frame = FRAME.tail(rows)
    expected = SPARK.assign(["eu"] * rows, frame["int"], frame["int"] // 2)
    assert frame.with_columns(ids)["partition"].to_list() == expected.tolist()


def test_streams_in_batches(tmp_path, monkeypatch):
    keys, seen, assign = np.arange(300_000), [], fp.SqlHashPartitioner.assign
    pl.DataFrame({"id": keys}).write_parquet(tmp_path / "in.parquet", row_group_size=50_000)
    expected = keys[SPARK.assign(keys) == 7]

    def spy(self, column, **options):
        seen.append(len(column))
        return assign(self, column, **options)

    monkeypatch.setattr(fp.SqlHashPartitioner, "assign", spy)
    query = pl.scan_parquet(tmp_path / "in.parquet").filter(pl.col("id").fastpart.assign(SPARK) == 7)
    query.sink_parquet(tmp_path / "out.parquet")
    np.testing.assert_array_equal(pl.read_parquet(tmp_path / "out.parquet")["id"], expected)
    assert max(seen) < len(keys)


def test_in_groups():
    ids = pl.col("big").fastpart.assign(SPARK)
    grouped = FRAME.group_by("flag", maintain_order=True).agg(ids)
    plain = FRAME.with_columns(ids).group_by("flag", maintain_order=True).agg("partition")
    assert grouped.equals(plain)


def test_objects_are_placed_by_value():
    frame = pl.DataFrame(pl.Series("id", [uuid.UUID("f79c3e09-677c-4bbd-a479-3f349cb785e7")], pl.Object))
    assert frame.select(pl.col("id").fastpart.assign(fp.IcebergPartitioner(16))).item() == 12


def test_split_and_skew():
    frame, partitioner = pl.DataFrame({"id": [1, 2, 3], "name": list("abc")}), fp.HashPartitioner(2)
    assert frame.fastpart.split(partitioner, "id")[1].equals(frame[[0, 2]])
    assert frame.fastpart.split(partitioner, pl.col("id") + 1)[1].equals(frame[[1]])
    assert list(frame.fastpart.skew(partitioner, "id").sizes) == [1, 2]


def test_bad_input():
    with pytest.raises(pl.exceptions.ComputeError, match="'double' has type double"):
        FRAME.select(pl.col("double").fastpart.assign(fp.IcebergPartitioner(4)))
    with pytest.raises(TypeError, match="expected a partitioner"):
        pl.col("int").fastpart.assign("200")
    with pytest.raises(TypeError, match="column name or an expression"):
        pl.col("int").fastpart.assign(SPARK, 3)


def test_a_refused_integer_names_its_column():
    with pytest.raises(pl.exceptions.ComputeError, match="'slot'"):
        pl.DataFrame({"slot": [0, 9]}).select(pl.col("slot").fastpart.assign(fp.PartitionIdPassthrough(4)))


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
@pytest.mark.parametrize("rows", [1, 7, 8, 9, 17, 1023, 1024, 1025, 100_003, 450_001])
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical], ids=str)
@pytest.mark.parametrize("algorithm", ["murmur2", "crc32"])
def test_exactly_the_unplaced_keys_get_null_ids(algorithm, dtype, rows, engine):
    """The chunks start at odd bits of their own bitmaps and of the result's. CRC32 gives a null a partition."""
    null_rows = np.random.default_rng(rows).integers(0, rows + 3, rows // 5 + 1)
    keys = (pl.int_range(rows + 3, eager=True) % 100).scatter(null_rows, None).cast(pl.String).cast(dtype)
    keys = pl.concat([pl.Series(["a", "b"], dtype=dtype), keys[3:], keys[1:30]], rechunk=False).alias("key")
    expected = fp.KafkaPartitioner(9, algorithm, unplaced=-1).assign(keys)
    query = keys.to_frame().lazy().select(pl.col("key").fastpart.assign(fp.KafkaPartitioner(9, algorithm)))
    ids = query.collect(engine=engine).to_series()
    assert ids.null_count() == (keys.null_count() if algorithm == "murmur2" else 0)
    np.testing.assert_array_equal(ids.fill_null(-1), expected)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Object, pl.Null], ids=str)
def test_a_null_key_of_any_form_gets_a_null_id(dtype):
    values = [None, None] if dtype == pl.Null else ["abc", None]
    frame = pl.DataFrame(pl.Series("key", values, dtype))
    ids = frame.select(pl.col("key").fastpart.assign(fp.KafkaPartitioner(200))).to_series()
    assert ids.to_list() == [None if value is None else 107 for value in values]


def test_ids_outlive_their_thread_and_later_calls():
    """Results of these sizes share slabs of memory, which are reused once all results in them are freed."""
    ids = pl.col("key").fastpart.assign(SPARK)

    def compute(seed):
        kept = []
        for step, rows in enumerate([20_000, 100_000, 250_000, 300_000, 17_000] * 4):
            frame = pl.DataFrame({"key": np.arange(rows) * seed + step})
            result = frame.select(ids)
            if step % 3 == 0:
                kept.append((frame, result))
        return kept

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(compute, [1, 2, 3]))
    results.append(compute(4))
    for kept in results:
        for frame, result in kept:
            np.testing.assert_array_equal(result.to_series(), SPARK.assign(frame))
