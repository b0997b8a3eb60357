"""Reads a task's fragments in order, and joins the rows of small files into one batch.

A table with a folder a day has thousands of files of a few thousand rows. Batch by batch, each would cost more Python
time than its decoding takes. So one file is opened in full, and the files after it that have the same schema are read
by the plan that was made for it. Whatever does not fit that plan, or fails under it, is read by `Fragment.batches`.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.errors import FileChangedError
from fastpart.io.formats.access import READ_ERRORS, make_changed_error
from fastpart.io.formats.interface import SmallFileReader, StatisticsReader
from fastpart.io.scan.column_mapping import ColumnMapping
from fastpart.io.scan.fragments import Fragment
from fastpart.io.scan.pruning import (
    RowFilter,
    choose_row_groups,
    get_statistics_readers,
    passes_listed_statistics,
    prune_row_groups,
)
from fastpart.io.storage.location import Location

logger = logging.getLogger(__name__)

_MAX_JOINED_BYTES = (
    16 << 20
)  # Each batch costs the later steps a fraction of a millisecond, so more would save little.


class FileRows(NamedTuple):
    """The rows of one file, or the one batch that holds those of several small files.

    Attributes:
        batches: They must be read to their end before the next files are asked for.
        row_counts: For each of the files, its rows in that one batch; None if they come in any number of batches.
    """

    files: list[Location]
    batches: Batches
    row_counts: list[int] | None = None


class _SmallFilePlan(NamedTuple):
    """How to read the files that are like an example."""

    example: Fragment
    mapping: ColumnMapping
    reader: SmallFileReader
    statistics_readers: list[StatisticsReader]
    partition_columns: frozenset[str]  # The wanted columns that the files lack.


class _SmallFile(NamedTuple):
    plan: _SmallFilePlan
    fragment: Fragment
    rows: pa.Table  # As they are stored.
    num_bytes: int
    constants: dict[str, pa.Scalar]


class _Run:
    """Holds small files of one plan, up to ``max_bytes``, until they are joined."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._files: list[_SmallFile] = []
        self._num_bytes = 0

    def has_room_for(self, file: _SmallFile) -> bool:
        if not self._files:
            return True
        return file.plan is self._files[0].plan and self._num_bytes + file.num_bytes <= self._max_bytes

    def add(self, file: _SmallFile) -> None:
        if file.rows.num_rows:
            self._files.append(file)
            self._num_bytes += file.num_bytes

    def take_files(self) -> list[_SmallFile]:
        files, self._files, self._num_bytes = self._files, [], 0
        return files


