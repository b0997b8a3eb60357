"""Deletes and upserts in a bucketed folder: writes files again without some rows, and checks for rivals at the commit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fastpart._runtime.budget import Budget
from fastpart.errors import WriteConflictError
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.commit.protocol import Change, Commit
from fastpart.io.scan.files import Files, files_with_known_schema
from fastpart.io.scan.snapshots import Snapshot, take_snapshot
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.changing import ChangeTransaction, ConflictTest, RewriteTask, RowsToRemove, TableEditor
from fastpart.layouts.folder.compaction.merging import WriterChoice
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.reading import group_by_bucket
from fastpart.layouts.folder.registry import parse_layout
from fastpart.layouts.folder.row_removal import RowRemover
from fastpart.layouts.folder.target import WriteTarget, add_checksum_files
from fastpart.layouts.folder.write.bucket_writer import BucketWriter
from fastpart.layouts.folder.write.existing import ExistingTable
from fastpart.layouts.folder.write.layout_resolution import WrittenColumns, resolve_layout
from fastpart.layouts.folder.write.preparing import make_writer
from fastpart.layouts.folder.write.transaction import FolderTransaction
from fastpart.layouts.writing import WriteOptions, WrittenFile


class FolderEditor(TableEditor):
    """One snapshot of a table's folder, or of one of its partition folders."""

    writer: BucketWriter

    def __init__(self, folder: Location, source: Any, options: WriteOptions) -> None:
        self._target = target = WriteTarget.find(folder)
        if target.layout is None:
            raise ValueError(
                f"{folder} has no {MANIFEST} to show that it is a bucketed table. Make it one with write_buckets; "
                "to keep the files that it has, give mode='append' and its DDL's by=, num_buckets= and sort_by="
            )
        if source is None:
            layout = ExistingTable.from_manifest(target, finds_added_columns=False).layout
            self.rows, columns = None, WrittenColumns(layout.schema)
        else:
            resolved = resolve_layout(source, target, options)
            self.rows, layout, columns = resolved.rows, resolved.layout, resolved.columns
        self.writer = make_writer(target, layout, columns, options)
        self._options = options
        self._snapshot = self._take_snapshot()
        self.files = self._group_by_bucket(self._snapshot)

    def _take_snapshot(self) -> Snapshot:
        target = self._target
        try:
            snapshot = take_snapshot(target.folder)
        except FileNotFoundError:
            if not target.prefix:
                raise
            return Snapshot(target.folder, {})  # The partition folder is yet to be made.
        self._check_layout_is(parse_layout(snapshot.manifest))
        return snapshot

    def _group_by_bucket(self, snapshot: Snapshot) -> BucketedFiles:
        layout = self.writer.layout
        return group_by_bucket(layout, files_with_known_schema(snapshot, layout.schema))

    def _check_layout_is(self, layout: Layout | None) -> None:
        if layout != self._target.layout:
            raise WriteConflictError(
                f"another writer has changed the layout of {self._target.table}; run this again"
            )

    def reads_own_rows(self, inputs: Sequence[Files]) -> bool:
        # A source of an older state fails by itself, since the files that it lacks now are gone.
        one_per_folder = {
            fragment.file.parent.path: fragment.file for files in inputs for fragment in files.files
        }
        return any(map(self._target.table.contains, one_per_folder.values()))

    @contextmanager
    def begin(self, budget: Budget) -> Iterator[ChangeTransaction]:
        target = self._target
        with Commit(target.table, target.named, self._decide_before_search, budget.io_buffer_bytes) as commit:
            yield _FolderChangeTransaction(self.writer, commit, self._decide_change, self._options)

    def _decide_before_search(self) -> Change:
        self._check_layout_is(parse_layout(self._target.read_manifest()))
        return replace(self.writer.decide_change([]), hidden=self._target.list_files().hidden)

    def _decide_change(self, removed: dict[str, Stamp], has_conflict: ConflictTest) -> Change:
        """``removed`` are the files that are to go, by their paths under the table."""
        target = self._target
        self._check_layout_is(parse_layout(target.read_manifest()))
        change, listing = self.writer.decide_change([]), target.list_files()
        if gone := removed.keys() - listing.data.keys():
            raise WriteConflictError(
                f"another writer has rewritten or removed {target.table / min(gone)}; run this again"
            )
        new_files = self._list_new_files(listing.data)
        if new_files and has_conflict(new_files):
            raise WriteConflictError(
                f"another writer has added rows to {target.table} that this change must see; run this again"
            )
        return replace(
            change, remove=add_checksum_files(list(removed), listing), read=removed, hidden=listing.hidden
        )

    def _list_new_files(self, paths: Iterable[str]) -> BucketedFiles | None:
        prefix = self._target.prefix
        new_paths = [path for path in paths if path.removeprefix(prefix) not in self._snapshot.files]
        if not new_paths:
            return None
        sizes = {
            path.removeprefix(prefix): stamp.size or 0
            for path, stamp in self._target.table.stamp_files(new_paths).items()
        }
        return self._group_by_bucket(Snapshot(self._snapshot.root, sizes))


class _FolderChangeTransaction(FolderTransaction, ChangeTransaction):
    def __init__(
        self,
        writer: BucketWriter,
        commit: Commit,
        decide: Callable[[dict[str, Stamp], ConflictTest], Change],
        options: WriteOptions,
    ) -> None:
        super().__init__(writer, commit)
        self._prefix, self._decide = writer.target.prefix, decide
        choice = WriterChoice.for_table(
            type(writer.layout), writer.layout, options.compression, options.delta_encoding
        )
        self._remover = RowRemover(commit.staging, self._prefix, writer.layout, choice)

    @property
    def rewrite_task(self) -> RewriteTask:
        return self._remover.write_other_rows

    def commit_change(
        self, added: Sequence[WrittenFile], removals: Sequence[RowsToRemove], has_conflict: ConflictTest
    ) -> None:
        removed = {self._prefix + removal.fragment.name: removal.stamp for removal in removals}
        self._commit.commit(added, partial(self._decide, removed, has_conflict))
