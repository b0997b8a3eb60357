"""Makes a partitioner a PySpark function, so that a job can lay its data out for another system."""

from typing import Any

import pyarrow as pa

from fastpart._checks import require
from fastpart.keys import Types
from fastpart.partitioners import Partitioner
from fastpart.plugins._ids import arrow_ids

functions = require("pyspark.sql.functions", "spark")
if not hasattr(functions, "arrow_udf"):
    raise ImportError('this needs the Arrow functions of PySpark 4.1; run `pip install "pyspark>=4.1"`')


def partition_udf(partitioner: Partitioner | int, *, types: Types = None) -> Any:
    """Return an Arrow UDF from key columns to an int id. The executors need fastpart installed.

    Call it on columns or their names, or pass it to ``spark.udf.register``. ``types`` gives the keys' types
    in the other system, in order.
    """
    ids = arrow_ids(partitioner, types)

    def partition(*columns: pa.Array) -> pa.Array:
        return ids(*columns)

    return functions.arrow_udf(partition, require("pyspark.sql.types", "spark").IntegerType())
