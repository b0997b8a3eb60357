import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import fastpart as fp
from fastpart._arrow import take
from fastpart.shuffle import frames, routing, scatter
from tests.shuffle.columns import every_type, sql_sorted

P = fp.SqlHashPartitioner(5)
READY = fp.PartitionIdPassthrough(5)


@pytest.fixture(params=["as for few rows", "as for many rows"])
def any_size(request, monkeypatch, set_threads):
    if request.param == "as for many rows":
        set_threads(3)
        monkeypatch.setattr(frames, "_MIN_SCATTER_ROWS", 0)
        monkeypatch.setattr(routing, "MIN_TASK_ROWS", 16)
        monkeypatch.setattr(scatter, "MIN_TASK_ROWS", 16)
        monkeypatch.setattr(scatter, "_choose_block_rows", lambda parts: 23)


def random_ids(rows, parts=4):
    return np.random.default_rng(1).integers(0, parts, rows)


@given(
    st.integers(0, 300_000),
    st.sampled_from([1, 2, 200, 10_000]),
    st.integers(1, 4),
    st.lists(st.floats(0, 1), max_size=6),
)
def test_every_row_comes_out_once_and_in_order(set_threads, rows, count, threads, cuts):
    set_threads(threads)
    numbers = pa.array(np.arange(rows))
    chunks = np.split(np.arange(rows), sorted(int(cut * rows) for cut in cuts))
    table = pa.table({"row": pa.chunked_array(chunks), "text": numbers.cast(pa.string())})
    partitioner = fp.SqlHashPartitioner(count)
    parts, ids = fp.split(table, partitioner, "row"), partitioner.assign(numbers)
    assert parts.sizes.tolist() == np.bincount(ids, minlength=count).tolist()
    assert parts[-1]["row"].to_pylist() == np.flatnonzero(ids == count - 1).tolist()
    if count <= 200:
        assert pa.concat_tables(parts) == table.take(np.argsort(ids, kind="stable"))


@pytest.mark.parametrize("form", ["plain", "sliced", "chunked", "batch", "stream", "empty"])
@pytest.mark.parametrize("sort_by", [[], [("int8", "descending")]])
def test_any_arrow_type_rides_along(any_size, form, sort_by):
    table = every_type(200)
    if form in ("sliced", "chunked", "stream", "empty"):
        table = table.slice(3, 0 if form == "empty" else 150)
    if form in ("chunked", "stream"):
        table = pa.concat_tables([table, every_type(30, 1)[:1], table[:0], every_type(60, 2).slice(9)])
    data = table.to_batches()[0] if form == "batch" else table.to_reader() if form == "stream" else table
    ids, rows = random_ids(len(table)), table.to_pylist()
    parts = fp.split(data, READY, [ids], sort_by=sort_by)
    assert len(parts) == 5
    for at, part in enumerate(parts):
        part.validate(full=True)
        assert type(part) is (pa.RecordBatch if form == "batch" else pa.Table)
        assert part.schema.equals(table.schema, check_metadata=True)
        assert part.to_pylist() == sql_sorted([rows[row] for row in np.flatnonzero(ids == at)], sort_by)


def test_dictionaries_whose_union_outgrows_their_indices():
    kind = pa.dictionary(pa.int8(), pa.string())
    chunks = [
        pa.array([f"{chunk}-{at}" for at in range(100)]).dictionary_encode().cast(kind) for chunk in range(3)
    ]
    table, ids = pa.table({"d": pa.chunked_array(chunks)}), random_ids(300, 2)
    part = fp.split(table, READY, [ids])[1]
    assert part.schema == table.schema
    assert part["d"].to_pylist() == np.array(table["d"].to_pylist())[ids == 1].tolist()


@pytest.mark.parametrize("sort_by", [None, [("row", "descending")]])
def test_strings_that_one_array_cannot_hold(monkeypatch, sort_by):
    """With a limit of 500 bytes. bench/test_split.py does it with the real 2 GiB."""
    join = take.concat_chunks

    def join_few(chunks):
        return join(chunks) if len(chunks) == 1 or sum(chunk.nbytes for chunk in chunks) < 500 else None

    monkeypatch.setattr(scatter, "_MAX_INT32_OFFSET", 500)
    monkeypatch.setattr(routing, "concat_chunks", join_few)
    monkeypatch.setattr(take, "concat_chunks", join_few)
    table = pa.table({"row": range(300), "text": [f"row {at}" for at in range(300)]})
    part = fp.split(
        pa.Table.from_batches(table.to_batches(40)), fp.HashPartitioner(2), "row", sort_by=sort_by
    )[0]
    assert part["text"].num_chunks > 1
    assert part == table.take(list(range(0, 300, 2))[:: -1 if sort_by else 1])


