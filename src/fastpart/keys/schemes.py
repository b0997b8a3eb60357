"""Joins a kernel to the key types that its system has, and turns the kernel's refusals into error messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._kernels.keys.columns import Column
from fastpart._kernels.rules.driver import Rule
from fastpart.errors import KernelRefusalError, RefusedKeyError, describe_column
from fastpart.keys.columns import label_of, unequal_lengths
from fastpart.keys.types import kind_mask, kind_names

SIGNED = "tinyint, smallint, int, bigint"
INTEGERS = f"{SIGNED}, uint8, uint16, uint32, uint64"
SPARK_SQL = (
    f"boolean, {INTEGERS}, float, double, decimal, string, binary, date, timestamp, time, duration, interval, "
    "array, struct"
)
UNPLACED_ADVICE = "drop the nulls, or build the partitioner with unplaced=-1 to give them the id -1"

# The default advice for each refused kind of key and each refused value. A scheme may override any of these.
_ADVICE = {
    "wide decimal": "Python's decimals and huge integers, and Arrow's of over 38 digits, need their type in the other "
    "system, such as types='decimal(10,2)'",
    "other duration": "Spark reads such a duration from Parquet as its raw count, types='bigint', and from a frame "
    "as types='interval day to second'; say which",
    "uuid": "say how it is stored there, with types='string' or 'binary'",
    "damaged": "its Arrow offsets or indices point outside their buffers",
    "lossy": "the value does not fit the type given for it without loss",
    "too fine": "it has a part finer than a microsecond; round it as the other system did",
    "too far": "it lies outside the range of dates and times that the other system holds",
    "part of day": "a date must be a whole number of days",
    "bad text": "it is not valid Unicode text",
    "null": "a null has no partition; drop or fill the nulls",
    "shape": "a key has at least one column",
}


class Scheme:
    """A system's name in messages, the kinds of key that it takes, and its own advice on refusals."""

    def __init__(self, title: str, kinds: str, advice: Mapping[str, str] | None = None) -> None:
        self.title, self.kinds, self.advice = title, kinds, {**_ADVICE, **(advice or {})}
        self._accepted = kind_mask(f"{kinds}, void")

    def bind(self, kernel: Rule) -> Rule:
        """Limit a kernel to this scheme's kinds, and return it."""
        kernel.accepted = self._accepted
        return kernel

    def apply(self, kernel: Rule, columns: list[Column], out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Run a kernel, and raise an error that a user can act on if it refuses the keys."""
        try:
            return kernel.apply(columns, out)
        except KernelRefusalError as refusal:
            raise self.explain(refusal, columns) from None

    def explain(self, refusal: KernelRefusalError, columns: list[Column]) -> Exception:
        """Return the error to raise in place of a kernel's refusal."""
        reason, position, row = refusal.args
        if reason == "shape":
            count = f" {len(columns)} key columns" if len(columns) != 1 else " this struct"
            return ValueError(f"{self.title} cannot take{count}: {self.advice['shape']}")
        if reason == "length":
            return unequal_lengths(columns, position)
        if reason != "type":
            return RefusedKeyError(label_of(columns, position), row, self.advice[reason])
        column = columns[position]
        refused_kinds = column.kinds & ~self._accepted
        kind = kind_names(refused_kinds or column.kinds)[-1]
        found_type = kind
        if kind == "wide decimal":
            found_type = "decimal, of unknown or too great a precision"
        elif isinstance(column.values, pa.Array | pa.ChunkedArray):
            found_type = str(column.values.type)
        elif isinstance(column.values, np.ndarray) and kind in ("unsupported", "other duration"):
            found_type = str(column.values.dtype)
        advice = self.advice.get(
            kind, f"convert it, or say with types= which of these it is there: {self.kinds}"
        )
        return TypeError(
            f"{describe_column(label_of(columns, position))} has type {found_type}, which {self.title} cannot take; {advice}"
        )
