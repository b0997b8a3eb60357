"""Loads rows into an Iceberg table."""

from dataclasses import replace
from typing import Any

import pyarrow as pa

from fastpart.buckets.conforming import in_table_terms, may_become, open_for, types_by_name, with_carried
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import refuse_blank_sources
from fastpart.keys import Types
from fastpart.keys.types import list_unmatched_fields
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.reading import SnapshotFiles
from fastpart.layouts.iceberg.writing import PART, IcebergWriter
from fastpart.layouts.writer import WrittenFile
from fastpart.lineage.building import plan_shuffle
from fastpart.lineage.dataset import files_read_by
from fastpart.lineage.jobs import Job, plan_source
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.plan import plan_narrow_step
from fastpart.partitioners import PartitionIdPassthrough


def load(
    source: Any,
    writer: IcebergWriter,
    commit: SnapshotCommit,
    mode: str,
    types: Types,
    reading: ReadOptions,
    job: Job,
) -> list[WrittenFile]:
    commit.check_mode(commit.metadata)
    known, stated = writer.table_columns, types_by_name(types, writer.layout.by)
    rows = open_for(known, source, writer.layout.by, stated, reading, None)
    named = in_table_terms(rows.schema, known, (), fills_fields=True)
    _check_columns(named, known)
    stored_as = [known.field(name) for name in named.names]
    # Nested fields have ids in the files, which a carried form would lose.
    rows, carried = with_carried(
        rows, stored_as, writer.placing | {each.name for each in known if each.type.num_fields}
    )
    writer.carry(carried.values())
    job = replace(job, budget=job.budget.beside_sinks)
    stored = plan_narrow_step(
        plan_source(rows, job.budget),
        "store",
        Transform(writer.store),
        writer.stored_schema(),
        inferred_types={},
        placement=None,
    )
    parts = plan_shuffle(stored, PartitionIdPassthrough(writer.num_parts), PART, writer.order, None)
    inputs = [*parts.inputs, *files_read_by(source)]
    own_inputs = [
        files
        for files in inputs
        if isinstance(files, SnapshotFiles) and files.table_uuid == commit.metadata.table_uuid
    ]
    for schema_id in {files.schema_id for files in own_inputs}:
        commit.check_columns_read(schema_id, named.names)
    snapshots_read = {files.snapshot and files.snapshot.snapshot_id: files.snapshot for files in own_inputs}
    try:
        files = [file for own in job.run(parts, writer.write, "Writing", skips_empty=True) for file in own]
        if mode == "overwrite" and not files:
            refuse_blank_sources(inputs)
        commit.commit(
            sorted(writer.entries, key=lambda entry: entry.file_path),
            list(snapshots_read.values()),
        )
    except BaseException:
        if not commit.may_have_landed:
            writer.discard()
        raise
    return files


def _check_columns(named: pa.Schema, known: pa.Schema) -> None:
    if not named.names:
        raise ValueError("the source has no columns, as when a file has no bytes or no header")
    for each in named:
        is_known = each.name in known.names and named.names.count(each.name) == 1
        wanted = known.field(each.name).type if is_known else None
        if others := [each.name] if wanted is None else list_unmatched_fields(each.type, wanted, each.name):
            raise ValueError(
                f"the table has no column for the source's {others[0]!r}; add it with PyIceberg's update_schema, or leave it out"
            )
        if not may_become(each.type, wanted, fills_fields=True):
            raise ValueError(
                f"column {each.name!r} is {wanted} in the table but {each.type} here; if that is meant, say so with types="
            )
    for each in known:
        if not each.nullable and each.name not in named.names:
            raise ValueError(f"the source lacks the table's required column {each.name!r}")
