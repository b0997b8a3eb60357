"""Dependencies, partition counts and stage cuts, against real Spark's on the same pipelines."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from tests.oracle.recorded import load
from tests.oracle.spark_lineage import CHOSEN, ask_lineages, random_pipelines

TABLE = pa.table({"k": range(100), "v": range(100)})
STEPS = {
    "source": lambda last, built, n: fp.Dataset.from_table(TABLE, n),
    "again": lambda last, built, at: built[at],
    "filter": lambda last, built: last.filter(pc.field("v") >= 0),
    "map": lambda last, built: last.map_partitions(lambda batches: batches),
    "map_values": lambda last, built: last.map_partitions(
        lambda batches: batches, preserves_partitioning=True
    ),
    "union": lambda last, built, at: last.union(built[at]),
    "prune": lambda last, built, n: last.prune(lambda partition: partition % n == 0),
    "between": lambda last, built, lo, hi: last.filter_by_range(lo, hi),
    "partition": lambda last, built, n: last.partition_by(fp.SqlHashPartitioner(n), "k"),
    "coalesce": lambda last, built, n: last.coalesce(n),
    "repartition": lambda last, built, n: last.repartition(n),
    "sort": lambda last, built, n, direction=None: last.sort_by_key("k", n, ascending=direction is None),
    "combine": lambda last, built, n: last.combine_by_key("k", {"v": "min"}, n or None),
    "join": lambda last, built, at: last.join(built[at], "k").select(["k", "v"]),
}


def trace(dataset, partition):
    if not dataset.dependencies:
        yield from (0, dataset.num_partitions, partition)
    for dependency in dataset.dependencies:
        parents = dependency.get_parents(partition)
        if isinstance(dependency, fp.ShuffleDependency):
            yield from (1, len(parents), partition)
        else:
            for parent in parents:
                yield from trace(dependency.parent, parent)


def our_answer(pipeline):
    built, last = [], None
    for name, *arguments in map(str.split, pipeline.split(", ")):
        last = STEPS[name](last, built, *(int(each) if each.isdigit() else each for each in arguments))
        built.append(last)
    tasks = sorted(stage.num_tasks for stage in last.stages())
    parents = [number for partition in range(last.num_partitions) for number in (*trace(last, partition), -1)]
    return [int(last.partitioner is not None), len(tasks), *tasks, *parents]


def test_recorded_pipelines():
    recorded = load("lineage")
    assert set(CHOSEN) < set(recorded)
    assert {pipeline: our_answer(pipeline) for pipeline in recorded} == recorded


@pytest.mark.live
def test_live_pipelines():
    pipelines = CHOSEN + random_pipelines(20, seed=1)
    assert {pipeline: our_answer(pipeline) for pipeline in pipelines} == ask_lineages(pipelines)
