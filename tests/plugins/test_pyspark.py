import pytest

import fastpart as fp
from tests.plugins.cases import CASES, IDS, SPARK, TABLE

pytestmark = pytest.mark.live


@pytest.fixture
def partition_udf(spark):
    from fastpart.plugins.pyspark import partition_udf

    return partition_udf


@pytest.fixture
def small_batches(spark):
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    spark.conf.set(setting, 2)
    yield
    spark.conf.unset(setting)


@pytest.mark.usefixtures("small_batches")
def test_ids_are_those_of_the_direct_call(spark, partition_udf):
    calls = [partition_udf(partitioner)(*key) for partitioner, key, _ in CASES]
    rows = spark.createDataFrame(TABLE).coalesce(1).select(calls).collect()
    found = dict(zip(IDS, map(list, zip(*rows, strict=True)), strict=True))
    assert found == {name: expected for name, (_, _, expected) in zip(IDS, CASES, strict=True)}


def test_in_sql_with_types(spark, partition_udf):
    spark.udf.register("fastpart_place", partition_udf(SPARK, types=["int", "string"]))
    query = "SELECT fastpart_place(id, 'a') = pmod(hash(int(id), 'a'), 200) FROM range(0, 100, 1, 1)"
    assert {same for (same,) in spark.sql(query).collect()} == {True}


def test_a_refused_type_is_named(spark, partition_udf):
    from pyspark.errors import PythonException

    with pytest.raises(PythonException, match="has type double, which Iceberg"):
        spark.sql("SELECT 1.5D AS price").select(partition_udf(fp.IcebergPartitioner(4))("price")).collect()
