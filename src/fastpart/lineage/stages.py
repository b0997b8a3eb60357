"""Cuts a lineage into stages. Like every walk of a lineage, it keeps its own stack, so depth is no limit."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from fastpart._sizes import format_count
from fastpart.lineage.dependencies import ShuffleDependency
from fastpart.lineage.placement import PendingRanges

if TYPE_CHECKING:
    from fastpart.lineage.dataset import Dataset

Vertex = TypeVar("Vertex", bound=Hashable)


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    """Operations that run together, with one task for each partition of ``dataset``, the last of them.

    Its ``kind`` says where their rows go: to a "shuffle", a "sample" for a sort's bounds, or the "result".
    """

    id: int
    dataset: "Dataset"
    parents: tuple["Stage", ...]
    _output: ShuffleDependency | PendingRanges | None
    _members: tuple["Dataset", ...] = field(repr=False)  # Each after its parents.

    @property
    def kind(self) -> str:
        if self._output is None:
            return "result"
        return "shuffle" if isinstance(self._output, ShuffleDependency) else "sample"

    @property
    def num_tasks(self) -> int:
        return self.dataset.num_partitions

    @property
    def operations(self) -> list[str]:
        return [member._label for member in self._members]

    def __repr__(self) -> str:
        return f"<Stage {self.id}: {counted(self.dataset, 'task')}, {self.kind}>"


def counted(dataset: "Dataset", noun: str) -> str:
    """Say how many partitions there are, without sampling to find out."""
    count = dataset._count
    if isinstance(count, PendingRanges) and count.found is None:
        return f"up to {count.n:,} {noun}s"
    return format_count(dataset.num_partitions, noun)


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


def narrow_parents(dataset: "Dataset") -> list["Dataset"]:
    return [each.parent for each in dataset._dependencies if not isinstance(each, ShuffleDependency)]


def cut_stages(last: "Dataset | PendingRanges") -> list[Stage]:
    """Return the stages that compute a dataset or a sample, in running order."""

    def dataset_of(output: Any) -> "Dataset":
        if isinstance(output, PendingRanges):
            return output.keys
        return output.parent if isinstance(output, ShuffleDependency) else output

    @cache
    def members(output: Any) -> tuple["Dataset", ...]:
        return tuple(parents_first(dataset_of(output), narrow_parents))

    def needs(output: Any) -> list[Any]:
        links = [each for member in members(output) for each in member._dependencies]
        shuffles = [each for each in links if isinstance(each, ShuffleDependency)]
        is_sorting = isinstance(output, ShuffleDependency) and isinstance(output._rule, PendingRanges)
        return [*shuffles, output._rule] if is_sorting else shuffles

    stages: dict[Any, Stage] = {}
    for output in parents_first(last, needs):
        parents = tuple(stages[each] for each in needs(output))
        kind = output if isinstance(output, ShuffleDependency | PendingRanges) else None
        stages[output] = Stage(len(stages), dataset_of(output), parents, kind, members(output))
    return list(stages.values())
