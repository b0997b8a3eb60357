"""Reads one data file of an Iceberg table: its columns by field id, and without the rows that have been deleted."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
from pyiceberg.manifest import FileFormat
from pyiceberg.transforms import IdentityTransform

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches
from fastpart._arrow.row_sets import RowSet, drop_rows
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.formats.interface import ColumnStatistics, RowGroupStatistics
from fastpart.io.formats.parquet.reader import open_parquet
from fastpart.io.formats.parquet.statistics import has_usable_statistics
from fastpart.io.scan.fragments import Fragment, select_fields
from fastpart.keys.buffers import to_numbers
from fastpart.keys.nested import align_fields
from fastpart.keys.types import child_fields, contains_type
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import FIELD_ID, arrow_schema, get_field_id
from fastpart.layouts.iceberg.statistics import read_bounds, read_partition_range


@dataclass(frozen=True)
class TableColumns:
    """What all the files of a table share."""

    with_ids: pa.Schema
    names_by_id: Mapping[int, list[str]]  # The name mapping, for files that were written without field ids.
    defaults: Mapping[int, Any]  # What a field holds in files that were written before it was added.
    schema: Any
    specs: Mapping[int, Any]
    current_spec_id: int
    io: Any

    @classmethod
    def of(cls, metadata: Any, io: Any) -> Self:
        schema = metadata.schema()
        fields = map(schema.find_field, schema.field_ids)
        return cls(
            with_ids=arrow_schema(schema, with_ids=True),
            names_by_id=dict(_list_mapped_names(metadata.name_mapping() or ())),
            defaults={
                field.field_id: field.initial_default for field in fields if field.initial_default is not None
            },
            schema=schema,
            specs=metadata.specs(),
            current_spec_id=metadata.default_spec_id,
            io=io,
        )

    def match_fields(self, own: Iterable[pa.Field], wanted: Iterable[pa.Field]) -> list[int | None]:
        """Return where among a file's fields each of the table's is."""
        by_id, by_name = {}, {}
        for position, field in enumerate(own):
            if FIELD_ID in (field.metadata or {}):
                by_id[get_field_id(field)] = position
            else:
                by_name[field.name] = position

        def find(field_id: int) -> int | None:
            if field_id in by_id:
                return by_id[field_id]
            return next(
                (by_name[name] for name in self.names_by_id.get(field_id, ()) if name in by_name), None
            )

        return [find(get_field_id(field)) for field in wanted]


def _find_identity_fields(spec: Any) -> dict[int, int]:
    return {
        field.source_id: position
        for position, field in enumerate(spec.fields)
        if isinstance(field.transform, IdentityTransform)
    }


def _list_mapped_names(fields: Iterable[Any]) -> Iterator[tuple[int, list[str]]]:
    for field in fields:
        yield field.field_id, field.names
        yield from _list_mapped_names(field.fields)


@dataclass(frozen=True, kw_only=True)
class DataFile(Fragment):
    """A fragment that finds its columns by field id, and leaves out the rows that its delete files list."""

    entry: Any = dataclasses.field(repr=False)  # What its manifest says of it.
    delete_files: tuple[Any, ...] = dataclasses.field(repr=False)
    table: TableColumns = dataclasses.field(repr=False)

    def with_table_schema(self, schema: pa.Schema) -> Fragment:
        if not self.table.names_by_id and not any(
            FIELD_ID in (field.metadata or {}) for field in self.metadata.schema
        ):
            raise ValueError(
                f"{self.file} has no field ids, and its table has no schema.name-mapping.default"
            )
        return self

    def find_file_columns(self, columns: Sequence[str] | None) -> dict[str, int]:
        wanted = select_fields(self.table.with_ids, columns)
        positions = self.table.match_fields(self.metadata.schema, wanted)
        return {
            name: position
            for name, position in zip(wanted.names, positions, strict=True)
            if position is not None
        }

    @property
    def partition(self) -> Hashable:
        return self.file.path

    @property
    def partition_id(self) -> Hashable:
        """A file of an older spec shares a partition with no other, since its rows may now belong in several."""
        return (
            tuple(self.entry.partition)
            if self.entry.spec_id == self.table.current_spec_id
            else self.file.path
        )

    def read_listed_statistics(self, schema: pa.Schema) -> RowGroupStatistics:
        statistics = {}
        for column in schema:
            field = self.table.with_ids.field(column.name)
            if has_usable_statistics(field.type) and field.type == column.type:
                known = self._read_column_statistics(get_field_id(field), field.type)
                if known is not None:
                    statistics[column.name] = known
        return statistics

    def _read_column_statistics(self, field_id: int, data_type: pa.DataType) -> ColumnStatistics | None:
        """Bounds are at least as tight as a partition's range, but a table need not list them."""
        known = read_bounds(self.entry, field_id, self.table.schema.find_type(field_id), data_type)
        for position, field in enumerate(self.table.specs[self.entry.spec_id].fields):
            if known is None and field.source_id == field_id:
                known = read_partition_range(field.transform, self.entry.partition[position], data_type)
        return known

    def with_deleted_rows(self) -> "DataFile":
        return dataclasses.replace(self, delete_files=())

    def partition_values(self, schema: pa.Schema) -> dict[str, pa.Scalar]:
        """Only a column that the file lacks takes its value from the partition, or else from its default."""
        if not self.is_open or not self._constants:
            return {}
        stored = self.find_file_columns(schema.names)
        lacking = [
            field for field in select_fields(self.table.with_ids, schema.names) if field.name not in stored
        ]
        values = {field.name: self._find_constant(field) for field in lacking}
        return {name: value for name, value in values.items() if value is not None}

    def count_rows(self) -> int | None:
        return self.entry.record_count - len(self.read_deleted_rows() or ())

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        batches = super().batches(columns, budget=budget, meter=meter)
        deleted = (
            self.read_deleted_rows() if self.is_open else None
        )  # One that is not open comes here again once it is.
        yield from batches if deleted is None else drop_rows(batches, deleted, self.first_row)

    @property
    def has_deleted_rows(self) -> bool:
        return bool(self.delete_files)

    def read_deleted_rows(self) -> RowSet | None:
        """Its delete files are read batch by batch, so that only one bit for each row is held."""
        if not self.delete_files:
            return None
        deleted = RowSet(self.entry.record_count)
        for delete_file in self.delete_files:
            for listed in _read_positions(self.table.io, delete_file, self.entry.file_path):
                positions = to_numbers(listed)
                deleted.add(positions[(positions >= 0) & (positions < deleted.num_rows)])
        return deleted

    @cached_property
    def _constants(self) -> dict[int, Any]:
        positions = _find_identity_fields(self.table.specs[self.entry.spec_id])
        return {
            **self.table.defaults,
            **{field_id: self.entry.partition[position] for field_id, position in positions.items()},
        }

    def _find_constant(self, wanted: pa.Field) -> pa.Scalar | None:
        value = self._constants.get(get_field_id(wanted))
        return None if value is None else pa.scalar(value, wanted.type)

    @cached_property
    def _has_current_nested_fields(self) -> bool:
        return all(
            _list_ids_and_names(self.metadata.schema.field(position).type)
            == _list_ids_and_names(self.table.with_ids.field(name).type)
            for name, position in self.find_file_columns(
                [field.name for field in self.table.with_ids if field.type.num_fields]
            ).items()
        )

    def _refuse_other_columns(self) -> None:
        """A file keeps the columns that have been dropped from the table."""

    def _needs_no_conversion(self) -> bool:
        return super()._needs_no_conversion() and self._has_current_nested_fields

    def _conform(
        self, column: pa.Array, wanted: pa.Field, rows_before: int, own: str | None = None
    ) -> pa.Array:
        if own is None or not wanted.type.num_fields or self._has_current_nested_fields:
            return super()._conform(column, wanted, rows_before, own)

        def match(own_struct: pa.StructType, wanted_struct: pa.StructType) -> list[Any]:
            positions = self.table.match_fields(own_struct, wanted_struct)
            return [
                self._find_constant(field) if position is None else position
                for field, position in zip(wanted_struct, positions, strict=True)
            ]

        column = super()._conform(column, self.metadata.schema.field(own), rows_before, own)
        column = align_fields(column, self.table.with_ids.field(wanted.name).type, wanted.name, match)
        return super()._conform(column, wanted, rows_before)

    def _cast(self, column: pa.Array, wanted: pa.Field) -> pa.Array:
        """A file that was added from elsewhere may hold nanoseconds, where the table means microseconds."""
        if contains_type(column.type, _is_in_nanoseconds) and not contains_type(
            wanted.type, _is_in_nanoseconds
        ):
            return column.cast(options=pc.CastOptions(wanted.type, allow_time_truncate=True))
        return super()._cast(column, wanted)


