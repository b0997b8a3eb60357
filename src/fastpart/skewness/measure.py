"""Counts rows, bytes and keys in one pass."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import cast_rows, merge_small_tables
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import ProgressMeter, ProgressOption, open_progress
from fastpart._runtime.threads import run_each, spare_threads, work_and_fetch
from fastpart.errors import RefusedKeyError
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.opening import is_path, iter_key_tables, open_source
from fastpart.keys import Types
from fastpart.keys.buffers import from_numbers, to_numbers, to_single_array
from fastpart.keys.casts import cast_exactly
from fastpart.keys.names import Names, as_names
from fastpart.keys.row_numbers import map_with_row_offsets
from fastpart.keys.types import plain_type
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.skewness import advice
from fastpart.skewness.advice import Sizes, count_ids
from fastpart.skewness.frequent import FrequentKeys, Tally
from fastpart.skewness.report import HotKey, SkewReport

MAX_PARTITIONS = 1 << 24
# Keys are counted in chunks of up to this size: large enough to hide the cost of merging each one's summary.
_CHUNK_ROWS, _CHUNK_BYTES = 1 << 19, 12 << 20
_MAX_CHUNKS_AT_ONCE = 4  # This bounds the memory, whatever the number of threads.

logger = logging.getLogger(__name__)


def skew(
    source: Any,
    partitioner: Partitioner | int | Sequence[Partitioner | int],
    by: Names | None = None,
    *,
    types: Types = None,
    format: str | None = None,
    filesystem: Any = None,
    csv: CsvOptions | None = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    progress: ProgressOption = None,
    **csv_options: Unpack[CsvKeywords],
) -> Any:
    """Report how evenly ``partitioner`` spreads the rows of ``source``, the cause if it does not, and a cure.

    Args:
        source: Paths, a Dataset, or whatever `Dataset.from_table` takes. It is read once, in bounded memory.
        partitioner: A partitioner, or a count for a `SqlHashPartitioner`. A list of those gives a list of reports, from
            the one pass.
        by: The key columns. Without it, the source is the key itself: a column, or a table of key columns.
        types: Casts columns first: by name, or one for each key.
        format, filesystem, csv, csv_options: As in `Dataset.read`.
        memory_limit, spill_dir, progress: As in `Dataset.partitions`.

    Raises:
        AmbiguousKeyError, RefusedKeyError: A key has no certain partition.
        TypeError: The partitioner cannot take the key's type.

    >>> report = fp.skew([7] * 90 + list(range(10, 20)), fp.SqlHashPartitioner(4))
    >>> report.cause, report.hot_keys[0].key, report.hot_keys[0].share
    ('hot key', 7, 0.9)
    """
    given: Any = partitioner if isinstance(partitioner, list | tuple) else [partitioner]
    rules = list(map(as_partitioner, given))
    if not rules or any(rule.translate_types(types) != rules[0].translate_types(types) for rule in rules[1:]):
        raise ValueError("give at least one partitioner, and only such as read these types alike")
    total = sum(rule.num_partitions for rule in rules)
    if total > MAX_PARTITIONS:
        raise ValueError(f"skew lists at most {MAX_PARTITIONS:,} partitions, got {total:,}")
    types, budget = rules[0].translate_types(types), Budget.of(memory_limit, spill_dir)
    if is_path(source) and by is None and not isinstance(source, list | tuple):
        raise TypeError("by must name the key columns")
    if hasattr(source, "__fastpart_source__"):
        source = source.__fastpart_source__(budget)
    if by is None:
        rows = open_source(iter_key_tables(source, None, types))
        rows = rows.with_keys(rows.schema.names)
    elif not as_names(by):
        raise ValueError("by must name at least one key column")
    else:
        reading = replace(ReadOptions.of(format, csv, csv_options, False, filesystem), types_by_position=True)
        rows = open_source(
            source, by, types, reading.within(budget), partitioner=rules[0], only_measured=True
        )
    key_schema = pa.schema((key, plain_type(rows.schema.field(key).type)) for key in rows.keys)
    for rule in rules:  # Refuse a key's type before any row is read.
        rule.assign(pa.Table.from_batches([], key_schema))
    counter = _SkewCounter(rules, key_schema)
    with open_progress(progress) as callback, budget.new_task_group().ensure_task():
        meter = ProgressMeter(callback, "Counting", rows.size)
        counter.count_batches(rows.batches(budget=replace(budget, threads=1), meter=meter))
        meter.finish()
    reports = counter.build_reports()
    return reports if isinstance(partitioner, list | tuple) else reports[0]


class _Chunk(NamedTuple):
    rows_before: int
    keys: pa.Table
    row_bytes: NDArray[np.float64]


def _iter_chunks(batches: Iterable[pa.RecordBatch], keys: pa.Schema) -> Iterator[_Chunk]:
    """Keep only the keys, in their plain form, and the size of each row, gathered into large chunks."""

    def keep_keys_and_sizes(batch: pa.RecordBatch) -> pa.RecordBatch:
        key_columns = cast_rows(batch.select(keys.names), keys, cast_exactly)
        return key_columns.append_column("", from_numbers(_estimate_row_bytes(batch)))

    rows_before = 0
    parts = map_with_row_offsets(keep_keys_and_sizes, filter(len, batches))
    for table in merge_small_tables(parts, _CHUNK_BYTES, max_rows=_CHUNK_ROWS):
        row_bytes = to_numbers(to_single_array(table.column(len(keys))))
        yield _Chunk(rows_before, table.remove_column(len(keys)), row_bytes)
        rows_before += table.num_rows


def _estimate_row_bytes(batch: pa.RecordBatch) -> NDArray[np.float64]:
    """Share a batch's bytes out by the lengths of each row's strings and lists, and the rest evenly."""
    widths = np.zeros(batch.num_rows)
    shared_bytes = 0.0
    for column in batch.columns:
        if column.type in (pa.string_view(), pa.binary_view()):
            column = column.cast(pa.large_binary())
        if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            lengths, item_bytes = pc.binary_length(column), 1.0
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            items = column.flatten()
            lengths, item_bytes = pc.list_value_length(column), items.nbytes / max(len(items), 1)
        else:
            shared_bytes += column.nbytes
            continue
        value_bytes = lengths.fill_null(0).to_numpy() * item_bytes
        widths += value_bytes
        shared_bytes += column.nbytes - value_bytes.sum()
    return widths + shared_bytes / batch.num_rows


class _ChunkCounts(NamedTuple):
    rows: list[Sizes]  # For each partitioner, and then for each alternative.
    bytes: list[Sizes]  # For each partitioner.
    tally: Tally


class _SkewCounter:
    """The running totals of one pass: each partition's rows and bytes under each partitioner, and the frequent keys.

    It also counts rows under the alternatives that the advice may name. After a failure the totals are of no use.
    """

    def __init__(self, rules: list[Partitioner], key_schema: pa.Schema) -> None:
        self._partitioners = list(rules)
        self._alternatives: list[slice] = []  # Where each rule's alternatives lie among the partitioners.
        for rule in rules:
            start = len(self._partitioners)
            self._partitioners += advice.list_alternatives(rule)
            self._alternatives.append(slice(start, len(self._partitioners)))
        self._sizes = [np.zeros(partitioner.num_partitions, np.int64) for partitioner in self._partitioners]
        self._bytes = [np.zeros(rule.num_partitions, np.int64) for rule in rules]
        self._frequent = FrequentKeys(key_schema)
        self._rows = 0

    def count_batches(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Count a few chunks side by side while the next are read. They are added in order, whatever the threads."""
        chunks = _iter_chunks(batches, self._frequent.keys.schema)
        chunks_at_once = min(spare_threads(), _MAX_CHUNKS_AT_ONCE)
        rounds = iter(lambda: list(islice(chunks, chunks_at_once)), [])
        next_round = list(islice(rounds, 1))
        while next_round:
            work_and_fetch(self._add_chunks, next_round, rounds)
        logger.debug(
            "counted %d rows, with %s counts of keys",
            self._rows,
            "exact" if self._frequent.is_exact else "estimated",
        )

    def build_reports(self) -> list[SkewReport]:
        return [self._build_report(index) for index in range(len(self._alternatives))]

    def _add_chunks(self, chunks: list[_Chunk]) -> None:
        for counts in run_each(self._count_chunk, chunks):
            for totals, more in zip([*self._sizes, *self._bytes], [*counts.rows, *counts.bytes], strict=True):
                totals += more
            self._rows += counts.tally.keys.num_rows
            self._frequent.add(counts.tally)

    def _count_chunk(self, chunk: _Chunk) -> _ChunkCounts:
        try:
            all_ids = [partitioner.assign(chunk.keys) for partitioner in self._partitioners]
        except RefusedKeyError as error:
            raise error.shifted(chunk.rows_before) from None
        return _ChunkCounts(
            rows=[count_ids(ids, len(totals)) for ids, totals in zip(all_ids, self._sizes, strict=True)],
            bytes=[
                count_ids(ids, len(totals), chunk.row_bytes)
                for ids, totals in zip(all_ids, self._bytes, strict=False)
            ],
            tally=Tally.of(chunk.keys),
        )

    def _build_report(self, index: int) -> SkewReport:
        partitioner, frequent, sizes = self._partitioners[index], self._frequent, self._sizes[index]
        ids = partitioner.assign(frequent.keys)
        cause = advice.find_cause(frequent, ids, sizes)
        change = None
        if cause is not None:
            alternative_sizes = self._sizes[self._alternatives[index]]
            change = advice.advise(partitioner, cause, frequent, ids, sizes, alternative_sizes)
        return SkewReport(
            by=tuple(frequent.keys.schema.names),
            sizes=sizes,
            bytes=self._bytes[index],
            unplaced=self._rows - int(sizes.sum()),
            distinct_keys=min(frequent.num_distinct, self._rows),
            is_exact=frequent.is_exact,
            hot_keys=self._list_hot_keys(ids, sizes),
            cause=cause,
            advice=change,
        )

    def _list_hot_keys(self, ids: NDArray[np.int32], sizes: Sizes) -> list[HotKey]:
        positions = advice.find_hot_keys(self._frequent, sizes)
        columns = [column.to_pylist() for column in self._frequent.keys.take(positions).columns]
        keys = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        counts, partitions = self._frequent.counts[positions].tolist(), ids[positions].tolist()
        return [
            HotKey(key=key, rows=rows, share=rows / self._rows, partition=partition)
            for key, rows, partition in zip(keys, counts, partitions, strict=True)
        ]
