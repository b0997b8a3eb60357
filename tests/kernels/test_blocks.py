"""A full block takes other code than a single key does: strips, groups of equal lengths, remembered dictionaries."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.partitioners import SCHEMES
from tests.kernels.cases import TEXT_RULES

counts = st.integers(1, 2**31 - 1) | st.builds(
    lambda bits, off: max(2**bits + off, 1), st.integers(0, 30), st.integers(-1, 1)
)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@given(count=counts)
def test_a_long_column_of_numbers_equals_its_short_pieces(scheme, dtype, count):
    keys = np.random.default_rng(count).integers(-(2**63), 2**63, 2100).astype(dtype)
    partitioner = SCHEMES[scheme](count % 2**15 + 1 if scheme == "flink" else count)
    pieces = [partitioner.assign(piece) for piece in np.split(keys, 3)]
    np.testing.assert_array_equal(partitioner.assign(keys), np.concatenate(pieces))


@pytest.mark.parametrize("rule", TEXT_RULES.values(), ids=TEXT_RULES)
@pytest.mark.parametrize("longest", [5, 40, 600])
def test_a_long_column_of_strings_equals_its_short_pieces(rule, longest):
    random = np.random.default_rng(longest)
    letters = "".join(random.choice(list("abcm\0é中😀\uff5e"), 2000))
    keys = pa.array([letters[at : at + random.integers(longest)] for at in range(1300)])
    pieces = [rule(keys[at : at + 5]) for at in range(0, len(keys), 5)]
    np.testing.assert_array_equal(rule(keys), np.concatenate(pieces))


@given(count=counts, dtype=st.sampled_from(["int8", "int32", "uint32", "int64", "uint64"]))
def test_remainders_are_pythons(count, dtype):
    limits = np.iinfo(dtype)
    edges = [
        limits.min,
        limits.min + 1,
        -count - 1,
        -count,
        -1,
        0,
        count - 1,
        count,
        limits.max - 1,
        limits.max,
    ]
    values = [value for value in edges if limits.min <= value <= limits.max]
    values += np.random.default_rng(count).integers(limits.min, limits.max, 200, dtype).tolist()
    assert fp.hashes.non_negative_mod(np.array(values, dtype), count).tolist() == [
        value % count for value in values
    ]


def test_each_chunk_is_placed_by_its_own_dictionary():
    indices = pa.array([0, 1, None] * 400, pa.int8())
    keys = pa.chunked_array(
        [pa.DictionaryArray.from_arrays(indices, entries) for entries in (["a", "b"], ["c", None])]
    )
    partitioner = fp.SqlHashPartitioner(200)
    assert partitioner.assign(keys).tolist() == partitioner.assign(keys.to_pylist()).tolist()


def test_an_unused_dictionary_entry_is_not_refused():
    keys = pa.DictionaryArray.from_arrays([1] * 100, [float("nan"), 3.0])
    assert fp.PySparkPartitioner(7).assign(keys).tolist() == [3] * 100


@given(
    st.lists(st.integers(-(2**63) + 1, 2**63 - 1), min_size=8, max_size=8),
    st.sampled_from([0, 1, 8, 125, 500]),
)
def test_nanoseconds_are_divided_exactly_or_refused(values, extra):
    micros = [min(max(value // 1000, -(2**63) // 1000 + 1), 2**63 // 1000 - 1) for value in values]
    nanos = np.array(micros) * 1000 + [0, 0, 0, 0, 0, extra, 0, 0]
    if extra:
        with pytest.raises(ValueError, match=r"row 5: .* finer"):
            fp.hashes.spark_hash(nanos.view("M8[ns]"))
    else:
        assert fp.hashes.spark_hash(nanos.view("M8[ns]")).tolist() == fp.hashes.spark_hash(micros).tolist()
