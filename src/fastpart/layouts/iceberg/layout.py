"""What an Iceberg table's schema, partition spec and sort order ask of its rows."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.table.sorting import NullOrder, SortDirection
from pyiceberg.transforms import BucketTransform, IdentityTransform

from fastpart.keys import spark_type_name
from fastpart.keys.names import Names, SortBy, parse_sort_by, resolve_names
from fastpart.keys.types import map_type

FIELD_ID = b"PARQUET:field_id"
_SMALL = {pa.large_string().id: pa.string(), pa.large_binary().id: pa.binary()}


def arrow_schema(schema: Any, *, with_ids: bool = False) -> pa.Schema:
    def small(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_large_list(kind):
            return pa.list_(kind.value_field)
        return _SMALL.get(kind.id, kind)

    return pa.schema(
        [
            each.with_type(map_type(each.type, small))
            for each in schema_to_pyarrow(schema, include_field_ids=with_ids)
        ]
    )


def field_id_of(field: pa.Field) -> int:
    return int(field.metadata[FIELD_ID])


def list_ascending_columns(metadata: Any) -> list[str]:
    """Return as much of the sort order as goes up by whole columns, wherever it puts nulls."""
    names = {each.field_id: each.name for each in metadata.schema().fields}
    fields = takewhile(
        lambda each: (
            each.source_id in names
            and isinstance(each.transform, IdentityTransform)
            and each.direction == SortDirection.ASC
        ),
        metadata.sort_order().fields,
    )
    return [names[each.source_id] for each in fields]


def list_columns_in_sparks_order(metadata: Any) -> list[str]:
    """Return as much of the sort order as is also an ascending order of Spark's, which readers here can rely on."""
    schema, found = metadata.schema(), []
    kinds = arrow_schema(schema)
    for name, field in zip(list_ascending_columns(metadata), metadata.sort_order().fields, strict=False):
        column = kinds.field(name)
        # Java compares a UUID's halves as signed numbers.
        if column.type == pa.uuid() or (column.nullable and field.null_order == NullOrder.NULLS_LAST):
            break
        found.append(name)
        if pa.types.is_floating(
            column.type
        ):  # Iceberg parts the two zeros, so later columns start again between them.
            break
    return found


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
        schema, bucket = metadata.schema(), bucket_field(metadata.spec(), metadata.schema())
        names = {each.field_id: each.name for each in schema.fields}
        kinds = arrow_schema(schema)
        return cls(
            {
                each.name: str(own.field_type) if each.type.num_fields else spark_type_name(each.type)
                for each, own in zip(kinds, schema.fields, strict=True)
            },
            [names[bucket.source_id]] if bucket else [],
            bucket.transform.num_buckets if bucket else 0,
            list_ascending_columns(metadata),
            [each.name for each in metadata.spec().fields if each != bucket],
        )

    def check_stated(
        self, by: Names | None, num_buckets: int | None, sort_by: SortBy | None, scheme: str | None
    ) -> None:
        names, order = list(self.columns), [each.name for each in parse_sort_by(sort_by, list(self.columns))]
        stated = {
            "by": resolve_names(names, by),
            "num_buckets": num_buckets,
            "sort_by": order,
            "scheme": scheme,
        }
        for option, value in stated.items():
            if value and value != getattr(self, option):
                raise ValueError(
                    f"{option} is {getattr(self, option)!r} in the Iceberg table but {value!r} here; leave it out"
                )

    def ddl(self, *_: Any, **__: Any) -> list[str]:
        raise ValueError("an Iceberg table needs no DDL: point the engine at its catalog")


def bucket_field(spec: Any, schema: Any) -> Any:
    columns = {each.field_id for each in schema.fields}
    return next(
        (
            each
            for each in spec.fields
            if isinstance(each.transform, BucketTransform) and each.source_id in columns
        ),
        None,
    )
