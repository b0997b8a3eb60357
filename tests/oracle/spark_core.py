"""Asks Spark's JVM partitioner classes: hash, range and grid."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import pyarrow as pa

from tests.oracle.jvm import tokens
from tests.oracle.keys import COLUMNS, COUNTS, Case, Maker, as_one_column, counts_for, only

KINDS = "null bool int8 int16 int32 int64 uint8 uint16 uint32 float double decimal128 string uuid struct"


def ask_hashes(java, cases):
    questions = {}
    for name, case in only(cases, f"{KINDS} date32 timestamp").items():
        questions[f"java_hash_code/{name}"] = ("hash_code", case)
        questions |= {f"spark-rdd/{name}/{n}": ("hash", case, n) for n in counts_for(name)}
    for name, case in only(cases, f"{KINDS} timestamp").items():
        if "timestamp" in name:
            keys = tokens(as_one_column(case), "timestamp")
            questions[f"spark-rdd-java.sql/{name}/{COUNTS[-1]}"] = ("hash", keys, COUNTS[-1])
    for name, case in only(cases, KINDS).items():
        questions |= {f"python/{name}/{n}": ("python", case, n) for n in counts_for(name)}
    return java.ask("SparkCore", questions)


def ask_scala_2_12(java, cases):
    questions = {}
    for name, case in only(cases, f"{KINDS} date32 timestamp").items():
        if pa.types.is_struct(as_one_column(case).type) or name in ("int64", "string"):
            questions[f"java_hash_code-2.12/{name}"] = ("hash_code", case)
            questions[f"spark-rdd-2.12/{name}/200"] = ("hash", case, 200)
    return java.ask("SparkCore", questions)


@dataclass(frozen=True)
class Fit:
    """One run of RangePartitioner's constructor over input partitions of the given sizes."""

    columns: str | Case  # The names of generated columns, or the keys themselves.
    sizes: tuple
    n: int
    ascending: bool = True
    hint: int = 20
    rdds_between: int = 0  # RDDs made after the input, which change the sampling's seed.
    sort: bool = False

    @property
    def keys(self):
        if isinstance(self.columns, Case):
            return self.columns
        return _range_keys(self.columns, sum(self.sizes), self.sort)

    @property
    def row_ranges(self):
        return list(pairwise(accumulate(self.sizes, initial=0)))


LOOKUP_ROWS = 400
RANGE_COLUMNS = [
    *["bool", "int8", "int16", "int32", "int64", "uint32", "float32", "float64", "string", "equal_lengths"],
    *["decimal_18_2", "decimal_38_18", "date", "timestamp", "int8 string", "bool float64 int64"],
]
FITS = {
    # Spark scans up to 128 bounds and searches more. With a partition for each row, every edge value is a bound.
    **{
        f"{columns.replace(' ', '+')}-{n}": Fit(columns, (LOOKUP_ROWS,), n, ascending)
        for columns in RANGE_COLUMNS
        for n, ascending in [(8, len(columns) % 2 == 0), (LOOKUP_ROWS, len(columns) % 2 == 1)]
    },
    **{
        f"{columns}-{n}": Fit(columns, (300, 300), n)
        for columns in ("int64", "string")
        for n in (2, 129, 130)
    },
    "int64-2500": Fit("int64", (3000, 3000), 2500),
    "string-1500": Fit("string", (4000,), 1500, ascending=False),
    "reservoirs": Fit("int64", (2500,) * 4, 4),
    "reservoirs-sorted": Fit("int32", (2500,) * 4, 12, sort=True),
    "reservoirs-uneven": Fit("float64", (1001, 1777, 0, 13, 2999, 700, 1), 9, ascending=False),
    "reservoirs-strings": Fit("string", (1500, 900, 1600), 7, hint=3),
    "reservoirs-tuples": Fit("int8 string", (1300, 700), 5, rdds_between=3),
    "reservoirs-dates": Fit("date", (1300, 700), 6, hint=1),
    "hot-keys": Fit("int8", (2000, 2000), 100, hint=2),
    "skewed": Fit("int64", (50, 9000, 0, 300, 250, 400), 10),
    "skewed-twice": Fit("int64", (10, 4900, 30, 20, 0, 4980, 20, 20, 20), 16, rdds_between=1),
    "skewed-strings": Fit("string", (3800, 50, 50, 50, 50), 6, ascending=False),
    "skewed-sorted": Fit("int32", (100, 100, 100, 9600, 100), 25, sort=True),
    "skewed-row-by-row": Fit("int64", (20, 20, 20, 340), 10),  # Over 40% of the rows: one draw for each.
    "skewed-at-40-percent": Fit("int64", (20, 20, 20, 440), 10),
    "skewed-all-rows": Fit("int64", (2, 3, 190, 1, 4), 10),
    "few-rows": Fit("int64", (2, 1), 10),
    "one-row": Fit("string", (0, 1), 3),
    "no-rows": Fit("int64", (0, 0), 5),
    "one-partition": Fit("int64", (100, 100), 1),
    "late-rdd": Fit(
        "int64", (2500,) * 4, 8, rdds_between=40_000
    ),  # The id overflows when shifted into the seed.
    "late-rdd-skewed": Fit("int64", (9700, 100, 100, 100), 8),
}


