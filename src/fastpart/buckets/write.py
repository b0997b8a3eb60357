"""Writes a bucketed table of any kind: open the source, plan a shuffle into buckets, write the files and commit them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack, get_args

from fastpart._checks import check_choice
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressOption
from fastpart._sizes import parse_size
from fastpart.buckets.table import as_source
from fastpart.buckets.verify import verify_table
from fastpart.errors import BrokenTableError
from fastpart.io.commit.protocol import warn_after_commit
from fastpart.io.formats.registry import FormatName
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.files import Files, refuse_blank_sources
from fastpart.io.scan.source import Source, Stream
from fastpart.io.sink import Sink
from fastpart.io.storage.uri import without_secrets
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy
from fastpart.layouts.description import StatedLayout, TableLayout
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.table import TableHandle
from fastpart.layouts.writing import TableWriter, Transaction, WriteMode, WriteOptions, WrittenFile
from fastpart.lineage.dataset import files_read_by
from fastpart.lineage.jobs import Job, plan_source
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.output import write_plan
from fastpart.lineage.plan import Node, plan_narrow_step
from fastpart.lineage.planner.shuffles import plan_shuffle

logger = logging.getLogger(__name__)

_MIN_FILE_BYTES = 16 << 10
_PROBLEMS_SHOWN = 3


@dataclass(frozen=True)
class BucketedTable:
    """The result of `write_buckets`.

    Attributes:
        path: The table's folder.
        layout: The table's columns and bucketing, with the attributes of `Layout`.
        location: The folder's URI as Spark writes it, which the DDL uses.
        needs_registering: Whether the table's old DDL is now wrong, because "replace" changed the layout or a struct
            column gained fields.
        added_columns: The columns that ``add_columns`` added. A new struct field is listed by its dotted path.
        files: A `WrittenFile` for each file that this write added.
        num_rows: The number of rows that this write added.
        size: The total size of the new files, in bytes.
    """

    path: str
    layout: TableLayout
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
        """Return the SQL statements that register the table in a catalog.

        After a write that only added columns, they alter the table instead of creating it. If an engine hashes keys
        differently from the table, its DDL leaves out the bucket clause.

        Args:
            name: The table's name. In a string, dots separate the catalog, the database and the table. In a list, each
                item is one part of the name.
            location: The folder as the engine sees it, if that differs from the table's own ``location``.
            dialect: "spark", "trino" or "athena". The default is "trino" for the Hive schemes, and otherwise "spark".

        Returns:
            A list of statements, to be run in order.

        Raises:
            ValueError: The name is empty, Spark would read the location as a glob pattern, or Athena does not accept a
                name or the location.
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
    mode: WriteMode = "error",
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
    format: FormatName | None = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    progress: ProgressOption = None,
    **csv_options: Unpack[CsvKeywords],
) -> BucketedTable:
    """Write rows as a bucketed Parquet table, which Spark and fastpart can join on ``by`` without a shuffle.

    The files are laid out as Spark's ``bucketBy`` would lay them out, and they appear in one atomic commit. If the
    table exists, it supplies the column types and any part of the layout that you leave out. A table that another
    engine wrote has no manifest (``_fastpart.json``), so you must state its layout. Its files are verified against
    that, and it gets a manifest.

    Args:
        source: The rows, which may be larger than memory: one or more paths, a `Dataset`, or anything that
            `Dataset.from_table` takes.
        path: The table's folder or one of its partition folders, a PyIceberg table, or an open `Table`.
        by: The names of the bucket key's columns. A new table needs them.
        num_buckets: The number of buckets, from 1 to 100,000. A new table needs it.
        sort_by: The columns by which each file is sorted, in ascending order with nulls first.
        partition_by: The partition columns. Each ``column=value`` folder has its own set of buckets.
        scheme: The hash function and file naming: "spark-sql" (the default for a new table), "hive-v1" or "hive-v2".
        mode: What to do if the table exists. "error" refuses to write. "append" adds the rows. "overwrite" replaces all
            rows. "overwrite_partitions" replaces the partitions for which the source has rows. "replace" replaces all
            rows, and may also change the layout and the column types. With the last two, the source may be the table
            itself.
        add_columns: Whether to add the source's new columns and struct fields to the table, and to fill those that the
            source lacks with null. By default the columns must match.
        types: Types to cast the source's columns to, as a dict by column name or as one type for each key column.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        spill_dir: The folder for rows that do not fit in memory. By default they go beside a local table, and otherwise
            to the system's temporary folder.
        max_file_size: The size before which a bucket continues in a new file. By default a write makes one file for
            each bucket in each partition folder.
        write_empty: Whether to write a file for each empty bucket too.
        compression: "snappy", "zstd", "gzip" or "none". The default is Snappy, or an Iceberg table's own codec.
        delta_encoding: Whether integers may use Parquet's ``DELTA_BINARY_PACKED`` encoding, which some readers do not
            support. By default only the "spark-sql" scheme uses it.
        engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
        filesystem: The pyarrow or fsspec filesystem that holds ``path``. It does not apply to ``source``.
        progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is done.
        format, csv, infer_types: How to read a source that is a path, as in `Dataset.read`.
        **csv_options: The fields of `CsvOptions` as keywords: ``delimiter``, ``encoding``, ``skip_rows``, ``header``,
            ``escape`` and ``null_value``.

    Returns:
        A `BucketedTable`, which lists the new files and gives the DDL that registers the table.

    Raises:
        AmbiguousKeyError: A key was read as text but looks like numbers or dates. State its type in ``types``.
        RefusedKeyError: A key has no defined bucket, or a value cannot be cast without loss.
        TypeError: A column has a type that Spark cannot read from Parquet.
        FileExistsError: The folder holds files that ``mode`` does not allow the write to change.
        ValueError: The existing table has a different layout or different columns.
        BrokenTableError: A table without a manifest does not have the layout that you stated.
        WriteConflictError: The source is the table itself, and another writer has changed the rows to be replaced.
        RecoveryError: An earlier write was interrupted, and cannot be recovered safely.
        TimeoutError: Another writer held the table's lock for too long.
        CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.

    Warns:
        CommitWarning: The write has committed, but the table must be registered again, or the cleanup failed.

    >>> table = fp.write_buckets(pa.table({"id": [1, 2, 3]}), "ids", by="id", num_buckets=4)
    >>> table.num_rows, sorted(file.bucket for file in table.files)
    (3, [0, 1, 3])
    """
    check_choice(mode, "mode", get_args(WriteMode))
    Sink.of("parquet", compression)  # It refuses an unknown codec.
    with Job.open(engine, memory_limit, spill_dir, progress) as job:
        options = WriteOptions(
            mode=mode,
            stated=StatedLayout(
                by=by,
                num_buckets=num_buckets,
                sort_by=sort_by,
                partition_by=partition_by,
                scheme=scheme,
                types=types,
            ),
            add_columns=add_columns,
            write_empty=write_empty,
            compression=compression,
            delta_encoding=delta_encoding,
            max_file_bytes=_parse_max_file_size(max_file_size),
            reading=ReadOptions.of(format, csv, csv_options, infer_types).within(
                job.budget, keeps_rows=job.client is None
            ),
            budget=job.budget,
        )
        return _write_table(as_source(source), resolve_table(path, filesystem), options, job)


