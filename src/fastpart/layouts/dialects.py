"""The statements that make a table known to Spark, Trino or Athena. One that would misread the buckets is told of none."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from fastpart.io.partition_paths import NULL_FOLDER, folder_values
from fastpart.keys import spark_type_name
from fastpart.keys.types import child_fields

Name = str | Sequence[str]

_TRINO_TYPES = {"int": "integer", "float": "real", "string": "varchar", "binary": "varbinary"}
_ATHENA_KEYS = ("boolean", "tinyint", "smallint", "int", "bigint", "float", "double", "string", "date")
_PARTITIONS_PER_STATEMENT = 100  # Athena limits the length of a statement.


@dataclass(frozen=True)
class Statement:
    layout: Any
    name: list[str]
    location: str
    added: Sequence[str]
    files: Iterable[str]

    def columns(
        self, quote: Callable[[str], str], spell: Callable[[str], str], names: Sequence[str]
    ) -> list[str]:
        return [f"{quote(name)} {spell(name)}" for name in names]

    @property
    def known(self) -> list[str]:
        return [name for name in self.layout.columns if name not in self.added]

    @property
    def create(self) -> str:
        return "TABLE IF NOT EXISTS" if self.added else "TABLE"


def name_parts(name: Name) -> list[str]:
    parts = name.split(".") if isinstance(name, str) else list(name)
    if not parts or not all(parts):
        raise ValueError(f"{name!r} is not a table name")
    return parts


def _spark(about: Statement) -> list[str]:
    layout, table = about.layout, ".".join(map(quote_name, about.name))
    check_location(about.location, bool(layout.partition_by))
    buckets = ""
    if layout.scheme == "spark-sql":
        buckets = f"{_listed('CLUSTERED BY', layout.by)}{_listed('SORTED BY', layout.sort_by)}INTO {layout.num_buckets} BUCKETS"
    clauses = f"{_listed('PARTITIONED BY', layout.partition_by)}{buckets}".strip()
    columns = about.columns(quote_name, layout.columns.get, about.known)
    create = f"CREATE {about.create} {table} {_block(columns)} USING parquet\n{clauses}{chr(10) * bool(clauses)}LOCATION {_escaped(about.location)}"
    repair = [f"MSCK REPAIR TABLE {table}"] if layout.partition_by else []
    return [create, *_add_columns(about, table, layout.columns.get), *repair]


def _athena(about: Statement) -> list[str]:
    layout, table = about.layout, ".".join(map(quote_name, about.name))
    schema = layout.schema
    check_for_athena([*about.name, *_list_names(schema)], about.location)
    location = _plain_s3(about.location).rstrip("/") + "/"

    def spell(name: str) -> str:
        return nested_name(schema.field(name).type, lambda kind: _hive_leaf(kind, name))

    # Athena was not run, so it is told nothing of Hive's version 2, nor of keys beyond the plain types.
    is_bucketed = layout.scheme != "hive-v2" and all(
        layout.columns[name] in _ATHENA_KEYS for name in layout.by
    )
    stored = [name for name in about.known if name not in layout.partition_by]
    lines = [f"CREATE EXTERNAL {about.create} {table} {_block(about.columns(quote_name, spell, stored))}"]
    if layout.partition_by:
        lines.append(f"PARTITIONED BY ({', '.join(about.columns(quote_name, spell, layout.partition_by))})")
    if is_bucketed:
        lines.append(f"{_listed('CLUSTERED BY', layout.by)}INTO {layout.num_buckets} BUCKETS")
    lines += ["STORED AS PARQUET", f"LOCATION {_escaped(location)}"]
    if is_bucketed and layout.scheme == "spark-sql":
        lines.append("TBLPROPERTIES ('bucketing_format' = 'spark')")
    return [
        "\n".join(lines),
        *_add_columns(about, table, spell),
        *_add_athena_partitions(about, table, location),
    ]


def check_for_athena(names: Iterable[str], location: str) -> None:
    if not _plain_s3(location).startswith("s3://"):
        raise ValueError(
            f"Athena reads tables only from S3, not from {location}; say where it will lie there, with location="
        )
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9_]+", name):
            raise ValueError(f"Athena takes only letters, digits and underscores in a name; rename {name!r}")


def _list_names(fields: Iterable[pa.Field]) -> Iterator[str]:
    """Yield the names of columns, and those of the fields within them."""
    for field in fields:
        yield field.name
        yield from _list_names(child_fields(field.type))


def _add_athena_partitions(about: Statement, table: str, location: str) -> list[str]:
    """Athena's MSCK REPAIR may pass over a folder whose column has capitals, or whose value has a colon."""
    names = about.layout.partition_by
    if not names:
        return []
    folders = {
        folder: folder_values(folder)
        for folder in sorted({path[: path.rfind("/") + 1] for path in about.files})
    }
    pairs = (pair for values in folders.values() for pair in values.items())
    if all(name == name.lower() and ":" not in (text or "") for name, text in pairs):
        return [f"MSCK REPAIR TABLE {table}"]
    clauses = []
    for folder, values in folders.items():
        texts = zip(names, values.values(), strict=True)
        partition = ", ".join(f"{quote_name(name)} = {_escaped(text or NULL_FOLDER)}" for name, text in texts)
        clauses.append(f"\n  PARTITION ({partition}) LOCATION {_escaped(location + folder)}")
    return [
        f"ALTER TABLE {table} ADD IF NOT EXISTS{''.join(clauses[at : at + _PARTITIONS_PER_STATEMENT])}"
        for at in range(0, len(clauses), _PARTITIONS_PER_STATEMENT)
    ]


