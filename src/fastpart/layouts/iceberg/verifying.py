"""Lists an Iceberg table's files for `verify_buckets`, each with all that its manifest says of it."""

import uuid
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart import _compute as pc
from fastpart._arrow.take import to_mask
from fastpart._runtime.threads import run_each
from fastpart.layouts.iceberg.data_file import DataFile
from fastpart.layouts.iceberg.layout import IcebergLayout
from fastpart.layouts.iceberg.metrics import MetricsCheck
from fastpart.layouts.iceberg.reading import list_data_files
from fastpart.layouts.iceberg.transforms import DerivedField, SortOrder, SortTerm
from fastpart.layouts.row_checks import OrderClaim, RowChecker
from fastpart.layouts.verifying import FileToVerify, TableToVerify


def list_files_to_verify(table: Any, layout: IcebergLayout) -> TableToVerify:
    metadata, data_files = table.metadata, list_data_files(table).files
    schema = metadata.schema()
    fields_by_spec = {
        spec_id: [DerivedField.of(field, schema) for field in metadata.specs()[spec_id].fields]
        for spec_id in {data_file.entry.spec_id for data_file in data_files}
    }

    def describe(data_file: DataFile) -> FileToVerify:
        entry = data_file.entry
        order = metadata.sort_order_by_id(entry.sort_order_id) if entry.sort_order_id else None
        checker = RowChecker(
            _InPartition(fields_by_spec[entry.spec_id], entry.partition),
            _claim_order(SortOrder.of(order, schema)),
        )
        file = FileToVerify(entry.file_path.removeprefix(f"{metadata.location}/"), checker=checker)
        with_deleted_rows = data_file.with_deleted_rows()  # The manifest's counts and bounds cover those too.
        try:
            stored_names = with_deleted_rows.open().find_file_columns(None)
            file.num_deleted_rows = len(data_file.read_deleted_rows() or ())
        except (ValueError, OSError) as error:
            file.report("unreadable", str(error))
            return file
        file.fragment = with_deleted_rows
        file.statistics = MetricsCheck(
            entry, schema, pa.schema(map(data_file.table.with_ids.field, stored_names))
        )
        return file

    return TableToVerify(
        by=layout.by,
        key_types=[layout.columns[name] for name in layout.by],
        num_buckets=layout.num_buckets,
        sort_by=layout.sort_by,
        scheme=layout.scheme,
        files=run_each(describe, data_files),
        columns=None,
        problems=[],
        is_layout_certain=True,
    )


@dataclass(frozen=True)
class _InPartition:
    """The claim that all rows have one value of each partition field. A field is None if its column has been dropped."""

    fields: list[DerivedField | None]
    partition: Any

    def mark_misplaced(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        is_placed = np.ones(len(batch), np.bool_)
        for position, field in enumerate(self.fields):
            if field is not None:
                is_placed &= _mark_equal(field.values(batch), self.partition[position])
        return ~is_placed

    def explain_misplaced(self, row: pa.RecordBatch) -> str:
        return f"is not in the file's partition {self.partition}"


def _mark_equal(values: pa.Array, listed: Any) -> NDArray[np.bool_]:
    """A partition lists a date or a time as its count, and a UUID in any of its forms."""
    if listed is None:
        return to_mask(values.is_null())
    if isinstance(listed, float) and np.isnan(listed):
        return to_mask(pc.is_nan(values))
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    elif values.type == pa.uuid():
        values = values.storage
        listed = listed if isinstance(listed, bytes) else uuid.UUID(str(listed)).bytes
    return to_mask(pc.equal(values, pa.scalar(listed, values.type)))


def _claim_order(order: SortOrder) -> OrderClaim:
    """A file is checked as far as its sort order is the same in every engine."""
    terms: dict[str, SortTerm] = {}
    for term in takewhile(lambda term: term.has_one_order, order.terms):
        name = term.name
        while name in terms:
            name += " again"
        terms[name] = term
    return OrderClaim(
        [term.as_sort_column(name) for name, term in terms.items()], partial(_compute_terms, terms)
    )


def _compute_terms(terms: dict[str, SortTerm], batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict({name: term.values(batch) for name, term in terms.items()})
