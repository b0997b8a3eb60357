"""What a shuffle accepts as rows and as ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from fastpart.keys import key_table
from fastpart.keys.columns import refuse_polars_objects, types_in_order
from fastpart.keys.names import resolve_names
from fastpart.shuffle.frames import is_kind
from fastpart.shuffle.routing import Ids
from fastpart.shuffle.take import holds

if TYPE_CHECKING:
    from fastpart.partitioners import Partitioner


def is_table(data: Any) -> bool:
    return (
        isinstance(data, pa.Table | pa.RecordBatch)
        or is_kind(data, "pandas", "DataFrame")
        or is_kind(data, "polars", "DataFrame")
    )


def doubtful_columns(frame: Any) -> dict[str, Any]:
    """Return the columns and named index levels of a pandas frame whose Arrow type may be a guess."""
    index = frame.index
    levels = [(name, index.get_level_values(at)) for at, name in enumerate(index.names) if name is not None]
    columns = {str(name): column for name, column in [*levels, *frame.items()]}
    return {name: column for name, column in columns.items() if column.dtype.kind in "fO"}


def check_pandas_keys(
    keys: pa.Schema, originals: Mapping[str, Any], types: Any, partitioner: "Partitioner | None"
) -> None:
    """Refuse what `assign` would refuse of pandas columns, since their Arrow form no longer shows it.

    That is floats that were probably integers and objects of mixed kinds; and, if ids must be ``partitioner``'s,
    decimals and huge integers of unknown precision.
    """
    kinds, fields = types_in_order(types, keys.names), []
    for field, kind in zip(keys, kinds, strict=True):
        if kind is None and field.name in originals:
            found = key_table([originals[field.name]]).field(0).type
            if partitioner and holds(found, pa.types.is_struct) and not holds(field.type, pa.types.is_struct):
                raise TypeError(
                    f"key column {field.name!r} holds tuples, which become lists in Arrow and may then land "
                    "elsewhere; give each part a column of its own"
                )
            field = field.with_type(found)
        fields.append(field)
    if partitioner and fields != list(keys):
        partitioner.assign(pa.Table.from_batches([], pa.schema(fields)), types=kinds)


def tables_of(
    data: Any, keys: Sequence[str] = (), types: Any = None, partitioner: "Partitioner | None" = None
) -> Iterator[pa.Table]:
    """Yield a table, a frame, a stream or an iterable of those as pyarrow tables."""
    if isinstance(data, pa.Table):
        yield data
    elif isinstance(data, pa.RecordBatch):
        yield pa.Table.from_batches([data])
    elif is_kind(data, "pandas", "DataFrame"):
        # An index without a name only numbers the rows.
        table = pa.Table.from_pandas(data, preserve_index=any(name is not None for name in data.index.names))
        if keys:
            stored = table.select(resolve_names(table.column_names, keys)).schema
            check_pandas_keys(stored, doubtful_columns(data), types, partitioner)
        yield table
    elif isinstance(data, pa.Array | pa.ChunkedArray) or any(
        is_kind(data, each, "Series") for each in ("pandas", "polars")
    ):
        raise TypeError("cannot shuffle a lone column; put it in a table")
    elif is_table(data) or hasattr(data, "__arrow_c_array__"):
        refuse_polars_objects(data)
        yield pa.table(data)
    elif hasattr(data, "__arrow_c_stream__"):
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
        yield pa.Table.from_batches([], reader.schema)
        for batch in reader:
            yield pa.Table.from_batches([batch])
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping | np.ndarray):
        for item in data:
            yield from tables_of(item, keys, types, partitioner)
    else:
        raise TypeError(
            f"cannot shuffle {type(data).__name__} objects; pass pyarrow batches, tables or streams, "
            "or pandas or Polars frames"
        )


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table under ``schema``, from which it may differ only in metadata and in allowing nulls."""
    if table.schema.equals(schema):
        return table
    if table.schema.names != schema.names:
        raise ValueError(f"the shuffle's columns are {schema.names}, but a batch has {table.schema.names}")
    for field, column in zip(schema, table.columns, strict=True):
        if column.type != field.type:
            raise TypeError(
                f"column {field.name!r} is {field.type} in the shuffle's schema, but {column.type} in a batch; "
                "cast every batch to one schema, since a key's type decides its partition"
            )
        if not field.nullable and column.null_count:
            raise ValueError(
                f"column {field.name!r} is not nullable in the shuffle's schema, but a batch has nulls"
            )
    return pa.Table.from_arrays(table.columns, schema=schema)


def checked_ids(ids: Any, num_rows: int, num_parts: int, unplaced: bool) -> Ids:
    """Return an id for each row, from one id or an array of them, as a copy without -1."""
    given = np.asarray(ids)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers without nulls, got {given.dtype}")
    if given.shape not in ((), (num_rows,)):
        raise ValueError(f"there are {given.size} ids for {num_rows} rows")
    for extreme in (int(given.min()), int(given.max())) if given.size else ():
        if not -unplaced <= extreme < num_parts:
            raise ValueError(f"partition id {extreme} is outside 0..{num_parts - 1}")
    own = np.broadcast_to(given, num_rows).astype(np.int32)
    if unplaced:
        own[own < 0] = num_parts - 1
    return own
