"""No input makes a kernel read outside a buffer. The sanitizer build sees far more of that than a plain one."""

import ctypes
import datetime
import mmap
import sysconfig

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.errors import RefusedKeyError
from fastpart.keys import order_keys
from tests.kernels.cases import TEXT_RULES

SQL = fp.SqlHashPartitioner(200)
each_rule = pytest.mark.parametrize("rule", TEXT_RULES.values(), ids=TEXT_RULES)


def guarded(data, at_end):
    """Return a buffer of ``data`` that borders on a page which cannot be read."""
    page, size = mmap.PAGESIZE, -(-len(data) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + 2 * page)
    start = page + (size - len(data) if at_end else 0)
    memory[start : start + len(data)] = data
    whole = pa.py_buffer(memory)
    for address in (whole.address, whole.address + page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(page), 0) == 0
    return whole.slice(start, len(data))


def rebuilt(array, move):
    buffers = [buffer and move(buffer.to_pybytes()) for buffer in array.buffers()]
    return pa.Array.from_buffers(array.type, len(array), buffers)


def writable(array):
    """Return a copy of a flat array, and its second buffer as int32 numbers that can be spoilt."""
    copy = rebuilt(array, lambda data: pa.py_buffer(bytearray(data)))
    return copy, np.frombuffer(copy.buffers()[1], np.int32)


@each_rule
@pytest.mark.parametrize("at_end", [True, False])
def test_strings_at_the_edge_of_a_buffer(rule, at_end):
    for length in [*range(1, 18), 255, 257]:
        for count in (1, 133):
            keys = pa.array(["x" * length] * count)
            np.testing.assert_array_equal(rule(rebuilt(keys, lambda data: guarded(data, at_end))), rule(keys))


@pytest.mark.parametrize(
    "type_", [pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.bool_(), pa.decimal128(30)]
)
@pytest.mark.parametrize("count", [1, 17, 1024, 2049])
def test_numbers_at_the_end_of_a_buffer(type_, count):
    keys = pa.array(np.arange(count, dtype=np.int8) % 2, mask=np.arange(count) % 3 == 1).cast(type_)
    assert SQL.assign(rebuilt(keys, lambda data: guarded(data, True))).tolist() == SQL.assign(keys).tolist()


@pytest.mark.parametrize(
    "type_", [pa.int16(), pa.int64(), pa.float64(), pa.decimal128(30), pa.large_string(), pa.string_view()]
)
def test_unaligned_buffers(type_):
    keys = pa.array(np.arange(3000)).cast(type_)
    shifted = rebuilt(keys, lambda data: pa.py_buffer(b"." + data)[1:])
    assert SQL.assign(shifted).tolist() == SQL.assign(keys).tolist()


@each_rule
@pytest.mark.parametrize("offset", [-1, -(2**31), 2**31 - 1, 1000, 0])
def test_damaged_offsets(rule, offset):
    keys, offsets = writable(pa.array(["abc"] * 20))
    offsets[7] = offset
    with pytest.raises(RefusedKeyError, match=r"row 6.*outside their buffers"):
        rule(keys)


def test_a_last_offset_past_the_data():
    keys, offsets = writable(pa.array(["abc"] * 20))
    offsets[-1] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        SQL.assign(keys)


@each_rule
@pytest.mark.parametrize(("word", "value"), [(0, 2**31 - 1), (0, -1), (2, 1), (2, -1), (3, 10**6), (3, -1)])
def test_damaged_views(rule, word, value):
    keys, views = writable(pa.array(["longer than twelve bytes"] * 5, pa.string_view()))
    views[4 * 3 + word] = value
    with pytest.raises(RefusedKeyError, match="row 3"):
        rule(keys)


@each_rule
@pytest.mark.parametrize("index", [-1, 2, 2**31 - 1])
@pytest.mark.parametrize("count", [2, 3000])
def test_damaged_dictionary_indices(rule, index, count):
    indices = np.zeros(count, np.int32)
    indices[-1] = index
    with pytest.raises(RefusedKeyError, match=f"row {count - 1}"):
        rule(pa.DictionaryArray.from_arrays(indices, ["a", "b"], safe=False))


def test_an_index_under_a_null_is_not_followed():
    indices = pa.array(np.array([1, 10**9] * 50, np.int32), mask=np.array([False, True] * 50))
    keys = pa.DictionaryArray.from_arrays(indices, ["a", "b"], safe=False)
    assert SQL.assign(keys).tolist() == SQL.assign(["b", None] * 50).tolist()


@given(
    st.lists(st.integers(-3, 12), min_size=4, max_size=4),
    st.lists(st.integers(-3, 12), min_size=4, max_size=4),
)
def test_any_list_views_are_placed_or_refused(starts, sizes):
    elements = list(range(8))
    buffers = [None, *(pa.py_buffer(np.array(numbers, np.int32)) for numbers in (starts, sizes))]
    keys = pa.Array.from_buffers(pa.list_view(pa.int64()), 4, buffers, children=[pa.array(elements)])
    spans = list(zip(starts, sizes, strict=True))
    if all(start >= 0 and size >= 0 and start + size <= 8 for start, size in spans):
        assert (
            SQL.assign(keys).tolist() == SQL.assign([elements[at : at + size] for at, size in spans]).tolist()
        )
    else:
        for rule in (SQL.assign, order_keys, fp.HivePartitioner(7, 1).assign):
            with pytest.raises(RefusedKeyError):
                rule(keys)


@given(st.lists(st.binary(max_size=6) | st.text(max_size=3).map(str.encode), min_size=1, max_size=12))
def test_invalid_utf8_is_hashed_raw_or_refused(values):
    keys = pa.array(values, pa.binary()).view(pa.string())
    assert SQL.assign(keys).tolist() == SQL.assign(values).tolist()
    bad = [row for row, value in enumerate(values) if value.decode(errors="ignore").encode() != value]
    for decoder in (fp.HashPartitioner(200), fp.PySparkPartitioner(200)):
        if bad:
            with pytest.raises(RefusedKeyError, match=f"row {bad[0]}: it is not valid Unicode"):
                decoder.assign(keys)
        else:
            assert (
                decoder.assign(keys).tolist() == decoder.assign([value.decode() for value in values]).tolist()
            )


def nested(depth):
    keys = pa.array([1, 2])
    for level in range(depth):
        keys = (
            pa.ListArray.from_arrays([0, 1, 2], keys)
            if level % 2
            else pa.StructArray.from_arrays([keys], ["a"])
        )
    return keys


def test_nesting_up_to_the_limit():
    assert SQL.assign(nested(32)).tolist() == SQL.assign([1, 2]).tolist()
    first, second = order_keys(nested(32)).to_pylist()
    assert first < second


def test_nesting_past_the_limit():
    endless = []
    endless.append(endless)
    for keys in (nested(33), nested(60), endless):
        with pytest.raises(ValueError, match="at most 32 levels"):
            SQL.assign(keys)


def test_a_list_that_changes_while_it_is_read():
    class Emptying(datetime.tzinfo):
        def utcoffset(self, moment):
            keys.clear()
            return datetime.timedelta(0)

    keys = [datetime.datetime(2020, 1, 1, tzinfo=Emptying()) for _ in range(50)]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # There a copy is read.
        assert len(SQL.assign(keys)) == 50
        return
    with pytest.raises(ValueError, match="changed size"):
        SQL.assign(keys)
