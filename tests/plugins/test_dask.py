import datetime as dt

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from distributed import Client

import fastpart as fp
from fastpart.plugins.dask import assign, repartition
from tests.plugins.cases import CASES, IDS, SPARK, TABLE
from tests.plugins.test_pandas import as_list


@pytest.fixture(autouse=True)
def on_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def from_parts(*parts, meta):
    """Return a frame whose partitions have the dtypes that pandas infers, whatever the meta says."""
    with dask.config.set({"dataframe.convert-string": False}):
        meta = pd.DataFrame(
            {"id": pd.Series([], dtype=meta) if meta != "category" else dd.utils.make_meta(("id", meta))}
        )
        return dd.from_map(lambda keys: pd.DataFrame({"id": keys}), parts, meta=meta, enforce_metadata=False)


def parts_of(frame):
    return dask.compute(*frame.to_delayed())


def sample(rows=300):
    index = pd.Index(np.arange(rows) * 2, name="line")
    names = pd.array([None if row % 7 == 0 else f"n{row % 40}" for row in range(rows)], "string[pyarrow]")
    return pd.DataFrame({"id": np.arange(rows) % 50, "name": names, 0: 0.5, "_partitions": 1}, index)


def assert_laid_out(moved, data, ids, count):
    parts = parts_of(moved)
    assert moved.npartitions == len(parts) == count
    for id, part in enumerate(parts):
        pd.testing.assert_frame_equal(part.sort_index(), data[ids == id], check_index_type=False)


@pytest.mark.parametrize(("partitioner", "key", "expected"), CASES, ids=IDS)
def test_ids_are_those_of_the_direct_call(partitioner, key, expected):
    frame = dd.from_pandas(TABLE.select(key).to_pandas(types_mapper=pd.ArrowDtype), chunksize=2)
    assert as_list(assign(frame, partitioner, key).compute()) == expected


@pytest.mark.parametrize("method", ["tasks", "disk"])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 4), (5, 1), (5, 2), (3, 3), (3, 8)])
def test_partition_i_holds_the_keys_of_id_i(before, after, method):
    data, partitioner = sample(), fp.SqlHashPartitioner(after)
    moved = repartition(dd.from_pandas(data, before), partitioner, ["ID", "name"], shuffle_method=method)
    assert_laid_out(moved, data, partitioner.assign(data[["id", "name"]]), after)


def test_a_shuffle_in_several_stages_by_the_index():
    data, partitioner = sample(), fp.HashPartitioner(10)
    moved = repartition(dd.from_pandas(data, 9), partitioner, "line", shuffle_method="tasks", max_branch=3)
    assert_laid_out(moved, data, partitioner.assign(data.index), 10)


def test_on_a_cluster():
    data, partitioner = sample(), fp.KafkaPartitioner(3, unplaced=-1)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=2, scheduler_kwargs={"dashboard": False}, **loopback):
        moved = repartition(dd.from_pandas(data, 4), partitioner, "name", shuffle_method="p2p")
        assert_laid_out(moved, data, partitioner.assign(data["name"]) % 4, 4)


def test_later_steps_keep_the_layout():
    data, partitioner = sample()[["id", "name"]], fp.HashPartitioner(4)
    moved = repartition(dd.from_pandas(data, 3), partitioner, "id")
    assert set(moved[moved["id"] > 40]["id"].partitions[2].compute()) == {42, 46}
    assert set(moved.head(20)["id"] % 4) == {0}
    assert len(moved) == len(data)


@pytest.mark.parametrize(
    ("meta", "key_type", "parts"),
    [
        ("int64", "bigint", [[1, 2], [3, None], [np.nan], [None]]),
        ("int32", "int", [[1, 2], [3, None]]),
        ("float64", "double", [[1, 2], [3, None], [0.5]]),
        ("float64", "double", [[1, 2], [3.0]]),
        ("string", "string", [["a"], [np.nan], [None, "1"]]),
        ("category", "bigint", [pd.Categorical([1, 2]), pd.Categorical([3, None])]),
        (object, "date", [[dt.date(2020, 1, 1)], [None], [np.nan]]),
    ],
)
def test_the_meta_decides_the_type(meta, key_type, parts):
    keys = [None if pd.isna(key) else key for part in parts for key in part]
    ids = assign(from_parts(*parts, meta=meta), SPARK, "id").compute()
    assert ids.tolist() == SPARK.assign(keys, types=key_type).tolist()


