"""Writes an Iceberg table's data files, and makes their manifest entries."""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io import pyarrow as iceberg_arrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import sanitize_column_names
from pyiceberg.table.locations import load_location_provider
from pyiceberg.typedef import Record

from fastpart._arrow.batches import Batches, cast_batches
from fastpart._runtime.budget import Budget
from fastpart.hashes import spark_hash
from fastpart.io.formats.parquet.passthrough import mark_passthrough
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.sink import Sink, wrap_without_closing
from fastpart.io.storage.location import locate
from fastpart.keys import order_keys
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import SortColumn, match_names
from fastpart.keys.nested import all_nullable, with_exact_fields
from fastpart.keys.order import ascending_rows
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.layout import (
    IcebergLayout,
    arrow_schema,
    bucket_field,
    list_columns_in_sparks_order,
)
from fastpart.layouts.iceberg.metrics import MetricsPlan
from fastpart.layouts.iceberg.transforms import DerivedField, SortOrder, SortTerm, partition_key
from fastpart.layouts.writer import WrittenFile, store_column

PART = "fastpart: part"
_UNBUCKETED_PARTS = 32
_TARGET_BYTES = 512 << 20
_SEARCHED_BYTES = 4 << 20  # The metrics are added up in Python, row group by row group.
_CODECS = {"uncompressed": "none", **{name: name for name in ("zstd", "snappy", "gzip", "brotli", "lz4")}}


