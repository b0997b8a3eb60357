"""What `skew` found, as values, text and JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastpart._sizes import format_count, format_size
from fastpart.io.storage.location import PathLike
from fastpart.keys.names import Names
from fastpart.partitioners import Partitioner
from fastpart.skewness.counting import measure_imbalance
from fastpart.skewness.salted_join import SaltedJoin

Cause = Literal["hot key", "too few keys", "collisions"]

EVEN = 1.25  # The imbalance up to which a spread counts as even.
_BAR_WIDTH = _KEY_WIDTH = 40  # In characters.
_ALL_SHOWN = 24  # Up to this many partitions, the text has a line for each.
_FULLEST_SHOWN = 5  # With more partitions, it has lines for this many.
_KEYS_SHOWN = 10  # The most hot keys in the text.
# The edges of the histogram of partitions, as multiples of the mean.
_SIZE_CLASSES = [0, 0.5, 0.8, EVEN, 2, 5, math.inf]


@dataclass(frozen=True)
class HotKey:
    """A key with so many rows that it overfills its partition.

    Attributes:
        key: The key's value. Null is None, and a key of several columns is a tuple.
        rows: The number of rows that have this key.
        share: Those rows as a share of all rows, from 0 to 1.
        partition: The partition that the key goes to, or -1 if it has no fixed partition.
    """

    key: Any
    rows: int
    share: float
    partition: int

    @property
    def label(self) -> str:
        """The key on one short line. Text is quoted, so that 'null' is not null."""
        parts = self.key if isinstance(self.key, tuple) else (self.key,)
        text = ", ".join(map(_format_key_part, parts))
        return text if len(text) <= _KEY_WIDTH else text[: _KEY_WIDTH - 3] + "..."


@dataclass(frozen=True, eq=False)
class Advice:
    """A change that would spread the rows more evenly: another partition count, a salt, or leaving out null keys.

    A salt is one more key column, an int that is spread evenly over ``0..salt - 1``.

    Attributes:
        sizes: The predicted number of rows in each partition after the change.
        salt: The number of salt values, or None if the advice is not to salt.
        salt_all_keys: Whether every key is salted. If not, only the hot keys are, and the others get the salt 0.
        without_nulls: Whether the advice is to keep the rows with a null key out of the shuffle.
    """

    sizes: NDArray[np.int64] = field(repr=False)
    salt: int | None = None
    salt_all_keys: bool = False
    without_nulls: bool = False
    _join: SaltedJoin | None = field(default=None, repr=False, kw_only=True)

    @property
    def num_partitions(self) -> int:
        """The number of partitions to use."""
        return len(self.sizes)

    @property
    def imbalance(self) -> float:
        """The predicted rows of the largest partition, divided by the mean."""
        return measure_imbalance(self.sizes)

    def spark_sql(
        self, facts: str | Sequence[str], names: str | Sequence[str], *, on: Names | None = None
    ) -> str:
        """Return a salted inner join of the skewed table with another table, as SQL for Spark 4.0 or later.

        The query gives the same columns and rows as ``SELECT * FROM facts JOIN names USING (key)``. Each frequent key
        gets its own number of salt values, which may be more than `salt`. They are chosen so that no partition has
        over twice the mean when ``spark.sql.shuffle.partitions`` is `num_partitions`. If the join needs no salt for
        that, the plain join is returned.

        Args:
            facts: The name of the table that was measured. Dots separate a catalog, a database and a table. A list
                gives those parts as they are, for a name that holds a dot.
            names: The name of the table to join it with, in the same form. Its rows of a frequent key are copied
                once for each salt value.
            on: The names of the key columns in Spark, if they differ from those in the report.

        Returns:
            One SELECT statement, with all names quoted.

        Raises:
            ValueError: A name is empty or holds ``${``, ``on`` has the wrong length, or `skew` did not make this advice.
            TypeError: Spark SQL has no literal for the key's type.

        >>> rows = pa.table({"user": [7] * 900 + list(range(100, 200))})
        >>> print(fp.skew(rows, 4, by="user").advice.spark_sql("clicks", "users"))
        SELECT l.data.`user`, ...
        """
        if self._join is None:
            raise ValueError("only the advice in a report from skew() knows the keys to salt")
        return self._join.to_spark_sql(facts, names, on)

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


@dataclass(frozen=True)
class BucketAdvice:
    """The bucket count that `skew` recommends for a ``target_size``. Sizes are estimates, in bytes of Parquet.

    Attributes:
        num_buckets: The recommended number of buckets.
        target_size: The size that a bucket should not exceed.
        stored_size: The size of the whole table.
        largest_size: The size of its largest bucket.
        oversized_keys: The keys whose rows alone exceed the target, most frequent first. No count can split them.
    """

    num_buckets: int
    target_size: int
    stored_size: int
    largest_size: int
    oversized_keys: list[HotKey]

    def __str__(self) -> str:
        target = format_size(self.target_size)
        lines = [
            f"Recommended: {format_count(self.num_buckets, 'bucket')} for a target of {target}.",
            f"As Parquet the table takes about {format_size(self.stored_size)}, "
            f"and its largest bucket {format_size(self.largest_size)}.",
        ]
        if self.oversized_keys:
            first, *others = self.oversized_keys
            more = f" and of {format_count(len(others), 'other key')}" if others else ""
            lines.append(
                f"No count can meet the target, because a key's rows all go to one bucket. "
                f"Those of the hot key {first.label}{more} exceed it alone."
            )
        elif self.largest_size > self.target_size:
            lines.append("The largest bucket is over the target, but more buckets would help little.")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False, repr=False)
class SkewReport:
    """How one partitioner spreads some rows. Printing it shows a histogram, the hot keys and the advice.

    Attributes:
        by: The names of the key columns.
        sizes: The number of rows in each partition.
        bytes: The size of each partition as uncompressed Arrow data.
        unplaced: The number of rows with no fixed partition (id -1). They are not in ``sizes``.
        distinct_keys: The number of distinct keys.
        is_exact: Whether keys were counted exactly. If not, ``distinct_keys`` is an estimate, and a hot key may have
            slightly more rows than is reported.
        hot_keys: The hot keys, most frequent first, and at most 1,000.
        cause: "hot key", "too few keys" or "collisions", or None if the spread is even.
        advice: A change that would help, or None if none is needed or none that was tried helps.
        partitioner: The partitioner that this report is about.
        moved: The share of all rows, from 0 to 1, that the first partitioner of the call puts in another partition.
            A row that neither of the two places has not moved, and a row that only one places has.
        buckets: The recommended bucket count, or None if no ``target_size`` was given.
    """

    by: tuple[str, ...]
    sizes: NDArray[np.int64]
    bytes: NDArray[np.int64]
    unplaced: int
    distinct_keys: int
    is_exact: bool
    hot_keys: list[HotKey]
    cause: Cause | None
    advice: Advice | None
    partitioner: Partitioner
    moved: float
    buckets: BucketAdvice | None

    @property
    def num_rows(self) -> int:
        """The number of rows that were read, including unplaced ones."""
        return int(self.sizes.sum()) + self.unplaced

    @property
    def empty_partitions(self) -> int:
        """The number of partitions that have no rows."""
        return len(self.sizes) - int(np.count_nonzero(self.sizes))

    @property
    def imbalance(self) -> float:
        """The rows of the largest partition, divided by the mean. Up to 1.25 counts as even."""
        return measure_imbalance(self.sizes)

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw the rows and bytes in each partition.

        Args:
            path: A file to save the drawing in. Its extension, such as .png, .svg or .pdf, gives the format.

        Returns:
            The matplotlib figure.

        Raises:
            ImportError: The ``plot`` extra is not installed.
        """
        from fastpart.skewness.plot import plot_skew

        return plot_skew(self, path)

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to values that strict JSON can hold.

        Returns:
            What ``fastpart skew --json`` prints. The partitioner is given by its repr, binary keys as hex digits, and
            other keys that JSON lacks as text.
        """
        buckets = None
        if self.buckets is not None:
            buckets = vars(self.buckets) | {"oversized_keys": _to_json_keys(self.buckets.oversized_keys)}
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
            "partitioner": repr(self.partitioner),
            "num_partitions": len(self.sizes),
            "num_rows": self.num_rows,
            "unplaced": self.unplaced,
            "distinct_keys": self.distinct_keys,
            "is_exact": self.is_exact,
            "empty_partitions": self.empty_partitions,
            "imbalance": self.imbalance,
            "moved": self.moved,
            "cause": self.cause,
            "hot_keys": _to_json_keys(self.hot_keys),
            "advice": advice,
            "buckets": buckets,
            "sizes": self.sizes.tolist(),
            "bytes": self.bytes.tolist(),
        }

    def __repr__(self) -> str:
        return self.to_text()

    def to_text(self, block: str = "█") -> str:
        """Format the report for a terminal.

        Args:
            block: The character that the bars are made of.

        Returns:
            The text, with no newline at its end.
        """
        about = "" if self.is_exact else "about "
        summary = [
            f"{self.num_rows:,} rows, {format_size(int(self.bytes.sum()))}, {about}{self.distinct_keys:,} distinct keys, "
            f"{len(self.sizes):,} partitions ({self.empty_partitions:,} empty)",
            f"Imbalance {self.imbalance:.2f}: the largest partition has {self.sizes.max():,} rows, "
            f"the mean {self.sizes.mean():,.1f}",
        ]
        if self.unplaced:
            summary.append(f"{self.unplaced:,} rows have no fixed partition")
        recommendation = [str(self.buckets)] if self.buckets else []
        if not self.sizes.any():
            return "\n".join(summary + recommendation)
        sections = [
            summary,
            self._format_partitions(block),
            self._format_size_classes(block),
            self._format_hot_keys(),
            self._format_verdict(),
            recommendation,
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


def format_comparison(reports: list[SkewReport], schemes: list[str]) -> str:
    """Return a table with a line for each of several reports on the same rows, and then any recommended counts."""
    rows = [
        {
            "scheme": scheme,
            "partitions": f"{len(report.sizes):,}",
            "empty": f"{report.empty_partitions:,}",
            "largest": f"{report.sizes.max():,}",
            "imbalance": f"{report.imbalance:.2f}",
            "moved": f"{report.moved:.1%}",
            "unplaced": f"{report.unplaced:,}",
            "cause": report.cause or "even",
        }
        for report, scheme in zip(reports, schemes, strict=True)
    ]
    header = [name for name in rows[0] if name != "unplaced" or any(report.unplaced for report in reports)]
    lines = _format_table(header, [[row[name] for name in header] for row in rows])
    for scheme, report in dict(zip(schemes, reports, strict=True)).items():
        if report.buckets:
            lines += ["", f"Scheme {scheme}", str(report.buckets)]
    return "\n".join(lines)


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


def _to_json_keys(hot_keys: list[HotKey]) -> list[dict[str, Any]]:
    return [vars(hot) | {"key": _to_json_value(hot.key)} for hot in hot_keys]


def _to_json_value(key: Any) -> Any:
    if isinstance(key, tuple | list):
        return list(map(_to_json_value, key))
    if isinstance(key, dict):
        return {name: _to_json_value(value) for name, value in key.items()}
    if key is None or isinstance(key, int | str) or (isinstance(key, float) and math.isfinite(key)):
        return key
    return key.hex() if isinstance(key, bytes) else str(key)
