import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart.lineage.operators import partition_sorts
from fastpart.lineage.operators.partition_sorts import PartitionSort
from fastpart.shuffle.within_partition import bind_single_partition_spec, shuffle_within_partition

ROWS = 6000
NUMBERS = np.random.default_rng(0).integers(-300, 300, ROWS)
KEYS = {
    "integers": pa.array(NUMBERS),
    "wide integers": pa.array(NUMBERS << 40),
    "with nulls": pa.array(NUMBERS, mask=NUMBERS % 7 == 0),
    "floats": pa.array(np.where(NUMBERS % 5, NUMBERS, np.copysign(0, NUMBERS))),
    "strings": pa.array(NUMBERS).cast(pa.string()),
    "dictionary": pa.array(NUMBERS).cast(pa.string()).dictionary_encode(),
}
OPTIONS = {
    "by the key": {"key_ordering": "ascending"},
    "by others": {"sort_by": [("x", "descending"), "k"]},
    "aggregated": {"aggregator": {"n": ["sum", "min", "count"], "x": "mean"}, "map_side_combine": True},
}


@pytest.mark.parametrize(("limit", "is_held"), [(1 << 30, True), (1 << 18, False)])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("keys", KEYS)
def test_a_held_partition_gives_the_rows_of_a_shuffle(monkeypatch, keys, options, limit, is_held):
    table = pa.table({"k": KEYS[keys], "n": np.arange(ROWS), "x": np.arange(ROWS) % 11 / 3})
    batches = [pa.concat_batches([batch]) for batch in table.to_batches(ROWS // 30)]
    spec = bind_single_partition_spec(table.schema, "k", **OPTIONS[options])
    expected = pa.Table.from_batches(shuffle_within_partition(spec, iter(batches), Budget.of(None)))
    shuffles = []
    monkeypatch.setattr(
        partition_sorts,
        "shuffle_within_partition",
        lambda *arguments: shuffles.append(1) or shuffle_within_partition(*arguments),
    )
    found = pa.Table.from_batches(PartitionSort(spec, True)(iter(batches), Budget.of(limit)))
    assert found.schema == expected.schema and repr(found.to_pydict()) == repr(expected.to_pydict())
    assert bool(shuffles) != is_held


def test_a_function_may_overwrite_the_batches_that_it_has_yielded():
    def reuse_memory(batches):
        values = np.zeros(1, np.int64)
        for batch in batches:
            for row in range(len(batch)):
                values[0] = batch["n"][row].as_py()
                yield pa.record_batch({"k": batch["k"][row : row + 1], "n": values})

    rows = fp.Dataset.from_table(pa.table({"k": [2, 1, 2], "n": [1, 10, 100]})).partition_by(1, "k")
    reused = rows.map_partitions(reuse_memory, preserves_partitioning=True).select(["k", "n"])
    assert reused.combine_by_key("k", {"n": "sum"}).collect()["n"].to_pylist() == [10, 101]
    assert reused.join(rows, "k", how="semi").collect()["n"].to_pylist() == [10, 1, 100]
