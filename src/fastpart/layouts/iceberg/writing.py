"""Writes an Iceberg table's data files, and commits them through PyIceberg."""

import random
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs
from pyiceberg.exceptions import (
    BadRequestError,
    CommitFailedException,
    ForbiddenError,
    NoSuchTableError,
    UnauthorizedError,
    ValidationException,
)
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io import pyarrow as iceberg_arrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.schema import sanitize_column_names
from pyiceberg.table import Table
from pyiceberg.typedef import Record

from fastpart.hashes import spark_hash
from fastpart.io.batches import Batches, cast_batches
from fastpart.io.budget import Budget
from fastpart.io.carrying import marked
from fastpart.io.commit import CommitUnknownError
from fastpart.io.parquet_out import ParquetStyle
from fastpart.io.paths import Location
from fastpart.io.sink import Sink, borrowed
from fastpart.keys import order_keys
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import SortColumn
from fastpart.keys.order import ascending_rows
from fastpart.layouts.iceberg.layout import Derived, IcebergLayout, arrow_schema, partition_key, sort_column
from fastpart.layouts.writer import WrittenFile, store_column

PART = "fastpart: part"
_UNBUCKETED_PARTS, _TRIES = 32, 12
_TARGET_BYTES = 512 << 20
_SEARCHED_BYTES = 4 << 20  # PyIceberg walks every row group's statistics in Python.
_CODECS = {"uncompressed": "none", **{name: name for name in ("zstd", "snappy", "gzip", "brotli", "lz4")}}
_WRITE_ID = "fastpart.write-id"
_REFUSALS = (BadRequestError, ForbiddenError, NoSuchTableError, UnauthorizedError)


