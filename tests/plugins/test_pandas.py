import pandas as pd
import pytest

import fastpart as fp
import fastpart.plugins.pandas
from tests.plugins.cases import CASES, IDS, SPARK, TABLE


def as_list(ids):
    return [None if pd.isna(id) else id for id in ids]


@pytest.fixture
def frame():
    index = pd.MultiIndex.from_arrays([list("aabb"), [9, 8, 7, 7]], names=["shop", "till"])
    return pd.DataFrame({"Id": [1, 2, 3, 1], 0: ["Spark", "x", None, "y"]}, index)


@pytest.mark.parametrize(("partitioner", "key", "expected"), CASES, ids=IDS)
def test_ids_are_those_of_the_direct_call(partitioner, key, expected):
    data = TABLE.to_pandas(types_mapper=pd.ArrowDtype)
    for rows in slice(None), slice(2), slice(0):
        assert as_list(data[rows].fastpart.assign(partitioner, key)) == expected[rows]


def test_ids_keep_the_index(frame):
    expected = pd.Series(SPARK.assign([1, 2, 3, 1]), frame.index, name="partition")
    pd.testing.assert_series_equal(frame.fastpart.assign(SPARK, "id"), expected)
    pd.testing.assert_series_equal(frame["Id"].fastpart.assign(SPARK), expected)


def test_a_key_is_labels_levels_or_columns(frame):
    expected = SPARK.assign(frame[0], [9, 8, 7, 7], [2, 4, 6, 2]).tolist()
    assert frame.fastpart.assign(SPARK, [0, "till", frame["Id"] * 2]).tolist() == expected


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", object, "category"])
def test_integers_with_gaps(dtype):
    assert pd.Series([1, None], dtype="Int64").astype(object).astype(dtype).fastpart.assign(
        SPARK
    ).tolist() == [69, 42]


def test_integers_that_became_floats_need_their_type():
    series = pd.Series([1, None])
    with pytest.raises(ValueError, match="types="):
        series.fastpart.assign(SPARK)
    assert series.fastpart.assign(SPARK, types="int").tolist() == [43, 42]


def test_the_dtype_does_not_depend_on_the_batch():
    for keys in ["a"], [None]:
        assert pd.Series(keys).fastpart.assign(fp.KafkaPartitioner(8)).dtype == "Int32"


def test_split_keeps_the_index(frame):
    partitioner = fp.HashPartitioner(2)
    pd.testing.assert_frame_equal(frame.fastpart.split(partitioner, "Id")[1], frame.iloc[[0, 2, 3]])
    pd.testing.assert_series_equal(frame["Id"].fastpart.split(partitioner)[0], frame["Id"].iloc[[1]])
    assert frame.fastpart.split(partitioner, "till", sort_by="Id")[1]["Id"].tolist() == [1, 1, 3]


def test_skew(frame):
    partitioner = fp.HashPartitioner(2)
    assert list(frame.fastpart.skew(partitioner, "id").sizes) == [1, 3]
    assert list(frame.fastpart.skew(partitioner, "till", types="int").sizes) == [1, 3]
    assert list(frame.fastpart.skew(partitioner, frame["Id"] + 1).sizes) == [3, 1]
    assert list(frame["Id"].fastpart.skew(partitioner).sizes) == [1, 3]


def test_bad_input(frame):
    with pytest.raises(ValueError, match="another index"):
        frame.fastpart.assign(SPARK, frame["Id"][::-1])
    with pytest.raises(ValueError, match="1 rows, but the data has 4"):
        frame.fastpart.assign(SPARK, [[1]])
    with pytest.raises(ValueError, match="no column 'nope'"):
        frame.fastpart.assign(SPARK, "nope")
    with pytest.raises(TypeError, match="which columns"):
        frame.fastpart.assign(SPARK)
    with pytest.raises(TypeError, match="expected a partitioner"):
        frame.fastpart.assign("200", "Id")
    with pytest.raises(TypeError, match="'price' has type double"):
        pd.Series([0.5], name="price").fastpart.assign(fp.IcebergPartitioner(4))