def _add_columns(about: Statement, table: str, spell: Callable[[str], str]) -> list[str]:
    columns = about.columns(quote_name, spell, about.added)
    return [f"ALTER TABLE {table} ADD COLUMNS ({', '.join(columns)})"] if columns else []


def _trino(about: Statement) -> list[str]:
    layout, table = about.layout, ".".join(map(_double_quoted, about.name))
    schema = layout.schema

    def spell(name: str) -> str:
        return (
            layout.columns[name]
            if layout.columns[name].startswith("varchar")
            else _trino_type(schema.field(name).type, name)
        )

    def listed(names: list[str]) -> str:
        return f"ARRAY[{', '.join(_single_quoted(name.lower()) for name in names)}]"

    settings = {"format": "'PARQUET'", "external_location": _single_quoted(_plain_s3(about.location))}
    if layout.partition_by:
        settings["partitioned_by"] = listed(layout.partition_by)
    if layout.scheme.startswith("hive-v"):
        settings |= {
            "bucketed_by": listed(layout.by),
            "bucket_count": str(layout.num_buckets),
            "bucketing_version": layout.scheme[-1],
        }
        # Trino reads a direction from the end of each name.
        if layout.sort_by and not any(name.upper().endswith((" ASC", " DESC")) for name in layout.sort_by):
            settings["sorted_by"] = listed(layout.sort_by)
    columns = about.columns(_double_quoted, spell, about.known)
    found = [
        f"CREATE {about.create} {table} {_block(columns)} WITH {_block([f'{key} = {value}' for key, value in settings.items()])}"
    ]
    found += [
        f"ALTER TABLE {table} ADD COLUMN {column}"
        for column in about.columns(_double_quoted, spell, about.added)
    ]
    if layout.partition_by:
        *catalog, database, own = [None, *about.name][-3:] if len(about.name) < 3 else about.name
        prefix = "".join(f"{_double_quoted(part)}." for part in catalog if part)
        home = "current_schema" if database is None else _single_quoted(database.lower())
        found.append(
            f"CALL {prefix}system.sync_partition_metadata({home}, {_single_quoted(str(own).lower())}, 'ADD', false)"
        )
    return found


DIALECTS = {"spark": _spark, "trino": _trino, "athena": _athena}


def nested_name(kind: pa.DataType, leaf_name: Callable[[pa.DataType], str]) -> str:
    """Spell maps, arrays and structs as Spark and Hive both do."""
    if pa.types.is_map(kind):
        return f"map<{nested_name(kind.key_type, leaf_name)},{nested_name(kind.item_type, leaf_name)}>"
    if pa.types.is_list(kind):
        return f"array<{nested_name(kind.value_type, leaf_name)}>"
    if pa.types.is_struct(kind):
        fields = (f"{quote_name(part.name)}:{nested_name(part.type, leaf_name)}" for part in kind)
        return f"struct<{','.join(fields)}>"
    return leaf_name(kind)


def _trino_type(kind: pa.DataType, column: str) -> str:
    if pa.types.is_map(kind):
        return f"map({_trino_type(kind.key_type, column)}, {_trino_type(kind.item_type, column)})"
    if pa.types.is_list(kind):
        return f"array({_trino_type(kind.value_type, column)})"
    if pa.types.is_struct(kind):
        return f"row({', '.join(f'{_double_quoted(part.name)} {_trino_type(part.type, column)}' for part in kind)})"
    return _TRINO_TYPES.get(name := _hive_leaf(kind, column), name)


def _hive_leaf(kind: pa.DataType, column: str) -> str:
    if pa.types.is_duration(kind):
        raise TypeError(
            f"a Hive table has no type for the intervals in column {column!r}; store them as bigint"
        )
    return "timestamp" if pa.types.is_timestamp(kind) else spark_type_name(kind)


def check_location(location: str, is_partitioned: bool) -> None:
    # Spark takes a partitioned table's folders from its catalog, as they are. Escapes would mend the reading of
    # another, but not the writing.
    if not is_partitioned and (mark := re.search(r"[*?\[\]{}\\]", location)):
        raise ValueError(
            f"Spark would read the {mark[0]!r} in {location} as a pattern, and so find other files or none; "
            "give the folder another name"
        )


def quote_name(name: str) -> str:
    if "${" in name:  # Spark fills in ${env:X} before it parses, and names have no escape for it.
        raise ValueError(f"Spark would read the '${{' in {name!r} as a variable; rename it")
    return "`" + name.replace("`", "``") + "`"


def _listed(clause: str, names: list[str]) -> str:
    return f"{clause} ({', '.join(map(quote_name, names))}) " if names else ""


def _block(lines: list[str]) -> str:
    return "(\n  " + ",\n  ".join(lines) + "\n)"


def _plain_s3(location: str) -> str:
    return re.sub(r"^s3a://", "s3://", location)


def _escaped(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'" + re.sub(r"[\x00-\x1f]|\$(?=\{)", lambda char: f"\\u{ord(char[0]):04X}", escaped) + "'"


def _double_quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _single_quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
