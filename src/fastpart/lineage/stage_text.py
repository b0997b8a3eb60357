"""Describes a lineage's stages as text, for `Dataset.explain` and for the log."""

from typing import NamedTuple

from fastpart.lineage.dependencies import (
    CoalesceDependency,
    PruneDependency,
    RangeDependency,
    ShuffleDependency,
)
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import Stage

# A coalesce is drastic if it cuts the tasks at least this many times over, to at most a modest cluster's cores.
_DRASTIC_FACTOR = 8
_MAX_DRASTIC_TASKS = 32


class _Work(NamedTuple):
    """How many tasks the operations up to some node could run in, and the last of them that does any work."""

    num_tasks: int
    label: str


def describe_stages(stages: list[Stage]) -> str:
    lines = []
    for stage in stages:
        lines.append(describe_heading(stage))
        lines += [f"  {line}" for line in describe_operations(stage)]
        lines += [f"  ! {line}" for line in list_warnings(stage)]
    return "\n".join(lines)


def describe_heading(stage: Stage) -> str:
    heading = f"Stage {stage.id}: {stage.node.describe_count('task')}"
    parent_ids = sorted({parent.id for parent in stage.parents})
    if not parent_ids:
        return heading
    noun = "stage" if len(parent_ids) == 1 else "stages"
    return f"{heading}, after {noun} {', '.join(map(str, parent_ids))}"


def describe_operations(stage: Stage) -> list[str]:
    lines = [f"{_escape_unprintable(node.label)}: {node.describe_count('partition')}" for node in stage.nodes]
    return [*lines, f"-> {_describe_output(stage)}"]


def _describe_output(stage: Stage) -> str:
    shuffle = stage.output
    if not isinstance(shuffle, ShuffleDependency):
        return "result" if stage.kind == "result" else "sample for the sort's bounds"
    text = f"shuffle by {_escape_unprintable(', '.join(shuffle.by))}" if shuffle.by else "shuffle round robin"
    return f"{text}, combined first" if shuffle.map_side_combine else text


def list_warnings(stage: Stage) -> list[str]:
    """Point out each coalesce that takes the parallelism from the work before it."""
    lines: list[str] = []
    work_by_node: dict[Node, _Work] = {}
    for node in stage.nodes:
        before = [work_by_node[parent] for parent in node.narrow_parents if parent in work_by_node]
        possible_tasks, label = max(before, default=_Work(0, ""))
        tasks, dependency = node.max_partitions, next(iter(node.dependencies), None)
        if isinstance(dependency, RangeDependency):
            possible_tasks = sum(work.num_tasks for work in before)
        elif isinstance(dependency, PruneDependency):
            possible_tasks = min(possible_tasks, tasks)
        elif isinstance(dependency, CoalesceDependency) and _is_drastic(possible_tasks, tasks):
            lines += [
                f"Drastic coalesce: {_escape_unprintable(label)} runs in {node.describe_count('task')}, "
                f"not {possible_tasks:,}.",
                f"repartition({tasks}) keeps the {possible_tasks:,} tasks, at the cost of a shuffle.",
            ]
            continue
        does_work = node.step is not None or isinstance(node.scan, FileScan)
        if does_work and tasks >= possible_tasks:
            possible_tasks, label = tasks, node.label
        if possible_tasks:
            work_by_node[node] = _Work(possible_tasks, label)
    return lines


def _is_drastic(tasks_before: int, tasks_after: int) -> bool:
    return 0 < tasks_after <= min(tasks_before // _DRASTIC_FACTOR, _MAX_DRASTIC_TASKS)


def _escape_unprintable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
