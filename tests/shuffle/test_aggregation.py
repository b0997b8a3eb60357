import math
import pickle
import struct
from collections import defaultdict
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.routing import Routing
from fastpart.shuffle.spec import ShuffleSpec
from tests.shuffle.columns import every_type, sql_rank, sql_sorted

NAN = float("nan")
OTHER_NAN = struct.unpack("d", struct.pack("Q", 0xFFF8000000000123))[0]
ALL = ["sum", "min", "max", "count", "mean"]
WAYS = [
    {"map_side_combine": combine, "memory_limit": limit} for combine in (False, True) for limit in (None, 1)
]


def aggregate(table, aggregator, by="k", partitioner=None, step=2, **options):
    """Return the one result that every way of combining and spilling gives."""
    results = []
    for way in WAYS:
        with fp.Shuffle(
            partitioner or fp.SqlHashPartitioner(1), by, aggregator=aggregator, **way, **options
        ) as shuffle:
            for start in reversed(range(0, len(table), step)):
                shuffle.write(table.slice(start, step), source=start)
            results.append(pa.concat_tables(shuffle))
            assert results[-1].schema == shuffle.schema
    assert len({repr(result.to_pydict()) for result in results}) == 1
    return results[0]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, "", "a", "b"]),
            st.none() | st.integers(-(2**58), 2**58),
            st.none() | st.floats(-1e6, 1e6).map(lambda value: round(value, 3) + 0.0),
        ),
        min_size=1,
        max_size=16,
    )
)
def test_named_functions_match_plain_python(rows):
    table = pa.table(
        list(map(list, zip(*rows, strict=True))), pa.schema({"k": "string", "i": "int64", "f": "double"})
    )
    expected = []
    for key in sorted({row[0] for row in rows}, key=sql_rank):
        expected.append([key])
        for at, add in (1, sum), (2, math.fsum):
            values = [row[at] for row in rows if row[0] == key and row[at] is not None]
            mean = values and pytest.approx(add(values) / len(values), rel=1e-15)
            expected[-1] += (
                [add(values), min(values), max(values), len(values), mean]
                if values
                else [None, None, None, 0, None]
            )
    result = aggregate(table, {"i": ALL, "f": ALL}, step=6)
    assert [list(row.values()) for row in result.to_pylist()] == expected


@pytest.mark.parametrize(("keys", "count"), [(1, 3), (3000, 1), (3000, 40)])
@pytest.mark.parametrize("order", [{}, {"key_ordering": "descending"}, {"sort_by": "n"}])
def test_hot_keys_and_many_keys(keys, count, order):
    random = np.random.default_rng(0)
    table = pa.table({"k": random.integers(0, keys, 6000), "v": random.normal(size=6000)})
    groups, partitioner = defaultdict(list), fp.SqlHashPartitioner(count)
    for row in table.to_pylist():
        groups[row["k"]].append(row["v"])
    rows = [{"k": key, "v": math.fsum(values), "n": len(values)} for key, values in groups.items()]
    rows = sql_sorted(rows, [("n", "ascending")] * ("sort_by" in order) + [("k", order.get("key_ordering"))])
    rows.sort(key=lambda row: partitioner.get_partition(row["k"]))
    assert (
        aggregate(table, {"v": "sum", "n": ("*", "count")}, "k", partitioner, 2500, **order).to_pylist()
        == rows
    )


@pytest.mark.parametrize("form", ["plain", "float", "dictionary", "list", "struct"])
def test_keys_are_made_alike_before_they_are_placed(form):
    keys = pa.array([-0.0, OTHER_NAN, None, 0.0, NAN, None])
    keys = {
        "plain": keys,
        "float": keys.cast(pa.float32()),
        "dictionary": pa.DictionaryArray.from_arrays([0, 1, None, 2, 3, None], keys.drop_null()),
        "list": pa.ListArray.from_arrays(range(7), keys),
        "struct": pa.StructArray.from_arrays([keys], ["x"]),
    }[form]
    partitioner = fp.SqlHashPartitioner(50) if form in ("list", "struct") else fp.HashPartitioner(49)
    result = aggregate(pa.table({"k": keys, "v": [1, 10, 100] * 2}), "sum", partitioner=partitioner)
    assert sorted(result["v"].to_pylist()) == [2, 20, 200]
    assert "-0.0" not in repr(result["k"].to_pylist())


