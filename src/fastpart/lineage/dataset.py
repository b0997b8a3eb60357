"""`Dataset`: a lazy table in partitions, which knows how each comes from its parents'."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.threads import get_num_threads
from fastpart._sizes import format_count
from fastpart.grouping import Plan, coalesce
from fastpart.io import CsvOptions, PathLike, Source, open_source
from fastpart.lineage import building, sources, steps
from fastpart.lineage.dependencies import (
    CoalesceDependency,
    Dependency,
    PruneDependency,
    ShuffleDependency,
    key_names,
)
from fastpart.lineage.engine import SpillDir
from fastpart.lineage.exchange import local_exchange
from fastpart.lineage.explain import Explanation, Stages
from fastpart.lineage.jobs import check_engine, run_partitions, sample_now
from fastpart.lineage.output import write_folder
from fastpart.lineage.placement import PendingRanges, Placement, settled
from fastpart.lineage.stages import counted, cut_stages
from fastpart.partitioners import Partitioner, PartitionIdPassthrough, RangePartitioner
from fastpart.shuffle.ordering import SortBy
from fastpart.shuffle.routing import MAX_PARTS

Names = str | Sequence[str]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Start from `from_table` or `read`. Each step checks its arguments and returns a new dataset; actions run them.

    >>> sales = fp.Dataset.from_table(pa.table({"shop": [1, 2, 3, 1], "amount": [5, 6, 7, 8]}), 2)
    >>> totals = sales.combine_by_key("shop", {"amount": "sum"}, fp.HashPartitioner(2))
    >>> [part.to_pydict() for part in totals.partitions()]
    [{'shop': [2], 'amount': [6]}, {'shop': [1, 3], 'amount': [13, 7]}]
    """

    schema: pa.Schema
    _label: str
    _count: int | PendingRanges
    _dependencies: tuple[Dependency, ...] = ()
    _step: steps.Step | None = None  # None passes on the parents' rows, end to end.
    _placement: Placement | None = None
    _parts: sources.Parts | None = None  # For a source.
    _origins: tuple[sources.Origin, ...] = ()
    hosts: sources.Hosts | None = None
    """Each partition's preferred hosts, if its source stated any."""
    sizes: NDArray[Any] | None = None
    """Each partition's bytes at its source, or the sizes stated there; None after a shuffle."""

    def __post_init__(self) -> None:
        if self.sizes is not None:
            self.sizes.flags.writeable = False

    @classmethod
    def from_table(
        cls, table: Any, num_partitions: int | None = None, *, hosts: Any = None, sizes: Any = None
    ) -> "Dataset":
        """Cut a pyarrow table or stream, or a pandas or Polars frame, into even slices: by default one a thread.

        ``hosts`` and ``sizes`` have one entry a partition, in the forms that `coalesce` and `balance` take.
        """
        count = get_num_threads() if num_partitions is None else num_partitions
        count = check_count(count, "num_partitions", high=MAX_PARTS)
        items = list(table) if steps.is_sequence(table) else [table]
        rows = pa.concat_tables(steps.as_tables(items))
        parts, origins = sources.TableParts(rows, count), sources.frame_origins(items, rows.schema)
        return cls._source(rows.schema, "from_table", parts, origins, hosts, sizes)

    @classmethod
    def read(
        cls,
        path: PathLike | Iterable[PathLike] | Source,
        num_partitions: int | None = None,
        *,
        format: str | None = None,
        types: Mapping[str, Any] | None = None,
        infer_types: bool = False,
        delimiter: str | None = None,
        encoding: str = "utf-8",
        skip_rows: int = 0,
        filesystem: Any = None,
        hosts: Any = None,
        sizes: Any = None,
    ) -> "Dataset":
        """Read Parquet, Arrow IPC, CSV or lines of text, from a file, a folder, a glob or a list of those.

        Each file is a partition, in the order of their names, and a large Parquet file is several, unless ``hosts`` or
        ``sizes`` describes the files. ``num_partitions`` packs files and row groups into at most that many instead.
        CSV columns are text, but for those in ``types`` or with ``infer_types``.
        """
        if isinstance(path, Source):
            source = path
        else:
            csv = CsvOptions(delimiter, encoding, skip_rows)
            source = sources.with_null_for_empty(
                open_source(
                    path, format=format, filesystem=filesystem, csv=csv, types=types, infer_types=infer_types
                )
            )
        parts = sources.FileParts.of(source, num_partitions, hosts is not None or sizes is not None)
        label = f"read({format_count(len(source.files), f'{source.format} file')})"
        return cls._source(source.schema, label, parts, [source], hosts, sizes)

    @classmethod
    def _source(
        cls, schema: pa.Schema, label: str, parts: Any, origins: list[sources.Origin], hosts: Any, sizes: Any
    ) -> "Dataset":
        sizes = sources.stated_sizes(sizes, parts.sizes)
        hosts = sources.read_hosts(hosts, len(sizes))
        return cls(schema, label, len(sizes), _parts=parts, _origins=tuple(origins), hosts=hosts, sizes=sizes)

    @property
    def num_partitions(self) -> int:
        """After `sort_by_key`, asking takes the sort's sample if no action has yet."""
        return self._count if isinstance(self._count, int) else settled(self._count).num_partitions

    @property
    def partitioner(self) -> Partitioner | None:
        """What placed the rows, if they are known to be where it puts their `keys`."""
        return None if self._placement is None else settled(self._placement.rule)

    @property
    def keys(self) -> list[str] | None:
        """The columns that `partitioner` placed."""
        return None if self._placement is None else list(self._placement.keys)

    @property
    def dependencies(self) -> list[Dependency]:
        return list(self._dependencies)

    def filter(self, expr: pc.Expression) -> "Dataset":
        """Keep the rows for which a pyarrow expression is true."""
        step = steps.Filter(expr, self.schema)
        text = str(expr)
        return building.narrow(self, f"filter{text}" if text[0] == "(" else f"filter({text})", step)

    def select(self, columns: Names) -> "Dataset":
        """Keep some columns. Straight after `read`, the others are not read."""
        names = list(key_names(self.schema, columns))
        schema = pa.schema([self.schema.field(name) for name in names])
        if isinstance(self._parts, sources.FileParts):
            return replace(self, schema=schema, _parts=replace(self._parts, columns=names))
        return building.narrow(self, f"select({', '.join(names)})", steps.Select(names), schema)

    def map_partitions(
        self,
        f: Callable[..., Any],
        schema: pa.Schema | None = None,
        *,
        with_index: bool = False,
        preserves_partitioning: bool = False,
    ) -> "Dataset":
        """Replace each partition by ``f(batches)``, or by ``f(partition_id, batches)`` with ``with_index``.

        ``batches`` is a ``pyarrow.RecordBatchReader``. ``f`` returns or yields batches, tables or frames. Without
        ``schema``, it is called once now, on one batch of no rows, to learn their columns.
        ``preserves_partitioning`` is a promise that it changes no key.
        """
        step = steps.MapPartitions(f, self.schema, schema, with_index)
        label = f"map_partitions({getattr(f, '__name__', type(f).__name__)})"
        mapped = building.narrow(self, label, step, step.schema)
        return mapped if preserves_partitioning else replace(mapped, _placement=None)

    def union(self, *others: "Dataset") -> "Dataset":
        """Put the partitions end to end; if all are placed alike, join those of equal id and keep the partitioner."""
        return building.union([self, *map(_checked, others)])

    def prune(self, keep: Callable[[int], object] | Iterable[int]) -> "Dataset":
        """Keep the partitions whose id passes ``keep``, or is in it. The others are never read."""
        dependency = PruneDependency(self, keep)
        kept = dependency.kept
        hosts = self.hosts and tuple(self.hosts[at] for at in kept.tolist())
        sizes = None if self.sizes is None else self.sizes[kept]
        return building.child("prune", [dependency], self.schema, len(kept), hosts=hosts, sizes=sizes)

    def filter_by_range(self, lo: Any, hi: Any, by: Names | None = None) -> "Dataset":
        """Keep the keys from ``lo`` to ``hi``, both included; None leaves an end open. ``by`` defaults to `keys`.

        If a `RangePartitioner` placed those columns, only the partitions that can hold such keys are read.
        """
        if by is None and self._placement is None:
            raise ValueError("no partitioner has placed a key; name the columns, as in by=['id']")
        keys = key_names(self.schema, self.keys if by is None else by)  # type: ignore[arg-type]
        placed = self._placement if self.keys == list(keys) else None
        types, ranges = placed and placed.types, placed and settled(placed.rule)
        sources.check_keys_are_typed(self._origins, self.schema, keys, types)
        order = ranges.order if isinstance(ranges, RangePartitioner) else "sql"
        step, dataset = steps.RangeFilter(self.schema, keys, types, order, lo, hi), self
        if isinstance(ranges, RangePartitioner):
            outermost = (0, ranges.num_partitions - 1)[:: 1 if ranges.ascending else -1]
            ends = [
                last if end is None else ranges.get_partition(end)
                for end, last in zip((lo, hi), outermost, strict=True)
            ]
            dataset = self.prune(range(min(ends), max(ends) + 1))
        return building.narrow(dataset, f"filter_by_range({lo!r}, {hi!r})", step)

    def partition_by(
        self,
        partitioner: Partitioner,
        by: Names,
        *,
        sort_by: SortBy | None = None,
        types: Any = None,
        serializer: Any = "arrow",
    ) -> "Dataset":
        """Move each row to the partition of its key, and keep their order or sort them by ``sort_by``.

        Nothing moves if an equal partitioner has placed the same columns, of the same types.
        """
        wanted = building.placement(self, partitioner, by, types)
        if not wanted.agrees_with(self._placement):
            label = f"partition_by({partitioner!r}, {', '.join(wanted.keys)})"
            return building.shuffled(self, label, wanted, serializer=serializer, sort_by=sort_by)
        if sort_by is None:
            return self
        return building.narrow(
            self, "sort within partitions", steps.Within(local_exchange(self.schema, sort_by=sort_by))
        )

    def coalesce(self, n: int | Plan, shuffle: bool = False) -> "Dataset":
        """Merge partitions into at most ``n`` as Spark does, by their hosts; or into the groups of a plan.

        The steps before it then run in only that many tasks. ``shuffle`` makes it `repartition`.
        """
        if isinstance(n, Plan):
            if shuffle:
                raise ValueError("a plan merges whole partitions, so it does not go with shuffle=True")
            plan = n
        elif shuffle:
            return self.repartition(n)
        else:
            plan = coalesce(self.hosts or self.num_partitions, n)
        dependency = CoalesceDependency(self, plan)
        hosts = tuple(() if host is None else (host,) for host in plan.hosts)
        sizes = None if self.sizes is None or not len(plan) else plan.weigh(self.sizes).sizes
        label = f"coalesce({len(plan) if plan is n else n})"
        return building.child(
            label, [dependency], self.schema, len(plan), hosts=hosts if any(hosts) else None, sizes=sizes
        )

    def repartition(self, n: int, *, serializer: Any = "arrow") -> "Dataset":
        """Deal the rows round robin into ``n`` partitions, as ``RDD.repartition`` does in Scala."""
        ids = PartitionIdPassthrough(n)
        dependency = ShuffleDependency(self, ids, None, serializer)
        return building.child(f"repartition({n})", [dependency], self.schema, ids.num_partitions)

    def sort_by_key(
        self,
        by: Names,
        n: int | None = None,
        ascending: bool = True,
        *,
        serializer: Any = "arrow",
        engine: Any = None,
    ) -> "Dataset":
        """Sort all rows, stably and in Spark SQL's order, into ``n`` even ranges: fewer if there are fewer keys.

        The bounds come from a sample, which the first action takes. Where the number of partitions or the partitioner
        is needed sooner, it is taken then, on ``engine``.
        """
        n = check_count(
            self._most_partitions or 1 if n is None else n, "the number of partitions", high=MAX_PARTS
        )
        check_engine(engine)
        rule: Partitioner | PendingRanges = RangePartitioner([], ascending, "sql")
        if n > 1:
            rule = PendingRanges(self.select(by), n, ascending, partial(sample_now, engine=engine))
        wanted = building.placement(self, rule, by)
        ordering = "ascending" if ascending else "descending"
        label = f"sort_by_key({', '.join(wanted.keys)})"
        return building.shuffled(self, label, wanted, serializer=serializer, key_ordering=ordering)

    def combine_by_key(
        self,
        by: Names,
        aggregator: Any,
        partitioner: Partitioner | int | None = None,
        *,
        map_side_combine: bool = True,
        serializer: Any = "arrow",
    ) -> "Dataset":
        """Leave one row for each key. ``aggregator`` is as in `Shuffle`: ``{"amount": "sum"}``, or an `Aggregator`.

        ``partitioner`` defaults to the one that placed these keys, with no shuffle, or else to a `SqlHashPartitioner`.
        """
        return building.combined(self, by, aggregator, partitioner, map_side_combine, serializer)

    def join(
        self,
        other: "Dataset",
        by: Names,
        partitioner: Partitioner | int | None = None,
        *,
        how: str = "inner",
        right_by: Names | None = None,
        suffix: str = "_right",
    ) -> "Dataset":
        """Join on equal keys as Spark SQL does: null matches nothing, NaN matches NaN, and -0.0 matches 0.0.

        ``how`` is "inner", "left", "right" or "full". Only a side that ``partitioner`` has not placed is shuffled; by
        default that is the wider of the sides' own. Keys of unlike types are widened without loss, or refused.
        """
        return building.joined(self, _checked(other), by, right_by or by, partitioner, how, suffix)

    def stages(self) -> Stages:
        """Return the stages in running order. Each has ``num_tasks``, ``operations``, ``kind`` and ``parents``."""
        return Stages(cut_stages(self))

    def explain(self) -> Explanation:
        """Return each stage's operations and tasks as text, which a notebook shows as a graph. It reads no rows."""
        return Explanation.of(cut_stages(self))

    def partitions(
        self, engine: Any = None, *, memory_limit: int | str | None = None, spill_dir: SpillDir = None
    ) -> list[pa.Table]:
        """Return one table for each partition. ``engine`` is None for threads, or a ``dask.distributed.Client``.

        Shuffles and sorts spill to ``spill_dir`` when together they pass ``memory_limit``.
        """
        slices = run_partitions(
            self, _read_all, engine=engine, memory_limit=memory_limit, spill_dir=spill_dir
        )
        return [each.rows for each in slices]

    def collect(
        self, engine: Any = None, *, memory_limit: int | str | None = None, spill_dir: SpillDir = None
    ) -> pa.Table:
        """Return `partitions` as one table."""
        tables = self.partitions(engine, memory_limit=memory_limit, spill_dir=spill_dir)
        return pa.concat_tables(tables) if tables else self.schema.empty_table()

    def write(
        self,
        path: PathLike,
        engine: Any = None,
        *,
        format: str | None = None,
        mode: str = "error",
        filesystem: Any = None,
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
    ) -> int:
        """Write a folder with one file for each partition, whole or not at all, and return the number of rows.

        ``format`` is "parquet", "arrow", "csv" or "text"; by default the folder's extension, or else Parquet. ``mode``
        may be "append" or "overwrite" for a folder that a dataset wrote.
        """
        running = {"engine": engine, "memory_limit": memory_limit, "spill_dir": spill_dir}
        return write_folder(self, path, format, mode, filesystem, **running)

    def __repr__(self) -> str:
        return f"<Dataset {steps.describe(self.schema)} in {counted(self, 'partition')}>"

    @property
    def _most_partitions(self) -> int:
        """As `num_partitions`, but it takes no sample, and is the same before and after one."""
        return self._count if isinstance(self._count, int) else self._count.n

    @property
    def _does_work(self) -> bool:
        return self._step is not None or isinstance(self._parts, sources.FileParts)


def _checked(other: object) -> Dataset:
    if not isinstance(other, Dataset):
        raise TypeError(f"expected a Dataset, got {type(other).__name__}; make one with Dataset.from_table")
    return other


def _read_all(partition: int, batches: pa.RecordBatchReader) -> sources.Slice:
    return sources.Slice(batches.read_all())
