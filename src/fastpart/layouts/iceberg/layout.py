"""What an Iceberg table's schema, partition spec and sort order ask of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.partitioning import PartitionFieldValue, PartitionKey
from pyiceberg.table.sorting import NullOrder, SortDirection
from pyiceberg.transforms import BucketTransform, IdentityTransform, UnknownTransform, VoidTransform

from fastpart.keys import spark_type_name
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import Names, SortBy, SortColumn, parse_sort_by, resolve_names
from fastpart.keys.types import map_type
from fastpart.partitioners import IcebergPartitioner

_SMALL = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}


def arrow_schema(schema: Any, *, with_ids: bool = False) -> pa.Schema:
    def small(kind: pa.DataType) -> pa.DataType:
        if isinstance(kind, pa.BaseExtensionType):
            return kind
        return (
            pa.list_(kind.value_field)
            if pa.types.is_large_list(kind)
            else _SMALL.get(kind, kind)
            if not kind.num_fields
            else kind
        )

    return pa.schema(
        [
            each.with_type(map_type(each.type, small))
            for each in schema_to_pyarrow(schema, include_field_ids=with_ids)
        ]
    )


@dataclass(frozen=True)
class Derived:
    """A transform of a column."""

    column: str
    transform: Any
    source_type: Any

    @classmethod
    def of(cls, field: Any, schema: Any, role: str) -> Self:
        """Read a partition field or a sort field, or refuse it."""
        source = next((each for each in schema.fields if each.field_id == field.source_id), None)
        if isinstance(field.transform, VoidTransform):
            return cls(schema.fields[0].name, field.transform, None)
        if isinstance(field.transform, UnknownTransform) or source is None:
            why = "an unknown transform" if source else "a nested or a dropped column"
            raise NotImplementedError(
                f"the table is {role} by {field.transform!r} of field {field.source_id}, which is {why}"
            )
        return cls(source.name, field.transform, source.field_type)

    @cached_property
    def rule(self) -> IcebergPartitioner | None:
        return (
            IcebergPartitioner(self.transform.num_buckets, unplaced=-1)
            if isinstance(self.transform, BucketTransform)
            else None
        )

    @property
    def is_identity(self) -> bool:
        return isinstance(self.transform, IdentityTransform)

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        if isinstance(self.transform, VoidTransform):
            return pa.nulls(len(batch), pa.int32())
        if rule := self.rule:
            ids = rule.assign(batch.select([self.column]))
            return from_numbers(ids, ids < 0)
        column = batch.column(self.column)
        try:
            return column if self.is_identity else self.transform.pyarrow_transform(self.source_type)(column)
        except Exception as error:
            raise NotImplementedError(
                f"PyIceberg cannot compute {self.transform} of column {self.column!r}: {error}"
            ) from error


def partition_key(spec: Any, schema: Any, values: Sequence[pa.Array]) -> Any:
    """Return the partition that has the first of each of these values."""

    def plain(column: pa.Array) -> Any:
        is_counted = pa.types.is_date(column.type) or pa.types.is_timestamp(column.type)
        return column[0].value if is_counted else column[0].as_py()

    return PartitionKey(
        [PartitionFieldValue(field, plain(own)) for field, own in zip(spec.fields, values, strict=True)],
        spec,
        schema,
    )


def sort_column(field: Any, name: str) -> SortColumn:
    descending = field.direction == SortDirection.DESC
    return SortColumn(name, descending, descending == (field.null_order == NullOrder.NULLS_FIRST))


@dataclass(frozen=True)
class IcebergLayout:
    """As `Layout`. ``by`` is the column of the first bucket field, if there is one, and ``partition_by`` has the other fields.

    ``sort_by`` is as much of the sort order as goes up by plain columns, with nulls first.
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
        kinds, order = arrow_schema(schema), []
        for field in metadata.sort_order_by_id(metadata.default_sort_order_id).fields:
            name = names.get(field.source_id)
            # Java compares a UUID's halves as signed numbers.
            if (
                not name
                or not isinstance(field.transform, IdentityTransform)
                or sort_column(field, name) != SortColumn(name)
                or kinds.field(name).type == pa.uuid()
            ):
                break
            order.append(name)
        return cls(
            {
                each.name: str(own.field_type) if each.type.num_fields else spark_type_name(each.type)
                for each, own in zip(kinds, schema.fields, strict=True)
            },
            [names[bucket.source_id]] if bucket else [],
            bucket.transform.num_buckets if bucket else 0,
            order,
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