def test_float_extremes_follow_spark():
    table = pa.table({"k": [0, 0, 0, 1, 1, 1, 2], "v": [1.0, OTHER_NAN, -2.0, 0.0, -0.0, 0.0, NAN]})
    result = aggregate(table, {"v": ["min", "max"]})
    assert (
        repr(result.drop_columns("k").to_pydict()) == "{'v_min': [-2.0, -0.0, nan], 'v_max': [nan, 0.0, nan]}"
    )


ORDERED = [
    "null",
    "bool",
    "uint16",
    "half",
    "time",
    "date",
    "decimal",
    "fixed",
    "string",
    "view",
    "dictionary",
    "runs",
]
ORDERED += ["float dictionary", "uuid", "list", "list of views", "struct"]


def test_extremes_and_counts_of_other_types():
    table = every_type(60).select(ORDERED).append_column("k", pa.array(np.arange(60) % 9))
    table = table.append_column("span", table["uint16"].cast(pa.int64()).cast(pa.duration("s")))
    names = [name for name in table.column_names if name != "k"]
    result = aggregate(table, {name: ["min", "max", "count"] for name in names}, step=25)
    for name in names:
        for row in result.to_pylist():
            values = [value for value in table[name].to_pylist()[row["k"] :: 9] if value is not None]
            expected = [pick(values, key=sql_rank, default=None) for pick in (min, max)] + [len(values)]
            assert [row[f"{name}_{function}"] for function in ("min", "max", "count")] == expected


