"""Order keys and range lookups against a plain comparison of Python values."""

import math
from bisect import bisect_left

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.keys import order_keys, parse_type

texts = st.text("a\0\x01é\ud7ff\ue000\uffff😀", max_size=3)
LEAVES = {
    "bigint": st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 2),
    "uint64": st.integers(0, 2**64 - 1),
    "double": st.floats(),
    "float": st.floats(width=32),
    "decimal(30,2)": st.decimals(-(10**27), 10**27, places=2),
    "string": texts | texts.map("a shared start".__add__),
    "binary": st.lists(st.sampled_from([0, 1, 255]), max_size=10).map(bytes),
}


def strategies(order):
    def maybe(values):
        return st.none() | values if order == "sql" else values

    found = {name: maybe(values) for name, values in LEAVES.items()}
    found["array<string>"] = maybe(st.lists(found["string"], max_size=3))
    found["struct<a:binary,b:double>"] = maybe(st.tuples(found["binary"], found["double"]))
    return found


def rank(value, order):
    if value is None:
        return (0,)
    if isinstance(value, float):
        return (2,) if math.isnan(value) else (1, value, math.copysign(1, value) if order == "jvm" else 0)
    if isinstance(value, str):
        return 1, value.encode("utf-16-be" if order == "jvm" else "utf-8")
    return 1, tuple(rank(part, order) for part in value) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("order", ["sql", "jvm"])
@pytest.mark.parametrize("name", strategies("sql"))
@given(data=st.data())
def test_keys_sort_and_fall_into_ranges_as_their_values_do(order, name, data):
    values = data.draw(st.lists(strategies(order)[name], max_size=14))
    column, ranks = pa.array(values, parse_type(name)), [rank(value, order) for value in values]
    keys = order_keys(column, order=order).tolist()
    assert [sorted(set(keys)).index(key) for key in keys] == [
        sorted(set(ranks)).index(each) for each in ranks
    ]

    bounds = sorted(set(ranks[::2]))
    partitioner = fp.RangePartitioner(
        pa.array([values[ranks.index(each)] for each in bounds], column.type), order=order
    )
    assert partitioner.assign(column).tolist() == [bisect_left(bounds, each) for each in ranks]
    assert fp.Partitioner.from_json(partitioner.to_json()) == partitioner


def test_nanoseconds_count_when_sorting():
    assert order_keys(np.array([2, 1, 3], "M8[ns]")).argsort().tolist() == [1, 0, 2]


def test_long_columns_on_threads(set_threads):
    set_threads(3)
    numbers = np.random.default_rng(0).permutation(200_000)
    keys = order_keys(numbers // 500, numbers.astype("U")).to_pylist()
    assert (
        sorted(range(len(keys)), key=keys.__getitem__)
        == np.lexsort((numbers.astype("U"), numbers // 500)).tolist()
    )
