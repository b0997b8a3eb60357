"""Rewrites several Parquet files as one, with the columns that they store and the settings that they were written with."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.commit.staging import StagingArea
from fastpart.io.copying import ChunkCopier
from fastpart.io.formats.parquet.writer import LOOKUP_ROW_GROUP_BYTES, ParquetOptions
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.fragments import plan_prefetch
from fastpart.io.sink import Sink
from fastpart.io.storage.fetch import open_unchanged
from fastpart.keys.names import SortColumn
from fastpart.layouts.folder.compaction.stored_file import StoredFile, find_declared_order, merge_file_schemas
from fastpart.layouts.folder.compaction.writer_settings import choose_parquet_options
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.write.transaction import stage_files
from fastpart.layouts.writing import WrittenFile
from fastpart.shuffle.within_partition import bind_single_partition_spec, shuffle_within_partition

_MIN_COPIED_ROW_GROUP_BYTES = 1 << 20  # Smaller row groups are slow to read, so they are decoded and merged.


@dataclass(frozen=True, kw_only=True)
class WriterChoice:
    """What the caller and the table ask of a file that is written again. All else is as in its inputs.

    Attributes:
        compression: The codec. None keeps that of most inputs.
        keeps_delta_encoding: Whether it may have that if one of its inputs does, whatever ``parquet`` says.
    """

    compression: str | None
    parquet: ParquetOptions
    keeps_delta_encoding: bool

    @classmethod
    def for_table(
        cls,
        naming: type[Layout] | None,
        layout: Layout | None,
        compression: str | None,
        delta_encoding: bool | None,
    ) -> Self:
        """``naming`` is the system whose buckets the files have, and ``layout`` is what their manifest says."""
        parquet = ParquetOptions(
            small_group_bytes=LOOKUP_ROW_GROUP_BYTES if layout and layout.is_sorted_by_key else None,
            delta_encoding=bool(delta_encoding),
            decimals_as_integers=naming.decimals_as_integers if naming else True,
        )
        keeps_delta_encoding = delta_encoding is None and naming is not None and naming.delta_encoding
        return cls(compression=compression, parquet=parquet, keeps_delta_encoding=keeps_delta_encoding)

    def make_sink(
        self, files: list[StoredFile], schema: pa.Schema, order: list[SortColumn], budget: Budget
    ) -> Sink:
        codecs = Counter(file.settings.codec for file in files if file.settings.codec)
        codec = self.compression or max(codecs, key=codecs.__getitem__, default="snappy")
        had_delta = any(origin.settings.has_delta_encoding for file in files for origin in file.inputs)
        delta_encoding = self.parquet.delta_encoding or (self.keeps_delta_encoding and had_delta)
        asked = replace(self.parquet, sorted_by=tuple(order), delta_encoding=delta_encoding)
        return Sink(
            "parquet", codec, budget.row_group_bytes, parquet=choose_parquet_options(files, schema, asked)
        )


@dataclass(frozen=True, kw_only=True)
class FileRewriter:
    """Writes merged files in a staging area. After a failure the commit discards that, and no input has changed. It pickles.

    Attributes:
        make_name: Gives a merged file's path from its first input's path, a number and a codec.
        order: The order to keep. None keeps what the footers declare.
        total_bytes: The size of all the files that may be merged.
    """

    staging: StagingArea
    make_name: Callable[[str, int, str], str]
    order: list[SortColumn] | None
    choice: WriterChoice
    total_bytes: int

    def write(
        self, files: list[StoredFile], number: int, budget: Budget, meter: ProgressMeter | None
    ) -> list[WrittenFile]:
        """Merge several files, or copy a single one."""
        with self.staging.task() as staging:
            if len(files) == 1:
                return [_copy(files[0], staging, budget, meter)]
            return self._merge(files, number, staging, budget, meter)

    def _merge(
        self,
        files: list[StoredFile],
        number: int,
        staging: StagingArea,
        budget: Budget,
        meter: ProgressMeter | None,
    ) -> list[WrittenFile]:
        files = [self._reopen(file) if file.origins else file for file in files]
        inputs = tuple(origin for file in files for origin in file.inputs)
        schema = merge_file_schemas(files)
        order = find_declared_order(files, schema.names) if self.order is None else self.order
        order = [column for column in order if column.name in schema.names]
        sink = self.choice.make_sink(files, schema, order, budget)
        # Merges run side by side, so each has threads, and memory for their row groups, by its share of the bytes.
        threads = budget.threads * sum(origin.size for origin in inputs) // max(self.total_bytes, 1)
        sink = replace(sink, threads=max(threads, 1)).limit_to_store(staging.folder)
        name = self.make_name(inputs[0].name, number, sink.compression)
        return stage_files(
            staging, sink, lambda _: name, 0, schema, self._read(files, schema, order, sink, budget, meter)
        )

    @staticmethod
    def _reopen(merged: StoredFile) -> StoredFile:
        """A merged file's footer is read only if it merges again, by when it has been uploaded."""
        reopened, _ = StoredFile.open(merged.fragment.file, merged.name, merged.size, ScanCache())
        return replace(reopened, origins=merged.origins)

    def _read(
        self,
        files: list[StoredFile],
        schema: pa.Schema,
        order: list[SortColumn],
        sink: Sink,
        budget: Budget,
        meter: ProgressMeter | None,
    ) -> Iterable[Any]:
        task_budget = budget.share(budget.threads)
        fragments = plan_prefetch(
            [replace(file.fragment, schema=schema) for file in files], None, task_budget.io_buffer_bytes
        )
        # Whoever asks for delta encoding wants all the rows to have it.
        if not order and not self.choice.parquet.delta_encoding:
            copier = ChunkCopier(sink, schema, budget, min_row_group_bytes=_MIN_COPIED_ROW_GROUP_BYTES)
            return copier.read(fragments, [None if file.origins else meter for file in files])
        batches = chain.from_iterable(
            fragment.batches(budget=budget, meter=None if file.origins else meter)
            for fragment, file in zip(fragments, files, strict=True)
        )
        if not order:
            return batches
        return shuffle_within_partition(
            bind_single_partition_spec(schema, sort_by=order), batches, task_budget.without_writer_buffers
        )


def _copy(file: StoredFile, staging: StagingArea, budget: Budget, meter: ProgressMeter | None) -> WrittenFile:
    fragment, max_bytes = file.fragment, staging.folder.store.max_file_bytes
    if max_bytes and file.size > max_bytes:
        raise ValueError(f"{fragment.file} is too large for its store to copy; rewrite it with Dataset.write")
    staged = staging.new_name()
    with open_unchanged(fragment.file, file.stamp) as old, staging.create(staged) as new:
        shutil.copyfileobj(old, new, budget.batch_bytes)
    if meter:
        meter.add(file.size)
    return WrittenFile(
        name=file.name, size=file.size, staged=staged, bucket=0, num_rows=fragment.num_rows or 0
    )
