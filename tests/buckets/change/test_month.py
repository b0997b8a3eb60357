import pytest

import fastpart as fp
from tests.buckets.change.month import run_month
from tests.buckets.change.rows import EVENTS, in_order


@pytest.mark.parametrize("seed", range(2))
def test_a_month_of_changes_and_crashes(tables, seed):
    table, rows = run_month(tables, seed)
    assert in_order(tables.read_without_fastpart(table)) == rows
    assert fp.open_table(table).describe().num_rows == len(rows) and EVENTS.to_pylist() != rows
