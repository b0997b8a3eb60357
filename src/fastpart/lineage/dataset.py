"""`Dataset`: a lazy table in partitions, which knows how each comes from its parents'."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Unpack, get_args, runtime_checkable
from weakref import WeakValueDictionary

import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import describe_schema
from fastpart._checks import check_choice, check_count
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressOption
from fastpart._sizes import format_count
from fastpart.grouping import Plan
from fastpart.io.formats.access import format_from_name
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.formats.registry import DEFAULT_FORMAT, FormatName
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.opening import load_source
from fastpart.io.sink import Sink
from fastpart.io.storage.location import PathLike, locate
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.folder.target import WriteTarget
from fastpart.layouts.folder.write.plain_writer import PlainMode, PlainWriter, read_stored_schema
from fastpart.layouts.resolve import open_for_reading
from fastpart.lineage import actions
from fastpart.lineage.dependencies import Dependency
from fastpart.lineage.explain import Explanation, Stages
from fastpart.lineage.jobs import Job, JobOptions, PlanSource
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.operators.join_schemas import JoinType
from fastpart.lineage.output import write_plan
from fastpart.lineage.placement import resolve_partitioner
from fastpart.lineage.plan import Hosts, Node, plan_bucket_scan, plan_scan
from fastpart.lineage.planner import narrow, pushdown, shuffles
from fastpart.lineage.planner.copartition import resolve_sides
from fastpart.lineage.planner.joins import plan_join
from fastpart.lineage.planner.tables import plan_table_scan
from fastpart.lineage.planner.unions import plan_union
from fastpart.lineage.planner.zips import plan_zip
from fastpart.lineage.stages import cut_stages
from fastpart.partitioners import Partitioner
from fastpart.shuffle.serializers import Serializer


@runtime_checkable
class OpenTable(Protocol):
    """An `fp.Table`, whose class lies in a layer above this one."""

    def dataset(self) -> "Dataset": ...


class Dataset:
    """A lazy, immutable table that is divided into partitions, like a Spark RDD of Arrow batches.

    Create one with `from_table` or `read`. A transformation, such as `filter` or `join`, checks its arguments and
    returns a new dataset. Nothing runs until you call an action: `collect`, `partitions`, `count`, `head`, `to_reader`
    or `write`. Each action computes the dataset again.

    A transformation raises `ValueError` for an unknown column, `TypeError` for an unsupported type, and
    `AmbiguousKeyError` for a key that was read as text but looks like numbers or dates. An action raises the error of
    the task that failed.

    >>> sales = fp.Dataset.from_table(pa.table({"shop": [1, 2, 3, 1], "amount": [5, 6, 7, 8]}), 2)
    >>> totals = sales.combine_by_key("shop", {"amount": "sum"}, fp.HashPartitioner(2))
    >>> [part.to_pydict() for part in totals.partitions()]
    [{'shop': [2], 'amount': [6]}, {'shop': [1, 3], 'amount': [13, 7]}]
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    @classmethod
    def from_table(
        cls,
        table: Any,
        num_partitions: int | None = None,
        *,
        types: Types = None,
        hosts: Any = None,
        sizes: Any = None,
    ) -> "Dataset":
        """Create a dataset by loading rows into memory and slicing them into partitions of equal size.

        Args:
            table: A pyarrow table, batch, stream or dataset; a pandas or Polars DataFrame; a Polars LazyFrame; a dict
                of columns; an open `Table`; or a list of these.
            num_partitions: The number of partitions. The default is one for each 250,000 rows, up to 200.
            types: A dict from column names to the types to cast them to.
            hosts: Each partition's preferred hosts, in the form that `fastpart.coalesce` takes.
            sizes: Each partition's size, for planning with `balance`. The default is its bytes.

        Raises:
            SchemaMismatchError: The items of a list have different columns or types.
            RefusedKeyError: A value cannot be cast to ``types`` without loss.
        """
        return to_dataset(plan_table_scan(load_source(table, types), num_partitions, hosts, sizes))

    @classmethod
    def read(
        cls,
        path: Any,
        num_partitions: int | None = None,
        *,
        format: FormatName | None = None,
        types: Types = None,
        infer_types: bool = False,
        csv: CsvOptions | None = None,
        filesystem: Any = None,
        hosts: Any = None,
        sizes: Any = None,
        **csv_options: Unpack[CsvKeywords],
    ) -> "Dataset":
        """Create a dataset from Parquet, Arrow IPC, CSV, JSON Lines or text files.

        Each file becomes a partition, in the order of the file names, and a large Parquet file becomes several. A
        bucketed table with a manifest gets one partition for each bucket, as in `Table.dataset`, unless you give
        ``num_partitions``, ``hosts``, ``sizes`` or the key's types.

        Args:
            path: A file, a folder, a glob or a list of these; a PyIceberg table; or an open `Table`.
            num_partitions: If given, files and row groups are packed by size into at most this many partitions.
            format: "parquet", "arrow", "csv", "json" (JSON Lines) or "text". By default it is detected from the file
                names or their first bytes.
            types: A dict from column names to the types to cast them to. A cast that would change a value is an error.
            infer_types: Whether to infer the types of the CSV columns that ``types`` does not name, which takes one
                more pass over the files. By default they are strings.
            csv: A `CsvOptions`.
            filesystem: The pyarrow or fsspec filesystem that holds ``path``. A local path or a URI needs none.
            hosts, sizes: One entry for each partition, as in `from_table`. If either is given, no file is split.
            **csv_options: The fields of `CsvOptions` as keywords: ``delimiter``, ``encoding``, ``skip_rows``,
                ``header``, ``escape`` and ``null_value``.

        Raises:
            FileNotFoundError: No file matches ``path``.
            ValueError: A file cannot be read, or the files' schemas are incompatible.
        """
        reading = ReadOptions.of(format, csv, csv_options, infer_types, filesystem)
        keeps_buckets = num_partitions is None and hosts is None and sizes is None
        source = open_for_reading(path, reading, types, keeps_buckets=keeps_buckets)
        if isinstance(source, BucketedFiles):
            return to_dataset(plan_bucket_scan(source))
        files = source.with_null_for_empty()  # Any column may become a key.
        scan = FileScan.of(files, num_partitions, hosts is not None or sizes is not None)
        label = f"read({format_count(len(files.files), f'{files.format} file')})"
        return to_dataset(plan_scan(label, files, scan, hosts, sizes))

    @property
    def schema(self) -> pa.Schema:
        """The pyarrow schema of the rows."""
        return self._node.schema

    @property
    def num_partitions(self) -> int:
        """The number of partitions. After `sort_by_key`, reading this samples the keys, unless an action already has."""
        return self._node.num_partitions

    @property
    def partitioner(self) -> Partitioner | None:
        """The `Partitioner` by which the rows are known to be partitioned, or None."""
        return resolve_partitioner(self._node.placement.rule) if self._node.placement else None

    @property
    def keys(self) -> list[str] | None:
        """The key columns that ``partitioner`` was applied to, or None."""
        return list(self._node.placement.keys) if self._node.placement else None

    @property
    def hosts(self) -> Hosts | None:
        """Each partition's preferred hosts, or None if the source was given none."""
        return self._node.hosts

    @property
    def sizes(self) -> NDArray[Any] | None:
        """Each partition's size in bytes at the source, or the sizes given there. It is None after a shuffle."""
        return self._node.sizes

    @property
    def dependencies(self) -> list[Dependency]:
        """A `Dependency` for each parent dataset."""
        return list(self._dependencies)

    @cached_property
    def _dependencies(self) -> list[Dependency]:
        return [link.with_parent(to_dataset(link.parent)) for link in self._node.dependencies]

    def filter(self, expr: pc.Expression) -> "Dataset":
        """Return a dataset of the rows that satisfy a condition.

        Directly after `read`, the partition folders, buckets and Parquet row groups that cannot match are skipped.

        Args:
            expr: A boolean pyarrow expression, such as ``pc.field("amount") > 5``. Rows for which it is null are
                dropped.
        """
        return to_dataset(narrow.plan_filter(self._node, expr))

    def with_columns(self, /, **columns: pc.Expression) -> "Dataset":
        """Return a dataset with columns added or replaced.

        Args:
            **columns: A pyarrow expression for each new column, by name. The expressions use the existing columns.
        """
        return to_dataset(narrow.plan_with_columns(self._node, columns)) if columns else self

    def select(self, columns: Names) -> "Dataset":
        """Return a dataset with only some of the columns. A column that no step needs is not read from the files.

        Args:
            columns: The names of the columns to keep, in the order that they should have.
        """
        return to_dataset(narrow.plan_select(self._node, columns))

    def map_partitions(
        self,
        f: Callable[..., Any],
        schema: pa.Schema | None = None,
        *,
        with_index: bool = False,
        preserves_partitioning: bool = False,
    ) -> "Dataset":
        """Return a dataset in which each partition is replaced by the result of a function.

        Args:
            f: A function that takes a partition as a ``pyarrow.RecordBatchReader``. It returns or yields pyarrow
                batches or tables, or pandas or Polars DataFrames. It may run more than once on a partition, so it
                should be deterministic.
            schema: The schema that the results are cast to. Without it, ``f`` is called once immediately, on an empty
                batch, to find the schema.
            with_index: Whether ``f`` takes the partition id as its first argument.
            preserves_partitioning: Whether the result keeps this dataset's partitioner. Pass True only if ``f`` changes
                no key.
        """
        return to_dataset(
            narrow.plan_map_partitions(self._node, f, schema, with_index, preserves_partitioning)
        )

    def union(self, *others: "Dataset | OpenTable") -> "Dataset":
        """Return a dataset with the rows of this dataset and of the others, including duplicates.

        The partitions are concatenated. If all inputs have the same partitioner and keys, partitions with the same id
        are combined instead, and the result keeps that partitioner.

        Args:
            *others: Datasets or open `Table` objects.

        Raises:
            ValueError: The inputs have different columns or types.
        """
        return to_dataset(plan_union(list(map(_unwrap_dataset, (self, *others)))))

    def prune(self, keep: Callable[[int], object] | Iterable[int]) -> "Dataset":
        """Return a dataset with only some of the partitions. The others are never read.

        Args:
            keep: The ids of the partitions to keep, or a function that takes an id and returns whether to keep it.

        Raises:
            ValueError: An id is out of range.
        """
        return to_dataset(narrow.plan_prune(self._node, keep))

    def filter_by_range(self, lo: Any, hi: Any, by: Names | None = None) -> "Dataset":
        """Return a dataset of the rows whose keys lie in a range.

        If the dataset is partitioned on those columns by a `RangePartitioner`, only the partitions that overlap the
        range are read.

        Args:
            lo, hi: The lowest and the highest key to keep. None leaves that end of the range open.
            by: The key columns. The default is the dataset's ``keys``.

        Raises:
            ValueError: ``by`` is not given, and the dataset has no partitioner.
        """
        return to_dataset(narrow.plan_range_filter(self._node, lo, hi, by))

    def partition_by(
        self,
        partitioner: Partitioner | int,
        by: Names,
        *,
        sort_by: SortBy | None = None,
        types: Types = None,
        serializer: str | Serializer = "arrow",
    ) -> "Dataset":
        """Return a dataset in which each row is in the partition of its key.

        This needs a shuffle, unless an equal partitioner has already partitioned the same columns with the same types.

        Args:
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
            by: The names of the key columns.
            sort_by: The columns by which to sort each partition, as in `split`.
            types: The key's types in the other system, as in `Partitioner.assign`.
            serializer: How shuffled rows are stored outside memory: "arrow", "lz4", "zstd" or a `Serializer`.
        """
        return to_dataset(shuffles.plan_shuffle(self._node, partitioner, by, sort_by, types, serializer))

    def coalesce(self, n: int | Plan, shuffle: bool = False) -> "Dataset":
        """Return a dataset with fewer partitions, by merging whole partitions as Spark's ``RDD.coalesce`` does.

        There is no shuffle, so the earlier steps of the same stage also run in only that many tasks.

        Args:
            n: The maximum number of partitions, or a `Plan` that says which partitions to merge.
            shuffle: Whether to call `repartition` instead.

        Raises:
            ValueError: A plan does not cover exactly this dataset's partitions, or is given with ``shuffle=True``.
        """
        if not shuffle:
            return to_dataset(narrow.plan_coalesce(self._node, n))
        if isinstance(n, Plan):
            raise ValueError("a plan merges whole partitions, so it does not go with shuffle=True")
        return self.repartition(n)

    def repartition(self, n: int, *, serializer: str | Serializer = "arrow") -> "Dataset":
        """Return a dataset whose rows are shuffled round robin, as ``RDD.repartition`` does in Scala.

        Args:
            n: The number of partitions.
            serializer: How shuffled rows are stored outside memory: "arrow", "lz4", "zstd" or a `Serializer`.
        """
        return to_dataset(shuffles.plan_repartition(self._node, n, serializer))

    def sort_by_key(
        self,
        by: Names,
        n: int | None = None,
        ascending: bool = True,
        *,
        serializer: str | Serializer = "arrow",
        engine: Any = None,
    ) -> "Dataset":
        """Return a dataset that is sorted across all of its partitions.

        The sort is stable, and uses Spark SQL's ordering. The first action samples the keys to choose ranges of about
        equal size.

        Args:
            by: The names of the columns to sort by.
            n: The maximum number of partitions. The default is the current number.
            ascending: Whether to sort in ascending order.
            serializer: How shuffled rows are stored outside memory: "arrow", "lz4", "zstd" or a `Serializer`.
            engine: A ``dask.distributed.Client`` that takes the sample if the partitioner or the number of partitions
                is needed before any action. By default this process's threads take it.
        """
        return to_dataset(shuffles.plan_sort(self._node, by, n, ascending, serializer, Job.of(engine).sample))

    def combine_by_key(
        self,
        by: Names,
        aggregator: Any,
        partitioner: Partitioner | int | None = None,
        *,
        map_side_combine: bool = True,
        serializer: str | Serializer = "arrow",
    ) -> "Dataset":
        """Group the rows by key and aggregate them, and return a dataset with one row for each key.

        Args:
            by: The names of the key columns.
            aggregator: The aggregations, such as ``{"amount": "sum"}``. `Shuffle` lists the forms and the functions.
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`. By default, a dataset
                that is already partitioned by some or all of the keys keeps its partitioner and needs no shuffle. Any
                other gets a `SqlHashPartitioner`.
            map_side_combine: Whether to aggregate partially before the shuffle, which moves fewer rows when keys
                repeat.
            serializer: How shuffled rows are stored outside memory: "arrow", "lz4", "zstd" or a `Serializer`.

        Raises:
            SumOverflowError: During an action, a sum or a mean does not fit its result type.
        """
        return to_dataset(
            shuffles.plan_aggregation(self._node, by, aggregator, partitioner, map_side_combine, serializer)
        )

    def join(
        self,
        other: "Dataset | OpenTable",
        by: Names,
        partitioner: Partitioner | int | None = None,
        *,
        how: JoinType = "inner",
        right_by: Names | None = None,
        suffix: str = "_right",
    ) -> "Dataset":
        """Return the equi-join of this dataset with another.

        Keys match as in Spark SQL: null matches nothing, NaN matches NaN, and -0.0 matches 0.0. Keys of different types
        are widened to a common type without loss. A side is shuffled only if it is not already partitioned by
        ``partitioner``.

        Args:
            other: The right side, which is a `Dataset` or an open `Table`.
            by: The names of the left side's key columns.
            partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`. By default the join
                reuses the partitioner of the side with more partitions where it can, even one that covers only some of
                the keys.
            how: "inner", "left", "right" or "full". "semi" and "anti" keep the left rows that have a match, or that
                have none.
            right_by: The names of the right side's key columns. The default is ``by``.
            suffix: The text that is appended to a right column's name if the left side has a column of that name.

        Raises:
            ValueError: A column is unknown, the sides have different numbers of keys, or the partitioner could separate
                float keys that match.
            TypeError: Two key columns have no common type.
        """
        return to_dataset(
            plan_join(self._node, _unwrap_dataset(other), by, right_by or by, partitioner, how, suffix)
        )

    def zip_partitions(
        self,
        right: "Dataset | OpenTable",
        f: Callable[..., Any],
        by: Names,
        right_by: Names | None = None,
        *,
        sort_by: Names | None = None,
        right_sort_by: Names | None = None,
        schema: pa.Schema | None = None,
        partitioner: Partitioner | int | None = None,
    ) -> "Dataset":
        """Return the results of a function on each pair of partitions that hold the same keys.

        This is like Spark's ``zipPartitions``, but the sides are first co-partitioned as for `join`. Rows with null
        keys are included.

        Without ``sort_by``, the rows are neither sorted nor grouped by key. A side that needs no shuffle keeps its
        order, which for a table is its sort order. A shuffled side's rows come in the order of their source partitions.

        Args:
            right: The right side, which is a `Dataset` or an open `Table`.
            f: A function that takes the left and the right partition, each as a ``pyarrow.RecordBatchReader`` that may
                be empty. It returns or yields batches, tables or DataFrames.
            by: The names of the left side's key columns.
            right_by: The names of the right side's key columns. The default is ``by``. Keys of different types are
                widened before ``f`` sees them.
            sort_by: The columns by which to sort each left partition. The sort is stable and ascending, with nulls
                first. A table that is already in that order is not sorted again.
            right_sort_by: The same for the right side. The default is ``sort_by``.
            schema: The schema that the results are cast to. Without it, ``f`` is called once immediately, on empty
                batches, to find the schema.
            partitioner: As in `join`.

        Raises:
            ValueError: A column is unknown, or the sides have different numbers of keys.
            TypeError: Two key columns have no common type, or ``f`` is not a function.

        >>> orders = fp.Dataset.from_table({"shop": [1, 2, 1]})
        >>> refunds = fp.Dataset.from_table({"shop": [1]})
        >>> def count(left, right):
        ...     return {"orders": [sum(map(len, left))], "refunds": [sum(map(len, right))]}
        >>> orders.zip_partitions(refunds, count, "shop").collect().to_pylist()
        [{'orders': 3, 'refunds': 1}]
        """
        sides = resolve_sides(self._node, _unwrap_dataset(right), by, right_by or by)
        return to_dataset(plan_zip(*sides, f, schema, partitioner, sort_by, right_sort_by or sort_by))

    def stages(self) -> Stages:
        """Return a sequence with a `Stage` for each stage of the job, in running order. A notebook draws it as a graph."""
        return Stages(cut_stages(self._node))

    def explain(self) -> Explanation:
        """Return a string that lists each stage's operations and tasks, without reading any rows.

        A notebook draws it as a graph.
        """
        return Explanation.of(cut_stages(self._node))

    def partitions(
        self,
        engine: Any = None,
        *,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> list[pa.Table]:
        """Compute the dataset, and return a list with one pyarrow table for each partition.

        Args:
            engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
            memory_limit: The memory that the job may use, not counting the tables that it returns. Shuffles and sorts
                spill to disk to stay within it. The default is half of the machine's or the container's memory.
            spill_dir: The folder for rows that do not fit in memory. The default is the system's temporary folder.
            progress: True for a progress bar, or a function that takes a step's name and the fraction of it that is
                done.

        Raises:
            NotEnoughMemoryError: The cluster's workers have too little memory for the job.
            RerunMismatchError: A task that was retried on the cluster produced different rows.

        Warns:
            MemoryLimitWarning: A single task needs more than ``memory_limit``.
        """
        with Job.open(engine, memory_limit, spill_dir, progress) as job:
            return actions.collect_partitions(self._node, job)

    def collect(
        self,
        engine: Any = None,
        *,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> pa.Table:
        """Compute the dataset, and return all of its rows as one pyarrow table, in partition order.

        Args:
            engine, memory_limit, spill_dir, progress: As in `partitions`.
        """
        with Job.open(engine, memory_limit, spill_dir, progress) as job:
            return actions.collect_table(self._node, job)

    def count(self, engine: Any = None, **options: Unpack[JobOptions]) -> int:
        """Compute the dataset, and return its number of rows.

        Args:
            engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
            **options: ``memory_limit``, ``spill_dir`` and ``progress``, as in `partitions`.
        """
        with Job.open(engine, **options) as job:
            return actions.count_rows(self._node, job)

    def head(self, n: int = 10, engine: Any = None, **options: Unpack[JobOptions]) -> pa.Table:
        """Return the first rows as a pyarrow table, reading little more than those rows need.

        Args:
            n: The maximum number of rows to return.
            engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
            **options: ``memory_limit``, ``spill_dir`` and ``progress``, as in `partitions`.
        """
        with Job.open(engine, **options) as job:
            return actions.read_head(self._node, check_count(n, "n", low=0, high=2**63 - 1), job)

    def to_reader(
        self,
        *,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> pa.RecordBatchReader:
        """Return the rows as a ``pyarrow.RecordBatchReader``. This process's threads compute them as you read.

        Args:
            memory_limit, spill_dir, progress: As in `partitions`.
        """
        return actions.open_reader(self._node, Job.of(None, memory_limit, spill_dir), progress)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def write(
        self,
        path: PathLike,
        engine: Any = None,
        *,
        format: FormatName | None = None,
        mode: PlainMode = "error",
        compression: str | None = None,
        delta_encoding: bool = False,
        filesystem: Any = None,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> int:
        """Compute the dataset and write it to a folder, with one file for each partition, in one atomic commit.

        To write a bucketed table, pass the dataset to `write_buckets` instead.

        Args:
            path: The folder to write to.
            engine: A ``dask.distributed.Client`` to run on. By default the job runs on this process's threads.
            format: "parquet", "arrow", "csv" or "text". The default is the folder's extension, or else Parquet.
            mode: "error" refuses a folder that holds files. "append" and "overwrite" accept one that a dataset wrote.
            compression: A codec that the format supports. The default is Snappy for Parquet, and none for the others.
            delta_encoding: Whether integers may use Parquet's ``DELTA_BINARY_PACKED`` encoding, which some readers do
                not support.
            filesystem: The pyarrow or fsspec filesystem that holds ``path``. A local path or a URI needs none.
            memory_limit, spill_dir, progress: As in `partitions`.

        Returns:
            The number of rows written.

        Raises:
            FileExistsError: The folder holds files that ``mode`` does not allow the write to change.
            ValueError: The folder holds this dataset's source, or an append has different columns from its files.
            RecoveryError: An earlier write was interrupted, and cannot be recovered safely.
            TimeoutError: Another writer held the table's lock for too long.
            CommitUnknownError: The commit's outcome is unknown. After any other error, nothing has changed.
        """
        target = locate(path, filesystem)
        with Job.open(engine, memory_limit, spill_dir, progress) as job:
            sink = Sink.of(
                format or format_from_name(target.name) or DEFAULT_FORMAT,
                compression,
                row_group_bytes=job.budget.row_group_bytes,
                parquet=ParquetOptions(delta_encoding=delta_encoding),
                # The threads that no partition occupies encode the row groups of those that there are.
                threads=1 if job.client else max(job.budget.threads // max(self._node.max_partitions, 1), 1),
            )
            check_choice(mode, "mode", get_args(PlainMode))
            for source in self._node.inputs:
                source.check_apart_from(target)
            node, place = pushdown.add_footer_metadata(self._node), WriteTarget.find(target)
            if mode == "append" and (stored := read_stored_schema(place, sink.format)) is not None:
                node = narrow.match_stored_schema(node, stored)
            writer = PlainWriter(
                target=place,
                mode=mode,
                schema=node.schema,
                sink=sink,
                num_partitions=self._node.max_partitions,
            )
            scan = node.scan
            if job.client is None and isinstance(scan, FileScan) and _reads_whole_fragments(scan):
                files = writer.copy_partitions(
                    [group.fragments for group in scan.groups], job.budget, job.progress
                )
                if files is not None:
                    return sum(file.num_rows for file in files)
            if sink.file_format.takes_passthrough:
                node = pushdown.use_passthrough_types(node)
                writer = replace(writer, schema=node.schema)
            return sum(file.num_rows for file in write_plan(node, writer, job))

    def __fastpart_source__(self, budget: Budget | None = None) -> PlanSource:
        return PlanSource(
            schema=pushdown.add_footer_metadata(self._node).schema,
            inferred_types=self._node.inferred_types,
            node=self._node,
            budget=budget or Budget.of(None),
        )

    def __repr__(self) -> str:
        return f"<Dataset {describe_schema(self.schema)} in {self._node.describe_count('partition')}>"


def _reads_whole_fragments(scan: FileScan) -> bool:
    """Tell whether a scan yields every row and column of its fragments, with no bucket to check or order to merge."""
    has_filters = any(group.filters for group in scan.groups)
    return scan.columns is None and scan.bucket_spec is None and not has_filters


# A node has one Dataset for as long as anyone holds it, so that a dependency's parent is the very one that the caller has.
_datasets: WeakValueDictionary[Node, Dataset] = WeakValueDictionary()


def to_dataset(node: Node) -> Dataset:
    return _datasets.setdefault(node, Dataset(node))


def files_read_by(source: Any) -> list[Files]:
    """Return the files behind a Dataset, or behind the Datasets in a list."""
    parts = source if isinstance(source, list | tuple) else [source]
    return [files for part in parts if isinstance(part, Dataset) for files in part._node.inputs]


def _unwrap_dataset(other: object) -> Node:
    if isinstance(other, OpenTable):
        other = other.dataset()
    if not isinstance(other, Dataset):
        raise TypeError(
            f"expected a Dataset or an open fp.Table, got {type(other).__name__}; make one with Dataset.from_table"
        )
    return other._node
