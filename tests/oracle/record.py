"""Records the real systems' answers into answers/.

It always records what the `oracles` extra and Java 17 can answer. Each option adds a system that is too large to
install for every test run.
"""

import argparse
import platform
import subprocess
from functools import partial
from importlib.metadata import version
from os import pathsep
from pathlib import Path

from tests.oracle import other_systems, pyspark_rdd, spark_core, spark_sql
from tests.oracle.jvm import java
from tests.oracle.keys import RECORDED_ROWS, cases, cases_for
from tests.oracle.recorded import save
from tests.oracle.session import spark_session

CASES = cases(RECORDED_ROWS)
keys_for = partial(cases_for, rows=RECORDED_ROWS)


def versions(*packages):
    return ", ".join(f"{package} {version(package)}" for package in packages)


def jar(folder, pattern):
    return next(folder.glob(f"{pattern}.jar")).stem


def record_installed():
    source = versions("pyspark")
    with spark_session() as spark, java("SparkCore", "Hive", spark=spark) as jvm:
        save("spark-ranges", spark_core.ask_ranges(jvm, spark_core.FITS), source)
        save("spark-grids", spark_core.ask_grids(jvm), source)
        save("spark-core", spark_core.ask_hashes(jvm, keys_for("spark-core")), source)
        save("spark-sql", spark_sql.ask_hashes(spark, keys_for("spark-sql")), source)
        save("spark-sql-order", spark_sql.ask_order(spark, CASES), source)
        answers = pyspark_rdd.ask_hashes(keys_for("pyspark")) | pyspark_rdd.ask_shuffles(spark, CASES)
        save("pyspark", answers, f"{source}, CPython {platform.python_version()}")
        save("hive", other_systems.ask_hive(jvm, keys_for("hive")), f"the Hive jars of {source}")
    save("kafka-clients", other_systems.ask_kafka_clients(CASES), versions("confluent-kafka", "kafka-python"))
    save("iceberg", other_systems.ask_iceberg(keys_for("iceberg")), versions("pyiceberg"))


def record_spark_3(python):
    script = (
        "import platform, pyspark; print(platform.python_version(), pyspark.__version__, *pyspark.__path__)"
    )
    cpython, spark, package = subprocess.check_output([python, "-c", script], text=True).strip().split(" ", 2)
    if not cpython.startswith("3.10."):
        raise SystemExit(f"--spark-3 needs CPython 3.10, not {cpython}")
    save(
        "pyspark-3.10",
        pyspark_rdd.ask_hashes(keys_for("pyspark"), python, "-3.10"),
        f"pyspark {spark}, CPython {cpython}",
    )
    jars = Path(package, "jars")
    with java("SparkCore", class_path=f"{jars}/*") as jvm:
        source = f"pyspark {spark}, {jar(jars, 'scala-library-2.12*')}"
        save("spark-core-2.12", spark_core.ask_scala_2_12(jvm, CASES), source)


def record_trino(server):
    hive, kafka = server / "plugin/hive", server / "plugin/kafka"
    with java("TrinoHive", class_path=f"{hive}/*{pathsep}{server}/lib/*") as jvm:
        save("hive-trino", other_systems.ask_trino(jvm, keys_for("hive")), jar(hive, "trino-hive-[0-9]*"))
    with java("Kafka", class_path=f"{kafka}/*{pathsep}{server}/lib/*") as jvm:
        save("kafka-java", other_systems.ask_java_kafka(jvm, CASES), jar(kafka, "kafka-clients-*"))


def record_flink(lib):
    with java("Flink", class_path=f"{lib}/*") as jvm:
        save("flink", other_systems.ask_flink(jvm, keys_for("flink")), jar(lib, "flink-dist-*"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.oracle.record", description=__doc__)
    parser.add_argument(
        "--spark-3", metavar="PYTHON", help="a CPython 3.10 that has pyspark 3.5 (Scala 2.12)"
    )
    parser.add_argument("--trino", type=Path, help="opt/trino-server of conda-forge's trino-server 434")
    parser.add_argument("--flink", type=Path, help="pyflink/lib of PyPI's apache-flink-libraries")
    options = parser.parse_args()
    for record, where in [
        (record_spark_3, options.spark_3),
        (record_trino, options.trino),
        (record_flink, options.flink),
    ]:
        if where:
            record(where)
    record_installed()
