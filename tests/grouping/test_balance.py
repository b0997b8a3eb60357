from collections import Counter
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from docs import draw_coalescing
from tests.grouping.layouts import LAYOUTS, log_normal

SIZES = st.lists(st.integers(0, 30) | st.sampled_from([0, 500]), min_size=1, max_size=40)
FLOATS = st.lists(st.floats(0, 1e15), min_size=1, max_size=40)
HOSTS = st.lists(st.sampled_from("abcde"), max_size=4)


def draw_locations(data, sizes):
    return data.draw(st.none() | st.lists(HOSTS, min_size=len(sizes), max_size=len(sizes)))


def assert_covers(plan, sizes):
    assert sorted(parent for group in plan.groups for parent in group) == list(range(len(sizes)))
    assert all(plan.groups)
    assert plan.groups == sorted(map(sorted, plan.groups))


@pytest.mark.parametrize("sigma", [0, 1.2], ids=["equal", "log-normal"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_even_and_about_as_local_as_spark(name, sigma):
    layout, sizes = LAYOUTS[name], log_normal(sigma=sigma)
    locations = layout.matrix()
    located = locations[:, 0] >= 0

    def local_share(plan):
        on_host = (locations == np.array(plan.hosts)[plan.assignment, None]).any(axis=1)
        return sizes[on_host].sum() / sizes[located].sum()

    plan = fp.balance(sizes, layout.groups, locations)
    spark = fp.coalesce(locations, layout.groups, balance_slack=layout.slack)
    assert len(plan) == layout.groups
    assert np.bincount(plan.assignment, sizes).max() <= 1.05 * max(sizes.sum() / layout.groups, sizes.max())
    assert plan.locality == pytest.approx(local_share(plan))
    assert plan.locality >= local_share(spark) - 0.03


@pytest.mark.parametrize("parents", [10_000, 10_050])
def test_within_a_thousandth_without_locations(parents):
    random = np.random.default_rng(0)
    for sizes in log_normal(parents, 1.0), random.uniform(1, 2, parents), random.integers(1, 1000, parents):
        assert fp.balance(sizes, 100).imbalance <= 1.001


def test_swaps_mend_what_largest_first_leaves():
    assert fp.balance([3, 3, 2, 2, 2], 2).groups == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize("keep_order", [False, True])
def test_a_huge_parent_leaves_the_others_even(keep_order):
    assert fp.balance([1000] + [1] * 90, 4, keep_order=keep_order).sizes.tolist() == [1000, 30, 30, 30]
    plan = fp.balance([1000] + [1] * 90, target_size=40, keep_order=keep_order)
    assert plan.sizes.tolist() == [1000, 30, 30, 30]


@pytest.mark.parametrize("keep_order", [False, True])
def test_empty_parents_spread_out(keep_order):
    assert [len(group) for group in fp.balance([0] * 12, 3, keep_order=keep_order).groups] == [4, 4, 4]


@given(SIZES | FLOATS, st.integers(1, 45), st.booleans(), st.data())
def test_each_parent_is_in_one_group_on_its_best_host(sizes, count, keep_order, data):
    locations = draw_locations(data, sizes)
    plan = fp.balance(sizes, count, locations, keep_order)
    assert_covers(plan, sizes)
    assert len(plan) == min(count, len(sizes))
    assert plan == fp.balance(sizes, count, locations, keep_order)
    for group, host in zip(plan.groups, plan.hosts, strict=True):
        held = Counter()
        for parent in group if locations else []:
            held.update(dict.fromkeys(locations[parent], sizes[parent]))
        assert held[host] == pytest.approx(max(held.values())) if held else host is None


@given(SIZES, st.integers(1, 12), st.sampled_from([0, 0.05, 0.5]), st.data())
def test_locality_costs_at_most_the_tolerance(sizes, count, tolerance, data):
    plain = fp.balance(sizes, count).sizes
    assert plain.max() <= max(max(sizes), 4 / 3 * plain.mean(), plain.min() + max(sizes))
    plan = fp.balance(sizes, count, draw_locations(data, sizes), tolerance=tolerance)
    assert plan.sizes.max() <= max(plain.max(), (1 + tolerance) * plain.mean())


def test_tolerance_buys_locality():
    sizes, locations = [1] * 100, [["a"]] * 60 + [["b"]] * 40
    assert fp.balance(sizes, 2, locations, tolerance=0).locality == 0.9
    assert fp.balance(sizes, 2, locations, tolerance=0.25).locality == 1.0


def test_equally_good_hosts_share_the_groups():
    assert Counter(fp.balance([1] * 90, 9, [["a", "b", "c"]] * 90).hosts) == {"a": 3, "b": 3, "c": 3}


@given(SIZES.map(lambda sizes: sizes[:11]), st.integers(1, 6), st.sampled_from([1, 0.1]))
def test_keep_order_is_the_best_contiguous_split(sizes, count, unit):
    plan = fp.balance(np.array(sizes) * unit, count, keep_order=True)
    assert [parent for group in plan.groups for parent in group] == list(range(len(sizes)))
    best = min(
        max(sum(sizes[start:stop]) for start, stop in pairwise([0, *cuts, len(sizes)]))
        for cuts in combinations(range(1, len(sizes)), len(plan) - 1)
    )
    assert plan.sizes.max() == pytest.approx(best * unit)


@given(SIZES, st.integers(1, 100), st.booleans(), st.data())
def test_only_a_lone_parent_passes_the_target_size(sizes, target, keep_order, data):
    plan = fp.balance(sizes, target_size=target, locations=draw_locations(data, sizes), keep_order=keep_order)
    assert_covers(plan, sizes)
    assert all(size <= target or len(group) == 1 for group, size in zip(plan.groups, plan.sizes, strict=True))
    if keep_order:
        assert all(left + right > target for left, right in pairwise(plan.sizes))
    elif len(plan) > 1:
        assert sum(min(size, target) for size in sizes) >= target * (len(plan) - 1) / 2


def test_a_target_size_takes_the_fewest_groups_where_parents_are_small():
    sizes = log_normal(5000, 0.5)
    assert len(fp.balance(sizes, target_size="4GB")) == -(-sizes.sum() // 2**32)
    assert fp.balance([3, 3, 2, 2, 2], target_size=6).sizes.tolist() == [6, 6]


@pytest.mark.parametrize(
    "options",
    [{"num_groups": 100_000}, {"num_groups": 100_000, "keep_order": True}, {"target_size": 2.5 * 2**40}],
    ids=str,
)
def test_a_million_parents_on_one_host(options):
    # Anything quadratic would take minutes.
    plan = fp.balance(np.full(1_000_000, 2**40), locations=np.zeros((1_000_000, 1), int), **options)
    assert (plan.imbalance, plan.locality) == (1.0, 1.0)


def test_the_table_in_the_docs_is_current():
    page = Path(draw_coalescing.__file__).with_name("coalescing.md").read_text(encoding="utf-8")
    assert "\n".join(draw_coalescing.table_rows()) in page
