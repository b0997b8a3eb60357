"""Writes a plan's partitions to a folder, through the one commit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import pyarrow as pa

from fastpart.io.commit.protocol import Commit
from fastpart.io.commit.staging import StagingArea
from fastpart.io.scan.files import refuse_blank_sources
from fastpart.layouts.writer import BucketWriter, Writer, WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.plan import Node

WriteMode = Literal["error", "append", "overwrite"]
FormatName = Literal["parquet", "arrow", "csv", "text"]


def write_plan(
    node: Node, writer: Writer, job: Job, replan: Callable[[StagingArea], Node] | None = None
) -> list[WrittenFile]:
    """Write ``node``; or, if its source must first be staged, the plan that ``replan`` then gives."""
    files: list[WrittenFile] = []
    with Commit(
        writer.target.table, writer.target.named, partial(writer.decide, files), job.budget.in_transit
    ) as commit:
        staging = commit.stage
        spill_folder = staging.folder.os_path if job.client is None else None
        job = replace(job, budget=job.budget.spilling_in(spill_folder).beside_sinks)
        if replan is not None:
            node = replan(staging)
        task = partial(_write_partition, writer, staging)
        for task_files in job.run(node, task, "Writing", skips_empty=isinstance(writer, BucketWriter)):
            files += task_files
        if writer.mode in ("overwrite", "replace") and not any(file.num_rows for file in files):
            refuse_blank_sources(node.inputs)
        files += writer.fill(staging, files)
        commit.commit(files)
    return files


def _write_partition(
    writer: Writer, staging: StagingArea, partition: int, batches: pa.RecordBatchReader
) -> list[WrittenFile]:
    with staging.task() as task_folder:
        return writer.write(task_folder, partition, batches)
