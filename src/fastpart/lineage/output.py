"""Writes a plan's partitions to a folder, through the one commit."""

from dataclasses import replace
from functools import partial

from fastpart.io.commit import StagedFolder
from fastpart.io.paths import Location
from fastpart.layouts.writer import BucketWriter, Writer, WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.plan import Node


def write_plan(node: Node, writer: Writer, target: Location, mode: str, job: Job) -> list[WrittenFile]:
    for files in node.inputs:
        files.check_apart_from(target)
    with StagedFolder(target, mode, check=partial(writer.check, mode=mode)) as staged:
        folder = staged.path if staged.is_local and job.client is None else None
        job = replace(job, budget=job.budget.spilling_in(folder).beside_sinks)
        written = job.run(
            node, partial(writer.write, staged), "Writing", skips_empty=isinstance(writer, BucketWriter)
        )
        added = [file for files in written for file in files]
        return added + writer.finish(staged, added, mode)
