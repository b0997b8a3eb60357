"""Writes a plan's partitions as files, and commits them."""

from collections.abc import Callable
from dataclasses import replace

from fastpart.io.scan.files import refuse_blank_sources
from fastpart.layouts.writing import PartitionWriter, PendingCommit, Transaction, WrittenFile
from fastpart.lineage.jobs import Job
from fastpart.lineage.plan import Node


def prepare_job(job: Job, transaction: PendingCommit) -> Job:
    """Return the job that runs a transaction's tasks. Threads spill beside the table, and workers on their own disks."""
    if job.client is None:
        return replace(job, budget=job.budget.with_default_spill_dir(transaction.spill_folder))
    transaction.prepare_for_workers()
    return job


def write_plan(
    node: Node, writer: PartitionWriter, job: Job, replan: Callable[[Transaction], Node] | None = None
) -> list[WrittenFile]:
    """Run one write task for each partition of ``node``, commit their files, and return those.

    ``replan`` gives the plan to run instead, if that can be made only once the transaction has begun.
    """
    with writer.begin(job.budget) as transaction:
        job = prepare_job(job, transaction)
        job = replace(job, budget=job.budget.without_writer_buffers)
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
