"""The range partitioner."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._checks import check_choice, check_count
from fastpart._kernels.keys.columns import KINDS, Column
from fastpart._kernels.rules.driver import Rule
from fastpart._kernels.rules.ranges import EncodedRanges, NumberRanges
from fastpart.keys import Types, cast_key, read_keys
from fastpart.keys.columns import from_checked_arrow, label_of
from fastpart.keys.export import to_arrow
from fastpart.keys.names import Names
from fastpart.keys.order import ORDERS, ascending_rows, has_codes, order_columns
from fastpart.keys.types import plain_kind, plain_type
from fastpart.partitioners.base import Partitioner
from fastpart.partitioners.bounds import (
    bounds_from_json,
    bounds_to_json,
    common_type,
    comparable_form,
    read_bounds,
    round_down,
)

Ties = Literal["lower", "higher"]

_MAX_SHOWN_BOUNDS = 6  # In the repr.
_MAX_CACHED_LOOKUPS = 16  # Each holds a kernel, with its own copy of the bounds.
# Narrow integers are compared as bigints, with no cast.
_COMPARED_AS = {
    KINDS[name]: KINDS["bigint"] for name in ("tinyint", "smallint", "int", "uint8", "uint16", "uint32")
}
_FLOATS = (pa.float32(), pa.float64())


class _Lookup(NamedTuple):
    """The kernel for keys of certain types, and what each key column must first be cast to, if anything."""

    kernel: Rule
    casts: list[pa.DataType | None]


class RangePartitioner(Partitioner):
    """Spark's range partitioning, which assigns keys by comparing them with sorted bounds.

    A key's partition id is the number of bounds below it, so there is one more partition than there are bounds. Numeric
    keys are compared exactly with bounds of any numeric type. Use `fit` or `sample` to compute the bounds from data.

    Args:
        bounds: A column of strictly ascending values. For a key of several columns, pass a table or a list of tuples.
        ascending: Whether partition 0 has the lowest keys. With False it has the highest, and the bounds still ascend.
        order: "jvm" for the RDD API's ordering, or "sql" for that of ``repartitionByRange``. They differ on nulls, on
            -0.0 and on characters beyond U+FFFF.
        types: The types of the bounds, as in `Partitioner.assign`.
        ties: Whether a key that equals a bound goes with the "lower" or the "higher" keys. The default follows Spark:
            "higher" for a descending SQL order, and otherwise "lower". Only a descending SQL order accepts "higher".

    Raises:
        ValueError: The bounds do not strictly ascend.

    >>> fp.RangePartitioner([10, 20]).assign([5, 10, 11, 21]).tolist()
    [0, 0, 1, 2]
    """

    bounds: pa.Array
    ascending: bool
    order: str
    ties: Ties
    _encoded: tuple[bytes, bytes]  # The bounds' order keys, computed when first compared or hashed.
    _kinds: tuple[int, ...]  # The kinds of the key columns that the main kernel takes.
    _lookups: dict[tuple[pa.DataType, ...], _Lookup]  # The kernels built so far for keys of other types.

    def __init__(
        self,
        bounds: Any,
        ascending: bool = True,
        order: str = "jvm",
        *,
        types: Types = None,
        ties: Ties | None = None,
    ) -> None:
        if not isinstance(ascending, bool | np.bool_):
            raise TypeError(f"ascending must be True or False, got {ascending!r}")
        check_choice(order, "order", ORDERS)
        spark_ties = _get_spark_ties(ascending, order)
        ties = spark_ties if ties is None else ties
        check_choice(ties, "ties", ["lower", "higher"] if spark_ties == "higher" else ["lower"])
        bounds = read_bounds(bounds, types)
        count = check_count(len(bounds) + 1, "the number of partitions")
        _check_ascending(bounds, order)
        vars(self).update(bounds=bounds, ascending=bool(ascending), order=order, ties=ties, _lookups={})
        kernel = self._build_kernel([bounds])
        self._define(
            count, ORDERS[order], kernel, bounds=bounds, ascending=bool(ascending), order=order, ties=ties
        )
        column_types = [field.type for field in bounds.type] if self._has_several_columns() else [bounds.type]
        vars(self)["_kinds"] = tuple(map(_get_comparable_kind, column_types))

    @classmethod
    def sample(
        cls,
        partitions: Sequence[Any],
        n: int,
        *,
        rdd_id: int = 0,
        sketch_rdd_id: int | None = None,
        hint: int = 20,
        ascending: bool = True,
        order: str = "jvm",
        types: Types = None,
    ) -> Self:
        """Return the `RangePartitioner` that Spark builds by sampling an RDD, with the same bounds.

        Args:
            partitions: A list with one column or table of keys for each partition of the RDD.
            n: The number of partitions wanted. As in Spark, the result may have fewer.
            rdd_id: The id of the input RDD, which Spark uses as a random seed.
            sketch_rdd_id: The id of the RDD that Spark creates to take the sample, which is also a seed. It is the next
                free id in the SparkContext, and defaults to ``rdd_id + 1``.
            hint: The number of keys to sample for each output partition (Spark's ``samplePointsPerPartitionHint``).
            ascending, order, types: As in `RangePartitioner`.

        Raises:
            TypeError: ``partitions`` is not a list of columns, or the keys' type has no ordering.

        >>> fp.RangePartitioner.sample(np.split(np.arange(1000), 4), 4, rdd_id=1).bounds.to_pylist()
        [244, 498, 747]
        """
        from fastpart.partitioners.spark_sample import sample_bounds

        check_choice(order, "order", ORDERS)
        is_reversed = _get_spark_ties(ascending, order) == "higher"
        bounds = sample_bounds(
            partitions,
            n,
            rdd_id=rdd_id,
            sketch_rdd_id=sketch_rdd_id,
            hint=hint,
            order=order,
            types=types,
            is_reversed=is_reversed,
        )
        return cls(bounds, ascending, order)

    @classmethod
    def fit(
        cls,
        keys: Any,
        n: int,
        *,
        by: Names | None = None,
        ascending: bool = True,
        order: str = "jvm",
        types: Types = None,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Return a `RangePartitioner` whose ranges hold nearly equal numbers of rows.

        The largest range holds at most 1.01 times the mean, as far as repeated keys allow, and a hot key gets a range
        of its own. The same rows always give the same bounds.

        Args:
            keys: A column, a tuple of columns, or any source of rows that `Dataset.from_table` takes.
            n: The number of partitions. The result has fewer if there are fewer distinct keys.
            by: The names of the source's key columns. By default all of its columns form the key.
            ascending, order, types: As in `RangePartitioner`.
            memory_limit: The memory that the call may use. A stream's keys spill to disk once they exceed 64 MiB or a
                quarter of this limit.
            spill_dir: The folder for spilled keys. The default is the system's temporary folder.

        Raises:
            TypeError: The keys' type has no ordering, or differs between batches.
            RefusedKeyError: A key has no defined partition, or does not fit ``types``.

        >>> fp.RangePartitioner.fit(np.arange(1, 101), 4).bounds.to_pylist()
        [25, 50, 75]
        """
        from fastpart._runtime.budget import Budget
        from fastpart.partitioners.fitting import fit_bounds

        check_choice(order, "order", ORDERS)
        budget = Budget.of(memory_limit, spill_dir)
        with budget.new_task_group().ensure_task():
            bounds = fit_bounds(
                keys,
                by,
                n,
                order,
                types,
                budget=budget,
                build_ranges=partial(cls, order=order),
                starts_ranges=_get_spark_ties(ascending, order) == "higher",
            )
        return cls(bounds, ascending, order)

    def assign(
        self, *columns: Any, types: Types = None, out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Do as `Partitioner.assign`. Numbers compare exactly with bounds of another numeric type."""
        keys = read_keys(columns, types)
        if self._fits_main_kernel(keys):
            return self._scheme.apply(self._kernel, keys, out)
        labels = [label_of(keys, position) for position in range(len(keys))]
        arrays = [to_arrow(key, label) for key, label in zip(keys, labels, strict=True)]
        lookup = self._get_lookup(tuple(plain_type(array.type) for array in arrays), labels)
        for position, cast in enumerate(lookup.casts):
            if cast is not None:
                column = from_checked_arrow(
                    cast_key(arrays[position], cast, labels[position]), labels[position]
                )
                column.name = keys[position].name
                keys[position] = column
        return self._scheme.apply(lookup.kernel, keys, out)

    def get_partition(self, key: Any, *, types: Types = None) -> int:
        """Do as `Partitioner.get_partition`."""
        partition = self._kernel.apply_to_one(key, self._kinds) if types is None else None
        return self._place_as_column(key, types) if partition is None else partition

    def kernel_for(self, keys: list[Column], types: Types) -> Rule | None:
        """Do as `Partitioner.kernel_for`."""
        if self._fits_main_kernel(keys):
            return self._kernel
        if types is not None:
            return None
        key_types = tuple(plain_type(key.values.type) for key in keys)
        lookup = self._get_lookup(key_types, labels=[None] * len(keys))
        return lookup.kernel if all(cast is None for cast in lookup.casts) else None

    def _fits_main_kernel(self, keys: list[Column]) -> bool:
        """Tell whether the main kernel takes these columns as they are. It also refuses an empty list of them."""
        return tuple([_COMPARED_AS.get(key.kind, key.kind) for key in keys]) == self._kinds or not keys

    def _get_lookup(self, key_types: tuple[pa.DataType, ...], labels: list[Any]) -> _Lookup:
        if (lookup := self._lookups.get(key_types)) is None:
            if len(self._lookups) >= _MAX_CACHED_LOOKUPS:
                self._lookups.clear()
            lookup = self._lookups[key_types] = self._build_lookup(key_types, labels)
        return lookup

    def _has_several_columns(self) -> bool:
        """Tell whether the bounds are a struct whose fields stand for several key columns."""
        return (
            pa.types.is_struct(self.bounds.type) and len(self.bounds.type) > 1 and not self.bounds.null_count
        )

    def _build_lookup(self, key_types: tuple[pa.DataType, ...], labels: list[Any]) -> _Lookup:
        if len(key_types) == 1:
            fields = [self.bounds]
        elif self.bounds.type == pa.null() and not len(self.bounds):
            fields = [self.bounds] * len(key_types)
        else:
            fields = self.bounds.flatten() if self._has_several_columns() else [self.bounds]
        if len(fields) != len(key_types):
            raise ValueError(f"the key has {len(key_types)} columns, but the bounds have {len(fields)}")
        both = (*key_types, self.bounds.type)
        if len(fields) == 1 and all(pa.types.is_integer(type_) or type_ in _FLOATS for type_ in both):
            num_lower, floors = round_down(self.bounds, key_types[0], strictly=self.ties == "higher")
            return _Lookup(self._build_number_kernel(floors, num_lower, counts_equal=False), casts=[None])
        common = list(map(common_type, fields, key_types, labels))
        casts = [
            None if comparable_form(common_key_type) == comparable_form(key_type) else common_key_type
            for common_key_type, key_type in zip(common, key_types, strict=True)
        ]
        return _Lookup(self._build_kernel(list(map(cast_key, fields, common))), casts)

    def _build_kernel(self, fields: list[pa.Array]) -> Rule:
        counts_equal = self.ties == "higher"  # Whether a key counts the bound that it equals as below it.
        columns = read_keys(tuple(fields))
        num_nulls = fields[0].null_count
        non_null = fields[0][num_nulls:]  # A null can only be the first bound.
        if has_codes(columns):
            return self._build_number_kernel(non_null, num_nulls, counts_equal)
        raw = _get_raw_bounds(non_null, self.order) if len(fields) == 1 else None
        is_raw = raw is not None
        data, offsets = raw or _encode_order_keys(columns, self.order)
        num_lower = num_nulls if is_raw else 0  # Raw bounds leave out the null, and order keys include it.
        is_jvm, is_descending = self.order == "jvm", not self.ascending
        kernel = EncodedRanges(
            data, offsets, is_raw, counts_equal, num_lower, self._bounds_at_null, is_jvm, is_descending
        )
        return ORDERS[self.order].bind(kernel)

    def _build_number_kernel(self, bounds: pa.Array, num_lower: int, counts_equal: bool) -> Rule:
        """Build the kernel for one column of numbers. ``num_lower`` further bounds lie below every key but null."""
        codes: Any = order_columns(read_keys((bounds,)), self.order)
        if counts_equal:  # The kernel counts the codes that are less than the key's.
            num_lower += int(np.count_nonzero(codes == 0))
            codes = codes[codes > 0] - np.uint64(1)
        is_jvm, is_descending = self.order == "jvm", not self.ascending
        kernel = NumberRanges(codes, num_lower, self._bounds_at_null, is_jvm, is_descending)
        return ORDERS[self.order].bind(kernel)

    @property
    def _bounds_at_null(self) -> int:
        """How many bounds a null key counts: no bound is below it, but the first may equal it."""
        return self.bounds.null_count if self.ties == "higher" else 0

    def _identity(self) -> tuple[Any, ...]:
        if "_encoded" not in vars(self):
            data, offsets = _encode_order_keys(read_keys((self.bounds,)), self.order)
            vars(self)["_encoded"] = data, offsets.tobytes()
        return (
            comparable_form(self.bounds.type) if len(self.bounds) else "",
            self._encoded,
            self.ascending,
            self.order,
            self.ties,
        )

    @property
    def _json_version(self) -> int:
        return 2 if self.ties == "higher" else 1

    def _to_fields(self) -> dict[str, Any]:
        ties = {"ties": self.ties} if self._json_version > 1 else {}
        return {"ascending": self.ascending, "order": self.order, **ties, **bounds_to_json(self.bounds)}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        bounds = bounds_from_json(fields.pop("type", None), fields.pop("bounds", None))
        return cls._from_saved_arguments({"bounds": bounds, **fields})

    @classmethod
    def _from_saved_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Format version 1 has no ``ties``: there, a key that equals a bound always goes with the lower keys."""
        return cls(**{"ties": "lower", **arguments})

    def __repr__(self) -> str:
        shown = [repr(_to_python_key(bound)) for bound in self.bounds[:_MAX_SHOWN_BOUNDS]]
        if len(self.bounds) > _MAX_SHOWN_BOUNDS:
            shown.append(f"... {len(self.bounds) - _MAX_SHOWN_BOUNDS} more")
        ties = "" if self.ties == _get_spark_ties(self.ascending, self.order) else f", ties={self.ties!r}"
        return (
            f"RangePartitioner([{', '.join(shown)}], ascending={self.ascending}, order={self.order!r}{ties})"
        )


def _check_ascending(bounds: pa.Array, order: str) -> None:
    column = from_checked_arrow(bounds, "bounds")
    column.name = "bounds"
    misplaced = np.flatnonzero(~ascending_rows(order_columns([column], order)))
    if len(misplaced):
        raise ValueError(
            f"bounds must strictly ascend in the {order} order, also for ascending=False, but bound "
            f"{misplaced[0] + 1} is not above bound {misplaced[0]} (counting from 0); sort them and drop repeats"
        )


def _get_spark_ties(ascending: bool, order: str) -> Ties:
    """Spark SQL reverses the order itself, where the RDD API only counts the partitions from the other end."""
    return "higher" if order == "sql" and not ascending else "lower"


def _get_comparable_kind(type_: pa.DataType) -> int:
    """Return the kind of key that can be compared with bounds of this type without a cast."""
    kind = KINDS["timestamp"] if pa.types.is_timestamp(type_) else plain_kind(type_)
    return _COMPARED_AS.get(kind, kind)


def _get_bytes_and_offsets(array: pa.Array) -> tuple[bytes, NDArray[np.int64]]:
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return data.to_pybytes()[ends[0] : ends[-1]], ends - ends[0]


def _encode_order_keys(columns: list[Column], order: str) -> tuple[bytes, NDArray[np.int64]]:
    return _get_bytes_and_offsets(order_columns(columns, order, binary=True))


def _get_raw_bounds(bounds: pa.Array, order: str) -> tuple[bytes, NDArray[np.int64]] | None:
    """Return the bytes and offsets of string bounds if keys can be compared with them byte by byte, or else None."""
    if plain_type(bounds.type) not in (pa.string(), pa.binary()) or not len(bounds):
        return None
    data, offsets = _get_bytes_and_offsets(bounds.cast(pa.large_binary()))
    # UTF-8 and UTF-16 order differ only between two code points from U+E000 on, whose first byte is 0xEE or more.
    is_utf16 = order == "jvm" and plain_type(bounds.type) == pa.string()
    if is_utf16 and np.frombuffer(data, np.uint8).max(initial=0) >= 0xEE:
        return None
    return data, offsets


def _to_python_key(bound: pa.Scalar) -> Any:
    try:
        value = bound.as_py()
    except (OverflowError, ValueError):  # Past Python's calendar, or not UTF-8.
        return bound.type
    return tuple(value.values()) if isinstance(value, dict) else value
