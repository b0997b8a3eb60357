"""Makes a partitioner or a hash a DuckDB function.

>>> import duckdb
>>> from fastpart.plugins.duckdb import register
>>> connection = duckdb.connect()
>>> register(connection, "spark_partition", fp.SqlHashPartitioner(200))
>>> connection.sql("SELECT spark_partition('Spark'), spark_partition(NULL)").fetchall()
[(165, 42)]
"""

import atexit
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart import __version__
from fastpart._checks import require
from fastpart.errors import describe_column
from fastpart.keys import Types, cast_key, parse_type
from fastpart.keys.buffers import from_numbers
from fastpart.layouts.folder.sql_text import quote_ansi_name
from fastpart.partitioners import Partitioner
from fastpart.plugins import _in_duckdb
from fastpart.plugins._ids import allow_unplaced, arrow_ids
from fastpart.plugins._native import DUCKDB_TYPES, Task, can_run, register_task

logger = logging.getLogger(__name__)

duckdb = require("duckdb", "duckdb")

MAX_KEY_COLUMNS = 32  # A macro needs one overload for each number of arguments.

_SQL_INTEGERS = {4: "INTEGER", 8: "BIGINT"}  # By their size in bytes.
_NATIVE_NAMES = "|".join(name for name, _ in DUCKDB_TYPES.values())
# Matches a list of SQL types, each ended by a semicolon, if the native function reads all of them.
_NATIVE_TYPES = rf"(({_NATIVE_NAMES}|DECIMAL\(([5-9]|\d\d),\d+\));)+"
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
# SQL types that reach Python as an Arrow type that could mean something else. A UUID arrives as a string, for one.
_AMBIGUOUS_NAMES = "UUID|U?HUGEINT|BIGNUM|VARINT|BIT|TIME WITH TIME ZONE|INTERVAL|UNION|VARIANT|GEOMETRY"
_AMBIGUOUS = re.compile(rf"\b({_AMBIGUOUS_NAMES})(?=[\[(),]|$)")  # A space would follow a field's name.


def register(
    connection: Any, name: str, rule: Partitioner | int | Callable[..., Any], *, types: Types = None
) -> None:
    """Add a SQL function ``name(key, ...)`` to DuckDB that computes a partition id or a hash.

    The function runs as native code if the connection was opened with ``allow_unsigned_extensions``. Otherwise DuckDB
    calls Python for each batch, which is much slower. Its arguments keep their SQL types, with no implicit cast.

    Args:
        connection: A DuckDB connection or cursor.
        name: The function's name. It replaces any function that was registered under that name before.
        rule: A `Partitioner`, a number of partitions for a `SqlHashPartitioner`, or a hash function such as
            `hashes.spark_hash`.
        types: The key's types in the other system: one type, or a list in the order of the arguments.

    Raises:
        TypeError: ``types`` is a dict. SQL arguments have no names to match it by.
    """
    if not isinstance(name, str):
        raise TypeError(f"the function's name must be a string, got {name!r}")
    if isinstance(types, Mapping):
        raise TypeError("SQL arguments have no names; give types= as a list, in their order")
    declared = None
    if types is not None:
        declared = list(types) if isinstance(types, list | tuple) else [types]
    wanted = [None if key_type is None else parse_type(key_type) for key_type in declared or []]
    compute: Callable[..., pa.Array]
    if callable(rule) and not isinstance(rule, type):
        returns = _SQL_INTEGERS[rule(np.zeros(0, np.int64)).itemsize]
        compute = partial(_compute_hash, rule, declared)
    else:
        returns = "INTEGER"
        compute = arrow_ids(rule, declared)  # type: ignore[arg-type]
    plain, typed = _create_python_functions(connection, compute, wanted, returns)

    task = Task(rule if callable(rule) else allow_unplaced(rule), declared)
    native = None
    if not can_run(task.rule):
        logger.debug("the SQL function %s calls Python, because its rule has no built-in kernel", name)
    elif _load_extension(connection):
        logger.debug("the SQL function %s runs natively on the types that allow it", name)
        native = _NativeCall(f"fastpart_{returns.lower()}", register_task(task))
    counts = [len(declared)] if declared else range(1, MAX_KEY_COLUMNS + 1)
    overloads = ", ".join(_format_overload(count, plain, typed, native) for count in counts)
    connection.execute(f"CREATE OR REPLACE TEMP MACRO {quote_ansi_name(name)}{overloads}")


class _NativeCall(NamedTuple):
    """A function of the extension, and the first argument to call it with."""

    function: str
    task_number: int


