import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from fastpart.keys.names import SortColumn
from fastpart.layouts.row_checks import OrderClaim, RowChecker

SCHEMA = pa.schema({"number": pa.int64(), "text": pa.string()})
ROWS = st.lists(
    st.tuples(st.sampled_from([None, -1, 0, 1]), st.sampled_from([None, "", "a", "é"])), max_size=8
)
DIRECTIONS = st.tuples(st.booleans(), st.booleans())


def comes_before(row, other, order):
    for value, other_value, column in zip(row, other, order, strict=False):
        if value == other_value:
            continue
        if None in (value, other_value):
            nulls_come_first = column.descending == column.flips_nulls
            return (value is None) == nulls_come_first
        return (value < other_value) != column.descending
    return False


@given(ROWS, st.lists(DIRECTIONS, min_size=1, max_size=2), st.integers(1, 4))
def test_the_first_unsorted_row_is_found_in_any_order_and_across_batches(rows, directions, batch_rows):
    order = [SortColumn(name, *direction) for name, direction in zip(SCHEMA.names, directions, strict=False)]
    checker = RowChecker(order=OrderClaim(order))
    table = pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)
    for batch in table.to_batches(batch_rows):
        checker.add(batch)
    unsorted = [index for index in range(1, len(rows)) if comes_before(rows[index], rows[index - 1], order)]
    names = ", ".join(column.name for column in order)
    assert checker.first_unsorted == (f"row {unsorted[0]} breaks the order by {names}" if unsorted else None)
