"""`Shuffle`: a stream of batches in, partitions out, within a memory limit."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import (
    as_table,
    conform_to_schema,
    copy_table,
    drain_into_table,
    estimate_bytes,
    list_buffer_sharing_columns,
    merge_small_tables,
    slice_by_bytes,
)
from fastpart._arrow.take import RowIndices
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.threads import run_each, work_and_fetch
from fastpart.io.scan.inferred_types import check_keys, check_order
from fastpart.io.scan.opening import is_sequence, iter_sources
from fastpart.io.scan.source import InMemory
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, resolve_names
from fastpart.partitioners import Partitioner
from fastpart.shuffle.aggregate.combiner import Aggregations
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Ids, checked_ids, count_parts
from fastpart.shuffle.serializers import Serializer
from fastpart.shuffle.spec import ShuffleSpec
from fastpart.shuffle.spill.blocks import Block
from fastpart.shuffle.spill.disk import CLOSED, Disk
from fastpart.shuffle.spill.partitions import HeldPartitions, RoutedPartitions, SpilledPartitions
from fastpart.shuffle.spill.runs import RunReader
from fastpart.shuffle.spill.store import Stats, Store, Unrouted

# Unless they are to be combined, rows gain nothing from blocks larger than this.
_PLAIN_BLOCK_BYTES = 4 << 20
_FEW_CHUNKS, _RECENT_DICTIONARIES = 8, 64
# A block is routed as it comes, which frees its input, if each part then gets a slice that is worth keeping track of.
_SLICE_BYTES, _PARTS_PER_THREAD = 16 << 10, 2


class Shuffle:
    """Takes rows in any number of writes, and gives them back by partition; past ``memory_limit`` it spills.

    Within a partition, rows come by ``source`` and then as they were written, unless they are sorted. Any number of
    threads may write, and then read. A failure closes the shuffle. A pickle or a copy holds the settings and the
    schema, and no rows.

    Args:
        partitioner: A partitioner, or a count for a `SqlHashPartitioner`.
        by: The key columns. Without them, each write gives its own ids.
        schema: The input's schema; by default the first batch's.
        types: As in ``assign``. It decides only the placement.
        key_ordering: "ascending" or "descending", to sort each partition by the key.
        sort_by: Any columns of the output to sort by instead, as in `split`.
        aggregator: Such as ``{"amount": "sum"}``. It leaves one row for each key.
        map_side_combine: Whether to aggregate before rows are stored as well.
        serializer: "arrow", "lz4", "zstd", or a `Serializer`.
        memory_limit: Bytes, or a size such as "512MB"; by default half of the memory.
        spill_dir: Where rows past the limit go; by default the temporary folder.

    Raises:
        ValueError: Options contradict each other, or name a column that ``schema`` lacks.

    >>> sales = pa.table({"shop": [1, 2, 3, 1], "amount": [5, 6, 7, 8]})
    >>> with fp.Shuffle(fp.HashPartitioner(2), "shop", aggregator={"amount": "sum"}) as shuffle:
    ...     [part.to_pydict() for part in shuffle.write(sales)]
    [{'shop': [2], 'amount': [6]}, {'shop': [1, 3], 'amount': [13, 7]}]
    """

    def __init__(
        self,
        partitioner: Partitioner | int,
        by: Names | None = None,
        *,
        schema: pa.Schema | None = None,
        types: Types = None,
        key_ordering: str | None = None,
        sort_by: SortBy | None = None,
        aggregator: Aggregations | None = None,
        map_side_combine: bool = False,
        serializer: str | Serializer = "arrow",
        memory_limit: int | str | None = None,
        spill_dir: SpillDir = None,
    ) -> None:
        spec = ShuffleSpec(
            partitioner, by, types, key_ordering, sort_by, aggregator, map_side_combine, serializer
        )
        self._start(
            spec,
            None if schema is None else BoundSpec(spec, pa.schema(schema)),
            Budget.of(memory_limit, spill_dir),
        )

    @classmethod
    def of(
        cls, sides: BoundSpec, budget: Budget, *, read_by_threads: bool = False, is_trusting: bool = False
    ) -> Self:
        """Open a shuffle whose settings have been checked. If threads read each partition once, they finish it too.

        If it ``is_trusting``, no writer fills a batch's memory again.
        """
        shuffle = cls.__new__(cls)
        shuffle._start(sides.spec, sides, budget)
        shuffle._is_trusting = is_trusting
        shuffle._routes_blocks = (
            read_by_threads
            and sides.combiner is None
            and shuffle._num_parts >= _PARTS_PER_THREAD * budget.threads
        )
        return shuffle

    def _start(self, spec: ShuffleSpec, sides: BoundSpec | None, budget: Budget) -> None:
        self._spec, self._sides = spec, sides
        self.serializer, self.memory_limit = spec.serializer, budget.limit
        self._num_parts = count_parts(spec.partitioner)
        self._share_out(budget.for_columns(len(sides.block_schema) if sides else 1))
        self._partitions: HeldPartitions | RoutedPartitions | SpilledPartitions | None = None
        self._finished = self._closed = self._routes_blocks = self._is_trusting = False
        self._failure: BaseException | None = None
        self._dictionaries: deque[pa.Array] = deque(maxlen=_RECENT_DICTIONARIES)
        self._writers = 0
        self._lock = threading.Lock()

    def _share_out(self, budget: Budget) -> None:
        self._budget, self._disk = budget, Disk(budget.spill_dir, self.serializer, budget.segment)
        self._store = Store(self._num_parts, budget, self._disk)

    @property
    def schema(self) -> pa.Schema | None:
        """The schema of the partitions, once that of the input is known."""
        return self._sides and self._sides.schema

    @property
    def block_schema(self) -> pa.Schema | None:
        """The schema of what `map_side` returns and `write_block` takes."""
        return self._sides and self._sides.block_schema

    @property
    def stats(self) -> Stats:
        """The rows written, the rows and bytes shuffled and spilled, and the number of spills."""
        return self._store.stats

    @property
    def sizes(self) -> RowIndices:
        """How many rows were shuffled to each partition, before it was aggregated. Asking ends the writing."""
        return self.finish()._store.sizes.copy()

    def write(self, data: Any, *, source: int = 0, ids: Any = None) -> Self:
        """Copy rows in, and return the shuffle.

        Args:
            data: A table, batch, frame, dict or stream, an iterable of those, a Polars LazyFrame or a pyarrow dataset.
            source: The writer's number. Threads that write at once should each give their own.
            ids: Overrides the partitioner: one partition for all rows or, for a single table, one for each row.

        Raises:
            TypeError, ValueError: The columns differ from earlier ones, or a key is refused.
            OSError: Rows cannot be spilled.
        """
        with self._writing(source):
            rows_before = 0
            tables = self._tables(data, hasattr(ids, "__len__"))
            blocks = zip(tables, repeat(False)) if isinstance(data, pa.Table) else self._gathered(tables)

            def add(block: tuple[pa.Table, bool]) -> None:
                nonlocal rows_before
                table, owned = block
                sides = self._bind(table.schema)
                self._add(table, self._checked(ids, table), source, sides.map, owned, rows_before)
                rows_before += table.num_rows

            held = list(islice(blocks, 1))
            while held:
                if self._is_trusting and self._routes_blocks:  # A spare thread may then read on.
                    work_and_fetch(add, held, blocks)
                else:
                    add(held.pop())
                    held += islice(blocks, 1)
        return self

    def map_side(self, data: Any, ids: Any = None) -> tuple[pa.Table, Ids]:
        """Return the block that `write` would store for a table, and each of its rows' partition. Nothing is kept."""
        if not (tables := list(self._tables(data, False))):
            raise ValueError("map_side needs a table")
        table = drain_into_table(tables)
        return self._bind(table.schema).map(table, self._checked(ids, table))

    def write_block(self, block: pa.Table | pa.RecordBatch, ids: Any, *, source: int = 0) -> Self:
        """Add rows that `map_side` made, perhaps in another process, with one partition for all or for each."""
        with self._writing(source):
            if self._sides is None:
                raise ValueError("write_block needs the schema of the input; pass it to Shuffle as schema=")
            table = conform_to_schema(as_table(block), self._sides.block_schema)
            self._add(
                table,
                checked_ids(ids, table.num_rows, self._num_parts, self._has_unplaced),
                source,
                None,
                False,
                0,
            )
        return self

    def finish(self) -> Self:
        """End the writing, as the first read would. Rows that were not spilled are put in order now."""
        with self._lock:
            self._check_open()
            if self._writers:
                raise ValueError("the shuffle cannot be read while a write is under way")
            if not self._finished and self._sides:
                with self._closing_on_failure():
                    rows = self._store.seal(self._sides.reduce_row_bytes)
                    if isinstance(rows, RunReader):
                        self._partitions = SpilledPartitions(rows, self._sides, self._disk, self._budget)
                    elif isinstance(rows, list):
                        self._partitions = RoutedPartitions(rows, self._sides)
                    elif rows is not None:
                        self._partitions = HeldPartitions(*self._sides.reduce(*rows))
            self._finished = True
        return self

    def read(self, partition: int) -> pa.RecordBatchReader:
        """Return a stream of one partition. After a spill, reading them in rising order is quickest."""
        rows = self._get(partition)
        if isinstance(rows, pa.Table):
            return rows.to_reader()
        return pa.RecordBatchReader.from_batches(self.schema, self._batches(rows))

    def __getitem__(self, partition: int) -> pa.Table:
        rows = self._get(partition)
        return rows if isinstance(rows, pa.Table) else pa.Table.from_batches(self._batches(rows), self.schema)

    def __len__(self) -> int:
        return self._num_parts

    def __iter__(self) -> Iterator[pa.Table]:
        for partition in range(len(self)):
            held = self._partitions  # Most of a small partition's time would go to checks.
            yield held.get(partition) if isinstance(held, HeldPartitions) else self[partition]

    def close(self) -> None:
        """Free the rows and remove the temporary files. Tables that were read stay valid."""
        self._closed, self._partitions = True, None
        self._dictionaries.clear()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        schema = self._sides and self._sides.input_schema
        limit = self._budget.limit if self._budget.is_stated else None
        return partial(
            Shuffle, schema=schema, memory_limit=limit, spill_dir=self._budget.spill_dir, **vars(self._spec)
        ), ()

    def __repr__(self) -> str:
        return f"<Shuffle by {self._spec.partitioner!r}: {self.stats.rows_in} rows in>"

    @property
    def _has_unplaced(self) -> bool:
        return self._spec.partitioner.unplaced is not None

    def _checked(self, ids: Any, table: pa.Table) -> Ids | None:
        return None if ids is None else checked_ids(ids, table.num_rows, self._num_parts, self._has_unplaced)

    def _bind(self, schema: pa.Schema) -> BoundSpec:
        if self._sides is None:
            with self._lock:
                self._check_open()
                if self._sides is None:
                    sides = BoundSpec(self._spec, schema)
                    if (budget := self._budget.for_columns(len(sides.block_schema))) is not self._budget:
                        self._share_out(budget)
                    self._sides = sides
        return self._sides

    def _tables(self, data: Any, is_one: bool) -> Iterator[pa.Table]:
        spec = self._spec
        for source in iter_sources(data, spec.by):
            if is_one and (is_sequence(data) or not isinstance(source, InMemory)):
                raise TypeError("an array of ids goes with one table or batch, not with a stream")
            sides = self._bind(source.schema)
            if source.inferred_types:
                check_order(source, sides.ordered_inputs)
            if source.inferred_types and spec.by:
                check_keys(source, resolve_names(source.schema.names, spec.by), spec.types, spec.partitioner)
            for table in source.tables():
                self._check_open()
                yield conform_to_schema(table, sides.input_schema)

    def _gathered(self, tables: Iterable[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
        """Join small tables, as copies, since a stream may fill the same memory again. Say which are such copies."""
        most = (
            self._budget.block if self._spec.map_side_combine else min(self._budget.block, _PLAIN_BLOCK_BYTES)
        )
        if self._is_trusting and self._routes_blocks:
            yield from zip(merge_small_tables(tables, self._budget.block), repeat(False))
            return
        kept = 0  # The rows of copies that are yet to be passed on.

        def keep(part: pa.Table) -> pa.Table:
            nonlocal kept
            kept += len(part)
            return copy_table(part, self._dictionaries)

        for table in merge_small_tables(tables, most, keep=keep):
            owned, kept = kept > 0 and all(each.num_chunks <= _FEW_CHUNKS for each in table.columns[:1]), 0
            yield table, owned

    def _add(
        self,
        table: pa.Table,
        ids: Ids | None,
        source: int,
        map_side: Callable[[pa.Table, Ids | None, int], tuple[pa.Table, Ids]] | None,
        owned: bool,
        rows_before: int,
    ) -> None:
        """Store a table in blocks, of which the threads prepare one each at a time."""
        combining = map_side is not None and self._spec.map_side_combine
        row_bytes = self._bind(table.schema).map_row_bytes if combining else 0
        # Combined blocks should be large, but not so large that one thread gets all the work.
        share = (estimate_bytes(table) + table.num_rows * row_bytes) * 5 // (4 * self._budget.threads)
        routes = (
            self._routes_blocks
            and not self._store.has_spilled
            and estimate_bytes(table) >= _SLICE_BYTES * self._num_parts
        )
        limit = self._budget.block
        limit = limit if routes or owned else min(limit, max(share, _PLAIN_BLOCK_BYTES))
        # Routing is itself a copy, but for the text and the dictionaries that rows point to.
        is_moved_out = routes and (self._is_trusting or not list_buffer_sharing_columns(table.schema))

        def slices() -> Iterator[slice]:
            start = 0
            for piece, _ in slice_by_bytes(table, limit, row_bytes):
                yield slice(start, start := start + piece.num_rows)

        def prepare(rows: slice) -> Block | Unrouted:
            block = table[rows]
            own_ids: Any = None if ids is None else ids[rows]
            if not (owned or combining or is_moved_out):
                block = copy_table(block, self._dictionaries)
            if map_side is not None:
                block, own_ids = map_side(block, own_ids, rows_before + rows.start)
            if routes:
                return Block.of(block, own_ids, self._num_parts)
            return Unrouted(copy_table(block, self._dictionaries) if combining else block, own_ids)

        pending = slices()
        while wave := list(islice(pending, self._budget.threads)):
            for rows, block in zip(wave, run_each(prepare, wave), strict=True):
                self._store.add(block, source, rows.stop - rows.start)

    def _get(self, partition: int) -> pa.Table | Iterator[pa.Table]:
        try:
            partition = range(len(self))[check_count(partition, "a partition", low=-(2**63), high=2**63)]
        except IndexError:
            raise IndexError(f"there is no partition {partition}; they are 0..{len(self) - 1}") from None
        partitions = self.finish()._partitions
        self._check_open()
        if partitions is None or not self._store.sizes[partition]:
            return pa.Table.from_batches([], self.schema or pa.schema([]))
        with self._closing_on_failure():
            return partitions.get(partition)

    def _batches(self, tables: Iterator[pa.Table]) -> Iterator[pa.RecordBatch]:
        with self._closing_on_failure():
            for table in tables:
                yield from table.to_batches()

    def _check_open(self) -> None:
        if self._closed:
            raise self._failure or ValueError(CLOSED)

    @contextmanager
    def _writing(self, source: int) -> Iterator[None]:
        check_count(source, "source", low=0)
        with self._lock:
            self._check_open()
            if self._finished:
                raise ValueError("the shuffle has been read or finished, and takes no more rows")
            self._writers += 1
        try:
            with self._closing_on_failure():
                yield
        finally:
            with self._lock:
                self._writers -= 1

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Rows may have been lost, so nothing more may be read. Other threads then see the first failure."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._failure is not None and self._failure is not error and isinstance(error, Exception):
                raise self._failure from None
            if not self._closed:
                self._failure = error
            self.close()
            raise
