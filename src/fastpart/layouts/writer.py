"""Writes a folder's files, bucketed or plain: what each task does, and the one guard of what is there already."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from fastpart._kernels.threads import run_each
from fastpart.io.batches import Batches, cast_batches, describe
from fastpart.io.files import open_files
from fastpart.io.formats import format_from_name
from fastpart.io.manifest import MANIFEST
from fastpart.io.options import ReadOptions
from fastpart.io.paths import NULL_FOLDER, Location, folder_name, is_hidden
from fastpart.io.sink import Sink
from fastpart.io.text_types import empty_as_null
from fastpart.keys import cast_key, logical_type, order_keys
from fastpart.keys.order import ascending_rows
from fastpart.layouts import Layout, read_layout

# The middle part keeps an append from replacing the files that are there.
_PLAIN_NAME = re.compile(r"part-[0-9]{5,}-[0-9a-f]{12}(-[0-9]+)?(\.[a-z0-9]+)+")


@dataclass(frozen=True)
class WrittenFile:
    """A file that a write added.

    Attributes:
        name: Its path under the table's folder.
        bucket: The bucket, or a Dataset's partition, whose rows it holds.
        num_rows, size: Its rows, and its bytes.
    """

    name: str
    bucket: int
    num_rows: int
    size: int


@dataclass(frozen=True)
class Writer(ABC):
    """It pickles, and a retry of a partition writes the same names again."""

    schema: pa.Schema
    sink: Sink
    job: str = field(default_factory=lambda: str(uuid.uuid4()), kw_only=True)

    @abstractmethod
    def write(self, staged: Location, partition: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        """Write one partition."""

    @abstractmethod
    def finish(self, staged: Location, files: list[WrittenFile], mode: str) -> list[WrittenFile]:
        """Add what no task wrote, and return any data files among it."""

    @abstractmethod
    def _name(self, partition: int, number: int) -> str: ...

    @abstractmethod
    def _owns(self, name: str) -> bool: ...

    @abstractmethod
    def _check_fit(self, target: Location, mode: str, present: list[str]) -> None: ...

    def check(self, target: Location, mode: str) -> None:
        """Refuse a folder that ``mode`` may not touch, or whose rows these could not join."""
        present = [name for name in target.files() if ".fastpart-" not in name] if mode != "error" else []
        if present:
            self._check_fit(target, mode, present)
        for name in present:
            if not any(map(is_hidden, name.split("/"))) and not self._owns(name):
                raise FileExistsError(f"cannot {mode} {target}: {name!r} in it is no part of the table")

    def _write_files(
        self,
        staged: Location,
        folder: str,
        partition: int,
        schema: pa.Schema,
        batches: Iterable[pa.RecordBatch],
    ) -> list[WrittenFile]:
        def name(number: int) -> str:
            return f"{folder}/" * bool(folder) + self._name(partition, number)

        written = self.sink.write(lambda number: (staged / name(number)).create(), schema, batches)
        return [WrittenFile(name(number), partition, *sizes) for number, sizes in enumerate(written)]


@dataclass(frozen=True)
class PlainWriter(Writer):
    """One file for each partition."""

    num_partitions: int

    def write(self, staged: Location, partition: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        return self._write_files(staged, "", partition, self.schema, batches)

    def finish(self, staged: Location, files: list[WrittenFile], mode: str) -> list[WrittenFile]:
        return [] if files else self.write(staged, 0, [])  # The folder must still tell its schema.

    def _name(self, partition: int, number: int) -> str:
        # Names of one width sort in the order of their partitions.
        digits = max(len(str(self.num_partitions - 1)), 5)
        return f"part-{partition:0{digits}}-{self.job[-12:]}{self.sink.extension}"

    def _owns(self, name: str) -> bool:
        return bool(_PLAIN_NAME.fullmatch(name))

    def _check_fit(self, target: Location, mode: str, present: list[str]) -> None:
        format, names = self.sink.format, list(filter(self._owns, present)) if mode == "append" else []
        if odd := [name for name in names if format_from_name(name) != format]:
            raise ValueError(f"cannot append {format} files to {target}, which holds {odd[0]!r}")
        if names and format != "text":
            stored = open_files(target / names[0], ReadOptions()).schema
            types = [list(map(logical_type, each.types)) for each in (stored, self.schema) if format != "csv"]
            if stored.names != self.schema.names or types[:1] != types[1:]:
                raise ValueError(
                    f"cannot append {describe(self.schema)} to {target}, which holds {describe(stored)}"
                )


@dataclass(frozen=True)
class BucketWriter(Writer):
    layout: Layout
    fills_buckets: bool  # Whether empty ones get a file too.

    def store(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Cast rows to what is hashed and written."""
        for batch in cast_batches(batches, self.schema, _store):
            for name in self.layout.partition_by:
                if (
                    logical_type(batch[name].type) == pa.string()
                ):  # Null and "" share a folder, so must sort as one.
                    batch = batch.set_column(
                        batch.schema.get_field_index(name), name, empty_as_null(batch[name])
                    )
            yield batch

    def write(self, staged: Location, partition: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        """Write a bucket whose rows are sorted by the partition columns, then by the sort columns."""
        runs = (run for batch in batches if batch.num_rows for run in self._folder_runs(batch))
        return [
            file
            for folder, run in groupby(runs, itemgetter(0))
            for file in self._write_files(
                staged, folder, partition, self._file_schema, map(itemgetter(1), run)
            )
        ]

    def finish(self, staged: Location, files: list[WrittenFile], mode: str) -> list[WrittenFile]:
        """Write the empty files that were asked for. A new table of no rows gets one anyway, to carry its schema."""
        (staged / MANIFEST).write_bytes(self.layout.manifest)
        present = {(file.name.rpartition("/")[0], file.bucket) for file in files}
        folders = sorted({folder for folder, _ in present}) if self.layout.partition_by else [""]
        buckets = range(
            self.layout.num_buckets if self.fills_buckets else int(mode != "append" and not files)
        )
        missing = [
            (folder, bucket) for folder in folders for bucket in buckets if (folder, bucket) not in present
        ]
        return run_each(lambda place: self._write_files(staged, *place, self._file_schema, [])[0], missing)

    @cached_property
    def _file_schema(self) -> pa.Schema:
        return pa.schema(column for column in self.schema if column.name not in self.layout.partition_by)

    def _name(self, partition: int, number: int) -> str:
        return self.layout.file_name(self.job, partition, number, self.sink.compression)

    def _owns(self, name: str) -> bool:
        return name.endswith(".parquet") and self.layout.bucket_of(name.rpartition("/")[2]) is not None

    def _check_fit(self, target: Location, mode: str, present: list[str]) -> None:
        if (old := read_layout(target)) is None:
            raise FileExistsError(
                f"cannot {mode} {target}: it holds files, such as {present[0]!r}, and no {MANIFEST} to show that it is a bucketed table"
            )
        if mode == "append" and (differences := old.differences(self.layout)):
            raise ValueError(f"cannot append to {target}, whose layout differs: {'; '.join(differences)}")

    def _folder_runs(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Cut sorted rows into runs, each with its folder and without the partition columns."""
        if not (columns := self.layout.partition_by):
            yield "", batch
            return
        starts = [0, *(np.flatnonzero(ascending_rows(order_keys(*map(batch.column, columns)))) + 1).tolist()]
        names = [self._folder_names(batch.schema.field(name), batch[name].take(starts)) for name in columns]
        rest = batch.drop_columns(columns)
        for start, stop, *folders in zip(starts, [*starts[1:], batch.num_rows], *names, strict=True):
            yield "/".join(folders), rest.slice(start, stop - start)

    def _folder_names(self, column: pa.Field, values: pa.Array) -> Iterator[str]:
        for text in self.layout.folder_texts(column, values):
            if is_hidden(name := folder_name(column.name, text)) or text == NULL_FOLDER:
                raise ValueError(
                    f"Spark would not read {text!r} of column {column.name!r} back from a folder {name!r}"
                )
            yield name


def _store(column: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    with suppress(TypeError):  # cast_key knows every physical form and names a bad value, but takes no maps.
        column = cast_key(column, kind, name)
    return column.cast(kind)
