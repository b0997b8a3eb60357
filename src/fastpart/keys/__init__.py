"""Turns any input into typed key columns."""

from fastpart.keys.casts import cast_key
from fastpart.keys.columns import Types, key_table, read_keys
from fastpart.keys.order import order_keys
from fastpart.keys.types import KeyType, logical_type, parse_type, spark_type_name

__all__ = [
    "KeyType",
    "Types",
    "cast_key",
    "key_table",
    "logical_type",
    "order_keys",
    "parse_type",
    "read_keys",
    "spark_type_name",
]
