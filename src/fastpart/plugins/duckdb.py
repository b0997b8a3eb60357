"""Makes a partitioner or a hash a DuckDB function.

>>> import duckdb
>>> from fastpart.plugins.duckdb import register
>>> connection = duckdb.connect()
>>> register(connection, "spark_partition", fp.SqlHashPartitioner(200))
>>> connection.sql("SELECT spark_partition('Spark'), spark_partition(NULL)").fetchall()
[(165, 42)]
"""

import atexit
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import __version__
from fastpart._checks import require
from fastpart.errors import describe_column
from fastpart.keys import Types, cast_key, parse_type
from fastpart.keys.buffers import from_numbers
from fastpart.partitioners import Partitioner
from fastpart.plugins import _in_duckdb
from fastpart.plugins._ids import allow_unplaced, arrow_ids
from fastpart.plugins._native import DUCKDB_TYPES, Task, can_run, number_of

duckdb = require("duckdb", "duckdb")

MAX_KEY_COLUMNS = 32

_NATIVE = rf"(({'|'.join(name for name, _ in DUCKDB_TYPES.values())}|DECIMAL\(([5-9]|\d\d),\d+\));)+"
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

    It runs natively if the connection was made with ``allow_unsigned_extensions``, and else calls Python for each batch.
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
    task = Task(rule if callable(rule) else allow_unplaced(rule), declared)
    native = (
        f"fastpart_{returns.lower()}({number_of(task)}, "
        if can_run(task.rule) and _load_extension(connection)
        else None
    )
    counts = [len(declared)] if declared else range(1, MAX_KEY_COLUMNS + 1)
    overloads = ", ".join(_overload(count, plain, typed, native) for count in counts)
    quoted = name.replace('"', '""')
    connection.execute(f'CREATE OR REPLACE TEMP MACRO "{quoted}"{overloads}')


def _load_extension(connection: Any) -> bool:
    """Load the native functions if the user's settings allow it, and tell whether they do."""
    query = "SELECT current_setting('allow_unsigned_extensions') AND current_setting('enable_external_access'), platform FROM pragma_platform()"
    ((is_allowed, platform),) = connection.execute(query).fetchall()
    if is_allowed:
        try:
            connection.execute("LOAD '" + _extension_file(platform).replace("'", "''") + "'")
        except (
            duckdb.IOException,
            duckdb.PermissionException,
            OSError,
        ):  # As where no code may run from the temporary folder.
            return False
    return is_allowed


@cache
def _extension_file(platform: str) -> str:
    """Return a private copy of the library, with the footer that makes it an extension."""
    folder, owner = tempfile.mkdtemp(prefix="fastpart-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    fields = ["", "", "", "C_STRUCT", __version__, "v1.2.0", platform, "4"]
    footer = b"".join(field.encode().ljust(32, b"\0") for field in fields) + bytes(256)
    Path(path := f"{folder}/fastpart.duckdb_extension").write_bytes(
        Path(_in_duckdb.__file__).read_bytes() + footer
    )
    return path


def _overload(count: int, plain: str, typed: str, native: str | None) -> str:
    keys = ", ".join(f"key{at}" for at in range(1, count + 1))
    sql_types = ", ".join(f"typeof(key{at})" for at in range(1, count + 1))
    first = (
        f"WHEN regexp_full_match(concat_ws(';', {sql_types}, ''), '{_NATIVE}') THEN {native}{keys}) "
        if native
        else ""
    )
    return (
        f"({keys}) AS CASE {first}WHEN regexp_matches(concat({sql_types}), 'BOOLEAN|{_DISGUISED_NAMES}') "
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
