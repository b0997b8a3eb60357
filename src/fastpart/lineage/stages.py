"""Cuts a lineage into stages. Like every walk of a lineage, it keeps its own stack, so depth is no limit."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.placement import PendingRanges
from fastpart.lineage.plan import Node

Vertex = TypeVar("Vertex", bound=Hashable)


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """Operations that run together, with one task for each partition of the last of them.

    Attributes:
        id: Its place in the running order.
        parents: The stages that it waits for.
        kind: Where its rows go: to a "shuffle", a "sample" for a sort's bounds, or the "result".
        num_tasks, operations: The number of its tasks, and a label for each operation.
    """

    id: int
    node: Node
    parents: tuple["Stage", ...]
    output: ShuffleDependency | PendingRanges | None
    members: tuple[Node, ...] = field(repr=False)  # Each after its parents.

    @property
    def kind(self) -> str:
        if self.output is None:
            return "result"
        return "shuffle" if isinstance(self.output, ShuffleDependency) else "sample"

    @property
    def num_tasks(self) -> int:
        return self.node.num_partitions

    @property
    def operations(self) -> list[str]:
        return [member.label for member in self.members]

    def __repr__(self) -> str:
        return f"<Stage {self.id}: {self.node.counted('task')}, {self.kind}>"


def parents_first(root: Vertex, parents_of: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """Return all that ``root`` reaches, once each, with each after its parents and earlier parents first."""
    order, seen, path = [], {root}, [(root, iter(parents_of(root)))]
    while path:
        for parent in path[-1][1]:
            if parent not in seen:
                seen.add(parent)
                path.append((parent, iter(parents_of(parent))))
                break
        else:
            order.append(path.pop()[0])
    return order


def cut_stages(last: Node | PendingRanges) -> list[Stage]:
    """Return the stages that compute a node or a sample, in running order."""

    def node_of(output: Any) -> Node:
        if isinstance(output, PendingRanges):
            return output.keys
        return output.parent if isinstance(output, ShuffleDependency) else output

    @cache
    def members(output: Any) -> tuple[Node, ...]:
        return tuple(parents_first(node_of(output), lambda node: node.narrow_parents))

    def needs(output: Any) -> list[Any]:
        links = [each for member in members(output) for each in member.dependencies]
        shuffles = [each for each in links if isinstance(each, ShuffleDependency)]
        is_sorting = isinstance(output, ShuffleDependency) and isinstance(output.rule, PendingRanges)
        return [*shuffles, output.rule] if is_sorting else shuffles

    stages: dict[Any, Stage] = {}
    for output in parents_first(last, needs):
        parents = tuple(stages[each] for each in needs(output))
        kind = output if isinstance(output, ShuffleDependency | PendingRanges) else None
        stages[output] = Stage(len(stages), node_of(output), parents, kind, members(output))
    return list(stages.values())


def last_readers(stages: list[Stage]) -> dict[ShuffleDependency, int]:
    """Return the id of the last stage that reads each shuffle."""
    return {
        parent.output: stage.id
        for stage in stages
        for parent in stage.parents
        if isinstance(parent.output, ShuffleDependency)
    }
