"""Gives a sink the row groups of Parquet files as they are encoded, wherever decoding them would change nothing."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._arrow.row_sets import RowSet, drop_rows
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.errors import FooterError, NotCopyableError
from fastpart.io.formats.access import translate_read_errors
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.interface import FileMetadata
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.parquet.copyable import (
    CopyableFile,
    CopyableRowGroup,
    list_leaf_types,
)
from fastpart.io.formats.parquet.encoded_chunks import BLOCK_BYTES, EncodedChunk, verify_checksums
from fastpart.io.formats.parquet.footer_checks import check_footer
from fastpart.io.formats.parquet.joining import EncodedColumns, FileTemplate, encode_row_groups
from fastpart.io.formats.registry import DEFAULT_FORMAT
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.fragments import Fragment
from fastpart.io.sink import PartlyEncodedRows, Sink
from fastpart.io.storage.fetch import open_unchanged
from fastpart.io.storage.location import Location
from fastpart.keys.nested import leaf_arrays

logger = logging.getLogger(__name__)

_METADATA_BYTES_PER_CHUNK = 2 << 10  # In Python objects, which are held until the footer is written.
_MAX_GROUP_ROWS = 64 << 20  # pyarrow cuts a longer row group in two.


def has_cheap_reads(file: Location) -> bool:
    """Tell whether a small read of a file costs so little that it needs no buffer."""
    return not file.store.read_buffer_bytes(BLOCK_BYTES)


def check_parquet_footer(file: Location, metadata: FileMetadata) -> None:
    """Read a file's footer again, and raise for the damage on which pyarrow would abort. ``metadata`` holds the footer."""
    with (
        translate_read_errors(file, DEFAULT_FORMAT, CsvOptions()),
        open_unchanged(file, metadata.stamp) as stream,
    ):
        check_footer(stream, metadata.footer.schema)


def find_untouched_row_groups(fragment: Fragment, positions: RowSet) -> dict[int, int]:
    """Return the row count of each row group, by its number, that has rows and none of them at ``positions``."""
    untouched, start = {}, 0
    for number, size in enumerate(fragment.metadata.row_groups or ()):
        if size.num_rows and not positions.mark(start, size.num_rows).any():
            untouched[number] = size.num_rows
        start += size.num_rows
    return untouched


@dataclass(frozen=True)
class CopiedRowGroup:
    """A row group that can be copied, once."""

    fragment: Fragment  # Of this row group alone.
    stored: CopyableRowGroup
    keeps_sorting: bool
    budget: Budget

    def prepare(self, meter: ProgressMeter | None) -> list[Sequence[EncodedColumns]]:
        """Make the checks that need its pages, and return it as a `RowGroupTask` does."""
        fragment, chunks, metadata = self.fragment, self.stored.chunks, self.stored.metadata
        with translate_read_errors(fragment.file, fragment.format, fragment.csv), self._open() as stream:
            verify_checksums(stream, chunks)
        self._drop_statistics_that_miss_nan()
        if meter:
            meter.add(fragment.size)
        sorting_columns = metadata.sorting_columns if self.keeps_sorting else None
        return [[EncodedColumns(self._open(), chunks, metadata.num_rows, sorting_columns)]]

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        with open_unchanged(self.fragment.file, self.fragment.metadata.stamp) as stream:
            yield stream

    def _drop_statistics_that_miss_nan(self) -> None:
        """Spark orders NaN last, but most writers leave it out of the statistics. Only the values can tell of one."""
        chunks = iter(self.stored.chunks)
        suspects: dict[str, dict[int, EncodedChunk]] = {}  # By column, and by position among its leaves.
        for column in self.fragment.schema:
            for position, leaf_type in enumerate(list_leaf_types(column.type)):
                chunk = next(chunks)
                if _is_float(leaf_type) and (chunk.metadata.statistics or chunk.column_index):
                    suspects.setdefault(column.name, {})[position] = chunk
        if not suspects:
            return
        for batch in self.fragment.batches(list(suspects), budget=self.budget):
            for values, by_position in zip(batch.columns, suspects.values(), strict=True):
                leaves = leaf_arrays(values)
                for position, chunk in by_position.items():
                    if _holds_nan(leaves[position]):
                        chunk.drop_statistics()


