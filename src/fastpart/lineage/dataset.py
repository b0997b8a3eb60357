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
    """Start from `from_table` or `read`. Each step checks its arguments and returns a new dataset; actions run them.

    A step raises `ValueError` for an unknown column, `TypeError` for a type that it cannot take, and
    `AmbiguousKeyError` for a key of text that reads as numbers or dates. An action raises what its task raised.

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
        """Hold rows in memory, in even slices.

        Args:
            table: A table, batch, frame, dict or stream, a list of those, a Polars LazyFrame, a pyarrow dataset or an
                open `Table`.
            num_partitions: By default one for each 250,000 rows, up to 200.
            types: Casts columns by name, without loss or not at all.
            hosts, sizes: One entry a partition, in the forms that `coalesce` and `balance` take.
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
        """Read files. Each is a partition, in the order of their names, and a large Parquet file is several.

        A folder with a manifest is read as `Table.dataset` is, unless its partitions or its key's types are stated.

        Args:
            path: A file, a folder, a glob or a list of those; or a PyIceberg table or an open `Table`.
            num_partitions: Packs files and row groups into at most that many instead.
            format: "parquet", "arrow", "csv", "json" (JSON Lines) or "text"; by default what the names or first bytes say.
            types: Casts columns by name, without loss or not at all.
            infer_types: Whether to infer the types of other CSV columns, which else stay text.
            csv, csv_options: `CsvOptions`, whole or by member.
            filesystem: The pyarrow or fsspec filesystem that holds ``path``.
            hosts, sizes: One entry a partition. Files then stay whole.

        Raises:
            FileNotFoundError: There is no such file.
            ValueError: A file cannot be read, or the files do not agree.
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
        return self._node.schema

    @property
    def num_partitions(self) -> int:
        """After `sort_by_key`, asking takes the sort's sample if no action has yet."""
        return self._node.num_partitions

    @property
    def partitioner(self) -> Partitioner | None:
        """What placed the rows, if they are known to be where it puts their `keys`."""
        return resolve_partitioner(self._node.placement.rule) if self._node.placement else None

    @property
    def keys(self) -> list[str] | None:
        """The columns that `partitioner` placed."""
        return list(self._node.placement.keys) if self._node.placement else None

    @property
    def hosts(self) -> Hosts | None:
        """Each partition's preferred hosts, if its source stated any."""
        return self._node.hosts

    @property
    def sizes(self) -> NDArray[Any] | None:
        """Each partition's bytes at its source, or the sizes stated there; None after a shuffle."""
        return self._node.sizes

    @property
    def dependencies(self) -> list[Dependency]:
        """One for each parent."""
        return list(self._dependencies)

    @cached_property
    def _dependencies(self) -> list[Dependency]:
        return [link.with_parent(to_dataset(link.parent)) for link in self._node.dependencies]

    def filter(self, expr: pc.Expression) -> "Dataset":
        """Keep the rows for which the pyarrow expression ``expr`` is true. Files that can hold none are skipped."""
        return to_dataset(narrow.plan_filter(self._node, expr))

    def with_columns(self, /, **columns: pc.Expression) -> "Dataset":
        """Add columns, or replace those of the same names. Each is a pyarrow expression of the present ones."""
        return to_dataset(narrow.plan_with_columns(self._node, columns)) if columns else self

    def select(self, columns: Names) -> "Dataset":
        """Keep ``columns``, in that order. Where no step needs the others, they are not read."""
        return to_dataset(narrow.plan_select(self._node, columns))

    def map_partitions(
        self,
        f: Callable[..., Any],
        schema: pa.Schema | None = None,
        *,
        with_index: bool = False,
        preserves_partitioning: bool = False,
    ) -> "Dataset":
        """Replace each partition by what a function makes of it.

        Args:
            f: Takes a ``pyarrow.RecordBatchReader``, and returns or yields batches, tables or frames.
            schema: What they are cast to. Without it, ``f`` is called once now, on one batch of no rows.
            with_index: Whether ``f`` takes the partition's id first.
            preserves_partitioning: A promise that ``f`` changes no key.
        """
        return to_dataset(
            narrow.plan_map_partitions(self._node, f, schema, with_index, preserves_partitioning)
        )

    def union(self, *others: "Dataset | OpenTable") -> "Dataset":
        """Put the partitions end to end; if all are placed alike, join those of equal id and keep the partitioner."""
        return to_dataset(plan_union(list(map(_unwrap_dataset, (self, *others)))))

    def prune(self, keep: Callable[[int], object] | Iterable[int]) -> "Dataset":
        """Keep the partitions whose id passes ``keep``, or is in it. The others are never read."""
        return to_dataset(narrow.plan_prune(self._node, keep))

    def filter_by_range(self, lo: Any, hi: Any, by: Names | None = None) -> "Dataset":
        """Keep the keys from ``lo`` to ``hi``, both included; None leaves an end open. ``by`` defaults to `keys`.

        If a `RangePartitioner` placed those columns, only the partitions that can hold such keys are read.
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
        """Move each row to the partition of its key. The arguments are those of `Shuffle`.

        Nothing moves if an equal partitioner has placed the same columns, of the same types.
        """
        return to_dataset(shuffles.plan_shuffle(self._node, partitioner, by, sort_by, types, serializer))

    def coalesce(self, n: int | Plan, shuffle: bool = False) -> "Dataset":
        """Merge partitions into at most ``n`` as Spark does, by their hosts; or into the groups of a plan.

        The steps before it then run in only that many tasks. ``shuffle`` makes it `repartition`.
        """
        if not shuffle:
            return to_dataset(narrow.plan_coalesce(self._node, n))
        if isinstance(n, Plan):
            raise ValueError("a plan merges whole partitions, so it does not go with shuffle=True")
        return self.repartition(n)

    def repartition(self, n: int, *, serializer: str | Serializer = "arrow") -> "Dataset":
        """Deal the rows round robin into ``n`` partitions, as ``RDD.repartition`` does in Scala."""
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
        """Sort all rows, stably and in Spark SQL's order, into even ranges. The first action samples their bounds.

        Args:
            by, ascending: The key columns, and their direction.
            n: The most partitions; by default as many as now.
            serializer: As in `Shuffle`.
            engine: Takes the sample, if the number of partitions or the partitioner is needed before an action.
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
        """Leave one row for each key. The arguments are those of `Shuffle`.

        ``partitioner`` defaults to the one that placed these keys or some of them, with no shuffle, or else to a
        `SqlHashPartitioner`.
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
        """Join on equal keys as Spark SQL does: null matches nothing, NaN matches NaN, and -0.0 matches 0.0.

        Args:
            other: The right side: a Dataset or an open `Table`.
            by, right_by: The keys; the right's have the same names by default. Unlike types are widened without loss.
            partitioner: Only a side that it has not placed is shuffled. By default it is the wider of the sides' own,
                which may have placed only some of the keys.
            how: "inner", "left", "right" or "full"; or "semi" or "anti", for the left's rows that have a match or none.
            suffix: Added to the right's names that clash.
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
        """Call a function on each pair of partitions that hold the same keys, as Spark's ``zipPartitions`` does.

        The sides are partitioned as for `join`, so only a side that needs it is shuffled. Null keys meet too.

        Without ``sort_by``, rows are not sorted or grouped by key. A side that is not shuffled keeps its order, which
        for a table is its sort order. A shuffled side's rows come in the order of their source partitions.

        Args:
            right: A Dataset or an open `Table`.
            f: Takes the left's and the right's ``pyarrow.RecordBatchReader``, either of which may have no rows. It
                returns or yields batches, tables or frames.
            by, right_by: The keys; the right's have the same names by default. Unlike types reach ``f`` widened.
            sort_by, right_sort_by: Columns by which each stream ascends, stably and with nulls first; the right's have
                the same names by default. A table that is in that order is not sorted again.
            schema: What the results are cast to. Without it, ``f`` is called once now, on batches of no rows.
            partitioner: As in `join`.

        Raises:
            ValueError: A column is unknown, or the sides have different numbers of keys.
            TypeError: Two keys have no common type, or ``f`` is not a function.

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
        """Return the stages in running order."""
        return Stages(cut_stages(self._node))

    def explain(self) -> Explanation:
        """Return each stage's operations and tasks as text, which a notebook shows as a graph. It reads no rows."""
        return Explanation.of(cut_stages(self._node))

    def partitions(
        self,
        engine: Any = None,
        *,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> list[pa.Table]:
        """Return one table for each partition.

        Args:
            engine: None for threads, or a ``dask.distributed.Client``.
            memory_limit, spill_dir: Shuffles and sorts spill to the folder when together they pass the limit.
            progress: True for a bar in a terminal or a notebook; or a function of a step's name and the share of it
                that is done.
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
        """Return `partitions` as one table."""
        with Job.open(engine, memory_limit, spill_dir, progress) as job:
            return actions.collect_table(self._node, job)

    def count(self, engine: Any = None, **options: Unpack[JobOptions]) -> int:
        """Return the number of rows. The options are those of `partitions`."""
        with Job.open(engine, **options) as job:
            return actions.count_rows(self._node, job)

    def head(self, n: int = 10, engine: Any = None, **options: Unpack[JobOptions]) -> pa.Table:
        """Return the first ``n`` rows, and read little more. The options are those of `partitions`."""
        with Job.open(engine, **options) as job:
            return actions.read_head(self._node, check_count(n, "n", low=0, high=2**63 - 1), job)

    def to_reader(
        self,
        *,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
        progress: ProgressOption = None,
    ) -> pa.RecordBatchReader:
        """Return a stream of the rows, which threads compute as it is read. The options are those of `partitions`."""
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
        """Write a folder with one file for each partition, whole or not at all, and return the number of rows.

        Args:
            path, filesystem: The folder, and the pyarrow or fsspec filesystem that holds it.
            format: "parquet", "arrow", "csv" or "text"; by default the folder's extension, or else Parquet.
            mode: "error", or "append" or "overwrite" for a folder that a dataset wrote.
            compression: A codec of the format. The default is Snappy for Parquet, and else none.
            delta_encoding: Whether Parquet may store integers as ``DELTA_BINARY_PACKED``, which some readers fail on.
            engine, memory_limit, spill_dir, progress: As in `partitions`.

        Raises:
            FileExistsError: The folder holds files that ``mode`` may not touch.
            ValueError: It holds other columns, or this dataset's source.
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