class IcebergWriter:
    """Rows go through `store`, a shuffle by `PART` that sorts by `order`, and `write`.

    It holds the manifest `entries` of the files that it has written. After a failure, `discard` deletes those files.
    """

    def __init__(
        self,
        table: Any,
        metadata: Any,
        budget: Budget,
        compression: str | None,
        max_file_bytes: int | None,
        delta_encoding: bool,
    ) -> None:
        self._io, self._metadata, self._spec = table.io, metadata, metadata.spec()
        self._locations = load_location_provider(metadata.location, metadata.properties)
        codec = _choose_codec(metadata, compression)
        self._table_schema = schema = metadata.schema()
        self.layout, self.table_columns = IcebergLayout.of(metadata), arrow_schema(schema)
        # Nested fields become required only in the files, since rows on their way may have a null under a null struct.
        self._schema = pa.schema(each.with_type(all_nullable(each.type)) for each in self.table_columns)
        self._plan_partitions()
        self._plan_order()
        file_schema = sanitize_column_names(schema)
        self._written = arrow_schema(file_schema, with_ids=True)
        self._metrics = MetricsPlan(schema, file_schema, metadata.properties)
        names_in_files = dict(zip(self._schema.names, self._written.names, strict=True))
        is_searched = bool(self.layout.by) and self.layout.sort_by[:1] == self.layout.by
        style = ParquetOptions(
            tuple(SortColumn(names_in_files[name]) for name in list_columns_in_sparks_order(metadata)),
            keeps_arrow_types=False,
            small_group_bytes=_SEARCHED_BYTES if is_searched else None,
            delta_encoding=delta_encoding,
        )
        cap = max_file_bytes or int(metadata.properties.get("write.target-file-size-bytes", _TARGET_BYTES))
        self._sink = Sink("parquet", codec, budget.row_group, cap, style)
        self._created: list[str] = []
        self.entries: list[Any] = []
        self.stored_schema()

    def _plan_partitions(self) -> None:
        """The first bucket field gives a row its part of the shuffle. Within a part, the other fields cut files."""
        self._fields: list[DerivedField] = []
        self._computed: dict[str, DerivedField | SortTerm] = {}  # The columns that `store` adds.
        self._bucket: DerivedField | None = None
        bucket = bucket_field(self._spec, self._table_schema)
        for field in self._spec.fields:
            if (derived := DerivedField.of(field, self._table_schema)) is None:
                raise NotImplementedError(
                    f"the table is partitioned by {field.name!r}, whose column has been dropped"
                )
            if derived.is_float:
                raise NotImplementedError(
                    f"the table is partitioned by the floats of {field.name!r}, whose zeros and NaNs readers place unlike"
                )
            self._fields.append(derived)
            if field is bucket:
                self._bucket = derived
            else:
                self._add_computed(derived)
        self._splitting = list(self._computed)
        if self._bucket:
            self.num_parts = self._bucket.transform.num_buckets + 1  # The last is for null keys.
        else:
            self.num_parts = _UNBUCKETED_PARTS if self._fields else 1

    def _plan_order(self) -> None:
        order = SortOrder.of(self._metadata.sort_order(), self._table_schema)
        self.order = list(map(SortColumn, self._splitting))
        self.order += [term.as_sort_column(term.column or self._add_computed(term)) for term in order.terms]
        is_certain = order.is_whole and all(term.has_one_order for term in order.terms)
        self._sort_order_id = self._metadata.default_sort_order_id if is_certain else None
        sources = [*self._fields, *(term.source for term in order.terms)]
        self.placing = {
            each.path[0] for each in sources if each.path
        }  # The columns that decide where a row goes.

    def _add_computed(self, source: DerivedField | SortTerm) -> str:
        name = f"fastpart: {len(self._computed)}"
        self._computed[name] = source
        return name

    def carry(self, fields: Iterable[pa.Field]) -> None:
        """Take these columns in their carried form."""
        for each in fields:
            at = self._schema.names.index(each.name)
            self._written = self._written.set(at, mark_passthrough(self._written.field(at), each.type))
            self._schema = self._schema.set(at, self._schema.field(at).with_type(each.type))

    def store(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Give rows the table's columns, and after them those that place and order them."""

        def arrange(batch: pa.RecordBatch) -> pa.RecordBatch:
            positions = match_names(batch.schema.names, self._schema.names)
            columns = [pa.nulls(len(batch)) if at is None else batch.column(at) for at in positions]
            return pa.RecordBatch.from_arrays(columns, self._schema.names)

        for batch in cast_batches(map(arrange, batches), self._schema, store_column):
            more = {name: each.values(batch) for name, each in self._computed.items()}
            if self._bucket and (rule := self._bucket.partitioner):
                parts = rule.assign(batch.select(self._bucket.path))
                parts[parts < 0] = rule.num_partitions
            elif self._splitting:
                parts = spark_hash(order_keys(*map(more.get, self._splitting), binary=True)) % self.num_parts
            else:
                parts = np.zeros(len(batch), np.int32)
            for name, column in {**more, PART: from_numbers(parts)}.items():
                batch = batch.append_column(name, column)
            yield batch

    def stored_schema(self) -> pa.Schema:
        """Return that of what `store` yields. Finding it also tries every transform."""
        empty = pa.RecordBatch.from_arrays(
            [pa.nulls(0, kind) for kind in self._schema.types], schema=self._schema
        )
        return next(self.store([empty])).schema

    def write(self, part: int, batches: Iterable[pa.RecordBatch]) -> list[WrittenFile]:
        runs = (run for batch in batches if len(batch) for run in self._runs(batch))
        files = []
        for _, run in groupby(runs, itemgetter(0)):
            files += self._write_partition(part, map(itemgetter(1), run))
        return files

    def _runs(self, batch: pa.RecordBatch) -> Iterator[tuple[Any, pa.RecordBatch]]:
        if not self._splitting:
            yield None, batch
            return
        keys = order_keys(batch.select(self._splitting), binary=True)
        starts = [0, *(np.flatnonzero(ascending_rows(keys)) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
            yield keys[start].as_py(), batch.slice(start, stop - start)

    def _write_partition(self, part: int, run: Iterator[pa.RecordBatch]) -> list[WrittenFile]:
        first, paths, key = [next(run)], list[str](), None
        if self._fields:
            key = partition_key(
                self._spec, self._table_schema, [each.values(first[0].slice(0, 1)) for each in self._fields]
            )

        @contextmanager
        def create(number: int) -> Iterator[Any]:
            paths.append(self._locations.new_data_location(f"{part:05}-{uuid.uuid4()}.parquet", key))
            self._created.append(paths[-1])
            with self._io.new_output(paths[-1]).create() as stream:
                yield stream if isinstance(stream, pa.NativeFile) else wrap_without_closing(stream)

        def with_field_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
            columns = zip(batch.columns, self._written, self._schema.names, strict=False)
            return pa.RecordBatch.from_arrays(
                [with_exact_fields(column, field.type, name) for column, field, name in columns],
                schema=self._written,
            )

        written = self._sink.write(create, self._written, map(with_field_ids, chain(first, run)))
        for path, (_, size) in zip(paths, written, strict=True):
            _sync(path, self._metadata.location)
            self.entries.append(self._entry(path, size, key))
        return [
            WrittenFile(path, size, path, part, count)
            for path, (count, size) in zip(paths, written, strict=True)
        ]

    def _entry(self, path: str, size: int, key: Any) -> Any:
        with locate_file(self._io, path).open() as stream:
            footer = pq.read_metadata(stream)
        return DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=key.partition if key else Record(),
            file_size_in_bytes=size,
            sort_order_id=self._sort_order_id,
            spec_id=self._spec.spec_id,
            equality_ids=None,
            key_metadata=None,
            **self._metrics.from_footer(footer),
        )

    def discard(self) -> None:
        for path in self._created:
            with suppress(OSError):
                self._io.delete(path)


def _choose_codec(metadata: Any, compression: str | None) -> str:
    """Refuse a table whose files cannot be written as it asks."""
    if metadata.format_version > 2:
        raise NotImplementedError(
            f"the table has Iceberg format {metadata.format_version}, and only 1 and 2 can be written"
        )
    if (format := metadata.properties.get("write.format.default", "parquet")).lower() != "parquet":
        raise NotImplementedError(f"the table asks for {format} files, and only Parquet can be written")
    asked = metadata.properties.get("write.parquet.compression-codec", "zstd").lower()
    if (codec := compression or _CODECS.get(asked)) is None:
        raise NotImplementedError(f"the table asks for the codec {asked}, which cannot be written")
    return codec


def _sync(path: str, home: str) -> None:
    """On a disk, a file and its folders must outlast a power cut before a snapshot names them."""
    scheme, _, own = iceberg_arrow.PyArrowFileIO.parse_location(path)
    if scheme == "file":
        top = len(iceberg_arrow.PyArrowFileIO.parse_location(home)[2].rstrip("/"))
        file = locate(own)
        for place in (file, *(folder for folder in file.parents if len(folder.path) >= top)):
            place.sync()
