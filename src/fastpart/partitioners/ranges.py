"""The range partitioner."""

import os
from collections.abc import Sequence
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

_BOUNDS_SHOWN = 6
_KEY_TYPES_KEPT = 16
_FLOATS = (pa.float32(), pa.float64())


class _Lookup(NamedTuple):
    """The kernel for keys of certain types, and what each key column must first be cast to, if anything."""

    kernel: Rule
    casts: list[pa.DataType | None]


class RangePartitioner(Partitioner):
    """A key's partition is the number of bounds below it, counted from the end if not ``ascending``.

    ``bounds`` is any column of strictly ascending values; for several columns, a table or a list of tuples. ``order`` is
    "jvm" (the RDD API's) or "sql" (``repartitionByRange``'s): they differ on nulls, on -0.0 and on text beyond U+FFFF.

    ``ties`` says whether a key that equals a bound goes with the "lower" or the "higher" keys. By default it is as in
    Spark: "higher" in a descending SQL order, and else "lower". Only that order can take "higher".

    >>> fp.RangePartitioner([10, 20]).assign([5, 10, 11, 21]).tolist()
    [0, 0, 1, 2]
    """

    bounds: pa.Array
    ascending: bool
    order: str
    ties: Ties
    _encoded: tuple[bytes, bytes]
    _kinds: tuple[int, ...]
    _lookups: dict[tuple[pa.DataType, ...], _Lookup]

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
        spark_ties = _ties_in_spark(ascending, order)
        ties = spark_ties if ties is None else ties
        check_choice(ties, "ties", list(dict.fromkeys(["lower", spark_ties])))
        bounds = read_bounds(bounds, types)
        count = check_count(len(bounds) + 1, "the number of partitions")
        column = from_checked_arrow(bounds, "bounds")
        column.name = "bounds"
        if (misplaced := np.flatnonzero(~ascending_rows(order_columns([column], order)))).size:
            raise ValueError(
                f"bounds must strictly ascend in the {order} order, also for ascending=False, but bound "
                f"{misplaced[0] + 1} is not above bound {misplaced[0]} (counting from 0); sort them and drop repeats"
            )
        vars(self).update(bounds=bounds, ascending=bool(ascending), order=order, ties=ties, _lookups={})
        kernel = self._build_kernel([bounds])
        self._define(
            count, ORDERS[order], kernel, bounds=bounds, ascending=bool(ascending), order=order, ties=ties
        )
        types_ = [field.type for field in bounds.type] if self._has_columns() else [bounds.type]
        vars(self)["_kinds"] = tuple(map(_quick_kind, types_))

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
        """Return the partitioner that Spark builds for an RDD with these partitions, each a column or table of keys.

        Spark seeds its sampling with two RDD ids: the input's, and ``sketch_rdd_id``, which is the context's next free
        one (by default ``rdd_id + 1``). As in Spark, there may be fewer than ``n`` partitions.

        >>> fp.RangePartitioner.sample(np.split(np.arange(1000), 4), 4, rdd_id=1).bounds.to_pylist()
        [244, 498, 747]
        """
        from fastpart.partitioners.spark_sample import sample_bounds

        check_choice(order, "order", ORDERS)
        is_reversed = _ties_in_spark(ascending, order) == "higher"
        return cls(
            sample_bounds(partitions, n, rdd_id, sketch_rdd_id, hint, order, types, is_reversed),
            ascending,
            order,
        )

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
        """Return ``n`` even ranges, or fewer if there are fewer distinct keys.

        The largest holds at most 1.01 times the mean wherever repeated keys allow, and a hot key gets one of its own.
        The same rows always give the same bounds.

        Args:
            keys: A column, a tuple of columns, or any source of rows: a table, frame, dict, stream or list of those,
                a Polars LazyFrame or a pyarrow dataset.
            n: The number of partitions.
            by: The source's key columns. Without it, they are all those that `assign` would take.
            ascending, order, types: As for the class.
            memory_limit, spill_dir: A stream's keys go to a file in ``spill_dir`` once they pass 64 MiB, or a
                quarter of the limit.

        Raises:
            TypeError: The keys have no order, or unlike types.
            RefusedKeyError: A key has no place, or does not fit ``types``.

        >>> fp.RangePartitioner.fit(np.arange(1, 101), 4).bounds.to_pylist()
        [25, 50, 75]
        """
        from fastpart._runtime.budget import Budget
        from fastpart.partitioners.fitting import fit_bounds

        check_choice(order, "order", ORDERS)
        return cls(
            fit_bounds(
                keys,
                by,
                n,
                order,
                types,
                Budget.of(memory_limit, spill_dir),
                lambda bounds: cls(bounds, order=order),
                starts_ranges=_ties_in_spark(ascending, order) == "higher",
            ),
            ascending,
            order,
        )

    def assign(
        self, *columns: Any, types: Types = None, out: NDArray[np.int32] | None = None
    ) -> NDArray[np.int32]:
        """Do as `Partitioner.assign`. Numbers compare exactly with bounds of another numeric type."""
        keys = read_keys(columns, types)
        if self._is_own_kind(keys):
            return self._scheme.apply(self._kernel, keys, out)
        labels = [label_of(keys, at) for at in range(len(keys))]
        arrays = [to_arrow(key, label) for key, label in zip(keys, labels, strict=True)]
        lookup = self._lookup_for(tuple(plain_type(array.type) for array in arrays), labels)
        for at, cast in enumerate(lookup.casts):
            if cast is not None:
                name, keys[at] = (
                    keys[at].name,
                    from_checked_arrow(cast_key(arrays[at], cast, labels[at]), labels[at]),
                )
                keys[at].name = name
        return self._scheme.apply(lookup.kernel, keys, out)

    def get_partition(self, key: Any, *, types: Types = None) -> int:
        """Do as `Partitioner.get_partition`."""
        found = self._kernel.apply_to_one(key, self._kinds) if types is None else None
        return self._place_as_column(key, types) if found is None else found

    def kernel_for(self, keys: list[Column], types: Types) -> Rule | None:
        """Do as `Partitioner.kernel_for`."""
        if self._is_own_kind(keys):
            return self._kernel
        lookup = (
            self._lookup_for(tuple(plain_type(key.values.type) for key in keys), [None] * len(keys))
            if types is None
            else None
        )
        return lookup.kernel if lookup and all(cast is None for cast in lookup.casts) else None

    def _is_own_kind(self, keys: list[Column]) -> bool:
        return tuple([_QUICK_KINDS.get(key.kind, key.kind) for key in keys]) == self._kinds or not keys

    def _lookup_for(self, key_types: tuple[pa.DataType, ...], labels: list[Any]) -> _Lookup:
        if (lookup := self._lookups.get(key_types)) is None:
            if len(self._lookups) >= _KEY_TYPES_KEPT:
                self._lookups.clear()
            lookup = self._lookups[key_types] = self._build_lookup(key_types, labels)
        return lookup

    def _has_columns(self) -> bool:
        return (
            pa.types.is_struct(self.bounds.type) and len(self.bounds.type) > 1 and not self.bounds.null_count
        )

    def _build_lookup(self, key_types: tuple[pa.DataType, ...], labels: list[Any]) -> _Lookup:
        if len(key_types) == 1:
            fields = [self.bounds]
        elif self.bounds.type == pa.null() and not len(self.bounds):
            fields = [self.bounds] * len(key_types)
        else:
            fields = self.bounds.flatten() if self._has_columns() else [self.bounds]
        if len(fields) != len(key_types):
            raise ValueError(f"the key has {len(key_types)} columns, but the bounds have {len(fields)}")
        both = (*key_types, self.bounds.type)
        if len(fields) == 1 and all(pa.types.is_integer(each) or each in _FLOATS for each in both):
            num_lower, floors = round_down(self.bounds, key_types[0], strictly=self.ties == "higher")
            return _Lookup(self._build_number_kernel(floors, num_lower, counts_equal=False), [None])
        common = list(map(common_type, fields, key_types, labels))
        casts = [
            None if comparable_form(to) == comparable_form(key_type) else to
            for to, key_type in zip(common, key_types, strict=True)
        ]
        return _Lookup(self._build_kernel(list(map(cast_key, fields, common))), casts)

    def _build_kernel(self, fields: list[pa.Array]) -> Rule:
        counts_equal, columns = self.ties == "higher", read_keys(tuple(fields))
        num_nulls = fields[0].null_count
        present = fields[0][num_nulls:]  # A null can only be the first bound.
        if has_codes(columns):
            return self._build_number_kernel(present, num_nulls, counts_equal)
        options = self._bounds_at_null, self.order == "jvm", not self.ascending
        if len(fields) == 1 and (raw := _raw_bounds(present, self.order)) is not None:
            data, offsets = raw
            kernel = EncodedRanges(data, offsets, True, counts_equal, num_nulls, *options)
        else:
            data, offsets = _encode(columns, self.order)
            kernel = EncodedRanges(data, offsets, False, counts_equal, 0, *options)
        return ORDERS[self.order].bind(kernel)

    def _build_number_kernel(self, bounds: pa.Array, num_lower: int, counts_equal: bool) -> Rule:
        """``num_lower`` more bounds lie below every key but null."""
        codes: Any = order_columns(read_keys((bounds,)), self.order)
        if counts_equal:  # The kernel counts the codes that are less than the key's.
            num_lower += int(np.count_nonzero(codes == 0))
            codes = codes[codes > 0] - np.uint64(1)
        kernel = NumberRanges(codes, num_lower, self._bounds_at_null, self.order == "jvm", not self.ascending)
        return ORDERS[self.order].bind(kernel)

    @property
    def _bounds_at_null(self) -> int:
        """How many bounds a null key counts: no bound is below it, but the first may equal it."""
        return self.bounds.null_count if self.ties == "higher" else 0

    def _identity(self) -> tuple[Any, ...]:
        if "_encoded" not in vars(self):
            data, offsets = _encode(read_keys((self.bounds,)), self.order)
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
        shown = [repr(_as_key(bound)) for bound in self.bounds[:_BOUNDS_SHOWN]]
        if len(self.bounds) > _BOUNDS_SHOWN:
            shown.append(f"... {len(self.bounds) - _BOUNDS_SHOWN} more")
        ties = "" if self.ties == _ties_in_spark(self.ascending, self.order) else f", ties={self.ties!r}"
        return (
            f"RangePartitioner([{', '.join(shown)}], ascending={self.ascending}, order={self.order!r}{ties})"
        )


