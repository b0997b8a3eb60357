"""The Python side of the native Polars and DuckDB functions in `_in_polars` and `_in_duckdb`.

Those call `bind` once for each rule and set of key types, to learn which kernel they can run without the GIL. They
call `place` for any batch that needs Python: its keys must be cast, or one is refused, or it is large enough for threads.

Both take a ``spec``, which identifies the `Task`. From Polars it is the pickled keyword arguments of the expression.
From DuckDB it is the task's number, followed by one byte that says whether the results are int64.

Serialised Polars plans refer to `Task` by this module's path, so neither may be renamed.
"""

import logging
import pickle
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._checks import require
from fastpart._kernels.keys.columns import Column
from fastpart._kernels.rules.driver import Rule
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.hashes import get_hash_kernel
from fastpart.keys import Types, read_keys
from fastpart.keys.columns import types_in_order
from fastpart.keys.types import contains_type, plain_kind
from fastpart.partitioners import CustomPartitioner, Partitioner

logger = logging.getLogger(__name__)

# By DuckDB's type id: the type's name there, and the Arrow type that has its bytes.
DUCKDB_TYPES = {
    1: ("BOOLEAN", pa.bool_()),
    2: ("TINYINT", pa.int8()),
    3: ("SMALLINT", pa.int16()),
    4: ("INTEGER", pa.int32()),
    5: ("BIGINT", pa.int64()),
    6: ("UTINYINT", pa.uint8()),
    7: ("USMALLINT", pa.uint16()),
    8: ("UINTEGER", pa.uint32()),
    9: ("UBIGINT", pa.uint64()),
    10: ("FLOAT", pa.float32()),
    11: ("DOUBLE", pa.float64()),
    12: ("TIMESTAMP", pa.timestamp("us")),
    13: ("DATE", pa.date32()),
    14: ("TIME", pa.time64("us")),
    17: ("VARCHAR", pa.string()),
    18: ("BLOB", pa.binary()),
    20: ("TIMESTAMP_S", pa.timestamp("s")),
    21: ("TIMESTAMP_MS", pa.timestamp("ms")),
    22: ("TIMESTAMP_NS", pa.timestamp("ns")),
    31: ("TIMESTAMP WITH TIME ZONE", pa.timestamp("us", "UTC")),
}
_DUCKDB_DECIMAL = 19  # The type id.
_TYPE_BYTES = 3  # DuckDB's side describes a key by its type id, precision and scale.
_NUMBER_BYTES = 4  # The size of the task's number in a spec from DuckDB.
_ADDRESS = pa.binary(8)  # How Polars exports an Object column.
_WRONG_CALL = "call this function by the name that fastpart's register gave it"


class Task(NamedTuple):
    """A partitioner or a function of `fastpart.hashes`, and the ``types=`` to call it with."""

    rule: Partitioner | Callable[..., Any]
    types: Types


# DuckDB's macros refer to a task by its index here. Tasks are never removed, since a macro may outlive any Python object.
_tasks: list[Task] = []
_task_numbers: dict[bytes, int] = {}
_tasks_lock = threading.Lock()


def can_run(rule: object) -> bool:
    """Tell whether a rule has a built-in kernel. A user's function or subclass must be called through Python."""
    if isinstance(rule, Partitioner):
        return type(rule).__module__.startswith("fastpart.") and not isinstance(rule, CustomPartitioner)
    return get_hash_kernel(rule) is not None


def register_task(task: Task) -> int:
    """Return the number by which DuckDB refers to a task. Equal tasks share one."""
    pickled = pickle.dumps(task)
    with _tasks_lock:
        if pickled not in _task_numbers:
            _task_numbers[pickled] = len(_tasks)
            _tasks.append(task)
        return _task_numbers[pickled]


@lru_cache(maxsize=16)
def _read_task(spec: bytes) -> Task:
    is_from_duckdb = len(spec) == _NUMBER_BYTES + 1
    if not is_from_duckdb:
        return pickle.loads(spec)["task"]
    number = int.from_bytes(spec[:_NUMBER_BYTES], "little")
    if number >= len(_tasks):
        raise ValueError(_WRONG_CALL)
    task = _tasks[number]
    hash_kernel = get_hash_kernel(task.rule)
    gives_int64 = hash_kernel is not None and hash_kernel.gives_int64
    expects_int64 = bool(spec[_NUMBER_BYTES])
    if gives_int64 != expects_int64:
        raise ValueError(_WRONG_CALL)
    return task


def duckdb_fields(types: bytes) -> list[pa.Field]:
    """Return an Arrow field for each key that DuckDB's side has described."""
    starts = range(0, len(types), _TYPE_BYTES)
    return [pa.field("", _to_arrow_type(*types[start : start + _TYPE_BYTES])) for start in starts]


