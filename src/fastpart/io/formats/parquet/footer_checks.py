"""Finds the damage in a footer that pyarrow parses without complaint, and that later ends the process or loses rows."""

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart.io.formats.parquet.footer import ColumnMetaData, FileMetaData, read_footer_bytes

# By their numbers in parquet.thrift.
_PHYSICAL_TYPES = (
    "BOOLEAN",
    "INT32",
    "INT64",
    "INT96",
    "FLOAT",
    "DOUBLE",
    "BYTE_ARRAY",
    "FIXED_LEN_BYTE_ARRAY",
)
_CODEC_NUMBERS = range(8)


def check_footer(stream: pa.NativeFile, schema: pq.ParquetSchema) -> None:
    """Raise ValueError for such damage. Call it before `pq.RowGroupMetaData.column`, which aborts on some of it."""
    check_row_groups(FileMetaData.decode(read_footer_bytes(stream))[0], schema)


def check_row_groups(footer: FileMetaData, schema: pq.ParquetSchema) -> None:
    """Do as `check_footer` does, for a footer that has been decoded."""
    leaves = [
        (_PHYSICAL_TYPES.index(leaf.physical_type), leaf.max_definition_level, leaf.max_repetition_level)
        for leaf in schema
    ]
    for number, group in enumerate(footer.row_groups):
        if len(group.columns) != len(leaves):
            raise ValueError(f"its footer is damaged: row group {number} has {len(group.columns)} columns")
        for position, (column, leaf) in enumerate(zip(group.columns, leaves, strict=True)):
            # The metadata of an encrypted column may be missing.
            if column.meta_data and (problem := _find_problem(column.meta_data, group.num_rows, *leaf)):
                path = schema.column(position).path
                raise ValueError(f"its footer is damaged: column {path!r} of row group {number} {problem}")


def _find_problem(
    chunk: ColumnMetaData, num_rows: int, physical_type: int, max_definition: int, max_repetition: int
) -> str | None:
    if chunk.type != physical_type:
        return "has another type than the schema gives it"
    if chunk.codec not in _CODEC_NUMBERS:
        return f"has the unknown codec {chunk.codec}"
    if chunk.num_values < num_rows or (chunk.num_values > num_rows and not max_repetition):
        return f"has {chunk.num_values} values for {num_rows} rows"
    if sizes := chunk.size_statistics:
        is_byte_array = _PHYSICAL_TYPES[physical_type] == "BYTE_ARRAY"
        if (
            len(sizes.definition_level_histogram or ()) not in (0, max_definition + 1)
            or len(sizes.repetition_level_histogram or ()) not in (0, max_repetition + 1)
            or (sizes.unencoded_byte_array_data_bytes is not None and not is_byte_array)
        ):
            return "has size statistics that do not fit its type"
    return None
