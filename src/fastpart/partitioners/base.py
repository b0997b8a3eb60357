"""What every partitioner can do."""

from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.keys.columns import Column
from fastpart._kernels.rules.driver import Rule
from fastpart.keys import Types, key_table, read_keys
from fastpart.keys.buffers import structs_of
from fastpart.keys.schemes import Scheme
from fastpart.keys.types import plain_kind

JSON_VERSION = 2  # The newest that is read. A partitioner is written in the oldest version that can state it.
_CLASSES: dict[str, type["Partitioner"]] = {}  # The built-in partitioners, by their names in JSON.


class Partitioner:
    """The base class of the rules that assign each key to a partition.

    Use a subclass, such as `SqlHashPartitioner`. Partitioners are immutable, hashable and picklable, and equal
    partitioners assign every key to the same partition. A subclass's options, such as ``scala`` or ``bounds``, can be
    read as attributes.

    Attributes:
        num_partitions: The number of partitions. Their ids run from 0 to ``num_partitions - 1``.
    """

    num_partitions: int
    unplaced: int | None = None
    """The id of a key that has no fixed place: -1, or None if such a key is an error."""

    _num_positional: ClassVar[int] = 1  # How many arguments repr shows without their names.
    _arguments: dict[str, Any]
    _scheme: Scheme
    _kernel: Rule

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("fastpart."):
            _CLASSES[cls.__name__] = cls

    def __init__(self) -> None:
        raise TypeError("Partitioner is a base class; use one such as SqlHashPartitioner")

    def _define(self, num_partitions: int, scheme: Scheme, kernel: Rule, /, **arguments: Any) -> None:
        """Set the rule. A subclass calls this from its constructor.

        ``arguments`` are the constructor's checked arguments. They become attributes, and they decide equality, the
        repr, the pickle and the JSON.
        """
        vars(self).update(arguments, num_partitions=num_partitions, _arguments=arguments)
        vars(self).update(_scheme=scheme, _kernel=scheme.bind(kernel))

    def assign(
        self, *columns: Any, types: Types = None, out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Compute the partition id of every row.

        Args:
            *columns: The key columns. Each is a NumPy array, a list, a pandas or Polars Series, or an Arrow array. A
                table or a DataFrame stands for all of its columns.
            types: The type that each column has in the other system, since an int and a bigint may hash differently.
                Pass one type, a list with one for each column, or a dict by column name. A type is a Spark SQL name,
                such as "bigint", or a pyarrow type. By default each column keeps its own type.
            out: An int32 NumPy array with one element for each row, to write the ids into.

        Returns:
            An int32 NumPy array of partition ids.

        Raises:
            TypeError: The partitioner does not support the key's type.
            RefusedKeyError: A key has no defined partition, or does not fit ``types``.
            ValueError: There is no column, or the columns differ in length.

        >>> fp.SqlHashPartitioner(200).assign([1, 2, None], types="int").tolist()
        [43, 174, 42]
        """
        return self._scheme.apply(self._kernel, read_keys(columns, types), out)

    def get_partition(self, key: Any, *, types: Types = None) -> int:
        """Return the partition id of a single key.

        Args:
            key: A Python value, or a tuple for a key of several columns. An int is a bigint unless ``types`` says
                otherwise.
            types: The key's types in the other system, as in `assign`.

        Raises:
            TypeError: The partitioner does not support the key's type.
            RefusedKeyError: The key has no defined partition, or does not fit ``types``.

        >>> fp.SqlHashPartitioner(200).get_partition((1, "a"), types=["int", "string"])
        181
        """
        partition = self._kernel.apply_to_one(key) if types is None else self._place_typed(key, types)
        return self._place_as_column(key, types) if partition is None else partition

    def kernel_for(self, keys: list[Column], types: Types) -> Rule | None:
        """Return the kernel for columns like these, already read as ``types``, or None if they need a cast."""
        return self._kernel

    def translate_types(self, types: Types) -> Types:
        """Return ``types``, replacing each type that this system hashes as if it were another."""
        return types

    def _place_typed(self, key: Any, types: Any) -> int | None:
        """Place one key without building a column, or return None if that cannot be done."""
        if isinstance(types, str):
            return self._kernel.apply_to_one(key, (plain_kind(types),))
        if isinstance(types, list | tuple) and all(
            isinstance(key_type, str | pa.DataType) for key_type in types
        ):
            return self._kernel.apply_to_one(key, tuple(map(plain_kind, types)))
        return None

    def _place_as_column(self, key: Any, types: Any) -> int:
        """Place one key by way of `assign`, which takes every type and explains every refusal."""
        is_tuple = isinstance(key, tuple) and not isinstance(key, pa.MonthDayNano)
        has_one_type = types is not None and not isinstance(types, list | tuple)
        if not is_tuple or (has_one_type and len(key) != 1):  # One type for a whole tuple makes it one value.
            return int(self.assign([key], types=types)[0])
        columns = [[part] for part in key]
        if len(key) < 2 and self._kernel.hashes_one_tuple:  # In Python and Scala, (1,) hashes unlike 1.
            return int(self.assign(_as_struct(columns, types))[0])
        return int(self.assign(*columns, types=types)[0])

    def to_json(self) -> str:
        """Return the partitioner as a JSON string, which `from_json` can read in this and every later release.

        Raises:
            TypeError: This is a `CustomPartitioner`. The JSON never holds code, so pickle it instead.
        """
        import json

        return json.dumps(
            {"format_version": self._json_version, "class": type(self).__name__, **self._to_fields()}
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Return the partitioner that a JSON string describes.

        Args:
            text: The result of `to_json`.

        Raises:
            ValueError: The text does not describe a partitioner of this class, or it needs a later release of fastpart.
        """
        import json

        try:
            fields = json.loads(text)
            if not isinstance(fields, dict) or "format_version" not in fields:
                raise ValueError("it has no format_version")
            version = check_count(fields.pop("format_version"), "format_version")
            name = fields.pop("class", None)
            if version > JSON_VERSION:
                raise ValueError(f"it has format version {version}, which needs a later release of fastpart")
            subclass = _CLASSES.get(name)
            if subclass is None or not issubclass(subclass, cls):
                raise ValueError(f"its class is {name!r}, which is not a {cls.__name__}")
            return subclass._from_fields(fields)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"cannot read this partitioner JSON: {error}") from None

    @property
    def _json_version(self) -> int:
        return 1

    def _to_fields(self) -> dict[str, Any]:
        return self._arguments

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls._from_saved_arguments(fields)

    @classmethod
    def _from_saved_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Call the constructor with what a pickle or JSON holds, which an earlier release may have written."""
        return cls(**arguments)

    def _identity(self) -> tuple[Any, ...]:
        return tuple(self._arguments.values())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partitioner):
            return NotImplemented
        return type(self) is type(other) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((type(self).__name__, self._identity()))

    def __repr__(self) -> str:
        shown = []
        for position, (name, value) in enumerate(self._arguments.items()):
            if value is not None:
                shown.append(repr(value) if position < self._num_positional else f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._arguments)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


def _rebuild(cls: type[Partitioner], arguments: dict[str, Any]) -> Partitioner:
    """Unpickle a partitioner. Stored pickles refer to this function by its name."""
    return cls._from_saved_arguments(arguments)


def _as_struct(columns: list[list[Any]], types: Types) -> pa.Array:
    table = key_table(columns, types)
    return structs_of(table.column_names, 1, None, [column.chunk(0) for column in table.columns])
