"""Sorts a stream that does not fit in memory: sorted runs on disk, then a stable merge."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, starmap

import pyarrow as pa

from fastpart._arrow.take import take_table
from fastpart._runtime.spill_files import Extent
from fastpart.keys.names import SortColumn
from fastpart.shuffle.merging import FAN_IN, merge_streams
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.spill.disk import BatchFile, Disk

_Run = list[tuple[Extent, int]]  # Its segments, with their numbers of rows.


def sort_stream(tables: Iterable[pa.Table], columns: Sequence[SortColumn], disk: Disk) -> Iterator[pa.Table]:
    """Yield the rows in order, holding about one of ``tables`` at a time; ties keep their order."""
    ordered = (take_table(table, argsort_table(table, columns)) for table in tables)
    pending = [table for table in (next(ordered, None), next(ordered, None)) if table is not None]
    if len(pending) < 2:
        yield from pending
        return
    schema = pending[0].schema
    with ExitStack() as files:
        file = files.enter_context(closing(disk.new_file(schema)))
        runs = [_write(file, [table]) for table in chain((pending.pop(0) for _ in range(2)), ordered)]
        # Where single rows outweigh a segment, fewer runs are merged at once.
        largest = max(extent.size for run in runs for extent, _ in run)
        fan_in = max(min(FAN_IN, 2 * FAN_IN * disk.segment_bytes // largest), 2)
        while len(runs) > fan_in:
            old, file = file, files.enter_context(closing(disk.new_file(schema)))
            groups = [runs[at : at + fan_in] for at in range(0, len(runs), fan_in)]
            runs = [_write(file, _merge(old, group, columns)) for group in groups]
            old.close()
        yield from _merge(file, runs, columns)


def _write(file: BatchFile, tables: Iterable[pa.Table]) -> _Run:
    return [
        (file.write_batch(batch), batch.num_rows) for table in tables for batch, _ in file.segments(table)
    ]


def _merge(file: BatchFile, runs: list[_Run], columns: Sequence[SortColumn]) -> Iterator[pa.Table]:
    return merge_streams([starmap(file.read_batch, run) for run in runs], columns)
