"""Groups of even size, which Spark cannot make: it counts parents and ignores their sizes."""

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
from fastpart.grouping.plan import Plan, assign_hosts, contiguous_plan

Sizes = NDArray[np.float64]
Groups = NDArray[np.int32]

# Stands in for a size of 0, so that empty parents spread out and a group with no load is one with no parent.
_SIZE_OF_EMPTY_PARENT = 1e-200
# Each round of swaps, and each trial pass that spreads parents over their hosts, is one pass over the parents. More of them gain little.
_SWAP_ROUNDS = 16
_TRIAL_PASSES = 3
_MAX_IDLE_ROUNDS = 3  # Swapping stops after this many rounds in a row without a gain.
_EVEN_ENOUGH = 1.0001  # The largest group over the mean, below which nothing is swapped.


def balance(
    sizes: Any,
    num_groups: int | None = None,
    locations: Any = None,
    keep_order: bool = False,
    *,
    target_size: float | str | None = None,
    tolerance: float = 0.05,
) -> Plan:
    """Group partitions or files so that the groups' total sizes are as even as possible.

    No group is empty, and the same arguments always give the same plan.

    Args:
        sizes: The size of each input, in any unit.
        num_groups: The number of groups. There are never more than there are inputs.
        locations: Each input's preferred hosts, as in `coalesce`.
        keep_order: Whether each group must be a run of consecutive inputs. The largest group is then as small as
            possible, and ``locations`` only decides each group's host.
        target_size: The maximum size of a group, to give instead of ``num_groups``. An input that is larger gets a
            group of its own.
        tolerance: The fraction by which a group may exceed the mean size in order to keep inputs on their hosts.

    Returns:
        A `Plan`.

    Raises:
        ValueError: Both or neither of ``num_groups`` and ``target_size`` are given, a size is negative or not finite,
            or ``sizes`` and ``locations`` differ in length.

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
    parent_hosts = None if locations is None else read_locations(locations)
    if parent_hosts is not None and parent_hosts.num_parents != len(weights):
        raise ValueError(
            f"sizes and locations differ in length: {len(weights)} sizes, {parent_hosts.num_parents} locations"
        )
    if not len(weights):
        return contiguous_plan(np.zeros(1, np.int64), weights)
    if parent_hosts is not None and not len(parent_hosts.hosts):
        parent_hosts = None

    loads = np.maximum(weights, _SIZE_OF_EMPTY_PARENT, dtype=np.float64)
    if num_groups is not None:
        num_groups = min(num_groups, len(loads))
    if keep_order:
        plan = contiguous_plan(_cut_contiguous(loads, num_groups, limit), weights)
    else:
        plan = _build_plan(_pack(loads, num_groups, limit, parent_hosts, tolerance), weights)
    if parent_hosts is None:
        return plan
    members = plan._members.astype(np.int64)
    starts, hosts = take_parents(parent_hosts.starts, parent_hosts.hosts, len(parent_hosts.names), members)
    host_of = choose_hosts(starts, hosts, len(parent_hosts.names), loads[members], plan._cuts)
    return assign_hosts(plan, parent_hosts, plan.assignment, host_of)


def _cut_contiguous(sizes: Sizes, num_groups: int | None, limit: float) -> NDArray[np.int64]:
    """Return the boundaries of the contiguous groups whose largest is as small as it can be."""
    totals = _running_sum(sizes)
    if num_groups is None:
        num_groups, low = kernel.count_runs(totals, limit), 0.0
    else:
        low, limit = float(np.diff(totals).max()), float(totals[-1])
    limit = kernel.least_limit(totals, num_groups, low, limit)
    # One huge parent sets the limit, and leaves the other groups free. They should still be even.
    shares = _running_sum(np.minimum(sizes, _find_fair_share(np.sort(sizes)[::-1], num_groups)))
    return kernel.cut_runs(totals, shares, num_groups, limit)


def _running_sum(sizes: Sizes) -> Sizes:
    return np.concatenate([[0.0], np.cumsum(sizes)])


def _find_fair_share(descending: Sizes, num_groups: int) -> float:
    """Return the mean size of the groups that are left once each parent above that mean has its own."""
    remaining = np.cumsum(descending[::-1])[::-1][:num_groups]
    means = remaining / np.arange(num_groups, 0, -1)
    return float(means[np.argmax(descending[:num_groups] <= means)])


def _pack(
    sizes: Sizes, num_groups: int | None, limit: float, parent_hosts: Locations | None, tolerance: float
) -> Groups:
    """Return each parent's group. Parents too large to share one are set aside first."""
    order = argsort(sizes.view(np.uint64), True)  # Positive floats are in the order of their bits.
    sizes = sizes[order]
    max_shared_size = limit if num_groups is None else _find_fair_share(sizes, num_groups)
    num_alone = int(np.sum(sizes > max_shared_size))
    group_of = np.empty(len(sizes), np.int32)
    group_of[order[:num_alone]] = np.arange(num_alone)
    order, sizes = order[num_alone:], sizes[num_alone:]
    if len(sizes):
        packed = (
            _pack_under_limit(sizes, limit)
            if num_groups is None
            else _pack_evenly(sizes, num_groups - num_alone)
        )
        if parent_hosts is not None:
            packed = _pack_by_host(sizes, packed, limit, parent_hosts, order, tolerance)
        group_of[order] = packed + num_alone
    return group_of


