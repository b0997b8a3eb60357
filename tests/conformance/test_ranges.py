"""RangePartitioner's lookups and sampling against Spark's class, and its SQL order against Spark SQL."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import fastpart as fp
from tests.conformance import forms
from tests.conformance.rules import assert_none, disagreement
from tests.oracle import spark_core, spark_sql
from tests.oracle.datasets import flights, lineitem
from tests.oracle.keys import LIVE_ROWS, RECORDED_ROWS, Case, cases, python_values
from tests.oracle.recorded import load
from tests.oracle.spark_core import FITS, Fit

SOURCES = ["recorded", pytest.param("live", marks=pytest.mark.live)]


def as_keys(case):
    """One column as it is; several as a table."""
    if len(case.columns) == 1:
        return case.columns[0]
    return pa.table(list(case.columns), names=[f"c{i}" for i in range(len(case.columns))])


@dataclass
class Fitted:
    """What Spark made of one fit."""

    fit: Fit
    rdd_id: int
    sketch_rdd_id: int
    bounds: Case
    ids: np.ndarray

    @classmethod
    def parse(cls, fit, answer):
        rdd_id, sketch_rdd_id, count, *rest = answer
        return cls(fit, rdd_id, sketch_rdd_id, fit.keys.take(rest[:count]), np.array(rest[count:], np.int32))

    @property
    def partitioner(self):
        return fp.RangePartitioner(as_keys(self.bounds), ascending=self.fit.ascending)

    def assert_sampled_alike(self):
        fit = self.fit
        sampled = fp.RangePartitioner.sample(
            [as_keys(fit.keys.take(range(*rows))) for rows in fit.row_ranges],
            fit.n,
            rdd_id=self.rdd_id,
            sketch_rdd_id=self.sketch_rdd_id if fit.rdds_between else None,
            hint=fit.hint,
            ascending=fit.ascending,
        )
        assert sampled.num_partitions == len(self.bounds) + 1
        # The text tells -0.0 from 0.0, and takes one NaN for another.
        expected = zip(*map(python_values, self.bounds.columns), strict=True)
        found = [bound if isinstance(bound, tuple) else (bound,) for bound in python_values(sampled.bounds)]
        assert list(map(repr, found)) == list(map(repr, expected))
        np.testing.assert_array_equal(sampled.assign(*fit.keys.take(range(len(self.ids))).columns), self.ids)


@pytest.fixture(scope="module", params=SOURCES)
def fitted(request):
    live = request.param == "live"
    answers = spark_core.ask_ranges(request.getfixturevalue("jvm"), FITS) if live else load("spark-ranges")
    return {name: Fitted.parse(FITS[name], answer) for name, answer in answers.items()}


def recorded(name):
    return Fitted.parse(FITS[name], load("spark-ranges")[name])


@pytest.mark.parametrize("name", FITS)
def test_sample_gives_sparks_bounds(fitted, name):
    fitted[name].assert_sampled_alike()


@pytest.mark.parametrize("name", FITS)
def test_lookup_among_sparks_bounds(fitted, name):
    spark = fitted[name]
    keys = spark.fit.keys.take(range(len(spark.ids)))
    np.testing.assert_array_equal(spark.partitioner.assign(*keys.columns), spark.ids)


@pytest.mark.live
def test_sample_and_lookup_on_real_data(jvm):
    fits = {}
    for table, names in [(flights().drop_null(), "tailnum"), (lineitem(0.01), "l_shipdate l_extendedprice")]:
        keys = Case(tuple(table[name][:30_000].combine_chunks() for name in names.split()))
        fits[names] = Fit(keys, (1000, 25_000, 2000, 1500, 500), 200, hint=10)
    for name, answer in spark_core.ask_ranges(jvm, fits).items():
        Fitted.parse(fits[name], answer).assert_sampled_alike()


@pytest.mark.parametrize("name", [name for name in FITS if name.endswith("-400")])
def test_lookup_in_every_physical_form(name):
    spark = recorded(name)
    partitioner, found = spark.partitioner, {}
    for label, form in forms.FORMS.items():
        if made := forms.in_form(spark.fit.keys, form, np.arange(len(spark.ids))):
            rows, columns, types = made
            found[label] = disagreement(partitioner.assign, columns, types, spark.ids[rows])
    stored = fp.Partitioner.from_json(partitioner.to_json())
    found["JSON"] = disagreement(stored.assign, spark.fit.keys.columns, None, spark.ids)
    assert_none(found)


@pytest.mark.parametrize("name", [name for name in FITS if name.endswith("-8")])
def test_lookup_of_one_key_among_bounds_in_a_list(name):
    spark = recorded(name)

    def values(case):
        columns = [python_values(column) for column in case.columns]
        return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

    types = [column.type for column in spark.bounds.columns]
    partitioner = fp.RangePartitioner(values(spark.bounds), ascending=spark.fit.ascending, types=types)
    assert [partitioner.get_partition(key) for key in values(spark.fit.keys)] == spark.ids.tolist()


@pytest.mark.parametrize("name", ["int64-129", "int64-2500", "string-1500", "int8+string-400"])
def test_long_lookups_on_threads(name, set_threads):
    set_threads(3)
    spark = recorded(name)
    rows = np.random.default_rng(0).integers(len(spark.ids), size=150_001)
    np.testing.assert_array_equal(
        spark.partitioner.assign(*spark.fit.keys.take(rows).columns), spark.ids[rows]
    )


NUMBERS = [
    "int8",
    "int32",
    "int64",
    "uint32",
    "uint64",
    "float32",
    "float64",
    "decimal_18_2",
    "decimal_38_18",
]


@pytest.mark.parametrize("order", ["jvm", "sql"])
@pytest.mark.parametrize("bounds_type", NUMBERS)
def test_keys_of_another_type_are_compared_exactly_or_refused(bounds_type, order):
    """Python compares ints, floats and decimals by their exact values."""

    def numbers(name):
        column = cases(RECORDED_ROWS)[name].columns[0].drop_null()
        return column.filter([key == key and key != 0 for key in column.to_pylist()])

    bounds = numbers(bounds_type).unique().sort()
    partitioner = fp.RangePartitioner(bounds, order=order)
    found = {}
    for name in NUMBERS:
        keys, limits = numbers(name), bounds.to_pylist()
        expected = [sum(bound < key for bound in limits) for key in keys.to_pylist()]
        found[name] = disagreement(partitioner.assign, [keys], None, expected)
        same_family = name.rstrip("0123456789") == bounds_type.rstrip("0123456789")
        if not same_family and (found[name] or "").startswith("refused"):
            found[name] = None
    assert_none(found)


@pytest.fixture(scope="module", params=SOURCES)
def sql_order(request):
    if request.param == "recorded":
        return cases(RECORDED_ROWS), load("spark-sql-order")
    return cases(LIVE_ROWS), spark_sql.ask_order(request.getfixturevalue("spark"), cases(LIVE_ROWS))


def bounded_by_ranks(case, ranks, step):
    """Take every step-th distinct key as a bound, and return that partitioner with the ids that the ranks imply."""
    distinct, rows = np.unique(ranks, return_index=True)
    partitioner = fp.RangePartitioner(as_keys(case.take(rows[::step])), order="sql")
    return partitioner, np.searchsorted(distinct[::step], ranks)


RANKED = [
    question.removeprefix("rank/") for question in load("spark-sql-order") if question.startswith("rank/")
]


@pytest.mark.parametrize("name", RANKED)
def test_sql_order(sql_order, name):
    keys, answers = sql_order
    for step in (1, 7):
        partitioner, expected = bounded_by_ranks(keys[name], answers[f"rank/{name}"], step)
        np.testing.assert_array_equal(partitioner.assign(*keys[name].columns), expected)
        stored = fp.Partitioner.from_json(partitioner.to_json())
        np.testing.assert_array_equal(stored.assign(*keys[name].columns), expected)


@pytest.mark.parametrize("name", RANKED)
def test_sql_order_in_every_physical_form(name):
    case = cases(RECORDED_ROWS)[name]
    partitioner, expected = bounded_by_ranks(case, load("spark-sql-order")[f"rank/{name}"], 2)
    found = {}
    for label, form in forms.FORMS.items():
        if made := forms.in_form(case, form, np.arange(len(case))):
            rows, columns, types = made
            found[label] = disagreement(partitioner.assign, columns, types, expected[rows])
    assert_none(found)


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize("name", spark_sql.RANGE_SHUFFLES)
def test_repartition_by_range(sql_order, name, direction):
    """Spark's bounds are the last key of each partition in the direction of the sort, but for the last partition."""
    keys, answers = sql_order
    ids, ranks = np.array(answers[f"{direction}/{name}"]), np.array(answers[f"rank/{name}"])
    last = max if direction == "asc" else min
    rows = [
        last(np.flatnonzero(ids == id), key=ranks.item) for id in range(spark_sql.RANGE_SHUFFLES[name] - 1)
    ]
    bounds = as_keys(keys[name].take(sorted(rows, key=ranks.item)))
    partitioner = fp.RangePartitioner(bounds, ascending=direction == "asc", order="sql")
    np.testing.assert_array_equal(partitioner.assign(*keys[name].columns), ids)


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize("name", spark_sql.RANGE_SHUFFLES)
def test_sample_in_sql_order(sql_order, name, direction):
    """Spark SQL samples 100 keys for each partition. That is all of these, so its hidden RDD id plays no part."""
    keys, answers = sql_order
    options = {"hint": 100, "ascending": direction == "asc", "order": "sql"}
    partitioner = fp.RangePartitioner.sample([as_keys(keys[name])], spark_sql.RANGE_SHUFFLES[name], **options)
    assert partitioner.assign(*keys[name].columns).tolist() == answers[f"{direction}/{name}"]


