"""The answer that every planner gives."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastpart._kernels.grouping.locations import find_local
from fastpart.grouping.inputs import read_sizes
from fastpart.grouping.locations import Host, Locations


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """A grouping of input (parent) partitions, as `coalesce`, `coalesce_adaptive` and `balance` return it.

    ``len(plan)`` is the number of groups. Pass a plan to `Dataset.coalesce` to apply it.

    >>> plan = fp.coalesce([["a"], ["b"], ["a"], ["a", "b"], ["a"]], 2, balance_slack=1)
    >>> plan
    <Plan: 5 parents in 2 groups of 2 to 3 parents, imbalance 1.200, 100.0% local>
    >>> plan.groups, plan.hosts
    ([[0, 2, 4], [1, 3]], ['a', 'b'])
    """

    _num_parents: int
    _members: NDArray[np.int32]  # The parents, group after group.
    _cuts: NDArray[np.int64]  # Where each group starts in _members, and where the last one ends.
    _weights: NDArray[Any] | None = None
    _hosts: tuple[Host | None, ...] | None = None
    _local: NDArray[np.int8] | None = None  # By parent: 1 on its group's host, 0 elsewhere, -1 nowhere.

    def __len__(self) -> int:
        return len(self._cuts) - 1

    @cached_property
    def groups(self) -> list[list[int]]:
        """A list of the parent partition ids in each group, in the order in which the group reads them."""
        return [self._members[start:stop].tolist() for start, stop in pairwise(self._cuts.tolist())]

    @cached_property
    def hosts(self) -> list[Host | None]:
        """Each group's preferred host, or None for a group that has none."""
        return list(self._hosts or [None] * len(self))

    @cached_property
    def assignment(self) -> NDArray[np.int32]:
        """The group of each parent. It is -1 for an empty parent that `coalesce_adaptive` leaves out, as Spark does."""
        assignment = np.full(self._num_parents, -1, np.int32)
        assignment[self._members] = np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self._cuts))
        assignment.flags.writeable = False
        return assignment

    @cached_property
    def sizes(self) -> NDArray[Any]:
        """Each group's total size or, if the plan was made without sizes, its number of parents."""
        if self._weights is None:
            sizes = np.diff(self._cuts)
        else:
            sizes = np.add.reduceat(self._weights[self._members], self._cuts[:-1])
        sizes.flags.writeable = False
        return sizes

    @property
    def imbalance(self) -> float:
        """The largest group's size divided by the mean size. It is 1.0 if all groups are empty."""
        total = float(self.sizes.sum())
        return float(self.sizes.max()) * len(self) / total if total else 1.0

    @property
    def locality(self) -> float:
        """The fraction, by size, of the parents with preferred hosts that run on one of them. It is 1.0 if none has
        any.
        """
        if self._local is None:
            return 1.0
        located, local = self._local >= 0, self._local > 0
        if self._weights is not None and (total := self._weights[located].sum()):
            return float(self._weights[local].sum() / total)
        return float(local.sum() / located.sum())

    def weigh(self, sizes: Any) -> Self:
        """Return a plan with the same groups, whose ``sizes``, ``imbalance`` and ``locality`` use the given sizes.

        Args:
            sizes: The size of each parent partition.

        Raises:
            ValueError: There is not exactly one size for each parent, or a size is negative or not finite.

        >>> fp.coalesce(4, 2).weigh([9, 7, 3, 1]).imbalance
        1.6
        """
        weights = read_sizes(sizes)
        if len(weights) != self._num_parents:
            raise ValueError(f"there are {len(weights)} sizes, but the plan has {self._num_parents} parents")
        return replace(self, _weights=weights)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (
            (self._num_parents, self._hosts) == (other._num_parents, other._hosts)
            and np.array_equal(self._members, other._members)
            and np.array_equal(self._cuts, other._cuts)
        )

    def __hash__(self) -> int:
        return hash((self._members.tobytes(), self._cuts.tobytes(), self._hosts))

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves out the cached lists, which are far larger than the arrays.
        return Plan, (self._num_parents, self._members, self._cuts, self._weights, self._hosts, self._local)

    def __repr__(self) -> str:
        if not len(self):
            return "<Plan: no parents>"
        ends = dict.fromkeys(_format_number(size) for size in (self.sizes.min(), self.sizes.max()))
        spread = " to ".join(ends)
        spread = f"size {spread}" if self._weights is not None else _format_count(spread, "parent")
        local = "" if self._local is None else f", {self.locality:.1%} local"
        return (
            f"<Plan: {_format_count(f'{self._num_parents:,}', 'parent')} in {_format_count(f'{len(self):,}', 'group')} "
            f"of {spread}, imbalance {self.imbalance:.3f}{local}>"
        )


def contiguous_plan(cuts: NDArray[np.int64], weights: NDArray[Any] | None = None) -> Plan:
    """Return the plan whose group ``g`` is the parents ``cuts[g]`` up to ``cuts[g + 1]``."""
    return Plan(int(cuts[-1]), np.arange(cuts[-1], dtype=np.int32), cuts, weights)


def assign_hosts(
    plan: Plan, locations: Locations, group_of: NDArray[np.int32], host_of: NDArray[np.int32]
) -> Plan:
    """Return ``plan``, whose assignment is ``group_of``, with each group on its numbered host (-1: none)."""
    return replace(
        plan,
        _hosts=tuple([locations.names[host] if host >= 0 else None for host in host_of.tolist()]),
        _local=find_local(locations.starts, locations.hosts, group_of, host_of),
    )


def _format_number(size: float) -> str:
    return f"{size:,.0f}" if size >= 1000 else f"{size:.4g}"


def _format_count(count: str, noun: str) -> str:
    return f"{count} {noun}{'' if count == '1' else 's'}"
