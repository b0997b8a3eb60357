"""Writes a salted inner join as Spark SQL, with enough salt values for each frequent key to even out the shuffle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart._arrow.batches import cast_rows
from fastpart.keys import logical_type
from fastpart.keys.casts import cast_exactly
from fastpart.keys.names import Names, as_names
from fastpart.layouts.folder.ddl import TableName, split_table_name
from fastpart.layouts.folder.sql_text import format_spark_literal, quote_spark_name
from fastpart.partitioners import SqlHashPartitioner
from fastpart.skewness.counting import MAX_SALTED_KEYS, count_ids, divide_evenly, measure_imbalance
from fastpart.skewness.frequent import FrequentKeys

# The join promises at most twice the mean. The margin is for rare keys, and for keys that the other table lacks.
_TARGET_IMBALANCE = 1.5
_MAX_LISTED_KEYS = 1000  # The most keys that the SQL names. All others share one number of salt values.
_KEYS_PER_LINE = 8

# A salt that is a hash of the row is used if chance moves a partition's size by at most this share of the mean.
_MAX_DEVIATION = 0.1

# A salt from rand() would differ in a retried task, which loses or repeats rows. A hash of the row never differs.
# It is taken of the row's text, because Spark cannot hash a map.
_SALT_BY_HASH = """\
  SELECT data, IF(salts > 1, CAST(pmod(xxhash64(CAST(data AS STRING)), salts) AS INT), 0) AS salt
  FROM (
    SELECT data, {salts} AS salts
    FROM (SELECT struct(*) AS data FROM {skewed})
  )"""

# A hash cannot separate identical rows. So here each task sorts its rows and gives out the salts in round-robin order,
# as Spark's own repartition(n) does.
_SALT_BY_ROUND_ROBIN = """\
  SELECT data, CAST(pmod(monotonically_increasing_id() + hash(spark_partition_id()), salts) AS INT) AS salt
  FROM (
    SELECT data, {salts} AS salts
    FROM (SELECT struct(*) AS data FROM {skewed})
    -- The sort gives a retried task the same salts, in whatever order its rows arrive.
    SORT BY {sort_keys}, IF(salts > 1, xxhash64(CAST(data AS STRING)), 0)
  )"""

# Each table's columns travel in one struct, so that no name of the user's can collide with a helper column.
_SALTED_JOIN = """\
SELECT {keys}, l.data.* EXCEPT ({names}), r.data.* EXCEPT ({names})
FROM (
{salted_rows}
) AS l
JOIN (
  SELECT data, explode(sequence(0, salts - 1)) AS salt
  FROM (
    SELECT data, {salts} AS salts
    FROM (SELECT struct(*) AS data FROM {other})
  )
) AS r
ON {condition} AND l.salt = r.salt"""


class _Salts(NamedTuple):
    """How many salt values each key gets. One value means no salt."""

    listed: list[int]  # For the most frequent keys, in order.
    default: int  # For all other keys.


@dataclass(frozen=True)
class SaltedJoin:
    """What is known of the skewed side of a join.

    Attributes:
        frequent: Its frequent keys.
        num_rows: Its rows, including those of keys that ``frequent`` has dropped.
        partition_counts: The values of ``spark.sql.shuffle.partitions`` under which the join should be even.
        match_chance: The chance that two random draws from its rows give identical rows.
    """

    frequent: FrequentKeys
    num_rows: int
    partition_counts: Sequence[int]
    match_chance: float

    def to_spark_sql(self, skewed: TableName, other: TableName, on: Names | None) -> str:
        columns = self.frequent.keys.schema.names
        names = [quote_spark_name(name) for name in (columns if on is None else as_names(on))]
        if len(names) != len(columns):
            raise ValueError(f"on must give one name for each key column {columns}, got {on!r}")
        skewed, other = (".".join(map(quote_spark_name, split_table_name(name))) for name in (skewed, other))
        keys, counts = self._list_joinable_keys()
        salts = self._choose_salts(keys, counts)
        if not salts.listed and salts.default == 1:
            return f"SELECT * FROM {skewed} JOIN {other} USING ({', '.join(names)})"
        salt_counts = _format_salts(names, keys, salts)
        deviation = math.sqrt(self.match_chance * max(self.partition_counts))
        template = _SALT_BY_HASH if deviation <= _MAX_DEVIATION else _SALT_BY_ROUND_ROBIN
        salted_rows = template.format(
            skewed=skewed, salts=salt_counts, sort_keys=", ".join(f"data.{name}" for name in names)
        )
        return _SALTED_JOIN.format(
            salted_rows=salted_rows,
            other=other,
            names=", ".join(names),
            keys=", ".join(f"l.data.{name}" for name in names),
            salts=salt_counts,
            condition=" AND ".join(f"l.data.{name} = r.data.{name}" for name in names),
        )

    def _list_joinable_keys(self) -> tuple[pa.Table, NDArray[np.int64]]:
        """Return the keys without a null, in Spark's types and most frequent first, and the rows of each."""
        keys, counts = self.frequent.keys, self.frequent.counts
        order = np.argsort(-counts, kind="stable")
        order = order[~self.frequent.find_keys_with_nulls()[order]]
        schema = pa.schema((column.name, logical_type(column.type)) for column in keys.schema)
        return cast_rows(keys.take(order), schema, cast_exactly), counts[order]

    def _choose_salts(self, keys: pa.Table, counts: NDArray[np.int64]) -> _Salts:
        """Cut the keys into ever smaller groups of rows until Spark's hash spreads those evenly enough."""
        best = _Salts([], 1)
        if not len(counts):
            return best
        lowest = self._predict_imbalance(keys, counts, np.ones_like(counts), is_salted=False)
        group_rows = int(counts[0])
        while lowest > _TARGET_IMBALANCE and group_rows > 1:
            group_rows = (group_rows + 1) // 2
            salts = -(-counts // group_rows)
            default = int(salts[_MAX_LISTED_KEYS]) if len(salts) > _MAX_LISTED_KEYS else 1
            salts = np.maximum(salts, default)
            if salts.sum() > MAX_SALTED_KEYS:
                break
            imbalance = self._predict_imbalance(keys, counts, salts, is_salted=True)
            if imbalance < lowest:
                best, lowest = _Salts(salts[salts > default].tolist(), default), imbalance
        return best

    def _predict_imbalance(
        self, keys: pa.Table, counts: NDArray[np.int64], salts: NDArray[np.int64], *, is_salted: bool
    ) -> float:
        """Return the worst imbalance under any of the partition counts. Rare keys are taken to spread evenly."""
        positions = np.repeat(np.arange(len(counts)), salts)
        values = (np.arange(len(positions)) - (salts.cumsum() - salts)[positions]).astype(np.int32)
        columns = [*keys.take(positions).columns, values] if is_salted else keys.columns
        rows = divide_evenly(counts[positions], salts[positions], values)
        rare_rows = self.num_rows - int(self.frequent.counts.sum())
        return max(
            measure_imbalance(
                count_ids(SqlHashPartitioner(n).assign(*columns), n, rows)
                + divide_evenly(rare_rows, n, np.arange(n))
            )
            for n in self.partition_counts
        )


def _format_salts(names: list[str], keys: pa.Table, salts: _Salts) -> str:
    """Return the expression for a row's number of salt values.

    It compares with ``=`` as the join does. ``IN`` has other rules for unlike types, so the two sides could disagree.
    """
    if not salts.listed:
        return str(salts.default)
    tests_by_count: dict[int, list[str]] = {}
    for row, count in enumerate(salts.listed):
        comparisons = (
            f"data.{name} = {format_spark_literal(column[row])}"
            for name, column in zip(names, keys.columns, strict=True)
        )
        tests_by_count.setdefault(count, []).append(" AND ".join(comparisons))
    lines = ["CASE"]
    for count, tests in tests_by_count.items():
        for start in range(0, len(tests), _KEYS_PER_LINE):
            lines.append(f"      WHEN {' OR '.join(tests[start : start + _KEYS_PER_LINE])} THEN {count}")
    return "\n".join([*lines, f"      ELSE {salts.default}", "    END"])
