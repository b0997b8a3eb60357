"""Writes a plan's partitions to a folder, through the one commit."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from fastpart.io.commit.protocol import Commit
from fastpart.io.commit.staging import StagingArea
from fastpart.io.scan.files import refuse_blank_sources
from fastpart.layouts.writer import BucketWriter, Writer, WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.plan import Node


def write_plan(
    node: Node, writer: Writer, job: Job, replanned: Callable[[StagingArea], Node] | None = None
) -> list[WrittenFile]:
    """Write ``node``; or, if its source must first be staged, the plan that ``replanned`` then gives."""
    files: list[WrittenFile] = []
    with Commit(
        writer.target.table, writer.target.named, partial(writer.decide, files), job.budget.in_transit
    ) as commit:
        stage = commit.stage
        folder = stage.folder.os_path if job.client is None else None
        job = replace(job, budget=job.budget.spilling_in(folder).beside_sinks)
        node = replanned(stage) if replanned else node
        written = job.run(
            node, partial(_write, writer, stage), "Writing", skips_empty=isinstance(writer, BucketWriter)
        )
        files += [file for own in written for file in own]
        if writer.mode in ("overwrite", "replace") and not any(file.num_rows for file in files):
            refuse_blank_sources(node.inputs)
        files += writer.fill(stage, files)
        commit.commit(files)
    return files


def _write(
    writer: Writer, stage: StagingArea, partition: int, batches: pa.RecordBatchReader
) -> list[WrittenFile]:
    with stage.task() as own:
        return writer.write(own, partition, batches)
