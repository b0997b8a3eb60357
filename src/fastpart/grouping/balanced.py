"""Groups of even size, which Spark cannot make: it counts parents and never weighs them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.grouping import balance as kernel
from fastpart._kernels.grouping.locations import choose_hosts, sort_by_label, take_parents
from fastpart._kernels.order.sort import argsort
from fastpart.grouping.inputs import read_share, read_sizes, read_target_size
from fastpart.grouping.locations import Locations, read_locations
from fastpart.grouping.plan import Plan, contiguous_plan, on_hosts

Sizes = NDArray[np.float64]
Groups = NDArray[np.int32]

# Stands in for a size of 0, so that empty parents spread out and a group with no load is one with no parent.
_NEXT_TO_NOTHING = 1e-200
# Each round and each rehearsal is one pass over the parents. More of them gain little.
_TRADING_ROUNDS = 16
_REHEARSALS = 3
_EVEN_ENOUGH = 1.0001


def balance(
    sizes: Any,
    num_groups: int | None = None,
    locations: Any = None,
    keep_order: bool = False,
    *,
    target_size: float | str | None = None,
    tolerance: float = 0.05,
) -> Plan:
    """Group parents so that the groups' sizes are even. No group is empty, and the plan is repeatable.

    Give ``num_groups``, or a ``target_size`` that only a group of one parent may pass. ``locations`` are as
    for `coalesce`: to keep parents on their hosts, groups may pass the mean by ``tolerance``. With
    ``keep_order`` the groups are contiguous and the largest is as small as it can be; locations then only
    choose the hosts.

    >>> fp.balance([8, 7, 1, 2, 3, 3], 2).sizes.tolist()
    [12, 12]
    >>> fp.balance([8, 7, 1, 2, 3, 3], target_size=8, keep_order=True).groups
    [[0], [1, 2], [3, 4, 5]]
    """
    if (num_groups is None) == (target_size is None):
        raise ValueError("give either the number of groups or target_size, and not both")
    if num_groups is not None:
        num_groups = check_count(num_groups, "the number of groups")
    limit = math.inf if target_size is None else read_target_size(target_size)
    tolerance = read_share(tolerance, "tolerance")
    weights = read_sizes(sizes)
    places = None if locations is None else read_locations(locations)
    if places is not None and places.num_parents != len(weights):
        raise ValueError(
            f"sizes and locations differ in length: {len(weights)} sizes, {places.num_parents} locations"
        )
    if not len(weights):
        return contiguous_plan(np.zeros(1, np.int64), weights)
    if places is not None and not len(places.hosts):
        places = None

    loads = np.maximum(weights, _NEXT_TO_NOTHING, dtype=np.float64)
    num_groups = num_groups and min(num_groups, len(loads))
    if keep_order:
        plan = contiguous_plan(_cut(loads, num_groups, limit), weights)
    else:
        plan = _in_order_of_first_parent(_pack(loads, num_groups, limit, places, tolerance), weights)
    if places is None:
        return plan
    members = plan._members.astype(np.int64)
    starts, hosts = take_parents(places.starts, places.hosts, len(places.names), members)
    host_of = choose_hosts(starts, hosts, len(places.names), loads[members], plan._cuts)
    return on_hosts(plan, places, plan.assignment, host_of)


def _cut(sizes: Sizes, num_groups: int | None, limit: float) -> NDArray[np.int64]:
    """Return the cuts of the best contiguous groups."""
    totals = _running_sum(sizes)
    if num_groups is None:
        num_groups, low = kernel.count_runs(totals, limit), 0.0
    else:
        low, limit = float(np.diff(totals).max()), float(totals[-1])
    limit = kernel.least_limit(totals, num_groups, low, limit)
    # One huge parent sets the limit, and leaves the other groups free. They should still be even.
    shares = _running_sum(np.minimum(sizes, _fair_share(np.sort(sizes)[::-1], num_groups)))
    return kernel.cut_runs(totals, shares, num_groups, limit)


def _running_sum(sizes: Sizes) -> Sizes:
    return np.concatenate([[0.0], np.cumsum(sizes)])


def _fair_share(descending: Sizes, num_groups: int) -> float:
    """Return the mean size of the groups that are left once each parent above that mean has its own."""
    remaining = np.cumsum(descending[::-1])[::-1][:num_groups]
    means = remaining / np.arange(num_groups, 0, -1)
    return float(means[np.argmax(descending[:num_groups] <= means)])


def _pack(
    sizes: Sizes, num_groups: int | None, limit: float, places: Locations | None, tolerance: float
) -> Groups:
    """Return each parent's group. Parents too large to share one are set aside first."""
    order = argsort(sizes.view(np.uint64), True)  # Positive floats are in the order of their bits.
    sizes = sizes[order]
    alone = int(np.sum(sizes > (limit if num_groups is None else _fair_share(sizes, num_groups))))
    group_of = np.empty(len(sizes), np.int32)
    group_of[order[:alone]] = np.arange(alone)
    order, sizes = order[alone:], sizes[alone:]
    if len(sizes):
        packed = _pack_under(sizes, limit) if num_groups is None else _pack_evenly(sizes, num_groups - alone)
        if places is not None:
            packed = _pack_locally(sizes, packed, limit, places, order, tolerance)
        group_of[order] = packed + alone
    return group_of


