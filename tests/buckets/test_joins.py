"""Joins, sums and zips of bucketed tables: their rows, what they shuffle, and which files they open."""

import random
from collections import Counter
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import fastpart as fp
from fastpart.lineage.operators.join_schemas import FILTERING_JOINS, JOIN_TYPES
from fastpart.lineage.planner import lookups
from tests.io.scan.watching import watch_reads

ROWS = pa.table({"id": pa.array([*range(40), None] * 3, pa.int32()), "day": [0, 1, 2] * 41, "n": range(123)})
# The joins that do not keep the table's unmatched rows, by the side that the table is on.
SKIPPING = {"left": ("inner", "semi", "right"), "right": ("inner", "semi", "anti", "left")}


def shuffles(dataset):
    return [isinstance(dependency, fp.ShuffleDependency) for dependency in dataset.dependencies]


def count_rows(table):
    return Counter(zip(*table.to_pydict().values(), strict=True))


def check_claims(dataset):
    """Later steps rely on the placement and the order that a dataset claims."""
    for index, part in enumerate(dataset.partitions()):
        ids = dataset.partitioner.assign(part.select(dataset.keys))
        assert set(np.where(ids < 0, dataset.partitioner.num_partitions, ids)) <= {index}
        keys = [
            [(value is not None, value) for value in part[name].to_pylist()] for name in dataset._node.order
        ]
        assert list(zip(*keys, strict=True)) == sorted(zip(*keys, strict=True))


def test_a_join_with_a_few_rows_opens_only_their_buckets(tables, monkeypatch):
    table = fp.open_table(tables.create(ROWS, count=8, partition_by="day"))
    rows = pa.table({"id": pa.array([7, None, 7, 12], pa.int32()), "m": range(4)})
    fp.Dataset.from_table(rows).write("few")
    reads = watch_reads(monkeypatch)

    def run(dataset):
        reads.opened.clear()
        return dataset.partitions(), {path for path in reads.opened if "/few/" not in path}

    _, all_files = run(table.dataset())
    reads.opened.clear()
    table.lookup([7, 12])
    assert 0 < len(set(reads.opened)) <= 6 < len(all_files)
    for side, skipping in SKIPPING.items():
        for how in JOIN_TYPES:
            results = []
            for few, most in ((fp.Dataset.from_table(rows), 6), (fp.Dataset.read("few"), 9)):
                left, right = (table.dataset(), few) if side == "left" else (few, table)
                partitions, opened = run(left.join(right, "id", how=how))
                # Only when the keys are known to the plan is the bucket of the null key spared too.
                assert len(opened) <= most if how in skipping else opened == all_files
                results.append(partitions)
            assert results[0] == results[1]


def test_wider_keys_and_further_steps_still_skip_buckets(tables, monkeypatch):
    table = fp.open_table(tables.create(ROWS, count=8))
    few = fp.Dataset.from_table({"key": [7, 7 + 2**32], "when": [1, 1], "m": [1, 2]}).filter(
        pc.field("m") > 0
    )
    rows = table.dataset().filter(pc.field("n") >= 0)
    reads = watch_reads(monkeypatch)
    joined = rows.join(few, ["day", "id"], right_by=["when", "key"]).select(["n", "m"])
    assert joined.collect().to_pylist() == [{"n": 7, "m": 1}]
    assert len(set(reads.opened)) == 1


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
@pytest.mark.parametrize(
    ("stored", "wanted", "count"),
    [
        (pa.array([0.0, -0.0, np.nan, 1.5, None]), pa.array([-0.0, np.nan, None]), 3),
        (pa.array([0.5, 0.1], pa.float32()), pa.array([0.5, 0.1]), 1),
        (pa.array(["a", "b", None]), pa.array(["b", None]).dictionary_encode(), 1),
        (pa.array(["a", "b"]), pa.array(["b"], pa.string_view()), 1),
        (pa.array([1, 2]), pa.array([Decimal("1.0"), Decimal("2.5")]), 1),
        (pa.array([1, 2, None]), pa.nulls(2), 0),
        (pa.array([1, 2]), pa.array([], pa.int64()), 0),
    ],
)
def test_keys_of_any_form_find_their_rows(scheme, stored, wanted, count, monkeypatch):
    fp.write_buckets(pa.table({"id": stored}), "t", "id", 5, scheme=scheme)
    few = fp.Dataset.from_table(pa.table({"id": wanted}))
    found = few.join(fp.open_table("t"), "id").partitions()
    monkeypatch.setattr(lookups, "_MAX_JOIN_KEYS", -1)
    expected = few.join(fp.open_table("t"), "id").partitions()
    # As text, NaN equals NaN and the zeros differ.
    assert [str(part.to_pydict()) for part in found] == [str(part.to_pydict()) for part in expected]
    assert sum(map(len, found)) == count


def test_keys_beyond_the_bucket_key_need_no_shuffle(tables):
    first = fp.Dataset.read(tables.create(ROWS, name="a"))
    second = fp.open_table(tables.create(ROWS, count=8, name="b"))
    joined = first.join(second, ["day", "id"])
    totals = joined.combine_by_key(["n", "id"], {"n_right": "sum"}).combine_by_key("id", {"n": "sum"})
    assert (len(totals.stages()), joined.keys, totals.count()) == (1, ["id"], 40)
    assert len(first.union(fp.open_table(tables.create(ROWS, name="c"))).stages()) == 1
    by_day = fp.open_table(tables.create(ROWS, "day", name="d"))
    assert sum(shuffles(first.join(by_day, ["id", "day"]))) == 1
    assert first.combine_by_key(["id", "day"], {"n": "sum"}, 3).keys == ["id", "day"]


