"""A column of every Arrow type, and a plain Python model of Spark SQL's order."""

import datetime as dt
import math
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def word(n):
    return f"é{n}" * (n % 13)


def every_type(rows, seed=0):
    """Return a table in which each column has nulls, if its type can."""
    numbers = np.random.default_rng(seed).integers(0, 100, rows).tolist()

    def column(make, kind=None):
        return pa.array([None if n % 7 == 0 else make(n) for n in numbers], kind)

    def words(n):
        return [word(n + at) if at != 1 else None for at in range(n % 4)]

    views, codes = column(word, pa.string_view()), pa.array([n % 2 for n in numbers], pa.int8())
    runs = pc.run_end_encode(column(lambda n: word(n // 50 + 1)))
    return pa.table(
        {
            "null": pa.nulls(rows),
            "bool": column(lambda n: n % 3 == 0),
            **{str(kind): column(int, kind) for kind in (pa.int8(), pa.uint16(), pa.float32(), pa.int64())},
            "half": column(np.float16, pa.float16()),
            "time": column(int, pa.timestamp("ns", "Europe/Paris"))
            .cast(pa.int64())
            .cast(pa.timestamp("s", "UTC")),
            "date": column(lambda n: dt.date(2000 + n, 1, 1)),
            "interval": column(lambda n: (n, n, n), pa.month_day_nano_interval()),
            "decimal": column(Decimal, pa.decimal128(20, 2)),
            "wide decimal": column(Decimal, pa.decimal256(60, 2)),
            "fixed": column(lambda n: b"%03d" % n, pa.binary(3)),
            "string": column(word),
            "large": column(lambda n: word(n).encode(), pa.large_binary()),
            "view": views,
            "dictionary": column(word).dictionary_encode(),
            "float dictionary": column(float).dictionary_encode(),
            "runs": runs,
            "uuid": column(lambda n: uuid.UUID(int=n).bytes, pa.uuid()),
            "list": column(words),
            "list of views": column(words, pa.large_list(pa.string_view())),
            "list of dictionary": column(words, pa.list_(pa.dictionary(pa.int32(), pa.string()))),
            "list view": column(words, pa.list_view(pa.string())),
            "list view of views": column(words, pa.large_list_view(pa.string_view())),
            "pair": column(lambda n: [word(n), None], pa.list_(pa.string_view(), 2)),
            "map": column(lambda n: [(word(n), n)], pa.map_(pa.string(), pa.int8())),
            "map of views": column(lambda n: [("k", word(n))], pa.map_(pa.string(), pa.string_view())),
            "struct": column(lambda n: {"a": n, "b": word(n)}),
            "struct of runs": pa.StructArray.from_arrays(
                [runs, views], ["r", "v"], mask=codes.cast(pa.bool_())
            ),
            "empty struct": column(lambda n: {}, pa.struct([])),
            "sparse": pa.UnionArray.from_sparse(codes, [column(int), views]),
            "dense": pa.UnionArray.from_dense(codes, pa.array(range(rows), pa.int32()), [column(int), views]),
        },
        metadata={"origin": "test"},
    )


def sql_rank(value):
    """Nulls first and NaN last; -0.0 equals 0.0 in Python too."""
    if isinstance(value, dict | list):
        return (1, [sql_rank(item) for item in (value.values() if isinstance(value, dict) else value)])
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return (0,) if value is None else (2,)
    return (1, value.encode() if isinstance(value, str) else value)


def sql_sorted(rows, sort_by):
    for name, direction in reversed(sort_by):
        rows = sorted(rows, key=lambda row: sql_rank(row[name]), reverse=direction == "descending")
    return rows
