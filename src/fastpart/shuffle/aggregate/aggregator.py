"""The user's own aggregation, compiled by numba."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import require
from fastpart._jit import UserFunction, compile_errors, compile_function
from fastpart.keys.buffers import from_numbers, from_parts, null_mask, to_numbers, to_single_array
from fastpart.shuffle.aggregate.functions import Deferred, Function, Groups

_Fields = tuple[NDArray[Any], ...]

# numba cannot store a tuple in an array, so each field has an array, and the loops are written out for their number.
_LOOPS = """
def fold_values(groups, skipped, items, empty, out):
    for row in range(len(groups)):
        if not skipped[row]:
            group = groups[row]
            if empty[group]:
                empty[group] = False
                {combiner} = create_combiner(items[0][row])
            else:
                {combiner} = merge_value({combiner}, items[0][row])

def fold_combiners(groups, skipped, items, empty, out):
    for row in range(len(groups)):
        if not skipped[row]:
            group = groups[row]
            if empty[group]:
                empty[group] = False
                {combiner} = {item}
            else:
                {combiner} = merge_combiners({combiner}, {item})

def finish_all(skipped, items, out):
    for row in range(len(skipped)):
        if not skipped[row]:
            {result} = finish({item})
"""
_MAX_WIDENING_ROUNDS = 8  # A combiner's type soon stops widening; this only bounds the loop.
_compile_lock = threading.Lock()


class Aggregator:
    """A custom aggregation in the form of Spark's ``combineByKey``, compiled with numba.

    Use it wherever a function name such as "sum" is accepted. Each value is an int64, uint64, float64 or bool, and
    nulls are skipped. A combiner, which is the running state for one key, is a number or a tuple of numbers, and so is
    a result. Values arrive in row order, so the functions must be associative but need not be commutative.

    The functions are compiled when the aggregator is first used. That raises `ImportError` if numba is not installed,
    and `TypeError` if numba cannot compile them.

    Args:
        create_combiner: A function that makes a combiner from a key's first value.
        merge_value: A function that takes a combiner and the next value, and returns the new combiner.
        merge_combiners: A function that takes an earlier and a later combiner, and returns their combination.
        finish: A function that turns the final combiner into the result. By default the combiner is the result.

    >>> spread = fp.Aggregator(
    ...     lambda v: (v, v),
    ...     lambda c, v: (min(c[0], v), max(c[1], v)),
    ...     lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
    ...     finish=lambda c: c[1] - c[0],
    ... )
    >>> with fp.Shuffle(fp.HashPartitioner(1), "k", aggregator={"v": spread}) as shuffle:
    ...     shuffle.write(pa.table({"k": [1, 2, 1], "v": [10, 5, 17]}))[0].to_pydict()
    {'k': [1, 2], 'v': [7, 0]}
    """

    def __init__(
        self,
        create_combiner: Callable[[Any], Any],
        merge_value: Callable[[Any, Any], Any],
        merge_combiners: Callable[[Any, Any], Any],
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        given: dict[str, Callable[..., Any]] = {
            "create_combiner": create_combiner,
            "merge_value": merge_value,
            "merge_combiners": merge_combiners,
        }
        if finish is not None:
            given["finish"] = finish
        self._functions = tuple((name, UserFunction(function)) for name, function in given.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Aggregator) and self._functions == other._functions

    def __hash__(self) -> int:
        return hash(self._functions)

    def __repr__(self) -> str:
        names = (getattr(function.func, "__name__", "...") for _, function in self._functions)
        return f"Aggregator({', '.join(names)})"


def bind_aggregator(aggregator: Aggregator, column: str, data_type: pa.DataType) -> Function:
    """Compile an aggregator for a column of ``data_type``."""
    if pa.types.is_boolean(data_type):
        dtype = "bool"
    elif data_type == pa.uint64():
        dtype = "uint64"
    elif pa.types.is_integer(data_type):
        dtype = "int64"
    elif pa.types.is_floating(data_type):
        dtype = "float64"
    else:
        raise TypeError(
            f"an Aggregator takes integers, floats or booleans, but column {column!r} is {data_type}"
        )
    with _compile_lock:
        compiled = _compile(aggregator, dtype)
    return Function([compiled], compiled.result.type, compiled.finish)


class _ValueType:
    """A number or a tuple of numbers: as numba's type, as NumPy fields and as an Arrow column."""

    def __init__(self, numba_type: Any, role: str) -> None:
        types = require("numba", "jit").types
        self._is_tuple = isinstance(numba_type, types.Tuple | types.UniTuple)
        fields = [types.unliteral(field) for field in (numba_type if self._is_tuple else [numba_type])]
        if not fields or not all(
            isinstance(field, types.Integer | types.Float | types.Boolean) for field in fields
        ):
            raise TypeError(
                f"an Aggregator's {role} must be a number or a tuple of numbers, not {numba_type}"
            )
        self._dtypes = [np.dtype(str(field)) for field in fields]
        arrow_types = [pa.from_numpy_dtype(dtype) for dtype in self._dtypes]
        if self._is_tuple:  # The fields are named as those of a Scala tuple are.
            self.type = pa.struct(
                [(f"_{number}", field) for number, field in enumerate(arrow_types, start=1)]
            )
        else:
            self.type = arrow_types[0]

    def format_element(self, arrays: str, index: str) -> str:
        """Return source code for one element of the field arrays, such as ``(out[0][row], out[1][row],)``."""
        fields = [f"{arrays}[{field}][{index}]" for field in range(len(self._dtypes))]
        return f"({', '.join(fields)},)" if self._is_tuple else fields[0]

    def allocate(self, rows: int) -> _Fields:
        return tuple(np.zeros(rows, dtype) for dtype in self._dtypes)

    def read(self, column: pa.ChunkedArray) -> tuple[NDArray[np.bool_], _Fields]:
        """Return which rows are null, and the fields. All are read-only, so that numba compiles each loop once."""
        array = to_single_array(column.cast(self.type))
        nulls = null_mask(array)
        if nulls is None:
            nulls = np.zeros(len(array), np.bool_)
        nulls.flags.writeable = False
        fields = []
        for index, dtype in enumerate(self._dtypes):
            field = array.field(index) if self._is_tuple else array
            if dtype.kind == "b":  # Arrow packs booleans into bits.
                field = field.cast(pa.uint8())
            values = to_numbers(field, dtype)
            values.flags.writeable = False
            fields.append(values)
        return nulls, tuple(fields)

    def write(self, nulls: NDArray[np.bool_], fields: _Fields) -> pa.Array:
        if self._is_tuple:
            return from_parts(self.type, len(nulls), nulls, children=list(map(from_numbers, fields)))
        return from_numbers(fields[0], nulls)


