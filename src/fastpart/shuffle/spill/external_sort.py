"""Sorts a stream that does not fit in memory: sorted runs on disk, then a stable merge."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice, starmap
from typing import NamedTuple

import pyarrow as pa

from fastpart._arrow.take import take_table
from fastpart._runtime.spill_files import Extent
from fastpart.keys.names import SortColumn
from fastpart.shuffle.merging import FAN_IN, merge_streams
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.spill.disk import BatchFile, Disk

logger = logging.getLogger(__name__)


class _Segment(NamedTuple):
    extent: Extent
    num_rows: int


_Run = list[_Segment]


def sort_stream(tables: Iterable[pa.Table], columns: Sequence[SortColumn], disk: Disk) -> Iterator[pa.Table]:
    """Yield the rows in order, holding about one of ``tables`` at a time. Ties keep their order."""
    sorted_tables = (take_table(table, argsort_table(table, columns)) for table in tables)
    first_tables = list(islice(sorted_tables, 2))
    if len(first_tables) < 2:  # One table needs no disk.
        yield from first_tables
        return
    schema = first_tables[0].schema
    with ExitStack() as files:
        file = files.enter_context(closing(disk.new_file(schema)))
        runs = []
        while first_tables:  # Each is freed as soon as it is written.
            runs.append(_write_run(file, [first_tables.pop(0)]))
        runs += [_write_run(file, [table]) for table in sorted_tables]
        fan_in = _choose_fan_in(runs, disk.segment_bytes)
        logger.debug(
            "External sort: wrote %d sorted runs, %d bytes; merging %d at a time",
            len(runs),
            file.size,
            fan_in,
        )
        while len(runs) > fan_in:
            old_file, file = file, files.enter_context(closing(disk.new_file(schema)))
            groups = [runs[start : start + fan_in] for start in range(0, len(runs), fan_in)]
            logger.debug("External sort: merging %d runs into %d", len(runs), len(groups))
            runs = [_write_run(file, _merge_runs(old_file, group, columns)) for group in groups]
            old_file.close()
        yield from _merge_runs(file, runs, columns)


def _choose_fan_in(runs: list[_Run], segment_bytes: int) -> int:
    """Merge fewer runs at once if single rows are so large that segments exceed their usual size."""
    largest_segment = max(segment.extent.size for run in runs for segment in run)
    return max(min(FAN_IN, 2 * FAN_IN * segment_bytes // largest_segment), 2)


def _write_run(file: BatchFile, tables: Iterable[pa.Table]) -> _Run:
    run = []
    for table in tables:
        for batch, _ in file.split_into_segments(table):
            run.append(_Segment(file.write_batch(batch), batch.num_rows))
    return run


def _merge_runs(file: BatchFile, runs: list[_Run], columns: Sequence[SortColumn]) -> Iterator[pa.Table]:
    return merge_streams([starmap(file.read_batch, run) for run in runs], columns)
