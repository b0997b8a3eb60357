"""What an Iceberg table's schema, partition spec and sort order ask of its rows."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.table.sorting import NullOrder, SortDirection
from pyiceberg.transforms import BucketTransform, IdentityTransform

from fastpart.keys import spark_type_name
from fastpart.keys.names import parse_sort_by, resolve_names
from fastpart.keys.types import map_type
from fastpart.layouts.description import StatedLayout

FIELD_ID = b"PARQUET:field_id"
_SMALL_OFFSETS = {pa.large_string().id: pa.string(), pa.large_binary().id: pa.binary()}


def arrow_schema(schema: Any, *, with_ids: bool = False) -> pa.Schema:
    """Convert an Iceberg schema. PyIceberg chooses 64-bit offsets, which the rest of fastpart does not use."""

    def use_small_offsets(data_type: pa.DataType) -> pa.DataType:
        if pa.types.is_large_list(data_type):
            return pa.list_(data_type.value_field)
        return _SMALL_OFFSETS.get(data_type.id, data_type)

    converted = schema_to_pyarrow(schema, include_field_ids=with_ids)
    return pa.schema([column.with_type(map_type(column.type, use_small_offsets)) for column in converted])


def get_field_id(field: pa.Field) -> int:
    return int(field.metadata[FIELD_ID])


def list_ascending_columns(metadata: Any) -> list[str]:
    """Return as much of the sort order as goes up by whole columns, wherever it puts nulls."""
    names = {field.field_id: field.name for field in metadata.schema().fields}
    fields = takewhile(
        lambda field: (
            field.source_id in names
            and isinstance(field.transform, IdentityTransform)
            and field.direction == SortDirection.ASC
        ),
        metadata.sort_order().fields,
    )
    return [names[field.source_id] for field in fields]


def list_columns_in_sparks_order(metadata: Any) -> list[str]:
    """Return as much of the sort order as is also an ascending order of Spark's, which readers here can rely on."""
    schema, names = arrow_schema(metadata.schema()), []
    for name, field in zip(list_ascending_columns(metadata), metadata.sort_order().fields, strict=False):
        column = schema.field(name)
        # Java compares a UUID's halves as signed numbers.
        if column.type == pa.uuid() or (column.nullable and field.null_order == NullOrder.NULLS_LAST):
            break
        names.append(name)
        # Iceberg sorts -0.0 before 0.0, so the later columns start again between the two, which Spark holds equal.
        if pa.types.is_floating(column.type):
            break
    return names


@dataclass(frozen=True)
class IcebergLayout:
    """As `Layout`. ``by`` is the column of the first bucket field, if there is one, and ``partition_by`` has the other fields.

    ``sort_by`` is as much of the sort order as goes up by whole columns.
    """

    columns: dict[str, str]
    by: list[str]
    num_buckets: int
    sort_by: list[str]
    partition_by: list[str]
    scheme: str = "iceberg"

    @classmethod
    def of(cls, metadata: Any) -> Self:
        schema = metadata.schema()
        bucket = find_bucket_field(metadata.spec(), schema)
        return cls(
            columns={
                column.name: str(field.field_type) if column.type.num_fields else spark_type_name(column.type)
                for column, field in zip(arrow_schema(schema), schema.fields, strict=True)
            },
            by=[schema.find_field(bucket.source_id).name] if bucket else [],
            num_buckets=bucket.transform.num_buckets if bucket else 0,
            sort_by=list_ascending_columns(metadata),
            partition_by=[field.name for field in metadata.spec().fields if field != bucket],
        )

    def check_stated(self, stated: StatedLayout) -> None:
        names = list(self.columns)
        given = {
            "by": resolve_names(names, stated.by),
            "num_buckets": stated.num_buckets,
            "sort_by": [column.name for column in parse_sort_by(stated.sort_by, names)],
            "scheme": stated.scheme,
        }
        for option, value in given.items():
            if value and value != getattr(self, option):
                raise ValueError(
                    f"{option} is {getattr(self, option)!r} in the Iceberg table but {value!r} here; leave it out"
                )

    def ddl(self, *_: Any, **__: Any) -> list[str]:
        raise ValueError("an Iceberg table needs no DDL: point the engine at its catalog")


def find_bucket_field(spec: Any, schema: Any) -> Any:
    """Return the first partition field that is a bucket of a top-level column, or None."""
    column_ids = {field.field_id for field in schema.fields}
    for field in spec.fields:
        if isinstance(field.transform, BucketTransform) and field.source_id in column_ids:
            return field
    return None
