"""What `skew` found, as records that convert to JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastpart.io.storage.location import PathLike
from fastpart.keys.names import Names
from fastpart.partitioners import Partitioner
from fastpart.skewness import text
from fastpart.skewness.counting import measure_imbalance
from fastpart.skewness.salted_join import SaltedJoin

Cause = Literal["hot key", "too few keys", "collisions"]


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
        return text.format_key(self.key)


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
        return text.format_advice(self)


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
        return text.format_bucket_advice(self)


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
        return text.format_report(self, block)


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
