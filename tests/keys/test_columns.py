import datetime as dt
import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.errors import RefusedKeyError
from fastpart.keys import key_table

SQL = fp.SqlHashPartitioner(2**31 - 1)


def same(column, plain, **options):
    return SQL.assign(column, **options).tolist() == SQL.assign(plain).tolist()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("abc", "get_partition"),
        (5, "get_partition"),
        (np.array(5), "get_partition"),
        (np.zeros((3, 2)), "one by one"),
        (np.zeros(3, np.float16), "float16"),
        (np.zeros(3, complex), "complex128"),
        (np.zeros(3, "m8[ms]"), "interval day to second"),
        (pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), "map<"),
        (pa.array([1], pa.bool8()), "bool8"),
        (pd.Series(pd.period_range("2020", periods=2, freq="D")), "period"),
        (pl.Series([1], dtype=pl.Int128), "Int128"),
        (pl.Series([object()], dtype=pl.Object), "object values"),
        ([{"a": 1}], "a map is never a key"),
        ([Decimal(1)], r"types='decimal\("),
        ([2**63], r"types='decimal\("),
        ([1, None, 2.0], "mixes int .* with float .* row 2"),
        ([1, True], "mixes"),
        ([np.int32(1), 1], "mixes"),
        ([dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)], "mixes"),
        ([(1, 2), (1,)], "row 1: it has 1 elements"),
        (["a", "\ud800"], "row 1: it has a lone surrogate"),
        (np.array(["a", "\ud800"]), "row 1: it is not valid"),
        (np.array([0, 1001], "M8[ns]"), "row 1: .* finer than a microsecond"),
        ([pd.Timestamp(0), pd.Timestamp(1001)], "row 1: .* finer than a microsecond"),
        (np.array([0, 2**62], "M8[s]"), "row 1: .* outside the range"),
        (np.array([0, 2**40], "M8[D]"), "row 1: .* outside the range"),
        ([dt.timedelta.max], "timedelta"),
        (pa.array([1], pa.int64()).view(pa.date64()), "whole number of days"),
        (pd.Series([1, None, 3], name="id"), "'id', row 1: a gap among whole numbers"),
        (pa.table({"k": [[1], [2, None]]}).to_pandas(), "'k', row 1: a gap among whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SQL.assign(column)


def test_columns_of_unequal_length():
    with pytest.raises(ValueError, match="key column 1 has 2 rows, and key column 2 has 1"):
        SQL.assign([1, 2], np.array([1]))


def test_an_error_names_the_column_at_fault():
    table = pa.table({"a": [1, 2], "at": pa.array([0, 1], pa.timestamp("ns")), "z": [1, 2]})
    with pytest.raises(RefusedKeyError, match="key column 'at', row 1") as caught:
        SQL.assign(table)
    assert pickle.loads(pickle.dumps(caught.value)).shifted(10).row == 11


def test_nan_is_null_in_pandas_only():
    assert same(pd.Series([1.5, np.nan]), [1.5, None])
    assert same(pd.Series([np.nan, np.nan]), [None, None])
    assert same(pd.Series(["a", np.nan, pd.NA, pd.NaT], dtype=object), ["a", None, None, None])
    assert same(pd.Series([1, None]), pa.array([1, None], pa.int32()), types="int")
    assert not same(np.array([1.5, np.nan]), [1.5, None])
    assert not same(pl.Series([1.5, np.nan]), [1.5, None])


@pytest.mark.parametrize(
    ("column", "plain"),
    [
        (range(3), [0, 1, 2]),
        (pd.RangeIndex(3), [0, 1, 2]),
        (pd.MultiIndex.from_arrays([[1, 2], ["a", "b"]]), [(1, "a"), (2, "b")]),
        (pd.Series([1, 0], dtype="Sparse[int64]"), [1, 0]),
        (np.array([(1, "a")], "i8,U3"), [(1, "a")]),
        (np.broadcast_to(np.int64(4), 3), [4, 4, 4]),
        (np.array(["2020-02"], "M8[M]"), [dt.date(2020, 2, 1)]),
        (np.array(["1970-01-01T02", "NaT"], "M8[h]"), [dt.datetime(1970, 1, 1, 2), None]),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), ["a", None]),
        (np.zeros(2, np.dtypes.StringDType()), ["", ""]),
        (np.array([2], np.uint8).view(bool), [True]),
        ([np.int64(1), None, 2], [1, None, 2]),
        ([np.int32(1)], np.array([1], np.int32)),
        (list(pa.array([1, None], pa.int32())), pa.array([1, None], pa.int32())),
        ([np.ma.masked, 1], [None, 1]),
        ([pd.Timestamp(1000), dt.datetime(1970, 1, 2)], np.array([1, 86400 * 10**6], "M8[us]")),
        ([pd.Timestamp("1970-01-01 01:00", tz="CET")], np.array([0], "M8[us]")),
        ([(1, None), None, (None, "a")], pa.table({"a": [1, None, None], "b": [None, None, "a"]})),
        ([[], None, [1]], [None, None, 1]),
    ],
)
def test_uncommon_forms(column, plain):
    assert same(column, plain)
    assert same(key_table([column]), plain)


