"""Checks each file of an Iceberg table against all that its manifest says of it."""

import uuid
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.take import to_mask
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.buckets.findings import Problem, Verification
from fastpart.layouts.iceberg.data_file import DataFile
from fastpart.layouts.iceberg.layout import IcebergLayout
from fastpart.layouts.iceberg.metrics import MetricsCheck
from fastpart.layouts.iceberg.reading import data_files
from fastpart.layouts.iceberg.transforms import DerivedField, SortOrder, SortTerm
from fastpart.shuffle.ordering import argsort_table


class _CheckedFile(NamedTuple):
    num_rows: int  # Without those that have been deleted.
    problems: list[Problem]


def verify(table: Any, layout: IcebergLayout, budget: Budget, progress: Progress | None) -> Verification:
    metadata, files = table.metadata, data_files(table)
    schema, meter = metadata.schema(), ProgressMeter(progress, "Checking", files.size)
    partition_fields = {
        number: [DerivedField.of(field, schema) for field in metadata.specs()[number].fields]
        for number in {file.entry.spec_id for file in files.files}
    }

    def check(file: DataFile) -> _CheckedFile:
        entry, path = file.entry, file.entry.file_path.removeprefix(f"{metadata.location}/")
        order = SortOrder.of(
            metadata.sort_order_by_id(entry.sort_order_id) if entry.sort_order_id else None, schema
        )
        try:
            return _check_file(
                file, path, schema, partition_fields[entry.spec_id], order.terms, budget, meter
            )
        except (ValueError, OSError) as error:
            return _CheckedFile(0, [Problem(path, "unreadable", str(error))])

    checked = run_each(check, files.files)
    return Verification(
        by=layout.by,
        key_types=[layout.columns[name] for name in layout.by],
        num_buckets=layout.num_buckets,
        sort_by=layout.sort_by,
        num_files=len(checked),
        num_rows=sum(file.num_rows for file in checked),
        problems=[problem for file in checked for problem in file.problems],
        explanations=[],
        was_explained=False,
    )


def _check_file(
    file: DataFile,
    path: str,
    schema: Any,
    partition_fields: list[DerivedField | None],
    order: list[SortTerm],
    budget: Budget,
    meter: ProgressMeter,
) -> _CheckedFile:
    """A partition field is None if its column has been dropped. The metrics are about the deleted rows too."""
    entry, whole = file.entry, replace(file, delete_files=()).opened()
    stored = pa.schema([file.table.with_ids.field(name) for name in whole.own_columns(None)])
    metrics, order_check = MetricsCheck(entry, schema, stored), _OrderCheck(order)
    num_rows = misplaced = 0
    for batch in whole.batches(budget=budget, meter=meter):
        is_placed = np.ones(len(batch), np.bool_)
        for at, field in enumerate(partition_fields):
            if field is not None:
                is_placed &= _equals(field.values(batch), entry.partition[at])
        num_rows, misplaced = num_rows + len(batch), misplaced + int((~is_placed).sum())
        order_check.add(batch)
        metrics.add(batch)
    problems = []
    if misplaced:
        message = f"{misplaced:,} of {num_rows:,} rows are not in its partition {entry.partition}"
        problems.append(Problem(path, "misplaced", message, misplaced))
    if not order_check.is_sorted:
        problems.append(Problem(path, "order", "its rows break the sort order that it is listed under"))
    if faults := metrics.list_faults(num_rows):
        problems.append(Problem(path, "statistics", f"its manifest entry is false: {'; '.join(faults)}"))
    return _CheckedFile(num_rows - len(file.read_deleted_rows()), problems)


class _OrderCheck:
    """Follows one file's batches, as far as the order is the same in every engine."""

    def __init__(self, order: list[SortTerm]) -> None:
        self._terms = {
            str(at): term for at, term in enumerate(takewhile(lambda term: term.has_one_order, order))
        }
        self._last_row: list[pa.Table] = []
        self.is_sorted = True

    def add(self, batch: pa.RecordBatch) -> None:
        if not (self._terms and self.is_sorted and len(batch)):
            return
        own = pa.table({name: term.values(batch) for name, term in self._terms.items()})
        keys = pa.concat_tables([*self._last_row, own])
        rows = argsort_table(keys, [term.as_sort_column(name) for name, term in self._terms.items()])
        self.is_sorted, self._last_row = bool((np.diff(rows) == 1).all()), [keys.slice(len(keys) - 1)]


def _equals(values: pa.Array, listed: Any) -> NDArray[np.bool_]:
    """A partition lists a date or a time as its count, and a UUID in any of its forms."""
    if listed is None:
        return to_mask(values.is_null())
    if listed != listed:
        return to_mask(pc.is_nan(values))
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    elif values.type == pa.uuid():
        values, listed = values.storage, listed if isinstance(listed, bytes) else uuid.UUID(str(listed)).bytes
    return to_mask(pc.equal(values, pa.scalar(listed, values.type)))
