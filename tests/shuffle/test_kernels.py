import math
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastpart._kernels.aggregate import combine
from fastpart._kernels.move import scatter, sources
from fastpart._kernels.order.sort import argsort, sort_parts
from fastpart.shuffle.routing import Routing

RANDOM = np.random.default_rng(0)
NUMBERS = {
    "uniform": RANDOM.integers(0, 2**64, 150_000, np.uint64),
    "few values": RANDOM.integers(0, 3, 5000, np.uint64) << np.uint64(62),
    "powers of two": np.uint64(1) << RANDOM.integers(0, 64, 5000, np.uint64),
    "floats": RANDOM.exponential(size=20_000).view(np.uint64),
    "sorted": np.arange(5000, dtype=np.uint64) // 3,
    **{
        f"a span of {span}": np.r_[RANDOM.integers(0, span, 5000, np.uint64), np.uint64([span, 0])]
        + np.uint64(2**63 - 9)
        for span in (1, 2**11 - 1, 2**11, 2**22 - 1, 2**22, 2**32 - 1, 2**32)
    },
    "many in a narrow span": RANDOM.integers(0, 2**19, 2**18 + 1, np.uint64),
    "empty": np.empty(0, np.uint64),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_sort_stably(name):
    keys = NUMBERS[name]
    assert np.array_equal(argsort(keys), np.argsort(keys, kind="stable"))
    assert np.array_equal(argsort(keys, descending=True), np.argsort(~keys, kind="stable"))


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 255]), max_size=17).map(bytes)),
    st.integers(0, 15),
    st.booleans(),
)
def test_strings_sort_stably_and_group(keys, prefix, descending):
    keys = [b"p" * prefix + key for key in keys * 4]
    array = pa.array([b"skipped", *keys], pa.large_binary())[1:]
    assert argsort(array, descending).tolist() == sorted(
        range(len(keys)), key=keys.__getitem__, reverse=descending
    )
    groups, firsts = combine.group_rows(array, [0, len(keys)])
    assert firsts.tolist() == [keys.index(key) for key in dict.fromkeys(keys)]
    assert [keys[row] for row in firsts[groups]] == keys


@pytest.mark.parametrize("span", [4999, 19_999, 20_001])
def test_numbers_that_lie_close_together_group_as_others_do(span):
    keys = np.r_[0, span, RANDOM.integers(0, span, 4998)].astype(np.uint64)
    close, far_apart = (combine.group_rows(each, [0, 5000]) for each in (keys, keys << np.uint64(40)))
    assert all(map(np.array_equal, close, far_apart))


@pytest.mark.parametrize("total", [0, -1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**64, -(2**64)])
def test_only_sums_that_fit_an_int64_are_narrowed(total):
    sums = np.frombuffer(b"".join(each.to_bytes(16, "little", signed=True) for each in (5, total)), np.uint8)
    out, fits = np.empty(2, np.int64), -(2**63) <= total < 2**63
    assert combine.narrow_sums(sums, out) == combine.narrow_sums(sums, None) == fits
    assert not fits or out.tolist() == [5, total]


def test_very_long_ties_do_not_overflow_the_stack():
    assert argsort(
        pa.array([b"x" * 2_000_000 + end for end in (b"b", b"a")], pa.large_binary())
    ).tolist() == [1, 0]


@pytest.mark.parametrize("numbers", [NUMBERS["uniform"][:40_000], ~np.arange(40_000, dtype=np.uint64)])
def test_each_part_has_its_own_groups(numbers):
    keys = np.tile(numbers, 3)
    groups, firsts = combine.group_rows(keys, [0, 80_000, 80_000, 80_002, 120_000])
    assert np.array_equal(firsts, np.r_[:40_000, 80_000:120_000])
    assert np.array_equal(groups, np.r_[:40_000, :80_000])


def damaged(offsets, kind):
    """Return strings whose offsets were overwritten after pyarrow had checked them."""
    own = np.zeros(len(offsets), np.int64 if kind == pa.large_binary() else np.int32)
    array = pa.Array.from_buffers(kind, len(own) - 1, [None, pa.py_buffer(own), pa.py_buffer(b"abcd")])
    own[:] = offsets
    return array


