import sys
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from tests.lineage.pipelines import in_order, random_table, rows_of

TABLE = random_table(200)
DATASET = fp.Dataset.from_table(TABLE, 8)
HASH = fp.SqlHashPartitioner(5)
NAN = float("nan")


def tasks(dataset):
    return [stage.num_tasks for stage in dataset.stages()]


def watched(dataset):
    """Return the same rows, and a list that gains each partition's id as it is read."""
    seen = []

    def note(partition, batches):
        seen.append(partition)
        return batches

    return dataset.map_partitions(note, dataset.schema, with_index=True, preserves_partitioning=True), seen


def keyed(values, kind=None, n=2):
    return fp.Dataset.from_table(pa.table({"k": pa.array(values, kind), "v": range(len(values))}), n)


def test_a_table_is_cut_as_parallelize_cuts():
    assert [len(part) for part in keyed(range(10), n=4).partitions()] == [2, 3, 2, 3]


@pytest.mark.parametrize(
    "form",
    [pa.Table.to_reader, pa.Table.to_batches, pl.from_arrow, lambda table: table.to_pandas()[::-1][::-1]],
)
def test_any_kind_of_table_is_a_source(form):
    table = TABLE.drop_null()
    kept = fp.Dataset.from_table(form(table), 3).filter(pc.field("s") == "é1").collect()
    assert kept.to_pylist() == table.filter(pc.field("s") == "é1").to_pylist()


def test_a_pandas_key_that_was_probably_integers_needs_a_type():
    dataset = fp.Dataset.from_table(pd.DataFrame({"k": [1, None, 3]}), 2)
    with pytest.raises(ValueError, match="types="):
        dataset.partition_by(HASH, "k")
    sizes = [len(part) for part in dataset.partition_by(HASH, "k", types="int").partitions()]
    assert sizes == np.bincount(HASH.assign([1, None, 3], types="int"), minlength=5).tolist()


def test_nothing_runs_until_an_action_and_nothing_can_be_changed():
    source, seen = watched(DATASET)
    dataset = source.sort_by_key("k", 3).filter(pc.field("v") > 0).combine_by_key("s", {"v": "sum"})
    assert "up to 3 tasks" in dataset.explain() and repr(dataset) and dataset.stages()
    assert seen == []
    with pytest.raises(AttributeError):
        dataset.schema = None


def test_an_equal_partitioner_skips_the_shuffle_only_for_the_same_columns_and_types():
    placed = DATASET.partition_by(HASH, "k")
    assert placed.partition_by(fp.SqlHashPartitioner(5), ["K"]) is placed
    assert placed.partition_by(HASH, "k", types="bigint") is placed
    for other in [
        placed.partition_by(HASH, "v"),
        placed.partition_by(HASH, ["k", "v"]),
        placed.partition_by(HASH, "k", types="int"),
        placed.partition_by(fp.HashPartitioner(5), "k"),
    ]:
        assert tasks(other) == [8, 5, 5]
    narrowed = placed.map_partitions(
        lambda batches: batches.read_all().set_column(0, "k", pa.array([], pa.int32())),
        preserves_partitioning=True,
    )
    assert narrowed.partitioner is None and placed.select("v").partitioner is None
    assert DATASET.partition_by(HASH, ["k", "v"]).partition_by(HASH, ["v", "k"]).stages()[2]


def test_sorting_placed_partitions_needs_no_shuffle():
    once = DATASET.partition_by(HASH, "k", sort_by=[("v", "descending")])
    twice = DATASET.partition_by(HASH, "k").partition_by(HASH, "k", sort_by=[("v", "descending")])
    assert tasks(once) == tasks(twice) == [8, 5]
    assert (
        once.partitions()
        == twice.partitions()
        == list(fp.split(TABLE, HASH, "k", sort_by=[("v", "descending")]))
    )


def test_a_shared_parents_shuffle_runs_once():
    source, seen = watched(DATASET)
    shared = source.partition_by(HASH, "k")
    both = shared.repartition(2).union(shared.sort_by_key("v", 2), shared)
    seen.clear()  # The union has sampled the sort.
    assert both.collect().num_rows == 3 * len(TABLE)
    assert sorted(seen) == list(range(8))


def test_pruned_partitions_are_never_read():
    source, seen = watched(DATASET)
    kept = source.union(source).prune(lambda at: at in (1, 14)).coalesce(1)
    assert kept.collect() == pa.concat_tables([TABLE[25:50], TABLE[150:175]])
    assert seen == [1, 6]
    assert source.prune([]).repartition(2).collect() == source.prune([]).collect() == TABLE[:0]


