"""Plans the scan that a query asks for: some columns of the files in which its condition may be true."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from fastpart import _compute as pc
from fastpart.io.scan.pruning import ExpressionFilter
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.lineage.jobs import Job
from fastpart.lineage.operators.expressions import Filter
from fastpart.lineage.operators.file_scans import FileGroup, FileScan
from fastpart.lineage.plan import Node, plan_bucket_scan, plan_scan
from fastpart.lineage.planner.pushdown import plan_filter_step, prune_columns

_DECODED_BYTES_PER_STORED_BYTE = 2  # A usual ratio. It only sizes tasks, and does not bound memory.


class Condition:
    """A pyarrow expression that has been checked against a table's columns. None passes every row.

    Attributes:
        for_skipping: What tells which files and row groups need not be read, if the expression can tell.
    """

    def __init__(self, expression: "pc.Expression | None", schema: pa.Schema) -> None:
        self._step = None if expression is None else Filter(expression, schema)
        self._columns = [] if self._step is None else self._step.input_columns
        self.for_skipping: ExpressionFilter | None = None
        if self._step is not None and self._columns is not None:
            self.for_skipping = ExpressionFilter.of(self._step.expression, schema, self._columns)

    def add_columns_to(self, columns: Sequence[str] | None) -> list[str] | None:
        """Return these columns and those that the expression needs. None stands for all, in the table's order."""
        if columns is None or self._columns is None:
            return None
        return list(dict.fromkeys([*columns, *self._columns]))

    def apply(self, node: Node) -> Node:
        return node if self._step is None else plan_filter_step(node, "filter", self._step)


def plan_table_scan(
    table: BucketedFiles,
    columns: Sequence[str] | None,
    condition: ExpressionFilter | None,
    *,
    stops_early: bool = False,
) -> Node:
    """Return a scan of at least these columns, and of at least the rows that pass ``condition``.

    The rows come bucket by bucket and file by file. If the reader ``stops_early``, each task has one file, so that
    few are opened in vain.
    """
    scan = plan_bucket_scan(table).scan
    assert isinstance(scan, FileScan)
    if condition is not None:
        scan = scan.with_filter(condition)
    task_bytes = 0 if stops_early else _choose_task_bytes(scan, table.files.schema, columns)
    groups = [task for group in scan.groups for task in _split_group(group, task_bytes)]
    # A query engine expects no order, so a bucket's files are not merged.
    bucket_spec = table.bucket_spec and replace(table.bucket_spec, order=())
    node = plan_scan("read", table.files, FileScan(groups, bucket_spec=bucket_spec))
    return node if columns is None else prune_columns(node, columns)


def _choose_task_bytes(scan: FileScan, schema: pa.Schema, columns: Sequence[str] | None) -> int:
    """Return the bytes of files that decode to about one batch, which is as far as a thread reads ahead of a stream."""
    budget = Job.of().budget
    num_columns = len(schema) if columns is None else max(len(columns), 1)
    bytes_per_batch = budget.batch_bytes * len(schema) // (num_columns * _DECODED_BYTES_PER_STORED_BYTE)
    return min(bytes_per_batch, int(scan.sizes.sum()) // budget.threads + 1)


def _split_group(group: FileGroup, task_bytes: int) -> list[FileGroup]:
    """Cut a bucket's files into equally long runs of about ``task_bytes``, with at least one file in each."""
    files = group.fragments
    num_tasks = min(sum(file.size for file in files) // max(task_bytes, 1) + 1, len(files))
    return [
        group._replace(fragments=files[task * len(files) // num_tasks : (task + 1) * len(files) // num_tasks])
        for task in range(num_tasks)
    ]
