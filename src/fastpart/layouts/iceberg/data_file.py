"""Reads one data file of an Iceberg table: its columns by field id, and without the rows that have been deleted."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import FileFormat
from pyiceberg.transforms import IdentityTransform

from fastpart import _compute as pc
from fastpart._arrow.batches import Batches
from fastpart._arrow.take import RowIndices, filter_rows
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.formats.parquet.reader import open_parquet
from fastpart.io.scan.fragments import Fragment, select_fields
from fastpart.keys.buffers import from_numbers, to_numbers
from fastpart.keys.nested import align_fields
from fastpart.keys.types import child_fields, contains_type
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import FIELD_ID, arrow_schema, field_id_of


@dataclass(frozen=True)
class TableColumns:
    """What all the files of a table share."""

    with_ids: pa.Schema
    names_by_id: Mapping[int, list[str]]  # The name mapping, for files that were written without field ids.
    defaults: Mapping[int, Any]  # What a field holds in files that were written before it was added.
    identity_fields: Mapping[
        int, Mapping[int, int]
    ]  # For each spec, where a partition has a field's own value.
    io: Any

    @classmethod
    def of(cls, metadata: Any, io: Any) -> Self:
        schema = metadata.schema()
        fields = map(schema.find_field, schema.field_ids)
        return cls(
            arrow_schema(schema, with_ids=True),
            dict(_list_mapped_names(metadata.name_mapping() or ())),
            {each.field_id: each.initial_default for each in fields if each.initial_default is not None},
            {
                number: {
                    each.source_id: at
                    for at, each in enumerate(spec.fields)
                    if isinstance(each.transform, IdentityTransform)
                }
                for number, spec in metadata.specs().items()
            },
            io,
        )

    def match_fields(self, own: Iterable[pa.Field], wanted: Iterable[pa.Field]) -> list[int | None]:
        """Return where among a file's fields each of the table's is."""
        by_id, by_name = {}, {}
        for at, each in enumerate(own):
            if FIELD_ID in (each.metadata or {}):
                by_id[field_id_of(each)] = at
            else:
                by_name[each.name] = at

        def find(number: int) -> int | None:
            if number in by_id:
                return by_id[number]
            return next((by_name[name] for name in self.names_by_id.get(number, ()) if name in by_name), None)

        return [find(field_id_of(each)) for each in wanted]


def _list_mapped_names(fields: Iterable[Any]) -> Iterator[tuple[int, list[str]]]:
    for each in fields:
        yield each.field_id, each.names
        yield from _list_mapped_names(each.fields)


@dataclass(frozen=True, kw_only=True)
class DataFile(Fragment):
    entry: Any = field(repr=False)  # What its manifest says of it.
    delete_files: tuple[Any, ...] = field(repr=False)
    table: TableColumns = field(repr=False)

    def under(self, schema: pa.Schema) -> Fragment:
        if not self.table.names_by_id and not any(
            FIELD_ID in (each.metadata or {}) for each in self.contents.schema
        ):
            raise ValueError(
                f"{self.file} has no field ids, and its table has no schema.name-mapping.default"
            )
        return self

    def own_columns(self, columns: Sequence[str] | None) -> dict[str, int]:
        wanted = select_fields(self.table.with_ids, columns)
        positions = self.table.match_fields(self.contents.schema, wanted)
        return {name: at for name, at in zip(wanted.names, positions, strict=True) if at is not None}

    @property
    def partition(self) -> Hashable:
        return self.file.path

    def partition_values(self, schema: pa.Schema) -> dict[str, pa.Scalar]:
        """Only a column that the file lacks takes its value from the partition, or else from its default."""
        if not self.is_open or not self._constants:
            return {}
        stored = self.own_columns(schema.names)
        lacking = [
            each for each in select_fields(self.table.with_ids, schema.names) if each.name not in stored
        ]
        return {each.name: value for each in lacking if (value := self._constant_of(each)) is not None}

    def count_rows(self) -> int | None:
        return (super().count_rows() or 0) - len(self.read_deleted_rows())

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        batches = super().batches(columns, budget=budget, meter=meter)
        if not self.is_open or not self.delete_files:  # One that is not open comes here again once it is.
            yield from batches
            return
        deleted, start = self.read_deleted_rows(), self.first_row
        for batch in batches:
            is_kept = np.ones(len(batch), np.bool_)
            is_kept[deleted[slice(*deleted.searchsorted([start, start + len(batch)]))] - start] = False
            start += len(batch)
            yield from filter(len, filter_rows(batch, from_numbers(is_kept)))

    def read_deleted_rows(self) -> RowIndices:
        """Return the positions that its delete files list, in order and each once."""
        found = [
            part
            for each in self.delete_files
            for part in _read_positions(self.table.io, each, self.entry.file_path)
        ]
        return np.unique(np.concatenate([np.zeros(0, np.int64), *map(to_numbers, found)]))

    @cached_property
    def _constants(self) -> dict[int, Any]:
        places = self.table.identity_fields[self.entry.spec_id]
        return {**self.table.defaults, **{number: self.entry.partition[at] for number, at in places.items()}}

    def _constant_of(self, wanted: pa.Field) -> pa.Scalar | None:
        value = self._constants.get(field_id_of(wanted))
        return None if value is None else pa.scalar(value, wanted.type)

    @cached_property
    def _has_current_nested_fields(self) -> bool:
        return all(
            _outline(self.contents.schema.field(at).type) == _outline(self.table.with_ids.field(name).type)
            for name, at in self.own_columns(
                [each.name for each in self.table.with_ids if each.type.num_fields]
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
                self._constant_of(each) if at is None else at
                for each, at in zip(wanted_struct, positions, strict=True)
            ]

        column = super()._conform(column, self.contents.schema.field(own), rows_before, own)
        column = align_fields(column, self.table.with_ids.field(wanted.name).type, wanted.name, match)
        return super()._conform(column, wanted, rows_before)

    def _cast(self, column: pa.Array, wanted: pa.Field) -> pa.Array:
        """A file that was added from elsewhere may hold nanoseconds, where the table means microseconds."""
        if contains_type(column.type, _is_in_nanoseconds) and not contains_type(
            wanted.type, _is_in_nanoseconds
        ):
            return column.cast(options=pc.CastOptions(wanted.type, allow_time_truncate=True))
        return super()._cast(column, wanted)


def _is_in_nanoseconds(kind: pa.DataType) -> bool:
    return getattr(kind, "unit", None) == "ns"


def _outline(kind: pa.DataType) -> list[Any]:
    """Return the ids and names of a type's fields at any depth. A list's or a map's parts have no names of their own."""
    return [
        (
            (each.metadata or {}).get(FIELD_ID),
            each.name if pa.types.is_struct(kind) else None,
            _outline(each.type),
        )
        for each in child_fields(kind)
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
