"""How a file's columns map to those that a scan wants, and the cache in which a source's files share that."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import pyarrow as pa

from fastpart.io.formats.interface import DictionaryColumns, StatisticsReader
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.formats.parquet.passthrough import find_dictionary_leaves, is_passthrough, original_type
from fastpart.keys import logical_type
from fastpart.keys.types import is_alike, is_alike_by_name, widen_types


class MappedColumn(NamedTuple):
    field: pa.Field  # As it is wanted.
    name_in_file: str | None  # None if it comes from a folder's name, or is all null.


class ColumnMapping(NamedTuple):
    """How the batches that are read from a file become the wanted ones.

    Attributes:
        schema: The wanted columns.
        columns: Each of those, with where it comes from.
        positions: Where those that are read lie in the file.
        dictionary_columns: Those to read as dictionaries.
        trusts_types: Whether a column that is read with the wanted type needs no check and no conversion.
        trusts_batches: Whether that also holds for a batch that is read with the wanted schema.
        constants: The values of the wanted partition columns, for each partition that has been read so far.
    """

    schema: pa.Schema
    columns: list[MappedColumn]
    positions: list[int]
    dictionary_columns: DictionaryColumns
    trusts_types: bool
    trusts_batches: bool
    constants: dict[Hashable, dict[str, pa.Scalar]]


class ScanCache:
    """Holds the parsed schemas and the column mappings that the files of one source nearly all share.

    For a small file, working them out takes longer than reading the rows. `JobCache` says how it behaves.
    """

    def __init__(self) -> None:
        self.schemas: JobCache[Any] = JobCache()
        self.typed_columns: JobCache[frozenset[str]] = JobCache()
        self.statistics_readers: JobCache[StatisticsReader] = JobCache()
        self.small_file_plans: JobCache[Any] = JobCache()
        self.mappings: JobCache[ColumnMapping] = JobCache()


def choose_dictionary_columns(columns: list[MappedColumn], file_schema: pa.Schema) -> DictionaryColumns:
    """Return the passthrough columns that this file can give as dictionaries without a cast."""
    chosen = {}
    for field, name in columns:
        if not name or not is_passthrough(field):
            continue
        leaf_flags = find_dictionary_leaves(field.type)
        if any(leaf_flags) and is_alike(file_schema.field(name).type, original_type(field)):
            # pyarrow would take a dot in a name for a path into a struct.
            goes_by_leaf = field.type.num_fields or "." in name
            chosen[name] = leaf_flags if goes_by_leaf else None
    return chosen


def can_be_read_as(file_type: pa.DataType, table_type: pa.DataType) -> bool:
    """Tell whether a file's column has the table's type, or one that widens to it."""
    widened = widen_types(table_type, logical_type(file_type))
    return is_alike_by_name(file_type, table_type) or (widened is not None and is_alike(widened, table_type))
