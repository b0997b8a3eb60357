"""Asks Spark how it coalesces and repartitions. Run it to record the answers into answers/."""

import argparse
import os
import re
import zlib
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np

from tests.grouping.layouts import LAYOUTS, Layout, named
from tests.oracle.jvm import java, listed
from tests.oracle.recorded import save
from tests.oracle.session import spark_session

# Input partitions, rows in each, and output partitions.
REPARTITIONS = [(2, 4, 3), (6, 21, 8), (3, 5, 1), (12, 3, 13), (2, 45, 20)]


def coalesce_cases(seed):
    """Return {name: (each parent's hosts, groups, slack)}. A host's only digits are its number."""
    random = np.random.RandomState(seed)
    cases = {}
    for parents, hosts, groups, unlocated in product(
        [1, 9, 150], [1, 5, 60], [1, 4, 37, 200], [0, 0.4, 0.97, 1]
    ):
        slack = [0.0, 0.01, 0.1, 0.29, 1.0][random.randint(5)]
        # Up to five hosts, some repeated and some tagged, with the low numbers the most common.
        counts = random.randint(1, 6, parents) * (random.random_sample(parents) >= unlocated)
        forms = ["h{}", "h{}", "h{}", "hdfs_cache_h{}", "executor_h{}_7_a"]
        locations = [
            [forms[random.randint(5)].format(int(hosts * random.random_sample() ** 2)) for _ in range(count)]
            for count in counts
        ]
        cases[f"{parents} on {hosts} into {groups}, {unlocated} unlocated"] = (locations, groups, slack)
    for slack in [0.0, 0.001, 0.002, 0.1]:
        cases[f"slack {slack}"] = (
            named(Layout(hosts=12, replicas=1, zipf=True).matrix(1500, seed)),
            32,
            slack,
        )
    # The first hosts repeat for longer than the coupon collector waits.
    cases["late hosts"] = (named(Layout(hosts=8, replicas=1, by_host=True).matrix(400)), 8, 0.1)
    return cases


def layout_cases(parents):
    return {
        name: (named(layout.matrix(parents)), layout.groups, layout.slack) for name, layout in LAYOUTS.items()
    }


def adaptive_cases(seed):
    """Return {name: (each shuffle's sizes, advisory size, least size, least count)}."""
    random = np.random.RandomState(seed)
    cases = {}
    for at in range(400):
        unit = [1, 1, 2**20, 2**40][at % 4]
        shape = (random.randint(1, 4), random.randint(1, 25))
        sizes = random.choice([0, 0, 1, 3, 10, 30, 64, 200], shape) * (
            random.random_sample(shape[1]) < at % 5 / 4
        )
        advisory, least = random.choice([1, 20, 64, 300]), random.choice([0, 0, 1, 10, 40, 100])
        count = random.choice([1, 1, 3, 50])
        cases[str(at)] = ((sizes * unit).tolist(), int(advisory * unit), int(least * unit), int(count))
    return cases


def flatten(plan):
    """Return a plan as Coalesce.java writes one."""
    numbers = [-1 if host is None else int(re.sub(r"\D", "", str(host))) for host in plan.hosts]
    return [
        item for host, group in zip(numbers, plan.groups, strict=True) for item in (host, len(group), *group)
    ]


def digest(answer):
    return [zlib.crc32(np.array(answer, "<i8").tobytes())]


def time_coalesce(jvm, cases, rounds):
    """Return {name: (answer, the best round's seconds)}."""
    questions = {}
    for name, (locations, groups, slack) in cases.items():
        parents = [listed([f"string:{host.encode().hex()}" for host in hosts]) for hosts in locations]
        questions[name] = ("coalesce", parents, groups, repr(slack), rounds)
    return {name: (answer[1:], answer[0] / 1e9) for name, answer in jvm.ask("Coalesce", questions).items()}


def ask_coalesce(jvm, cases):
    return {name: answer for name, (answer, _) in time_coalesce(jvm, cases, 1).items()}


def ask_repartition(jvm):
    return jvm.ask("Coalesce", {str(case): ("repartition", *case) for case in REPARTITIONS})


def ask_pyspark_repartition(spark, cases):
    answers = {}
    for sources, rows, n in cases:
        parts = spark.sparkContext.range(sources * rows, numSlices=sources).repartition(n).glom().collect()
        ids = {row: id for id, part in enumerate(parts) for row in part}
        answers[str((sources, rows, n))] = [ids[row] for row in range(sources * rows)]
    return answers


def ask_adaptive(jvm, cases):
    def longs(values):
        return [f"int64:{value}" for value in values]

    questions = {name: ("runs", [*map(longs, sizes)], longs(rest)) for name, (sizes, *rest) in cases.items()}
    return jvm.ask("Adaptive", questions)


def record_rdd(jvm, suffix, source):
    # The large layouts' groups would take megabytes.
    large = {name: digest(answer) for name, answer in ask_coalesce(jvm, layout_cases(100_000)).items()}
    save(f"coalesce{suffix}", ask_coalesce(jvm, coalesce_cases(seed=0)) | large, source)
    save(f"repartition{suffix}", ask_repartition(jvm), source)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.oracle.spark_grouping", description=__doc__)
    parser.add_argument(
        "--spark-3", type=Path, metavar="JARS", help="record the jars folder of Spark 3.x instead"
    )
    if jars := parser.parse_args().spark_3:
        release = next(jars.glob("spark-core_*.jar")).stem.rpartition("-")[2]
        opened = [
            f"--add-opens=java.base/{name}=ALL-UNNAMED"
            for name in ("sun.nio.ch", "java.nio", "java.lang.invoke", "java.util")
        ]
        os.environ.update(SPARK_LOCAL_IP="127.0.0.1", JDK_JAVA_OPTIONS=" ".join(opened))
        with java("Coalesce", class_path=f"{jars}/*") as jvm:
            record_rdd(jvm, f"-{release.rpartition('.')[0]}", f"Spark {release}")
    else:
        source = f"pyspark {version('pyspark')}"
        with spark_session() as spark, java("Coalesce", "Adaptive", spark=spark) as jvm:
            record_rdd(jvm, "", source)
            save("repartition-pyspark", ask_pyspark_repartition(spark, REPARTITIONS), source)
            save("coalesce-adaptive", ask_adaptive(jvm, adaptive_cases(seed=0)), source)
