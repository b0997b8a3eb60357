"""A week in the life of one bucketed table, which fastpart and Spark write in turn."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession

import fastpart as fp


def sales(day, cents=100, **more):
    return pa.table(
        {"customer": range(day, 60), "cents": [cents] * (60 - day), "day": [day] * (60 - day), **more}
    )


def week(spark, folder):
    """Yield after each night's work."""
    orders, customers = Path(folder, "orders"), Path(folder, "customers")

    def register(done, name="orders"):
        for statement in done.ddl(name):
            spark.sql(statement.replace("CREATE TABLE `", "CREATE TABLE IF NOT EXISTS `", 1))
        spark.sql(f"REFRESH TABLE {name}")

    names = pa.table({"customer": range(50), "name": [f"customer {at}" for at in range(50)]})
    register(fp.write_buckets(names, customers, "customer", 4, "customer"), "customers")
    register(fp.write_buckets(sales(1), orders, "customer", 4, "customer", partition_by="day"))
    yield "Monday: fastpart makes the table"

    spark.sql("INSERT INTO orders SELECT id, 200, 2 FROM range(40)")
    yield "Tuesday: Spark appends"

    register(fp.write_buckets(sales(3), orders, mode="append"))
    yield "Wednesday: fastpart appends"

    register(fp.write_buckets(sales(2, cents=250), orders, mode="overwrite_partitions"))
    yield "Thursday: fastpart runs Tuesday again"

    register(fp.write_buckets(sales(5, coupon=["spring"] * 55), orders, mode="append", add_columns=True))
    yield "Friday: fastpart adds a column"

    spark.sql("INSERT INTO orders SELECT id, 600, 'late', 5 FROM range(30)")
    yield "Saturday: Spark appends to Friday"

    changes = pa.table(
        {
            "customer": [10, 11, 0],
            "day": [1, 1, 1],
            "cents": [90, None, 5],
            "coupon": ["refund", None, None],
            "op": ["U", "D", "I"],
        }
    )
    fp.upsert(changes, orders, on=["customer", "day"], delete_where=pc.field("op") == "D")
    spark.sql("REFRESH TABLE orders")
    yield "Saturday night: fastpart applies a feed of changes"

    fp.delete(orders, keys=[7])
    fp.delete(customers, keys=[7])
    spark.sql("REFRESH TABLE orders")
    spark.sql("REFRESH TABLE customers")
    yield "Sunday morning: fastpart erases a customer"

    fp.compact(orders)
    spark.sql("REFRESH TABLE orders")
    yield "Sunday: fastpart compacts in place"


def joined(folder):
    orders, customers = (fp.open_table(Path(folder, name)).dataset() for name in ("orders", "customers"))
    return orders.join(customers, "customer")


if __name__ == "__main__":
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    session = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    with tempfile.TemporaryDirectory() as home:
        for night in week(session, home):
            print(f"{night}; the join has {joined(home).count()} rows")
        session.sql("DROP TABLE orders")
        session.sql("DROP TABLE customers")
