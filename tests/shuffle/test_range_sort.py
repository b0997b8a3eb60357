"""The faster path for sorting into ranges gives what the usual one does."""

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.range_sort import try_sort_into_ranges
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.spec import ShuffleSpec

NUMBERS = np.random.default_rng(0).integers(-50, 50, 1000)
# The key columns, and the directions in which the faster path applies to them.
CASES = {
    "sorted integers": ({"a": np.sort(NUMBERS)}, ["ascending"]),
    "unsorted integers": ({"a": NUMBERS}, []),
    "mostly nulls": ({"a": pa.array(NUMBERS, mask=NUMBERS < 20)}, ["ascending", "descending"]),
    "short strings": ({"a": NUMBERS.astype("U")}, ["ascending", "descending"]),
    "two columns": ({"a": NUMBERS // 9, "b": NUMBERS.astype("U")}, ["ascending", "descending"]),
    "floats": ({"a": NUMBERS / 3}, []),
}


@pytest.mark.parametrize("direction", ["ascending", "descending"])
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_usual_path_or_declines(name, direction):
    columns, directions = CASES[name]
    table = pa.table({**columns, "row": np.arange(len(NUMBERS))})
    partitioner = fp.RangePartitioner.fit(
        pa.table(columns), 5, ascending=direction == "ascending", order="sql"
    )
    bound_spec = BoundSpec(ShuffleSpec(partitioner, list(columns), key_ordering=direction), table.schema)
    result = try_sort_into_ranges(bound_spec, table)
    assert (result is not None) == (direction in directions)
    if result is not None:
        block, ids = bound_spec.map(table, None)
        expected_rows, expected_bounds = bound_spec.reduce(block, Routing(ids, bound_spec.num_parts))
        rows, bounds = result
        assert rows == expected_rows and bounds.tolist() == expected_bounds.tolist()
