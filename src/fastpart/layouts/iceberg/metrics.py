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
from fastpart.layouts.iceberg.layout import get_field_id

_MODES = iceberg_arrow.MetricModeTypes
_METRICS = (
    "column_sizes",
    "value_counts",
    "null_value_counts",
    "nan_value_counts",
    "lower_bounds",
    "upper_bounds",
)


class MetricsPlan:
    """Which metrics a table's properties ask for, for each of the columns in its Parquet files."""

    def __init__(self, schema: Any, file_schema: Any, properties: Mapping[str, str]) -> None:
        self._columns = iceberg_arrow.compute_statistics_plan(schema, dict(properties))
        self._ids_by_path = iceberg_arrow.parquet_path_to_id_mapping(file_schema)

    def from_footer(self, footer: pq.FileMetaData) -> dict[str, Any]:
        """Return the arguments of a ``DataFile`` for a file that fastpart wrote, in which a chunk with NaN has no statistics."""
        metrics: dict[str, dict[int, Any]] = {name: {} for name in _METRICS}
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        for position, leaf in enumerate(footer.schema):
            column = self._columns[self._ids_by_path[leaf.path]]
            for name, value in _measure_column(column, [group.column(position) for group in groups]):
                if value is not None:
                    metrics[name][column.field_id] = value
        first_chunks = (group.column(0) for group in groups)
        offsets = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in first_chunks]
        return {"record_count": footer.num_rows, "split_offsets": offsets, **metrics}


def _measure_column(column: Any, chunks: list[pq.ColumnChunkMetaData]) -> Iterator[tuple[str, Any]]:
    yield "column_sizes", sum(chunk.total_compressed_size for chunk in chunks)
    if column.mode.type == _MODES.NONE:
        return
    yield "value_counts", sum(chunk.num_values for chunk in chunks)
    statistics = [chunk.statistics for chunk in chunks]
    if not all(stats is not None and stats.has_null_count for stats in statistics):
        return
    yield "null_value_counts", sum(stats.null_count for stats in statistics)
    if isinstance(column.iceberg_type, FloatType | DoubleType):
        yield "nan_value_counts", 0
    with_values = [
        stats for stats, chunk in zip(statistics, chunks, strict=True) if stats.null_count < chunk.num_values
    ]
    # Arrow leaves out a row group's minimum or maximum if it is longer than 4,096 bytes.
    if (
        column.mode.type == _MODES.COUNTS
        or not with_values
        or not all(stats.has_min_max for stats in with_values)
    ):
        return
    data_type, length = column.iceberg_type, column.mode.length
    is_decimal = isinstance(data_type, DecimalType)
    minimum = min(stats.min if is_decimal else stats.min_raw for stats in with_values)
    maximum = max(stats.max if is_decimal else stats.max_raw for stats in with_values)
    if isinstance(data_type, StringType):
        above = truncate_upper_bound_text_string(maximum.decode(), length)
        yield "lower_bounds", minimum.decode()[:length].encode()
        # The character after U+D7FF is a surrogate, which UTF-8 lacks.
        yield "upper_bounds", None if above is None else above.replace("\ud800", "\ue000").encode()
    elif isinstance(minimum, bytes):
        yield "lower_bounds", minimum[:length]
        yield "upper_bounds", truncate_upper_bound_binary_string(maximum, length)
    else:
        yield "lower_bounds", to_bytes(data_type, minimum)
        yield "upper_bounds", to_bytes(data_type, maximum)


class MetricsCheck:
    """Takes one file's batches, and finds where its manifest entry is false of them. It holds only counts.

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
                field_id = get_field_id(field)
                self._counted["value_counts"][field_id] += len(column)
                self._counted["null_value_counts"][field_id] += column.null_count
                if pa.types.is_floating(field.type):
                    self._counted["nan_value_counts"][field_id] += pc.is_nan(column).true_count

    def list_faults(self, num_rows: int) -> list[str]:
        faults = []
        if num_rows != self._entry.record_count:
            faults.append(f"it has {num_rows:,} rows, not {self._entry.record_count:,}")
        for metric, counts in self._counted.items():
            listed = getattr(self._entry, metric) or {}
            for field_id, count in counts.items():
                if listed.get(field_id) not in (None, count):
                    faults.append(
                        f"the {metric} of {self._name(field_id)} is {count:,}, not {listed[field_id]:,}"
                    )
        return faults + [
            f"{self._name(field_id)} has a value {where} bound" for field_id, where in self._broken_bounds
        ]

    def _name(self, field_id: int) -> str:
        return f"column {self._schema.find_column_name(field_id)!r}"

    def _check_bounds(self, values: pa.Array, field: pa.Field) -> None:
        if field.type.num_fields:
            for child, child_field in zip(child_arrays(values), child_fields(field.type), strict=True):
                self._check_bounds(child, child_field)
            return
        field_id = get_field_id(field)
        lower, upper = (
            (bounds or {}).get(field_id) for bounds in (self._entry.lower_bounds, self._entry.upper_bounds)
        )
        if (lower is None and upper is None) or values.null_count == len(values):
            return
        values = getattr(values, "storage", values)
        extremes = pc.min_max(values.view(comparable_type(values.type))).as_py()  # It passes over NaN.

        def decode(bound: bytes) -> Any:
            return (
                bound
                if isinstance(extremes["min"], bytes)
                else from_bytes(self._schema.find_type(field_id), bound)
            )

        if lower is not None and extremes["min"] < decode(lower):
            self._broken_bounds[field_id, "below its lower"] = None
        if upper is not None and extremes["max"] > decode(upper):
            self._broken_bounds[field_id, "above its upper"] = None
