"""Makes a table of each kind behind one face, so that a test is written once for all of them."""

from pathlib import Path

import duckdb

import fastpart as fp
from tests.buckets.iceberg_tables import new_table

KINDS = ["spark-sql", "hive-v1", "hive-v2", "iceberg"]


class Tables:
    def __init__(self, kind):
        self.kind = kind

    def create(self, rows, key="id", count=4, name="t", partition_by=None, **options):
        """Write a table that is bucketed and sorted by ``key``, and return what stands for it in fastpart's calls."""
        if self.kind != "iceberg":
            fp.write_buckets(
                rows, name, key, count, key, partition_by=partition_by, scheme=self.kind, **options
            )
            return name
        table = new_table(key, rows, count, name)
        if partition_by:
            table.update_spec().add_identity(partition_by).commit()
        fp.write_buckets(rows, table, key, count, key, **options)
        return table

    def for_rival(self, table):
        """Return what another program would have for the same table."""
        return table.catalog.load_table(table.name()) if self.kind == "iceberg" else table

    def list_files(self, table):
        """Return the paths of the table's data files, as its own readers would find them."""
        if self.kind == "iceberg":
            return sorted(
                Path(task.file.file_path.removeprefix("file://")) for task in table.scan().plan_files()
            )
        return sorted(Path(table).rglob("*.parquet"))

    def read_without_fastpart(self, table):
        files = list(map(str, self.list_files(table)))
        has_folders = self.kind != "iceberg"
        return duckdb.read_parquet(files, hive_partitioning=has_folders, union_by_name=True).to_arrow_table()


def run_once_at(step, action):
    """Return a ``progress=`` function that acts as a rival when a step has ended, and so before the commit."""
    done = []

    def progress(name, share):
        if name == step and share == 1 and not done:
            done.append(True)
            action()

    return progress
