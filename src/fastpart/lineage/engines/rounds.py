"""Plans a shuffle as rounds of bounded fan-out, so that it needs no task for each pair of partitions."""

from typing import NamedTuple

MAX_FAN_OUT = 32


class Round(NamedTuple):
    """Each task deals its rows into blocks of ``width`` neighbouring partitions.

    In the next round, a task takes the matching blocks of ``fan_in`` neighbouring tasks. Neighbours and stable
    splits keep every partition's rows in the order of their sources.
    """

    width: int
    fan_in: int


def plan_rounds(num_sources: int, num_parts: int) -> list[Round]:
    """Return as few rounds as the fan-out allows. The last has blocks of one partition.

    >>> plan_rounds(1000, 1000)
    [Round(width=32, fan_in=32), Round(width=1, fan_in=32)]
    """
    count = 1
    while MAX_FAN_OUT**count < num_parts:
        count += 1
    fan_out = next(each for each in range(1, MAX_FAN_OUT + 1) if each**count >= num_parts)
    rounds, rows = [], max(num_sources, 1)
    for width in (fan_out**power for power in reversed(range(count))):
        # Merge as many as still leaves each task no larger than a partition before or after the shuffle.
        columns = -(-num_parts // width)
        fan_in = rows if width == 1 else -(-rows // -(-max(min(num_sources, num_parts), 1) // columns))
        rounds.append(Round(width, fan_in))
        rows = -(-rows // fan_in)
    return rounds
