"""A dataset's actions, each as a task for `Job.run` or as a stream."""

import logging
from collections.abc import Iterable
from contextlib import closing
from functools import partial

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.progress import ProgressMeter, ProgressOption, open_progress
from fastpart.lineage.jobs import Job, PlanSource, read_partition
from fastpart.lineage.operators.base import PartitionedTable
from fastpart.lineage.operators.file_scans import FileScan
from fastpart.lineage.operators.scans import TableSlice
from fastpart.lineage.plan import Node
from fastpart.lineage.planner.pushdown import add_footer_metadata, drop_order, prune_columns

logger = logging.getLogger(__name__)


def collect_partitions(node: Node, job: Job) -> list[pa.Table]:
    node = add_footer_metadata(node)
    if job.client is not None:  # The rows must pickle.
        return [part.rows for part in job.run(node, read_partition)]
    return job.run(node, lambda _, batches: batches.read_all(), small_job_task=PartitionedTable.split)


def collect_table(node: Node, job: Job) -> pa.Table:
    return job.collect(add_footer_metadata(node))


def count_rows(node: Node, job: Job) -> int:
    if job.client is None and isinstance(node.scan, FileScan):
        num_rows = node.scan.count_rows()
        if num_rows is not None:
            logger.debug("The files' footers give the count, so no rows are read")
            ProgressMeter(job.progress, "Computing", 1).finish()
            return num_rows
    node = drop_order(prune_columns(node, (), keeps_order=False))
    return sum(job.run(node, _count_partition, small_job_task=lambda result: [result.rows.num_rows]))


def read_head(node: Node, num_rows: int, job: Job) -> pa.Table:
    if job.client is not None and num_rows:
        heads = job.run(node, partial(_read_partition_head, num_rows))
        return _take_first_rows(
            (batch for head in heads for batch in head.rows.to_batches()), node.schema, num_rows
        )
    with closing(stream_rows(node, job, job.progress)) as batches:  # type: ignore[type-var]
        return _take_first_rows(batches, node.schema, num_rows)


def open_reader(node: Node, job: Job, progress: ProgressOption) -> pa.RecordBatchReader:
    return pa.RecordBatchReader.from_batches(node.schema, stream_rows(node, job, progress))


def stream_rows(node: Node, job: Job, progress: ProgressOption) -> Batches:
    """A bar lasts from the first read until the stream ends or is dropped."""
    source = PlanSource(schema=node.schema, node=node, budget=job.budget)
    with open_progress(progress) as callback:
        meter = ProgressMeter(callback, "Computing", source.size)
        yield from source.batches(budget=job.budget, meter=meter)
        meter.finish()


def _take_first_rows(batches: Iterable[pa.RecordBatch], schema: pa.Schema, num_rows: int) -> pa.Table:
    """Read no batch beyond the one that completes the rows."""
    kept = []
    if num_rows:
        for batch in batches:
            kept.append(batch.slice(0, num_rows))
            num_rows -= kept[-1].num_rows
            if not num_rows:
                break
    return pa.Table.from_batches(kept, schema)


def _read_partition_head(num_rows: int, partition: int, batches: pa.RecordBatchReader) -> TableSlice:
    return TableSlice(_take_first_rows(batches, batches.schema, num_rows))


def _count_partition(partition: int, batches: pa.RecordBatchReader) -> int:
    return sum(batch.num_rows for batch in batches)