def test_integers_with_gaps_meet_in_one_partition():
    moved = repartition(from_parts([1, 2], [1, None], meta="int64"), fp.HashPartitioner(2), "id")
    assert moved.partitions[1].compute()["id"].tolist() == [1, 1]


@pytest.mark.parametrize("call", [assign, repartition])
def test_a_column_is_judged_whole(call):
    partitioner = fp.SqlHashPartitioner(2)
    # No one partition has both a whole number and a gap.
    floats = dd.from_pandas(pd.DataFrame({"id": [1, 2, None, None]}), 2)
    with pytest.raises(ValueError, match="key column 'id': a gap among whole numbers"):
        call(floats, partitioner, "id").partitions[0].compute()
    assert len(call(floats, partitioner, "id", types="int").compute()) == 4
    with pytest.raises(TypeError, match="mixes int"):
        call(
            from_parts(pd.Series([1], dtype=object), pd.Series(["1"], dtype=object), meta=object),
            partitioner,
            "id",
        ).compute()


@pytest.mark.parametrize(("key", "key_type"), [(1, "bigint"), (dt.date(2020, 1, 1), "date")])
def test_objects_that_dask_made_strings_need_their_type(key, key_type):
    frame = dd.from_pandas(pd.DataFrame({"id": pd.Series([key, None], dtype=object)}), 1)
    with pytest.raises(TypeError, match=r"Dask turned the .* values of key column 'id' into strings"):
        repartition(frame[frame["id"].notnull()], SPARK, "id")
    assert assign(frame, SPARK, "id", types=key_type).compute().tolist() == SPARK.assign([key, None]).tolist()


STEPS_THAT_MOVE_A_COLUMN = {
    "rename": lambda frame: frame.rename(columns={"day": "key"}),
    "swap": lambda frame: frame.rename(columns={"name": "key"}).rename(columns={"key": "day", "day": "key"}),
    "assign": lambda frame: frame.assign(key=frame["day"])[["key"]],
    "series": lambda frame: frame["day"].rename("key").to_frame(),
    "fill": lambda frame: frame.assign(key=frame["name"].fillna(frame["day"])),
    "index": lambda frame: frame.set_index("day").rename_axis("key").reset_index(),
    "merge": lambda frame: frame.merge(frame, on="n").rename(columns={"day_y": "key"}),
    "concat": lambda frame: dd.concat([frame.rename(columns={name: "key"}) for name in ("name", "day")]),
    "function": lambda frame: frame.map_partitions(lambda part: part.rename(columns={"day": "key"})),
    "two levels": lambda frame: (
        frame.groupby(["day", "name"]).n.sum().reset_index().rename(columns={"day": "key"})
    ),
    "category": lambda frame: frame.assign(key=frame["day"].astype("category")),
    "object": lambda frame: frame.assign(key=frame["day"].astype(object)),
}


def days_and_names(source):
    rows = pd.DataFrame({"day": [dt.date(2024, 1, 2)], "name": pd.Series(["Spark"], dtype=object), "n": [1]})
    return dd.from_pandas(rows, 1) if source == "pandas" else dd.from_map(lambda _: rows, [0])


@pytest.mark.parametrize("source", ["pandas", "lazy"])
@pytest.mark.parametrize("step", STEPS_THAT_MOVE_A_COLUMN)
def test_objects_that_became_strings_are_followed_to_their_new_name(source, step):
    with pytest.raises(TypeError, match="date values of key column 'key', which may come from 'day'"):
        assign(STEPS_THAT_MOVE_A_COLUMN[step](days_and_names(source)), SPARK, "key").compute()


