"""A file, or some row groups of one, read under the schema of the source that it belongs to."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._arrow.row_sets import RowSet
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.errors import RefusedKeyError
from fastpart.io import text_types
from fastpart.io.formats.access import hold_file, inspect_file, make_changed_error, read_file
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.interface import FileFormat, FileMetadata, RowGroupStatistics
from fastpart.io.formats.job_cache import JobCache, Value
from fastpart.io.formats.parquet.passthrough import (
    cast_to_passthrough,
    is_passthrough,
)
from fastpart.io.formats.registry import get_format
from fastpart.io.partition_paths import folder_values
from fastpart.io.scan.column_mapping import (
    ColumnMapping,
    MappedColumn,
    ScanCache,
    can_be_read_as,
    choose_dictionary_columns,
)
from fastpart.io.scan.prefetch import Prefetch, ReadStep, plan_column_fetches
from fastpart.io.storage.fetch import Fetch, ReadAhead
from fastpart.io.storage.location import Location
from fastpart.keys import spark_type_name
from fastpart.keys.buffers import from_numbers, from_parts
from fastpart.keys.casts import cast_exactly, cast_physical_form
from fastpart.keys.names import find_column, has_column, match_names, resolve_names
from fastpart.keys.types import with_new_fields

_MIN_FETCHES_AHEAD = 4  # Each fetch is small enough that so many fit in the memory for prefetching.
_NEW_COLUMN_HINT = "Select the columns to read; or have the manifest take it in, by a compaction in place or a write with add_columns=True"


@dataclass(frozen=True)
class Fragment:
    """One file, or some row groups of one. It pickles and holds nothing open, so a failed read can be tried again.

    Attributes:
        file: The file.
        name: Its path under the source's folder.
        format: The name of its format.
        size: The stored bytes of these row groups.
        metadata: The file's metadata, or `UNOPENED`.
        schema: That of the whole source.
        csv: The options for reading text.
        row_groups: The row groups, or None for the whole file.
        keys: The source's key columns, in which an empty CSV field is null.
        typed_columns: The columns that were given a type, and so may be cast to it from any other.
        prefetch: The fetches that `plan_prefetch` has planned. They are valid only within one process.
        cache: What it shares with the other fragments of its source. `Files` sets it.
    """

    file: Location
    name: str
    format: str
    size: int
    metadata: FileMetadata = field(repr=False)
    schema: pa.Schema = field(repr=False)
    csv: CsvOptions = field(repr=False)
    row_groups: range | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    typed_columns: frozenset[str] = field(default=frozenset(), repr=False)
    prefetch: Prefetch | None = field(default=None, repr=False)
    cache: ScanCache | None = field(default=None, repr=False, compare=False)

    @property
    def file_format(self) -> FileFormat:
        return get_format(self.format)

    @property
    def is_open(self) -> bool:
        """Whether `metadata` is known. The files of a table with a manifest are not opened until they are read."""
        return self.metadata.stamp is not None

    def open(self, *, keeps_footer: bool = False) -> "Fragment":
        """Return this fragment with its file's metadata, and the footer too if it ``keeps_footer``."""
        needs_footer = keeps_footer and self.metadata.footer is None and not self.file_format.is_text
        if self.is_open and not needs_footer:
            return self
        keeps_footer = keeps_footer or not self.file.store.has_latency
        schemas = self.get_cache().schemas
        metadata = inspect_file(self.file, self.format, self.csv, keeps_footer, schemas)
        return self._with_metadata(metadata)

    @property
    def is_fetched_ahead(self) -> bool:
        """Whether its reads are so slow to answer that `plan_prefetch` starts them early."""
        return self.file.store.has_latency

    @property
    def can_be_held_open(self) -> bool:
        """A remote file's rows are fetched ahead instead, and a reader of text may close its stream."""
        return not self.is_fetched_ahead and self.file_format.has_row_groups

    @contextmanager
    def hold_open(self) -> Iterator["Fragment"]:
        """Give this fragment with its file's metadata. Within the block, a local file is read without being opened again."""
        if not self.can_be_held_open:
            yield self.open()
            return
        with hold_file(self.file, self.format, self.csv, self.get_cache().schemas) as metadata:
            yield self._with_metadata(metadata)

    def get_cache(self) -> ScanCache:
        return self.cache or ScanCache()

    def _with_metadata(self, metadata: FileMetadata) -> "Fragment":
        """Take in what has just been read from the file. Raise if that is not the file that was seen before."""
        if not self.is_open:
            return replace(self, metadata=metadata).with_table_schema(self.schema)
        if metadata.stamp != self.metadata.stamp:
            raise make_changed_error(self.file)
        known = replace(self.metadata, footer=metadata.footer, stream=metadata.stream)
        return replace(self, metadata=known)

    def with_table_schema(self, schema: pa.Schema) -> "Fragment":
        """Return this fragment as part of a table that has these columns. Raise if the file's own do not fit them."""
        fragment = self if schema is self.schema else replace(self, schema=schema)
        typed = fragment.get_shared(self.get_cache().typed_columns, fragment._find_typed_columns)
        return fragment if typed == self.typed_columns else replace(fragment, typed_columns=typed)

    def get_shared(self, cache: JobCache[Value], work_out: Callable[..., Value], *arguments: Any) -> Value:
        """Return ``work_out(*arguments)``, which is the same for all files with the same schema and folder columns."""
        key = self.make_cache_key(*arguments)
        value = cache.get(key)
        if value is None:
            value = work_out(*arguments)
            cache.add(key, value, keep_alive=self.schema_objects)
        return value

    def make_cache_key(self, *arguments: Any) -> object:
        """Files with equal schemas share the very same `schema_objects`, and comparing those by value would be slow."""
        return (*map(id, self.schema_objects), arguments, tuple(folder_values(self.name)), self.typed_columns)

    @property
    def schema_objects(self) -> tuple[object, ...]:
        return self.schema, self.metadata.schema, self.metadata.logical_types, self.metadata.stored_names

    def _find_typed_columns(self) -> frozenset[str]:
        """Return `typed_columns` with those that the table's schema gives a type. Raise if another does not fit it."""
        schema, typed = self.schema, list(folder_values(self.name))
        if not typed and not self.metadata.logical_types.unsupported and self.metadata.schema.equals(schema):
            return self.typed_columns
        table_types = dict(zip(schema.names, schema.types, strict=True))
        file_types = self.metadata.schema.types
        for name, position in self.find_file_columns(None).items():
            file_type, table_type = file_types[position], table_types[name]
            # Parquet holds Spark's interval as a count, which may or may not have been read as a duration.
            is_interval = pa.types.is_duration(table_type)
            if file_type == table_type:
                if is_interval:
                    typed.append(name)
            elif is_interval and file_type == pa.int64():
                continue
            elif name not in self.typed_columns and not can_be_read_as(file_type, table_type):
                has_new_fields = can_be_read_as(file_type, with_new_fields(table_type, file_type))
                hint = f". {_NEW_COLUMN_HINT}" if has_new_fields else ""
                raise ValueError(
                    f"column {name!r} of {self.file} is {file_type}, but the table's is {table_type}{hint}"
                )
        return self.typed_columns | {name for name in schema.names if has_column(typed, name)}

    @property
    def partition(self) -> Hashable:
        """A value that is equal for fragments that have the same `partition_values`."""
        return self.name.rpartition("/")[0]

    @property
    def partition_id(self) -> Hashable:
        """A value that is equal for the files of one partition, which a compaction may merge if they share a bucket."""
        return self.partition

    def read_listed_statistics(self, schema: pa.Schema) -> RowGroupStatistics:
        """Return what its table's own metadata says of these columns in the whole file. It does not open the file."""
        return {}

    def read_deleted_rows(self) -> RowSet | None:
        """Return the positions of the rows that `batches` leaves out, if its table has deleted any."""
        return None

    @property
    def has_deleted_rows(self) -> bool:
        return self.read_deleted_rows() is not None

    def with_deleted_rows(self) -> "Fragment":
        """Return a fragment that yields every row in the file, so that a row's position can be counted."""
        return self

    def partition_values(self, schema: pa.Schema) -> dict[str, pa.Scalar]:
        """Return the values that the names of its folders give any of these columns."""
        texts = folder_values(self.name)
        if not texts:
            return {}
        names, values = list(texts), {}
        for column in schema:
            if has_column(names, column.name):
                text = texts[names[find_column(names, column.name)]]
                values[column.name] = self._conform(_to_text_array(text), column, rows_before=0)[0]
        return values

    @property
    def num_rows(self) -> int | None:
        """The number of rows, if the format records it."""
        sizes = self.metadata.row_groups
        if sizes is None:
            return None
        return sum(sizes[index].num_rows for index in self.row_groups or range(len(sizes)))

    @property
    def first_row(self) -> int:
        """The position of its first row in the file."""
        if not self.row_groups or not self.metadata.row_groups:
            return 0
        return sum(size.num_rows for size in self.metadata.row_groups[: self.row_groups.start])

    def count_rows(self) -> int | None:
        """Return how many rows `batches` yields, if that is known without reading them."""
        return self.open().num_rows if self.file_format.has_row_groups else None

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        """Yield the rows in order, with the source's schema or only ``columns`` of it.

        The progress ``meter`` advances by `size` in all.
        """
        if not self.is_open:
            with self.hold_open() as opened:
                yield from opened.batches(columns, budget=budget, meter=meter)
            return
        num_rows = self.num_rows
        if not self.metadata.schema or num_rows == 0:
            return
        mapping = self.get_mapping(columns)
        constants = self.get_constants(mapping)

        def repeat_constant(column: pa.Field, num_rows: int) -> pa.Array:
            value = constants.get(column.name)
            return pa.nulls(num_rows, column.type) if value is None else pa.repeat(value, num_rows)

        rows_before = self.first_row
        unreported_bytes = float(self.size)
        for batch in self._read(columns, budget, mapping):
            yield self.apply_mapping(batch, mapping, repeat_constant, rows_before)
            rows_before += batch.num_rows
            if meter:
                # Without a number of rows, the share is a guess that never reaches the end.
                share = (
                    self.size * len(batch) / num_rows if num_rows else min(batch.nbytes, unreported_bytes / 2)
                )
                meter.add(share)
                unreported_bytes -= share
        if meter:
            meter.add(unreported_bytes)

    def find_file_columns(self, columns: Sequence[str] | None) -> dict[str, int]:
        """Return the position in the file's schema of each wanted column that is read from the file."""
        names, folder_columns = self.schema.names, list(folder_values(self.name))
        positions = dict(zip(names, match_names(self.metadata.schema.names, names), strict=True))
        found = {}
        for name in select_fields(self.schema, columns).names:
            position = positions[name]
            if position is not None and not (folder_columns and has_column(folder_columns, name)):
                found[name] = position
        return found

    def get_mapping(self, columns: Sequence[str] | None) -> ColumnMapping:
        wanted = None if columns is None else tuple(columns)
        return self.get_shared(self.get_cache().mappings, self._map_columns, wanted)

    def get_constants(self, mapping: ColumnMapping) -> dict[str, pa.Scalar]:
        """Return `partition_values` for the mapping's columns. They are cast only once for each partition."""
        constants = mapping.constants.get(self.partition)
        if constants is None:
            constants = self.partition_values(mapping.schema)
            if constants:
                mapping.constants[self.partition] = constants
        return constants

    def _map_columns(self, columns: Sequence[str] | None) -> ColumnMapping:
        """Match the file's columns to those that are wanted. Raise if any would be lost or misread."""
        schema, file_names = select_fields(self.schema, columns), self.metadata.schema.names
        names_in_file = {
            name: file_names[position] for name, position in self.find_file_columns(columns).items()
        }
        if columns is None and len(names_in_file) < len(file_names):
            self._refuse_other_columns()
        unsupported = self.metadata.logical_types.unsupported
        for name, name_in_file in names_in_file.items():
            if name_in_file in unsupported and name not in self.typed_columns:
                stored_type = spark_type_name(self.metadata.schema.field(name_in_file).type)
                raise ValueError(
                    f"column {name!r} of {self.file} is {unsupported[name_in_file]}, which fastpart cannot keep; leave it "
                    f"out, or take its stored values with types={stored_type!r}"
                )
        mapped = [MappedColumn(column, names_in_file.get(column.name)) for column in schema]
        trusts_types = self._needs_no_conversion()
        are_all_stored = (
            0 < len(names_in_file) == len(schema) and not self.metadata.logical_types.range_indexes
        )
        return ColumnMapping(
            schema,
            mapped,
            positions=self._find_stored_positions(columns),
            dictionary_columns=choose_dictionary_columns(mapped, self.metadata.schema),
            trusts_types=trusts_types,
            trusts_batches=trusts_types and are_all_stored,
            constants={},
        )

    def _refuse_other_columns(self) -> None:
        for name in self.metadata.schema.names:
            if not has_column(self.schema.names, name):
                raise ValueError(
                    f"{self.file} has a column {name!r} that the table's manifest lacks. {_NEW_COLUMN_HINT}"
                )

    def _needs_no_conversion(self) -> bool:
        """Tell whether a column that is read with the wanted type has the wanted values too."""
        logical_types = self.metadata.logical_types
        return self.file_format.stores_types and not (
            logical_types.legacy_calendar_columns or logical_types.int96
        )

    def _find_stored_positions(self, columns: Sequence[str] | None) -> list[int]:
        """Return where in the file the wanted columns lie; one at least, since its rows must be counted."""
        names = self.metadata.schema.names
        if len(set(names)) < len(names) and columns is None:
            return list(range(len(names)))
        stored_positions = {
            name: position for position, name in enumerate(self.metadata.stored_names or names)
        }
        wanted = [names[position] for position in self.find_file_columns(columns).values()]
        return [stored_positions[name] for name in wanted if name in stored_positions] or [0]

    def plan_reads(self, columns: Sequence[str] | None, max_bytes: int) -> Iterator[ReadStep]:
        """Cut the reading of a remote file into fetches of up to ``max_bytes``. What cannot be cut so is streamed."""
        metadata, is_remote = self.metadata, self.file.store.has_latency
        if is_remote and metadata.schema and metadata.column_ranges is not None:
            positions = self._find_stored_positions(columns)
            yield from plan_column_fetches(self.file, metadata, positions, self.row_groups, max_bytes)
        elif is_remote and metadata.row_groups is None and self.size <= max_bytes:
            yield ReadStep(self.row_groups, Fetch(self.file, metadata.stamp, ((0, self.size),)))
        else:
            yield ReadStep(self.row_groups, fetch=None)

    def _read(self, columns: Sequence[str] | None, budget: Budget, mapping: ColumnMapping) -> Batches:
        prefetch = self.prefetch
        if prefetch is None and self.is_fetched_ahead:
            (planned,) = plan_prefetch([self], columns, budget.io_buffer_bytes)
            prefetch = planned.prefetch
        steps = prefetch.steps if prefetch else [ReadStep(self.row_groups, fetch=None)]
        for row_groups, fetch in steps:
            prefetched = prefetch.queue.take(fetch) if prefetch and fetch else None
            yield from read_file(
                self.file,
                self.metadata,
                self.format,
                self.csv,
                mapping.positions,
                row_groups,
                budget,
                prefetched,
                mapping.dictionary_columns,
            )

    def apply_mapping(
        self,
        batch: pa.RecordBatch,
        mapping: ColumnMapping,
        fill_column: Callable[[pa.Field, int], pa.Array],
        rows_before: int,
    ) -> pa.RecordBatch:
        """Give a batch from the file the wanted schema. ``fill_column`` makes so many rows of a column that it lacks."""
        read_schema = batch.schema
        if mapping.trusts_batches and read_schema.equals(mapping.schema):
            if read_schema.equals(mapping.schema, check_metadata=True):
                return batch
            return pa.RecordBatch.from_arrays(batch.columns, schema=mapping.schema)
        read_columns, range_indexes = iter(batch.columns), self.metadata.logical_types.range_indexes
        arrays = []
        for wanted, name_in_file in mapping.columns:
            if name_in_file is None:
                column = fill_column(wanted, len(batch))
            elif name_in_file in range_indexes:
                values = range_indexes[name_in_file][rows_before : rows_before + len(batch)]
                column = from_numbers(np.arange(values.start, values.stop, values.step, dtype=np.int64))
            else:
                column = next(read_columns)
            if not (mapping.trusts_types and column.type.equals(wanted.type)):
                column = self._conform(column, wanted, rows_before, name_in_file)
            arrays.append(column)
        return pa.RecordBatch.from_arrays(arrays, schema=mapping.schema) if arrays else batch.select([])

    def _conform(
        self, column: pa.Array, wanted: pa.Field, rows_before: int, own: str | None = None
    ) -> pa.Array:
        """Check a column and cast it to a wanted field. ``own`` is its name in the file, if it was read from there."""
        is_untyped_text = bool(own) and not self.file_format.stores_types
        if is_untyped_text and (wanted.name in self.keys or column.type != wanted.type):
            column = text_types.with_nulls_for(column, wanted.type, self.csv.null_value)
        try:
            if own:
                self.metadata.logical_types.check(own, column)
            if column.type == wanted.type:
                return column
            if is_passthrough(wanted):
                return cast_to_passthrough(
                    column, wanted, lambda plain: self._conform(column, plain, rows_before, own)
                )
            if own and self.file_format.has_logical_types:  # First, to the type that its writer meant.
                column = cast_physical_form(column, self.metadata.schema.field(own).type, wanted.name)
            return self._cast(column, wanted)
        except RefusedKeyError as error:
            advice = text_types.advise_null_value(column[error.row].as_py()) if is_untyped_text else ""
            raise ValueError(f"in {self.file}, {error.shifted(rows_before)}{advice}") from None
        except ValueError as error:
            raise ValueError(f"in {self.file}, {error}") from error

    def _cast(self, column: pa.Array, wanted: pa.Field) -> pa.Array:
        if wanted.name in self.typed_columns:
            return cast_exactly(column, wanted.type, wanted.name)
        return cast_physical_form(column, wanted.type, wanted.name)


def _to_text_array(text: str | None) -> pa.Array:
    """`pa.array` would import pandas."""
    if text is None:
        return pa.nulls(1, pa.string())
    data = text.encode()
    return from_parts(pa.string(), 1, None, np.array([0, len(data)], np.int32), data)


def select_fields(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    return pa.schema([schema.field(name) for name in dict.fromkeys(resolve_names(schema.names, columns))])


def plan_prefetch(
    fragments: Sequence[Fragment], columns: Sequence[str] | None, max_bytes: int
) -> list[Fragment]:
    """Return fragments that fetch up to ``max_bytes`` ahead from a store, when these columns are read in this order."""
    if not any(fragment.is_fetched_ahead for fragment in fragments):
        return list(fragments)
    fragments = fragments[0].file.run_requests(Fragment.open, fragments)
    plans = [list(fragment.plan_reads(columns, max_bytes // _MIN_FETCHES_AHEAD)) for fragment in fragments]
    queue = ReadAhead([step.fetch for steps in plans for step in steps if step.fetch], max_bytes)
    return [
        replace(fragment, prefetch=Prefetch(queue, steps))
        for fragment, steps in zip(fragments, plans, strict=True)
    ]