def test_types_settle_a_mixed_list():
    assert same([1, 2.5, None, Decimal("0.25")], [1.0, 2.5, None, 0.25], types="double")
    assert same([1, "a"], ["1", "a"], types="string")
    assert same([{"b": "x"}], [(None, "x")], types="struct<a:int,b:string>")


def test_types_by_position_and_by_name():
    table, narrow = pa.table({"a": [1], "b": [2]}), pa.table({"a": [1], "b": pa.array([2], pa.int32())})
    assert same(table, narrow, types=[None, "int"])
    assert same(table, narrow, types={"B": "int"})
    with pytest.raises(ValueError, match="one type for each of the 2"):
        SQL.assign(table, types="int")
    with pytest.raises(TypeError, match="Spark type name"):
        SQL.assign([1], types=int)


@pytest.mark.parametrize(
    "column",
    [
        [],
        np.array([], "U1"),
        pa.chunked_array([], pa.string()),
        pd.Series([], dtype=object),
        pl.Series([], dtype=pl.Int8),
    ],
)
def test_empty_input(column):
    for types in (None, "string"):
        ids = SQL.assign(column, types=types)
        assert (ids.dtype, ids.shape) == (np.int32, (0,))


NUMBERS = np.arange(400_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NUMBERS,
        lambda: NUMBERS.astype("U8"),
        lambda: NUMBERS.astype(">i8")[::-1],
        lambda: pa.array(NUMBERS).cast(pa.string()),
        lambda: pd.Series(NUMBERS, dtype="Int64"),
        lambda: pd.Series(NUMBERS.astype("M8[us]")).dt.tz_localize("UTC").dt.tz_convert("CET"),
        lambda: pl.Series(NUMBERS).cast(pl.String),
    ],
)
def test_keys_are_not_copied(make):
    column, out = make(), np.empty(len(NUMBERS), np.int32)
    SQL.assign(column, out=out)
    pool, default = pa.proxy_memory_pool(pa.default_memory_pool()), pa.default_memory_pool()
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        SQL.assign(column, out=out)
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
    assert peak < 2 * len(NUMBERS)


def test_no_optional_library_is_imported():
    program = """
import datetime, decimal, pickle, sys, uuid
import numpy as np, pyarrow as pa, fastpart as fp
p = fp.SqlHashPartitioner(9)
p.get_partition(("a", 1)), p.assign(np.arange(3.0), types="int"), p.assign([[1, None]], types="array<string>")
p.get_partition(decimal.Decimal(1), types="decimal(3,1)"), p.assign(np.array(["2020-01-01"]), types="date")
fp.HashPartitioner(9).get_partition(uuid.UUID(int=1)), fp.hashes.portable_hash([10**30])
r = fp.RangePartitioner([("a", datetime.date(2020, 1, 1))])
fp.Partitioner.from_json(r.to_json()), repr(r), hash(pickle.loads(pickle.dumps(r)))
fp.RangePartitioner.fit(np.arange(10**5), 4).assign([1.5]), fp.RangePartitioner.sample([["a", "b"]], 2)
print(sorted({"pandas", "polars", "numba"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_long_polars_categorical():
    values = ["b", None, "é", "a"] * 20_000
    assert same(pl.Series(values, dtype=pl.Categorical)[1:], values[1:])
    assert same(pl.Series(values, dtype=pl.Enum(["é", "a", "b"])), values)