def _to_arrow_type(type_id: int, precision: int, scale: int) -> pa.DataType:
    # DuckDB keeps a decimal of up to 4 digits in 16 bits, and Arrow has no such type.
    if type_id == _DUCKDB_DECIMAL and precision > 4:
        if precision <= 9:
            return pa.decimal32(precision, scale)
        if precision <= 18:
            return pa.decimal64(precision, scale)
        return pa.decimal128(precision, scale)
    if type_id not in DUCKDB_TYPES:
        raise TypeError(_WRONG_CALL)
    _, arrow_type = DUCKDB_TYPES[type_id]
    return arrow_type


def holds_objects(field: pa.Field) -> bool:
    """Tell whether a field is a Polars Object column, which is exported as the addresses of its objects."""
    if field.type != _ADDRESS:
        return False
    # Polars 1 and 2 have no fixed-size binary type of their own. A later version might.
    major_version, _, _ = require("polars", "polars").__version__.partition(".")
    return int(major_version) <= 2


class Binding(NamedTuple):
    """How keys of certain types are placed."""

    kernel: Rule | None  # None if each batch must go through `place`.
    columns: list[Column]  # Empty columns that have the keys' types, as the kernel must see them.
    has_unplaced: bool  # Whether an id of -1 stands for null.


def bind(spec: bytes, fields: list[pa.Field]) -> tuple[Rule | None, list[Column], bool]:
    """Choose the kernel for keys of these types, and return the fields of a `Binding`."""
    task = _read_task(spec)
    binding = _find_binding(task, fields)
    key_types = ", ".join(str(field.type) for field in fields)
    if binding.kernel is None:
        logger.debug(
            "%r falls back to Python for keys of type %s, which need a cast or are refused",
            task.rule,
            key_types,
        )
    else:
        logger.debug("%r runs natively on keys of type %s", task.rule, key_types)
    return binding.kernel, binding.columns, binding.has_unplaced


def _find_binding(task: Task, fields: list[pa.Field]) -> Binding:
    no_kernel = Binding(kernel=None, columns=[], has_unplaced=False)
    empty_arrays = [pa.nulls(0, field.type) for field in fields]
    try:
        _assign(task, fields, empty_arrays, out=None)
    except (TypeError, ValueError):  # `place` raises the same error, where it can be reported.
        return no_kernel
    rule = task.rule
    types = rule.translate_types(task.types) if isinstance(rule, Partitioner) else task.types
    columns = read_keys(tuple(empty_arrays))
    key_types = types_in_order(types, [field.name for field in fields])
    for column, key_type in zip(columns, key_types, strict=True):
        if key_type is not None and not column.retype(plain_kind(key_type)):
            return no_kernel
    if isinstance(rule, Partitioner):
        return Binding(rule.kernel_for(columns, task.types), columns, has_unplaced=rule.unplaced is not None)
    return Binding(get_hash_kernel(rule), columns, has_unplaced=False)


def place(spec: bytes, fields: list[pa.Field], columns: list[Any], output: memoryview) -> bool:
    """Fill ``output`` with the results, and tell whether -1 among them stands for null."""
    task = _read_task(spec)
    num_rows = count_rows(columns)
    columns = [_repeat_literal(column, num_rows) for column in columns]
    out = None
    if num_rows:
        result_bytes = len(output) // num_rows
        out = np.frombuffer(output, f"i{result_bytes}")
    try:
        _assign(task, fields, columns, out)
    except RefusedKeyError as error:  # Leave out the row number, which counts within one batch.
        raise ValueError(f"{describe_column(error.column)}: {error.problem}") from None
    return isinstance(task.rule, Partitioner) and task.rule.unplaced is not None


def count_rows(columns: list[Any]) -> int:
    """Return the length of a batch, in which a literal arrives as a column of one row."""
    return next((len(column) for column in columns if len(column) != 1), 1)


def _repeat_literal(column: Any, num_rows: int) -> Any:
    """Stretch a column of one row to ``num_rows``. Any other column is returned as it is."""
    if len(column) != 1 or num_rows == 1:
        return column
    if isinstance(column, list):
        return column * num_rows
    from fastpart._arrow.take import take_chunks

    return pa.chunked_array(take_chunks(column.chunks, np.zeros(num_rows, np.int64)), column.type)


def _assign(task: Task, fields: list[pa.Field], columns: list[Any], out: Any) -> None:
    """Call the task's rule. Each column is Arrow data, or a list if it is a Polars Object column."""
    for field, column in zip(fields, columns, strict=True):
        is_extension = b"ARROW:extension:name" in (field.metadata or {})
        holds_addresses = not isinstance(column, list) and contains_type(field.type, _ADDRESS.equals)
        if is_extension or holds_addresses:
            raise TypeError(
                f"{describe_column(field.name)} has a type that no other system has; convert it first"
            )
    names = [field.name for field in fields]
    keys, types = columns, task.types
    can_form_table = all(
        not isinstance(column, list) and len(column) == len(columns[0]) for column in columns
    )
    if all(names) and can_form_table:
        keys = [pa.Table.from_arrays(columns, names)]  # An error can then name its column.
    elif types:
        types = types_in_order(types, names)
    function = task.rule.assign if isinstance(task.rule, Partitioner) else task.rule
    function(*keys, types=types, out=out)
