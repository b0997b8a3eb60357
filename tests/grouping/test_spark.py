"""coalesce, round_robin and coalesce_adaptive against real Spark."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from tests.grouping.layouts import LAYOUTS
from tests.oracle import spark_grouping as oracle
from tests.oracle.jvm import java
from tests.oracle.recorded import load


def assert_coalesce_matches(cases, answers):
    for name, (locations, groups, slack) in cases.items():
        assert oracle.flatten(fp.coalesce(locations, groups, balance_slack=slack)) == answers[name], name


def assert_round_robin_matches(cases, answers, **options):
    for case in cases:
        sources, rows, n = case
        ids = np.concatenate([fp.round_robin(rows, n, source, **options) for source in range(sources)])
        assert ids.tolist() == answers[str(case)], case


def assert_adaptive_matches(cases, answers):
    for name, (sizes, *settings) in cases.items():
        runs = [list(range(*ends)) for ends in zip(answers[name][::2], answers[name][1::2], strict=True)]
        unchanged = [[parent] for parent in range(len(sizes[0]))]
        assert fp.coalesce_adaptive(sizes, *settings).groups == (runs or unchanged), name


@pytest.mark.parametrize("recording", ["coalesce", "coalesce-3.3", "coalesce-3.5"])
def test_coalesce_matches_recorded_spark(recording):
    assert_coalesce_matches(oracle.coalesce_cases(seed=0), load(recording))


@pytest.mark.parametrize("name", LAYOUTS)
def test_coalesce_matches_recorded_spark_on_large_clusters(name):
    layout = LAYOUTS[name]
    ours = oracle.digest(
        oracle.flatten(fp.coalesce(layout.matrix(), layout.groups, balance_slack=layout.slack))
    )
    assert ours == load("coalesce")[name] == load("coalesce-3.3")[name] == load("coalesce-3.5")[name]


@pytest.mark.parametrize(
    ("recording", "options"),
    [
        ("repartition", {}),
        ("repartition-3.5", {"spark": "3.5"}),
        ("repartition-3.3", {"spark": "3.3"}),
        ("repartition-pyspark", {"batch": 10}),
    ],
)
def test_round_robin_matches_recorded_spark(recording, options):
    assert_round_robin_matches(oracle.REPARTITIONS, load(recording), **options)


def test_coalesce_adaptive_matches_recorded_spark():
    assert_adaptive_matches(oracle.adaptive_cases(seed=0), load("coalesce-adaptive"))


@pytest.mark.live
def test_planners_match_live_spark(spark):
    with java("Coalesce", "Adaptive", spark=spark) as jvm:
        cases = oracle.coalesce_cases(seed=1) | oracle.layout_cases(5000)
        assert_coalesce_matches(cases, oracle.ask_coalesce(jvm, cases))
        assert_round_robin_matches(oracle.REPARTITIONS, oracle.ask_repartition(jvm))
        cases = oracle.adaptive_cases(seed=1)
        assert_adaptive_matches(cases, oracle.ask_adaptive(jvm, cases))


@pytest.mark.live
def test_round_robin_matches_live_pyspark(spark):
    cases = [(3, 67, 5)]
    assert_round_robin_matches(cases, oracle.ask_pyspark_repartition(spark, cases), batch=10)


@given(
    rows=st.integers(0, 40_000),
    n=st.sampled_from([1, 2, 7, 200, 9000, 2**31 - 1]),
    batch=st.sampled_from([1, 3, 10, 2**31 - 1]),
    first_row=st.integers(0, 2**62),
)
def test_round_robin_goes_on_from_any_row(rows, n, batch, first_row):
    first_id = int(fp.round_robin(1, n, 5)[0])
    ids = fp.round_robin(rows, n, 5, batch, first_row=first_row)
    assert ids.dtype == np.int32
    np.testing.assert_array_equal(ids, (first_id + (first_row + np.arange(rows)) // batch) % n)


def test_contiguous_ranges_of_a_million_parents_do_not_overflow():
    plan = fp.coalesce(1_000_000, 999_999)
    assert plan.sizes.tolist() == [1] * 999_998 + [2]
    assert plan == fp.coalesce(np.empty((1_000_000, 0), int), 999_999)


def test_one_host_for_a_million_parents():
    # A scan of the host's groups for each parent would take minutes.
    plan = fp.coalesce(np.zeros((1_000_000, 1), int), 250_000)
    assert (set(plan.sizes.tolist()), set(plan.hosts), plan.locality) == ({4}, {0}, 1.0)


def test_adaptive_leaves_out_runs_that_hold_nothing():
    plan = fp.coalesce_adaptive([0, 0, 9, 0, 9], advisory_size=5, min_size=0)
    assert plan.groups == [[2], [4]]
    assert plan.assignment.tolist() == [-1, -1, 0, -1, 1]


def test_adaptive_defaults_and_sizes_with_units():
    sizes = np.full(100, 2**20)
    assert fp.coalesce_adaptive(sizes).sizes.tolist() == [64 * 2**20, 36 * 2**20]
    assert fp.coalesce_adaptive(sizes, "64MB", "1MB") == fp.coalesce_adaptive(sizes.astype(float))
