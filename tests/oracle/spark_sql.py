"""Asks Spark SQL for hashes, for the partitions of real shuffles, and for its order."""

import tempfile
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from tests.oracle.keys import COUNTS

SETTINGS = {
    "spark.sql.timestampNanosTypes.enabled": "true",
    "spark.sql.codegen.wholeStage": "false",  # Compiling these wide queries takes longer than running them.
}
SHUFFLES = {
    "int64": 200,
    "string": 7,
    "decimal_19_2": 7,
    "list_of_structs": 7,
    "bool+int8+int16+int64+string": 7,
}
RANGE_SHUFFLES = {"float64": 7, "string": 7, "int64+string": 7}


def _stored(column):
    """Return a column as Parquet can hold it: a calendar interval as a struct, a fixed-size list as a list."""
    if pa.types.is_fixed_size_list(column.type):
        return pa.array(column.to_pylist(), pa.list_(column.type.value_type))
    if column.type == pa.month_day_nano_interval():
        fields = pa.struct({"months": pa.int32(), "days": pa.int32(), "nanos": pa.int64()})
        return pa.array([value and tuple(value) for value in column.to_pylist()], fields)
    return column


@contextmanager
def _frame(spark, cases):
    """Yield the cases as one data frame read from Parquet, and each case's key expressions."""
    columns, keys = {}, {}
    for name, case in cases.items():
        keys[name] = []
        for column in case.columns:
            keys[name].append(case.sql.format(f"c{len(columns)}"))
            columns[f"c{len(columns)}"] = _stored(column)
    table = pa.table(columns)
    before = {name: spark.conf.get(name) for name in SETTINGS}
    try:
        for name, value in SETTINGS.items():
            spark.conf.set(name, value)
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(table.append_column("row", [range(len(table))]), f"{folder}/keys.parquet")
            yield spark.read.parquet(folder), keys
    finally:
        for name, value in before.items():
            spark.conf.set(name, value)


def _select(frame, expressions):
    named = [f"{expression} AS a{i}" for i, expression in enumerate(expressions.values())]
    table = frame.selectExpr("row", *named).toArrow().sort_by("row").drop_columns("row")
    return {name: column.to_pylist() for name, column in zip(expressions, table.columns, strict=True)}


def _supported(cases):
    """Spark has no UUID type, and three rules for nanoseconds."""
    return {name: case for name, case in cases.items() if "uuid" not in name and name != "timestamp_nanos"}


def ask_hashes(spark, cases):
    with _frame(spark, _supported(cases)) as (frame, keys):
        expressions = {}
        for name, key in keys.items():
            expressions[f"spark_hash/{name}"] = f"hash({', '.join(key)})"
            expressions[f"spark_xxhash64/{name}"] = f"xxhash64({', '.join(key)})"
        for name in keys.keys() & {"int64", "string"}:
            expressions |= {f"spark-sql/{name}/{n}": f"pmod(hash({keys[name][0]}), {n})" for n in COUNTS}
        answers = _select(frame, expressions)
        for name in keys.keys() & SHUFFLES:
            shuffled = frame.repartition(SHUFFLES[name], *keys[name])
            answers |= _select(shuffled, {f"spark-sql/{name}/{SHUFFLES[name]}": "spark_partition_id()"})
        return answers


def ask_order(spark, cases):
    """Return each key's dense rank, and its partition under repartitionByRange in both directions."""
    from pyspark.sql.functions import asc, desc

    cases = {
        name: case
        for name, case in _supported(cases).items()
        if case.types is None and name != "calendar_interval"  # Months and days have no order.
    }
    with _frame(spark, cases) as (frame, keys):
        ranks = {
            f"rank/{name}": f"dense_rank() OVER (ORDER BY {', '.join(key)})" for name, key in keys.items()
        }
        answers = _select(frame, ranks)
        for name, n in RANGE_SHUFFLES.items():
            for direction in (asc, desc):
                shuffled = frame.repartitionByRange(n, *map(direction, keys[name]))
                answers |= _select(shuffled, {f"{direction.__name__}/{name}": "spark_partition_id()"})
        return answers
