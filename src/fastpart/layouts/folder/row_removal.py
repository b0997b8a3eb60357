"""Writes one of a folder's files again, without some of its rows."""

import uuid
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._arrow.row_sets import RowSet, drop_rows
from fastpart._runtime.budget import Budget
from fastpart.errors import WriteConflictError
from fastpart.io.commit.staging import StagingArea
from fastpart.io.copying import ChunkCopier, find_untouched_row_groups
from fastpart.io.formats.access import hold_file, inspect_file
from fastpart.io.formats.interface import FileMetadata
from fastpart.io.formats.job_cache import JobCache
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.fragments import Fragment
from fastpart.io.scan.passthrough_schema import choose_passthrough_schema
from fastpart.io.sink import Sink
from fastpart.layouts.changing import RowsToRemove
from fastpart.layouts.folder.compaction.mergeable import RewriteCheck
from fastpart.layouts.folder.compaction.merging import WriterChoice
from fastpart.layouts.folder.compaction.stored_file import StoredFile, find_declared_order
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.write.transaction import stage_files
from fastpart.layouts.writing import WrittenFile

# The other row groups are then decoded without passthrough columns, which costs more than copying fewer would save.
_MIN_COPIED_SHARE = 1 / 3


class _Rewriting(NamedTuple):
    """How all files with one schema and the same settings are read and written."""

    schema: pa.Schema  # With passthrough columns where those pay.
    sink: Sink


class RowRemover:
    """Writes files as compaction does: with the columns that they store, and the settings that they were written with.

    It pickles. It keeps only what the files of a table have in common, and a failure changes nothing but the staging area.
    """

    def __init__(self, staging: StagingArea, prefix: str, layout: Layout, choice: WriterChoice) -> None:
        self._staging, self._prefix, self._layout, self._choice = staging, prefix, layout, choice
        self._check, self._scan_cache, self._rewritings = RewriteCheck(), ScanCache(), JobCache[_Rewriting]()

    def write_other_rows(self, removal: RowsToRemove, budget: Budget) -> list[WrittenFile]:
        listed = removal.fragment
        with self._open(listed) as metadata:
            if metadata.stamp != removal.stamp:
                raise WriteConflictError(f"{listed.file} has changed since it was searched; run this again")
            file = StoredFile.of(listed.file, listed.name, listed.size, metadata)
            return self._write_without(file, metadata.footer, removal.positions, budget)

    def _open(self, listed: Fragment) -> AbstractContextManager[FileMetadata]:
        schemas = self._scan_cache.schemas
        if listed.can_be_held_open:
            return hold_file(listed.file, listed.format, listed.csv, schemas)
        return nullcontext(
            inspect_file(listed.file, listed.format, listed.csv, keeps_footer=True, cache=schemas)
        )

    def _write_without(
        self, file: StoredFile, footer: pq.FileMetaData, positions: RowSet, budget: Budget
    ) -> list[WrittenFile]:
        schema, sink = self._plan_rewriting(file, footer, budget)
        untouched_rows = sum(find_untouched_row_groups(file.fragment, positions).values())
        copies_row_groups = untouched_rows >= _MIN_COPIED_SHARE * positions.num_rows
        if copies_row_groups:
            schema = file.schema
        fragment = replace(
            file.fragment,
            metadata=replace(file.fragment.metadata, footer=footer),
            schema=schema,
            cache=self._scan_cache,
        )
        folder, slash, name = file.name.rpartition("/")
        bucket, write_id = self._layout.parse_bucket(name), str(uuid.uuid4())
        assert bucket is not None

        def make_name(number: int) -> str:
            return (
                self._prefix
                + folder
                + slash
                + self._layout.make_file_name(write_id, bucket, number, sink.compression)
            )

        if copies_row_groups:
            batches = ChunkCopier(sink, schema, budget).read_without(fragment, positions)
        else:
            batches = drop_rows(fragment.batches(budget=budget), positions)
        with self._staging.task() as staging:
            return stage_files(staging, sink, make_name, bucket, schema, batches)

    def _plan_rewriting(self, file: StoredFile, footer: pq.FileMetaData, budget: Budget) -> _Rewriting:
        # The scan's cache gives one schema object to all files whose footers describe their columns alike.
        key = id(file.schema), file.settings, footer.created_by
        known = self._rewritings.get(key)
        depends_on_values = "INT96" in file.settings.timestamp_types
        if (known is None or depends_on_values) and not self._check.can_rewrite(file, footer):
            raise ValueError(
                f"{file.fragment.file} stores a column in a form that pyarrow cannot write again without loss, so no row "
                "can be removed from it; rewrite that file with the engine that wrote it"
            )
        if known is None:
            types = {column.name: column.type for column in file.schema}
            schema = choose_passthrough_schema([file.fragment], file.schema, types)
            sink = self._choice.make_sink(
                [file], file.schema, find_declared_order([file], file.schema.names), budget
            )
            known = _Rewriting(schema, sink)
            self._rewritings.add(key, known, keep_alive=file.schema)
        return known
