"""Finds the one schema of a set of files, from their own schemas and the names of their folders."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from fastpart._arrow.metadata import drop_stale_metadata
from fastpart._arrow.schemas import merge_schemas
from fastpart.io.formats.access import read_first_dictionary
from fastpart.io.formats.interface import FileFormat, FileMetadata, OpenedFile
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.snapshots import Snapshot
from fastpart.keys.names import find_column, has_column


class MergedSchema(NamedTuple):
    schema: pa.Schema
    types_in_files: Mapping[str, list[pa.DataType]]  # The types that each column has in the various files.


class PartitionColumns(NamedTuple):
    """The columns that ``column=value`` folders give.

    Attributes:
        values: Each file's value of each, as text.
        declared_types: The types of those on which the manifests of all the tables agree.
    """

    values: dict[str, pa.Array]
    declared_types: dict[str, pa.DataType]


def merge_file_schemas(files: list[OpenedFile], file_format: FileFormat, keys: Sequence[str]) -> MergedSchema:
    """Merge the schemas of the files that have rows. If no file has any columns, the keys stand in as text."""
    with_columns = [file for file in files if file.metadata.schema]
    if not with_columns:
        return MergedSchema(pa.schema(dict.fromkeys(keys, pa.string())), {})
    files = [file for file in with_columns if _may_have_rows(file.metadata)] or with_columns[:1]
    schemas = [(file.location, file.metadata.schema) for file in files]
    file_format.check_schemas(schemas)
    schema, types_in_files = merge_schemas(schemas)
    if len(files) > 1:
        schema = _widen_dictionaries(schema, files, file_format)
    return MergedSchema(schema, types_in_files)


def _may_have_rows(metadata: FileMetadata) -> bool:
    return metadata.row_groups is None or any(size.num_rows for size in metadata.row_groups)


def _widen_dictionaries(schema: pa.Schema, files: list[OpenedFile], file_format: FileFormat) -> pa.Schema:
    """Make room for the entries of all the files. A dictionary stays ordered only if each file has the same one."""
    for position, column in enumerate(schema):
        # Polars' metadata lists an Enum's members, so a column with metadata is left as it is.
        if pa.types.is_dictionary(column.type) and not column.metadata:
            is_ordered = column.type.ordered and _have_same_dictionary(files, column.name, file_format)
            widened = pa.dictionary(pa.int32(), column.type.value_type, is_ordered)
            schema = schema.set(position, column.with_type(widened))
    return schema


def _have_same_dictionary(files: list[OpenedFile], name: str, file_format: FileFormat) -> bool:
    dictionaries = []
    for file in files:
        if name in file.metadata.schema.names:
            dictionary = read_first_dictionary(file.location, file.metadata, name, file_format.name)
            if dictionary is not None:
                dictionaries.append(dictionary)
    return bool(dictionaries) and all(dictionary.equals(dictionaries[0]) for dictionary in dictionaries)


def find_partition_columns(file_names: list[str], snapshots: list[Snapshot]) -> PartitionColumns:
    """Read the partition columns from the files' paths. Raise unless all the files have the same ones."""
    values_by_file = [folder_values(name) for name in file_names]
    columns = values_by_file[0].keys()
    for name, file_values in zip(file_names, values_by_file, strict=True):
        if file_values.keys() != columns:
            raise ValueError(f"{file_names[0]} and {name} lie under unlike partition folders")
    values, declared_types = {}, {}
    for column in columns:
        values[column] = pa.array([file_values[column] for file_values in values_by_file], pa.string())
        types = {_find_declared_type(snapshot, column) for snapshot in snapshots}
        if len(types) == 1 and None not in types:
            declared_types[column] = types.pop()
    return PartitionColumns(values, declared_types)


def _find_declared_type(snapshot: Snapshot, column: str) -> pa.DataType | None:
    if snapshot.manifest:
        for name, data_type in snapshot.manifest.folder_types.items():
            if name.lower() == column.lower():
                return data_type
    return None


def add_partition_columns(schema: pa.Schema, partitions: PartitionColumns) -> pa.Schema:
    """Add them last, as text unless a manifest gives a type. One that the files also have replaces theirs, as in Spark."""
    for name in partitions.values:
        column = pa.field(name, partitions.declared_types.get(name, pa.string()))
        if has_column(schema.names, name):
            schema = drop_stale_metadata(schema.set(find_column(schema.names, name), column), [name])
        else:
            schema = schema.append(column)
    return schema