@pytest.mark.parametrize(("ascending", "read"), [(True, [1, 2]), (False, [2, 3])])
def test_filter_by_range_reads_only_the_ranges_that_it_touches(ascending, read):
    placed, seen = watched(
        keyed(range(100)).partition_by(fp.RangePartitioner([19, 39, 59, 79], ascending), "k")
    )
    kept = placed.filter_by_range(25, 45)
    assert sorted(kept.collect()["k"].to_pylist()) == list(range(25, 46))
    assert sorted(seen) == read and kept.partitioner is None
    assert placed.filter_by_range(45, 25).collect().num_rows == 0
    assert sorted(placed.filter_by_range(None, 20).collect()["k"].to_pylist()) == list(range(21))
    assert sorted(placed.filter_by_range(78, None).collect()["k"].to_pylist()) == list(range(78, 100))


@pytest.mark.parametrize(
    ("values", "kind", "lo", "hi", "rows"),
    [
        ([1, 2, 3, None], pa.int8(), 1.5, 2**40, [1, 2]),
        ([1, 2, 3, None], pa.int8(), 2.0, 2.5, [1]),
        ([1, 2, 3, 4], pa.int8(), 2, 3, [1, 2]),
        ([1, 2, 3, 4], pa.int8(), 2, 2**40, [1, 2, 3]),
        ([0, 2**63, 2**64 - 1], pa.uint64(), 1, 2**63, [1]),
        ([-1.0, -0.0, 0.0, NAN, 0.1], pa.float32(), 0.0, 0.1, [1, 2]),
        ([1.0, NAN, float("inf"), None], pa.float64(), 2, NAN, [1, 2]),
        (["a", "～", "😀", "b"], pa.string_view(), "b", "～", [1, 3]),
        ([date(2024, 1, day) for day in (1, 2, 3)], pa.date32(), date(2024, 1, 2), date(2025, 1, 1), [1, 2]),
    ],
)
def test_filter_by_range_compares_exactly_in_sql_order(values, kind, lo, hi, rows):
    dataset = keyed(values, kind)
    assert dataset.filter_by_range(lo, hi, "k").collect()["v"].to_pylist() == rows
    assert sorted(dataset.sort_by_key("k", 3).filter_by_range(lo, hi).collect()["v"].to_pylist()) == rows


def test_filter_by_range_on_two_columns():
    kept = DATASET.sort_by_key(["k", "v"], 6).filter_by_range((3, 0), (9, -5)).collect()
    pairs = zip(TABLE["k"].to_pylist(), TABLE["v"].to_pylist(), strict=True)
    expected = sorted(pair for pair in pairs if pair[0] is not None and (3, 0) <= pair <= (9, -5))
    assert list(zip(kept["k"].to_pylist(), kept["v"].to_pylist(), strict=True)) == expected


def test_a_sort_has_even_ranges_even_if_one_partition_holds_most_rows():
    large, small = random_table(100_000, keys=10**6).drop_null(), random_table(3000, 1, keys=10)
    dataset = fp.Dataset.from_table(large, 1).union(fp.Dataset.from_table(small, 300)).sort_by_key("k", 8)
    parts = dataset.partitions()
    assert pa.concat_tables(parts) == in_order(pa.concat_tables([large, small]), ["k"])
    assert len(parts) == 8 and max(map(len, parts)) < 1.15 * np.mean(list(map(len, parts)))


def test_a_sorts_bounds_do_not_depend_on_batching():
    table = random_table(100_000, keys=10**6)
    chunked = pa.Table.from_batches(table.to_batches(777))
    ours, theirs = (
        fp.Dataset.from_table(each, 2).sort_by_key("k", 9).partitioner for each in (table, chunked)
    )
    assert ours == theirs and ours.order == "sql"


def test_sorting_few_keys_gives_fewer_partitions():
    assert keyed([3, 1, 2, 1]).sort_by_key("k", 10).num_partitions == 3
    assert len(keyed([], pa.int64()).sort_by_key("k", 10).partitions()) == 1


@pytest.mark.parametrize("partitioner", [fp.HashPartitioner(7), fp.RangePartitioner([-0.0]), HASH])
def test_both_zeros_are_one_group_whatever_placed_them(partitioner):
    dataset = keyed([0.0, -0.0, 0.0]).partition_by(partitioner, "k")
    for combined in (
        dataset.combine_by_key("k", {"v": "count"}, partitioner),
        dataset.combine_by_key("k", {"v": "count"}),
    ):
        assert combined.collect().to_pylist() == [{"k": 0.0, "v": 3}]
        assert len(combined.stages()) == (2 if partitioner == HASH else 3)


