"""Spells names, text and types in the SQL of Spark, Athena, Trino and DuckDB, so that users' text stays text."""

import re
from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa

from fastpart.keys import spark_type_name

_INTEGER_SUFFIXES = {8: "Y", 16: "S", 32: "", 64: "L"}  # By the width in bits.
_TRINO_TYPES = {"int": "integer", "float": "real", "string": "varchar", "binary": "varbinary"}


def quote_spark_name(name: str) -> str:
    if "${" in name:  # Spark fills in ${env:X} before it parses, and names have no escape for it.
        raise ValueError(f"Spark would read the '${{' in {name!r} as a variable; rename it")
    return "`" + name.replace("`", "``") + "`"


def quote_spark_text(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'" + re.sub(r"[\x00-\x1f]|\$(?=\{)", lambda char: f"\\u{ord(char[0]):04X}", escaped) + "'"


def format_spark_literal(value: pa.Scalar) -> str:
    """Spell a value, whose type is one of Spark's, so that it keeps that type under any session time zone."""
    data_type, types = value.type, pa.types
    type_name = format_nested_type(data_type, spark_type_name)
    if not value.is_valid:
        return f"CAST(NULL AS {type_name})"
    if types.is_list(data_type):
        return f"CAST(array({', '.join(map(format_spark_literal, value))}) AS {type_name})"
    if types.is_struct(data_type):
        return f"CAST(struct({', '.join(map(format_spark_literal, value.values()))}) AS {type_name})"
    if types.is_string(data_type):
        return quote_spark_text(value.as_py())
    if types.is_binary(data_type):
        return f"X'{value.as_py().hex()}'"
    if types.is_boolean(data_type):
        return str(value.as_py()).upper()
    if types.is_integer(data_type):
        return f"{value.as_py()}{_INTEGER_SUFFIXES[data_type.bit_width]}"
    if types.is_floating(data_type):  # Only a cast from text can spell NaN and the infinities.
        return f"CAST('{value.as_py()!r}' AS {type_name})"
    if types.is_decimal(data_type):
        return f"CAST('{value.as_py():f}' AS {type_name})"
    if types.is_date(data_type):
        return f"DATE '{np.datetime64(value.value, 'D')}'"
    if types.is_timestamp(data_type):
        text = np.datetime64(value.value, "us")
        return f"TIMESTAMP_LTZ '{text}Z'" if data_type.tz else f"TIMESTAMP_NTZ '{text}'"
    if types.is_duration(data_type):
        return f"INTERVAL '{Decimal(value.value).scaleb(-6):f}' SECOND"
    raise TypeError(f"cannot write a value of type {type_name} in Spark SQL; cast the key to another type")


def quote_ansi_name(name: str) -> str:
    """Quote a name as standard SQL does, for Trino, DuckDB and delta-rs."""
    return '"' + name.replace('"', '""') + '"'


def quote_trino_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def format_nested_type(data_type: pa.DataType, format_leaf: Callable[[pa.DataType], str]) -> str:
    """Spell maps, arrays and structs as Spark and Hive both do."""
    if pa.types.is_map(data_type):
        key = format_nested_type(data_type.key_type, format_leaf)
        return f"map<{key},{format_nested_type(data_type.item_type, format_leaf)}>"
    if pa.types.is_list(data_type):
        return f"array<{format_nested_type(data_type.value_type, format_leaf)}>"
    if pa.types.is_struct(data_type):
        fields = (
            f"{quote_spark_name(field.name)}:{format_nested_type(field.type, format_leaf)}"
            for field in data_type
        )
        return f"struct<{','.join(fields)}>"
    return format_leaf(data_type)


def format_hive_type(data_type: pa.DataType, column: str) -> str:
    def format_leaf(leaf: pa.DataType) -> str:
        if pa.types.is_duration(leaf):
            raise TypeError(
                f"a Hive table has no type for the intervals in column {column!r}; store them as bigint"
            )
        return "timestamp" if pa.types.is_timestamp(leaf) else spark_type_name(leaf)

    return format_nested_type(data_type, format_leaf)


def format_trino_type(data_type: pa.DataType, column: str) -> str:
    if pa.types.is_map(data_type):
        return f"map({format_trino_type(data_type.key_type, column)}, {format_trino_type(data_type.item_type, column)})"
    if pa.types.is_list(data_type):
        return f"array({format_trino_type(data_type.value_type, column)})"
    if pa.types.is_struct(data_type):
        fields = (
            f"{quote_ansi_name(field.name)} {format_trino_type(field.type, column)}" for field in data_type
        )
        return f"row({', '.join(fields)})"
    name = format_hive_type(data_type, column)
    return _TRINO_TYPES.get(name, name)