def test_keys_of_any_ordered_type():
    by = [name for name in ORDERED if name != "half"]
    table = pa.concat_tables([every_type(40).select(by)] * 2)
    rows = sql_sorted(
        list({repr(row): row for row in table.to_pylist()}.values()), [(name, "up") for name in by]
    )
    assert fp.Shuffle(fp.HashPartitioner(1), by, aggregator={}).write(table, ids=0)[0].to_pylist() == rows


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([2**63 - 1, 1, -1], pa.int64()),
        ([-(2**63), -1, 1], pa.int64()),
        ([10**38 - 1] * 4 + [1 - 10**38] * 3, pa.decimal128(38)),
    ],
)
def test_only_the_whole_sum_must_fit(values, kind):
    table = pa.table({"k": [0] * len(values), "v": pa.array(values, kind)})
    assert aggregate(table, "sum")["v"].to_pylist() == [sum(values)]
    for way in WAYS:
        with pytest.raises(OverflowError, match="sum of column 'v' overflows"):
            fp.Shuffle(fp.HashPartitioner(1), "k", aggregator="sum", **way).write(
                table[: len(values) // 2 + 1]
            )[0]


def test_small_and_unsigned_integers_widen():
    table = pa.table(
        {"k": [0] * 3, "a": pa.array([127] * 3, pa.int8()), "b": pa.array([2**63, 2**62, 1], pa.uint64())}
    )
    assert aggregate(table, "sum").to_pylist() == [{"k": 0, "a": 381, "b": 2**63 + 2**62 + 1}]


def decimals():
    values = [Decimal("-0.01"), *[Decimal(0)] * 31, Decimal("999.99"), Decimal("0.01"), Decimal("0.01"), None]
    return pa.table({"k": [0] * 32 + [1] * 3 + [2], "v": pa.array(values, pa.decimal128(5, 2))})


def test_decimals_keep_sparks_types_and_rounding():
    result = aggregate(decimals(), {"v": ["sum", "mean"]}, step=9)
    assert result.schema.types[1:] == [pa.decimal128(15, 2), pa.decimal128(9, 6)]
    assert result["v_sum"].to_pylist() == [Decimal("-0.01"), Decimal("1000.01"), None]
    assert result["v_mean"].to_pylist() == [Decimal("-0.000313"), Decimal("333.336667"), None]


@pytest.mark.live
def test_named_functions_match_spark(spark):
    table = decimals().append_column("i", pa.array([None, *range(35)], pa.int32()))
    table = table.append_column("f", pa.array([0.5, None, -2.0] * 11 + [NAN, 1.0, None]))
    wanted = [f"{function}({name}) AS {name}_{function}" for name in "vif" for function in ALL]
    frame = spark.sql(
        f"SELECT k, {', '.join(wanted)} FROM {{rows}} GROUP BY k ORDER BY k",
        rows=spark.createDataFrame(table),
    )
    ours, theirs = aggregate(table, dict.fromkeys("vif", ALL), step=9), frame.toArrow()
    assert ours.schema.types == theirs.schema.types
    assert repr(ours.to_pydict()) == repr(theirs.to_pydict())


def test_combining_on_the_map_side_shuffles_less():
    table = pa.table({"k": np.arange(10_000) % 10, "v": np.ones(10_000)})
    shuffle = fp.Shuffle(fp.HashPartitioner(2), "k", aggregator="mean", map_side_combine=True).write(
        table.to_reader(50)
    )
    assert shuffle.stats[:2] == (10_000, 10)


def test_keys_that_seldom_repeat_are_combined_only_once():
    keys = np.arange(40_000) % 39_000
    table = pa.table({"k": keys, "v": pa.array(keys, mask=keys == 5), "f": keys / 2})
    result = aggregate(table, {"v": ALL, "f": ALL}, step=40_000)
    assert result["v_count"].to_pylist() == [2] * 5 + [0] + [2] * 994 + [1] * 38_000
    assert result["f_sum"].to_pylist() == [*range(1000), *np.arange(1000, 39_000) / 2]
    shuffle = fp.Shuffle(fp.HashPartitioner(2), "k", aggregator="sum", map_side_combine=True)
    assert len(shuffle.map_side(table)[0]) == 40_000
    assert len(shuffle.map_side(table.set_column(0, "k", [keys % 10_000]))[0]) == 10_000


def test_ready_ids_keep_a_key_apart():
    table = pa.table({"k": [7] * 4, "v": [1, 2, 4, 8]})
    for way in WAYS:
        shuffle = fp.Shuffle(fp.HashPartitioner(2), "k", aggregator="sum", **way).write(
            table, ids=[1, 0, 1, 0]
        )
        assert [part["v"].to_pylist() for part in shuffle] == [[10], [5]]


def test_an_aggregator_sees_values_in_order_and_may_widen_its_combiner():
    ends_and_mean = fp.Aggregator(
        lambda v: (v, v, v, 1),
        lambda c, v: (c[0], v, c[2] + v / 1, c[3] + 1),
        lambda a, b: (a[0], b[1], a[2] + b[2], a[3] + b[3]),
        finish=lambda c: (c[0], c[1], c[2] / c[3]),
    )
    keys = np.arange(6000) % 3
    table = pa.table({"k": keys, "v": pa.array(np.arange(6000, dtype=np.int16), mask=keys == 2)})
    copy = pickle.loads(pickle.dumps(ends_and_mean))
    assert copy == ends_and_mean
    assert aggregate(table, {"v": copy, "top": ("v", "max")}, step=1700).to_pylist() == [
        {"k": 0, "v": {"_1": 0, "_2": 5997, "_3": 2998.5}, "top": 5997},
        {"k": 1, "v": {"_1": 1, "_2": 5998, "_3": 2999.5}, "top": 5998},
        {"k": 2, "v": None, "top": None},
    ]


def test_an_aggregator_of_booleans():
    either = fp.Aggregator(lambda v: v, lambda c, v: c or v, lambda a, b: a or b)
    table = pa.table({"k": [0, 1, 0, 1], "v": pc.equal(pa.array([0, 0, 1, 0]), 1)})
    assert aggregate(table, either)["v"].to_pylist() == [True, False]


@pytest.mark.parametrize(
    ("functions", "kind", "message"),
    [
        ((lambda v: v, max, max), pa.string(), "column 'v' is string"),
        (
            (lambda v: Decimal(v), lambda c, v: c, lambda a, b: a),
            pa.int8(),
            "cannot compile the Aggregator's create",
        ),
        ((lambda v: "v", lambda c, v: c, lambda a, b: a), pa.int8(), "number or a tuple"),
        ((lambda v: v, lambda c, v: (c, v), lambda a, b: a), pa.int8(), "one kind of combiner"),
        (
            (lambda v: v, lambda c: c, lambda a, b: a),
            pa.int8(),
            "cannot compile the Aggregator's merge_value",
        ),
    ],
)
def test_aggregators_that_cannot_run(functions, kind, message):
    with pytest.raises(TypeError, match=message):
        fp.Shuffle(
            fp.HashPartitioner(1),
            "k",
            schema=pa.schema({"k": "int8", "v": kind}),
            aggregator=fp.Aggregator(*functions),
        )


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.decimal128(20, 0)])
def test_many_keys_are_combined_part_by_part(kind, monkeypatch):
    monkeypatch.setattr("fastpart.shuffle.bound_spec._MAX_CACHED_KEYS", 100)
    monkeypatch.setattr("fastpart.shuffle.bound_spec._MAX_CACHED_INTEGER_KEYS", 100)
    random, partitioner = np.random.default_rng(0), fp.SqlHashPartitioner(7)
    keys, values = random.integers(0, 5000, 20_000) * 2**40, random.integers(0, 2**50, 20_000)
    table = pa.table({"k": keys, "v": pa.array(values, mask=values % 3 == 0).cast(kind)})
    with fp.Shuffle(partitioner, "k", aggregator={"v": ["sum", "count"]}, map_side_combine=True) as shuffle:
        parts = list(shuffle.write(table))
        assert shuffle.stats.rows_shuffled == len(np.unique(keys))
    assert all((partitioner.assign(part["k"]) == at).all() for at, part in enumerate(parts))
    expected = table.group_by("k").aggregate([("v", "sum"), ("v", "count")])
    assert pa.concat_tables(parts).sort_by("k").to_pydict() == expected.sort_by("k").to_pydict()