@cache
def _range_keys(columns, rows, sort):
    maker = Maker(rows, columns, null_share=0)
    made = [COLUMNS[name](maker) for name in columns.split()]
    return Case(tuple(column.sort() if sort else column for column in made))


def ask_ranges(java, fits):
    """Return, for each fit, both RDD ids, the number of bounds, a row for each bound, and the first rows' ids."""
    questions = {}
    for name, fit in fits.items():
        keys = tokens(as_one_column(fit.keys))
        parts = [keys[start:stop] for start, stop in fit.row_ranges]
        questions[name] = ("range", parts, fit.n, fit.ascending, fit.hint, fit.rdds_between, LOOKUP_ROWS)
    return java.ask("SparkCore", questions)


LARGEST = 2**31 - 1
GRIDS = [
    *[("grid", 10, 7, 3, 2), ("grid", 1, 1, 1, 1), ("grid", 5, 9, 100, 100), ("grid", 1024, 4096, 64, 128)],
    *[("grid", 46340, 46341, 1, 1), ("grid", LARGEST, LARGEST, 65537, 999_983), ("grid", LARGEST, 1, 1, 1)],
    *[("grid", LARGEST, LARGEST, LARGEST, LARGEST - 1), ("grid", 100_000, 100_000, 7143, 7143)],
    *[("suggest", 147, 147, 9604), ("suggest", 5, 5, 4), ("suggest", 100, 1, 9), ("suggest", 1000, 999, 200)],
    *[
        ("suggest", 3, 3, 1000),
        ("suggest", 7, 9, 1),
        ("suggest", LARGEST, LARGEST, 7),
        ("suggest", 45, 75, 36),
    ],
]


def grid_cells(rows, cols):
    """Return the corners of a grid and random cells."""
    maker = Maker(60, f"{rows} {cols}")
    cells = [(i, j) for i in (0, rows - 1) for j in (0, cols - 1)]
    cells += [(maker.below(rows), maker.below(cols)) for _ in range(maker.rows)]
    return Case(tuple(pa.array(side, pa.int32()) for side in zip(*cells, strict=True)))


PASSED_IDS = Case((pa.array([0, 199, None, 7, 128], pa.int32()),))


def ask_grids(java):
    """Return, for each grid, its number of partitions and then each cell's."""
    questions = {str(grid): (grid[0], grid_cells(*grid[1:3]), *grid[1:]) for grid in GRIDS}
    return java.ask("SparkCore", questions | {"passthrough": ("passthrough", PASSED_IDS, 200)})