def test_bucket_keys_must_be_compared_with_each_other():
    rows = fp.Dataset.from_table({"a": [1, 2, 3, 4], "b": [2, 1, 4, 5]}).partition_by(4, ["a", "b"])
    assert shuffles(rows.join(rows, ["b", "a"])) == [False, False]
    crossed = rows.join(rows, ["a", "b"], right_by=["b", "a"])
    assert shuffles(crossed) == [False, True]
    assert sorted(crossed.collect()["a"].to_pylist()) == [1, 2]


def test_a_further_key_of_text_that_reads_as_numbers_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,n\n1,01,5\n1,1,6\n")
    rows = fp.Dataset.read(tmp_path / "rows.csv", types={"a": "int", "n": "int"}).partition_by(2, "a")
    with pytest.raises(fp.AmbiguousKeyError):
        rows.combine_by_key(["a", "b"], {"n": "sum"})
    with pytest.raises(fp.AmbiguousKeyError):
        rows.join(rows, ["a", "b"])


def random_side(choices, tables, name):
    """Return rows with three key columns, and a dataset of them that is a table, placed in memory or neither."""
    count = choices.choice([3, 60])
    columns = {
        f"{name}{at}": pa.array(
            choices.choices([None, *range(4)], k=count), choices.choice(["int32", "int64", "int64"])
        )
        for at in range(3)
    }
    rows = pa.table({**columns, name: range(count)})
    dataset, keys = fp.Dataset.from_table(rows, 2), choices.sample(list(columns), choices.choice([1, 1, 2]))
    form = choices.choice(["table", "table", "placed", "plain"])
    if form == "table":
        key = keys[0] if tables.kind == "iceberg" else keys
        stored = tables.create(rows[::2], key, choices.choice([2, 3, 6]), name)
        fp.write_buckets(rows[1::2], stored, mode="append")
        dataset = fp.Dataset.read(stored)
    return rows, dataset.partition_by(6, keys) if form == "placed" else dataset


@pytest.mark.parametrize("seed", range(2))
def test_random_joins_and_sums_agree_with_duckdb(tables, seed, monkeypatch):
    choices = random.Random(f"{tables.kind} {seed}")
    (left_rows, left), (right_rows, right) = (random_side(choices, tables, name) for name in "ab")
    connection = duckdb.connect()
    connection.register("l", left_rows).register("r", right_rows)
    for how in JOIN_TYPES:
        width = choices.choice([1, 2, 3, 3])
        by, right_by = (choices.sample(rows.column_names[:3], width) for rows in (left_rows, right_rows))
        pairs = list(zip(by, right_by, strict=True))
        joined = left.join(right, by, how=how, right_by=right_by)
        filters = how in FILTERING_JOINS
        values = ["a"] if filters else ["a", "b"]
        keys = [ours if filters else f"coalesce({ours}, {theirs}) AS {ours}" for ours, theirs in pairs]
        query = (
            f"SELECT {', '.join(keys + values)} FROM l {how} JOIN r ON {' AND '.join(map(' = '.join, pairs))}"
        )
        assert count_rows(joined.select(by + values).collect()) == Counter(connection.sql(query).fetchall())
        check_claims(joined)

        groups = choices.sample(by, choices.randint(1, width))
        for dataset, source in ((joined, f"({query})"), (left, "l")):
            totals = dataset.combine_by_key(groups, {"a": "sum"})
            expected = connection.sql(f"SELECT {', '.join(groups)}, sum(a) FROM {source} GROUP BY ALL")
            assert count_rows(totals.collect()) == Counter(expected.fetchall())
            check_claims(totals)

        partitions = joined.partitions()
        with monkeypatch.context() as patch:
            patch.setattr(lookups, "_MAX_JOIN_KEYS", -1)
            patch.setattr("fastpart.lineage.jobs.explain_need_for_tasks", lambda *_: "it is being compared")
            assert left.join(right, by, how=how, right_by=right_by).partitions() == partitions


def test_a_zip_gives_each_bucket_the_other_rows_of_its_keys(tables):
    table = fp.open_table(tables.create(ROWS))
    other = fp.Dataset.from_table(ROWS.rename_columns(["key", "day", "n"]), 3)

    def compare(left, right):
        ours, theirs = left.read_all(), right.read_all()
        assert theirs["n"].to_pylist() == sorted(ours["n"].to_pylist())
        return {"rows": [len(ours)]}

    zipped = table.dataset().zip_partitions(other, compare, "id", "key")
    assert (shuffles(zipped), zipped.partitioner) == ([False, True], None)
    assert sum(zipped.collect()["rows"].to_pylist()) == len(ROWS)
    assert shuffles(other.zip_partitions(table, compare, "key", "id")) == [True, False]
    in_order = table.dataset().zip_partitions(table, compare, ["day", "id"], sort_by="id")
    assert [stage.operations[2:] for stage in in_order.stages()] == [["zip_partitions(compare)"]]
