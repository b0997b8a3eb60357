"""A random filter finds the same rows in a table as it finds in the host's own memory."""

import operator
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import polars as pl
import pyarrow as pa
import pytest

import fastpart as fp
from tests.buckets.table_kinds import Tables

NAN, NOON = float("nan"), datetime(2024, 3, 31, 12)
MOMENTS = [NOON + timedelta(hours=hours) for hours in (-13, 0, 2)] + [NOON + timedelta(microseconds=1)]
COLUMNS = {
    "big": (pa.int64(), [-1, 0, 1, 2, 7, 2**53, 2**53 + 1]),
    "small": (pa.int32(), [-1, 0, 1, 2, 2**31 - 1]),
    "text": (pa.string(), ["1", "01", "a", "A", "é"]),
    "real": (pa.float64(), [NAN, -0.0, 0.0, 1.0, 1.5, float("inf")]),
    "price": (pa.decimal128(9, 2), [Decimal(text) for text in ("0.00", "1.00", "1.50", "1.51")]),
    "day": (pa.date32(), [date(2024, 3, 30), date(2024, 3, 31), date(2024, 4, 1)]),
    "moment": (pa.timestamp("us", "UTC"), [moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    "flag": (pa.bool_(), [False, True]),
}
NUMBERS = [1, 2**40, 1.0, 1.5, float(2**53), Decimal("1.505"), Decimal("1.5"), NAN]
TIMES = [date(2024, 3, 31), NOON, (NOON + timedelta(hours=2)).replace(tzinfo=ZoneInfo("Europe/Oslo"))]
OTHER_LITERALS = {"text": [1, ""], "day": TIMES, "moment": TIMES, "flag": [1]}
COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
CASTS = {"tinyint": pl.Int8, "bigint": pl.Int64, "double": pl.Float64, "varchar": pl.String, "date": pl.Date}
# Each is a kind of table, its key and its partition column.
LAYOUTS = [
    ("spark-sql", "big", "day"),
    ("spark-sql", ["small", "text"], "flag"),
    ("spark-sql", "price", "small"),
    ("hive-v1", "real", "text"),
    ("hive-v2", "text", "big"),
    ("iceberg", "moment", "small"),
]


def as_sql(value):
    if value is None:
        return "NULL"
    types = {float: "double", str: "varchar", date: "date"}
    types[datetime] = "timestamptz" if getattr(value, "tzinfo", None) else "timestamp"
    return f"'{value}'::{types[type(value)]}" if type(value) in types else f"({value})"


def make_filter(rng, favourites, depth=2):
    """Return a filter as SQL, and a function that makes one of the same form for Polars."""
    if depth and rng.random() < 0.55:
        (left_sql, left), (right_sql, right) = (make_filter(rng, favourites, depth - 1) for _ in range(2))
        return rng.choice(
            [
                (f"({left_sql} AND {right_sql})", lambda: left() & right()),
                (f"({left_sql} OR {right_sql})", lambda: left() | right()),
                (f"(NOT {left_sql})", lambda: ~left()),
            ]
        )
    name = rng.choice(favourites * 4 + list(COLUMNS))
    literals = OTHER_LITERALS.get(name, NUMBERS) if rng.random() < 0.25 else [*COLUMNS[name][1], None]
    first, second = rng.choices(literals, k=2)
    sql, column = name, pl.col(name)
    if rng.random() < 0.15:
        target = rng.choice(list(CASTS))
        sql, column = f"try_cast({name} AS {target})", column.cast(CASTS[target], strict=False)
    sign, closed = rng.choice(list(COMPARISONS)), rng.choice(["both", "left", "right", "none"])
    nulls_equal, a, b = rng.random() < 0.5, as_sql(first), as_sql(second)
    return rng.choice(
        [
            (f"{sql} = {a}", lambda: column == pl.lit(first)),
            (f"{sql} {sign} {a}", lambda: COMPARISONS[sign](column, pl.lit(first))),
            (f"{a} {sign} {sql}", lambda: COMPARISONS[sign](pl.lit(first), column)),
            (f"{sql} IN ({a}, {b})", lambda: column.is_in([first, second], nulls_equal=nulls_equal)),
            (f"{sql} BETWEEN {a} AND {b}", lambda: column.is_between(pl.lit(first), pl.lit(second), closed)),
            (f"{sql} IS NOT DISTINCT FROM {a}", lambda: column.eq_missing(pl.lit(first))),
            (f"{sql} IS NULL", column.is_null),
        ]
    )


def make_table(rng, kind, key, partition_by):
    """Return an open table, its rows, and the columns that can skip its files."""
    columns = {
        name: pa.array(rng.choices([*values, None], k=80), type) for name, (type, values) in COLUMNS.items()
    }
    rows = pa.table({"row": range(80), **columns})
    table = fp.open_table(Tables(kind).create(rows, key, count=3, partition_by=partition_by))
    return table, rows, [*([key] if isinstance(key, str) else key), partition_by]


@pytest.mark.filterwarnings("ignore:Comparisons with None")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_polars_finds_the_rows_that_it_finds_in_memory(layout, num_filters=40):
    rng = random.Random(str(layout))
    table, rows, favourites = make_table(rng, *layout)
    ours, in_memory, num_compared = table.to_polars(), pl.DataFrame(rows).lazy(), 0
    for _ in range(num_filters):
        _, make_predicate = make_filter(rng, favourites)
        try:
            predicate = make_predicate()
            expected = in_memory.filter(predicate).collect()["row"].to_list()
        except (pl.exceptions.PolarsError, TypeError):  # Polars does not compare these types.
            continue
        assert sorted(ours.filter(predicate).select("row").collect()["row"]) == expected, str(predicate)
        num_compared += 1
    assert num_compared > num_filters / 2


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_duckdb_finds_the_rows_that_it_finds_in_memory(layout, num_filters=30):
    rng = random.Random(str(layout))
    table, rows, favourites = make_table(rng, *layout)
    connection, num_compared = duckdb.connect(), 0
    connection.register("ours", table.to_arrow_dataset()).register("arrow_rows", rows)
    connection.execute("SET TimeZone = 'America/Lima'; CREATE TABLE in_memory AS FROM arrow_rows")
    for _ in range(num_filters):
        sql, _ = make_filter(rng, favourites)
        try:
            expected = connection.execute(f"SELECT row FROM in_memory WHERE {sql} ORDER BY row").fetchall()
        except (duckdb.BinderException, duckdb.ConversionException):  # DuckDB does not compare these types.
            continue
        assert connection.execute(f"SELECT row FROM ours WHERE {sql} ORDER BY row").fetchall() == expected, (
            sql
        )
        num_compared += 1
    assert num_compared > num_filters / 2
