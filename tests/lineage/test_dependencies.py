import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from tests.lineage.pipelines import random_table

PARENT = fp.Dataset.from_table(random_table(50), 6)
CASES = {
    "one to one": (fp.OneToOneDependency(PARENT), [[0], [1], [2], [3], [4], [5]]),
    "range": (fp.RangeDependency(PARENT, 4, 1, 2), [[], [4], [5], []]),
    "prune": (fp.PruneDependency(PARENT, lambda at: at % 2), [[1], [3], [5]]),
    "prune by ids": (fp.PruneDependency(PARENT, [4, 0, 4]), [[0], [4]]),
    "coalesce": (PARENT.coalesce(4).dependencies[0], [[0], [1, 2], [3], [4, 5]]),
    "shuffle": (fp.ShuffleDependency(PARENT, fp.HashPartitioner(2), "k"), [list(range(6))] * 2),
}


@pytest.mark.parametrize("name", CASES)
def test_parents_of_one_partition_and_of_an_array(name):
    dependency, parents = CASES[name]
    assert [dependency.get_parents(at) for at in np.arange(len(parents))] == parents
    assert dependency.get_parents(np.arange(len(parents))[::-1]).to_pylist() == parents[::-1]
    assert dependency.get_parents(pa.array([1, 1])).flatten().to_pylist() == parents[1] * 2
    assert dependency.get_parents([]).to_pylist() == []
    assert isinstance(dependency, fp.NarrowDependency) == (name != "shuffle")
    assert isinstance(dependency, fp.Dependency) and dependency.parent is PARENT
    with pytest.raises(AttributeError):
        dependency.parent = None


@pytest.mark.parametrize("name", CASES)
def test_an_id_out_of_range_is_refused(name):
    dependency, parents = CASES[name]
    for wrong in [-1, [0, -1], *([len(parents), [len(parents)]] if name != "range" else [])]:
        with pytest.raises(ValueError, match="out of range"):
            dependency.get_parents(wrong)
    for wrong in [1.0, True, "1", [0.5], [[0]]]:
        with pytest.raises(TypeError):
            dependency.get_parents(wrong)


def test_a_shuffle_dependency_keeps_its_settings():
    dependency = fp.ShuffleDependency(
        PARENT, fp.HashPartitioner(2), "K", "lz4", "ascending", {"v": "mean"}, True
    )
    assert (dependency.partitioner, dependency.by, dependency.serializer) == (
        fp.HashPartitioner(2),
        ("k",),
        "lz4",
    )
    assert (dependency.key_ordering, dependency.map_side_combine) == ("ascending", True)
    assert dependency.schema.types == [pa.int64(), pa.float64()]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: fp.RangeDependency(PARENT, 4, 0, 3), "ends at partition 6"),
        (lambda: fp.PruneDependency(PARENT, [6]), "6 is out of range"),
        (lambda: fp.PruneDependency(PARENT, 3), "keep must be"),
        (lambda: fp.OneToOneDependency("parent"), "must be a Dataset"),
        (
            lambda: fp.ShuffleDependency(PARENT, fp.HashPartitioner(2), "k", map_side_combine=True),
            "aggregator",
        ),
    ],
)
def test_bad_dependencies(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


def test_planning_100_000_partitions_takes_nothing_for_each_pair():
    count = 100_000
    tracemalloc.start()
    try:
        shuffled = fp.Dataset.from_table(random_table(10), count).partition_by(
            fp.SqlHashPartitioner(count), "k"
        )
        stages, text = shuffled.stages(), shuffled.explain()
        parents = shuffled.dependencies[0].get_parents(np.arange(count))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [stage.num_tasks for stage in stages] == [count, count] and "100,000 tasks" in text
    assert len(parents) == len(parents[-1]) == count
    assert peak < 100 * count
