import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp

near_powers = st.builds(
    lambda bits, off, sign: sign * 2**bits + off,
    st.sampled_from([0, 7, 24, 31, 53, 63, 64]),
    st.integers(-2, 2),
    st.sampled_from([1, -1]),
)


def numbers(dtype):
    if np.dtype(dtype).kind == "f":
        return (near_powers | st.floats(allow_nan=False, width=32)).map(
            lambda value: float(np.array(value, dtype))
        )
    return near_powers.map(lambda value: min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max))


@pytest.mark.parametrize("bound_type", ["int32", "int64", "uint64", "float32", "float64"])
@pytest.mark.parametrize("key_type", ["int8", "int64", "uint64", "float32", "float64"])
@given(data=st.data())
def test_numbers_of_two_types_compare_exactly(bound_type, key_type, data):
    bounds = sorted(data.draw(st.sets(numbers(bound_type), max_size=6)))
    keys = data.draw(st.lists(numbers(key_type), min_size=1, max_size=6))
    partitioner = fp.RangePartitioner(np.array(bounds, bound_type), order="sql")
    expected = [sum(bound < key for bound in bounds) for key in keys]
    assert partitioner.assign(np.array(keys, key_type)).tolist() == expected
    assert partitioner.get_partition(keys[0], types="uint64" if key_type == "uint64" else None) == expected[0]


@pytest.mark.parametrize(
    ("bounds", "keys", "expected"),
    [
        ([Decimal("1.5"), Decimal("2")], [1, 2, 3], [0, 1, 2]),
        ([1, 2], [Decimal("1.01"), Decimal("1.00")], [1, 0]),
        ([0.3], pa.array([Decimal("0.30"), Decimal("0.31")]), [0, 1]),
        (pa.array([Decimal("0.125")]), pa.array([Decimal("0.12"), Decimal("0.13")]), [0, 1]),
        (pa.array([Decimal(1)]), pa.array([Decimal(10**30), Decimal(-(10**30))]), [1, 0]),
        ([5], [2**64, -(2**64)], [1, 0]),
        (np.array([1], "M8[s]"), np.array([10**9, 10**9 + 1000], "M8[ns]"), [0, 1]),
        (np.array([1], "M8[D]"), pa.array([1, 2], pa.date32()).cast(pa.date64()), [0, 1]),
        ([(1, 1.5)], pa.table({"a": pa.array([1, 1], pa.int8()), "b": [1, 2]}), [0, 1]),
        ([(1, "b")], [(1, "b"), (1, "ba")], [0, 1]),
        ([], pa.table({"a": ["x"], "b": [1]}), [0]),
    ],
)
def test_keys_of_another_type_than_the_bounds(bounds, keys, expected):
    assert fp.RangePartitioner(bounds).assign(keys).tolist() == expected


@pytest.mark.parametrize(
    ("bounds", "key"),
    [
        ([1], "1"),
        (["a"], b"a"),
        ([1], True),
        ([dt.date(2020, 1, 1)], dt.datetime(2020, 1, 1)),
        ([(1, 2)], 1),
        ([(1, 2)], (1, "a")),
    ],
)
def test_keys_that_do_not_compare(bounds, key):
    with pytest.raises(TypeError, match="does not compare"):
        fp.RangePartitioner(bounds).get_partition(key)


@pytest.mark.parametrize(
    ("bounds", "order"),
    [
        ([2, 1], "jvm"),
        ([1, 1], "sql"),
        ([-0.0, 0.0], "sql"),
        ([np.nan, np.nan], "jvm"),
        (["\uff5e", "😀"], "jvm"),
        ([1, None], "sql"),
    ],
)
def test_bounds_must_ascend(bounds, order):
    with pytest.raises(ValueError, match="bound 1 is not above bound 0"):
        fp.RangePartitioner(bounds, order=order)


@pytest.mark.parametrize(
    ("bounds", "keys"), [([1], [1, None]), (["a"], ["a", None]), ([(1, 1)], [(1, 1), (1, None)])]
)
def test_the_jvm_order_refuses_null(bounds, keys):
    with pytest.raises(ValueError, match=r"row 1: .*order='sql'"):
        fp.RangePartitioner(bounds).assign(keys)
    assert fp.RangePartitioner(bounds, False, "sql").assign(keys).tolist() == [0, 1]


def test_bounds_are_the_partitioners_own():
    bounds = np.array([1, 2])
    partitioner = fp.RangePartitioner(bounds)
    bounds[:] = 0
    assert partitioner.bounds.to_pylist() == [1, 2]


def test_typed_bounds_of_several_columns():
    bounds = fp.RangePartitioner([(1, "2020-01-01")], types=["int", "date"]).bounds
    assert [field.type for field in bounds.type] == [pa.int32(), pa.date32()]


@pytest.mark.parametrize("count", [1, 129, 70_000])
def test_clustered_bounds(count):
    keys = (
        (np.random.default_rng(count).standard_cauchy(100_000) ** 3 * 1e3).clip(-9e18, 9e18).astype(np.int64)
    )
    bounds = np.unique(keys[:count])
    np.testing.assert_array_equal(fp.RangePartitioner(bounds).assign(keys), np.searchsorted(bounds, keys))


@pytest.mark.parametrize("exponent", [1.05, 1.5, 3])
@pytest.mark.parametrize("count", [5, 300, 20_000])
def test_bounds_that_crowd_at_the_low_end(exponent, count):
    keys = np.random.default_rng(count).zipf(exponent, 50_000) // 4 - 7
    bounds = np.unique(keys[:count])
    keys = np.concatenate([keys, bounds + 1, bounds - 1, [-(2**63), 2**63 - 1]])
    np.testing.assert_array_equal(fp.RangePartitioner(bounds).assign(keys), np.searchsorted(bounds, keys))