ROW = st.fixed_dictionaries(
    {
        "f": st.sampled_from([None, float("nan"), -0.0, 0.0, -1.5, float("inf"), -float("inf")]),
        "i": st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 2),
        "s": st.none() | st.text("a\0\uffff😀", max_size=9).map(lambda text: "common/" + text),
        "l": st.none() | st.lists(st.none() | st.integers(0, 1), max_size=2),
    }
)
ORDER = st.lists(
    st.tuples(st.sampled_from("fisl"), st.sampled_from(["ascending", "descending"])), min_size=1, max_size=3
)


@given(st.lists(ROW, min_size=1, max_size=40), ORDER)
def test_parts_sort_as_in_spark_sql(rows, sort_by):
    rows = [row | {"row": at} for at, row in enumerate(rows * 3)]
    kinds = [pa.float64(), pa.int64(), pa.string(), pa.list_(pa.int8()), pa.int64()]
    table = pa.Table.from_pylist(rows, pa.schema(zip([*"fisl", "row"], kinds, strict=True)))
    for at, part in enumerate(fp.split(table, fp.HashPartitioner(2), "row", sort_by=sort_by)):
        assert part["row"].to_pylist() == [row["row"] for row in sql_sorted(rows[at::2], sort_by)]


@pytest.mark.live
def test_sorted_parts_match_spark(spark):
    floats, texts = [None, float("nan"), -0.0, 0.0, -1.5, float("inf")], [None, "", "\uffff", "😀", "a"]
    rows = [(at, floats[at % 6], texts[at % 5]) for at in range(120)]
    frame = spark.createDataFrame(rows, "row long, f double, s string").repartition(3, "row")
    ordered = (
        frame.sortWithinPartitions(frame.f.desc(), "s", "row")
        .selectExpr("spark_partition_id()", "row")
        .collect()
    )
    table = pa.table(list(map(list, zip(*rows, strict=True))), names=["row", "f", "s"])
    parts = fp.split(table, fp.SqlHashPartitioner(3), "row", sort_by=[("f", "descending"), "s"])
    assert [(at, row) for at, part in enumerate(parts) for row in part["row"].to_pylist()] == list(
        map(tuple, ordered)
    )


def pandas_frame(rows):
    numbers = np.arange(rows)
    gaps = [None if n % 5 == 0 else n for n in range(rows)]
    days = pd.date_range("2020-03-01", periods=rows, freq="7h")
    frame = pd.DataFrame(
        {
            "id": numbers,
            "down": -numbers.astype("f4"),
            "flag": numbers % 2 == 0,
            "complex": numbers * 1j,
            "object": pd.Series([str(n) for n in numbers], dtype=object),
            "mixed": [[n] if n % 2 else days[n] for n in numbers],
            "str": [n and str(n) for n in gaps],
            "string": pd.array(gaps, "string[pyarrow]"),
            "python string": pd.array(gaps, "string[python]"),
            "Int16": pd.array(gaps, "Int16"),
            "Float64": pd.array(gaps, "Float64"),
            "boolean": pd.array([n and n % 2 == 0 for n in gaps], "boolean"),
            "category": pd.Categorical(numbers % 3, [2, 9, 0, 1], ordered=True),
            "naive": days,
            "zoned": days.tz_localize("UTC").tz_convert("Europe/Paris").as_unit("ms"),
            "delta": days - days[0],
            "period": days.to_period("D"),
            "interval": pd.interval_range(0, rows),
            "sparse": pd.arrays.SparseArray(numbers % 2),
            "arrow": pd.array([[n] for n in gaps], pd.ArrowDtype(pa.list_(pa.int32()))),
            7: numbers,
        }
    )
    frame.insert(3, "flag", numbers, allow_duplicates=True)
    frame.attrs["unit"], frame.columns.name = "kg", "fields"
    return frame


INDEXES = {
    "default": lambda frame: frame,
    "stepped": lambda frame: frame.set_axis(pd.RangeIndex(900, 0, -3, name="n")),
    "objects": lambda frame: frame.set_axis(pd.Index(frame["object"], dtype=object)),
    "zoned": lambda frame: frame.set_index("zoned"),
    "naive": lambda frame: frame.set_index("naive"),
    "category": lambda frame: frame.set_index("category"),
    "levels": lambda frame: frame.set_index(["id", "str"]),
}


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("sort_by", [None, "down"])
def test_pandas_keeps_dtypes_index_and_attrs(any_size, index, sort_by):
    frame = INDEXES[index](pandas_frame(300))
    ids = P.assign(np.arange(300))
    for at, part in enumerate(fp.split(frame, P, "id", sort_by=sort_by)):
        pd.testing.assert_frame_equal(part, frame.take(np.flatnonzero(ids == at)[:: -1 if sort_by else 1]))
        assert part.attrs == {"unit": "kg"}