def _create_python_functions(
    connection: Any, compute: Callable[..., pa.Array], wanted: list[pa.DataType | None], returns: str
) -> tuple[str, str]:
    """Create two SQL functions and return their names. One takes keys, and the other their SQL types and then keys.

    Declared parameter types would let DuckDB round and narrow keys to fit. Without them a UUID looks like any string,
    so the macro passes the SQL types along where they matter.
    """

    def call(*keys: pa.ChunkedArray) -> pa.Array:
        return compute(*keys)

    def call_typed(*arguments: pa.ChunkedArray) -> pa.Array:
        count = len(arguments) // 2
        sql_types = [column[0].as_py() for column in arguments[:count]]
        keys = arguments[count:]
        return compute(*map(_read_key, keys, sql_types, wanted or [None] * count, range(count)))

    plain = f"fastpart_{uuid.uuid4().hex}"
    typed = f"{plain}_typed"
    connection.create_function(plain, call, None, returns, type="arrow", null_handling="special")
    connection.create_function(typed, call_typed, None, returns, type="arrow", null_handling="special")
    return plain, typed


def _load_extension(connection: Any) -> bool:
    """Load the native functions if the connection's settings allow it, and tell whether they are loaded."""
    query = (
        "SELECT current_setting('allow_unsigned_extensions') AND current_setting('enable_external_access'), platform "
        "FROM pragma_platform()"
    )
    is_allowed, platform = connection.execute(query).fetchall()[0]
    if not is_allowed:
        logger.debug(
            "DuckDB will call Python: native functions need allow_unsigned_extensions and enable_external_access"
        )
        return False
    try:
        path = _write_extension_file(platform).replace("'", "''")
        connection.execute(f"LOAD '{path}'")
    except (duckdb.IOException, duckdb.PermissionException, OSError) as error:
        # For example, the temporary folder may be mounted noexec.
        logger.debug("DuckDB will call Python, because the extension did not load: %s", error)
        return False
    return True


@cache
def _write_extension_file(platform: str) -> str:
    """Write a private copy of the library, with the footer that makes it an extension, and return its path."""
    folder = tempfile.mkdtemp(prefix="fastpart-")
    owner_pid = os.getpid()

    @atexit.register
    def remove_folder() -> None:
        if os.getpid() == owner_pid:  # A forked child must leave it to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    # The footer is eight fields of 32 bytes, and then 256 bytes for a signature, which stay empty.
    abi, c_api_version, footer_version = "C_STRUCT", "v1.2.0", "4"
    fields = ["", "", "", abi, __version__, c_api_version, platform, footer_version]
    footer = b"".join(field.encode().ljust(32, b"\0") for field in fields) + bytes(256)
    path = Path(folder, "fastpart.duckdb_extension")
    path.write_bytes(Path(_in_duckdb.__file__).read_bytes() + footer)
    return str(path)


def _format_overload(count: int, plain: str, typed: str, native: _NativeCall | None) -> str:
    """Return the macro's definition for ``count`` keys. DuckDB picks a branch by the keys' types as it plans."""
    parameters = [f"key{number}" for number in range(1, count + 1)]
    keys = ", ".join(parameters)
    sql_types = ", ".join(f"typeof({parameter})" for parameter in parameters)
    branches = []
    if native is not None:
        branches.append(
            f"WHEN regexp_full_match(concat_ws(';', {sql_types}, ''), '{_NATIVE_TYPES}') "
            f"THEN {native.function}({native.task_number}, {keys})"
        )
    branches.append(
        f"WHEN regexp_matches(concat({sql_types}), 'BOOLEAN|{_AMBIGUOUS_NAMES}') THEN {typed}({sql_types}, {keys})"
    )
    return f"({keys}) AS CASE {' '.join(branches)} ELSE {plain}({keys}) END"


def _compute_hash(function: Callable[..., Any], types: Types, *columns: Any) -> pa.Array:
    return from_numbers(function(*columns, types=types))


@lru_cache(maxsize=256)
def _is_ambiguous(sql_type: str) -> bool:
    return bool(_AMBIGUOUS.search(_QUOTED.sub("", sql_type)))


def _read_key(
    values: pa.ChunkedArray, sql_type: str, wanted: pa.DataType | None, position: int
) -> pa.ChunkedArray:
    """Restore the type that a key had in SQL, or refuse a type that other systems lack."""
    if sql_type == "BOOLEAN":  # Under arrow_lossless_conversion it comes as bytes.
        return cast_key(values, pa.bool_(), position)
    if not _is_ambiguous(sql_type):
        return values
    if sql_type == "UUID":
        return values if wanted == pa.string() else cast_key(values, pa.uuid(), position)
    # A sum of integers is a HUGEINT, which no other system has. An interval may be any of Spark's three.
    if wanted is not None and (
        sql_type == "INTERVAL" or (sql_type == "HUGEINT" and pa.types.is_decimal(values.type))
    ):
        return values
    raise TypeError(
        f"{describe_column(position)} has DuckDB type {sql_type}, which is no one type elsewhere; "
        "CAST it to the type that it has in the other system"
    )