@pytest.mark.parametrize("name", RANKED)
def test_descending_sql_order_puts_a_bound_with_the_higher_keys(name):
    case, ranks = cases(RECORDED_ROWS)[name], load("spark-sql-order")[f"rank/{name}"]
    distinct, rows = np.unique(ranks, return_index=True)
    for chosen in slice(0, None, 3), slice(1, None, 2):
        partitioner = fp.RangePartitioner(as_keys(case.take(rows[chosen])), ascending=False, order="sql")
        expected = len(rows[chosen]) - np.searchsorted(distinct[chosen], ranks, "right")
        for each in partitioner, fp.Partitioner.from_json(partitioner.to_json()):
            np.testing.assert_array_equal(each.assign(*case.columns), expected)


@pytest.mark.parametrize("bounds_type", ["int8", "int64", "uint64", "float32", "float64"])
@pytest.mark.parametrize("key_type", ["int8", "int64", "uint64", "float32", "float64"])
def test_descending_sql_order_compares_other_numbers_exactly(bounds_type, key_type):
    def rank(value):
        return (0, 0) if value is None else (2, 0) if value != value else (1, value)

    limits = sorted(
        {rank(value): value for value in cases(RECORDED_ROWS)[bounds_type].columns[0].to_pylist()}.values(),
        key=rank,
    )
    keys = cases(RECORDED_ROWS)[key_type].columns[0]
    partitioner = fp.RangePartitioner(pa.array(limits, bounds_type), ascending=False, order="sql")
    assert partitioner.assign(keys).tolist() == [
        sum(rank(bound) > rank(key) for bound in limits) for key in keys.to_pylist()
    ]