def _pack_evenly(sizes: Sizes, num_groups: int) -> Groups:
    """Give each parent, largest first, to the smallest group so far. Then improve on that by swaps."""
    group_of = kernel.deal(sizes, num_groups, math.inf)
    return _swap_parents(sizes, group_of, goal=sizes.sum() / num_groups * _EVEN_ENOUGH)


def _pack_under_limit(sizes: Sizes, limit: float) -> Groups:
    """Return few groups that each fit ``limit``, and even ones where those fit too."""
    fewest = min(max(math.ceil(sizes.sum() / limit), 1), len(sizes))
    even = _pack_evenly(sizes, fewest)
    if _measure_largest_group(sizes, even) <= limit:
        return even
    grown = kernel.deal(sizes, fewest, limit)
    even = _pack_evenly(sizes, int(grown.max()) + 1)
    return even if _measure_largest_group(sizes, even) <= limit else grown


def _pack_by_host(
    sizes: Sizes,
    even: Groups,
    limit: float,
    parent_hosts: Locations,
    order: NDArray[np.int64],
    tolerance: float,
) -> Groups:
    """Return as many groups as ``even`` has, on the parents' hosts as far as that keeps them in tolerance."""
    num_groups, num_hosts = int(even.max()) + 1, len(parent_hosts.names)
    mean = float(sizes.sum()) / num_groups
    # The margin keeps sums that are added in another order within the tolerance too.
    limit = min(limit, max(mean * (1 + tolerance) * (1 - 1e-9), _measure_largest_group(sizes, even)))
    starts, hosts = take_parents(parent_hosts.starts, parent_hosts.hosts, num_hosts, order)
    if not len(hosts):
        return even
    hosts = _renumber_hosts(hosts, num_hosts)
    groups_per_host = kernel.count_seats(sizes, starts, hosts, num_hosts, num_groups, mean)
    local = _swap_parents(
        sizes, kernel.deal_locally(sizes, starts, hosts, groups_per_host, limit, _TRIAL_PASSES), limit
    )
    return local if _measure_largest_group(sizes, local) <= limit else even


def _renumber_hosts(hosts: NDArray[np.int32], num_hosts: int) -> NDArray[np.int32]:
    """Renumber the hosts, so that ties fall the same way whatever they are called."""
    first_seen = np.full(num_hosts, len(hosts))
    np.minimum.at(first_seen, hosts, np.arange(len(hosts)))
    return np.argsort(np.argsort(first_seen)).astype(np.int32)[hosts]


def _swap_parents(sizes: Sizes, group_of: Groups, goal: float) -> Groups:
    """Let the groups above ``goal`` swap parents with small ones, each round with another partner."""
    idle_rounds = 0
    for turn in range(_SWAP_ROUNDS):
        loads = np.bincount(group_of, sizes).astype(np.float64, copy=False)
        half = len(loads) // 2
        pairs = min(int(np.sum(loads > goal)), half)
        if not pairs or idle_rounds == _MAX_IDLE_ROUNDS:
            break
        ranked = np.argsort(loads, kind="stable")
        givers, takers = ranked[::-1][:pairs].copy(), ranked[(np.arange(pairs) + turn) % half]
        idle_rounds = 0 if kernel.trade(sizes, group_of, loads, givers, takers) else idle_rounds + 1
    return group_of


def _measure_largest_group(sizes: Sizes, group_of: Groups) -> float:
    return float(np.bincount(group_of, sizes).max())


def _build_plan(group_of: Groups, weights: NDArray[Any]) -> Plan:
    """Return the plan, with its groups numbered in the order of their first parents."""
    num_groups = int(group_of.max()) + 1
    members, cuts = sort_by_label(group_of, num_groups)
    renumbered = np.empty(num_groups, np.int32)
    renumbered[np.argsort(members[cuts[:-1]])] = np.arange(num_groups)
    return Plan(len(weights), *sort_by_label(renumbered[group_of], num_groups), weights)
