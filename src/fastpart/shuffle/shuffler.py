"""`Shuffle`: a stream of batches in, partitions out, within a memory limit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import as_table, conform_to_schema, drain_into_table
from fastpart._arrow.take import RowIndices
from fastpart._checks import check_count
from fastpart._runtime.budget import Budget, SpillDir
from fastpart.io.scan.inferred_types import check_keys, check_order
from fastpart.io.scan.opening import is_sequence, iter_sources
from fastpart.io.scan.source import InMemory
from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy, resolve_names
from fastpart.partitioners import Partitioner
from fastpart.shuffle.aggregate.combiner import Aggregations
from fastpart.shuffle.block_store import CLOSED_MESSAGE, BlockStore, Partitions, Stats
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.memory.partitions import ContiguousPartitions
from fastpart.shuffle.routing import Ids, count_parts, normalize_ids
from fastpart.shuffle.serializers import Serializer
from fastpart.shuffle.spec import ShuffleSpec
from fastpart.shuffle.writing import BlockWriter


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
            partitioner,
            by,
            types=types,
            key_ordering=key_ordering,
            sort_by=sort_by,
            aggregator=aggregator,
            map_side_combine=map_side_combine,
            serializer=serializer,
        )
        bound_spec = None if schema is None else BoundSpec(spec, pa.schema(schema))
        self._open(spec, Budget.of(memory_limit, spill_dir))
        if bound_spec is not None:
            self._bind(bound_spec)

    @classmethod
    def of(
        cls,
        bound_spec: BoundSpec,
        budget: Budget,
        *,
        read_by_threads: bool = False,
        inputs_are_immutable: bool = False,
    ) -> Self:
        """Open a shuffle whose settings have been checked.

        Args:
            read_by_threads: Whether each partition will be read once, by one of several threads.
            inputs_are_immutable: Whether the caller promises never to overwrite the memory of a batch that it wrote.
        """
        shuffle = cls.__new__(cls)
        shuffle._open(bound_spec.spec, budget)
        shuffle._bind(bound_spec, read_by_threads=read_by_threads, inputs_are_immutable=inputs_are_immutable)
        return shuffle

    def _open(self, spec: ShuffleSpec, budget: Budget) -> None:
        self._spec = spec
        self.serializer, self.memory_limit = spec.serializer, budget.limit
        self._num_parts = count_parts(spec.partitioner)
        self._store = BlockStore(self._num_parts, budget, self.serializer)
        # These two are set once the input's schema is known, and the third once writing has ended.
        self._bound_spec: BoundSpec | None = None
        self._writer: BlockWriter | None = None
        self._partitions: Partitions | None = None
        self._is_finished = self._is_closed = False
        self._failure: BaseException | None = None
        self._active_writes = 0
        self._lock = threading.Lock()

    def _bind(
        self, bound_spec: BoundSpec, *, read_by_threads: bool = False, inputs_are_immutable: bool = False
    ) -> None:
        """Fix the schema. The store is still empty, so it can be replaced if wide rows need another budget."""
        budget = self._store.budget.for_columns(len(bound_spec.block_schema))
        if budget is not self._store.budget:
            self._store = BlockStore(self._num_parts, budget, self.serializer)
        self._writer = BlockWriter(
            bound_spec,
            self._store,
            read_by_threads=read_by_threads,
            inputs_are_immutable=inputs_are_immutable,
        )
        self._bound_spec = bound_spec  # Last, since other threads test it without the lock.

    @property
    def schema(self) -> pa.Schema | None:
        """The schema of the partitions, once that of the input is known."""
        return None if self._bound_spec is None else self._bound_spec.schema

    @property
    def block_schema(self) -> pa.Schema | None:
        """The schema of what `map_side` returns and `write_block` takes."""
        return None if self._bound_spec is None else self._bound_spec.block_schema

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
            tables = self._read_input(data, must_be_one_table=hasattr(ids, "__len__"))
            # Reading the first table fixes the schema, which the writer needs.
            first = list(islice(tables, 1))
            if first:
                assert self._writer is not None
                self._writer.write_tables(
                    _prepend(first, tables), ids, source, is_stream=not isinstance(data, pa.Table)
                )
        return self

    def map_side(self, data: Any, ids: Any = None) -> tuple[pa.Table, Ids]:
        """Return the block that `write` would store for a table, and each of its rows' partition. Nothing is kept."""
        tables = list(self._read_input(data, must_be_one_table=False))
        if not tables:
            raise ValueError("map_side needs a table")
        table = drain_into_table(tables)
        row_ids = None if ids is None else normalize_ids(ids, table.num_rows, self._spec.partitioner)
        return self._bind_if_unbound(table.schema).map(table, row_ids)

    def write_block(self, block: pa.Table | pa.RecordBatch, ids: Any, *, source: int = 0) -> Self:
        """Add rows that `map_side` made, perhaps in another process, with one partition for all or for each."""
        with self._writing(source):
            if self._bound_spec is None or self._writer is None:
                raise ValueError("write_block needs the schema of the input; pass it to Shuffle as schema=")
            table = conform_to_schema(as_table(block), self._bound_spec.block_schema)
            self._writer.write_mapped(
                table, normalize_ids(ids, table.num_rows, self._spec.partitioner), source
            )
        return self

    def finish(self) -> Self:
        """End the writing, as the first read would. Rows that were not spilled are put in order now."""
        with self._lock:
            self._check_open()
            if self._active_writes:
                raise ValueError("the shuffle cannot be read while a write is under way")
            if not self._is_finished and self._bound_spec is not None:
                with self._closing_on_failure():
                    self._partitions = self._store.finish(self._bound_spec)
            self._is_finished = True
        return self

    def read(self, partition: int) -> pa.RecordBatchReader:
        """Return a stream of one partition. After a spill, reading them in rising order is quickest."""
        rows = self._read_partition(partition)
        if isinstance(rows, pa.Table):
            return rows.to_reader()
        return pa.RecordBatchReader.from_batches(self.schema, self._stream_batches(rows))

    def __getitem__(self, partition: int) -> pa.Table:
        rows = self._read_partition(partition)
        if isinstance(rows, pa.Table):
            return rows
        return pa.Table.from_batches(self._stream_batches(rows), self.schema)

    def __len__(self) -> int:
        return self._num_parts

    def __iter__(self) -> Iterator[pa.Table]:
        for partition in range(len(self)):
            partitions = self._partitions
            if isinstance(
                partitions, ContiguousPartitions
            ):  # The checks would cost more than a small slice does.
                yield partitions.get(partition)
            else:
                yield self[partition]

    def close(self) -> None:
        """Free the rows and remove the temporary files. Tables that were read stay valid."""
        self._is_closed, self._partitions = True, None
        if self._writer is not None:
            self._writer.close()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        budget = self._store.budget
        reopen = partial(
            Shuffle,
            schema=None if self._bound_spec is None else self._bound_spec.input_schema,
            memory_limit=budget.limit if budget.is_stated else None,
            spill_dir=budget.spill_dir,
            **vars(self._spec),
        )
        return reopen, ()

    def __repr__(self) -> str:
        return f"<Shuffle by {self._spec.partitioner!r}: {self.stats.rows_in} rows in>"

    def _bind_if_unbound(self, schema: pa.Schema) -> BoundSpec:
        if self._bound_spec is None:
            with self._lock:
                self._check_open()
                if self._bound_spec is None:
                    self._bind(BoundSpec(self._spec, schema))
        assert self._bound_spec is not None
        return self._bound_spec

    def _read_input(self, data: Any, must_be_one_table: bool) -> Iterator[pa.Table]:
        """Yield whatever `write` takes as tables of the input's schema."""
        spec = self._spec
        for source in iter_sources(data, spec.by):
            if must_be_one_table and (is_sequence(data) or not isinstance(source, InMemory)):
                raise TypeError("an array of ids goes with one table or batch, not with a stream")
            bound_spec = self._bind_if_unbound(source.schema)
            if source.inferred_types:
                check_order(source, bound_spec.ordered_inputs)
                if spec.by:
                    check_keys(
                        source, resolve_names(source.schema.names, spec.by), spec.types, spec.partitioner
                    )
            for table in source.tables():
                self._check_open()
                yield conform_to_schema(table, bound_spec.input_schema)

    def _read_partition(self, partition: int) -> pa.Table | Iterator[pa.Table]:
        partition = check_count(partition, "a partition", low=-(2**63), high=2**63)
        if not -len(self) <= partition < len(self):
            raise IndexError(f"there is no partition {partition}; they are 0..{len(self) - 1}")
        partition %= len(self)
        partitions = self.finish()._partitions
        self._check_open()
        if partitions is None or not self._store.sizes[partition]:
            return pa.Table.from_batches([], self.schema or pa.schema([]))
        with self._closing_on_failure():
            return partitions.get(partition)

    def _stream_batches(self, tables: Iterator[pa.Table]) -> Iterator[pa.RecordBatch]:
        with self._closing_on_failure():
            for table in tables:
                yield from table.to_batches()

    def _check_open(self) -> None:
        if self._is_closed:
            raise self._failure or ValueError(CLOSED_MESSAGE)

    @contextmanager
    def _writing(self, source: int) -> Iterator[None]:
        check_count(source, "source", low=0)
        with self._lock:
            self._check_open()
            if self._is_finished:
                raise ValueError("the shuffle has been read or finished, and takes no more rows")
            self._active_writes += 1
        try:
            with self._closing_on_failure():
                yield
        finally:
            with self._lock:
                self._active_writes -= 1

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """Close the shuffle on an error, since rows may have been lost. Other threads then see the first error."""
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._failure is not None and self._failure is not error and isinstance(error, Exception):
                raise self._failure from None
            if not self._is_closed:
                self._failure = error
            self.close()
            raise


def _prepend(first: list[pa.Table], rest: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the one table in ``first``, and then the rest. `itertools.chain` would keep the first table alive."""
    yield first.pop()
    yield from rest
