"""What Spark does in ``coalesce``, ``repartition`` and adaptive execution."""

import math
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._checks import check_choice, check_count
from fastpart._kernels.grouping.coalesce import deal_rows, merge_small_runs, pick_bins, round_robin_start
from fastpart._sizes import parse_size
from fastpart.grouping.inputs import MAX_PARENTS, read_share, read_sizes
from fastpart.grouping.locations import read_locations
from fastpart.grouping.plan import Plan, assign_hosts, contiguous_plan


def coalesce(parents: Any, num_groups: int, *, balance_slack: float = 0.1) -> Plan:
    """Compute which partitions Spark's ``RDD.coalesce`` merges, and on which hosts, in Spark 3 and 4.

    Args:
        parents: The number of input partitions, or each one's preferred hosts. Hosts are lists of names, an Arrow list
            column, or a 2-D array of host numbers that is padded with -1.
        num_groups: The number of output partitions. There are never more than there are inputs.
        balance_slack: Spark's trade-off between balance (0) and data locality (1). A partition leaves its preferred
            hosts for a randomly chosen group if that group is smaller by this fraction of all input partitions.

    Returns:
        A `Plan`.

    >>> fp.coalesce(10, 3).groups
    [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]
    >>> plan = fp.coalesce([["a"], ["a"], ["b"], ["b"], ["a", "b"], [], ["c"], ["b"]], 2)
    >>> plan.groups, plan.hosts
    ([[0, 1, 4, 6], [2, 3, 5, 7]], ['a', 'b'])
    """
    num_groups = check_count(num_groups, "the number of groups")
    balance_slack = read_share(balance_slack, "balance_slack")
    locations = None if isinstance(parents, Number) else read_locations(parents)
    num_parents = check_count(
        parents if locations is None else locations.num_parents,
        "the number of parents",
        low=0,
        high=MAX_PARENTS,
    )
    num_groups = min(num_groups, num_parents)
    if locations is None or not len(locations.hosts):
        return contiguous_plan(np.arange(num_groups + 1, dtype=np.int64) * num_parents // max(num_groups, 1))
    # Twice the draws that a coupon collector expects to need to see as many hosts as there are groups.
    coupons = 2 * int(math.log(num_groups) * num_groups + num_groups + 0.5)
    slack = int(balance_slack * num_parents)
    members, cuts, group_of, host_of = pick_bins(
        locations.starts, locations.hosts, len(locations.names), num_groups, coupons, slack
    )
    return assign_hosts(Plan(num_parents, members, cuts), locations, group_of, host_of)


def coalesce_adaptive(
    sizes: Any, advisory_size: int | str = 64 << 20, min_size: int | str = 1 << 20, min_partitions: int = 1
) -> Plan:
    """Compute which adjacent shuffle partitions Spark SQL's adaptive query execution (AQE) merges.

    Args:
        sizes: Each partition's size in bytes. For a join, pass one row of sizes for each shuffle. These are the sizes
            of Spark's compressed shuffle files, which are each task's "Shuffle Read Size" in a run with coalescing off.
            The bytes that `skew` reports are Arrow's, and are often several times larger.
        advisory_size: The size that a merged partition aims for (``spark.sql.adaptive.advisoryPartitionSizeInBytes``).
        min_size: A merged partition that is smaller than this is joined to a neighbour.
        min_partitions: The target size is lowered if it would leave fewer partitions than this. By default Spark uses
            the number of cores in the cluster.

    Returns:
        A `Plan`.

    Raises:
        ValueError: A size is negative, or is not a whole number.

    >>> fp.coalesce_adaptive([30, 30, 30, 5, 90, 0, 0, 3], advisory_size=64, min_size=10).groups
    [[0, 1], [2, 3], [4, 5, 6, 7]]
    """
    advisory_size = parse_size(advisory_size, "advisory_size")
    min_size = parse_size(min_size, "min_size", low=0)
    min_partitions = check_count(min_partitions, "min_partitions")
    given = read_sizes(sizes, allow_rows=True)
    weights = given.astype(np.int64, copy=False)
    fractional = np.flatnonzero(weights != given)
    if len(fractional):
        raise ValueError(f"sizes must be whole bytes, but parent {fractional[0]} has {given[fractional[0]]}")
    if not len(weights):
        return contiguous_plan(np.zeros(1, np.int64), weights)
    target_size = max(min_size, min(advisory_size, math.ceil(float(weights.sum()) / min_partitions)))
    starts, stops = merge_small_runs(weights, target_size, min_size).T
    # Spark skips runs that hold nothing, so the members may have gaps.
    cuts = np.concatenate([[0], np.cumsum(stops - starts)])
    members = np.arange(cuts[-1]) + np.repeat(starts - cuts[:-1], stops - starts)
    return Plan(len(weights), members.astype(np.int32), cuts, weights)


def round_robin(
    num_rows: int, n: int, source: int = 0, batch: int = 1, *, first_row: int = 0, spark: str = "4"
) -> NDArray[np.int32]:
    """Compute the partition to which Spark's ``RDD.repartition`` sends each row of one input partition.

    Args:
        num_rows: The number of rows.
        n: The number of output partitions.
        source: The id of the input partition, which decides where the first row goes.
        batch: How many consecutive rows go to the same partition: 1 in Scala, and 10 in PySpark.
        first_row: The number of rows that precede these in the input partition.
        spark: The Spark version: "4" or "3.5", which behave alike, or "3.3".

    Returns:
        An int32 NumPy array of partition ids.

    >>> fp.round_robin(6, 8, source=2).tolist()
    [0, 1, 2, 3, 4, 5]
    >>> np.bincount(fp.round_robin(20, 8, batch=10), minlength=8).tolist()
    [0, 0, 10, 10, 0, 0, 0, 0]
    """
    num_rows = check_count(num_rows, "num_rows", low=0, high=2**62)
    first_row = check_count(first_row, "first_row", low=0, high=2**62)
    n = check_count(n, "the number of partitions")
    source = check_count(source, "source", low=0)
    batch = check_count(batch, "batch")
    check_choice(spark, "spark", ["4", "3.5", "3.3"])
    ids = np.empty(num_rows, np.int32)
    deal_rows(ids, round_robin_start(source, n, spark != "3.3") + 1, n, batch, first_row)
    return ids
