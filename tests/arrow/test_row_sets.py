import pickle

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fastpart._arrow.row_sets import RowSet, drop_rows


@given(st.lists(st.integers(0, 40)), st.integers(0, 40), st.integers(1, 20))
def test_the_rows_of_a_set_are_dropped_wherever_batches_begin(positions, start, batch_rows):
    dropped = RowSet(41)
    dropped.add(np.array(positions, np.int64))
    dropped = pickle.loads(pickle.dumps(dropped))
    batches = drop_rows(pa.table({"n": range(start, 41)}).to_batches(batch_rows), dropped, start)
    assert [n for batch in batches for n in batch["n"].to_pylist()] == [
        n for n in range(start, 41) if n not in positions
    ]
    assert len(dropped) == len(set(positions))
