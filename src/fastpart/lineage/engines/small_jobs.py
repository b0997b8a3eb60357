"""Runs all the partitions of a small job as one table, since a task costs more Python time than its few rows do.

Each scan and step says whether it can run so, and does the work itself. The rows are those that tasks would give.
"""

import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart.lineage.dependencies import Dependency, OneToOneDependency, ShuffleDependency
from fastpart.lineage.operators.base import MAX_SMALL_JOB_BYTES, PartitionedTable
from fastpart.lineage.operators.exchange import calls_user_code, shuffle_table
from fastpart.lineage.placement import resolve_partitioner
from fastpart.lineage.plan import Node
from fastpart.lineage.stages import list_parents_first
from fastpart.shuffle.routing import route_rows

# With fewer partitions than this, or more bytes in each, the tasks' own cost does not matter.
_MIN_PARTITIONS = 5
_MAX_BYTES_PER_PARTITION = 256 << 10
_MAX_NODES = 64  # Every node's rows are held until the job ends.


def explain_need_for_tasks(last: Node, budget: Budget) -> str | None:
    """Return why a plan must run as one task for each partition, or None if it is a small job."""
    nodes = _list_nodes(last)
    num_partitions = max(node.max_partitions for node in nodes)
    if num_partitions < _MIN_PARTITIONS:
        return "it has few partitions"
    if len(nodes) > _MAX_NODES:
        return "it has many steps"
    for node in nodes:
        if not _supports_small_jobs(node):
            return f"{node.label} runs on one partition at a time"
    input_bytes = sum(node.scan.estimate_decoded_bytes() for node in nodes if node.scan is not None)
    if input_bytes > min(
        _MAX_BYTES_PER_PARTITION * num_partitions, MAX_SMALL_JOB_BYTES, budget.spill_threshold_bytes // 4
    ):
        return "its input is large"
    return None


def run_small_job(last: Node, budget: Budget) -> PartitionedTable | None:
    """Return all the partitions of a small job, or None if a step turns out to make too many rows to hold."""
    results: dict[Node, PartitionedTable] = {}
    for node in _list_nodes(last):
        result = _run_node(node, [results[parent] for parent in node.parents], budget)
        if result is None:
            return None
        results[node] = result
    rows, offsets = results[last]
    return PartitionedTable(pa.Table.from_arrays(rows.columns, schema=last.schema), offsets)


def _list_nodes(last: Node) -> list[Node]:
    return list_parents_first(last, lambda node: node.parents)


def _supports_small_jobs(node: Node) -> bool:
    if node.scan is not None:
        return node.max_partitions > 0 and node.scan.supports_small_jobs
    if not all(map(_depends_only_on_values, node.dependencies)):
        return False
    return len(node.dependencies) == 1 if node.step is None else node.step.supports_small_jobs


def _depends_only_on_values(dependency: Dependency) -> bool:
    """Tell whether rows stay in their partition, or else move by their keys and through none of the user's code."""
    if isinstance(dependency, ShuffleDependency):
        return bool(dependency.by) and not calls_user_code(dependency.unsampled_spec)
    return isinstance(dependency, OneToOneDependency)


def _run_node(node: Node, parents: list[PartitionedTable], budget: Budget) -> PartitionedTable | None:
    if node.scan is not None:
        return node.scan.read_all(node.schema, budget)
    matches_by_key = node.step is not None and node.step.matches_by_key
    inputs = []
    for dependency, parent in zip(node.dependencies, parents, strict=True):
        if not isinstance(dependency, ShuffleDependency):
            inputs.append(parent)
        elif matches_by_key:
            dependency.bound_spec.map(
                parent.rows, None
            )  # The shuffle is skipped, but must refuse the same keys.
            inputs.append(parent)
        else:
            inputs.append(shuffle_table(dependency.bound_spec, parent.rows))
    if node.step is None:
        return inputs[0]
    result = node.step.run_on_all(inputs, node.schema, budget)
    if result is not None and matches_by_key:
        return _partition_result(node, result.rows)
    return result


def _partition_result(node: Node, rows: pa.Table) -> PartitionedTable:
    """Move rows to the partitions of the node's placement, and keep their order within each."""
    from fastpart.shuffle.bound_spec import BoundSpec
    from fastpart.shuffle.spec import ShuffleSpec

    placement = node.placement
    assert placement is not None
    spec = BoundSpec(
        ShuffleSpec(resolve_partitioner(placement.rule), placement.keys, placement.types), node.schema
    )
    block, ids = spec.map(rows, None)
    return PartitionedTable(*route_rows(block, ids, spec.num_parts))
