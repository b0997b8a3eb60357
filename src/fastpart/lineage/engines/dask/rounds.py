"""Plans a shuffle as rounds of bounded fan-out, so that it needs no task for each pair of partitions."""

from typing import NamedTuple

from fastpart.lineage.arithmetic import divide_rounding_up

MAX_FAN_OUT = 32  # The most blocks that one task writes, unless it has many rows.
# Each block costs a Dask task. Where blocks stay this large, that costs less than another round would.
_LARGE_BLOCK_BYTES = 2 << 20
_MAX_LARGE_BLOCKS = 256
# Past this many source partitions, neighbours share a task, so that the scheduler's work does not grow with them.
MAX_SOURCE_TASKS = 4096


class Round(NamedTuple):
    """Each task splits its rows into blocks of ``width`` neighbouring partitions.

    In the next round, a task takes the matching blocks of ``fan_in`` neighbouring tasks. Neighbours and stable
    splits keep every partition's rows in the order of their sources.
    """

    width: int
    fan_in: int


def group_sources(num_partitions: int) -> list[range]:
    """Return the source partitions that each task of a shuffle's first round reads."""
    step = max(divide_rounding_up(num_partitions, MAX_SOURCE_TASKS), 1)
    return [range(start, min(start + step, num_partitions)) for start in range(0, num_partitions, step)]


def plan_rounds(num_sources: int, num_parts: int, num_bytes: int = 0) -> list[Round]:
    """Return as few rounds as the fan-out allows. The last has blocks of one partition.

    >>> plan_rounds(1000, 1000)
    [Round(width=32, fan_in=32), Round(width=1, fan_in=32)]
    >>> plan_rounds(40, 64, num_bytes=10**10)
    [Round(width=1, fan_in=40)]
    """
    num_large_blocks = num_bytes // max(num_sources, 1) // _LARGE_BLOCK_BYTES
    max_fan_out = max(MAX_FAN_OUT, min(num_large_blocks, _MAX_LARGE_BLOCKS))
    num_rounds = 1
    while max_fan_out**num_rounds < num_parts:
        num_rounds += 1
    fan_out = 1
    while fan_out**num_rounds < num_parts:
        fan_out += 1
    # With at least this many tasks in a round, none is larger than a partition before or after the shuffle.
    min_tasks = max(min(num_sources, num_parts), 1)
    rounds, source_groups = [], max(num_sources, 1)
    for rounds_left in reversed(range(num_rounds)):
        width = fan_out**rounds_left
        if width == 1:
            fan_in = source_groups
        else:
            partition_groups = divide_rounding_up(num_parts, width)
            fan_in = divide_rounding_up(source_groups, divide_rounding_up(min_tasks, partition_groups))
        rounds.append(Round(width, fan_in))
        source_groups = divide_rounding_up(source_groups, fan_in)
    return rounds