def test_pandas_keys_are_read_as_assign_reads_them():
    frame = pd.DataFrame({0: [1.0, np.nan, 3.0]})
    with pytest.raises((TypeError, ValueError), match="types="):
        fp.split(frame, P, [0])
    expected = np.bincount(P.assign([1, None, 3], types="int"), minlength=5)
    assert fp.split(frame, P, 0, types="int").sizes.tolist() == expected.tolist()


@pytest.mark.parametrize("sort_by", [None, [("id", "descending")]])
def test_polars_keeps_dtypes(any_size, sort_by):
    names = ["null", "bool", "int8", "float", "time", "date", "decimal", "string", "large", "list", "struct"]
    frame = pl.from_arrow(every_type(300).select(names)).with_row_index("id")
    frame = pl.concat([frame[:100], frame[100:]], rechunk=False).with_columns(
        huge=pl.col("id").cast(pl.Int128),
        category=pl.col("string").cast(pl.Categorical),
        enum=pl.col("bool").cast(pl.String).cast(pl.Enum(["true", "unused", "false"])),
        clock=pl.col("time").dt.time(),
        span=pl.duration(days="id"),
        pair=pl.concat_arr("id", "id"),
    )
    frame = frame.rename({"int8": ""})
    ids = P.assign(frame["id"])
    for at, part in enumerate(fp.split(frame, P, "ID", sort_by=sort_by)):
        assert_frame_equal(part, frame[np.flatnonzero(ids == at)[:: -1 if sort_by else 1].copy()])


ARRAYS = {
    "reversed": np.arange(600)[::-2],
    "swapped": np.arange(300).astype(">i2"),
    "broadcast": np.broadcast_to(np.float32(2), 300),
    "dates": np.arange(300).astype("M8[D]"),
    "unicode": np.arange(300).astype("U5"),
    "strings": np.arange(300).astype(np.dtypes.StringDType()),
    "objects": np.arange(300).astype(object),
    "matrix": np.asfortranarray(np.arange(1800).reshape(300, 2, 3)),
    "no columns": np.empty((300, 0)),
    "records": np.array([(n, str(n)) for n in range(300)], "i4,S3"),
    "masked": np.ma.masked_less(np.arange(300), 99),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_numpy_arrays(any_size, name):
    array, ids = ARRAYS[name], random_ids(300)
    for at, part in enumerate(fp.split(array, READY, ids)):
        assert (type(part), part.dtype, part.tolist()) == (
            type(array),
            array.dtype,
            array[ids == at].tolist(),
        )


def test_records_split_and_sort_by_field(any_size):
    parts = fp.split(ARRAYS["records"], fp.HashPartitioner(100), "f0", sort_by="f1")
    assert parts[7].tolist() == [(107, b"107"), (207, b"207"), (7, b"7")]


@pytest.mark.parametrize(
    "make", [np.array, pa.array, lambda keys: pa.chunked_array([keys]), pd.Series, pl.Series]
)
def test_a_lone_column_is_its_own_key(any_size, make):
    column = make([5, 2, 3, 8])
    part = fp.split(column, fp.HashPartitioner(2))[1]
    assert type(part) is type(column)
    assert np.asarray(part).tolist() == [5, 3]
    assert getattr(part, "name", None) == getattr(column, "name", None)


def test_rows_with_no_place_get_a_last_part():
    table = pa.table({"id": [34, None, 34]})
    parts = fp.split(table, fp.IcebergPartitioner(16, unplaced=-1), "id")
    assert (len(parts), parts[3].num_rows, parts[16]["id"].to_pylist()) == (17, 2, [None])
    assert len(fp.split(table[:1], fp.IcebergPartitioner(16, unplaced=-1), "id")) == 17


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "nope"}, "no column 'nope'"),
        ({"by": None}, "which columns"),
        ({"by": []}, "no key column"),
        ({"by": [0, 1]}, r"by=\[values\]"),
        ({"by": [np.arange(3)]}, "3 rows, but the data has 2"),
        ({"sort_by": "nope"}, "no column 'nope'"),
        ({"sort_by": [("id", "down")]}, "descending"),
        ({"partitioner": "8"}, "expected a partitioner"),
        ({"partitioner": fp.HashPartitioner(2**31 - 1)}, "at most 16777216"),
        ({"data": [1, 2]}, "cannot split a list"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp.split(**{"data": pa.table({"id": [1, 2]}), "partitioner": P, "by": "id"} | arguments)


def test_an_index_level_is_found_whatever_its_letter_case():
    frame = pd.DataFrame({"v": 0}, index=pd.Index([1, 2, 3], name="Shop"))
    assert fp.split(frame, fp.HashPartitioner(2), by="shop").sizes.tolist() == [1, 2]