def _is_in_nanoseconds(data_type: pa.DataType) -> bool:
    return getattr(data_type, "unit", None) == "ns"


def _list_ids_and_names(data_type: pa.DataType) -> list[Any]:
    """Return the ids and names of a type's fields at any depth. A list's or a map's parts have no names of their own."""
    return [
        (
            (field.metadata or {}).get(FIELD_ID),
            field.name if pa.types.is_struct(data_type) else None,
            _list_ids_and_names(field.type),
        )
        for field in child_fields(data_type)
    ]


def _read_positions(io: Any, delete_file: Any, data_path: str) -> Iterator[pa.Array]:
    with locate_file(io, delete_file.file_path).open() as stream:
        if delete_file.file_format == FileFormat.PUFFIN:
            from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
            from pyiceberg.table.puffin import PuffinFile

            for vector in deletion_vectors_from_puffin_file(PuffinFile(stream.read())):
                if vector.referenced_data_file == data_path:
                    yield from vector.to_vector().cast(pa.int64()).chunks
        elif delete_file.file_format == FileFormat.PARQUET:
            for batch in open_parquet(stream, coded=["file_path"]).iter_batches(columns=["file_path", "pos"]):
                yield batch["pos"].filter(pc.is_in(batch["file_path"], pa.array([data_path])))
        else:
            raise NotImplementedError(
                f"{delete_file.file_path} is {delete_file.file_format.name}, and only Parquet is read"
            )
