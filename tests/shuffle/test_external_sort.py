from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

from fastpart.keys.names import SortColumn
from fastpart.shuffle import merging
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.serializers import ArrowSerializer
from fastpart.shuffle.spill import external_sort
from fastpart.shuffle.spill.disk import Disk

KEYS = {
    "integer": lambda keys: {"k": pa.array(keys)},
    "null": lambda keys: {"k": pa.array(keys, mask=keys == 50)},
    "string": lambda keys: {"k": pa.array(keys).cast(pa.string())},
    "two columns": lambda keys: {"j": pa.array(keys // 3), "k": pa.array(keys % 3).cast(pa.string())},
}


def sort_in_runs(keys, kind, descending, folder, run_rows=1000):
    """Sort on disk, and check the rows against a sort in memory."""
    table = pa.table({**KEYS[kind](keys), "row": np.arange(len(keys))}, metadata={"kept": "yes"})
    columns = [SortColumn(name, descending) for name in table.column_names[:-1]]
    runs = [table[start : start + run_rows] for start in range(0, len(keys), run_rows)]
    with closing(Disk(folder, ArrowSerializer(), 2000)) as disk:
        found = pa.concat_tables(external_sort.sort_stream(runs, columns, disk))
    assert found.equals(table.take(argsort_table(table, columns)), check_metadata=True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("kind", KEYS)
def test_hot_keys_keep_their_order_through_several_merges(monkeypatch, tmp_path, kind, descending):
    monkeypatch.setattr(external_sort, "FAN_IN", 2)
    random = np.random.default_rng(0)
    keys = random.integers(0, 100, 7010)
    keys[:4000] = np.where(random.random(4000) < 0.8, random.choice([0, 50, 51, 99], 4000), keys[:4000])
    keys[5000:6000] = 50
    sort_in_runs(keys, kind, descending, tmp_path)


@pytest.mark.parametrize("kind", KEYS)
def test_the_rows_of_a_hot_key_are_not_merged(monkeypatch, tmp_path, kind):
    compared = []
    monkeypatch.setattr(
        merging,
        "argsort_table",
        lambda rows, columns: compared.append(len(rows)) or argsort_table(rows, columns),
    )
    keys = np.full(80_000, 50)
    keys[::1000] = np.arange(80)
    sort_in_runs(keys, kind, False, tmp_path, run_rows=4000)
    assert 0 < sum(compared) < len(keys) / 4
