"""Cuts a lineage into stages. Like every walk of a lineage, it keeps its own stack, so depth is no limit."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.placement import PendingRanges
from fastpart.lineage.plan import Node

Vertex = TypeVar("Vertex", bound=Hashable)


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """A group of operations that run together between shuffles, as `Dataset.stages` lists them.

    Attributes:
        id: The stage's position in the running order, counted from 0.
        parents: The stages that must finish before this one starts.
        kind: What the stage produces: "shuffle" data, a "sample" for a sort's range bounds, or the "result".
        num_tasks: The number of tasks, which is the number of partitions of the last operation.
        operations: A label for each operation.
    """

    id: int
    node: Node
    parents: tuple["Stage", ...]
    output: ShuffleDependency | PendingRanges | None
    nodes: tuple[Node, ...] = field(repr=False)  # Each after its parents.

    @property
    def kind(self) -> Literal["shuffle", "sample", "result"]:
        if self.output is None:
            return "result"
        return "shuffle" if isinstance(self.output, ShuffleDependency) else "sample"

    @property
    def num_tasks(self) -> int:
        return self.node.num_partitions

    @property
    def operations(self) -> list[str]:
        return [node.label for node in self.nodes]

    def __repr__(self) -> str:
        return f"<Stage {self.id}: {self.node.describe_count('task')}, {self.kind}>"


def list_parents_first(root: Vertex, parents_of: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """Return all that ``root`` reaches, once each, with each after its parents and earlier parents first."""
    order, seen = [], {root}
    stack = [(root, iter(parents_of(root)))]
    while stack:
        vertex, parents = stack[-1]
        unseen = next((parent for parent in parents if parent not in seen), None)
        if unseen is None:
            order.append(vertex)
            stack.pop()
        else:
            seen.add(unseen)
            stack.append((unseen, iter(parents_of(unseen))))
    return order


def cut_stages(last: Node | PendingRanges) -> list[Stage]:
    """Return the stages that compute a node or a sample, in running order."""
    # A stage is known by its target: the shuffle that it writes, the ranges that it samples, or the result's node.

    def find_last_node(target: Any) -> Node:
        if isinstance(target, PendingRanges):
            return target.keys
        return target.parent if isinstance(target, ShuffleDependency) else target

    nodes_by_target: dict[Any, list[Node]] = {}
    needed_by_target: dict[Any, list[Any]] = {}

    def visit_target(target: Any) -> list[Any]:
        """Record the nodes of a target's stage, and return the targets that it waits for."""
        nodes = nodes_by_target[target] = list_parents_first(
            find_last_node(target), lambda node: node.narrow_parents
        )
        dependencies = [dependency for node in nodes for dependency in node.dependencies]
        needed: list[Any] = [link for link in dependencies if isinstance(link, ShuffleDependency)]
        if isinstance(target, ShuffleDependency) and isinstance(target.rule, PendingRanges):
            needed.append(target.rule)
        needed_by_target[target] = needed
        return needed

    stages: dict[Any, Stage] = {}
    for target in list_parents_first(last, visit_target):
        stages[target] = Stage(
            id=len(stages),
            node=find_last_node(target),
            parents=tuple(stages[needed] for needed in needed_by_target[target]),
            output=None if isinstance(target, Node) else target,
            nodes=tuple(nodes_by_target[target]),
        )
    return list(stages.values())


def find_last_readers(stages: list[Stage]) -> dict[ShuffleDependency, int]:
    """Return the id of the last stage that reads each shuffle."""
    return {
        parent.output: stage.id
        for stage in stages
        for parent in stage.parents
        if isinstance(parent.output, ShuffleDependency)
    }