@pytest.mark.parametrize("ordering", ["ascending", "descending"])
def test_keys_that_each_come_once_keep_their_own_values(ordering):
    keys = np.random.default_rng(0).permutation(1000)
    rows = pa.table({"key": keys, "value": pa.array(keys * 3, mask=keys % 2 == 0)})
    shuffle = fp.Shuffle(1, "key", aggregator={"value": ["min", "count"]}, key_ordering=ordering)
    assert shuffle.write(rows)[0].to_pylist() == [
        {"key": key, "value_min": key * 3 if key % 2 else None, "value_count": key % 2}
        for key in sorted(range(1000), reverse=ordering == "descending")
    ]


def test_the_map_side_combines_within_more_partitions_than_the_partitioner_has():
    table = pa.table({"k": [7, 7, 7, 8], "v": [1, 2, 4, 8]})
    bound_spec = BoundSpec(ShuffleSpec(1, "k", aggregator="sum", map_side_combine=True), table.schema)
    states, ids = bound_spec.map(table, np.array([0, 0, 2, 2], np.int32))
    rows, bounds = bound_spec.reduce(states, Routing(ids, 3))
    assert (rows.to_pydict(), bounds.tolist()) == ({"k": [7, 7, 8], "v": [3, 4, 8]}, [0, 1, 1, 3])
