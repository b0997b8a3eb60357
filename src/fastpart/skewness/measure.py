"""Counts rows, bytes and keys in one pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.batches import cast_rows, merge_small_tables
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import get_num_threads, run_each, work_and_fetch
from fastpart.errors import RefusedKeyError
from fastpart.io.options import CsvKeywords, CsvOptions, ReadOptions
from fastpart.io.scan.opening import is_path, iter_key_tables, open_source
from fastpart.keys import Types
from fastpart.keys.buffers import from_numbers, one_array, to_numbers
from fastpart.keys.casts import cast_exactly
from fastpart.keys.names import Names, as_names
from fastpart.keys.row_numbers import map_numbered
from fastpart.keys.types import plain_type
from fastpart.partitioners import Partitioner, as_partitioner
from fastpart.skewness import advice
from fastpart.skewness.advice import Sizes, count_ids
from fastpart.skewness.frequent import FrequentKeys, Tally
from fastpart.skewness.report import HotKey, SkewReport

MAX_PARTITIONS = 1 << 24
_STEP_ROWS, _STEP_BYTES = 1 << 19, 12 << 20
_MAX_STEPS_HELD = 4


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
    progress: Progress | None = None,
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
    if not rules or any(rule.own_types(types) != rules[0].own_types(types) for rule in rules[1:]):
        raise ValueError("give at least one partitioner, and only such as read these types alike")
    if (total := sum(rule.num_partitions for rule in rules)) > MAX_PARTITIONS:
        raise ValueError(f"skew lists at most {MAX_PARTITIONS:,} partitions, got {total:,}")
    types, budget = rules[0].own_types(types), Budget.of(memory_limit, spill_dir)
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
        rows = open_source(source, by, types, reading, partitioner=rules[0], only_measured=True)
    key_schema = pa.schema((key, plain_type(rows.schema.field(key).type)) for key in rows.keys)
    for rule in rules:
        rule.assign(pa.Table.from_batches([], key_schema))
    census, meter = _Census(rules, key_schema), ProgressMeter(progress, "Counting", rows.size)
    census.take(rows.batches(budget=replace(budget, threads=1), meter=meter))
    meter.finish()
    reports = [census.report(at) for at in range(len(rules))]
    return reports if isinstance(partitioner, list | tuple) else reports[0]


class _Step(NamedTuple):
    rows_before: int
    keys: pa.Table
    row_bytes: NDArray[np.float64]


def _steps(batches: Iterable[pa.RecordBatch], keys: pa.Schema) -> Iterator[_Step]:
    """Keep only the keys, in their plain form, and the size of each row, gathered into sizeable steps."""

    def measured(batch: pa.RecordBatch) -> pa.RecordBatch:
        return cast_rows(batch.select(keys.names), keys, cast_exactly).append_column(
            "", from_numbers(_row_bytes(batch))
        )

    rows_before = 0
    for table in merge_small_tables(
        map_numbered(measured, filter(len, batches)), _STEP_BYTES, max_rows=_STEP_ROWS
    ):
        yield _Step(
            rows_before, table.remove_column(len(keys)), to_numbers(one_array(table.column(len(keys))))
        )
        rows_before += table.num_rows


def _row_bytes(batch: pa.RecordBatch) -> NDArray[np.float64]:
    """Share a batch's bytes out by the lengths of each row's strings and lists, and the rest evenly."""
    widths = np.zeros(batch.num_rows)
    even = 0.0
    for column in batch.columns:
        if column.type in (pa.string_view(), pa.binary_view()):
            column = column.cast(pa.large_binary())
        if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            lengths, unit = pc.binary_length(column), 1.0
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            items = column.flatten()
            lengths, unit = pc.list_value_length(column), items.nbytes / max(len(items), 1)
        else:
            even += column.nbytes
            continue
        own = lengths.fill_null(0).to_numpy() * unit
        widths += own
        even += column.nbytes - own.sum()
    return widths + even / batch.num_rows


class _Census:
    def __init__(self, rules: list[Partitioner], key_schema: pa.Schema) -> None:
        rivals = list(map(advice.rivals, rules))
        self._partitioners = [*rules, *chain(*rivals)]
        self._rivals_from = list(accumulate(map(len, rivals), initial=len(rules)))
        self._sizes = [np.zeros(each.num_partitions, np.int64) for each in self._partitioners]
        self._bytes = [np.zeros(rule.num_partitions, np.int64) for rule in rules]
        self._frequent = FrequentKeys(key_schema)
        self._rows = 0

    def take(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Count a few steps side by side while the next are read. They are added in order, whatever the threads."""
        steps = _steps(batches, self._frequent.keys.schema)
        waves = iter(lambda: list(islice(steps, min(get_num_threads(), _MAX_STEPS_HELD))), [])
        held = list(islice(waves, 1))
        while held:
            work_and_fetch(self._take_wave, held, waves)

    def _take_wave(self, steps: list[_Step]) -> None:
        for counted in run_each(self._count, steps):
            self._add(*counted)

    def _count(self, step: _Step) -> tuple[list[Sizes], Tally]:
        try:
            placed = [each.assign(step.keys) for each in self._partitioners]
        except RefusedKeyError as error:
            raise error.shifted(step.rows_before) from None
        sizes = [count_ids(ids, len(totals)) for ids, totals in zip(placed, self._sizes, strict=True)]
        sizes += [
            count_ids(ids, len(totals), step.row_bytes)
            for ids, totals in zip(placed, self._bytes, strict=False)
        ]
        return sizes, Tally.of(step.keys)

    def _add(self, sizes: list[Sizes], tally: Tally) -> None:
        for totals, more in zip([*self._sizes, *self._bytes], sizes, strict=True):
            totals += more
        self._rows += tally.keys.num_rows
        self._frequent.add(tally)

    def report(self, at: int) -> SkewReport:
        partitioner, frequent, sizes = self._partitioners[at], self._frequent, self._sizes[at]
        counted = self._sizes[self._rivals_from[at] : self._rivals_from[at + 1]]
        ids = partitioner.assign(frequent.keys)
        hot = advice.hot_positions(frequent, sizes)
        keys = zip(*(column.to_pylist() for column in frequent.keys.take(hot).columns), strict=True)
        cause = advice.find_cause(frequent, ids, sizes)
        return SkewReport(
            by=tuple(frequent.keys.schema.names),
            sizes=sizes,
            bytes=self._bytes[at],
            unplaced=self._rows - int(sizes.sum()),
            distinct_keys=min(frequent.num_distinct, self._rows),
            is_exact=frequent.is_exact,
            hot_keys=[
                HotKey(key if len(key) > 1 else key[0], rows, rows / self._rows, partition)
                for key, rows, partition in zip(
                    keys, frequent.counts[hot].tolist(), ids[hot].tolist(), strict=True
                )
            ],
            cause=cause,
            advice=cause and advice.advise(partitioner, cause, frequent, ids, sizes, counted),
        )
