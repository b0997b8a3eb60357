"""Rewrites several Parquet files as one, with the columns that they store and the settings that they were written with."""

import base64
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._arrow.metadata import ARROW_SCHEMA, SPARK_SCHEMA
from fastpart._arrow.schemas import merge_schemas
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.commit.staging import StagingArea
from fastpart.io.formats.base import inspect_file
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.options import CsvOptions
from fastpart.io.scan.fragments import Fragment, plan_prefetch
from fastpart.io.sink import Sink
from fastpart.io.storage.fetch import open_unchanged
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp
from fastpart.keys.names import SortColumn
from fastpart.keys.types import contains_type
from fastpart.layouts.writer import stage_files
from fastpart.lineage.operators.exchange import bind_single_partition_spec, shuffle_within_partition

_CODECS = {
    "UNCOMPRESSED": "none",
    "ZSTD": "zstd",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "LZ4": "lz4",
    "LZ4_RAW": "lz4",
}
_MAX_INTEGER_DIGITS = 18


@dataclass(frozen=True)
class WriterSettings:
    """How one file was written, as its footer shows."""

    codec: str | None  # None if it has no rows.
    orders: set[tuple[SortColumn, ...]]  # One for each way in which its row groups are sorted.
    timestamp_types: frozenset[str]  # INT96, INT64 or both.
    has_decimals_as_bytes: bool  # Of those that an integer could hold.
    has_delta_encoding: bool
    bloom_filters: set[str]
    has_page_index: bool
    arrow_schema: bytes | None
    spark_schema: bytes | None

    @classmethod
    def of(cls, footer: pq.FileMetaData) -> Self:
        leaves, notes = list(footer.schema), footer.metadata or {}
        groups = [group for group in map(footer.row_group, range(footer.num_row_groups)) if group.num_rows]
        chunks = [groups[0].column(at) for at in range(len(leaves))] if groups else []
        return cls(
            codec=_CODECS.get(chunks[0].compression, "snappy") if chunks else None,
            orders={
                tuple(
                    SortColumn(leaves[by.column_index].path, by.descending, by.descending == by.nulls_first)
                    for by in group.sorting_columns
                )
                for group in groups
            },
            timestamp_types=frozenset(
                leaf.physical_type
                for leaf in leaves
                if leaf.physical_type == "INT96" or leaf.logical_type.type == "TIMESTAMP"
            ),
            has_decimals_as_bytes=any(
                "BYTE_ARRAY" in leaf.physical_type and 0 < leaf.precision <= _MAX_INTEGER_DIGITS
                for leaf in leaves
            ),
            has_delta_encoding=any("DELTA_BINARY_PACKED" in chunk.encodings for chunk in chunks),
            bloom_filters={chunk.path_in_schema for chunk in chunks if chunk.bloom_filter_offset},
            has_page_index=any(chunk.has_offset_index for chunk in chunks),
            arrow_schema=notes.get(ARROW_SCHEMA),
            spark_schema=notes.get(SPARK_SCHEMA),
        )


@dataclass(frozen=True)
class StoredFile:
    """A file of the source, or one that was merged from several.

    Attributes:
        name: Its path under the source's folder.
        piece: Reads it as it is stored: with pandas' unnamed index, no column from a folder's name, and days unchanged.
        origins: The files of the source whose rows it has, if it is not one itself.
    """

    name: str
    piece: Fragment
    settings: WriterSettings
    origins: tuple["StoredFile", ...] = ()

    @classmethod
    def open(cls, file: Location, name: str, size: int) -> tuple[Self, pq.FileMetaData]:
        """Also return the footer, which is too large to keep for every file."""
        csv = CsvOptions()
        contents = inspect_file(file, "parquet", csv, keeps_footer=True)
        meaning, schema = replace(contents.meaning, old_dates=frozenset()), contents.meaning.stored_schema
        as_stored = replace(contents, schema=schema, meaning=meaning, footer=None)
        piece = Fragment(file, file.name, "parquet", size, as_stored, schema, csv)
        return cls(name, piece, WriterSettings.of(contents.footer)), contents.footer

    @property
    def size(self) -> int:
        return self.piece.size

    @property
    def stamp(self) -> Stamp:
        assert self.piece.contents.stamp is not None
        return self.piece.contents.stamp

    @property
    def inputs(self) -> tuple["StoredFile", ...]:
        return self.origins or (self,)


def declared_order(files: Sequence[StoredFile], names: list[str]) -> list[SortColumn]:
    """Return the order that all the files declare, as far as it names whole columns."""
    orders = set().union(*(file.settings.orders for file in files))
    return list(takewhile(lambda by: by.name in names, orders.pop())) if len(orders) == 1 else []


def merged_schema(files: Sequence[StoredFile]) -> pa.Schema:
    """A file of no rows has no say, unless all are so."""
    filled = [file for file in files if file.piece.num_rows] or files[:1]
    return merge_schemas([(file.piece.file, file.piece.contents.schema) for file in filled])[0]


def style_of(files: Sequence[StoredFile], schema: pa.Schema, asked: ParquetOptions) -> ParquetOptions:
    """Add to what is ``asked`` all that the files' writers chose, so that no reader sees another type after the merge."""
    settings = [file.settings for file in files]
    footer = dict(
        files[0].piece.contents.meaning.calendar
    )  # They share it, so their days are copied as they are.
    if spark_schema := _merge_spark_schemas(files, schema):
        footer[SPARK_SCHEMA] = spark_schema
    return replace(
        asked,
        keeps_arrow_types=any(each.arrow_schema for each in settings),
        decimals_as_integers=asked.decimals_as_integers
        and not any(each.has_decimals_as_bytes for each in settings),
        as_int96=set().union(*(each.timestamp_types for each in settings)) == {"INT96"},
        has_page_index=any(each.has_page_index for each in settings),
        bloom_filters=frozenset().union(*(each.bloom_filters for each in settings)),
        footer=footer,
        arrow_fields=_find_declared_fields(files, schema),
    )


