"""Writes one bucket's rows as Parquet files with Spark's names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.buckets.layout import Layout, file_name
from fastpart.buckets.storage import folder_runs
from fastpart.io import Location
from fastpart.io.writers import parquet_writer, row_groups

CODECS = ("snappy", "zstd", "gzip", "none")
# Under a cap, a row group is this share of it, so that files end close to it.
_GROUPS_PER_CAP = 4
_FOOTER_BYTES_PER_CHUNK = 400


@dataclass(frozen=True)
class WrittenFile:
    name: str  # The path under the table's folder.
    bucket: int
    num_rows: int
    size: int


@dataclass(frozen=True)
class BucketWriter:
    """It pickles, and a retry of a bucket writes the same names again."""

    folder: Location
    layout: Layout
    schema: pa.Schema  # Of the files, which lack the partition columns.
    job: str
    compression: str
    row_group_bytes: int
    max_file_bytes: int | None

    def __call__(self, bucket: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        """Write a bucket whose rows are sorted by the partition columns, then by the sort columns."""
        runs = (
            run for batch in batches if batch.num_rows for run in folder_runs(batch, self.layout.partition_by)
        )
        group_bytes = min(self.row_group_bytes, (self.max_file_bytes or 1 << 62) // _GROUPS_PER_CAP)
        written = []
        for folder, run in groupby(runs, itemgetter(0)):
            written += self._write_files(folder, bucket, row_groups(map(itemgetter(1), run), group_bytes))
        return written

    def write_empty(self, folder: str, bucket: int) -> list[WrittenFile]:
        return self._write_files(folder, bucket, iter([pa.Table.from_batches([], self.schema)]))

    def _write_files(self, folder: str, bucket: int, groups: Iterator[pa.Table]) -> list[WrittenFile]:
        filesystem = self.folder.filesystem
        if folder:
            filesystem.create_dir((self.folder / folder).path)
        order = [(name, "ascending") for name in self.layout.sort_by]
        is_flat = not any(self.schema.field(name).type.num_fields for name in self.layout.sort_by)
        options = {
            "compression": self.compression,
            "store_schema": False,  # Every reader then sees the types that Spark sees.
            "store_decimal_as_integer": True,
            "sorting_columns": pq.SortingColumn.from_ordering(self.schema, order, "at_start")
            if is_flat
            else None,
        }
        written: list[WrittenFile] = []
        group = next(groups, None)
        while group is not None:
            name = "/".join(
                filter(None, [folder, file_name(self.job, bucket, len(written), self.compression)])
            )
            with filesystem.open_output_stream((self.folder / name).path, compression=None) as sink:
                rows = footer = 0
                with parquet_writer(sink, group, **options) as writer:
                    while group is not None:
                        footer += _FOOTER_BYTES_PER_CHUNK * group.num_columns
                        if (
                            rows
                            and self.max_file_bytes
                            and sink.tell() + group.nbytes + footer > self.max_file_bytes
                        ):
                            break
                        writer.write_table(group)
                        rows, group = rows + group.num_rows, None
                        group = next(groups, None)
                written.append(WrittenFile(name, bucket, rows, sink.tell()))
        return written