def _pack_evenly(sizes: Sizes, num_groups: int) -> Groups:
    return _trade(sizes, kernel.deal(sizes, num_groups, math.inf), sizes.sum() / num_groups * _EVEN_ENOUGH)


def _pack_under(sizes: Sizes, limit: float) -> Groups:
    fewest = min(max(math.ceil(sizes.sum() / limit), 1), len(sizes))
    even = _pack_evenly(sizes, fewest)
    if _largest(sizes, even) <= limit:
        return even
    grown = kernel.deal(sizes, fewest, limit)
    even = _pack_evenly(sizes, int(grown.max()) + 1)
    return even if _largest(sizes, even) <= limit else grown


def _pack_locally(
    sizes: Sizes, even: Groups, limit: float, places: Locations, order: NDArray[np.int64], tolerance: float
) -> Groups:
    """Return as many groups as ``even`` has, on the parents' hosts as far as that keeps them in tolerance."""
    num_groups, num_hosts = int(even.max()) + 1, len(places.names)
    mean = float(sizes.sum()) / num_groups
    # The margin keeps sums that are added in another order within the tolerance too.
    limit = min(limit, max(mean * (1 + tolerance) * (1 - 1e-9), _largest(sizes, even)))
    starts, hosts = take_parents(places.starts, places.hosts, num_hosts, order)
    if not len(hosts):
        return even
    hosts = _in_order_of_appearance(hosts, num_hosts)
    seats = kernel.count_seats(sizes, starts, hosts, num_hosts, num_groups, mean)
    local = _trade(sizes, kernel.deal_locally(sizes, starts, hosts, seats, limit, _REHEARSALS), limit)
    return local if _largest(sizes, local) <= limit else even


def _in_order_of_appearance(hosts: NDArray[np.int32], num_hosts: int) -> NDArray[np.int32]:
    """Renumber the hosts, so that ties fall the same way whatever they are called."""
    first_seen = np.full(num_hosts, len(hosts))
    np.minimum.at(first_seen, hosts, np.arange(len(hosts)))
    return np.argsort(np.argsort(first_seen)).astype(np.int32)[hosts]


def _trade(sizes: Sizes, group_of: Groups, goal: float) -> Groups:
    """Let the groups above ``goal`` trade parents with light ones, each round with another partner."""
    idle_rounds = 0
    for turn in range(_TRADING_ROUNDS):
        loads = np.bincount(group_of, sizes).astype(np.float64, copy=False)
        half = len(loads) // 2
        pairs = min(int(np.sum(loads > goal)), half)
        if not pairs or idle_rounds == 3:
            break
        ranked = np.argsort(loads, kind="stable")
        givers, takers = ranked[::-1][:pairs].copy(), ranked[(np.arange(pairs) + turn) % half]
        idle_rounds = 0 if kernel.trade(sizes, group_of, loads, givers, takers) else idle_rounds + 1
    return group_of


def _largest(sizes: Sizes, group_of: Groups) -> float:
    return float(np.bincount(group_of, sizes).max())


def _in_order_of_first_parent(group_of: Groups, weights: NDArray[Any]) -> Plan:
    num_groups = int(group_of.max()) + 1
    members, cuts = sort_by_label(group_of, num_groups)
    renumbered = np.empty(num_groups, np.int32)
    renumbered[np.argsort(members[cuts[:-1]])] = np.arange(num_groups)
    return Plan(len(weights), *sort_by_label(renumbered[group_of], num_groups), weights)