def _write_table(source: Any, table: TableHandle, options: WriteOptions, job: Job) -> BucketedTable:
    # 1. Resolve the layout, and open the source under the table's columns.
    rows, writer, layout_to_verify = table.prepare_write(source, options)
    if writer.replaces_all_rows and isinstance(rows, Files):
        refuse_blank_sources([rows])
    if layout_to_verify:
        _verify_existing_files(table, layout_to_verify, writer, job.budget)

    # 2. Plan the shuffle, and tell the writer what it reads: a table may be rewritten from itself.
    plan = _plan_buckets(rows, writer, job.budget)
    plan = replace(plan, inputs=plan.inputs or tuple(files_read_by(source)))
    writer = writer.with_inputs(plan.inputs)
    result = writer.describe_table()
    logger.debug("writing %s in mode %r, as %s", without_secrets(result.path), options.mode, result.layout)

    # 3. Run the plan, write each bucket's files, and commit them.
    needs_sharing = isinstance(rows, Stream) and job.client is not None
    replan = partial(_plan_from_shared_copy, rows, writer, job.budget) if needs_sharing else None
    files = write_plan(plan, writer, job, replan)
    if result.warning:
        warn_after_commit(result.warning)
    return BucketedTable(
        path=result.path,
        layout=result.layout,
        location=result.location,
        needs_registering=result.needs_registering,
        added_columns=result.added_columns,
        files=files,
    )


def _parse_max_file_size(size: int | str | None) -> int | None:
    return None if size is None else parse_size(size, "max_file_size", low=_MIN_FILE_BYTES)


def _verify_existing_files(
    table: TableHandle, layout: StatedLayout, writer: TableWriter, budget: Budget
) -> None:
    """The write gives the table a manifest, and readers trust a manifest. So it must be true of the old files too."""
    found = verify_table(table, layout, budget)
    problems = [problem for problem in found.problems if problem.kind != "commit"]
    if problems:
        report = replace(found, problems=problems).to_text(_PROBLEMS_SHOWN)
        raise BrokenTableError(
            f"{writer.describe_table().path} does not have the layout that was given:\n{report}"
        )


def _plan_buckets(rows: Source, writer: TableWriter, budget: Budget) -> Node:
    """Return the plan scan, cast, shuffle. Each of its partitions is one bucket, in the order in which it is written."""
    prepared = plan_narrow_step(
        plan_source(rows, budget),
        "store",
        Transform(writer.prepare_rows),
        writer.prepared_schema,
        inferred_types={},
    )
    partitioner, by, sort_by = writer.distribution
    return plan_shuffle(prepared, partitioner, by, sort_by, None)


def _plan_from_shared_copy(
    rows: Source, writer: TableWriter, budget: Budget, transaction: Transaction
) -> Node:
    """Only this process can read a stream, so the workers of a cluster read a copy of it."""
    return _plan_buckets(transaction.share_with_workers(rows, budget), writer, budget)
