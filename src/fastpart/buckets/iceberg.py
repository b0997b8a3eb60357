"""Loads and verifies Iceberg tables."""

import uuid
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart import _compute as pc
from fastpart._kernels.threads import run_each
from fastpart.buckets.conforming import in_table_terms, may_become, open_for, types_by_name, with_carried
from fastpart.buckets.findings import Problem, Verification
from fastpart.io.budget import Budget
from fastpart.io.options import ReadOptions
from fastpart.io.progress import Meter, Progress
from fastpart.io.take import flags_of
from fastpart.keys import Types
from fastpart.layouts.iceberg.layout import Derived, IcebergLayout, sort_column
from fastpart.layouts.iceberg.reading import data_files
from fastpart.layouts.iceberg.writing import PART, IcebergWriter
from fastpart.layouts.writer import WrittenFile
from fastpart.lineage.building import partitioned
from fastpart.lineage.jobs import Job, plan_of
from fastpart.lineage.operators.rows import Transform
from fastpart.lineage.plan import narrow
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle.ordering import sorted_rows


def load(
    source: Any, writer: IcebergWriter, mode: str, types: Types, reading: ReadOptions, job: Job
) -> list[WrittenFile]:
    writer.check_mode(mode)
    known, stated = writer.schema, types_by_name(types, writer.layout.by)
    rows = open_for(known, source, writer.layout.by, stated, reading, None)
    named = in_table_terms(rows.schema, known, ())
    _check_columns(named, known)
    stored_as = [known.field(name) for name in named.names]
    # Nested fields have ids in the files, which a carried form would lose.
    rows, carried = with_carried(
        rows, stored_as, writer.placing | {each.name for each in known if each.type.num_fields}
    )
    writer.carry(carried.values())
    job = replace(job, budget=job.budget.beside_sinks)
    stored = narrow(
        plan_of(rows, job.budget),
        "store",
        Transform(writer.store),
        writer.stored_schema(),
        doubts={},
        placement=None,
    )
    parts = partitioned(stored, PartitionIdPassthrough(writer.num_parts), PART, writer.order, None)
    try:
        files = [file for own in job.run(parts, writer.write, "Writing", skips_empty=True) for file in own]
        writer.commit(mode)
    except BaseException:
        writer.discard()
        raise
    return files


def _check_columns(named: pa.Schema, known: pa.Schema) -> None:
    for each in named:
        if each.name not in known.names or named.names.count(each.name) > 1:
            raise ValueError(
                f"the table has no column for the source's {each.name!r}; add it with PyIceberg's update_schema, or leave it out"
            )
        if not may_become(each.type, wanted := known.field(each.name).type):
            raise ValueError(
                f"column {each.name!r} is {wanted} in the table but {each.type} here; if that is meant, say so with types="
            )
    for each in known:
        if not each.nullable and each.name not in named.names:
            raise ValueError(f"the source lacks the table's required column {each.name!r}")


def verify(table: Any, stated: tuple[Any, ...], budget: Budget, progress: Progress | None) -> Verification:
    """Check each file against the partition and the sort order under which it is listed."""
    metadata, layout, files = table.metadata, IcebergLayout.of(table.metadata), data_files(table)
    layout.check_stated(*stated)
    schema, meter = metadata.schema(), Meter(progress, "Checking", files.size)

    def check(file: Any) -> tuple[int, list[Problem]]:
        entry, path = file.task.file, file.task.file.file_path.removeprefix(f"{metadata.location}/")
        fields = [Derived.of(each, schema, "partitioned") for each in metadata.specs()[entry.spec_id].fields]
        order = metadata.sort_order_by_id(entry.sort_order_id) if entry.sort_order_id else None
        sorting = {
            str(at): (each, Derived.of(each, schema, "sorted"))
            for at, each in enumerate(order.fields if order else ())
        }
        columns = [
            each.column for each in (*fields, *(own for _, own in sorting.values()))
        ] or files.schema.names[:1]
        count = misplaced = 0
        last, is_sorted = list[pa.Table](), True
        try:
            for batch in file.batches(columns, budget=budget, meter=meter):
                is_wrong = np.zeros(len(batch), bool)
                for at, each in enumerate(fields):
                    is_wrong |= ~_equals(each.values(batch), entry.partition[at])
                count, misplaced = count + len(batch), misplaced + int(is_wrong.sum())
                if sorting and is_sorted and len(batch):
                    keys = pa.concat_tables(
                        [*last, pa.table({name: own.values(batch) for name, (_, own) in sorting.items()})]
                    )
                    is_sorted = bool(
                        (
                            np.diff(
                                sorted_rows(
                                    keys, [sort_column(each, name) for name, (each, _) in sorting.items()]
                                )
                            )
                            == 1
                        ).all()
                    )
                    last = [keys.slice(len(keys) - 1)]
        except (ValueError, OSError) as error:
            return count, [Problem(path, "unreadable", str(error))]
        problems = [
            Problem(
                path,
                "misplaced",
                f"{misplaced:,} of {count:,} rows are not in its partition {entry.partition}",
                misplaced,
            )
        ] * bool(misplaced)
        return count, problems + [
            Problem(path, "order", "its rows break the sort order that it is listed under")
        ] * (not is_sorted)

    found = run_each(check, files.files)
    kinds, problems = (
        [layout.columns[name] for name in layout.by],
        [problem for _, own in found for problem in own],
    )
    return Verification(
        layout.by,
        kinds,
        layout.num_buckets,
        layout.sort_by,
        len(found),
        sum(count for count, _ in found),
        problems,
        [],
        False,
    )


def _equals(values: pa.Array, listed: Any) -> Any:
    """A partition lists a date or a time as its count, and a UUID in any of its forms."""
    if listed is None:
        return flags_of(values.is_null())
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    elif values.type == pa.uuid():
        values, listed = values.storage, listed if isinstance(listed, bytes) else uuid.UUID(str(listed)).bytes
    return flags_of(pc.equal(values, pa.scalar(listed, values.type)))
