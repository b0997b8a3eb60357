"""`Shuffle`: a stream of batches in, partitions out, within a memory limit."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from fastpart._checks import check_choice, check_count
from fastpart._kernels.threads import get_num_threads, run_each
from fastpart._sizes import default_memory_limit, parse_size
from fastpart.shuffle.combiner import Aggregations
from fastpart.shuffle.disk import CLOSED, Disk
from fastpart.shuffle.inputs import checked_ids, conformed, is_table, tables_of
from fastpart.shuffle.memory import Budget, copied, cut, drain, overhead, weigh
from fastpart.shuffle.ordering import DIRECTIONS, SortBy, parse_sort_by
from fastpart.shuffle.partitions import HeldPartitions, SpilledPartitions
from fastpart.shuffle.routing import Ids, count_parts
from fastpart.shuffle.runs import RunReader
from fastpart.shuffle.serializers import Serializer, as_serializer
from fastpart.shuffle.sides import Rules, Sides
from fastpart.shuffle.store import Stats, Store
from fastpart.shuffle.take import Rows

if TYPE_CHECKING:
    from fastpart.partitioners import Partitioner

# Unless they are to be combined, rows gain nothing from blocks larger than this.
_PLAIN_BLOCK_BYTES = 4 << 20
_FEW_CHUNKS = 8


class Shuffle:
    """Takes rows in any number of writes, and gives them back by partition; past ``memory_limit`` it spills.

    Within a partition, rows come by ``source`` and then as they were written, unless ``key_ordering`` ("ascending" or
    "descending") or ``sort_by`` (as in `split`) sorts them. ``aggregator``, such as ``{"amount": "sum"}``, leaves one
    row for each key; ``map_side_combine`` applies it before rows are stored as well. ``serializer`` is "arrow", "lz4",
    "zstd" or an object with ``dumps(batch)`` and ``loads(data, schema)``. ``schema`` defaults to the first batch's.

    Any number of threads may write, and then read. A failure closes the shuffle. A pickle or a copy holds the settings
    and the schema, and no rows.

    >>> sales = pa.table({"shop": [1, 2, 3, 1], "amount": [5, 6, 7, 8]})
    >>> with fp.Shuffle(fp.HashPartitioner(2), "shop", aggregator={"amount": "sum"}) as shuffle:
    ...     [part.to_pydict() for part in shuffle.write(sales)]
    [{'shop': [2], 'amount': [6]}, {'shop': [1, 3], 'amount': [13, 7]}]
    """

    def __init__(
        self,
        partitioner: "Partitioner",
        by: str | Sequence[str] | None = None,
        *,
        schema: pa.Schema | None = None,
        types: Any = None,
        key_ordering: str | None = None,
        sort_by: SortBy | None = None,
        aggregator: Aggregations | None = None,
        map_side_combine: bool = False,
        serializer: str | Serializer = "arrow",
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._num_parts = count_parts(partitioner)
        keys = () if by is None else (by,) if isinstance(by, str) else tuple(by)
        check_choice(key_ordering, "key_ordering", (None, *DIRECTIONS))
        if map_side_combine and aggregator is None:
            raise ValueError("map_side_combine needs an aggregator")
        if not keys and (key_ordering or aggregator is not None):
            raise ValueError("key_ordering and aggregator need key columns, as in by=['id']")
        if key_ordering and sort_by:
            raise ValueError("give key_ordering or sort_by, not both")
        if spill_dir is not None and not os.path.isdir(spill_dir):
            raise ValueError(f"spill_dir {os.fspath(spill_dir)!r} is not a folder")
        order = tuple(parse_sort_by(sort_by))
        self._rules = Rules(partitioner, keys, types, key_ordering, order, aggregator, bool(map_side_combine))
        self._options = {
            "types": types,
            "key_ordering": key_ordering,
            "sort_by": sort_by,
            "aggregator": aggregator,
            "map_side_combine": map_side_combine,
            "serializer": serializer,
            "memory_limit": memory_limit,
            "spill_dir": spill_dir,
        }
        self.serializer = as_serializer(serializer)
        self.memory_limit = (
            default_memory_limit() if memory_limit is None else parse_size(memory_limit, "memory_limit")
        )
        self._threads = get_num_threads()
        self._budget = Budget.of(self.memory_limit, self._threads)
        folder = None if spill_dir is None else os.path.abspath(spill_dir)
        self._disk = Disk(folder, self.serializer, self._budget.segment)
        self._store = Store(self._num_parts, self._budget, self._disk)
        self._sides = None if schema is None else Sides(self._rules, pa.schema(schema))
        self._partitions: HeldPartitions | SpilledPartitions | None = None
        self._finished = self._closed = False
        self._failure: BaseException | None = None
        self._writers = 0
        self._lock = threading.Lock()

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
    def sizes(self) -> Rows:
        """How many rows were shuffled to each partition, before it was aggregated. Asking ends the writing."""
        return self.finish()._store.sizes.copy()

    def write(self, data: Any, *, source: int = 0, ids: Any = None) -> Self:
        """Add a batch, a table, a frame, a stream or an iterable of those. The rows are copied.

        Threads that write at once should each give their own ``source``. ``ids`` overrides the partitioner: one
        partition for all rows or, for a single table, one for each row.
        """
        with self._writing(source):
            if hasattr(ids, "__len__") and not is_table(data):
                raise TypeError("an array of ids goes with one table or batch, not with a stream")
            rows_before = 0
            for table, owned in self._gathered(self._tables(data), whole=is_table(data)):
                sides = self._bind(table.schema)
                self._add(table, self._checked(ids, table), source, sides.map, owned, rows_before)
                rows_before += table.num_rows
        return self

    def map_side(self, data: Any, ids: Any = None) -> tuple[pa.Table, Ids]:
        """Return the block that `write` would store for a table, and each of its rows' partition. Nothing is kept."""
        tables = list(self._tables(data))
        if not tables:
            raise ValueError("map_side needs a table")
        table = drain(tables)
        return self._bind(table.schema).map(table, self._checked(ids, table))

    def write_block(self, block: pa.Table | pa.RecordBatch, ids: Any, *, source: int = 0) -> Self:
        """Add rows that `map_side` made, perhaps in another process, with one partition for all or for each."""
        with self._writing(source):
            if self._sides is None:
                raise ValueError("write_block needs the schema of the input; pass it to Shuffle as schema=")
            for table in tables_of(block):
                table = conformed(table, self._sides.block_schema)
                ready = checked_ids(ids, table.num_rows, self._num_parts, self._has_unplaced)
                self._add(table, ready, source, None, False, 0)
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
                        shelves = self._budget.shelf, self._threads
                        self._partitions = SpilledPartitions(rows, self._sides, self._disk, *shelves)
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
        return (self[partition] for partition in range(len(self)))

    def close(self) -> None:
        """Free the rows and remove the temporary files. Tables that were read stay valid."""
        self._closed, self._partitions = True, None
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        schema = self._sides and self._sides.input_schema
        return partial(Shuffle, schema=schema, **self._options), (self._rules.partitioner, self._rules.by)

    def __repr__(self) -> str:
        return f"<Shuffle by {self._rules.partitioner!r}: {self.stats.rows_in} rows in>"

    @property
    def _has_unplaced(self) -> bool:
        return self._rules.partitioner.unplaced is not None

    def _checked(self, ids: Any, table: pa.Table) -> Ids | None:
        return None if ids is None else checked_ids(ids, table.num_rows, self._num_parts, self._has_unplaced)

    def _bind(self, schema: pa.Schema) -> Sides:
        if self._sides is None:
            with self._lock:
                self._sides = self._sides or Sides(self._rules, schema)
        return self._sides

    def _tables(self, data: Any) -> Iterator[pa.Table]:
        for table in tables_of(data, self._rules.by, self._rules.types, self._rules.partitioner):
            self._check_open()
            yield conformed(table, self._bind(table.schema).input_schema)

    def _gathered(self, tables: Iterable[pa.Table], whole: bool) -> Iterator[tuple[pa.Table, bool]]:
        """Join a stream's small tables. Yield each table, and whether it is our own copy."""
        enough = (
            self._budget.block
            if self._rules.map_side_combine
            else min(self._budget.block, _PLAIN_BLOCK_BYTES)
        )
        waiting: list[pa.Table] = []
        total = 0

        def flush() -> Iterator[tuple[pa.Table, bool]]:
            if waiting:
                many = len(waiting) > _FEW_CHUNKS
                yield drain(waiting), not many

        for table in tables:
            weight = weigh(table) + overhead(table) + table.num_rows * self._bind(table.schema).map_row_bytes
            if total + weight > enough:
                yield from flush()
                total = 0
            if whole or weight > enough // 2:
                yield from flush()
                yield table, False
            elif table.num_rows:
                waiting.append(copied(table))  # The stream may fill the same memory again.
                total += weight
        yield from flush()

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
        combining = map_side is not None and self._rules.map_side_combine
        row_bytes = self._bind(table.schema).map_row_bytes if combining else 0
        # Combined blocks should be large, but not so large that one thread gets all the work.
        share = (weigh(table) + table.num_rows * row_bytes) * 5 // (4 * self._threads)
        limit = self._budget.block if owned else min(self._budget.block, max(share, _PLAIN_BLOCK_BYTES))

        def slices() -> Iterator[slice]:
            start = 0
            for piece, _ in cut(table, limit, row_bytes):
                yield slice(start, start := start + piece.num_rows)

        def prepare(rows: slice) -> tuple[pa.Table, Any]:
            block, own_ids = table[rows], None if ids is None else ids[rows]
            if not owned and not combining:
                block = copied(block)
            if map_side is not None:
                block, own_ids = map_side(block, own_ids, rows_before + rows.start)
            return copied(block) if combining else block, own_ids

        pending = slices()
        while wave := list(islice(pending, self._threads)):
            for rows, (block, own_ids) in zip(wave, run_each(prepare, wave), strict=True):
                self._store.add(block, own_ids, source, rows.stop - rows.start)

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