def _holds_nan(values: pa.Array) -> bool:
    """Importing pyarrow.compute takes longer than the whole check, so it only tells a NaN from what lies under a null."""
    if not len(values):
        return False
    width = values.type.byte_width
    numbers = np.frombuffer(values.buffers()[1], f"f{width}", len(values), values.offset * width)
    return bool(np.isnan(numbers).any() and pc.is_nan(values).true_count)


def _is_float(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type.value_type if pa.types.is_dictionary(data_type) else data_type)


class ChunkCopier:
    """Finds the row groups that can be copied into files that a sink writes with a schema. Threads may share it.

    It keeps the last few footers, since a large file is cut into several fragments, and holds nothing open.
    Row groups that average less than ``min_row_group_bytes`` are decoded, so that the sink merges them.
    If the sink declares an order, the caller vouches that the rows have it.
    """

    def __init__(
        self,
        sink: Sink,
        schema: pa.Schema,
        budget: Budget,
        min_row_group_bytes: int = 0,
    ) -> None:
        self._sink, self._schema, self._budget = sink, schema, budget
        self._min_row_group_bytes = min_row_group_bytes
        self._template: FileTemplate | None = None
        self._files: JobCache[CopyableFile] = JobCache()

    def read(self, fragments: Sequence[Fragment], meters: Iterable[ProgressMeter | None]) -> Iterable[Any]:
        """Return the fragments' rows for `Sink.write`: as row groups where they can be copied, and else as batches.

        Each fragment advances its own of the ``meters`` by its size.
        """
        copies = self.find_copies(fragments)
        items = chain.from_iterable(
            [partial(group.prepare, meter) for group in groups]
            or fragment.batches(budget=self._budget, meter=meter)
            for fragment, groups, meter in zip(fragments, copies, meters, strict=False)
        )
        return self._as_rows(items) if any(copies) else items

    def read_without(self, fragment: Fragment, positions: RowSet) -> Iterable[Any]:
        """Return a file's rows for `Sink.write`, less those at ``positions``. Only row groups that lose one are decoded."""
        fragment = fragment.open()
        untouched = find_untouched_row_groups(fragment, positions)
        groups = self.find_copies([fragment])[0] if untouched else []
        if not groups:
            return drop_rows(fragment.batches(budget=self._budget), positions)

        def list_items() -> Iterator[Any]:
            for group in groups:
                if group.stored.number in untouched:
                    yield partial(group.prepare, None)
                    continue
                batches = group.fragment.batches(budget=self._budget)
                yield from drop_rows(batches, positions, group.fragment.first_row)

        return self._as_rows(list_items())

    def read_with_column(
        self,
        fragments: Sequence[Fragment],
        inputs: Sequence[str],
        compute: Callable[[pa.RecordBatch, int], pa.Array],
        meter: ProgressMeter | None,
    ) -> PartlyEncodedRows | None:
        """Return the fragments' row groups with the schema's last column added, or None unless all can be copied.

        ``compute`` makes that column from a batch of the ``inputs`` columns and the number of rows before it.
        """
        copies = self.find_copies(fragments, decoded_columns=inputs)
        if any(fragment.num_rows and not groups for fragment, groups in zip(fragments, copies, strict=True)):
            return None
        groups = list(chain.from_iterable(copies))
        counts = [group.stored.metadata.num_rows for group in groups]
        if not groups:
            return None
        schema = pa.schema([self._schema.field(len(self._schema) - 1)])
        max_rows = min(self._sink.row_group_bytes // schema.field(0).type.byte_width, _MAX_GROUP_ROWS)
        if max(counts) > max_rows:
            logger.debug("decoding, since the new column of a row group of %d rows is too large", max(counts))
            return None
        has_page_index = any(group.stored.chunks[0].offset_index for group in groups)
        options = replace(self._sink.parquet, has_page_index=has_page_index)
        writer = replace(self._sink, parquet=options).prepare_writer(schema)

        def add_column(group: CopiedRowGroup, rows_before: int) -> list[Sequence[EncodedColumns]]:
            arrays = []
            for batch in group.fragment.batches(inputs, budget=self._budget):
                arrays.append(compute(batch, rows_before))
                rows_before += len(batch)
            (added,) = encode_row_groups(
                writer, pa.Table.from_arrays([pa.chunked_array(arrays)], schema=schema)
            )
            (copied,) = group.prepare(meter)
            return [[*copied, *added]]

        starts = accumulate(counts, initial=0)
        return self._as_rows([partial(add_column, *pair) for pair in zip(groups, starts, strict=False)])

    def _as_rows(self, items: Iterable[Any]) -> PartlyEncodedRows:
        assert self._template is not None
        return PartlyEncodedRows(self._template, items)

    def find_copies(
        self, fragments: Sequence[Fragment], decoded_columns: Sequence[str] = ()
    ) -> list[list[CopiedRowGroup]]:
        """Return the row groups of each of one output file's fragments; or none, for one that must be decoded."""
        copies: list[list[CopiedRowGroup]] = []
        chunks_left = self._budget.io_buffer_bytes // _METADATA_BYTES_PER_CHUNK
        for fragment in fragments:
            try:
                groups = self._find_row_groups(fragment, chunks_left, bool(decoded_columns))
            except NotCopyableError as reason:
                logger.debug("decoding %s: %s", fragment.name, reason)
                groups = []
            else:
                logger.debug("copying %d row groups of %s", len(groups), fragment.name)
            chunks_left -= sum(len(group.stored.chunks) for group in groups)
            copies.append(groups)
        return copies

    def _find_row_groups(
        self, fragment: Fragment, max_chunks: int, is_decoded_too: bool
    ) -> list[CopiedRowGroup]:
        fragment = self._open_if_read_as_stored(fragment)
        sizes = fragment.metadata.row_groups or ()
        numbers = fragment.row_groups or range(len(sizes))
        if fragment.size < len(numbers) * self._min_row_group_bytes:
            raise NotCopyableError("its row groups are small, and are better merged")
        max_bytes = self._sink.max_file_bytes
        if max_bytes and any(2 * sizes[number].stored_bytes > max_bytes for number in numbers):
            raise NotCopyableError("a row group is too large for the output's store")
        self._template = template = self._template or self._sink.make_template(self._schema)
        if template is None:
            raise NotCopyableError("the output cannot be made of column chunks")
        if len(numbers) * len(template.leaves) > max_chunks:
            raise NotCopyableError("the metadata of its column chunks would pass the memory limit")
        with (
            translate_read_errors(fragment.file, fragment.format, fragment.csv),
            open_unchanged(fragment.file, fragment.metadata.stamp) as stream,
        ):
            key = fragment.file.path, fragment.metadata.stamp
            try:
                file = self._files.get(key)
                if file is None:
                    file = CopyableFile(stream, fragment.schema, template)
                    self._files.add(key, file)
                found = file.find_row_groups(stream, numbers, self._sink.compression, self._sink.parquet)
            except FooterError as error:  # Decoding raises its own error, if it needs what is damaged.
                raise NotCopyableError(str(error)) from None
        leaf_types = (leaf for data_type in fragment.schema.types for leaf in list_leaf_types(data_type))
        if is_decoded_too or any(map(_is_float, leaf_types)):
            fragment = fragment.open(keeps_footer=True)  # Or else each row group would parse it again.
        return [
            CopiedRowGroup(
                replace(
                    fragment,
                    row_groups=range(group.number, group.number + 1),
                    size=sizes[group.number].stored_bytes,
                ),
                group,
                keeps_sorting=bool(self._sink.parquet.sorted_by),
                budget=self._budget,
            )
            for group in found
        ]

    def _open_if_read_as_stored(self, fragment: Fragment) -> Fragment:
        """Raise unless reading the fragment yields each of its file's columns with nothing checked or changed."""
        if type(fragment) is not Fragment or not fragment.file_format.has_row_groups:
            raise NotCopyableError("it is not a plain Parquet file")
        if not has_cheap_reads(fragment.file):
            raise NotCopyableError("each of the many small reads would be a request to its store")
        fragment = fragment.open()
        metadata, logical_types = fragment.metadata, fragment.metadata.logical_types
        if logical_types.unsupported or logical_types.legacy_calendar_columns or logical_types.int96:
            raise NotCopyableError("it has INT96 times, Spark's old calendar or a type that Arrow lacks")
        names, types = metadata.schema.names, metadata.schema.types
        if list(metadata.stored_names or ()) != names or len(set(names)) < len(names):
            raise NotCopyableError(
                "it has a pandas index that is not read as it is stored, or repeats a name"
            )
        written = self._schema.names[: len(names)], self._schema.types[: len(names)]
        if (names, types) != (fragment.schema.names, fragment.schema.types) or (names, types) != written:
            raise NotCopyableError("its columns are read with other names or types than it stores")
        if folder_values(fragment.name):
            raise NotCopyableError("its folders give the values of some columns")
        return fragment
