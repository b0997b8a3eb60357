"""Applies a feed of new, changed and deleted rows to a table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.expressions import ExpressionTree
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressOption
from fastpart.buckets.change.applying import (
    RowChanges,
    SearchResult,
    count_changes,
    retry_after_conflicts,
    rewrite_and_commit,
    spill_beside_table,
)
from fastpart.buckets.change.feed import DELETES, Feed
from fastpart.buckets.change.matching import UpsertTask
from fastpart.buckets.table import as_source
from fastpart.io.commit.protocol import warn_after_commit
from fastpart.io.formats.registry import FormatName
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.opening import is_path
from fastpart.io.scan.source import Source, Stream
from fastpart.io.sink import Sink
from fastpart.keys import Types
from fastpart.keys.names import Names, as_names, has_column
from fastpart.keys.types import contains_type
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.resolve import resolve_table
from fastpart.layouts.sorted_writes import SortingWriter
from fastpart.layouts.table import TableHandle
from fastpart.layouts.writing import WriteOptions
from fastpart.lineage.dataset import files_read_by
from fastpart.lineage.jobs import Job, plan_source
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.plan import Node, plan_narrow_step
from fastpart.lineage.planner.shuffles import plan_shuffle
from fastpart.partitioners import SqlHashPartitioner


def upsert(
    source: Any,
    path: Any,
    on: Names,
    *,
    latest_by: str | None = None,
    delete_where: "pc.Expression | None" = None,
    add_columns: bool = False,
    types: Types = None,
    compression: str | None = None,
    delta_encoding: bool | None = None,
    engine: Any = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    format: FormatName | None = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    progress: ProgressOption = None,
    **csv_options: Unpack[CsvKeywords],
) -> RowChanges:
    """Insert, update and delete rows of a bucketed table from a source of changes, in one atomic commit.

    Each source row replaces the stored rows that have the same ``on`` values, or is inserted if there are none. Only
    the buckets that the source has rows for are read, and only the files that lose a row are rewritten. If equal keys
    may lie in different buckets, as after a change to an Iceberg table's partition spec, one task searches all files.

    Columns are matched by name and cast as in an append. The source must have all of the table's columns, unless every
    one of its rows is a delete.

    Args:
        source: The changes, which may be larger than memory: one or more paths, a `Dataset`, or anything that
            `Dataset.from_table` takes.
        path: The table's folder or one of its partition folders, a PyIceberg table, or an open `Table`.
        on: The columns that identify a row. They must include the bucket key. Values match as in a join, except that
            null matches null.
        latest_by: A version or timestamp column. Among source rows with the same ``on`` values, the one with the
            greatest value wins, and the later row wins a tie. If the table has this column too, a source row that is
            older than the stored row changes nothing.
        delete_where: A pyarrow expression on the source's columns. A source row for which it is true deletes the rows
            that it matches, and is not stored.
        add_columns: Whether to add the source's new columns and struct fields to the table. Columns that only
            ``latest_by`` or ``delete_where`` uses are not added.
        types, delta_encoding: As in `write_buckets`.
        compression: "snappy", "zstd", "gzip" or "none". By default a rewritten file keeps its codec.
        engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        spill_dir: The folder for rows that do not fit in memory. By default they go beside a local table, and otherwise
            to the system's temporary folder.
        filesystem: The pyarrow or fsspec filesystem that holds ``path``. It does not apply to ``source``.
        progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is done.
        format, csv, infer_types: How to read a source that is a path, as in `Dataset.read`.
        **csv_options: The fields of `CsvOptions` as keywords: ``delimiter``, ``encoding``, ``skip_rows``, ``header``,
            ``escape`` and ``null_value``.

    Returns:
        A `RowChanges` with the numbers of rows inserted, updated and deleted.

    Raises:
        ValueError: ``on`` does not include the bucket key, the source lacks a column, or a ``latest_by`` value is null.
            Without ``latest_by``, two source rows with the same ``on`` values raise it too.
        RefusedKeyError: A value cannot be cast to the table's type without loss.
        WriteConflictError: Another writer changed the same buckets, and the upsert could not be retried because its
            source is a stream or the table itself, or because the conflict kept recurring.
        RecoveryError: An earlier write was interrupted, and cannot be recovered safely.
        TimeoutError: Another writer held the table's lock for too long.
        CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.

    >>> _ = fp.write_buckets(pa.table({"id": [1, 2], "price": [10, 20]}), "prices", "id", 4)
    >>> print(fp.upsert(pa.table({"id": [2, 3], "price": [25, 30]}), "prices", on="id"))
    1 row inserted, 1 updated, 0 deleted
    """
    if source is None:
        raise TypeError("the source is None; give a path, a table or a stream of rows")
    if not as_names(on):
        raise ValueError("on must name the columns that identify a row")
    if not isinstance(latest_by, str | None):
        raise TypeError(f"latest_by must be the name of one column, got {latest_by!r}")
    Sink.of("parquet", compression)  # It refuses an unknown codec.
    with Job.open(engine, memory_limit, spill_dir, progress) as job:
        options = WriteOptions(
            budget=job.budget,
            stated=StatedLayout(types=types),
            add_columns=add_columns,
            compression=compression,
            delta_encoding=delta_encoding,
            reading=ReadOptions.of(format, csv, csv_options, infer_types).within(
                job.budget, keeps_rows=job.client is None
            ),
            has_delete_rows=True,
            control_columns=_list_control_columns(on, latest_by, delete_where),
        )
        change = _Upsert(
            source=as_source(source),
            table=resolve_table(path, filesystem),
            on=on,
            latest_by=latest_by,
            delete_where=delete_where,
            options=options,
            job=job,
            # Until the source is open, only these are known not to be streams that opening has used up.
            can_run_again=is_path(source) or isinstance(source, pa.Table | pa.RecordBatch | dict),
        )
        return retry_after_conflicts(change.run, can_retry=lambda: change.can_run_again)


def _list_control_columns(on: Names, latest_by: str | None, delete_where: Any) -> tuple[str, ...]:
    names = [] if latest_by is None else [latest_by]
    if delete_where is not None:
        if not isinstance(delete_where, pc.Expression):
            raise TypeError(
                f"delete_where takes a pyarrow expression, such as pc.field('op') == 'D', got {delete_where!r}"
            )
        tree = ExpressionTree.of(delete_where)
        if tree is None:
            raise ValueError(
                f"delete_where must name its columns, as in pc.field('op') == 'D'; got {delete_where}"
            )
        names += tree.columns_in(tree.root)
    return tuple(name for name in names if not has_column(as_names(on), name))


@dataclass
class _Upsert:
    """One call's arguments. Each `run` is one attempt, which leaves nothing behind if it fails."""

    source: Any
    table: TableHandle
    on: Names
    latest_by: str | None
    delete_where: Any
    options: WriteOptions
    job: Job
    can_run_again: bool

    def run(self) -> RowChanges:
        # 1. Open the source under the table's columns.
        editor = self.table.prepare_change(self.source, self.options)
        rows, writer, stored = editor.rows, editor.writer, editor.files
        assert rows is not None
        feed = Feed.resolve(
            rows,
            writer,
            stored.files.schema,
            on=self.on,
            latest_by=self.latest_by,
            delete_where=self.delete_where,
            control_columns=self.options.control_columns,
        )
        after = writer.describe_table()

        # 2. Plan a shuffle of the source to the buckets, in the order of its `on` values.
        is_by_bucket = _can_match_by_bucket(stored)
        plan = _plan_feed(rows, feed, is_by_bucket, self.job.budget)
        # A stream cannot be read twice, and rows that were computed from the table would be out of date.
        self.can_run_again = False
        reads_own_rows = editor.reads_own_rows(plan.inputs or files_read_by(self.source))
        self.can_run_again = not (reads_own_rows or isinstance(rows, Stream))

        with editor.begin(self.job.budget) as transaction:
            job = spill_beside_table(self.job, transaction)
            if isinstance(rows, Stream) and job.client is not None:
                plan = _plan_feed(
                    transaction.share_with_workers(rows, job.budget), feed, is_by_bucket, job.budget
                )

            # 3. In each bucket, find the stored rows that go, and write the source rows that apply.
            # The shuffle has half of the memory, and the tasks share the rest.
            inserts = SortingWriter(writer.distribution, writer.prepared_schema, transaction.task)
            make_task = partial(UpsertTask, feed, stored, is_by_bucket, inserts)
            results = replace(job, budget=replace(job.budget, limit=job.budget.limit // 2)).run(
                plan, partial(_run_task, make_task, job.make_budget_finder()), "Searching", skips_empty=True
            )
            searched = {bucket: result for bucket, result in results if result is not None}

            def has_conflict(new_files: BucketedFiles) -> bool:
                if not is_by_bucket or new_files.bucket_spec is None:
                    return True
                return any(new_files.buckets[bucket] for bucket in searched)

            # 4. Write the files that lose rows again, and commit.
            rewrite_and_commit(
                transaction,
                list(searched.values()),
                has_conflict,
                job,
                adds_columns=bool(after.added_columns),
            )
        changes = count_changes(list(searched.values()))
        if after.warning:
            warn_after_commit(after.warning)
        return changes


def _run_task(
    make_task: Callable[[Budget], UpsertTask],
    find_budget: Callable[[], Budget],
    partition: int,
    batches: Iterable[pa.RecordBatch],
) -> tuple[int, SearchResult | None]:
    budget = find_budget()  # A worker's memory, threads and spill folder are not the client's.
    return partition, make_task(budget.share(2 * budget.threads))(partition, batches)


def _can_match_by_bucket(table: BucketedFiles) -> bool:
    """Equal keys share a bucket, unless the table has no one bucket rule, or its rule parts 0.0 and -0.0 as Hive's does."""
    spec = table.bucket_spec
    if spec is None:
        return False
    has_floats = any(
        contains_type(table.files.schema.field(key).type, pa.types.is_floating) for key in spec.keys
    )
    return isinstance(spec.partitioner, SqlHashPartitioner) or not has_floats


def _plan_feed(rows: Source, feed: Feed, is_by_bucket: bool, budget: Budget) -> Node:
    prepared = plan_narrow_step(
        plan_source(rows, budget),
        "store",
        Transform(feed.prepare_rows),
        feed.prepared_schema,
        inferred_types={},
    )
    if is_by_bucket:
        partitioner, by, _ = feed.writer.distribution
        return plan_shuffle(prepared, partitioner, by, feed.order, None)
    return plan_shuffle(
        prepared, SqlHashPartitioner(1), [DELETES], feed.order, None
    )  # One task, whatever the key.
