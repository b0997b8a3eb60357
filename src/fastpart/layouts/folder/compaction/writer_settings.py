"""Chooses how a merged file is written, so that no reader sees another type in it than in its inputs."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from fastpart._arrow.metadata import SPARK_SCHEMA
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.keys.types import contains_type
from fastpart.layouts.folder.compaction.stored_file import StoredFile


def choose_parquet_options(
    files: Sequence[StoredFile], schema: pa.Schema, asked: ParquetOptions
) -> ParquetOptions:
    """Add to what is ``asked`` all that the files' writers chose, so that no reader sees another type after the merge."""
    all_settings = [file.settings for file in files]
    # Files merge only if they share a calendar, so their days are copied as they are.
    footer = dict(files[0].fragment.metadata.logical_types.calendar)
    if spark_schema := _merge_spark_schemas(files, schema):
        footer[SPARK_SCHEMA] = spark_schema
    return replace(
        asked,
        keeps_arrow_types=any(setting.arrow_schema for setting in all_settings),
        decimals_as_integers=asked.decimals_as_integers
        and not any(setting.has_decimals_as_bytes for setting in all_settings),
        as_int96=set().union(*(setting.timestamp_types for setting in all_settings)) == {"INT96"},
        has_page_index=any(setting.has_page_index for setting in all_settings),
        bloom_filters=frozenset().union(*(setting.bloom_filters for setting in all_settings)),
        footer=footer,
        arrow_fields=_find_declared_fields(files, schema),
    )


def _merge_spark_schemas(files: Sequence[StoredFile], schema: pa.Schema) -> bytes | None:
    """Return Spark's description of the merged columns, if setting has the type that it has in a file that Spark wrote."""
    examples = {file.settings.spark_schema: file.schema for file in files}
    if len(examples) == 1:
        return next(iter(examples))
    with suppress(ValueError, TypeError, KeyError):
        spark_fields = {
            field["name"]: field | {"nullable": True}
            for text, file_schema in examples.items()
            for field in (json.loads(text)["fields"] if text else ())
            if file_schema.field(field["name"]).type == schema.field(field["name"]).type
        }
        return json.dumps(
            {"type": "struct", "fields": [spark_fields[name] for name in schema.names]}
        ).encode()
    return None


def _find_declared_fields(files: Sequence[StoredFile], schema: pa.Schema) -> dict[str, pa.Field]:
    """Return the columns on whose Arrow type the footers agree. Polars goes by it, also where pyarrow reads another."""
    declared: dict[str, list[pa.Field]] = {}
    examples = {file.settings.arrow_schema: file for file in files if file.settings.arrow_schema}
    for encoded, file in examples.items():
        # pyarrow too passes over a schema that does not fit the file.
        with suppress(ValueError, OSError, KeyError):
            fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
            for field, read in zip(fields, file.schema, strict=True):
                is_widened = read.type != schema.field(read.name).type
                declared.setdefault(read.name, []).append(schema.field(read.name) if is_widened else field)
    agreed = {}
    for name, (first, *others) in declared.items():
        merged = schema.field(name)
        has_dictionary = contains_type(
            merged.type, pa.types.is_dictionary
        )  # Its indices may have to be wider now.
        if all(other.type == first.type for other in others) and not has_dictionary:
            agreed[name] = first.with_nullable(merged.nullable)
    return agreed
