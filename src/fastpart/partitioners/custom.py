"""The user's own partition function."""

import logging
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count, require
from fastpart._jit import UserFunction, compile_errors
from fastpart._kernels.rules.driver import check_output
from fastpart._runtime.threads import run_ranges
from fastpart.errors import RefusedKeyError, describe_column
from fastpart.keys import Types, key_table, read_keys
from fastpart.keys.buffers import null_mask, to_numbers
from fastpart.keys.casts import check_intact, decode
from fastpart.keys.types import plain_type, type_name
from fastpart.partitioners.base import Partitioner

logger = logging.getLogger(__name__)

_MIN_ROWS_PER_THREAD = 20_000  # For fewer, waking a thread costs more than it saves.
_PYTHON_BATCH_ROWS = 1 << 16  # With jit=False, this bounds how many keys are Python objects at once.
_NUMBA_DTYPES = frozenset(map(np.dtype, ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))
_NO_JIT_ADVICE = "CustomPartitioner(n, func, jit=False) calls the function as it is"


class CustomPartitioner(Partitioner):
    """A partitioner that calls your own function on each key.

    Args:
        n: The number of partitions.
        func: A function that takes one value from each key column, and returns an integer in ``0..n-1``. A result
            outside that range raises `RefusedKeyError`.
        jit: Whether to compile the function with numba and run it on all threads. The keys must then be numbers without
            nulls, and integers wrap around at 64 bits. With False, the function runs as ordinary Python on keys of any
            type, and gets None for null.

    Raises:
        ImportError: ``jit`` is true, and numba is not installed.

    >>> fp.CustomPartitioner(4, lambda user, day: (user + day) % 4).assign([1, 2], [10, 10]).tolist()
    [3, 0]
    """

    func: Callable[..., Any]
    jit: bool
    _function: UserFunction
    _loops: dict[tuple[Any, ...], Any]

    def __init__(self, n: int, func: Callable[..., Any], *, jit: bool = True) -> None:
        n = check_count(n, "the number of partitions")
        function = func if isinstance(func, UserFunction) else UserFunction(func)
        if jit:
            require("numba", "jit")
        arguments = {"n": n, "func": function, "jit": bool(jit)}
        vars(self).update(
            arguments,
            num_partitions=n,
            func=function.func,
            _function=function,
            _arguments=arguments,
            _loops={},
        )

    def assign(
        self, *columns: Any, types: Types = None, out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Do as `Partitioner.assign`."""
        if not columns:
            raise ValueError("a key has at least one column")
        if self.jit and types is None and out is None and _are_plain_numbers(columns):
            return self._run_loop(columns, np.empty(len(columns[0]), np.int32))
        table = key_table(columns, types)
        if out is None:
            out = np.empty(len(table), np.int32)
        else:
            check_output(out, read_keys((table,)))
        run_batch = self._run_compiled if self.jit else self._run_in_python
        start = 0
        for batch in table.to_batches(None if self.jit else _PYTHON_BATCH_ROWS):
            for name, column in zip(table.column_names, batch.columns, strict=True):
                check_intact(column, name, full=not pa.types.is_primitive(column.type))
            try:
                run_batch(batch, out[start : start + len(batch)])
            except RefusedKeyError as error:
                raise error.shifted(start) from None
            start += len(batch)
        return out

    def get_partition(self, key: Any, *, types: Types = None) -> int:
        """Do as `Partitioner.get_partition`."""
        parts = key if isinstance(key, tuple) else (key,)
        if not self.jit and types is None:
            return self._check_result(self.func(*parts), 0)
        columns = [
            np.array([part]) if isinstance(part, float | np.number) or _fits_int64(part) else [part]
            for part in parts
        ]
        return int(self.assign(*columns, types=types)[0])

    def _check_result(self, result: Any, row: int) -> int:
        if not isinstance(result, int | np.integer | np.bool_):
            raise TypeError(
                f"the partition function must return an integer, but gave {result!r} for row {row}"
            )
        if not 0 <= result < self.num_partitions:
            problem = f"the partition function gave {result}, outside 0..{self.num_partitions - 1}"
            raise RefusedKeyError(None, row, problem)
        return int(result)

    def _run_in_python(self, batch: pa.RecordBatch, out: NDArray[np.int32]) -> None:
        results = map(self.func, *(column.to_pylist() for column in batch.columns))
        out[:] = np.fromiter(map(self._check_result, results, range(len(out))), np.int32, len(out))

    def _run_compiled(self, batch: pa.RecordBatch, out: NDArray[np.int32]) -> None:
        if len(batch):
            self._run_loop(tuple(map(_to_numba_column, batch.columns, batch.schema.names)), out)

    def _run_loop(self, columns: tuple[NDArray[Any], ...], out: NDArray[np.int32]) -> NDArray[np.int32]:
        keys = tuple(map(_make_read_only, columns))
        dtypes = tuple([key.dtype for key in keys])
        loop = self._loops.get(dtypes)
        if loop is None:
            logger.debug("preparing the numba loop of a CustomPartitioner for keys of types %s", dtypes)
            loop = self._loops[dtypes] = self._compile(keys)

        def run(start: int, stop: int) -> None:
            row, result = loop(tuple([key[start:stop] for key in keys]), self.num_partitions, out[start:stop])
            if row >= 0:  # The loop stopped at a result that is out of range, so this raises.
                self._check_result(result, start + row)

        run_ranges(run, len(out), _MIN_ROWS_PER_THREAD)
        return out

    def _compile(self, keys: tuple[NDArray[Any], ...]) -> Any:
        from fastpart.partitioners.custom_loop import compile_loop

        try:
            return compile_loop(self._function, keys)
        except compile_errors() as error:
            raise TypeError(
                f"numba cannot compile the partition function; {_NO_JIT_ADVICE}. It said: {error}"
            ) from None

    def to_json(self) -> str:
        """Raise, since JSON never holds code. Pickle this partitioner instead."""
        raise TypeError(
            "a CustomPartitioner has no JSON form, since JSON never holds code; pickle it instead"
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        raise ValueError("a CustomPartitioner has no JSON form")

    def __repr__(self) -> str:
        return f"CustomPartitioner({self.num_partitions}, {getattr(self.func, '__name__', self.func)}, jit={self.jit})"


def _to_numba_column(column: pa.Array, name: str) -> NDArray[Any]:
    type_ = plain_type(column.type)
    if not (pa.types.is_integer(type_) or type_ in (pa.float32(), pa.float64(), pa.bool_(), pa.null())):
        raise TypeError(
            f"{describe_column(name)} has type {type_name(type_)}, but numba takes numbers; {_NO_JIT_ADVICE}"
        )
    column = column if column.type == type_ else decode(column)
    if (mask := null_mask(column)) is not None:
        raise RefusedKeyError(
            name, int(mask.argmax()), f"a compiled function cannot take a null; {_NO_JIT_ADVICE}"
        )
    return to_numbers(column.cast(pa.uint8()), bool) if type_ == pa.bool_() else to_numbers(column)


def _fits_int64(value: object) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63


def _are_plain_numbers(columns: tuple[Any, ...]) -> bool:
    return all(
        type(column) is np.ndarray
        and column.dtype in _NUMBA_DTYPES
        and column.ndim == 1
        and column.shape == columns[0].shape
        for column in columns
    )


def _make_read_only(numbers: NDArray[Any]) -> NDArray[Any]:
    """Return read-only, contiguous and aligned numbers, since numba would compile again for any other layout."""
    flags = numbers.flags
    view = numbers.view() if flags.c_contiguous and flags.aligned else numbers.copy()
    view.setflags(write=False)
    return view
