"""Writes a stream of batches as Parquet, Arrow IPC, CSV or lines of text."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpart._checks import check_choice
from fastpart.io import delimited
from fastpart.io.commit import whole_file
from fastpart.io.formats import COMPRESSIONS, FORMATS, format_from_name, suffix_of
from fastpart.io.paths import Location, PathLike, locate
from fastpart.io.streams import consume_ahead
from fastpart.keys.casts import change_form

ROW_GROUP_BYTES = 64 << 20
_ROW_GROUP_ROWS = 1 << 20
_SAMPLE_ROWS = 4096
# Spark trusts this copy of a schema over the real one, so a stale one would hide columns from it.
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_UNVIEWED = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def write_file(
    path: PathLike | Location,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    *,
    format: str | None = None,
    filesystem: Any = None,
) -> int:
    """Write one file, which appears whole or not at all, and return its number of rows.

    The name gives the format unless ``format`` does. CSV and text are compressed if it ends in ``.gz`` or the like.
    """
    file = locate(path, filesystem)
    format = format or format_from_name(file.name)
    if format is None:
        raise ValueError(
            f"cannot tell a format from the name {file.name!r}; end it in .parquet, .arrow or .csv"
        )
    check_choice(format, "format", FORMATS)
    codec = COMPRESSIONS.get(file.name.rpartition(".")[2]) if format in ("csv", "text") else None
    with whole_file(file) as sink, ExitStack() as stack:
        if codec:
            sink = stack.enter_context(pa.CompressedOutputStream(sink, codec))
        return write_batches(
            sink, schema, batches, format, delimiter="\t" if suffix_of(file.name) == "tsv" else ","
        )


def write_batches(
    sink: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch], format: str, *, delimiter: str = ","
) -> int:
    """Write to an open binary stream, and return the number of rows."""
    check_choice(format, "format", FORMATS)
    rows, given = 0, schema
    if format in ("parquet", "arrow"):
        # An IPC file allows one dictionary a column, and batches may each bring their own.
        fields = [_writable(field, format == "parquet") for field in given]
        metadata = {key: value for key, value in (given.metadata or {}).items() if key != _SPARK_SCHEMA}
        schema = pa.schema(fields, metadata)

    def counted() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in batches:
            if batch.num_rows:
                rows += batch.num_rows
                yield _cast(batch, schema) if format in ("parquet", "arrow") else batch

    if format == "parquet":
        write_parquet(sink, schema, row_groups(counted()))
    elif format == "arrow":
        with pa.ipc.new_file(sink, schema) as writer:
            for batch in counted():
                writer.write_batch(batch)
    elif format == "csv":
        header = delimited.csv_header(schema, delimiter)
        rest = counted()
        first = [delimited.csv_rows(batch, delimiter) for batch in islice(rest, 1)]
        for block in [header, *first]:  # An early refusal then leaves no header.
            sink.write(block)
        consume_ahead(lambda batch: sink.write(delimited.csv_rows(batch, delimiter)), rest)
    else:
        if len(schema) != 1:
            raise ValueError(f"lines of text hold one column, not {len(schema)}; write CSV or Parquet")
        for batch in counted():
            sink.write(delimited.text_lines(batch))
    return rows


def _writable(field: pa.Field, keep_dictionaries: bool) -> pa.Field:
    """Undo the forms that a writer lacks, and views, each slice of which would write the text of all."""
    kind = field.type
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        is_kept = (
            keep_dictionaries and pa.types.is_dictionary(kind) and kind.value_type not in tuple(_UNVIEWED)
        )
        return field if is_kept else _writable(field.with_type(kind.value_type), False)
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(_writable(part, keep_dictionaries) for part in kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        build = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return field.with_type(build(_writable(kind.value_field, keep_dictionaries)))
    return field.with_type(_UNVIEWED[kind]) if kind in tuple(_UNVIEWED) else field


def _cast(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    def cast(column: pa.Array, field: pa.Field) -> pa.Array:
        if column.type != field.type:
            return change_form(column, field.type, field.name)
        if (
            pa.types.is_dictionary(column.type) and column.dictionary.null_count
        ):  # Parquet's writer refuses those.
            entries = column.dictionary.drop_null()
            codes = pc.index_in(column.dictionary, entries).take(column.indices).cast(column.type.index_type)
            return pa.DictionaryArray.from_arrays(codes, entries, ordered=column.type.ordered)
        return column

    return pa.RecordBatch.from_arrays(list(map(cast, batch.columns, schema)), schema=schema)


def row_groups(batches: Iterable[pa.RecordBatch], max_bytes: int = ROW_GROUP_BYTES) -> Iterator[pa.Table]:
    """Regroup batches, without a copy, into tables of about ``max_bytes`` and at most 2^20 rows."""
    held: list[pa.RecordBatch] = []
    rows, size = 0, 0.0
    for batch in batches:
        row_bytes = max(batch.nbytes / max(batch.num_rows, 1), 1)
        while batch.num_rows:
            room = min(_ROW_GROUP_ROWS - rows, int((max_bytes - size) / row_bytes) + 1)
            held.append(batch.slice(0, room))
            batch = batch.slice(held[-1].num_rows)
            rows, size = rows + held[-1].num_rows, size + held[-1].num_rows * row_bytes
            if rows == _ROW_GROUP_ROWS or size >= max_bytes:
                yield pa.Table.from_batches(held)
                held, rows, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held)


def write_parquet(sink: Any, schema: pa.Schema, groups: Iterator[pa.Table], **options: Any) -> None:
    """Write row groups, each while the next is being made."""
    with ExitStack() as stack:
        writer = None

        def write(group: pa.Table) -> None:
            nonlocal writer
            writer = writer or stack.enter_context(
                parquet_writer(sink, group.replace_schema_metadata(schema.metadata), **options)
            )
            writer.write_table(group)

        consume_ahead(write, groups)
        if writer is None:
            write(pa.Table.from_batches([], schema))


def parquet_writer(sink: Any, sample: pa.Table, **options: Any) -> pq.ParquetWriter:
    """Open a writer that uses dictionaries only for the columns of ``sample`` that repeat: they are slow to build."""
    if any(field.type.num_fields for field in sample.schema):
        use_dictionary: bool | list[str] = True
    else:
        head = sample.slice(0, _SAMPLE_ROWS)
        use_dictionary = [
            name for name, column in zip(head.schema.names, head.columns, strict=True) if _repeats(column)
        ]
    return pq.ParquetWriter(
        sink, sample.schema, use_dictionary=use_dictionary, write_page_checksum=True, **options
    )


def _repeats(column: pa.ChunkedArray) -> bool:
    try:
        return len(pc.unique(column)) < 0.9 * (len(column) - column.null_count)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return True
