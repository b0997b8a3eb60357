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
    """Return a PySpark Arrow UDF that computes the partition id of its key columns.

    Call the UDF on columns or column names, or pass it to ``spark.udf.register``. A key with no fixed partition gets a
    null id. fastpart must be installed on the executors.

    Args:
        partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
        types: The key's types in the other system, in the order of the UDF's arguments.
    """
    ids = arrow_ids(partitioner, types)

    def partition(*columns: pa.Array) -> pa.Array:
        return ids(*columns)

    return functions.arrow_udf(partition, require("pyspark.sql.types", "spark").IntegerType())
