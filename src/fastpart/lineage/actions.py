"""What a dataset's actions run."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import pairwise

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.progress import ProgressMeter
from fastpart.lineage.engines.small_jobs import Whole, run_at_once
from fastpart.lineage.jobs import Job, PlanSource
from fastpart.lineage.operators.scans import FileScan, Slice
from fastpart.lineage.plan import Node
from fastpart.lineage.pushdown import only, with_footers


def tables(node: Node, job: Job) -> list[pa.Table]:
    if small := _at_once(node := with_footers(node), job):
        return [small.rows.slice(start, stop - start) for start, stop in pairwise(small.bounds.tolist())]
    return [each.rows for each in job.run(node, _read_all)]


def table(node: Node, job: Job) -> pa.Table:
    if small := _at_once(node := with_footers(node), job):
        return small.rows
    parts = [each.rows for each in job.run(node, _read_all)]
    return pa.concat_tables(parts) if parts else node.schema.empty_table()


def _at_once(node: Node, job: Job) -> Whole | None:
    return run_at_once(node, job.budget) if job.client is None and job.progress is None else None


def count(node: Node, job: Job) -> int:
    if job.client is None and isinstance(node.scan, FileScan) and (rows := node.scan.count()) is not None:
        ProgressMeter(job.progress, "Computing", 1).finish()
        return rows
    small = _at_once(node := only(node, (), keeps_order=False), job)
    return len(small.rows) if small else sum(job.run(node, _count))


def head(node: Node, n: int, job: Job) -> pa.Table:
    if job.client is not None and n:
        parts = job.run(node, partial(_read_first, node.schema, n))
        return _read_first(
            node.schema, n, 0, (batch for part in parts for batch in part.rows.to_batches())
        ).rows
    with closing(_stream(node, job)) as batches:  # type: ignore[type-var]
        return _read_first(node.schema, n, 0, batches).rows


def reader(node: Node, job: Job) -> pa.RecordBatchReader:
    return pa.RecordBatchReader.from_batches(node.schema, _stream(node, job))


def _stream(node: Node, job: Job) -> Batches:
    source = PlanSource(schema=node.schema, node=node, budget=job.budget)
    meter = ProgressMeter(job.progress, "Computing", source.size)
    yield from source.batches(budget=job.budget, meter=meter)
    meter.finish()


def _read_all(partition: int, batches: pa.RecordBatchReader) -> Slice:
    return Slice(batches.read_all())


def _read_first(schema: pa.Schema, n: int, partition: int, batches: Iterable[pa.RecordBatch]) -> Slice:
    kept = []
    for batch in batches if n else ():
        kept.append(batch.slice(0, n))
        if not (n := n - len(kept[-1])):
            break
    return Slice(pa.Table.from_batches(kept, schema))


def _count(partition: int, batches: pa.RecordBatchReader) -> int:
    return sum(batch.num_rows for batch in batches)
