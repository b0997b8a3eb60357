"""Makes a partitioner or a hash a DuckDB function.

>>> import duckdb
>>> from fastpart.plugins.duckdb import register
>>> connection = duckdb.connect()
>>> register(connection, "spark_partition", fp.SqlHashPartitioner(200))
>>> connection.sql("SELECT spark_partition('Spark'), spark_partition(NULL)").fetchall()
[(165, 42)]
"""

import re
import uuid
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._checks import require
from fastpart.keys import Types, cast_key, parse_type
from fastpart.keys.buffers import from_numbers
from fastpart.keys.errors import describe_column
from fastpart.partitioners import Partitioner
from fastpart.plugins._ids import arrow_ids

require("duckdb", "duckdb")

MAX_KEY_COLUMNS = 32

_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
# Types that reach Python in the guise of another.
_DISGUISED_NAMES = "UUID|U?HUGEINT|BIGNUM|VARINT|BIT|TIME WITH TIME ZONE|INTERVAL|UNION|VARIANT|GEOMETRY"
_DISGUISED = re.compile(rf"\b({_DISGUISED_NAMES})(?=[\[(),]|$)")  # A space would follow a field's name.


def register(
    connection: Any, name: str, rule: Partitioner | int | Callable[..., Any], *, types: Types = None
) -> None:
    """Add the SQL function ``name(key, ...)`` to a connection or cursor, replacing an earlier one.

    ``rule`` is a partitioner, a count for Spark SQL's, or a function of `fastpart.hashes`. Arguments keep their SQL types, with no
    implicit cast; ``types`` gives those that they have in the other system, in order.
    """
    if not isinstance(name, str):
        raise TypeError(f"the function's name must be a string, got {name!r}")
    if isinstance(types, Mapping):
        raise TypeError("SQL arguments have no names; give types= as a list, in their order")
    declared = None if types is None else list(types) if isinstance(types, list | tuple) else [types]
    wanted = [None if each is None else parse_type(each) for each in declared or []]
    compute: Callable[..., pa.Array]
    if callable(rule) and not isinstance(rule, type):
        returns = {4: "INTEGER", 8: "BIGINT"}[rule(np.zeros(0, np.int64)).itemsize]
        compute = partial(_hash, rule, declared)
    else:
        returns, compute = "INTEGER", arrow_ids(rule, declared)  # type: ignore[arg-type]

    def call(*keys: pa.ChunkedArray) -> pa.Array:
        return compute(*keys)

    def call_typed(*arguments: pa.ChunkedArray) -> pa.Array:
        count = len(arguments) // 2
        sql_types, keys = [each[0].as_py() for each in arguments[:count]], arguments[count:]
        return compute(*map(_read_key, keys, sql_types, wanted or [None] * count, range(count)))

    # Declared parameter types would let DuckDB round and narrow keys to fit. Without them a UUID looks like
    # any string, so a macro passes the SQL types along where they matter. DuckDB picks the branch as it plans.
    plain = f"fastpart_{uuid.uuid4().hex}"
    typed = f"{plain}_typed"
    for inner, function in (plain, call), (typed, call_typed):
        connection.create_function(inner, function, None, returns, type="arrow", null_handling="special")
    counts = [len(declared)] if declared else range(1, MAX_KEY_COLUMNS + 1)
    overloads = ", ".join(_overload(count, plain, typed) for count in counts)
    quoted = name.replace('"', '""')
    connection.execute(f'CREATE OR REPLACE TEMP MACRO "{quoted}"{overloads}')


def _overload(count: int, plain: str, typed: str) -> str:
    keys = ", ".join(f"key{at}" for at in range(1, count + 1))
    sql_types = ", ".join(f"typeof(key{at})" for at in range(1, count + 1))
    return (
        f"({keys}) AS CASE WHEN regexp_matches(concat({sql_types}), 'BOOLEAN|{_DISGUISED_NAMES}') "
        f"THEN {typed}({sql_types}, {keys}) ELSE {plain}({keys}) END"
    )


def _hash(function: Callable[..., Any], types: Types, *columns: Any) -> pa.Array:
    return from_numbers(function(*columns, types=types))


@lru_cache(maxsize=256)
def _is_disguised(sql_type: str) -> bool:
    return bool(_DISGUISED.search(_QUOTED.sub("", sql_type)))


def _read_key(values: pa.ChunkedArray, sql_type: str, wanted: pa.DataType | None, at: int) -> pa.ChunkedArray:
    if sql_type == "BOOLEAN":  # Under arrow_lossless_conversion it comes as bytes.
        return cast_key(values, pa.bool_(), at)
    if not _is_disguised(sql_type):
        return values
    if sql_type == "UUID":
        return values if wanted == pa.string() else cast_key(values, pa.uuid(), at)
    # A sum of integers is a HUGEINT, which no other system has. An interval may be any of Spark's three.
    if wanted is not None and (
        sql_type == "INTERVAL" or (sql_type == "HUGEINT" and pa.types.is_decimal(values.type))
    ):
        return values
    raise TypeError(
        f"{describe_column(at)} has DuckDB type {sql_type}, which is no one type elsewhere; "
        "CAST it to the type that it has in the other system"
    )