class IcebergWriter:
    """Rows go through `store`, a shuffle by `PART` that sorts by `order`, and `write`; then comes `commit` or `discard`."""

    def __init__(
        self, table: Any, budget: Budget, compression: str | None, max_file_bytes: int | None
    ) -> None:
        self._table, self._metadata = table.refresh(), table.metadata
        metadata, settings = self._metadata, self._metadata.properties
        if metadata.format_version > 2:
            raise NotImplementedError(
                f"the table has Iceberg format {metadata.format_version}, and only 1 and 2 can be written"
            )
        if (format := settings.get("write.format.default", "parquet")).lower() != "parquet":
            raise NotImplementedError(f"the table asks for {format} files, and only Parquet can be written")
        codec = compression or _CODECS.get(
            asked := settings.get("write.parquet.compression-codec", "zstd").lower()
        )
        if codec is None:
            raise NotImplementedError(f"the table asks for the codec {asked}, which cannot be written")
        schema, self._spec = metadata.schema(), metadata.spec()
        self.layout, self.schema = IcebergLayout.of(metadata), arrow_schema(schema)
        self._fields = [Derived.of(field, schema, "partitioned") for field in self._spec.fields]
        for each in self._fields:
            if each.is_identity and pa.types.is_floating(self.schema.field(each.column).type):
                raise NotImplementedError(
                    f"the table is partitioned by the floats of {each.column!r}, whose zeros and NaNs readers place unlike"
                )
        self._bucket = next((each for each in self._fields if each.rule), None)
        self.num_parts = (
            self._bucket.transform.num_buckets + 1
            if self._bucket
            else _UNBUCKETED_PARTS
            if self._fields
            else 1
        )
        self._derived = {
            f"fastpart: {at}": each for at, each in enumerate(self._fields) if each is not self._bucket
        }
        self._splitting = list(self._derived)
        self.order = list(map(SortColumn, self._splitting))
        for field in metadata.sort_order_by_id(metadata.default_sort_order_id).fields:
            own = Derived.of(field, schema, "sorted")
            if not own.is_identity:
                self._derived[name := f"fastpart: {len(self._fields) + len(self.order)}"] = own
            self.order.append(sort_column(field, own.column if own.is_identity else name))
        self._file_schema = sanitize_column_names(schema)
        self._written = arrow_schema(self._file_schema, with_ids=True)
        declared = tuple(
            SortColumn(self._written.names[self.schema.names.index(name)]) for name in self.layout.sort_by
        )
        is_searched = bool(self.layout.by) and self.layout.sort_by[:1] == self.layout.by
        style = ParquetStyle(
            declared,
            keeps_arrow_types=False,
            small_group_bytes=_SEARCHED_BYTES if is_searched else None,
            has_all_bounds=True,
            packs_differences=False,
        )
        cap = max_file_bytes or int(settings.get("write.target-file-size-bytes", _TARGET_BYTES))
        self._sink = Sink("parquet", codec, budget.row_group, cap, style)
        self._job = str(uuid.uuid4())
        self._created: list[str] = []
        self._entries: list[Any] = []
        self.stored_schema()

    @property
    def placing(self) -> set[str]:
        """The columns that decide where a row goes."""
        return {each.column for each in (*self._fields, *self._derived.values())} | {
            each.name for each in self.order
        }

    def carry(self, fields: Iterable[pa.Field]) -> None:
        """Take these columns in their carried form."""
        for each in fields:
            at = self.schema.names.index(each.name)
            self._written = self._written.set(at, marked(self._written.field(at), each.type))
            self.schema = self.schema.set(at, self.schema.field(at).with_type(each.type))

    def store(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Give rows the table's columns, and after them those that place and order them."""

        def arranged(batch: pa.RecordBatch) -> pa.RecordBatch:
            given = {
                name.strip().lower(): column
                for name, column in zip(batch.schema.names, batch.columns, strict=True)
            }
            exact = dict(zip(batch.schema.names, batch.columns, strict=True))
            return pa.RecordBatch.from_arrays(
                [
                    exact.get(each.name, given.get(each.name.strip().lower(), pa.nulls(len(batch))))
                    for each in self.schema
                ],
                self.schema.names,
            )

        for batch in cast_batches(map(arranged, batches), self.schema, store_column):
            more = {name: each.values(batch) for name, each in self._derived.items()}
            if self._bucket and (rule := self._bucket.rule):
                parts = rule.assign(batch.select([self._bucket.column]))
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
        return next(
            self.store(
                [
                    pa.RecordBatch.from_arrays(
                        [pa.nulls(0, each.type) for each in self.schema], schema=self.schema
                    )
                ]
            )
        ).schema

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
        first, paths, io = [next(run)], list[str](), self._table.io
        key = (
            partition_key(
                self._spec,
                self._metadata.schema(),
                [each.values(first[0].slice(0, 1)) for each in self._fields],
            )
            if self._fields
            else None
        )

        @contextmanager
        def create(number: int) -> Iterator[Any]:
            paths.append(
                self._table.location_provider().new_data_location(f"{part:05}-{uuid.uuid4()}.parquet", key)
            )
            self._created.append(paths[-1])
            with io.new_output(paths[-1]).create() as stream:
                yield stream if isinstance(stream, pa.NativeFile) else borrowed(stream)

        def plain(batch: pa.RecordBatch) -> pa.RecordBatch:
            columns = zip(batch.columns, self._written.types, strict=False)
            return pa.RecordBatch.from_arrays(
                [column.view(kind) if kind.num_fields else column for column, kind in columns],
                schema=self._written,
            )

        written = self._sink.write(create, self._written, map(plain, chain(first, run)))
        for path, (_, size) in zip(paths, written, strict=True):
            _sync(path, self._metadata.location)
            self._entries.append(self._entry(path, size, key))
        return [
            WrittenFile(path, size, path, part, count)
            for path, (count, size) in zip(paths, written, strict=True)
        ]

    def _entry(self, path: str, size: int, key: Any) -> Any:
        with self._table.io.new_input(path).open() as stream:
            footer = pq.read_metadata(stream)
        statistics = iceberg_arrow.data_file_statistics_from_parquet_metadata(
            footer,
            iceberg_arrow.compute_statistics_plan(self._file_schema, self._metadata.properties),
            iceberg_arrow.parquet_path_to_id_mapping(self._file_schema),
        )
        return DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=key.partition if key else Record(),
            file_size_in_bytes=size,
            sort_order_id=self._metadata.default_sort_order_id,
            spec_id=self._spec.spec_id,
            equality_ids=None,
            key_metadata=None,
            **statistics.to_serialized_dict(),
        )

    def check_mode(self, mode: str) -> None:
        if mode == "error" and _has_files(self._table):
            raise FileExistsError(
                f"{'.'.join(self._table.name())} already holds rows; give mode='append' or mode='overwrite'"
            )

    def commit(self, mode: str) -> None:
        """Return once it has committed. Any error but `CommitUnknownError` means that it has not."""
        table, old = self._table, self._metadata
        for attempt in range(_TRIES):
            now = table.refresh().metadata
            if (now.table_uuid, now.default_spec_id, now.current_schema_id) != (
                old.table_uuid,
                old.default_spec_id,
                old.current_schema_id,
            ):
                raise ValueError(
                    f"the schema or the partition spec of {'.'.join(table.name())} changed during the write; run it again"
                )
            self.check_mode(mode)
            transaction = self._transaction(mode)
            created, self._created = (
                self._created,
                [],
            )  # From here, none may go unless it is known not to be listed.
            try:
                transaction.commit_transaction()
            except BaseException as error:
                if self._has_landed(error):
                    return
                self._created = created
                if not isinstance(error, CommitFailedException | ValidationException):
                    raise
                time.sleep(random.uniform(0, min(0.05 * 2**attempt, 2)))
                continue
            with suppress(Exception, KeyboardInterrupt):
                table.refresh()
            return
        raise OSError(f"other writers kept committing to {'.'.join(table.name())} first; run this again")

    def _transaction(self, mode: str) -> Any:
        table, marks = self._table, {_WRITE_ID: self._job}
        # PyIceberg's own retry would list our files under whatever spec a rival has set since.
        once = table.metadata.model_copy(
            update={"properties": {**table.properties, "commit.retry.num-retries": "0"}}
        )
        transaction = Table(
            table.name(), once, table.metadata_location, table.io, table.catalog
        ).transaction()
        if mode == "overwrite" and _has_files(table):
            transaction.delete(AlwaysTrue(), snapshot_properties=marks)
        with transaction.update_snapshot(snapshot_properties=marks).fast_append() as append:
            for entry in sorted(self._entries, key=lambda entry: entry.file_path):
                append.append_data_file(entry)
        return transaction

    def _has_landed(self, error: BaseException) -> bool:
        """A refusal may answer a request that was sent twice. After any other error, a request may yet land."""
        is_refusal = isinstance(error, CommitFailedException | ValidationException)
        try:
            if any(
                each.summary and each.summary[_WRITE_ID] == self._job
                for each in self._table.refresh().snapshots()
            ):
                return True
        except Exception:
            is_refusal = False
        if is_refusal or isinstance(error, _REFUSALS):
            return False
        raise CommitUnknownError(
            f"the catalog did not say whether the write to {'.'.join(self._table.name())} committed ({error!r}), so its files "
            f"are kept. It has if a snapshot's summary has {_WRITE_ID} = {self._job}; if not, they are orphans"
        ) from error

    def discard(self) -> None:
        for path in self._created:
            with suppress(OSError):
                self._table.io.delete(path)


def _has_files(table: Any) -> bool:
    snapshot = table.current_snapshot()
    return snapshot is not None and (snapshot.summary is None or snapshot.summary["total-data-files"] != "0")


def _sync(path: str, home: str) -> None:
    """On a disk, a file and its folders must outlast a power cut before a snapshot names them."""
    scheme, _, own = iceberg_arrow.PyArrowFileIO.parse_location(path)
    if scheme == "file":
        top = len(iceberg_arrow.PyArrowFileIO.parse_location(home)[2].rstrip("/"))
        file = Location(fs.LocalFileSystem(), own)
        for place in (file, *(folder for folder in file.parents if len(folder.path) >= top)):
            place.sync()
