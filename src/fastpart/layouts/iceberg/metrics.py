"""The counts and bounds that a manifest lists for a data file: made from its footer, and checked against its rows.

Engines drop or keep a whole file by them, also when they delete. So a bound is listed only if it holds for every row.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.conversions import from_bytes, to_bytes
from pyiceberg.io import pyarrow as iceberg_arrow
from pyiceberg.types import DecimalType, DoubleType, FloatType, StringType
from pyiceberg.utils.truncate import truncate_upper_bound_binary_string, truncate_upper_bound_text_string

from fastpart import _compute as pc
from fastpart.io.formats.parquet.statistics import comparable_type
from fastpart.keys.nested import child_arrays
from fastpart.keys.types import child_fields
from fastpart.layouts.iceberg.layout import field_id_of

_MODES = iceberg_arrow.MetricModeTypes


class MetricsPlan:
    """Which metrics a table's properties ask for, for each of the columns in its Parquet files."""

    def __init__(self, schema: Any, file_schema: Any, properties: Mapping[str, str]) -> None:
        self._columns = iceberg_arrow.compute_statistics_plan(schema, dict(properties))
        self._ids_by_path = iceberg_arrow.parquet_path_to_id_mapping(file_schema)

    def from_footer(self, footer: pq.FileMetaData) -> dict[str, Any]:
        """Return the arguments of a ``DataFile`` for a file that fastpart wrote, in which a chunk with NaN has no statistics."""
        names = (
            "column_sizes",
            "value_counts",
            "null_value_counts",
            "nan_value_counts",
            "lower_bounds",
            "upper_bounds",
        )
        metrics: dict[str, dict[int, Any]] = {name: {} for name in names}
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        for position, leaf in enumerate(footer.schema):
            column = self._columns[self._ids_by_path[leaf.path]]
            for name, value in _measure_column(column, [group.column(position) for group in groups]):
                if value is not None:
                    metrics[name][column.field_id] = value
        firsts = (group.column(0) for group in groups)
        offsets = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in firsts]
        return {"record_count": footer.num_rows, "split_offsets": offsets, **metrics}


def _measure_column(column: Any, chunks: list[pq.ColumnChunkMetaData]) -> Iterator[tuple[str, Any]]:
    yield "column_sizes", sum(chunk.total_compressed_size for chunk in chunks)
    if column.mode.type == _MODES.NONE:
        return
    yield "value_counts", sum(chunk.num_values for chunk in chunks)
    statistics = [chunk.statistics for chunk in chunks]
    if not all(each is not None and each.has_null_count for each in statistics):
        return
    yield "null_value_counts", sum(each.null_count for each in statistics)
    if isinstance(column.iceberg_type, FloatType | DoubleType):
        yield "nan_value_counts", 0
    filled = [
        each for each, chunk in zip(statistics, chunks, strict=True) if each.null_count < chunk.num_values
    ]
    # Arrow leaves out a row group's minimum or maximum if it is longer than 4,096 bytes.
    if column.mode.type == _MODES.COUNTS or not filled or not all(each.has_min_max for each in filled):
        return
    kind, length = column.iceberg_type, column.mode.length
    is_decimal = isinstance(kind, DecimalType)
    least = min(each.min if is_decimal else each.min_raw for each in filled)
    greatest = max(each.max if is_decimal else each.max_raw for each in filled)
    if isinstance(kind, StringType):
        above = truncate_upper_bound_text_string(greatest.decode(), length)
        yield "lower_bounds", least.decode()[:length].encode()
        # The character after U+D7FF is a surrogate, which UTF-8 lacks.
        yield "upper_bounds", None if above is None else above.replace("\ud800", "\ue000").encode()
    elif isinstance(least, bytes):
        yield "lower_bounds", least[:length]
        yield "upper_bounds", truncate_upper_bound_binary_string(greatest, length)
    else:
        yield "lower_bounds", to_bytes(kind, least)
        yield "upper_bounds", to_bytes(kind, greatest)


class MetricsCheck:
    """Follows one file's batches, and collects what its manifest entry says falsely of them.

    Counts are checked for whole columns only, since writers count a nested field's values in different ways.
    """

    def __init__(self, entry: Any, schema: Any, fields: pa.Schema) -> None:
        """``fields`` are the columns that will be added, with their field ids."""
        self._entry, self._schema, self._fields = entry, schema, fields
        self._counted = {
            "value_counts": Counter[int](),
            "null_value_counts": Counter[int](),
            "nan_value_counts": Counter[int](),
        }
        self._broken_bounds: dict[tuple[int, str], None] = {}

    def add(self, batch: pa.RecordBatch) -> None:
        for field in self._fields:
            column = batch.column(field.name)
            self._check_bounds(column, field)
            if not field.type.num_fields:
                number = field_id_of(field)
                self._counted["value_counts"][number] += len(column)
                self._counted["null_value_counts"][number] += column.null_count
                if pa.types.is_floating(field.type):
                    self._counted["nan_value_counts"][number] += pc.is_nan(column).true_count

    def list_faults(self, num_rows: int) -> list[str]:
        faults = []
        if num_rows != self._entry.record_count:
            faults.append(f"it has {num_rows:,} rows, not {self._entry.record_count:,}")
        for metric, counts in self._counted.items():
            listed = getattr(self._entry, metric) or {}
            for number, count in counts.items():
                if listed.get(number) not in (None, count):
                    faults.append(
                        f"the {metric} of {self._name(number)} is {count:,}, not {listed[number]:,}"
                    )
        return faults + [
            f"{self._name(number)} has a value {where} bound" for number, where in self._broken_bounds
        ]

    def _name(self, field_id: int) -> str:
        return f"column {self._schema.find_column_name(field_id)!r}"

    def _check_bounds(self, values: pa.Array, field: pa.Field) -> None:
        if field.type.num_fields:
            for child, own in zip(child_arrays(values), child_fields(field.type), strict=True):
                self._check_bounds(child, own)
            return
        number = field_id_of(field)
        lower, upper = (
            (bounds or {}).get(number) for bounds in (self._entry.lower_bounds, self._entry.upper_bounds)
        )
        if (lower is None and upper is None) or values.null_count == len(values):
            return
        values = getattr(values, "storage", values)
        ends = pc.min_max(values.view(comparable_type(values.type))).as_py()  # It passes over NaN.

        def decode(bound: bytes) -> Any:
            return (
                bound if isinstance(ends["min"], bytes) else from_bytes(self._schema.find_type(number), bound)
            )

        if lower is not None and ends["min"] < decode(lower):
            self._broken_bounds[number, "below its lower"] = None
        if upper is not None and ends["max"] > decode(upper):
            self._broken_bounds[number, "above its upper"] = None
