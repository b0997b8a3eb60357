"""The statements that make a table known to Spark, Trino or Athena.

If an engine hashes differently from the table's scheme, its DDL leaves out the bucket clause.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fastpart.io.partition_paths import NULL_FOLDER, folder_values
from fastpart.keys.types import child_fields
from fastpart.layouts.folder.sql_text import (
    format_hive_type,
    format_trino_type,
    quote_ansi_name,
    quote_spark_name,
    quote_spark_text,
    quote_trino_text,
)

TableName = str | Sequence[str]

_ATHENA_KEY_TYPES = ("boolean", "tinyint", "smallint", "int", "bigint", "float", "double", "string", "date")
_PARTITIONS_PER_STATEMENT = 100  # Athena limits the length of a statement.


@dataclass(frozen=True)
class TableDefinition:
    """What the statements must say.

    Attributes:
        name_parts: The table's name, after its catalog's and its database's if those are given.
        added_columns: Those that the engine may not know yet. They get an ALTER TABLE.
        files: Paths under the table, which show its partition folders.
    """

    layout: Any
    name_parts: list[str]
    location: str
    added_columns: Sequence[str]
    files: Iterable[str]

    @property
    def old_columns(self) -> list[str]:
        return [name for name in self.layout.columns if name not in self.added_columns]

    @property
    def table_keyword(self) -> str:
        return "TABLE IF NOT EXISTS" if self.added_columns else "TABLE"


def split_table_name(name: TableName) -> list[str]:
    parts = name.split(".") if isinstance(name, str) else list(name)
    if not parts or not all(parts):
        raise ValueError(f"{name!r} is not a table name")
    return parts


def _write_for_spark(table: TableDefinition) -> list[str]:
    layout, name = table.layout, ".".join(map(quote_spark_name, table.name_parts))
    check_spark_location(table.location, bool(layout.partition_by))

    def declare(column: str) -> str:
        return f"{quote_spark_name(column)} {layout.columns[column]}"

    clauses = []
    if layout.partition_by:
        clauses.append(f"PARTITIONED BY {_list_spark_names(layout.partition_by)}")
    if layout.scheme == "spark-sql":
        clauses.append(f"CLUSTERED BY {_list_spark_names(layout.by)}")
        if layout.sort_by:
            clauses.append(f"SORTED BY {_list_spark_names(layout.sort_by)}")
        clauses.append(f"INTO {layout.num_buckets} BUCKETS")
    lines = [
        f"CREATE {table.table_keyword} {name} {_format_block(map(declare, table.old_columns))} USING parquet"
    ]
    if clauses:
        lines.append(" ".join(clauses))
    lines.append(f"LOCATION {quote_spark_text(table.location)}")
    statements = ["\n".join(lines), *_add_columns(table, name, declare)]
    if layout.partition_by:
        statements.append(f"MSCK REPAIR TABLE {name}")
    return statements


def check_spark_location(location: str, is_partitioned: bool) -> None:
    # Spark takes a partitioned table's folders from its catalog, as they are. For any other table it reads the location
    # as a glob. Escapes would mend its reads, but not its writes.
    wildcard = re.search(r"[*?\[\]{}\\]", location)
    if wildcard and not is_partitioned:
        raise ValueError(
            f"Spark would read the {wildcard[0]!r} in {location} as a pattern, and so find other files or none; "
            "give the folder another name"
        )


def _write_for_athena(table: TableDefinition) -> list[str]:
    layout, name = table.layout, ".".join(map(quote_spark_name, table.name_parts))
    schema = layout.schema
    check_for_athena([*table.name_parts, *_list_field_names(schema)], table.location)
    location = _to_plain_s3(table.location).rstrip("/") + "/"

    def declare(column: str) -> str:
        return f"{quote_spark_name(column)} {format_hive_type(schema.field(column).type, column)}"

    # Athena was not run, so it is told nothing of Hive's version 2, nor of keys beyond the plain types.
    is_bucketed = layout.scheme in ("spark-sql", "hive-v1") and all(
        layout.columns[key] in _ATHENA_KEY_TYPES for key in layout.by
    )
    in_files = [column for column in table.old_columns if column not in layout.partition_by]
    lines = [f"CREATE EXTERNAL {table.table_keyword} {name} {_format_block(map(declare, in_files))}"]
    if layout.partition_by:
        lines.append(f"PARTITIONED BY ({', '.join(map(declare, layout.partition_by))})")
    if is_bucketed:
        lines.append(f"CLUSTERED BY {_list_spark_names(layout.by)} INTO {layout.num_buckets} BUCKETS")
    lines += ["STORED AS PARQUET", f"LOCATION {quote_spark_text(location)}"]
    if is_bucketed and layout.scheme == "spark-sql":
        lines.append("TBLPROPERTIES ('bucketing_format' = 'spark')")
    return [
        "\n".join(lines),
        *_add_columns(table, name, declare),
        *_add_athena_partitions(table, name, location),
    ]


def check_for_athena(names: Iterable[str], location: str) -> None:
    if not _to_plain_s3(location).startswith("s3://"):
        raise ValueError(
            f"Athena reads tables only from S3, not from {location}; say where it will lie there, with location="
        )
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_]+", name):
            raise ValueError(f"Athena takes only letters, digits and underscores in a name; rename {name!r}")


def _list_field_names(fields: Iterable[pa.Field]) -> Iterator[str]:
    """Yield the names of columns, and those of the fields within them."""
    for field in fields:
        yield field.name
        yield from _list_field_names(child_fields(field.type))


def _add_athena_partitions(table: TableDefinition, name: str, location: str) -> list[str]:
    """Athena's MSCK REPAIR may pass over a folder whose column has capitals, or whose value has a colon."""
    columns = table.layout.partition_by
    if not columns:
        return []
    folders = sorted({path[: path.rfind("/") + 1] for path in table.files})
    pairs = (pair for folder in folders for pair in folder_values(folder).items())
    if all(column == column.lower() and ":" not in (text or "") for column, text in pairs):
        return [f"MSCK REPAIR TABLE {name}"]
    clauses = []
    for folder in folders:
        values = zip(columns, folder_values(folder).values(), strict=True)
        partition = ", ".join(
            f"{quote_spark_name(column)} = {quote_spark_text(text or NULL_FOLDER)}" for column, text in values
        )
        clauses.append(f"\n  PARTITION ({partition}) LOCATION {quote_spark_text(location + folder)}")
    return [
        f"ALTER TABLE {name} ADD IF NOT EXISTS{''.join(clauses[start : start + _PARTITIONS_PER_STATEMENT])}"
        for start in range(0, len(clauses), _PARTITIONS_PER_STATEMENT)
    ]