def _merge_spark_schemas(files: Sequence[StoredFile], schema: pa.Schema) -> bytes | None:
    """Return Spark's description of the merged columns, if each has the type that it has in a file that Spark wrote."""
    examples = {file.settings.spark_schema: file.piece.contents.schema for file in files}
    if len(examples) == 1:
        return next(iter(examples))
    with suppress(ValueError, TypeError, KeyError):
        described = {
            field["name"]: field | {"nullable": True}
            for text, own in examples.items()
            for field in (json.loads(text)["fields"] if text else ())
            if own.field(field["name"]).type == schema.field(field["name"]).type
        }
        return json.dumps({"type": "struct", "fields": [described[name] for name in schema.names]}).encode()
    return None


def _find_declared_fields(files: Sequence[StoredFile], schema: pa.Schema) -> dict[str, pa.Field]:
    """Return the columns on whose Arrow type the footers agree. Polars goes by it, also where pyarrow reads another."""
    declared: dict[str, list[pa.Field]] = {}
    for encoded, file in {
        file.settings.arrow_schema: file for file in files if file.settings.arrow_schema
    }.items():
        with suppress(
            ValueError, OSError, KeyError
        ):  # pyarrow too passes over a schema that does not fit the file.
            fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
            for field, read in zip(fields, file.piece.contents.schema, strict=True):
                is_widened = read.type != schema.field(read.name).type
                declared.setdefault(read.name, []).append(schema.field(read.name) if is_widened else field)
    return {
        name: fields[0].with_nullable(schema.field(name).nullable)
        for name, fields in declared.items()
        if all(field.type == fields[0].type for field in fields)
        and not contains_type(
            schema.field(name).type, pa.types.is_dictionary
        )  # Its codes may have to be wider now.
    }


@dataclass(frozen=True)
class Merger:
    """Writes merged files in a staging folder. After a failure the commit discards that, and no input has changed."""

    stage: StagingArea
    name_of: Callable[[str, int, str], str]  # From the first input's name, a number and a codec.
    order: list[SortColumn] | None  # None keeps what the footers declare.
    compression: str | None
    style: ParquetOptions
    keeps_delta_encoding: (
        bool  # Whether a merged file may have it if one of its inputs does, though `style` does not ask.
    )
    budget: Budget
    meter: ProgressMeter

    def copy(self, file: StoredFile) -> StoredFile:
        piece = file.piece
        if (limit := self.stage.folder.store.max_file_bytes) and file.size > limit:
            raise ValueError(
                f"{piece.file} is too large for its store to copy; rewrite it with Dataset.write"
            )
        name = self.stage.new_name()
        with open_unchanged(piece.file, piece.contents.stamp) as old, self.stage.create(name) as new:
            shutil.copyfileobj(old, new, self.budget.batch)
        self.meter.add(file.size)
        return replace(file, piece=replace(piece, file=self.stage.folder / name))

    def merge(self, files: list[StoredFile], number: int) -> StoredFile:
        files = [self._reopen(file) if file.origins else file for file in files]
        schema = merged_schema(files)
        order = declared_order(files, schema.names) if self.order is None else self.order
        order = [by for by in order if by.name in schema.names]
        codecs = Counter(file.settings.codec for file in files if file.settings.codec).most_common(1)
        codec = self.compression or (codecs[0][0] if codecs else "snappy")
        has_delta = self.keeps_delta_encoding and any(
            each.settings.has_delta_encoding for file in files for each in file.inputs
        )
        asked = replace(
            self.style, sorted_by=tuple(order), delta_encoding=self.style.delta_encoding or has_delta
        )
        sink = Sink("parquet", codec, self.budget.row_group, parquet=style_of(files, schema, asked))
        name = self.name_of(files[0].inputs[0].name, number, codec)
        (written,) = stage_files(
            self.stage, sink, lambda _: name, 0, schema, self._read(files, schema, order)
        )
        self.stage.folder.each(Location.delete, [file.piece.file for file in files if file.origins])
        piece = replace(files[0].piece, file=self.stage.folder / written.staged, size=written.size)
        return StoredFile(
            name, piece, files[0].settings, tuple(each for file in files for each in file.inputs)
        )

    @staticmethod
    def _reopen(merged: StoredFile) -> StoredFile:
        """A merged file's footer is read only if it merges again, by when it has been uploaded."""
        return replace(
            StoredFile.open(merged.piece.file, merged.name, merged.size)[0], origins=merged.origins
        )

    def _read(
        self, files: list[StoredFile], schema: pa.Schema, order: list[SortColumn]
    ) -> Iterator[pa.RecordBatch]:
        own_budget = self.budget.share(self.budget.threads)
        pieces = plan_prefetch(
            [replace(file.piece, schema=schema) for file in files], None, own_budget.in_transit
        )
        batches = chain.from_iterable(
            piece.batches(budget=self.budget, meter=None if file.origins else self.meter)
            for piece, file in zip(pieces, files, strict=True)
        )
        return (
            shuffle_within_partition(
                bind_single_partition_spec(schema, sort_by=order), batches, own_budget.beside_sinks
            )
            if order
            else batches
        )
