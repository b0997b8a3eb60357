"""Asks Spark what it makes of pipelines of RDDs. Run it to record the answers into answers/.

A pipeline is steps parted by commas. Each works on the one before; "union", "join" and "again" name an earlier one by
its place. An answer is whether there is a partitioner, the number of stages that ran, their numbers of tasks in
ascending order, and then for each partition what it reads through narrow dependencies, ending in -1.
"""

import os
import random
from importlib.metadata import version

from tests.oracle.jvm import java
from tests.oracle.recorded import save

CHOSEN = [
    "source 8, filter, coalesce 1",
    "source 8, filter, repartition 1",
    "source 8, combine 5, coalesce 1",
    "source 8, sort 3",
    "source 8, sort 1",
    "source 3, partition 4, sort 2, sort 2",
    "source 1, sort 5, between 25 45",
    "source 1, sort 5 descending, between 25 45",
    "source 1, sort 5, between 45 25",
    "source 4, partition 3, between 25 45",
    "source 3, sort 4, source 2, join 1",
    "source 3, sort 4, combine 0",
    "source 4, partition 3, partition 3, filter, map_values, combine 3",
    "source 4, partition 3, map, partition 3",
    "source 4, partition 3, coalesce 3",
    "source 4, partition 3, filter, union 1",
    "source 2, partition 3, source 4, partition 3, join 1",
    "source 2, partition 2, source 19, join 1",
    "source 2, partition 2, source 20, join 1",
    "source 5, repartition 3, combine 2, again 1, combine 4, union 2",
]


def random_pipelines(count, seed):
    """These have no sort: its number of partitions depends on the rows, which the two sides hash differently."""
    choose, pipelines = random.Random(seed), []
    for _ in range(count):
        steps = [f"source {choose.randint(1, 7)}"]
        for at in range(choose.randint(2, 6)):
            n, earlier = choose.choice([2, 3, 3, 5]), choose.randint(0, at)
            options = [
                f"{name} {n}"
                for name in ("source", "partition", "partition", "coalesce", "repartition", "combine")
            ]
            options += [
                "filter",
                "map",
                "map_values",
                "prune 2",
                "combine 0",
                f"union {earlier}",
                f"join {earlier}",
            ]
            steps.append(choose.choice(options + options[-2:]))
        pipelines.append(", ".join(steps))
    return pipelines


def ask_lineages(pipelines):
    # A JVM of its own, since a session's executors could not load the program's functions.
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with java("Lineage") as jvm:
        return jvm.ask("Lineage", {each: ("run", *each.split(", ")) for each in pipelines})


if __name__ == "__main__":
    save("lineage", ask_lineages(CHOSEN + random_pipelines(150, 0)), f"pyspark {version('pyspark')}")
