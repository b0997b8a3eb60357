"""A Parquet file as it is stored, and the settings that it was written with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._arrow.metadata import ARROW_SCHEMA, SPARK_SCHEMA
from fastpart._arrow.schemas import merge_schemas
from fastpart.io.copying import check_parquet_footer, has_cheap_reads
from fastpart.io.formats.access import inspect_file
from fastpart.io.formats.interface import FileMetadata
from fastpart.io.formats.parquet.copyable import has_decimals_as_bytes, read_codec
from fastpart.io.options import CsvOptions
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.fragments import Fragment
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp
from fastpart.keys.names import SortColumn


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
        leaves, metadata = list(footer.schema), footer.metadata or {}
        groups = [group for group in map(footer.row_group, range(footer.num_row_groups)) if group.num_rows]
        chunks = [groups[0].column(index) for index in range(len(leaves))] if groups else []
        return cls(
            codec=read_codec(footer),
            orders={_read_sort_order(group, leaves) for group in groups},
            timestamp_types=frozenset(
                leaf.physical_type
                for leaf in leaves
                if leaf.physical_type == "INT96" or leaf.logical_type.type == "TIMESTAMP"
            ),
            has_decimals_as_bytes=has_decimals_as_bytes(footer),
            has_delta_encoding=any("DELTA_BINARY_PACKED" in chunk.encodings for chunk in chunks),
            bloom_filters={chunk.path_in_schema for chunk in chunks if chunk.bloom_filter_offset},
            has_page_index=any(chunk.has_offset_index for chunk in chunks),
            arrow_schema=metadata.get(ARROW_SCHEMA),
            spark_schema=metadata.get(SPARK_SCHEMA),
        )


def _read_sort_order(group: pq.RowGroupMetaData, leaves: list[pq.ColumnSchema]) -> tuple[SortColumn, ...]:
    # Spark puts nulls first when it ascends, and last when it descends.
    return tuple(
        SortColumn(leaves[by.column_index].path, by.descending, flips_nulls=by.descending == by.nulls_first)
        for by in group.sorting_columns
    )


@dataclass(frozen=True)
class StoredFile:
    """A file of the source, or one that was merged from several.

    Attributes:
        name: Its path under the source's folder.
        fragment: Reads it as it is stored: with pandas' unnamed index, no column from a folder's name, and days unchanged.
        origins: The files of the source whose rows it has, if it is not one itself.
    """

    name: str
    fragment: Fragment
    settings: WriterSettings
    origins: tuple["StoredFile", ...] = ()

    @classmethod
    def open(cls, file: Location, name: str, size: int, cache: ScanCache) -> tuple[Self, pq.FileMetaData]:
        """Also return the footer, which is too large to keep for every file."""
        metadata = inspect_file(file, "parquet", CsvOptions(), keeps_footer=True, cache=cache.schemas)
        if has_cheap_reads(file):
            check_parquet_footer(file, metadata)
        return cls.of(file, name, size, metadata), metadata.footer

    @classmethod
    def of(cls, file: Location, name: str, size: int, metadata: FileMetadata) -> Self:
        """``metadata`` must have the file's footer."""
        logical_types, schema = metadata.logical_types, metadata.logical_types.stored_schema
        if logical_types.legacy_calendar_columns:
            logical_types = replace(logical_types, legacy_calendar_columns=frozenset())
        as_stored = replace(metadata, schema=schema, logical_types=logical_types, footer=None)
        fragment = Fragment(file, file.name, "parquet", size, as_stored, schema, CsvOptions())
        return cls(name, fragment, WriterSettings.of(metadata.footer))

    @property
    def schema(self) -> pa.Schema:
        return self.fragment.metadata.schema

    @property
    def size(self) -> int:
        return self.fragment.size

    @property
    def stamp(self) -> Stamp:
        assert self.fragment.metadata.stamp is not None
        return self.fragment.metadata.stamp

    @property
    def inputs(self) -> tuple["StoredFile", ...]:
        return self.origins or (self,)


def find_declared_order(files: Sequence[StoredFile], names: list[str]) -> list[SortColumn]:
    """Return the order that all the files declare, as far as it names whole columns."""
    orders = set().union(*(file.settings.orders for file in files))
    return list(takewhile(lambda by: by.name in names, orders.pop())) if len(orders) == 1 else []


def merge_file_schemas(files: Sequence[StoredFile]) -> pa.Schema:
    """Files with no rows do not count, unless all are empty."""
    nonempty = [file for file in files if file.fragment.num_rows] or files[:1]
    return merge_schemas([(file.fragment.file, file.schema) for file in nonempty])[0]