def _ties_in_spark(ascending: bool, order: str) -> Ties:
    """Spark SQL reverses the order itself, where the RDD API only counts the partitions from the other end."""
    return "higher" if order == "sql" and not ascending else "lower"


_QUICK_KINDS = {
    KINDS[name]: KINDS["bigint"] for name in ("tinyint", "smallint", "int", "uint8", "uint16", "uint32")
}


def _quick_kind(type_: pa.DataType) -> int:
    """Return the kind of the keys that compare with such bounds as they are."""
    kind = KINDS["timestamp"] if pa.types.is_timestamp(type_) else plain_kind(type_)
    return _QUICK_KINDS.get(kind, kind)


def _bytes_and_offsets(array: pa.Array) -> tuple[bytes, NDArray[np.int64]]:
    _, offsets, data = array.buffers()
    ends = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return data.to_pybytes()[ends[0] : ends[-1]], ends - ends[0]


def _encode(columns: list[Column], order: str) -> tuple[bytes, NDArray[np.int64]]:
    return _bytes_and_offsets(order_columns(columns, order, binary=True))


def _raw_bounds(bounds: pa.Array, order: str) -> tuple[bytes, NDArray[np.int64]] | None:
    """Return strings that keys can be compared with as they lie in memory, or None."""
    if plain_type(bounds.type) not in (pa.string(), pa.binary()) or not len(bounds):
        return None
    data, offsets = _bytes_and_offsets(bounds.cast(pa.large_binary()))
    # UTF-8 and UTF-16 order differ only between two code points from U+E000 on, whose first byte is 0xEE or more.
    is_utf16 = order == "jvm" and plain_type(bounds.type) == pa.string()
    return None if is_utf16 and np.frombuffer(data, np.uint8).max(initial=0) >= 0xEE else (data, offsets)


def _as_key(bound: pa.Scalar) -> Any:
    try:
        value = bound.as_py()
    except (OverflowError, ValueError):  # Past Python's calendar, or not UTF-8.
        return bound.type
    return tuple(value.values()) if isinstance(value, dict) else value