def test_coalesce_goes_by_hosts_or_by_a_plan():
    hosts = [["a"], ["a"], ["b"], ["b"], ["a", "b"], [], ["c"], ["b"]]
    source = fp.Dataset.from_table(TABLE, 8, hosts=hosts, sizes=[9, 1, 1, 1, 1, 1, 1, 3]).filter(
        pc.field("v") < 999
    )
    merged = source.coalesce(2)
    assert merged.dependencies[0].get_parents([0, 1]).to_pylist() == [[0, 1, 4, 6], [2, 3, 5, 7]]
    assert merged.hosts == (("a",), ("b",)) and merged.sizes.tolist() == [12, 6]
    plan, parts = fp.balance(source.sizes, 2), source.partitions()
    assert source.coalesce(plan).partitions() == [
        pa.concat_tables(parts[at] for at in group) for group in plan.groups
    ]
    assert source.prune([4, 5]).union(DATASET.coalesce(1)).hosts == (("a", "b"), (), ())
    assert source.repartition(2).hosts is None


def test_a_union_allows_other_physical_forms():
    other = TABLE.set_column(1, "s", TABLE["s"].dictionary_encode())
    assert DATASET.union(fp.Dataset.from_table(other, 2)).collect() == pa.concat_tables([TABLE, TABLE])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda batches: pa.table({"rows": [sum(map(len, batches))]}), {"rows": [2, 2]}),
        (lambda batches: (batch.select(["v"]) for batch in batches), {"v": [0, 1, 2, 3]}),
        (lambda batches: batches.read_pandas().query("v != 1")[["k"]], {"k": ["a", "c", "d"]}),
        (lambda batches: pl.from_arrow(batches.read_all()).tail(1), {"k": ["b", "d"], "v": [1, 3]}),
        (lambda batches: [batch[:1] for batch in batches if batch["v"][0].as_py()], {"k": ["c"], "v": [2]}),
    ],
)
def test_map_partitions_learns_its_schema(function, expected):
    assert keyed(list("abcd")).map_partitions(function).collect().to_pydict() == expected


