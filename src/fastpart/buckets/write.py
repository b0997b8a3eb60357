"""Writes a bucketed table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._sizes import parse_size
from fastpart.io.base import Source, Stream
from fastpart.io.budget import SpillDir
from fastpart.io.commit import warn
from fastpart.io.doubts import check_order
from fastpart.io.files import open_snapshots
from fastpart.io.listing import Snapshot
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.parquet_out import ParquetStyle
from fastpart.io.paths import PathLike, locate
from fastpart.io.progress import Progress
from fastpart.io.sink import Sink
from fastpart.io.sources import open_source
from fastpart.io.staging import Stage
from fastpart.io.stores import without_secrets
from fastpart.keys import Types, parse_type
from fastpart.keys.names import Names, SortBy, SortColumn, as_names
from fastpart.layouts import SPARK, Layout, layout_class
from fastpart.layouts.targets import Target
from fastpart.layouts.writer import BucketWriter, WrittenFile, stage_files
from fastpart.lineage.building import partitioned
from fastpart.lineage.jobs import Job, plan_of
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.output import write_plan
from fastpart.lineage.plan import Node, narrow
from fastpart.partitioners import SqlHashPartitioner

MODES = ("error", "append", "overwrite", "replace")
_MIN_FILE_BYTES, _SPOOLED_BYTES = 16 << 10, 16 << 20


@dataclass(frozen=True)
class BucketedTable:
    """What `write_buckets` wrote.

    Attributes:
        path, layout: The table's folder, and what a reader must be told of it.
        location: The folder as Spark names it.
        needs_registering: Whether "replace" changed the layout, so that the table's old DDL is wrong.
        files, num_rows, size: The files that this write added, and their rows and bytes.
    """

    path: str
    layout: Layout
    location: str
    needs_registering: bool
    files: list[WrittenFile] = field(repr=False)

    @property
    def num_rows(self) -> int:
        return sum(file.num_rows for file in self.files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def ddl(self, name: str | Sequence[str], *, location: str | None = None) -> list[str]:
        """Return the statements that make the table known to Spark.

        Dots in ``name`` part a catalog, a database and a table; a list gives the parts as they are.
        ``location`` is the folder as Spark sees it, if that differs from `location`.

        Raises:
            ValueError: The name is empty, or Spark would read the location as a pattern.
        """
        return self.layout.ddl(name, without_secrets(location or self.location))


def write_buckets(
    source: Any,
    path: PathLike,
    by: Names,
    num_buckets: int,
    sort_by: SortBy | None = None,
    *,
    partition_by: Names | None = None,
    scheme: str = SPARK,
    mode: str = "error",
    types: Types = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    max_file_size: int | str | None = None,
    write_empty: bool = False,
    compression: str | None = "snappy",
    engine: Any = None,
    filesystem: Any = None,
    format: str | None = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    progress: Progress | None = None,
    **csv_options: Unpack[CsvKeywords],
) -> BucketedTable:
    """Write the Parquet files that Spark's ``bucketBy`` would, so that joins on ``by`` need no shuffle.

    The files appear together or not at all.

    Args:
        source: Paths, a Dataset, or whatever `Dataset.from_table` takes, of any size.
        path, filesystem: The table's folder, and the pyarrow or fsspec filesystem that holds it. A source elsewhere
            is a local path or a URI.
        by, num_buckets, scheme: The key, the count and the rule.
        sort_by: The columns that order each file.
        partition_by: The columns of ``column=value`` folders, each with its own buckets.
        mode: "error", "append" or "overwrite", which need an equal layout; or "replace", which may change it.
        types: Casts columns first: by name, or one for each key.
        max_file_size: Starts another file for a bucket before this size.
        write_empty: Whether empty buckets get a file.
        compression: "snappy", "zstd", "gzip" or "none".
        engine, memory_limit, spill_dir, progress: As in `Dataset.partitions`.
        format, csv, csv_options, infer_types: As in `Dataset.read`.

    Raises:
        AmbiguousKeyError, RefusedKeyError: A key has no certain bucket.
        TypeError: Spark could not read a column back.
        FileExistsError: The folder holds files that ``mode`` may not touch.
        ValueError: The table has another layout, or is the source.
        CommitUnknownError: A store went silent at the commit. After any other error, nothing has changed.

    >>> table = fp.write_buckets(pa.table({"id": [1, 2, 3]}), "ids", by="id", num_buckets=4)
    >>> table.num_rows, sorted(file.bucket for file in table.files)
    (3, [0, 1, 3])
    """
    check_choice(mode, "mode", MODES)
    kind, job = layout_class(scheme), Job.of(engine, memory_limit, spill_dir, progress)
    target = Target.find(locate(path, filesystem))
    cap = None if max_file_size is None else parse_size(max_file_size, "max_file_size", low=_MIN_FILE_BYTES)
    if not as_names(by):
        raise ValueError("by must name at least one key column")
    rows = open_source(
        source,
        by,
        types,
        ReadOptions.of(format, csv, csv_options, infer_types),
        partitioner=SqlHashPartitioner(1),
    )
    schema = kind.stored_schema(_with_known_types(rows.schema, None if mode == "replace" else target.layout))
    layout = kind.plan(schema, rows.keys, num_buckets, sort_by, partition_by, scheme)
    check_order(rows, [name for name in layout.sort_by if name in rows.schema.names])
    style = ParquetStyle(tuple(map(SortColumn, layout.sort_by)), keeps_arrow_types=False)
    sink = Sink.of(
        "parquet", compression, row_group_bytes=job.budget.row_group, max_file_bytes=cap, parquet=style
    )
    writer = BucketWriter(target, mode, schema, sink, layout, write_empty)

    def in_buckets(source: Source) -> Node:
        stored = narrow(plan_of(source, job.budget), "store", Transform(writer.store), schema, doubts={})
        return partitioned(
            stored, layout.partitioner, layout.by, [*layout.partition_by, *layout.sort_by], None
        )

    buckets = in_buckets(rows)
    staged = (
        (lambda stage: in_buckets(_spooled(rows, stage, job)))
        if isinstance(rows, Stream) and engine is not None
        else None
    )
    table = target.table if target.prefix else target.named
    shown = f"file:{table.path}" if table.is_local else str(table)
    is_new = (
        mode == "replace"
        and target.layout is not None
        and bool(target.layout.under(target.prefix).differences(layout))
    )
    done = partial(
        BucketedTable, shown, layout if is_new else target.layout or layout, table.for_spark, is_new
    )
    files = write_plan(buckets, writer, job, staged)
    if is_new:
        warn(
            f"{table} has a new layout, so register the table again with its new DDL; under the old one, joins lose rows"
        )
    return done(files)


def _spooled(rows: Stream, stage: Stage, job: Job) -> Source:
    """Save a stream in the staging folder, which is where workers can read it."""
    sink = Sink("arrow", "none", job.budget.row_group, _SPOOLED_BYTES)
    schema = pa.schema(column.with_name(str(at)) for at, column in enumerate(rows.schema))
    batches = (batch.rename_columns(schema.names) for batch in rows.batches(budget=job.budget))
    files = stage_files(stage, sink, str, 0, schema, batches)
    stage.wait()
    return open_snapshots(
        [Snapshot(stage.folder, {file.staged: file.size for file in files})], ReadOptions("arrow")
    )


def _with_known_types(schema: pa.Schema, table: Layout | None) -> pa.Schema:
    """Give a column of nothing but nulls the type that it has in the table it will join."""
    known = table.columns if table else {}
    for at, column in enumerate(schema):
        if column.type == pa.null() and column.name in known:
            schema = schema.set(at, column.with_type(parse_type(known[column.name])))
    return schema
