"""Starts real Spark on loopback, and finds its jars for plain Java programs."""

import os
import sys
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


def spark_jars():
    """Return a class path with all of Spark's jars."""
    return str(Path(find_spec("pyspark").origin).parent / "jars" / "*")


@contextmanager
def spark_session(memory="2g"):
    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true", PYSPARK_PYTHON=sys.executable
    )
    from pyspark.sql import SparkSession

    with tempfile.TemporaryDirectory(prefix="fastpart-spark-") as scratch:
        settings = {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": memory,
            "spark.local.dir": scratch,
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.timeType.enabled": "true",
            "spark.sql.warehouse.dir": f"{scratch}/warehouse",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
        }
        session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
        session.sparkContext.setLogLevel("ERROR")
        try:
            yield session
        finally:
            session.stop()
