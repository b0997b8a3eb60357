"""Writes a folder's files, bucketed or plain: what each task does, and what each mode changes."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, cast_batches, describe_schema
from fastpart._runtime.threads import run_each
from fastpart.errors import NonKeyColumn
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.commit.protocol import Change
from fastpart.io.commit.staging import StagedFile, StagingArea
from fastpart.io.formats.base import DATASET_FILE, format_from_name
from fastpart.io.options import ReadOptions
from fastpart.io.partition_paths import NULL_FOLDER, folder_name, is_hidden
from fastpart.io.scan.files import open_files
from fastpart.io.scan.listing import Listing
from fastpart.io.sink import Sink
from fastpart.io.storage.store import Stamp
from fastpart.io.text_types import empty_as_null, find_respelled
from fastpart.keys import cast_key, logical_type, order_keys
from fastpart.keys.casts import change_form, decode
from fastpart.keys.nested import align_fields
from fastpart.keys.order import ascending_rows, is_not_negative_zero
from fastpart.keys.types import is_view, plain_type
from fastpart.layouts import Layout, layout_in
from fastpart.layouts.targets import Target, with_checksums


@dataclass(frozen=True)
class WrittenFile(StagedFile):
    """A file that a write added.

    Attributes:
        name: Its path under the table's folder.
        bucket: The bucket, or a Dataset's partition, whose rows it holds.
        num_rows, size: Its rows, and its bytes.
    """

    bucket: int
    num_rows: int


def stage_files(
    stage: StagingArea,
    sink: Sink,
    name_of: Callable[[int], str],
    bucket: int,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
) -> list[WrittenFile]:
    staged = stage.new_name()
    written = sink.fitting(stage.folder).write(
        lambda number: stage.create(f"{staged}-{number}"), schema, batches
    )
    return [
        WrittenFile(name_of(number), size, f"{staged}-{number}", bucket, rows)
        for number, (rows, size) in enumerate(written)
    ]


@dataclass(frozen=True)
class Writer(ABC):
    """It pickles, and holds nothing open."""

    target: Target
    mode: str
    schema: pa.Schema
    sink: Sink
    job: str = field(default_factory=lambda: str(uuid.uuid4()), kw_only=True)

    @abstractmethod
    def write(
        self, stage: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        """Write one partition."""

    @abstractmethod
    def fill(self, stage: StagingArea, files: list[WrittenFile]) -> list[WrittenFile]:
        """Write the files of no rows that are needed beside these."""

    @abstractmethod
    def decide(self, files: Sequence[WrittenFile]) -> Change:
        """Refuse a folder that the mode may not touch, or whose rows these could not join; or say what changes.

        ``files`` are those written so far.
        """


@dataclass(frozen=True)
class PlainWriter(Writer):
    """One file for each partition, or several where a store limits their size."""

    num_partitions: int

    def write(
        self, stage: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        def name(number: int) -> str:
            # Names of one width sort in the order of their rows.
            digits, more = max(len(str(self.num_partitions - 1)), 5), f"x{number:04}" * bool(number)
            return f"part-{partition:0{digits}}-{self.job[-12:]}{more}{self.sink.extension}"

        return stage_files(stage, self.sink, name, partition, self.schema, batches)

    def fill(self, stage: StagingArea, files: list[WrittenFile]) -> list[WrittenFile]:
        return [] if files else self.write(stage, 0, [])  # The folder must still tell its schema.

    def decide(self, files: Sequence[WrittenFile]) -> Change:
        target, format = self.target, self.sink.format
        refusal = FileExistsError(
            f"{target.table} is a bucketed table, which only write_buckets may add files to"
        )
        if target.layout or target.read_manifest():
            raise refusal
        if self.mode == "error":
            return Change(hidden=target.refuse_any_files().hidden)
        listing = target.own_files(self.mode, lambda name: bool(DATASET_FILE.fullmatch(name)))
        if self.mode == "overwrite":
            return Change(with_checksums(list(listing.data), listing), hidden=listing.hidden)
        examples = {name.partition(".")[2]: name for name in listing.data}.values()
        if odd := [name for name in examples if format_from_name(name) != format]:
            raise ValueError(f"cannot append {format} files to {target.named}, which holds {odd[0]!r}")
        if (stored := read_stored_schema(target, format, listing)) is not None:
            types = [list(map(logical_type, each.types)) for each in (stored, self.schema) if format != "csv"]
            if stored.names != self.schema.names or types[:1] != types[1:]:
                raise ValueError(
                    f"cannot append {describe_schema(self.schema)} to {target.named}, which holds {describe_schema(stored)}"
                )
        return Change(hidden=listing.hidden)


def read_stored_schema(target: Target, format: str, listing: Listing | None = None) -> pa.Schema | None:
    """Return the columns of the files of this format that a Dataset has written to a folder, if there are any."""
    names = (name for name in (listing or target.listing()).data if DATASET_FILE.fullmatch(name))
    example = min((name for name in names if format_from_name(name) == format), default=None)
    if example is None or format == "text":
        return None
    return open_files(target.table / example, ReadOptions()).schema


@dataclass(frozen=True)
class BucketWriter(Writer):
    layout: Layout  # Of these rows, which lack the partition columns that the target's own folders give.
    fills_buckets: bool  # Whether empty ones get a file too.
    new_columns: tuple[str, ...] = ()  # Those that the manifest may lack.
    verified: frozenset[str] = frozenset()  # The files that may be there without a manifest.
    consumed: Mapping[str, Stamp] | None = None  # The table's own files, if the rows come from them.

    def store(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Cast rows to what is hashed and written."""
        for batch in cast_batches(
            map(self._padded, map(self._check_guesses, batches)), self.schema, store_column
        ):
            for name in self.layout.partition_by:
                if (
                    logical_type(batch[name].type) == pa.string()
                ):  # Null and "" share a folder, so must sort as one.
                    batch = batch.set_column(
                        batch.schema.get_field_index(name), name, empty_as_null(batch[name])
                    )
            for name, sign in self._signs_of_zero.items():
                batch = batch.append_column(sign, is_not_negative_zero(batch[name]))
            yield batch

    @property
    def stored_schema(self) -> pa.Schema:
        """That of the rows that `store` yields."""
        signs = [pa.field(name, pa.bool_()) for name in self._signs_of_zero.values()]
        return pa.schema([*self.schema, *signs], self.schema.metadata)

    @property
    def folder_order(self) -> list[str]:
        """The columns by which a bucket must be sorted first, so that the rows of each folder come together."""
        return [*self.layout.partition_by, *self._signs_of_zero.values()]

    def write(
        self, stage: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        """Write a bucket whose rows are sorted by `folder_order`, then by the sort columns."""
        runs = (run for batch in batches if batch.num_rows for run in self._folder_runs(batch))
        return [
            file
            for folder, run in groupby(runs, itemgetter(0))
            for file in self._write_files(
                stage, self.target.prefix + folder, partition, map(itemgetter(1), run)
            )
        ]

    def fill(self, stage: StagingArea, files: list[WrittenFile]) -> list[WrittenFile]:
        """A new table of no rows gets a file whether or not empty ones were asked for, to carry its schema."""
        present = {(file.name[: file.name.rfind("/") + 1], file.bucket) for file in files}
        folders = (
            sorted({folder for folder, _ in present}) if self.layout.partition_by else [self.target.prefix]
        )
        is_bare = not files and (
            self.mode not in ("append", "overwrite_partitions") or not (self.target.layout or self.verified)
        )
        buckets = range(self.layout.num_buckets if self.fills_buckets else int(is_bare))
        missing = [
            (folder, bucket) for folder in folders for bucket in buckets if (folder, bucket) not in present
        ]
        return run_each(lambda place: self._write_files(stage, *place, [])[0], missing)

    def decide(self, files: Sequence[WrittenFile]) -> Change:
        target, mode = self.target, self.mode
        if mode == "error":
            listing, found = target.table.together(target.refuse_any_files, target.read_manifest)
        else:
            listing, found = Listing(), target.read_manifest()
        old = layout_in(found)
        if old is None and target.prefix:
            raise ValueError(f"{target.table} has lost its {MANIFEST} since the write began")
        if old is None and mode != "error":
            listing = target.listing()
            if odd := listing.data.keys() - self.verified - set(self.consumed or ()):
                raise target.not_a_table(mode, odd)
        new = self.table_layout(old)
        is_unchanged = old and not old.differences(new) and old.guessed_types == new.guessed_types
        change = Change(
            old_manifest=found.data if found else None,
            new_manifest=None if is_unchanged else new.manifest,
            hidden=listing.hidden,
        )
        if mode in ("error", "append"):
            return change
        listing = target.own_files(mode, (old or new).owns, target.list_other_spellings(new))
        if mode == "overwrite_partitions":
            names = _list_files_in_same_partitions(new, files, listing)
        elif self.consumed is None:
            names = list(listing.data)
        else:
            target.check_still_has(names := list(self.consumed), listing)
            if change.new_manifest:
                self._refuse_unread_files(listing.data.keys() - names)
        remove = with_checksums(names, listing)
        return replace(change, remove=remove, read=self.consumed or {}, hidden=listing.hidden)

    def _refuse_unread_files(self, names: Collection[str]) -> None:
        if filled := [name for name, stamp in self.target.table.stamp_files(names).items() if stamp.size]:
            raise FileExistsError(
                f"cannot replace {self.target.named}: {min(filled)!r} was not read, and would be left under the old layout. "
                "If another writer has just added it, run this again"
            )

    def table_layout(self, old: Layout | None) -> Layout:
        """Return what a table's layout is after the write, or refuse one that these rows cannot join."""
        target, mode = self.target, self.mode
        if old is None or (mode == "replace" and not target.prefix):
            return self.layout
        new = old.with_columns({name: self.layout.columns[name] for name in self.new_columns})
        if guessed := [name for name in old.guessed_types if name in self.layout.columns]:
            new = replace(
                new,
                columns=new.columns | {name: self.layout.columns[name] for name in guessed},
                guessed_types=[
                    name
                    for name in old.guessed_types
                    if name not in guessed or name in self.layout.guessed_types
                ],
            )
        own = new.under(target.prefix)
        if differences := own.differences(self.layout):
            remedy = ""
            if (
                own.with_columns(self.layout.columns) != own
                or self.layout.with_columns(own.columns) != self.layout
            ):
                remedy = ". To add new columns or struct fields to the table, and store null in those that are missing, give add_columns=True"
            elif mode == "overwrite" and not target.prefix:
                remedy = ". To change it, give mode='replace' and register the table again"
            raise ValueError(
                f"cannot write to {target.named}, whose layout differs: {'; '.join(differences)}{remedy}"
            )
        return new

    def _check_guesses(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A type that was guessed from folder names must not change text, as int would ``01``."""
        for name in self.layout.guessed_types:
            at = self.schema.get_field_index(name)
            kind, column = self.schema.field(at).type, batch.column(at)
            if plain_type(column.type) == pa.string() and (
                text := find_respelled(decode(column), plain_type(kind))
            ):
                raise ValueError(
                    f"the type of partition column {name!r} is only guessed from its folders' names, and {text!r} would not "
                    f"stay as it is in {self.layout.columns[name]}; say which type the table's DDL gives it, with types="
                )
        return batch

    @cached_property
    def _signs_of_zero(self) -> dict[str, str]:
        """Spark gives -0.0 a folder of its own, but orders it as 0.0. So each float partition column needs a second sort key."""
        floats = [
            name for name in self.layout.partition_by if pa.types.is_floating(self.schema.field(name).type)
        ]
        return {name: f"fastpart: sign of {name}" for name in floats}

    def _padded(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The table's columns that the source lacks come last."""
        for column in map(self.schema.field, range(batch.num_columns, len(self.schema))):
            batch = batch.append_column(column, pa.nulls(len(batch), column.type))
        return batch

    @cached_property
    def _file_schema(self) -> pa.Schema:
        """The columns are in the table's order, whatever the source's."""
        names = [name for name in self.layout.columns if name not in self.layout.partition_by]
        return pa.schema(map(self.schema.field, names), self.schema.metadata)

    @cached_property
    def _file_columns(self) -> list[int] | None:
        """Where those of `_file_schema` are among the stored columns; None if they are all, and in order."""
        positions = list(map(self.schema.get_field_index, self._file_schema.names))
        return None if positions == list(range(len(self.schema))) else positions

    def _write_files(
        self, stage: StagingArea, folder: str, bucket: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        def name(number: int) -> str:
            return folder + self.layout.file_name(self.job, bucket, number, self.sink.compression)

        return stage_files(stage, self.sink, name, bucket, self._file_schema, batches)

    def _folder_runs(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Cut sorted rows into runs, each with its folder and without the partition columns."""
        rest = batch if self._file_columns is None else batch.select(self._file_columns)
        if not (columns := self.layout.partition_by):
            yield "", rest
            return
        starts = [
            0,
            *(np.flatnonzero(ascending_rows(order_keys(*map(batch.column, self.folder_order)))) + 1).tolist(),
        ]
        names = [self._folder_names(batch.schema.field(name), batch[name].take(starts)) for name in columns]
        for start, stop, *folders in zip(starts, [*starts[1:], batch.num_rows], *names, strict=True):
            yield "/".join(folders) + "/", rest.slice(start, stop - start)

    def _folder_names(self, column: pa.Field, values: pa.Array) -> Iterator[str]:
        for text in self.layout.folder_texts(column, values):
            if (
                is_hidden(name := folder_name(self.layout.folder_column(column.name), text))
                or text == NULL_FOLDER
            ):
                raise ValueError(
                    f"Spark would not read {text!r} of column {column.name!r} back from a folder {name!r}"
                )
            yield name


def _list_files_in_same_partitions(
    layout: Layout, files: Sequence[WrittenFile], listing: Listing
) -> list[str]:
    folders = {file.name[: file.name.rfind("/") + 1] for file in files if file.num_rows}
    layout.check_guessed_spellings(listing.data, folders)
    chosen, partition_of = set(map(layout.partition_of, folders)), cache(layout.partition_of)
    return [name for name in listing.data if partition_of(name[: name.rfind("/") + 1]) in chosen]


def store_column(column: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    if is_view(column.type) and plain_type(column.type) == plain_type(kind):
        return change_form(column, kind, name)
    column = align_fields(column, kind, name)
    with suppress(TypeError):  # cast_key knows every physical form and names a bad value, but not every type.
        column = cast_key(column, kind, NonKeyColumn(name))
    return change_form(column, kind, name)
