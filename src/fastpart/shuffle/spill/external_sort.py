"""Sorts a stream that does not fit in memory: sorted runs on disk, then a stable merge.

The rows of a hot key are not merged. In each run they are adjacent, and they stay so in the result. So the first of
them stands for all in the merge, and the others wait in a file of their own, which is written once and read once.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import copy_table
from fastpart._arrow.take import take_table
from fastpart._kernels.aggregate.combine import group_runs
from fastpart._runtime.spill_files import Extent
from fastpart.keys.buffers import from_numbers, to_numbers, to_single_array
from fastpart.keys.names import SortColumn
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.shuffle.merging import FAN_IN, merge_streams
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.spill.disk import BatchFile, Disk

logger = logging.getLogger(__name__)

# A key is hot in a run if it has a sixteenth of this many evenly spaced rows.
_SAMPLED_ROWS = 256
_MIN_HOT_SAMPLES = _SAMPLED_ROWS // 16


class _Segment(NamedTuple):
    extent: Extent
    num_rows: int
    ties: "_Ties"


_Run = list[_Segment]
# For each row that stands for others, in ascending order: the rows that follow it, as a run in the file of ties.
_Ties = dict[int, _Run]


class _SortedRows(NamedTuple):
    rows: pa.Table
    ties: _Ties


def sort_stream(tables: Iterable[pa.Table], columns: Sequence[SortColumn], disk: Disk) -> Iterator[pa.Table]:
    """Yield the rows in order, holding about one of ``tables`` at a time. Ties keep their order."""
    sorted_tables = (take_table(table, argsort_table(table, columns)) for table in tables)
    first_tables = list(islice(sorted_tables, 2))
    if len(first_tables) < 2:  # One table needs no disk.
        yield from first_tables
        return
    schema = first_tables[0].schema
    with ExitStack() as files:

        def open_file() -> BatchFile:
            return files.enter_context(closing(disk.new_file(schema)))

        file, get_tie_file = open_file(), cache(open_file)
        runs = []
        while first_tables:  # Each is freed as soon as it is written.
            runs.append(_write_run(file, [_set_ties_aside(first_tables.pop(0), columns, get_tie_file)]))
        runs += [_write_run(file, [_set_ties_aside(table, columns, get_tie_file)]) for table in sorted_tables]
        fan_in = _choose_fan_in(runs, disk.segment_bytes)
        logger.debug(
            "External sort: wrote %d sorted runs, %d bytes; merging %d at a time",
            len(runs),
            file.size,
            fan_in,
        )
        while len(runs) > fan_in:
            if len(runs) < 2 * fan_in:  # Merging a few runs is enough, so the others are not written again.
                count = len(runs) - fan_in + 1
                logger.debug("External sort: merging %d runs into %d", len(runs), fan_in)
                runs[:count] = [_write_run(file, _merge_runs(file, runs[:count], columns))]
                break
            old_file, file = file, open_file()
            groups = [runs[start : start + fan_in] for start in range(0, len(runs), fan_in)]
            logger.debug("External sort: merging %d runs into %d", len(runs), len(groups))
            runs = [_write_run(file, _merge_runs(old_file, group, columns)) for group in groups]
            old_file.close()
        for rows, ties in _merge_runs(file, runs, columns):
            start = 0
            for row, segments in ties.items():
                yield rows[start : row + 1]
                for segment in segments:
                    yield get_tie_file().read_batch(segment.extent, segment.num_rows)
                start = row + 1
            if start < len(rows):
                yield rows[start:]


def _set_ties_aside(
    table: pa.Table, columns: Sequence[SortColumn], get_tie_file: Callable[[], BatchFile]
) -> _SortedRows:
    """Move the rows of a sorted table's hot keys to the file of ties, but for a few at each end."""
    sample = np.arange(0, table.num_rows, max(table.num_rows // _SAMPLED_ROWS, 1))
    keys = take_table(table.select(list(dict.fromkeys(column.name for column in columns))), sample)
    sort_keys: Any = make_sort_keys(keys, comparable="within_table")
    bounds = np.append(group_runs(sort_keys)[1], len(sample))
    kept, ties = [], {}
    start = num_kept = 0
    for key in np.flatnonzero(np.diff(bounds) >= _MIN_HOT_SAMPLES):
        first, last = int(sample[bounds[key]]), int(sample[bounds[key + 1] - 1])
        kept.append(table[start : first + 1])
        num_kept += first + 1 - start
        ties[num_kept - 1] = _write_run(get_tie_file(), [_SortedRows(table[first + 1 : last + 1], {})])
        start = last + 1
    # The copy joins the parts, each of which would otherwise be a segment.
    return _SortedRows(copy_table(pa.concat_tables([*kept, table[start:]])) if ties else table, ties)


def _choose_fan_in(runs: list[_Run], segment_bytes: int) -> int:
    """Merge fewer runs at once if single rows are so large that segments exceed their usual size."""
    largest_segment = max(segment.extent.size for run in runs for segment in run)
    return max(min(FAN_IN, 2 * FAN_IN * segment_bytes // largest_segment), 2)


def _write_run(file: BatchFile, tables: Iterable[_SortedRows]) -> _Run:
    run = []
    for rows, ties in tables:
        start = 0
        for batch, _ in file.split_into_segments(rows):
            stop = start + batch.num_rows
            ties_here = {row - start: segments for row, segments in ties.items() if start <= row < stop}
            run.append(_Segment(file.write_batch(batch), batch.num_rows, ties_here))
            start = stop
    return run


def _merge_runs(file: BatchFile, runs: list[_Run], columns: Sequence[SortColumn]) -> Iterator[_SortedRows]:
    def read(segment: _Segment) -> pa.Table:
        return file.read_batch(segment.extent, segment.num_rows)

    if not any(segment.ties for run in runs for segment in run):
        for merged in merge_streams([map(read, run) for run in runs], columns):
            yield _SortedRows(merged, {})
        return
    # A row that stands for ties carries their number through the merge, in an extra column. Other rows have 0.
    ties_by_number: list[_Run] = [[]]

    def read_with_numbers(segment: _Segment) -> pa.Table:
        rows, numbers = read(segment), np.zeros(segment.num_rows, np.int32)
        for row, segments in segment.ties.items():
            numbers[row] = len(ties_by_number)
            ties_by_number.append(segments)
        unused_name = max(rows.column_names, key=len) + " ties"
        return rows.append_column(unused_name, from_numbers(numbers))

    for merged in merge_streams([map(read_with_numbers, run) for run in runs], columns):
        last_column = merged.num_columns - 1
        numbers = to_numbers(to_single_array(merged.column(last_column)))
        ties = {row: ties_by_number[numbers[row]] for row in np.flatnonzero(numbers).tolist()}
        yield _SortedRows(merged.remove_column(last_column), ties)
