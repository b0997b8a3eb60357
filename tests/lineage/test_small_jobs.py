"""The shortcuts for small partitions and narrow keys give what the long way does."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart._kernels.order.sort import argsort
from fastpart._runtime.budget import DEFAULT_BUDGET
from fastpart.keys import order_keys
from fastpart.lineage.engines.small_jobs import run_at_once
from fastpart.shuffle.ordering import comparable
from tests.lineage.clusters import two_workers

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
def test_small_partitions_together_hold_the_same_rows(keys, steps):
    rows = fp.Dataset.from_table(pa.table({"k": pa.array(keys, pa.int64()), "v": np.arange(len(keys))}), 8)
    for step in steps:
        rows = step(rows)
    assert run_at_once(rows._node, DEFAULT_BUDGET) is not None
    assert rows.partitions() == rows.partitions(progress=lambda *_: None)  # Progress goes task by task.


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
    assert argsort(comparable(table)).tolist() == argsort(order_keys(table)).tolist()


@given(st.lists(COLUMNS, min_size=1, max_size=3).map(drawn), st.booleans(), st.booleans())
def test_narrow_keys_are_sorted_into_the_same_ranges(keys, is_sorted, ascending):
    keys = keys.take(argsort(order_keys(keys))) if is_sorted else keys
    rows = fp.Dataset.from_table(keys.append_column("row", [np.arange(len(keys))]), 5)
    rows = rows.sort_by_key(keys.column_names, 5, ascending=ascending)
    assert rows.partitions() == rows.partitions(progress=lambda *_: None)


def test_a_dask_worker_keeps_to_its_threads(tmp_path):
    with two_workers(tmp_path) as client:
        assert client.submit(fp.get_num_threads).result() == 1


def test_a_small_join_of_many_matches_streams():
    rows = fp.Dataset.from_table(pa.table({"k": [1] * 4000}), 8)
    assert (
        run_at_once(rows.join(rows, "k")._node, DEFAULT_BUDGET) is None
        and rows.join(rows, "k").count() == 4000**2
    )
