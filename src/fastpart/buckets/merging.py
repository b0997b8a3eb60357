"""Rewrites several Parquet files as one, in the manner in which they were written."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.io.budget import Budget
from fastpart.io.fetch import unchanged
from fastpart.io.files import open_snapshots
from fastpart.io.listing import Snapshot
from fastpart.io.options import ReadOptions
from fastpart.io.parquet_out import SEARCHED_BYTES, ParquetStyle
from fastpart.io.paths import Location
from fastpart.io.pieces import Piece, reading_ahead
from fastpart.io.progress import Meter
from fastpart.io.sink import Sink
from fastpart.io.staging import Stage
from fastpart.io.stores import MOST_OBJECT_BYTES
from fastpart.keys.names import SortColumn
from fastpart.layouts.writer import stage_files
from fastpart.lineage.operators.exchange import in_place, within

_CODECS = {
    "UNCOMPRESSED": "none",
    "ZSTD": "zstd",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "LZ4": "lz4",
    "LZ4_RAW": "lz4",
}


@dataclass(frozen=True)
class Candidate:
    """A file of the source, or one merged from several."""

    file: Location
    name: str
    size: int
    origins: list[Piece]


@dataclass(frozen=True)
class Manner:
    """How one file was written."""

    codec: str | None  # None if it has no rows.
    orders: set[tuple[SortColumn, ...]]  # One for each way in which its row groups are sorted.
    time_forms: set[str]
    bloom_filters: set[str]
    has_page_index: bool
    has_arrow_types: bool

    @classmethod
    def of(cls, file: Location) -> "Manner":
        with file.open() as stream:
            about = pq.read_metadata(stream)
        columns = list(about.schema)
        groups = [group for group in map(about.row_group, range(about.num_row_groups)) if group.num_rows]
        chunks = [groups[0].column(at) for at in range(len(columns))] if groups else []
        return cls(
            _CODECS.get(chunks[0].compression, "snappy") if chunks else None,
            {
                tuple(
                    SortColumn(columns[by.column_index].path, by.descending, by.descending == by.nulls_first)
                    for by in group.sorting_columns
                )
                for group in groups
            },
            {
                each.physical_type
                for each in columns
                if each.physical_type == "INT96" or each.logical_type.type == "TIMESTAMP"
            },
            {chunk.path_in_schema for chunk in chunks if chunk.bloom_filter_offset},
            any(chunk.has_offset_index for chunk in chunks),
            b"ARROW:schema" in (about.metadata or {}),
        )


def declared_order(manners: Sequence[Manner], names: list[str]) -> list[SortColumn]:
    """Return the order that all the files declare, as far as it names whole columns."""
    orders = set().union(*(each.orders for each in manners))
    return list(takewhile(lambda by: by.name in names, orders.pop())) if len(orders) == 1 else []


@dataclass(frozen=True)
class Merger:
    stage: Stage
    name_of: Callable[[str, int, str], str]  # From an input's name, a number and a codec.
    order: list[SortColumn] | None  # None keeps what the footers declare.
    compression: str | None
    budget: Budget
    meter: Meter
    is_searched: bool

    def copy(self, part: Candidate) -> Candidate:
        if self.stage.folder.is_on_store and part.size > MOST_OBJECT_BYTES:
            raise ValueError(f"{part.file} is too large for its store to copy; rewrite it with Dataset.write")
        name = self.stage.new_name()
        with unchanged(part.file, part.origins[0].contents.stamp) as old, self.stage.create(name) as new:
            shutil.copyfileobj(old, new, self.budget.batch)
        self.meter.add(part.size)
        return replace(part, file=self.stage.folder / name)

    def merge(self, parts: list[Candidate], number: int) -> Candidate:
        # Each by itself, so that no column comes from a folder's name.
        source = open_snapshots(
            [Snapshot(part.file.parent, {part.file.name: part.size}) for part in parts],
            ReadOptions("parquet"),
        )
        manners = parts[0].file.each(Manner.of, [part.file for part in parts])
        order = declared_order(manners, source.schema.names) if self.order is None else self.order
        order = [by for by in order if by.name in source.schema.names]
        codecs = Counter(each.codec for each in manners if each.codec).most_common(1)
        codec = self.compression or (codecs[0][0] if codecs else "snappy")
        style = ParquetStyle(
            tuple(order),
            any(each.has_arrow_types for each in manners),
            SEARCHED_BYTES if self.is_searched else None,
            as_int96=set().union(*(each.time_forms for each in manners)) == {"INT96"},
            has_page_index=any(each.has_page_index for each in manners),
            bloom_filters=frozenset().union(*(each.bloom_filters for each in manners)),
            footer=source.files[
                0
            ].contents.meaning.calendar,  # They share it, so their days are copied as they are.
        )
        pieces = [
            replace(
                file,
                contents=replace(
                    file.contents, meaning=replace(file.contents.meaning, old_dates=frozenset())
                ),
            )
            for file in source.files
        ]
        each = self.budget.share(self.budget.threads)
        batches: Iterator[pa.RecordBatch] = chain.from_iterable(
            piece.batches(budget=self.budget, meter=self.meter if len(part.origins) == 1 else None)
            for piece, part in zip(reading_ahead(pieces, None, each.in_transit), parts, strict=True)
        )
        if order:
            batches = within(in_place(source.schema, sort_by=order), batches, each.beside_sinks)
        name, sink = (
            self.name_of(parts[0].name, number, codec),
            Sink("parquet", codec, self.budget.row_group, parquet=style),
        )
        (written,) = stage_files(self.stage, sink, lambda _: name, 0, source.schema, batches)
        self.stage.folder.each(Location.delete, [part.file for part in parts if len(part.origins) > 1])
        return Candidate(
            self.stage.folder / written.staged,
            name,
            written.size,
            [origin for part in parts for origin in part.origins],
        )
