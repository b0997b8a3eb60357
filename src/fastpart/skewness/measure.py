"""Counts rows, bytes and keys in one pass."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastpart._kernels.threads import get_num_threads, run_each
from fastpart.io import CsvOptions, Meter, Progress, Source
from fastpart.io.paths import PATH_TYPES
from fastpart.io.streams import consume_ahead
from fastpart.io.tables import cast_batches, is_dataset, open_rows, plain_keys
from fastpart.keys import RefusedKeyError, key_table
from fastpart.keys.types import plain_type
from fastpart.partitioners import Partitioner
from fastpart.skewness import advice
from fastpart.skewness.advice import Sizes, count_ids
from fastpart.skewness.frequent import FrequentKeys, Tally
from fastpart.skewness.report import HotKey, SkewReport

MAX_PARTITIONS = 1 << 24
_STEP_ROWS, _STEP_BYTES = 1 << 19, 16 << 20
_MAX_STEPS_HELD = 4


def skew(
    source: Any,
    partitioner: Partitioner,
    by: str | Iterable[str] | None = None,
    *,
    types: Any = None,
    format: str | None = None,
    filesystem: Any = None,
    csv: CsvOptions | None = None,
    progress: Progress | None = None,
) -> SkewReport:
    """Report how evenly ``partitioner`` spreads the rows of ``source``, the cause if it does not, and a cure.

    ``source`` is a path, a table, a frame, a stream of batches or a Dataset, and is read once in bounded memory.
    Without ``by`` it is the key itself: a column, or a table of key columns. ``types`` gives key types, one for
    each key or by name.

    >>> report = fp.skew([7] * 90 + list(range(10, 20)), fp.SqlHashPartitioner(4))
    >>> report.cause, report.hot_keys[0].key, report.hot_keys[0].share
    ('hot key', 7, 0.9)
    """
    if not isinstance(partitioner, Partitioner):
        raise TypeError(f"partitioner must be one such as fp.SqlHashPartitioner(200), got {partitioner!r}")
    if partitioner.num_partitions > MAX_PARTITIONS:
        raise ValueError(
            f"skew lists at most {MAX_PARTITIONS:,} partitions, got {partitioner.num_partitions:,}"
        )
    if by is None:
        if isinstance(source, (*PATH_TYPES, Source, Mapping)) or is_dataset(source):
            raise TypeError("by must name the key columns")
        source, types = key_table([source], types), None
        by = source.schema.names
    rows = open_rows(source, by, types, only_measured=True, format=format, filesystem=filesystem, csv=csv)
    key_schema = pa.schema((key, plain_type(rows.schema.field(key).type)) for key in rows.keys)
    partitioner.assign(key_schema.empty_table())
    census = _Census(partitioner, key_schema)
    if is_dataset(source):
        from fastpart.lineage import run_partitions

        meter = Meter(progress, "Counting", source.num_partitions)
        run_partitions(
            source,
            lambda _, batches: census.take(cast_batches(batches, source.schema, rows.schema)),
            on_done=lambda *_: meter.add(1),
        )
    else:
        census.take(rows.batches(meter=Meter(progress, "Counting", rows.size)))
    return census.report()


class _Step(NamedTuple):
    rows_before: int
    keys: pa.Table
    row_bytes: NDArray[np.float64]


def _steps(batches: Iterable[pa.RecordBatch], keys: list[str]) -> Iterator[_Step]:
    """Keep only the keys and the size of each row, gathered into sizeable steps."""
    held, widths = [], []
    rows_before = rows = size = 0
    for batch in chain(batches, [None]):
        if batch is not None and batch.num_rows:
            held.append(plain_keys(batch, keys))
            widths.append(_row_bytes(batch))
            rows, size = rows + batch.num_rows, size + held[-1].nbytes
        if held and (batch is None or rows >= _STEP_ROWS or size >= _STEP_BYTES):
            yield _Step(rows_before, pa.Table.from_batches(held), np.concatenate(widths))
            held, widths, rows_before, rows, size = [], [], rows_before + rows, 0, 0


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
    def __init__(self, partitioner: Partitioner, key_schema: pa.Schema) -> None:
        self._partitioners = [partitioner, *advice.rivals(partitioner)]
        self._sizes = [np.zeros(each.num_partitions, np.int64) for each in self._partitioners]
        self._bytes = np.zeros(partitioner.num_partitions, np.int64)
        self._frequent = FrequentKeys(key_schema)
        self._rows = 0
        self._adding = threading.Lock()

    def take(self, batches: Iterable[pa.RecordBatch]) -> None:
        """Count a few steps side by side while the next are read. They are added in order, whatever the threads."""
        steps = _steps(batches, self._frequent.keys.schema.names)
        waves = iter(lambda: list(islice(steps, min(get_num_threads(), _MAX_STEPS_HELD))), [])
        consume_ahead(self._take_wave, waves)

    def _take_wave(self, steps: list[_Step]) -> None:
        for counted in run_each(self._count, steps):
            with self._adding:
                self._add(*counted)

    def _count(self, step: _Step) -> tuple[list[Sizes], Sizes, Tally]:
        try:
            placed = [each.assign(step.keys) for each in self._partitioners]
        except RefusedKeyError as error:
            raise error.shifted(step.rows_before) from None
        sizes = [count_ids(ids, len(totals)) for ids, totals in zip(placed, self._sizes, strict=True)]
        return sizes, count_ids(placed[0], len(self._bytes), step.row_bytes), Tally.of(step.keys)

    def _add(self, sizes: list[Sizes], stored: Sizes, tally: Tally) -> None:
        for totals, more in zip([*self._sizes, self._bytes], [*sizes, stored], strict=True):
            totals += more
        self._rows += tally.keys.num_rows
        self._frequent.add(tally)

    def report(self) -> SkewReport:
        partitioner, frequent, (sizes, *counted) = self._partitioners[0], self._frequent, self._sizes
        ids = partitioner.assign(frequent.keys)
        hot = advice.hot_positions(frequent, sizes)
        keys = zip(*(column.to_pylist() for column in frequent.keys.take(hot).columns), strict=True)
        cause = advice.find_cause(frequent, ids, sizes)
        return SkewReport(
            by=tuple(frequent.keys.schema.names),
            sizes=sizes,
            bytes=self._bytes,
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
