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
    """What `write_buckets` wrote.

    Attributes:
        path, layout: The table's folder, and what a reader must be told of it.
        location: The folder as Spark names it.
        needs_registering: Whether the table's old DDL is wrong: "replace" changed the layout, or a struct gained fields.
        added_columns: Those that ``add_columns`` added. A struct's new field is given by its dotted path.
        files, num_rows, size: The files that this write added, and their rows and bytes.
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
        """Return the statements that make the table known to a system, or that tell it of `added_columns`.

        Dots in ``name`` separate a catalog, a database and a table; a list gives the parts as they are.
        ``location`` is the folder as Spark sees it, if that differs from `location`. ``dialect`` is "spark", "trino"
        or "athena"; by default Trino's for Hive's layout. If an engine hashes differently, its DDL leaves out
        the bucket clause.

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
    """Write the Parquet files that Spark's ``bucketBy`` would, so that joins on ``by`` need no shuffle.

    The files appear together or not at all. A table that exists gives the column types, and whatever of its layout
    is not stated. One that has no manifest is first verified against what is stated, and then gets one.

    Args:
        source: Paths, a Dataset, or whatever `Dataset.from_table` takes, of any size.
        path, filesystem: The table's folder, and the pyarrow or fsspec filesystem that holds it. A source elsewhere
            is a local path or a URI. A PyIceberg table or an open `Table` may stand for either path.
        by, num_buckets, scheme: The key, the count and the rule: "spark-sql", "hive-v1" or "hive-v2".
        sort_by: The columns that order each file.
        partition_by: The columns of ``column=value`` folders, each with its own buckets.
        mode: "error", "append", "overwrite" or "overwrite_partitions" (those that the rows fall in), which keep the
            layout; or "replace", which may change it. The source of the last two may be the table itself.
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
        CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.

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
