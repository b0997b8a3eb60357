"""Writes the files of a bucketed folder: casts the rows, and cuts each sorted bucket into one file for each partition folder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, cast_batches
from fastpart._runtime.threads import run_each
from fastpart.io.commit.protocol import Change
from fastpart.io.commit.staging import StagingArea
from fastpart.io.partition_paths import NULL_FOLDER, folder_name, is_hidden
from fastpart.io.scan.files import Files
from fastpart.io.text_types import empty_as_null
from fastpart.keys import logical_type
from fastpart.keys.order import ascending_rows, is_not_negative_zero
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.layouts.conforming import cast_to_stored_type
from fastpart.layouts.folder.guessed_types import check_new_values
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.write.modes import ModeRules
from fastpart.layouts.folder.write.transaction import FolderWriter, stage_files
from fastpart.layouts.writing import Distribution, TableAfterWrite, TableWriter, WrittenFile


class _FolderRows(NamedTuple):
    folder: str  # Such as "day=1/", or empty.
    rows: pa.RecordBatch  # Without the partition columns.


@dataclass(frozen=True, kw_only=True)
class BucketWriter(FolderWriter, TableWriter):
    """One write to a bucketed folder. It pickles, and holds nothing open.

    Attributes:
        layout: That of these rows, which lack any partition columns that the target's own folders give.
        change: What the write's mode does to the files and the manifest that are there.
        write_empty: Whether a bucket with no rows gets a file too.
    """

    layout: Layout
    change: ModeRules
    write_empty: bool

    # Before the shuffle.

    def prepare_rows(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        for batch in cast_batches(map(self._check_and_pad, batches), self.schema, cast_to_stored_type):
            for name in self.layout.partition_by:
                if logical_type(batch[name].type) == pa.string():
                    # Null and "" share a folder, so they must sort as one value.
                    batch = batch.set_column(
                        batch.schema.get_field_index(name), name, empty_as_null(batch[name])
                    )
            for name, sign_name in self._sign_columns.items():
                batch = batch.append_column(sign_name, is_not_negative_zero(batch[name]))
            yield batch

    @property
    def prepared_schema(self) -> pa.Schema:
        signs = [pa.field(name, pa.bool_()) for name in self._sign_columns.values()]
        return pa.schema([*self.schema, *signs], self.schema.metadata)

    @property
    def distribution(self) -> Distribution:
        return Distribution(
            self.layout.partitioner, self.layout.by, [*self._folder_order, *self.layout.sort_by]
        )

    @property
    def _folder_order(self) -> list[str]:
        """The columns by which a bucket is sorted first, so that the rows of each partition folder come together."""
        return [*self.layout.partition_by, *self._sign_columns.values()]

    @cached_property
    def _sign_columns(self) -> dict[str, str]:
        """Spark gives -0.0 a folder of its own, but sorts it as 0.0. So each float partition column needs a second sort key."""
        floats = [
            name for name in self.layout.partition_by if pa.types.is_floating(self.schema.field(name).type)
        ]
        return {name: f"fastpart: sign of {name}" for name in floats}

    def _check_and_pad(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The source's columns come first in `schema`. Those of the table that it lacks are added as nulls."""
        for name in self.layout.guessed_types:
            position = self.schema.get_field_index(name)
            check_new_values(self.layout, self.schema.field(position), batch.column(position))
        for position in range(batch.num_columns, len(self.schema)):
            column = self.schema.field(position)
            batch = batch.append_column(column, pa.nulls(len(batch), column.type))
        return batch

    # After the shuffle.

    @property
    def writes_empty_partitions(self) -> bool:
        return False

    def write_partition(
        self, staging: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        slices = (each for batch in batches if batch.num_rows for each in self._split_by_folder(batch))
        files = []
        for folder, same_folder in groupby(slices, lambda each: each.folder):
            files += self._write_files(
                staging, self.target.prefix + folder, partition, (each.rows for each in same_folder)
            )
        return files

    def write_missing_files(self, staging: StagingArea, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        written = {(file.name[: file.name.rfind("/") + 1], file.bucket) for file in files}
        folders = (
            sorted({folder for folder, _ in written}) if self.layout.partition_by else [self.target.prefix]
        )
        if self.write_empty:
            buckets = range(self.layout.num_buckets)
        elif not files and not self.change.keeps_old_files:
            buckets = range(1)  # Readers that ignore the manifest take the table's schema from a file.
        else:
            return []
        missing = [
            (folder, bucket) for folder in folders for bucket in buckets if (folder, bucket) not in written
        ]
        empty_files = run_each(lambda place: self._write_files(staging, *place, batches=[]), missing)
        return [file for one in empty_files for file in one]

    def _split_by_folder(self, batch: pa.RecordBatch) -> Iterator[_FolderRows]:
        stored = batch if self._file_columns is None else batch.select(self._file_columns)
        if not self.layout.partition_by:
            yield _FolderRows("", stored)
            return
        starts_folder = ascending_rows(
            make_sort_keys(batch.select(self._folder_order), comparable="within_table", allow_signed=True)
        )
        starts = [0, *(np.flatnonzero(starts_folder) + 1).tolist()]
        stops = [*starts[1:], batch.num_rows]
        names_by_level = [
            self._name_folders(batch.schema.field(name), batch[name].take(starts))
            for name in self.layout.partition_by
        ]
        for start, stop, *names in zip(starts, stops, *names_by_level, strict=True):
            yield _FolderRows("/".join(names) + "/", stored.slice(start, stop - start))

    def _name_folders(self, column: pa.Field, values: pa.Array) -> Iterator[str]:
        for text in self.layout.format_folder_values(column, values):
            name = folder_name(self.layout.format_folder_column(column.name), text)
            if is_hidden(name) or text == NULL_FOLDER:
                raise ValueError(
                    f"Spark would not read {text!r} of column {column.name!r} back from a folder {name!r}"
                )
            yield name

    def _write_files(
        self, staging: StagingArea, folder: str, bucket: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        def make_name(number: int) -> str:
            return folder + self.layout.make_file_name(self.write_id, bucket, number, self.sink.compression)

        return stage_files(staging, self.sink, make_name, bucket, self._file_schema, batches)

    @cached_property
    def _file_schema(self) -> pa.Schema:
        """A file has its columns in the table's order, whatever the source's."""
        names = [name for name in self.layout.columns if name not in self.layout.partition_by]
        return pa.schema(map(self.schema.field, names), self.schema.metadata)

    @cached_property
    def _file_columns(self) -> list[int] | None:
        """The positions in `schema` of the columns of `_file_schema`; None if the two are the same."""
        positions = list(map(self.schema.get_field_index, self._file_schema.names))
        return None if positions == list(range(len(self.schema))) else positions

    # The commit.

    def with_inputs(self, inputs: Sequence[Files]) -> Self:
        return replace(self, change=self.change.with_inputs(inputs))

    def describe_table(self) -> TableAfterWrite:
        return self.change.describe_table()

    def decide_change(self, files: Sequence[WrittenFile]) -> Change:
        return self.change.decide(files)
