"""What `skew` found, as values, text and JSON."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastpart._sizes import format_size
from fastpart.io.storage.location import PathLike

Cause = Literal["hot key", "too few keys", "collisions"]

EVEN = 1.25  # The imbalance up to which a spread counts as even.
_BAR_WIDTH = _KEY_WIDTH = 40  # In characters.
_ALL_SHOWN = 24  # Up to this many partitions, the text has a line for each.
_FULLEST_SHOWN = 5  # With more partitions, it has lines for this many.
_KEYS_SHOWN = 10  # The most hot keys in the text.
# The edges of the histogram of partitions, as multiples of the mean.
_SIZE_CLASSES = [0, 0.5, 0.8, EVEN, 2, 5, math.inf]


def _measure_imbalance(sizes: NDArray[np.int64]) -> float:
    return float(sizes.max() / sizes.mean()) if sizes.any() else 1.0


@dataclass(frozen=True)
class HotKey:
    key: Any  # A tuple for several columns, and None for null.
    rows: int
    share: float  # Of all rows.
    partition: int

    @property
    def label(self) -> str:
        """The key on one short line. Text is quoted, so that 'null' is not null."""
        parts = self.key if isinstance(self.key, tuple) else (self.key,)
        text = ", ".join(map(_format_key_part, parts))
        return text if len(text) <= _KEY_WIDTH else text[: _KEY_WIDTH - 3] + "..."


@dataclass(frozen=True, eq=False)
class Advice:
    """Another count, a salt, or leaving out the keys that hold a null; with the rows that each partition would then hold.

    The salt is one more key column, an int spread evenly over ``0..salt - 1``. Unless ``salt_all_keys``, it is
    so only for the hot keys, and 0 for the others.
    """

    sizes: NDArray[np.int64] = field(repr=False)
    salt: int | None = None
    salt_all_keys: bool = False
    without_nulls: bool = False

    @property
    def num_partitions(self) -> int:
        return len(self.sizes)

    @property
    def imbalance(self) -> float:
        return _measure_imbalance(self.sizes)

    def __str__(self) -> str:
        if self.without_nulls:
            change = "set the rows with a null key aside: a join matches none of them, and a group-by can take them apart"
        elif self.salt is None:
            change = f"use {self.num_partitions:,} partitions"
        elif self.salt_all_keys:
            change = f"salt by {self.salt:,}: add a key column that cycles through 0..{self.salt - 1}"
        else:
            change = (
                f"salt by {self.salt:,}: add a key column that cycles through 0..{self.salt - 1} "
                "for the hot keys, else 0"
            )
        return f"{change}.\nPredicted: imbalance {self.imbalance:.2f}, largest partition {self.sizes.max():,} rows"


@dataclass(frozen=True, eq=False, repr=False)
class SkewReport:
    """The spread of some rows. It prints as a histogram."""

    by: tuple[str, ...]
    sizes: NDArray[np.int64]  # Rows in each partition.
    bytes: NDArray[np.int64]  # Their size as Arrow data.
    unplaced: int  # Rows with the id -1, which no partition counts.
    distinct_keys: int
    is_exact: bool  # Else `distinct_keys` is an estimate, and a hot key may have slightly more rows.
    hot_keys: list[HotKey]
    cause: Cause | None  # None when the spread is even.
    advice: Advice | None

    @property
    def num_rows(self) -> int:
        return int(self.sizes.sum()) + self.unplaced

    @property
    def empty_partitions(self) -> int:
        return len(self.sizes) - int(np.count_nonzero(self.sizes))

    @property
    def imbalance(self) -> float:
        """The rows of the largest partition over the mean."""
        return _measure_imbalance(self.sizes)

    def plot(self, path: PathLike | None = None) -> Any:
        """Return a matplotlib figure of the rows and bytes in each partition, and save it if ``path`` is given."""
        from fastpart.skewness.plot import plot_skew

        return plot_skew(self, path)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as values that strict JSON can hold."""
        advice = None
        if self.advice is not None:
            advice = {
                "num_partitions": self.advice.num_partitions,
                "salt": self.advice.salt,
                "salt_all_keys": self.advice.salt_all_keys,
                "without_nulls": self.advice.without_nulls,
                "imbalance": self.advice.imbalance,
                "largest": int(self.advice.sizes.max()),
            }
        return {
            "by": list(self.by),
            "num_partitions": len(self.sizes),
            "num_rows": self.num_rows,
            "unplaced": self.unplaced,
            "distinct_keys": self.distinct_keys,
            "is_exact": self.is_exact,
            "empty_partitions": self.empty_partitions,
            "imbalance": self.imbalance,
            "cause": self.cause,
            "hot_keys": [{**vars(hot), "key": _to_json_value(hot.key)} for hot in self.hot_keys],
            "advice": advice,
            "sizes": self.sizes.tolist(),
            "bytes": self.bytes.tolist(),
        }

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, block: str = "█") -> str:
        """Return the report for a terminal, with bars made of ``block``."""
        about = "" if self.is_exact else "about "
        summary = [
            f"{self.num_rows:,} rows, {format_size(int(self.bytes.sum()))}, {about}{self.distinct_keys:,} distinct keys, "
            f"{len(self.sizes):,} partitions ({self.empty_partitions:,} empty)",
            f"Imbalance {self.imbalance:.2f}: the largest partition has {self.sizes.max():,} rows, "
            f"the mean {self.sizes.mean():,.1f}",
        ]
        if self.unplaced:
            summary.append(f"{self.unplaced:,} rows have no fixed partition")
        if not self.sizes.any():
            return "\n".join(summary)
        sections = [
            summary,
            self._format_partitions(block),
            self._format_size_classes(block),
            self._format_hot_keys(),
            self._format_verdict(),
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _format_partitions(self, block: str) -> list[str]:
        shows_all = len(self.sizes) <= _ALL_SHOWN
        shown = (
            range(len(self.sizes)) if shows_all else np.argsort(-self.sizes, kind="stable")[:_FULLEST_SHOWN]
        )
        rows = [
            [
                str(partition),
                f"{self.sizes[partition]:,}",
                format_size(int(self.bytes[partition])),
                _format_bar(self.sizes[partition], self.sizes.max(), block),
            ]
            for partition in shown
            if shows_all or self.sizes[partition]
        ]
        return _format_table(["partition" if shows_all else "fullest", "rows", "bytes", ""], rows)

    def _format_size_classes(self, block: str) -> list[str]:
        if len(self.sizes) <= _ALL_SHOWN:
            return []
        relative = self.sizes / self.sizes.mean()
        classes = {"empty": self.empty_partitions}
        for low, high in pairwise(_SIZE_CLASSES):
            name = f"over {low}" if high == math.inf else f"{low} to {high}"
            classes[name] = int(np.count_nonzero((low < relative) & (relative <= high)))
        rows = [
            [name, f"{count:,}", _format_bar(count, max(classes.values()), block)]
            for name, count in classes.items()
            if count
        ]
        return _format_table(["rows / mean", "partitions", ""], rows)

    def _format_hot_keys(self) -> list[str]:
        rows = [
            [str(hot.partition), f"{hot.rows:,}", f"{hot.share:.1%}", hot.label]
            for hot in self.hot_keys[:_KEYS_SHOWN]
        ]
        lines = _format_table(["partition", "rows", "share", "hot key"], rows) if rows else []
        more = len(self.hot_keys) - len(rows)
        return [*lines, f"and {more:,} more hot keys"] if more else lines

    def _format_verdict(self) -> list[str]:
        if self.cause is None:
            return ["The spread is even."]
        why = {
            "hot key": "a hot key. All rows of a key go to one partition, whatever the count",
            "too few keys": f"too few keys. {self.distinct_keys:,} cannot fill {len(self.sizes):,} partitions",
            "collisions": "collisions. No one key is to blame, but too many share a partition",
        }
        return [
            f"Cause: {why[self.cause]}.",
            f"Advice: {self.advice or 'no count or salt that was tried does better'}.",
        ]


def format_comparison(reports: list[SkewReport]) -> str:
    """Return a line for each of several reports on the same rows."""
    rows = [
        [
            f"{len(report.sizes):,}",
            f"{report.empty_partitions:,}",
            f"{report.sizes.max():,}",
            f"{report.imbalance:.2f}",
            report.cause or "even",
        ]
        for report in reports
    ]
    return "\n".join(_format_table(["partitions", "empty", "largest", "imbalance", "cause"], rows))


def _format_key_part(value: Any) -> str:
    if value is None:
        return "null"
    return repr(value) if isinstance(value, str | bytes) else str(value)


def _format_bar(value: int, largest: int, block: str) -> str:
    return block * math.ceil(_BAR_WIDTH * value / largest)


def _format_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Align all columns to the right but the last, which may be of any width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)][:-1]
    return ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in [header, *rows]]


def _to_json_value(key: Any) -> Any:
    if isinstance(key, tuple | list):
        return list(map(_to_json_value, key))
    if isinstance(key, dict):
        return {name: _to_json_value(value) for name, value in key.items()}
    if key is None or isinstance(key, int | str) or (isinstance(key, float) and math.isfinite(key)):
        return key
    return key.hex() if isinstance(key, bytes) else str(key)
