"""One snapshot of an Iceberg table, as files by bucket."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFileIO
from pyiceberg.manifest import FileFormat

from fastpart.io.batches import Batches, cut, recast
from fastpart.io.budget import DEFAULT, Budget
from fastpart.io.files import Files
from fastpart.io.formats import UNOPENED
from fastpart.io.options import CsvOptions
from fastpart.io.paths import Location
from fastpart.io.pieces import Piece, select
from fastpart.io.progress import Meter
from fastpart.keys.types import plain_type
from fastpart.layouts.checks import BrokenTableError, Claim
from fastpart.layouts.iceberg.layout import IcebergLayout, arrow_schema, bucket_field
from fastpart.layouts.stored import StoredTable
from fastpart.partitioners import IcebergPartitioner

_FIELD_ID = b"PARQUET:field_id"
_PROJECTED = "iceberg"


@dataclass(frozen=True)
class DataFile(Piece):
    """A file that has deletes, or was written under other columns, is read whole through PyIceberg."""

    task: Any = field(default=None, repr=False)
    table: tuple[Any, Any, pa.Schema] | None = field(
        default=None, repr=False
    )  # Its metadata, its FileIO, and its columns with their ids.

    def under(self, schema: pa.Schema) -> Piece:
        assert self.table is not None
        is_current = (
            _outline(self.contents.schema) == _outline(self.table[2]) and not self.contents.meaning.opaque
        )
        return self if is_current and not self.task.delete_files else replace(self, format=_PROJECTED)

    def batches(
        self, columns: Sequence[str] | None = None, *, budget: Budget = DEFAULT, meter: Meter | None = None
    ) -> Batches:
        if self.format != _PROJECTED:
            yield from super().batches(columns, budget=budget, meter=meter)
            return
        assert self.table is not None
        (metadata, io, _), schema = self.table, select(self.schema, columns)
        fields = [each for each in metadata.schema().fields if each.name in schema.names]
        for batch in ArrowScan(
            metadata, io, type(metadata.schema())(*fields), AlwaysTrue()
        ).to_record_batches([self.task]):
            yield from (part for part, _ in cut(recast(batch.select(schema.names), schema), budget.batch))
        if meter:
            meter.add(self.size)

    def plan_visits(self, columns: Sequence[str] | None, most: int) -> Iterator[Any]:
        return iter(()) if self.format == _PROJECTED else super().plan_visits(columns, most)


def _outline(fields: Any, is_named: bool = True) -> list[Any]:
    """Return the ids, names and types of fields at any depth. A list's or a map's parts have no names of their own."""

    def of(each: pa.Field) -> Any:
        kind = each.type
        parts = (
            [kind.key_field, kind.item_field]
            if pa.types.is_map(kind)
            else list(map(kind.field, range(kind.num_fields)))
        )
        own = _outline(parts, pa.types.is_struct(kind)) if parts else str(plain_type(kind))
        return (each.metadata or {}).get(_FIELD_ID), is_named and each.name, own

    return list(map(of, fields))


def data_files(table: Any) -> Files:
    """List the snapshot that the table object is at. No data file is opened."""
    metadata, stores = table.metadata, PyArrowFileIO(table.io.properties)
    schema, files = arrow_schema(metadata.schema()), []
    about, csv = (metadata, table.io, arrow_schema(metadata.schema(), with_ids=True)), CsvOptions()
    for task in sorted(table.scan().plan_files(), key=lambda task: task.file.file_path):
        if task.file.file_format != FileFormat.PARQUET:
            raise NotImplementedError(
                f"{task.file.file_path} is {task.file.file_format.name}, and only Parquet is read"
            )
        scheme, host, path = stores.parse_location(task.file.file_path, stores.properties)
        place = Location(stores.fs_by_scheme(scheme, host), path, f"{scheme}://" * (scheme != "file"))
        # Its name has no folders, since values come from the metadata and never from a path.
        files.append(
            DataFile(
                place,
                place.name,
                "parquet",
                task.file.file_size_in_bytes,
                UNOPENED,
                schema,
                csv,
                task=task,
                table=about,
            )
        )
    return Files(schema=schema, format="parquet", files=tuple(files), stored_schema=schema, folders=())


def stored_table(table: Any) -> tuple[IcebergLayout, StoredTable]:
    """The buckets and the order are claimed only if every file is under them."""
    metadata, layout, files = table.metadata, IcebergLayout.of(table.metadata), data_files(table)
    bucket, places = bucket_field(metadata.spec(), metadata.schema()), {}
    for number, spec in metadata.specs().items():
        alike = [
            bucket and (each.source_id, each.transform) == (bucket.source_id, bucket.transform)
            for each in spec.fields
        ]
        if any(alike):
            places[number] = alike.index(True)
    entries = [file.task.file for file in files.files]  # type: ignore[attr-defined]
    if not bucket or any(entry.spec_id not in places for entry in entries):
        return layout, StoredTable(files, None, [[file] for file in files.files])
    buckets: list[list[Piece]] = [[] for _ in range(layout.num_buckets + 1)]
    for file, entry in zip(files.files, entries, strict=True):
        if (
            number := entry.partition[places[entry.spec_id]]
        ) is not None and not 0 <= number < layout.num_buckets:
            raise BrokenTableError(f"{file.file} is listed under bucket {number} of {layout.num_buckets}")
        buckets[-1 if number is None else number].append(file)
    is_sorted = all(entry.sort_order_id == metadata.default_sort_order_id for entry in entries)
    claim = Claim(
        IcebergPartitioner(layout.num_buckets, unplaced=-1),
        tuple(layout.by),
        tuple(layout.sort_by) * is_sorted,
    )
    return layout, StoredTable(files, claim, buckets)
