"""Makes a table of each kind behind one face, so that a test is written once for all of them."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import fastpart as fp
from tests.buckets.iceberg_tables import new_table

KINDS = ["spark-sql", "hive-v1", "hive-v2", "iceberg"]


class Tables:
    def __init__(self, kind):
        self.kind = kind

    def create(self, rows, key="id", count=4, name="t", **options):
        """Write a table that is bucketed and sorted by ``key``, and return what stands for it in fastpart's calls."""
        table = new_table(key, rows, count, name) if self.kind == "iceberg" else name
        fp.write_buckets(rows, table, key, count, key, scheme=self.kind, **options)
        return table

    def list_files(self, table):
        """Return the paths of the table's data files, as its own readers would find them."""
        if self.kind == "iceberg":
            return sorted(
                Path(task.file.file_path.removeprefix("file://")) for task in table.scan().plan_files()
            )
        return sorted(Path(table).rglob("*.parquet"))

    def read_without_fastpart(self, table):
        return pa.concat_tables([pq.ParquetFile(path).read() for path in self.list_files(table)])