@dataclass(frozen=True)
class FragmentReader:
    """Reads some columns of the row groups that may pass some filters. It holds nothing between calls."""

    columns: Sequence[str] | None
    filters: Sequence[RowFilter]
    budget: Budget
    meter: ProgressMeter | None

    def read_file(self, fragments: Sequence[Fragment]) -> Batches:
        """Yield the rows of some fragments of one file, batch by batch."""
        for fragment in fragments:
            if not self.filters:
                yield from self._read_batches(fragment)
            elif fragment.is_open or passes_listed_statistics(fragment, self.filters):
                with fragment.hold_open() as opened:
                    yield from self._read_pruned(opened)

    def read_files(self, files: Sequence[Sequence[Fragment]]) -> Iterator[FileRows]:
        """Yield the rows of these files, each given as its fragments. Small files come several to a batch."""
        run = _Run(max_bytes=min(self.budget.batch_bytes, _MAX_JOINED_BYTES))
        plan = self._find_earlier_plan(files[0][0])
        for fragments in files:
            fragment = fragments[0]
            if len(fragments) > 1 or not self._may_be_small(fragment, len(files)):
                yield from self._join(run)
                yield FileRows([fragment.file], self.read_file(fragments))
                continue
            if self.filters and not fragment.is_open and not passes_listed_statistics(fragment, self.filters):
                continue
            small_file = self._open_and_read(plan, fragment)
            if small_file is None:
                with fragment.hold_open() as opened:
                    plan = self._get_plan(opened)
                    small_file = self._read(plan, fragment, opened.metadata.stream, opened.metadata.footer)
                    if small_file is None:
                        plan = None  # The next file is likely to be as large.
                        yield from self._join(run)
                        yield FileRows([fragment.file], self._read_pruned(opened))
                        continue
                self._share_plan(small_file.plan, fragment)
            if not run.has_room_for(small_file):
                yield from self._join(run)
            run.add(small_file)
        yield from self._join(run)

    def _read_batches(self, fragment: Fragment) -> Batches:
        return fragment.batches(self.columns, budget=self.budget, meter=self.meter)

    def _read_pruned(self, opened: Fragment) -> Batches:
        for kept in prune_row_groups(opened, self.filters):
            yield from self._read_batches(kept)

    def _may_be_small(self, fragment: Fragment, num_files: int) -> bool:
        """A filter may leave little of a large file. Without one, a file that has no other to join gains nothing."""
        is_promising = bool(self.filters) or (num_files > 1 and fragment.size <= self.budget.batch_bytes)
        return is_promising and fragment.can_be_held_open and not fragment.has_deleted_rows

    @property
    def _wanted(self) -> object:
        """All that a plan depends on, apart from the files."""
        return self.columns, [row_filter.schema for row_filter in self.filters]

    def _get_plan(self, opened: Fragment) -> _SmallFilePlan | None:
        plans = opened.get_cache().small_file_plans
        return opened.get_shared(plans, lambda _: self._make_plan(opened), self._wanted)

    def _share_plan(self, plan: _SmallFilePlan, fragment: Fragment) -> None:
        """Let other tasks try this plan on their first file, before they know its schema."""
        key = fragment.make_cache_key(self._wanted)
        fragment.get_cache().small_file_plans.add(key, plan, keep_alive=fragment.schema_objects)

    def _find_earlier_plan(self, fragment: Fragment) -> _SmallFilePlan | None:
        return fragment.get_cache().small_file_plans.get(fragment.make_cache_key(self._wanted))

    def _make_plan(self, opened: Fragment) -> _SmallFilePlan | None:
        if not opened.metadata.schema or not opened.num_rows:  # Such a file need not have the wanted columns.
            return None
        mapping = opened.get_mapping(self.columns)
        # Only a flat column's conversion is sure to be the same for all files with one schema.
        converts_nested = not mapping.trusts_types and any(field.type.num_fields for field in mapping.schema)
        if mapping.dictionary_columns or converts_nested or opened.metadata.logical_types.range_indexes:
            return None
        reader = opened.file_format.make_small_file_reader(opened.metadata, mapping.positions)
        if reader is None:
            return None
        lacking = frozenset(column.field.name for column in mapping.columns if column.name_in_file is None)
        # The cache will hold the plan, so the plan must not hold the cache or the file.
        example = replace(opened, cache=None, metadata=replace(opened.metadata, stream=None, footer=None))
        return _SmallFilePlan(example, mapping, reader, get_statistics_readers(opened, self.filters), lacking)

    def _open_and_read(self, plan: _SmallFilePlan | None, fragment: Fragment) -> _SmallFile | None:
        if plan is None:
            return None
        file = fragment.file
        try:
            with file.open() as stream:
                stamp = file.store.stamp_open_file(file.path, stream)
                if fragment.is_open and stamp != fragment.metadata.stamp:
                    return None
                small_file = self._read(plan, fragment, stream, footer=None)
                if file.store.stamp_open_file(file.path, stream) != stamp:
                    raise make_changed_error(file)
                return small_file
        except FileChangedError:
            raise
        except OSError:
            return None

    def _read(
        self, plan: _SmallFilePlan | None, fragment: Fragment, stream: Any, footer: Any
    ) -> _SmallFile | None:
        """Return None for a file that must be read batch by batch, which also explains any error."""
        if plan is None:
            return None

        def choose(footer: Any, num_row_groups: int) -> Sequence[int]:
            candidates = fragment.row_groups or range(num_row_groups)
            if not self.filters:
                return candidates
            return choose_row_groups(fragment.name, footer, candidates, self.filters, plan.statistics_readers)

        try:
            constants = fragment.get_constants(plan.mapping) if plan.partition_columns else {}
            if constants.keys() != plan.partition_columns:
                return None
            rows = plan.reader.read(stream, footer, choose, self.budget)
        except READ_ERRORS as error:
            logger.debug("reading %s again batch by batch, since %s", fragment.name, error)
            return None
        return (
            None
            if rows is None
            else _SmallFile(plan, fragment, rows, rows.get_total_buffer_size(), constants)
        )

    def _join(self, run: _Run) -> Iterator[FileRows]:
        """Empty the run, and yield its files as one batch."""
        files = run.take_files()
        if not files:
            return
        fragments = [file.fragment for file in files]
        row_counts = [file.rows.num_rows for file in files]
        try:
            batch = _make_batch(files)
        except READ_ERRORS as error:  # Only a file's own reading can say where a refused value lies.
            logger.debug("reading %d files again batch by batch, since %s", len(fragments), error)
            batch = None
        del files  # The batch is a copy of their rows.
        if batch is None:
            yield from (FileRows([fragment.file], self.read_file([fragment])) for fragment in fragments)
            return
        if self.meter:
            self.meter.add(sum(fragment.size for fragment in fragments))
        yield FileRows([fragment.file for fragment in fragments], iter([batch]), row_counts)


def _make_batch(files: list[_SmallFile]) -> pa.RecordBatch:
    def repeat_constants(column: pa.Field, num_rows: int) -> pa.Array:
        return pa.concat_arrays(
            [pa.repeat(file.constants[column.name], file.rows.num_rows) for file in files]
        )

    batches = [batch for file in files for batch in file.rows.to_batches()]
    stored = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    plan = files[0].plan
    return plan.example.apply_mapping(stored, plan.mapping, repeat_constants, rows_before=0)