DAMAGE = [[0, 3, 1, 4], [0, 2**31 - 1, 2, 4], [0, 1, 2, 5], [-9, 1, 2, 4], [0, -(2**31), 2, 4]]


@pytest.mark.parametrize("offsets", DAMAGE)
def test_damaged_offsets_are_refused(offsets):
    for kind in pa.string(), pa.large_binary():
        with pytest.raises(ValueError, match="damaged"):
            Routing(np.array([1, 0, 1], np.int32), 2).move_arrow(pa.chunked_array([damaged(offsets, kind)]))
    with pytest.raises(ValueError, match="damaged"):
        argsort(damaged(offsets, pa.large_binary()))
    with pytest.raises(ValueError, match="damaged"):
        combine.group_rows(damaged(offsets, pa.large_binary()), [0, 3])


@pytest.mark.parametrize("wrong", [2, -2, 2**31 - 1, -(2**31)])
def test_ids_out_of_range_are_refused(wrong):
    with pytest.raises(ValueError, match=f"id {wrong} is outside"):
        Routing(np.array([0, wrong], np.int32), 2)


def test_ids_that_change_after_counting_cannot_overrun_the_output():
    ids = np.array([0, 1], np.int32)
    routing = Routing(ids, 2)
    ids[:] = 0
    with pytest.raises(ValueError, match="damaged"):
        routing.move_arrow(pa.chunked_array([["a", "b" * 99]]))


def test_places_and_rows_outside_their_buffers_are_refused():
    scatterer = scatter.Scatterer(np.zeros(4, np.int32), 0, 2, np.zeros(1, np.int64))
    with pytest.raises(ValueError, match="outside the output"):
        scatterer.move_items(sources.row_numbers(4), np.array([1]), np.empty(32, np.uint8))
    with pytest.raises(ValueError, match="more ids than rows"):
        scatterer.move_items(sources.row_numbers(3), np.array([0]), np.empty(32, np.uint8))
    with pytest.raises(ValueError, match="too short"):
        sources.value_source([pa.array([1], pa.int8())], 128)
    with pytest.raises(ValueError, match="damaged"):
        sort_parts(np.zeros(2, np.uint64), np.array([0, 2]), [0, 2])
    with pytest.raises(ValueError, match="outside the rows"):
        sort_parts(np.zeros(2, np.uint64), np.array([0, 1]), [0, 3])
    with pytest.raises(ValueError, match="out of range"):
        sums(np.zeros(1), [1], 1)


def sums(items, groups, count):
    out = np.frombuffer(pa.allocate_buffer(count * combine.SUM_BYTES), np.uint8)
    combine.sum_floats(items.view(np.uint8), items.dtype == np.uint8, None, np.array(groups, np.int32), out)
    return out


def total(values):
    return combine.round_sums(sums(np.array(values, float), [0] * len(values), 1))[0][0]


@given(st.lists(st.tuples(st.integers(-(2**53), 2**53), st.integers(0, 10))), st.integers(-1130, 900))
def test_float_sums_are_correctly_rounded(terms, exponent):
    values = [math.ldexp(digits, exponent + shift) for digits, shift in terms]
    assert total(values) == math.fsum(values)


@given(st.lists(st.tuples(st.floats(), st.integers(0, 3)), min_size=1))
def test_float_sums_ignore_order_and_grouping(terms):
    values, groups = map(np.array, zip(*terms, strict=True))
    merged = sums(sums(values[::-1].copy(), groups[::-1], 4), [0] * 4, 1)
    assert struct.pack("d", combine.round_sums(merged)[0][0]) == struct.pack("d", total(values))


def test_float_sums_at_the_edges():
    assert total([1e308, 1e308, -1e308]) == 1e308
    assert total([-1e308, -1e308]) == -math.inf
    assert total([1, math.inf]) == math.inf
    assert math.isnan(total([math.inf, -math.inf]))
    assert total([2**53, 1, 2**-10]) == 2**53 + 2
    assert total([2**63, 1, -(2**63)]) == 1