@pytest.mark.parametrize("source", ["pandas", "lazy"])
def test_real_strings_beside_such_objects_need_no_type(source):
    frame = days_and_names(source)
    for moved in [
        frame[frame["day"].notnull()].rename(columns={"name": "day", "day": "name"}),
        frame.assign(day=frame["name"]),
        frame.map_partitions(lambda part: part)
        .set_index("name")
        .rename_axis("key")
        .reset_index()[["key"]]
        .rename(columns={"key": "day"}),
    ]:
        assert assign(moved, SPARK, "day").compute().tolist() == [165]


STEPS_THAT_GIVE_REAL_STRINGS = {
    "merge": lambda frame: frame.merge(frame[["n", "name"]].rename(columns={"name": "day"}), on="n")["day_y"],
    "aggregate": lambda frame: frame.groupby("n").agg(key=("name", "first"))["key"],
    "two levels": lambda frame: (
        frame.rename(columns={"name": "text"})
        .groupby(["day", "text"])
        .n.sum()
        .reset_index()
        .map_partitions(lambda part: part)["text"]
    ),
    "strftime": lambda frame: dd.to_datetime(frame["day"]).dt.strftime("%Y"),
    "astype": lambda frame: frame["day"].astype(str),
    "where": lambda frame: frame["name"].where(frame["day"] > "2020", "none"),
    "isin": lambda frame: frame["name"].where(frame["name"].isin(["Spark"]), "none"),
    "delayed": lambda _: dd.from_delayed([dask.delayed(pd.DataFrame({"name": ["Spark"]}))])["name"],
}


@pytest.mark.parametrize("step", STEPS_THAT_GIVE_REAL_STRINGS)
def test_strings_that_were_asked_for_need_no_type(step):
    keys = STEPS_THAT_GIVE_REAL_STRINGS[step](days_and_names("pandas"))
    assert (
        assign(keys.to_frame("key"), SPARK, "key").compute().tolist() == SPARK.assign(keys.compute()).tolist()
    )


def test_so_do_objects_from_a_lazy_source():
    def read(keys):
        return pd.DataFrame({"id": pd.Series(keys, dtype=object)})

    with pytest.raises(TypeError, match="Dask turned the integer values"):
        repartition(dd.from_map(read, [[None], [1]]), fp.HashPartitioner(2), "id").compute()
    assert assign(dd.from_map(read, [[None], [1]]), SPARK, "id", types="int").compute().tolist() == [42, 43]
    assert assign(dd.from_map(read, [[None], ["Spark"]]), SPARK, "id").compute().tolist() == [42, 165]


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_parquet_files_with_gaps(tmp_path, filesystem):
    pq.write_table(TABLE[:2], tmp_path / "nulls.parquet")
    pq.write_table(TABLE[2:], tmp_path / "values.parquet")
    frame = dd.read_parquet(tmp_path, filesystem=filesystem)
    key = ["flag", "tiny", "int", "real", "text", "bytes", "day", "instant"]
    assert sorted(assign(frame, SPARK, key).compute()) == sorted(SPARK.assign(TABLE.select(key)))
    with pytest.raises(ValueError, match="'big' holds integers too large"):
        assign(frame, SPARK, "big").compute()


def test_strings_held_as_objects():
    frame = dd.from_pandas(pd.DataFrame({"id": pd.Series(["Spark", None, np.nan], dtype=object)}), 2)
    assert assign(frame, SPARK, "id").compute().tolist() == [165, 42, 42]


def test_bad_input():
    frame = dd.from_pandas(sample(), 2)
    with pytest.raises(ValueError, match="no column 'nope'"):
        repartition(frame, SPARK, "nope")
    with pytest.raises(TypeError, match="has type double"):
        repartition(frame, fp.IcebergPartitioner(2), 0)
    with pytest.raises(TypeError, match="expected a Dask DataFrame"):
        repartition(sample(), SPARK, "id")
    with pytest.raises(TypeError, match="by must name"):
        repartition(frame, SPARK, frame["id"])
    with pytest.raises(ValueError, match="unplaced=-1"):
        repartition(frame, fp.KafkaPartitioner(2), "name").compute()
