"""Our own loops for lists, views and nulls give what pyarrow's do."""

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart._arrow.take import take_array, to_mask
from fastpart.keys.buffers import null_mask
from fastpart.keys.casts import cast_physical_form

RANDOM = np.random.default_rng(0)
COUNT = 5000
SIZES = RANDOM.choice([0, 1, 2, 7, 8, 9, 12, 13, 47, 48, 49, 300], COUNT)
GAPS = RANDOM.random(COUNT) < 0.2


def lists(kind, mask, item):
    ends = np.r_[0, SIZES.cumsum()]
    items = pa.array(RANDOM.integers(0, 100, ends[-1]))
    items = items.cast(pa.string()).dictionary_encode() if item == "codes" else items.cast(item)
    return kind.from_arrays(ends, items, mask=None if mask is None else pa.array(mask))[3:-2]


@pytest.mark.parametrize("kind", [pa.ListArray, pa.LargeListArray])
@pytest.mark.parametrize("mask", [None, GAPS])
@pytest.mark.parametrize("item", [pa.int8(), pa.float32(), pa.int64(), pa.string(), "codes"])
def test_lists_are_taken_and_split(kind, mask, item):
    column = lists(kind, mask, item)
    rows = RANDOM.integers(0, len(column), 700)
    (taken := take_array(column, rows)).validate(full=True)
    assert taken == column.take(rows)
    table = pa.table({"id": np.arange(len(column)), "a": pa.chunked_array([column[:999], column[999:]])})
    for part in fp.split(table, fp.SqlHashPartitioner(5), "id"):
        part.validate(full=True)
        assert len(part) and part["a"].combine_chunks() == column.take(part["id"].combine_chunks())


def test_a_list_that_points_outside_its_items_is_refused():
    column = pa.ListArray.from_arrays(offsets := np.array([0, 1, 2], np.int32), [1, 2])
    offsets[1] = 9
    with pytest.raises(ValueError, match="damaged"):
        take_array(column, np.array([0]))


@pytest.mark.parametrize("target", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("longest", [12, 300])
@pytest.mark.parametrize("mask", [None, GAPS])
def test_views_are_spelled_out(target, longest, mask):
    text = [f"{at:x}".ljust(300, "-")[: min(size, longest)] for at, size in enumerate(SIZES)]
    views = pa.array(text, pa.string_view(), mask=mask)
    for part in (views, views[5:-3], pa.concat_arrays([views[2500:], views[:2500]])):
        (found := cast_physical_form(part, target, "a")).validate(full=True)
        assert found.type == target and found.to_pylist() == part.to_pylist()


@pytest.mark.parametrize("start", [0, 1, 7, 8, 13])
@pytest.mark.parametrize("kind", [pa.int64(), pa.bool_(), pa.string(), pa.decimal128(30)])
def test_nulls_are_found_in_a_slice(start, kind):
    assert null_mask(pa.array(SIZES, mask=GAPS).cast(kind)[start:-2]).tolist() == GAPS[start:-2].tolist()


@pytest.mark.parametrize("has_text", [False, True])
def test_a_short_wide_table_is_split_and_sorted(has_text):
    numbers = pa.array(SIZES, mask=GAPS)
    kinds = [pa.int16(), pa.float64(), pa.bool_(), pa.string() if has_text else pa.int64()]
    table = pa.table({"id": np.arange(COUNT)} | {str(at): numbers.cast(kinds[at % 4]) for at in range(20)})
    table = pa.concat_tables([table[:777], table[777:]])
    ids = fp.SqlHashPartitioner(3).assign(table["id"])
    for at, part in enumerate(
        fp.split(table, fp.SqlHashPartitioner(3), "id", sort_by=[("id", "descending")])
    ):
        assert part == table.take(np.flatnonzero(ids == at)[::-1])


@pytest.mark.parametrize("values", [[True, False, False] * 9, [True, None, False] * 9])
@pytest.mark.parametrize(("start", "stop"), [(0, 27), (3, 8), (9, 26), (27, 27)])
def test_a_mask_is_true_where_its_column_is(values, start, stop):
    column, expected = pa.array(values)[start:stop], [value is True for value in values[start:stop]]
    assert to_mask(column).tolist() == expected
    assert to_mask(pa.chunked_array([column, column])).tolist() == expected * 2
