"""Sorts a stream that does not fit in memory: sorted runs on disk, then a stable merge."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastpart.io.batches import copied
from fastpart.io.take import take_table
from fastpart.keys.names import SortColumn
from fastpart.shuffle.ordering import sorted_rows
from fastpart.shuffle.spill.disk import Disk, Extent, SpillFile

# A merge holds up to one segment of each run, and loads as many again at each step.
FAN_IN = 16


class _Run(NamedTuple):
    segments: list[tuple[Extent, int]]  # With their numbers of rows.
    heads: pa.Table  # The sort columns of each segment's first row.


def sort_stream(tables: Iterable[pa.Table], columns: Sequence[SortColumn], disk: Disk) -> Iterator[pa.Table]:
    """Yield the rows in order, holding about one of ``tables`` at a time; ties keep their order."""
    ordered = (take_table(table, sorted_rows(table, columns)) for table in tables)
    pending = [table for table in (next(ordered, None), next(ordered, None)) if table is not None]
    if len(pending) < 2:
        yield from pending
        return
    schema, names = pending[0].schema, list(dict.fromkeys(column.name for column in columns))
    with ExitStack() as files:
        file = files.enter_context(closing(disk.new_file(schema)))
        runs = [_write(file, [table], names) for table in chain((pending.pop(0) for _ in range(2)), ordered)]
        # Where single rows outweigh a segment, fewer runs are merged at once.
        largest = max(extent.size for run in runs for extent, _ in run.segments)
        fan_in = max(min(FAN_IN, 2 * FAN_IN * disk.segment_bytes // largest), 2)
        while len(runs) > fan_in:
            old, file = file, files.enter_context(closing(disk.new_file(schema)))
            groups = [runs[at : at + fan_in] for at in range(0, len(runs), fan_in)]
            runs = [_write(file, _merge(old, group, columns, fan_in), names) for group in groups]
            old.close()
        yield from _merge(file, runs, columns, fan_in)


def _write(file: SpillFile, tables: Iterable[pa.Table], names: list[str]) -> _Run:
    segments, heads = [], []
    for table in tables:
        batches = [batch for batch, _ in file.segments(table)]
        segments += [(file.write_batch(batch), batch.num_rows) for batch in batches]
        heads.append(copied(pa.Table.from_batches([batch.select(names).slice(0, 1) for batch in batches])))
    return _Run(segments, pa.concat_tables(heads))


def _merge(
    file: SpillFile, runs: list[_Run], columns: Sequence[SortColumn], fan_in: int
) -> Iterator[pa.Table]:
    """Load segments in the order of their heads. All that sorts before the next segment's head is then final."""
    segments = [segment for run in runs for segment in run.segments]
    heads = pa.concat_tables(run.heads for run in runs)
    schedule = sorted_rows(heads, columns).tolist()
    loaded: dict[int, pa.Table] = {}
    for step in range(0, len(schedule), fan_in):
        loaded |= {at: file.read_batch(*segments[at]) for at in schedule[step : step + fan_in]}
        # In the order of the runs, which is what settles ties.
        loaded = dict(sorted(loaded.items()))
        pool = pa.concat_tables(loaded.values())
        if step + fan_in >= len(schedule):
            yield take_table(pool, sorted_rows(pool, columns))
            return
        upcoming, keys = schedule[step + fan_in], pool.select(heads.schema.names)
        place = sum(table.num_rows for at, table in loaded.items() if at < upcoming)
        rows = sorted_rows(pa.concat_tables([keys[:place], heads.slice(upcoming, 1), keys[place:]]), columns)
        rows = rows[: np.flatnonzero(rows == place)[0]]
        rows -= rows > place
        ends = np.cumsum([table.num_rows for table in loaded.values()])
        used = np.bincount(np.searchsorted(ends, rows, side="right"), minlength=len(loaded)).tolist()
        loaded = {
            at: table.slice(count)
            for (at, table), count in zip(loaded.items(), used, strict=True)
            if count < table.num_rows
        }
        yield take_table(pool, rows)
