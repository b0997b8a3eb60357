"""Computes an Iceberg table's partition fields and sort fields from rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import pyarrow as pa
from pyiceberg.partitioning import PartitionFieldValue, PartitionKey, partition_record_value
from pyiceberg.table.sorting import NullOrder, SortDirection
from pyiceberg.transforms import BucketTransform, IdentityTransform, UnknownTransform, VoidTransform
from pyiceberg.typedef import Record
from pyiceberg.types import DoubleType, FloatType, StructType, UUIDType

from fastpart import _compute as pc
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import SortColumn
from fastpart.keys.order import is_not_negative_zero
from fastpart.partitioners import IcebergPartitioner


@dataclass(frozen=True)
class DerivedField:
    """A transform of a column, or of a field of a struct column."""

    path: tuple[str, ...]  # The column's name, and then those of the fields. A void transform reads none.
    transform: Any
    source_type: Any

    @classmethod
    def of(cls, field: Any, schema: Any) -> Self | None:
        """Read a partition field or a sort field. Return None if its column has been dropped."""
        if isinstance(field.transform, VoidTransform):
            return cls((), field.transform, None)
        path = _find_path(schema.fields, field.source_id)
        if path is None:
            return None
        if isinstance(field.transform, UnknownTransform):
            raise NotImplementedError(
                f"the table uses {field.transform!r} of {'.'.join(path)!r}, which is an unknown transform"
            )
        return cls(path, field.transform, schema.find_type(field.source_id))

    @cached_property
    def partitioner(self) -> IcebergPartitioner | None:
        if isinstance(self.transform, BucketTransform):
            return IcebergPartitioner(self.transform.num_buckets, unplaced=-1)
        return None

    @property
    def is_identity(self) -> bool:
        return isinstance(self.transform, IdentityTransform)

    @property
    def is_float(self) -> bool:
        return self.is_identity and isinstance(self.source_type, FloatType | DoubleType)

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        if not self.path:
            return pa.nulls(len(batch), pa.int32())
        name, *fields = self.path
        column = batch.column(name)
        for field in fields:
            column = pc.struct_field(column, [column.type.get_field_index(field)])
        if partitioner := self.partitioner:
            ids = partitioner.assign(pa.RecordBatch.from_arrays([column], [name]))
            return from_numbers(ids, ids < 0)
        try:
            return column if self.is_identity else self.transform.pyarrow_transform(self.source_type)(column)
        except Exception as error:
            raise NotImplementedError(
                f"PyIceberg cannot compute {self.transform} of column {name!r}: {error}"
            ) from error


def _find_path(fields: Sequence[Any], field_id: int) -> tuple[str, ...] | None:
    for field in fields:
        if field.field_id == field_id:
            return (field.name,)
        if isinstance(field.field_type, StructType):
            inner_path = _find_path(field.field_type.fields, field_id)
            if inner_path:
                return (field.name, *inner_path)
    return None


class SortTerm(NamedTuple):
    """One of the values by which rows are put in an Iceberg sort order, each in Spark's order."""

    source: DerivedField
    descending: bool
    flips_nulls: bool
    is_sign_of_zero: bool = False  # Iceberg orders -0.0 before 0.0, which Spark holds equal.

    @property
    def column(self) -> str | None:
        """The column that it is, unless it must be computed."""
        is_plain = self.source.is_identity and len(self.source.path) == 1 and not self.is_sign_of_zero
        return self.source.path[0] if is_plain else None

    @property
    def name(self) -> str:
        """What it is called in a message."""
        name = ".".join(self.source.path)
        if not self.source.is_identity:
            name = f"{self.source.transform}({name})"
        return f"the sign of {name}" if self.is_sign_of_zero else name

    @property
    def has_one_order(self) -> bool:
        """Java compares a UUID's halves as signed numbers, and other libraries compare its bytes."""
        return not (self.source.is_identity and isinstance(self.source.source_type, UUIDType))

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        values = self.source.values(batch)
        return is_not_negative_zero(values) if self.is_sign_of_zero else values

    def as_sort_column(self, name: str) -> SortColumn:
        return SortColumn(name, self.descending, self.flips_nulls)


class SortOrder(NamedTuple):
    terms: list[SortTerm]
    is_whole: bool  # Or else it stops before a column that has been dropped.

    @classmethod
    def of(cls, order: Any, schema: Any) -> Self:
        terms: list[SortTerm] = []
        for field in order.fields if order else ():
            source = DerivedField.of(field, schema)
            if source is None:
                return cls(terms, is_whole=False)
            descending = field.direction == SortDirection.DESC
            # Spark puts nulls first when it ascends, and last when it descends.
            flips_nulls = descending == (field.null_order == NullOrder.NULLS_FIRST)
            terms.append(SortTerm(source, descending, flips_nulls))
            if source.is_float:
                terms.append(SortTerm(source, descending, flips_nulls=False, is_sign_of_zero=True))
        return cls(terms, is_whole=True)


class _Partition(PartitionKey):
    """PyIceberg's own key refuses two fields of one column, and a void field whose column is gone."""

    @cached_property
    def partition(self) -> Record:
        return Record(*(field.value for field in self.field_values))


def make_partition_key(spec: Any, schema: Any, values: Sequence[pa.Array]) -> PartitionKey:
    """Return the partition that has the first of each of these values."""

    def to_listed_value(field: Any, value: pa.Scalar) -> Any:
        if pa.types.is_temporal(value.type):
            return value.value
        if value.type == pa.uuid():
            return partition_record_value(field, value.as_py(), schema)
        return value.as_py()

    field_values = [
        PartitionFieldValue(field, to_listed_value(field, column[0]))
        for field, column in zip(spec.fields, values, strict=True)
    ]
    return _Partition(field_values, spec, schema)
