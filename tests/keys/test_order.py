"""Order keys and range lookups against a plain comparison of Python values."""

import math
from bisect import bisect_left

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart._kernels.order.sort import argsort
from fastpart.keys import order_keys, parse_type
from fastpart.keys.sort_keys import make_sort_keys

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


NUMBERS = np.random.default_rng(0).integers(-50, 50, 1000)
# Each table, and the type of its cheapest keys within the table if they may be signed.
FORMS = {
    "one integer": (pa.table({"a": NUMBERS}), np.int64),
    "nullable integer": (pa.table({"a": pa.array(NUMBERS, mask=NUMBERS == 7)}), np.uint64),
    "integer and short string": (pa.table({"a": NUMBERS // 9, "b": NUMBERS.astype("U")}), np.uint64),
    "float": (pa.table({"a": NUMBERS / 3}), np.uint64),
    "long string": (pa.table({"a": [f"a long start {number}" for number in NUMBERS]}), pa.large_binary()),
    "two floats": (pa.table({"a": NUMBERS // 9 / 3, "b": -NUMBERS / 3}), pa.large_binary()),
}


def sort_as_spark(table):
    rows = [[(value is not None, value) for value in row.values()] for row in table.to_pylist()]
    return sorted(range(len(rows)), key=rows.__getitem__)


@pytest.mark.parametrize("name", FORMS)
def test_keys_within_a_table_take_the_cheapest_form(name):
    table, key_type = FORMS[name]
    signed = make_sort_keys(table, comparable="within_table", allow_signed=True)
    assert (signed.dtype if isinstance(signed, np.ndarray) else signed.type) == key_type
    assert sorted(range(len(table)), key=signed.tolist().__getitem__) == sort_as_spark(table)
    assert argsort(make_sort_keys(table, comparable="within_table")).tolist() == sort_as_spark(table)


@pytest.mark.parametrize("name", FORMS)
def test_keys_across_tables_do_not_depend_on_the_other_rows(name):
    table, _ = FORMS[name]
    slices = [table[:1], table[1:600], table[600:]]
    keys = pa.concat_arrays([make_sort_keys(rows, comparable="across_tables") for rows in slices])
    assert argsort(keys).tolist() == sort_as_spark(table)


def test_the_need_must_be_one_of_the_two():
    with pytest.raises(ValueError, match="within_table"):
        make_sort_keys([1], comparable="anywhere")
