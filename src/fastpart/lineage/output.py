"""Writes a plan's partitions as files, and commits them."""

from collections.abc import Callable
from dataclasses import replace

from fastpart.io.scan.files import refuse_blank_sources
from fastpart.layouts.writing import PartitionWriter, Transaction, WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.plan import Node


def write_plan(
    node: Node, writer: PartitionWriter, job: Job, replan: Callable[[Transaction], Node] | None = None
) -> list[WrittenFile]:
    """Run one write task for each partition of ``node``, commit their files, and return those.

    ``replan`` gives the plan to run instead, if that can be made only once the transaction has begun.
    """
    with writer.begin(job.budget) as transaction:
        spill_folder = transaction.spill_folder if job.client is None else None
        job = replace(job, budget=job.budget.with_default_spill_dir(spill_folder).without_writer_buffers)
        plan = replan(transaction) if replan else node
        by_partition = job.run(
            plan, transaction.task, "Writing", skips_empty=not writer.writes_empty_partitions
        )
        files = [file for written in by_partition for file in written]
        if writer.replaces_all_rows and not any(file.num_rows for file in files):
            refuse_blank_sources(node.inputs)
        files += transaction.write_missing_files(files)
        transaction.commit(files)
    return files
