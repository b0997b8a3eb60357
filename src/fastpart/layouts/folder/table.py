"""The table interface for a folder in Spark's or Hive's layout."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from fastpart.io.commit.journal import MANIFEST
from fastpart.io.formats.registry import DEFAULT_FORMAT
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files, files_with_known_schema, locate_all, open_snapshots, take_snapshots
from fastpart.io.scan.snapshots import Snapshot, take_snapshot
from fastpart.io.storage.location import Location, locate
from fastpart.keys import Types
from fastpart.keys.names import as_names
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.reading import group_by_bucket, infer_layout, open_all_files
from fastpart.layouts.folder.registry import find_layout
from fastpart.layouts.table import OpenedTable, TableHandle

if TYPE_CHECKING:  # These are imported where they are used, so that a look-up starts sooner.
    from fastpart.layouts.changing import TableEditor
    from fastpart.layouts.compacting import CompactionOptions, FileMerger
    from fastpart.layouts.verifying import TableToVerify
    from fastpart.layouts.writing import PreparedWrite, WriteOptions


class FolderTable(TableHandle):
    """A table's folder, or one of its partition folders. To be read or compacted it may also be any files or a glob.

    Each job's code is imported when it is first needed, so that a look-up does not load the writer.
    """

    needs_ddl = True

    def __init__(self, path: Any, filesystem: Any) -> None:
        self._path, self._filesystem = path, filesystem

    @cached_property
    def _folder(self) -> Location:
        return locate(self._path, self._filesystem)

    def open(self, stated: StatedLayout) -> OpenedTable:
        folder = self._folder
        snapshot = take_snapshot(folder)
        if not snapshot.is_folder:
            raise ValueError(f"{folder} is not a folder; name the table's, or one of its partition folders")
        layout = find_layout(snapshot)
        if layout:
            if differences := layout.list_differences(layout.with_stated(stated)):
                raise ValueError(f"the manifest of {folder} says otherwise: {'; '.join(differences)}")
            files = files_with_known_schema(snapshot, layout.schema)
        elif not as_names(stated.by) or stated.num_buckets is None:
            raise ValueError(f"{folder} has no {MANIFEST}, so give by= and num_buckets= as its DDL has them")
        else:
            layout, files = infer_layout(snapshot, stated)
        return OpenedTable(layout, folder.spark_uri, group_by_bucket(layout, files))

    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        snapshots = take_snapshots(locate_all(self._path, self._filesystem))
        may_be_table = (
            len(snapshots) == 1 and snapshots[0].is_folder and reading.format in (None, DEFAULT_FORMAT)
        )
        bucketed = _open_by_manifest(snapshots[0], types) if keeps_buckets and may_be_table else None
        return bucketed or open_snapshots(snapshots, reading, types=types)

    def prepare_write(self, source: Any, options: "WriteOptions") -> "PreparedWrite":
        from fastpart.layouts.folder.write.preparing import prepare_write

        return prepare_write(source, self._path, self._folder, options)

    def prepare_change(self, source: Any, options: "WriteOptions") -> "TableEditor":
        from fastpart.layouts.folder.editor import FolderEditor

        return FolderEditor(self._folder, source, options)

    def list_files_to_verify(self, stated: StatedLayout) -> "TableToVerify":
        from fastpart.layouts.folder.verifying import list_files_to_verify

        return list_files_to_verify(self._folder, stated)

    def prepare_compaction(self, options: "CompactionOptions") -> "FileMerger[Any]":
        from fastpart.layouts.folder.compaction.merger import FolderMerger

        out = None if options.out is None else locate(options.out, self._filesystem)
        return FolderMerger(self._folder, out, options)

    def would_read(self, file: Location) -> bool:
        return self._folder.contains(file)


def _open_by_manifest(snapshot: Snapshot, types: Types) -> BucketedFiles | None:
    """Return None if the folder has no manifest, or if ``types`` would change its key or its order."""
    layout = find_layout(snapshot)
    if layout is None:
        return None
    if types is None:
        return group_by_bucket(layout, files_with_known_schema(snapshot, layout.schema))
    files, declared = open_all_files(snapshot, layout).with_types(types), layout.schema
    if any(
        files.schema.field(name).type != declared.field(name).type for name in (*layout.by, *layout.sort_by)
    ):
        return None
    return group_by_bucket(layout, files)
