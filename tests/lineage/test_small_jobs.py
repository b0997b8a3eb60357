"""The shortcuts for small partitions and narrow keys give what the long way does."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import fastpart as fp
from fastpart._kernels.order.sort import argsort
from fastpart._runtime.budget import DEFAULT_BUDGET
from fastpart.keys import order_keys
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.lineage import jobs
from fastpart.lineage.engines.small_jobs import explain_need_for_tasks, run_small_job
from tests.lineage.clusters import two_workers
from tests.lineage.pipelines import run_partitions


def read_as_tasks(dataset):
    return run_partitions(dataset, lambda _, batches: batches.read_all())


def read_as_small_job(dataset):
    assert explain_need_for_tasks(dataset._node, DEFAULT_BUDGET) is None
    return run_small_job(dataset._node, DEFAULT_BUDGET).split()


OTHER = fp.Dataset.from_table(pa.table({"k": [None, 1, 1, 3, 9], "w": range(5)}), 2)
STEPS = [
    lambda rows: rows.filter(pc.field("v") != 2),
    lambda rows: rows.with_columns(v=pc.field("v") + 1),
    lambda rows: rows.partition_by(fp.HashPartitioner(7), "k"),
    lambda rows: rows.partition_by(6, "k", sort_by=[("v", "descending")]),
    lambda rows: rows.sort_by_key("v", 5),
    lambda rows: rows.combine_by_key("k", {"v": "sum"}),
    *(
        lambda rows, how=how: rows.join(OTHER, "k", how=how).select(["k", "v"])
        for how in ("inner", "full", "anti")
    ),
]


@given(
    st.lists(st.sampled_from([None, 0, 1, 2, 3]), max_size=30), st.lists(st.sampled_from(STEPS), max_size=4)
)
@example([None, 0], [STEPS[3], STEPS[5]])
def test_small_partitions_together_hold_the_same_rows(keys, steps):
    rows = fp.Dataset.from_table(pa.table({"k": pa.array(keys, pa.int64()), "v": np.arange(len(keys))}), 8)
    for step in steps:
        rows = step(rows)
    assert read_as_small_job(rows) == read_as_tasks(rows) == rows.partitions()


@pytest.mark.parametrize("sort_by", [None, "k"])
def test_a_small_table_is_aggregated_within_its_buckets(sort_by, tmp_path):
    table = pa.table({"k": [None, *range(20)] * 3, "v": range(63)})
    fp.write_buckets(table, tmp_path / "table", "k", 8, sort_by=sort_by)
    totals = fp.Dataset.read(tmp_path / "table").combine_by_key("k", {"v": "sum"})
    assert read_as_small_job(totals) == read_as_tasks(totals)
    assert sorted(totals.collect()["v"].to_pylist()) == [3 * row + 63 for row in range(21)]


@pytest.mark.parametrize("step", STEPS)
def test_a_small_job_takes_dictionaries_that_do_not_fit_in_one(step):
    words = [pa.array([f"{part} {row}" for row in range(100)]) for part in range(8)]
    chunks = [pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), part) for part in words]
    table = pa.table({"k": np.arange(800) % 50, "v": np.arange(800), "word": pa.chunked_array(chunks)})
    rows = step(fp.Dataset.from_table(table, 8))
    assert [part.to_pylist() for part in rows.partitions()] == [
        part.to_pylist() for part in read_as_tasks(rows)
    ]


@pytest.mark.parametrize("action", ["collect", "partitions", "count"])
@pytest.mark.parametrize(("num_partitions", "how"), [(8, "as a small job"), (2, "as tasks on threads")])
def test_progress_changes_nothing_but_the_reports(action, num_partitions, how, caplog):
    rows = fp.Dataset.from_table(pa.table({"k": [1, 2, 1], "v": [1, 2, 3]}), num_partitions)
    run = getattr(rows.combine_by_key("k", {"v": "sum"}), action)
    caplog.set_level(logging.DEBUG, "fastpart.lineage")
    expected, log, reports = run(), caplog.messages, []
    assert f"Running this plan {how}" in log[-1] and "-> shuffle by k" in log[-1]
    caplog.clear()
    assert run(progress=lambda *report: reports.append(report)) == expected
    assert caplog.messages == log
    assert dict(reports) == {"Reading": 1.0, "Computing": 1.0}


def test_an_error_in_a_small_job_names_its_partition():
    rows = fp.Dataset.from_table(pa.table({"v": range(8)}), 8)
    with pytest.raises(pa.ArrowInvalid, match="stage 0, partition 5, at with_columns"):
        rows.with_columns(w=pc.scalar(1) / (pc.field("v") - 5)).collect()


def test_a_fault_that_only_the_small_job_has_is_raised(monkeypatch):
    def fail(node, budget):
        raise ValueError("a fault of the small job")

    monkeypatch.setattr(jobs, "run_small_job", fail)
    with pytest.raises(ValueError, match="a fault of the small job"):
        fp.Dataset.from_table(pa.table({"v": range(8)}), 8).collect()


COLUMNS = st.one_of(
    st.tuples(
        st.just(pa.string()), st.lists(st.none() | st.text("\0aé", max_size=4), min_size=1, max_size=5)
    ),
    st.tuples(
        st.just(pa.int32()), st.lists(st.none() | st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=5)
    ),
    st.tuples(
        st.just(pa.int64()), st.lists(st.none() | st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=5)
    ),
)


def drawn(columns):
    random = np.random.default_rng(0)
    return pa.table(
        {
            str(at): pa.array(values, kind).take(random.integers(0, len(values), 601))
            for at, (kind, values) in enumerate(columns)
        }
    )[1:]


@given(st.lists(COLUMNS, min_size=1, max_size=3).map(drawn))
def test_packed_keys_order_as_unpacked_ones(table):
    assert (
        argsort(make_sort_keys(table, comparable="within_table")).tolist()
        == argsort(order_keys(table)).tolist()
    )


@given(st.lists(COLUMNS, min_size=1, max_size=3).map(drawn), st.booleans(), st.booleans())
def test_narrow_keys_are_sorted_into_the_same_ranges(keys, is_sorted, ascending):
    keys = keys.take(argsort(order_keys(keys))) if is_sorted else keys
    rows = fp.Dataset.from_table(keys.append_column("row", [np.arange(len(keys))]), 5)
    rows = rows.sort_by_key(keys.column_names, 5, ascending=ascending)
    assert rows.partitions() == read_as_tasks(rows)


def test_a_dask_worker_keeps_to_its_threads(tmp_path):
    with two_workers(tmp_path) as client:
        assert client.submit(fp.get_num_threads).result() == 1


def test_a_small_join_of_many_matches_streams():
    rows = fp.Dataset.from_table(pa.table({"k": [1] * 4000}), 8)
    assert (
        run_small_job(rows.join(rows, "k")._node, DEFAULT_BUDGET) is None
        and rows.join(rows, "k").count() == 4000**2
    )
