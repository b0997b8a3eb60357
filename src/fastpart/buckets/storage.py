"""How values are stored so that Spark reads what was hashed: column types and partition folders."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastpart.buckets.layout import quote_name
from fastpart.io.paths import NULL_FOLDER, folder_name, is_hidden
from fastpart.io.tables import cast_batches
from fastpart.io.text_types import empty_as_null
from fastpart.keys import cast_key, logical_type, order_keys, spark_type_name
from fastpart.keys.types import MAX_PRECISION


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema as it is hashed and written, or refuse what Spark could not read back."""
    names = [name or f"_c{at}" for at, name in enumerate(schema.names)]  # As Spark's CSV reader names them.
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            raise ValueError(
                f"Spark needs a name of its own for each column, whatever the letter case; {name!r} is not one"
            )
    return pa.schema((name, _stored_type(kind, name)) for name, kind in zip(names, schema.types, strict=True))


def _stored_type(kind: pa.DataType, name: str) -> pa.DataType:
    types = pa.types
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return _stored_type(kind.storage_type, name)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _stored_type(kind.value_type, name)
    if types.is_map(kind):
        return pa.map_(_stored_type(kind.key_type, name), _stored_type(kind.item_type, name))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct((part.name, _stored_type(part.type, name)) for part in kind)
    if hasattr(kind, "value_field"):
        return pa.list_(_stored_type(kind.value_type, name))
    if types.is_duration(kind):
        return pa.duration("us")
    if kind in (pa.large_string(), pa.large_binary()):  # Parquet stores them as it does the small ones.
        return kind
    if types.is_null(kind):
        return pa.int32()
    if types.is_float16(kind):
        return pa.float32()
    is_wide = types.is_decimal(kind) and not 0 <= kind.scale <= kind.precision <= MAX_PRECISION
    if is_wide or types.is_nested(kind) or types.is_time(kind) or types.is_interval(kind):
        raise TypeError(
            f"Spark cannot read column {name!r} of type {kind} from Parquet; give it another type"
        )
    return logical_type(kind)


def stored_batches(
    batches: Iterable[pa.RecordBatch], old: pa.Schema, stored: pa.Schema, partition_by: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    return (_with_empty_as_null(batch, partition_by) for batch in cast_batches(batches, old, stored, _store))


def _store(column: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
    with suppress(TypeError):  # cast_key knows every physical form and names a bad value, but takes no maps.
        column = cast_key(column, kind, name)
    return column.cast(kind)


def ddl_type(kind: pa.DataType) -> str:
    """Return a stored type's name. Unlike keys, other columns may hold maps."""
    if pa.types.is_map(kind):
        return f"map<{ddl_type(kind.key_type)},{ddl_type(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"array<{ddl_type(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{quote_name(part.name)}:{ddl_type(part.type)}' for part in kind)}>"
    return spark_type_name(kind)


def _with_empty_as_null(batch: pa.RecordBatch, partition_by: Sequence[str]) -> pa.RecordBatch:
    """Null and the empty string share a folder, so they must sort as one."""
    for name in partition_by:
        if logical_type(batch.schema.field(name).type) == pa.string():
            batch = batch.set_column(
                batch.schema.get_field_index(name), name, empty_as_null(batch.column(name))
            )
    return batch


def check_partition_column(column: pa.Field) -> None:
    kind = column.type
    if pa.types.is_nested(kind) or spark_type_name(kind).lower().startswith(("binary", "interval")):
        raise TypeError(f"column {column.name!r} of type {kind} cannot be written in a folder's name")


def folder_runs(batch: pa.RecordBatch, partition_by: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Cut rows that are sorted by the partition columns into runs, each with its folder and without those columns."""
    if not partition_by:
        yield "", batch
        return
    keys = order_keys(*map(batch.column, partition_by))
    changes = (
        keys[1:] != keys[:-1]
        if isinstance(keys, np.ndarray)
        else pc.indices_nonzero(pc.not_equal(keys[1:], keys[:-1]))
    )
    starts = [
        0,
        *(np.flatnonzero(changes) + 1 if isinstance(keys, np.ndarray) else changes.to_numpy() + 1).tolist(),
    ]
    names = [_folder_names(name, batch.column(name).take(starts)) for name in partition_by]
    rest = batch.drop_columns(partition_by)
    for start, stop, *folders in zip(starts, [*starts[1:], batch.num_rows], *names, strict=True):
        yield "/".join(folders), rest.slice(start, stop - start)


def _folder_names(column: str, values: pa.Array) -> list[str]:
    kind = values.type
    if pa.types.is_timestamp(kind):
        # Without the Z, each Spark session would read an instant in its own time zone.
        clock = values.cast(pa.timestamp("us")).cast(pa.string()).to_pylist()
        texts = [text and re.sub(r"\.?0*$", "", text, count=1) + ("Z" if kind.tz else "") for text in clock]
    elif pa.types.is_floating(kind):
        java = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity", "-0.0": "0.0"}
        plain = values.cast(pa.string()).to_pylist()
        texts = [text and java.get(repr(float(text)), repr(float(text))) for text in plain]
    elif pa.types.is_decimal(kind):
        texts = [None if value is None else f"{value:f}" for value in values.to_pylist()]
    else:
        texts = values.cast(pa.string()).to_pylist()
    names = [folder_name(column, text) for text in texts]
    for name, text in zip(names, texts, strict=True):
        if is_hidden(name) or text == NULL_FOLDER:
            raise ValueError(
                f"Spark would not read {text!r} of column {column!r} back from a folder {name!r}"
            )
    return names