def _add_columns(table: TableDefinition, name: str, declare: Callable[[str], str]) -> list[str]:
    if not table.added_columns:
        return []
    return [f"ALTER TABLE {name} ADD COLUMNS ({', '.join(map(declare, table.added_columns))})"]


def _write_for_trino(table: TableDefinition) -> list[str]:
    layout, name = table.layout, ".".join(map(quote_ansi_name, table.name_parts))
    schema = layout.schema

    def declare(column: str) -> str:
        type_name = layout.columns[column]
        if not type_name.startswith("varchar"):
            type_name = format_trino_type(schema.field(column).type, column)
        return f"{quote_ansi_name(column)} {type_name}"

    columns = _format_block(map(declare, table.old_columns))
    properties = _format_block(f"{key} = {value}" for key, value in _list_trino_properties(table).items())
    statements = [f"CREATE {table.table_keyword} {name} {columns} WITH {properties}"]
    statements += [f"ALTER TABLE {name} ADD COLUMN {declare(column)}" for column in table.added_columns]
    if layout.partition_by:
        statements.append(_sync_trino_partitions(table.name_parts))
    return statements


def _list_trino_properties(table: TableDefinition) -> dict[str, str]:
    def format_array(names: list[str]) -> str:
        return f"ARRAY[{', '.join(quote_trino_text(name.lower()) for name in names)}]"

    layout = table.layout
    properties = {"format": "'PARQUET'", "external_location": quote_trino_text(_to_plain_s3(table.location))}
    if layout.partition_by:
        properties["partitioned_by"] = format_array(layout.partition_by)
    if layout.scheme.startswith("hive-v"):
        properties["bucketed_by"] = format_array(layout.by)
        properties["bucket_count"] = str(layout.num_buckets)
        properties["bucketing_version"] = layout.scheme.removeprefix("hive-v")
        # Trino reads a direction from the end of each name.
        if layout.sort_by and not any(name.upper().endswith((" ASC", " DESC")) for name in layout.sort_by):
            properties["sorted_by"] = format_array(layout.sort_by)
    return properties


def _sync_trino_partitions(name_parts: list[str]) -> str:
    *qualifiers, table = name_parts
    database = quote_trino_text(qualifiers.pop().lower()) if qualifiers else "current_schema"
    procedure = ".".join([*map(quote_ansi_name, qualifiers), "system.sync_partition_metadata"])
    return f"CALL {procedure}({database}, {quote_trino_text(table.lower())}, 'ADD', false)"


DIALECTS = {"spark": _write_for_spark, "trino": _write_for_trino, "athena": _write_for_athena}


def _list_spark_names(names: list[str]) -> str:
    return f"({', '.join(map(quote_spark_name, names))})"


def _format_block(lines: Iterable[str]) -> str:
    return "(\n  " + ",\n  ".join(lines) + "\n)"


def _to_plain_s3(location: str) -> str:
    return re.sub(r"^s3a://", "s3://", location)