def test_rows_that_belie_the_schema_are_refused_and_a_declared_one_casts_without_loss():
    def halves(batches):
        return (pa.table({"k": pc.divide(batch["k"], 2.0)}) for batch in batches if len(batch))

    with pytest.raises(TypeError, match="give map_partitions its schema="):
        keyed([2, 4]).map_partitions(halves).collect()
    schema = pa.schema([("k", pa.int32())])
    assert keyed([2, 4]).map_partitions(halves, schema).collect() == pa.table([[1, 2]], schema=schema)
    with pytest.raises(ValueError, match="truncated"):
        keyed([2, 3]).map_partitions(halves, schema).collect()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: DATASET.filter(pc.field("x") > 0), "x"),
        (lambda: DATASET.filter(pc.field("k")), "true or false"),
        (lambda: DATASET.filter(pc.field("s") > 0), "cannot filter"),
        (lambda: DATASET.filter("k > 0"), "pyarrow expression"),
        (lambda: DATASET.select(["k", "x"]), "no column 'x'"),
        (lambda: DATASET.select(["k", "K"]), "twice"),
        (lambda: DATASET.partition_by(HASH, "x"), "no column 'x'"),
        (lambda: DATASET.partition_by(HASH, []), "no column"),
        (lambda: DATASET.partition_by(HASH, "k", sort_by="x"), "no column 'x'"),
        (lambda: DATASET.partition_by("5", "k"), "expected a partitioner"),
        (lambda: DATASET.partition_by(fp.PartitionIdPassthrough(2), "s"), "string"),
        (lambda: DATASET.sort_by_key("x", 2), "no column 'x'"),
        (lambda: DATASET.sort_by_key("k", 0), "between 1"),
        (lambda: DATASET.combine_by_key("k", {"x": "sum"}), "no column 'x'"),
        (lambda: DATASET.join(DATASET.select("v"), "k"), "no column 'k'"),
        (lambda: DATASET.join(TABLE, "k"), "expected a Dataset"),
        (lambda: DATASET.filter_by_range(1, 2), "name the columns"),
        (lambda: DATASET.filter_by_range("a", "b", "k"), "string"),
        (lambda: DATASET.union(DATASET.select(["s", "k", "v"])), "same columns"),
        (lambda: keyed([1]).union(keyed([1], pa.int32())), "same columns"),
        (lambda: DATASET.prune([8]), "out of range"),
        (lambda: DATASET.coalesce(0), "between 1"),
        (lambda: DATASET.repartition(0), "between 1"),
        (lambda: DATASET.coalesce(fp.coalesce(9, 2)), "groups 9 parents"),
        (lambda: keyed([1], n=3).coalesce(fp.coalesce_adaptive([0, 99, 99], 10, 0)), "would be lost"),
        (lambda: fp.Dataset.from_table(TABLE, 2, hosts=[["a"]]), "hosts has 1"),
        (lambda: fp.Dataset.from_table(TABLE, 2, sizes=[1]), "sizes has 1"),
        (lambda: fp.Dataset.from_table("a.parquet"), "got str"),
        (lambda: DATASET.collect("dask"), "engine must be"),
    ],
)
def test_a_bad_step_fails_when_it_is_declared(declare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        declare()


EMPTY = fp.Dataset.from_table(TABLE[:0], 1)
DEEP_STEPS = {
    "maps": lambda dataset, at: dataset.map_partitions(
        lambda batches: (batch for batch in batches), TABLE.schema
    ),
    "mixed": lambda dataset, at: [
        lambda: dataset.filter(pc.field("v") < 999),
        lambda: dataset.union(EMPTY),
        lambda: dataset.coalesce(1),
        lambda: dataset.prune([0]),
        lambda: dataset.repartition(1) if at > 2500 else dataset.select(TABLE.column_names),
    ][at % 5](),
}


@pytest.mark.parametrize("name", DEEP_STEPS)
def test_a_lineage_5000_steps_deep(name):
    assert sys.getrecursionlimit() < 5000
    dataset = fp.Dataset.from_table(TABLE, 1)
    for at in range(5000):
        dataset = DEEP_STEPS[name](dataset, at)
    assert len(dataset.explain().splitlines()) > 5000 and dataset.explain()._repr_svg_()
    assert rows_of(dataset.partitions()) == rows_of([TABLE])


GUESSED = {
    "decimals": [Decimal("1.5"), Decimal("22.25")],
    "mixed kinds": pd.Series([1, 2.5], dtype=object),
    "lists with gaps": [np.array([1.0, NAN]), np.array([3.0])],
    "categories with gaps": pd.Series([1, None, 3]).astype("category"),
    "floats with gaps": [1, None, 3],
    "tuples": [(1, 2.5), (2, 0.5)],
}


@pytest.mark.parametrize("name", GUESSED)
@pytest.mark.parametrize(
    "form", [lambda frame: frame, lambda frame: [frame], lambda frame: frame.set_index("k")]
)
def test_a_pandas_key_is_never_placed_by_a_type_that_pyarrow_guessed(name, form):
    data = form(pd.DataFrame({"k": GUESSED[name], "v": 1}))
    with pytest.raises((ValueError, TypeError), match=r"types=|tuples"):
        fp.Dataset.from_table(data).partition_by(HASH, "k")
    if name != "tuples":  # A shuffle knows its key in time to read them as a struct.
        with pytest.raises((ValueError, TypeError), match="types="):
            fp.Shuffle(HASH, "K").write(data)


def test_pandas_decimals_need_a_type_only_where_it_decides_the_ids():
    keys, kind = GUESSED["decimals"], "decimal(20,4)"
    dataset = fp.Dataset.from_table(pd.DataFrame({"k": keys}))
    parts = dataset.partition_by(HASH, "k", types={"K": kind}).partitions()
    assert list(map(len, parts)) == np.bincount(HASH.assign(keys, types=kind), minlength=5).tolist()
    for moved in (
        dataset.partition_by(fp.PySparkPartitioner(1), "k"),
        dataset.join(dataset, "k").sort_by_key("k"),
    ):
        assert moved.collect()["k"].to_pylist() == keys


@pytest.mark.parametrize(
    "use",
    [
        fp.Dataset.from_table,
        lambda frame: fp.Shuffle(HASH, "k").write(frame),
        lambda frame: fp.skew(frame, HASH, "k"),
    ],
)
def test_polars_objects_are_never_taken_for_their_addresses(use):
    with pytest.raises(TypeError, match="Python objects"):
        use(pl.DataFrame({"k": pl.Series([object()], dtype=pl.Object)}))


@pytest.mark.parametrize(
    ("values", "plain"),
    [
        (pa.array([[9], [1], None, [2, 3]], pa.list_view(pa.int8()))[1:], pa.list_(pa.int8())),
        (pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", "b"], pa.string_view())), pa.string()),
    ],
)
def test_a_union_reads_the_forms_that_pyarrow_cannot_cast(values, plain):
    sides = [fp.Dataset.from_table(pa.table({"k": each}), 2) for each in (values, pa.nulls(0, plain))]
    assert sides[0].union(sides[1]).collect()["k"].to_pylist() == values.to_pylist()