class _CompiledAggregator:
    """An aggregator's compiled loops for one type of value. It is a `State`, and holds no rows."""

    def __init__(self, aggregator: Aggregator, dtype: str) -> None:
        numba = require("numba", "jit")
        self._namespace: dict[str, Any] = {
            name: function.compiled() for name, function in aggregator._functions
        }
        value = numba.from_dtype(np.dtype(dtype))
        combiner = self._infer_combiner_type(value)
        self._value, self._combiner = _ValueType(value, "value"), _ValueType(combiner, "combiner")
        self._has_finish = "finish" in self._namespace
        self.result = (
            _ValueType(self._infer_return_type("finish", combiner), "result")
            if self._has_finish
            else self._combiner
        )
        self.type = self._combiner.type
        source = _LOOPS.format(
            combiner=self._combiner.format_element("out", "group"),
            item=self._combiner.format_element("items", "row"),
            result=self.result.format_element("out", "row"),
        )
        exec(source, self._namespace)
        self._fold_values, self._fold_combiners, self._finish_all = (
            compile_function(self._namespace[name])
            for name in ("fold_values", "fold_combiners", "finish_all")
        )

    def _infer_combiner_type(self, value: Any) -> Any:
        """A combiner may start as an integer and become a float, so its type is widened until it stays the same."""
        combiner = self._infer_return_type("create_combiner", value)
        for _ in range(_MAX_WIDENING_ROUNDS):
            _ValueType(combiner, "combiner")  # Raises if it is not a number or a tuple of numbers.
            after_value = self._infer_return_type("merge_value", combiner, value)
            after_merge = self._infer_return_type("merge_combiners", combiner, combiner)
            wider = self._namespace["merge_value"].typingctx.unify_types(combiner, after_value, after_merge)
            if wider is None:
                raise TypeError(
                    f"an Aggregator's functions must return one kind of combiner, but create_combiner gives "
                    f"{combiner}, merge_value {after_value} and merge_combiners {after_merge}"
                )
            if wider == combiner:
                break
            combiner = wider
        return combiner

    def _infer_return_type(self, name: str, *arguments: Any) -> Any:
        function = self._namespace[name]
        refusals: tuple[type[BaseException], ...] = (*compile_errors(), TypeError)
        try:
            function.compile(arguments)
        except refusals as error:
            raise TypeError(
                f"numba cannot compile the Aggregator's {name} for ({', '.join(map(str, arguments))}); "
                "it may use numbers, tuples, math, NumPy and other numba functions"
            ) from error
        return function.overloads[arguments].signature.return_type

    def fold(self, groups: Groups, column: pa.ChunkedArray, merging: bool) -> Deferred:
        empty, out = np.ones(groups.count, np.bool_), self._combiner.allocate(groups.count)
        if merging:
            self._fold_combiners(groups.ids, *self._combiner.read(column), empty, out)
        else:
            self._fold_values(groups.ids, *self._value.read(column), empty, out)
        return lambda: self._combiner.write(empty, out)

    def finish(self, column: pa.ChunkedArray) -> Any:
        if not self._has_finish:
            return column
        nulls, items = self._combiner.read(column)
        out = self.result.allocate(len(nulls))
        self._finish_all(nulls, items, out)
        return self.result.write(nulls, out)


_compile = lru_cache(maxsize=64)(_CompiledAggregator)
