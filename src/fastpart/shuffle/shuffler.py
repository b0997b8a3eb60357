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
    """Partitions a stream of rows of any size, with optional sorting and aggregation, and spills to disk when needed.

    Call `write` any number of times, and then read the partitions: `read` gives a stream, and ``shuffle[i]`` or
    iteration gives pyarrow tables. Use it in a ``with`` block, or call `close`. Several threads may write at once, and
    then read at once. Unless they are sorted, a partition's rows come in the order of their ``source`` numbers, and
    then in the order in which they were written.

    Any failure closes the shuffle. A pickled or copied shuffle has the same settings and schema, and no rows.

    Args:
        partitioner: A `Partitioner`, or a number of partitions for a `SqlHashPartitioner`.
        by: The names of the key columns. Without them, each write must give its own ``ids``.
        schema: The pyarrow schema of the input. The default is that of the first batch.
        types: The key's types in the other system, as in `Partitioner.assign`. The rows are not cast.
        key_ordering: "ascending" or "descending", to sort each partition by the key.
        sort_by: Any output columns to sort each partition by instead, as in `split`.
        aggregator: Aggregations that leave one row for each key, such as ``{"amount": "sum"}``, ``{"amount": ["min",
            "max"]}`` or ``{"total": ("amount", "sum")}``. A function is "sum", "mean", "min", "max", "count" or an
            `Aggregator`, and ``("*", "count")`` counts rows. A function alone applies to every column that is not a
            key, and ``{}`` gives the distinct keys.
        map_side_combine: Whether to aggregate partially before rows are stored, which saves memory and disk when keys
            repeat.
        serializer: How shuffled rows are stored outside memory: "arrow", "lz4", "zstd" or a `Serializer`.
        memory_limit: The memory that the job may use. The default is half of the machine's or the container's memory.
        spill_dir: The folder for rows that do not fit in memory. The default is the system's temporary folder.

    Raises:
        ValueError: The options contradict each other, or name a column that ``schema`` lacks.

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
        """The pyarrow schema of the partitions, or None until the input's schema is known."""
        return None if self._bound_spec is None else self._bound_spec.schema

    @property
    def block_schema(self) -> pa.Schema | None:
        """The pyarrow schema of the tables that `map_side` returns and `write_block` takes."""
        return None if self._bound_spec is None else self._bound_spec.block_schema

    @property
    def stats(self) -> Stats:
        """A `Stats` with the rows and bytes that have been shuffled and spilled so far."""
        return self._store.stats

    @property
    def sizes(self) -> RowIndices:
        """The number of rows shuffled to each partition, before the final aggregation. Reading it calls `finish`."""
        return self.finish()._store.sizes.copy()

    def write(self, data: Any, *, source: int = 0, ids: Any = None) -> Self:
        """Copy rows into the shuffle, and return the shuffle.

        Args:
            data: A pyarrow table, batch, stream or dataset; a pandas or Polars DataFrame; a Polars LazyFrame; a dict of
                columns; or an iterable of these.
            source: A number that identifies the writer, and decides the order of rows in a partition. Give each
                concurrent thread its own.
            ids: Partition ids to use instead of the partitioner's: one id for all rows or, for a single table, one for
                each row.

        Raises:
            SchemaMismatchError: The columns or types differ from those of earlier writes.
            TypeError: The partitioner does not support the key's type.
            RefusedKeyError: A key has no defined partition, or does not fit ``types``.
            ValueError: The shuffle has already been read, finished or closed.
            OSError: Rows could not be spilled to disk.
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
        """Do the first half of `write`: compute the partition ids and any partial aggregation, but store nothing.

        Use it with `write_block` when the two halves run in different processes.

        Args:
            data, ids: As in `write`.

        Returns:
            A pyarrow table with the schema ``block_schema``, and the partition id of each of its rows.

        Raises:
            ValueError: ``data`` holds no table.
        """
        tables = list(self._read_input(data, must_be_one_table=False))
        if not tables:
            raise ValueError("map_side needs a table")
        table = drain_into_table(tables)
        row_ids = None if ids is None else normalize_ids(ids, table.num_rows, self._spec.partitioner)
        return self._bind_if_unbound(table.schema).map(table, row_ids)

    def write_block(self, block: pa.Table | pa.RecordBatch, ids: Any, *, source: int = 0) -> Self:
        """Do the second half of `write`: store rows that `map_side` returned, and return the shuffle.

        Args:
            block: A table or batch with the schema ``block_schema``.
            ids: One partition id for all rows, or one for each row.
            source: As in `write`.

        Raises:
            ValueError: The shuffle does not know its input's schema yet, or no longer accepts rows.
        """
        with self._writing(source):
            if self._bound_spec is None or self._writer is None:
                raise ValueError("write_block needs the schema of the input; pass it to Shuffle as schema=")
            table = conform_to_schema(as_table(block), self._bound_spec.block_schema)
            self._writer.write_mapped(
                table, normalize_ids(ids, table.num_rows, self._spec.partitioner), source
            )
        return self

    def finish(self) -> Self:
        """End the writing, group the rows in memory by partition, and return the shuffle. The first read calls this.

        Raises:
            ValueError: A write is still in progress, or the shuffle is closed.
        """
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
        """Return one partition as a ``pyarrow.RecordBatchReader``.

        A partition can be read any number of times. After a spill, reading the partitions in ascending order is
        fastest.

        Args:
            partition: The partition id.

        Raises:
            IndexError: There is no such partition.
            ValueError: A write is still in progress, or the shuffle is closed.
            SumOverflowError: A sum or a mean does not fit its result type.
        """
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
        """Free the shuffle's memory and remove its temporary files. Tables that were already read stay valid."""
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
