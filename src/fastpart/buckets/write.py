"""Writes a bucketed table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._runtime.budget import SpillDir
from fastpart._runtime.progress import Progress
from fastpart._sizes import parse_size
from fastpart.buckets.conforming import with_carried
from fastpart.buckets.existing import files_within, own_source
from fastpart.buckets.settling import Stated, settle
from fastpart.buckets.table import open_table
from fastpart.io.commit.protocol import warn_after_commit
from fastpart.io.commit.staging import StagingArea
from fastpart.io.formats.parquet.writer import SEARCHED_BYTES, ParquetOptions
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.files import open_snapshots
from fastpart.io.scan.snapshots import Snapshot
from fastpart.io.scan.source import Source, Stream
from fastpart.io.sink import Sink
from fastpart.io.storage.location import locate
from fastpart.io.storage.uri import without_secrets
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, SortColumn
from fastpart.layouts import Layout, is_iceberg
from fastpart.layouts.targets import Target
from fastpart.layouts.writer import BucketWriter, WrittenFile, stage_files
from fastpart.lineage.building import plan_shuffle
from fastpart.lineage.jobs import Job, plan_source
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.output import write_plan
from fastpart.lineage.plan import Node, plan_narrow_step

if TYPE_CHECKING:
    from fastpart.layouts.iceberg.layout import IcebergLayout

MODES = ("error", "append", "overwrite", "overwrite_partitions", "replace")
_MIN_FILE_BYTES, _SPOOLED_BYTES = 16 << 10, 16 << 20


@dataclass(frozen=True)
class BucketedTable:
    """What `write_buckets` wrote.

    Attributes:
        path, layout: The table's folder, and what a reader must be told of it.
        location: The folder as Spark names it.
        needs_registering: Whether the table's old DDL is wrong: "replace" changed the layout, or a struct gained fields.
        added_columns: Those that ``add_columns`` added. A struct's new field is given by its dotted path.
        files, num_rows, size: The files that this write added, and their rows and bytes.
    """

    path: str
    layout: "Layout | IcebergLayout"
    location: str
    needs_registering: bool
    added_columns: list[str]
    files: list[WrittenFile] = field(repr=False)

    @property
    def num_rows(self) -> int:
        return sum(file.num_rows for file in self.files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def ddl(
        self, name: str | Sequence[str], *, location: str | None = None, dialect: str | None = None
    ) -> list[str]:
        """Return the statements that make the table known to a system, or that tell it of `added_columns`.

        Dots in ``name`` part a catalog, a database and a table; a list gives the parts as they are.
        ``location`` is the folder as Spark sees it, if that differs from `location`. ``dialect`` is "spark", "trino"
        or "athena"; by default Trino's for Hive's layout. One that would misread the buckets is told of none.

        Raises:
            ValueError: The name is empty, Spark would read the location as a pattern, or Athena cannot take a name or the location.
        """
        added = [] if self.needs_registering else self.added_columns
        files = (file.name for file in self.files)
        return self.layout.ddl(name, without_secrets(location or self.location), added, dialect, files)


def write_buckets(
    source: Any,
    path: Any,
    by: Names | None = None,
    num_buckets: int | None = None,
    sort_by: SortBy | None = None,
    *,
    partition_by: Names | None = None,
    scheme: str | None = None,
    mode: str = "error",
    add_columns: bool = False,
    types: Types = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    max_file_size: int | str | None = None,
    write_empty: bool = False,
    compression: str | None = None,
    delta_encoding: bool | None = None,
    engine: Any = None,
    filesystem: Any = None,
    format: str | None = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    progress: Progress | None = None,
    **csv_options: Unpack[CsvKeywords],
) -> BucketedTable:
    """Write the Parquet files that Spark's ``bucketBy`` would, so that joins on ``by`` need no shuffle.

    The files appear together or not at all. A table that exists gives the column types, and whatever of its layout
    is not stated. One that has no manifest is first verified against what is stated, and then gets one.

    Args:
        source: Paths, a Dataset, or whatever `Dataset.from_table` takes, of any size.
        path, filesystem: The table's folder, and the pyarrow or fsspec filesystem that holds it. A source elsewhere
            is a local path or a URI. A PyIceberg table may stand for either path.
        by, num_buckets, scheme: The key, the count and the rule: "spark-sql", "hive-v1" or "hive-v2".
        sort_by: The columns that order each file.
        partition_by: The columns of ``column=value`` folders, each with its own buckets.
        mode: "error", "append", "overwrite" or "overwrite_partitions" (those that the rows fall in), which keep the
            layout; or "replace", which may change it, and whose source may be the table itself.
        add_columns: Whether the table gains the source's other columns and struct fields, and those that the source lacks are null.
        types: Casts columns first: by name, or one for each key.
        max_file_size: Starts another file for a bucket before this size.
        write_empty: Whether empty buckets get a file.
        compression: "snappy", "zstd", "gzip" or "none"; by default Snappy, or an Iceberg table's own.
        delta_encoding: Whether integers may be stored as ``DELTA_BINARY_PACKED``, which some readers fail on. By
            default they are only in Spark's layout.
        engine, memory_limit, spill_dir, progress: As in `Dataset.partitions`.
        format, csv, csv_options, infer_types: As in `Dataset.read`.

    Raises:
        AmbiguousKeyError, RefusedKeyError: A key has no certain bucket.
        TypeError: Spark could not read a column back.
        FileExistsError: The folder holds files that ``mode`` may not touch.
        ValueError: The table has another layout or other columns.
        CommitUnknownError: A store went silent at the commit. After any other error, nothing has changed.

    >>> table = fp.write_buckets(pa.table({"id": [1, 2, 3]}), "ids", by="id", num_buckets=4)
    >>> table.num_rows, sorted(file.bucket for file in table.files)
    (3, [0, 1, 3])
    """
    check_choice(mode, "mode", MODES)
    job, reading = (
        Job.of(engine, memory_limit, spill_dir, progress),
        ReadOptions.of(format, csv, csv_options, infer_types),
    )
    source = open_table(source).dataset() if is_iceberg(source) else source
    cap = None if max_file_size is None else parse_size(max_file_size, "max_file_size", low=_MIN_FILE_BYTES)
    Sink.of("parquet", compression)
    if is_iceberg(path):
        unfit = {
            "partition_by=": partition_by,
            "add_columns=": add_columns,
            "write_empty=": write_empty,
            "engine=": engine,
            "filesystem=": filesystem,
            f"mode={mode!r}": mode in MODES[3:],
        }
        if option := next((name for name, value in unfit.items() if value), None):
            raise NotImplementedError(f"{option} does not go with an Iceberg table")
        from fastpart.buckets.iceberg_write import load
        from fastpart.layouts.iceberg.committing import SnapshotCommit
        from fastpart.layouts.iceberg.writing import IcebergWriter

        commit = SnapshotCommit(path, mode)
        loader = IcebergWriter(path, commit.metadata, job.budget, compression, cap, bool(delta_encoding))
        loader.layout.check_stated(by, num_buckets, sort_by, scheme)
        added = load(source, loader, commit, mode, types, reading, job)
        return BucketedTable(path.location(), loader.layout, path.location(), False, [], added)
    target = Target.find(locate(path, filesystem))
    source = own_source(source, path, target) if mode == "replace" else source
    stated = Stated(by, num_buckets, sort_by, partition_by, scheme, types, add_columns)
    rows, schema, layout, old, new_columns, new_fields = settle(source, reading, target, mode, stated)
    rows, carried = with_carried(rows, list(schema), [*layout.by, *layout.sort_by, *layout.partition_by])
    schema = pa.schema([carried.get(each.name, each) for each in schema], schema.metadata)
    style = ParquetOptions(
        tuple(map(SortColumn, layout.sort_by)),
        keeps_arrow_types=False,
        small_group_bytes=SEARCHED_BYTES if layout.is_sorted_by_key else None,
        delta_encoding=layout.delta_encoding if delta_encoding is None else delta_encoding,
        decimals_as_integers=layout.decimals_as_integers,
    )
    sink = Sink.of(
        "parquet", compression, row_group_bytes=job.budget.row_group, max_file_bytes=cap, parquet=style
    )
    writer = BucketWriter(
        target,
        mode,
        schema,
        sink,
        layout,
        write_empty,
        tuple(layout.columns) * add_columns,
        old.verified if old else frozenset(),
    )
    whole = (
        writer.table_layout(target.layout or (old.layout if old else None))
        if mode != "error" or target.prefix
        else layout
    )

    def in_buckets(source: Source) -> Node:
        stored = plan_narrow_step(
            plan_source(source, job.budget),
            "store",
            Transform(writer.store),
            writer.stored_schema,
            inferred_types={},
        )
        return plan_shuffle(
            stored, layout.partitioner, layout.by, [*writer.folder_order, *layout.sort_by], None
        )

    buckets = in_buckets(rows)
    staged = (
        (lambda stage: in_buckets(_spooled(rows, stage, job)))
        if isinstance(rows, Stream) and engine is not None
        else None
    )
    for files in buckets.inputs:
        if mode == "replace" and (own := files_within(files, target)) is not None:
            writer = replace(writer, consumed={**own, **(writer.consumed or {})})
        else:
            files.check_apart_from(target.named)
    table = target.table if target.prefix else target.named
    shown = f"file:{table.path}" if table.os_path else str(table)
    is_new = (
        mode == "replace"
        and not target.prefix
        and (bool(target.layout.differences(layout)) if target.layout else writer.consumed is not None)
    )
    done = partial(
        BucketedTable, shown, whole, table.for_spark, is_new or bool(new_fields), new_columns + new_fields
    )
    written = write_plan(buckets, writer, job, staged)
    if is_new:
        warn_after_commit(
            f"{table} has a new layout, so register the table again with its new DDL; under the old one, joins lose rows"
        )
    elif new_fields:
        warn_after_commit(
            f"{table} has the new field {new_fields[0]!r}, which no ALTER TABLE can add; register the table again to see it"
        )
    return done(written)


def _spooled(rows: Stream, stage: StagingArea, job: Job) -> Source:
    """Save a stream in the staging folder, which is where workers can read it."""
    sink = Sink("arrow", "none", job.budget.row_group, _SPOOLED_BYTES)
    schema = pa.schema(column.with_name(str(at)) for at, column in enumerate(rows.schema))
    batches = (batch.rename_columns(schema.names) for batch in rows.batches(budget=job.budget))
    files = stage_files(stage, sink, str, 0, schema, batches)
    stage.wait()
    return open_snapshots(
        [Snapshot(stage.folder, {file.staged: file.size for file in files})], ReadOptions("arrow")
    )
