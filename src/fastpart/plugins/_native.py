"""What the native functions ask of Python: which kernel suits some types, and to place the keys that none can."""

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
_DECIMAL, _NUMBER_BYTES = 19, 4
_ADDRESS = pa.binary(8)


class Task(NamedTuple):
    rule: Partitioner | Callable[..., Any]
    types: Types


# DuckDB's macros name a task by its place here, and outlive any Python object that we could tie it to.
_numbered: list[Task] = []
_numbers: dict[bytes, int] = {}
_numbering = threading.Lock()


def can_run(rule: object) -> bool:
    if isinstance(rule, Partitioner):
        return type(rule).__module__.startswith("fastpart.") and not isinstance(rule, CustomPartitioner)
    return get_hash_kernel(rule) is not None


def number_of(task: Task) -> int:
    with _numbering:
        if (number := _numbers.setdefault(pickle.dumps(task), len(_numbered))) == len(_numbered):
            _numbered.append(task)
    return number


@lru_cache(maxsize=16)
def _task(spec: bytes) -> Task:
    if len(spec) != _NUMBER_BYTES + 1:
        return pickle.loads(spec)["task"]
    number = int.from_bytes(spec[:_NUMBER_BYTES], "little")
    kernel = number < len(_numbered) and get_hash_kernel(_numbered[number].rule)
    if kernel is False or bool(kernel and kernel.gives_int64) != bool(spec[-1]):
        raise ValueError("call this function by the name that fastpart's register gave it")
    return _numbered[number]


def duckdb_fields(types: bytes) -> list[pa.Field]:
    def arrow_type(number: int, precision: int, scale: int) -> pa.DataType:
        if number == _DECIMAL and precision > 4:  # Arrow has none of 16 bits.
            return (pa.decimal32 if precision <= 9 else pa.decimal64 if precision <= 18 else pa.decimal128)(
                precision, scale
            )
        if number not in DUCKDB_TYPES:
            raise TypeError("call this function by the name that fastpart's register gave it")
        return DUCKDB_TYPES[number][1]

    return [pa.field("", arrow_type(*types[at : at + 3])) for at in range(0, len(types), 3)]


def holds_objects(field: pa.Field) -> bool:
    """Polars 1 and 2 have no bytes of a fixed size, and hand over an Object column as its addresses in that form."""
    return field.type == _ADDRESS and int(require("polars", "polars").__version__.partition(".")[0]) <= 2


def bind(spec: bytes, fields: list[pa.Field]) -> tuple[Rule | None, list[Column], bool]:
    """Return a kernel and the keys' types as it must see them; or no kernel, if the keys must be cast or are refused."""
    (rule, types), empty = _task(spec), [pa.nulls(0, each.type) for each in fields]
    try:
        _assign(Task(rule, types), fields, empty, None)
    except (TypeError, ValueError):
        return None, [], False
    columns = read_keys(tuple(empty))
    wanted = types_in_order(
        rule.own_types(types) if isinstance(rule, Partitioner) else types, [each.name for each in fields]
    )
    if not all(
        kind is None or column.retype(plain_kind(kind)) for column, kind in zip(columns, wanted, strict=True)
    ):
        return None, [], False
    if isinstance(rule, Partitioner):
        return rule.kernel_for(columns, types), columns, rule.unplaced is not None
    return get_hash_kernel(rule), columns, False


def place(spec: bytes, fields: list[pa.Field], columns: list[Any], room: memoryview) -> bool:
    """Fill ``room`` with the results, and tell whether -1 among them stands for null."""
    task = _task(spec)
    rows = next((len(column) for column in columns if len(column) != 1), 1)
    columns = [column if len(column) == rows else _repeated(column, rows) for column in columns]
    try:
        _assign(task, fields, columns, np.frombuffer(room, f"i{len(room) // rows}") if rows else None)
    except RefusedKeyError as error:  # The row is a batch's, and would mislead.
        raise ValueError(f"{describe_column(error.column)}: {error.problem}") from None
    return isinstance(task.rule, Partitioner) and task.rule.unplaced is not None


def _repeated(literal: Any, rows: int) -> Any:
    from fastpart._arrow.take import take_chunks

    if isinstance(literal, list):
        return literal * rows if len(literal) == 1 else literal
    return (
        pa.chunked_array(take_chunks(literal.chunks, np.zeros(rows, np.int64)), literal.type)
        if len(literal) == 1
        else literal
    )


def _assign(task: Task, fields: list[pa.Field], columns: list[Any], out: Any) -> None:
    types, names = task.types, [each.name for each in fields]
    for each, column in zip(fields, columns, strict=True):
        is_read = isinstance(column, list)
        if b"ARROW:extension:name" in (each.metadata or {}) or (
            not is_read and contains_type(each.type, _ADDRESS.equals)
        ):
            raise TypeError(
                f"{describe_column(each.name)} has a type that no other system has; convert it first"
            )
    keys = columns
    if all(names) and all(
        not isinstance(column, list) and len(column) == len(columns[0]) for column in columns
    ):
        keys = [pa.Table.from_arrays(columns, names)]  # So that a refusal names its column.
    else:
        types = types and types_in_order(types, names)
    (task.rule.assign if isinstance(task.rule, Partitioner) else task.rule)(*keys, types=types, out=out)
