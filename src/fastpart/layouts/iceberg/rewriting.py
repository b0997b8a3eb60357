"""Writes an Iceberg table's own rows again without some, for a delete or an upsert."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pyiceberg.table import FileScanTask

from fastpart._arrow.row_sets import drop_rows
from fastpart._runtime.budget import Budget
from fastpart.errors import WriteConflictError
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import Source
from fastpart.layouts.changing import ChangeTransaction, ConflictTest, RewriteTask, RowsToRemove, TableEditor
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.data_file import DataFile
from fastpart.layouts.iceberg.reading import SnapshotFiles, describe_data_files, group_by_bucket
from fastpart.layouts.iceberg.removals import FilesByPath, check_rows_still_there, select_data_files
from fastpart.layouts.iceberg.transaction import IcebergTransaction
from fastpart.layouts.iceberg.writing import IcebergWriter
from fastpart.layouts.sorted_writes import SortingWriter
from fastpart.layouts.writing import WriteTask, WrittenFile


class SnapshotRewrite:
    """The snapshot that a rewrite starts from. Rows are written again under the table's present schema, spec and order."""

    def __init__(self, table: Any, commit: SnapshotCommit, writer: IcebergWriter) -> None:
        self.commit, self.writer, self._io = commit, writer, table.io
        self.files = describe_data_files(commit.list_first_files(), commit.metadata, table.io)

    def describe_entries(self, entries: Iterable[Any]) -> SnapshotFiles:
        return describe_data_files(map(FileScanTask, entries), self.commit.metadata, self._io)

    def make_sorting_writer(self, transaction: IcebergTransaction) -> SortingWriter:
        return SortingWriter(self.writer.distribution, self.writer.prepared_schema, transaction.task)

    def check_for_rivals(self, removed_paths: Sequence[str], live: FilesByPath) -> list[Any]:
        """Raise if a rival has rewritten or deleted rows that were read. Return the data files that rivals have added."""
        first_snapshot = self.commit.metadata.current_snapshot()
        known = {file.entry.file_path for file in self.files.files}
        if not known.issuperset(
            live
        ):  # Listing it again costs requests, and is needed only to know its delete files.
            known = set(self.commit.list_files(first_snapshot))
        check_rows_still_there(self.commit.name, removed_paths, known, live)
        return [entry for entry in select_data_files(live) if entry.file_path not in known]


class IcebergEditor(TableEditor):
    """The newest snapshot that the catalog has, whichever the caller's table object is at."""

    writer: IcebergWriter

    def __init__(
        self, table: Any, commit: SnapshotCommit, rows: Source | None, writer: IcebergWriter
    ) -> None:
        self._rewrite = SnapshotRewrite(table, commit, writer)
        self.rows, self.writer = rows, writer
        self.files = group_by_bucket(self._rewrite.files, commit.metadata)

    def reads_own_rows(self, inputs: Sequence[Files]) -> bool:
        commit = self._rewrite.commit
        own_inputs = [
            files
            for files in inputs
            if isinstance(files, SnapshotFiles) and files.table_uuid == commit.metadata.table_uuid
        ]
        for files in own_inputs:
            commit.check_columns_read(files.schema_id, self.files.files.schema.names)
            if (files.snapshot and files.snapshot.snapshot_id) != commit.metadata.current_snapshot_id:
                read = commit.list_files(files.snapshot)
                check_rows_still_there(
                    commit.name, read, read, commit.list_files(commit.metadata.current_snapshot())
                )
        return bool(own_inputs)

    @contextmanager
    def begin(self, budget: Budget) -> Iterator[ChangeTransaction]:
        with self.writer.begin(budget) as transaction:
            yield _IcebergChangeTransaction(self._rewrite, transaction)


class _IcebergChangeTransaction(ChangeTransaction):
    """Adds the removal of rows to an `IcebergTransaction`, which writes, commits and cleans up."""

    def __init__(self, rewrite: SnapshotRewrite, transaction: IcebergTransaction) -> None:
        self._rewrite, self._transaction = rewrite, transaction
        self._sorting_writer = rewrite.make_sorting_writer(transaction)

    @property
    def task(self) -> WriteTask:
        return self._transaction.task

    @property
    def spill_folder(self) -> str | None:
        return self._transaction.spill_folder

    def prepare_for_workers(self) -> None:
        self._transaction.prepare_for_workers()

    def share_with_workers(self, rows: Source, budget: Budget) -> Source:
        return self._transaction.share_with_workers(rows, budget)

    def write_missing_files(self, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        return self._transaction.write_missing_files(files)

    def commit(self, files: Sequence[WrittenFile]) -> None:
        self._transaction.commit(files)

    @property
    def rewrite_task(self) -> RewriteTask:
        return partial(_write_other_rows, self._rewrite.writer, self._sorting_writer)

    def commit_change(
        self, added: Sequence[WrittenFile], removals: Sequence[RowsToRemove], has_conflict: ConflictTest
    ) -> None:
        rewrite = self._rewrite
        paths = [
            removal.fragment.entry.file_path for removal in removals if isinstance(removal.fragment, DataFile)
        ]

        def choose_removed(_: list[Any], live: FilesByPath) -> list[Any]:
            new_entries = rewrite.check_for_rivals(paths, live)
            if new_entries and has_conflict(
                group_by_bucket(rewrite.describe_entries(new_entries), rewrite.commit.metadata)
            ):
                raise WriteConflictError(
                    f"another writer has added rows to {rewrite.commit.name} that this change must see; run this again"
                )
            return [live[path] for path in paths]

        self._transaction.choose_removed = choose_removed
        self._transaction.commit(added)


def _write_other_rows(
    writer: IcebergWriter, sorting_writer: SortingWriter, removal: RowsToRemove, budget: Budget
) -> list[WrittenFile]:
    batches = drop_rows(removal.fragment.with_deleted_rows().batches(budget=budget), removal.positions)
    return sorting_writer.write(writer.prepare_rows(batches), budget.share(budget.threads))
