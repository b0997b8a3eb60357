"""The table interface for a folder in Spark's or Hive's layout."""

from dataclasses import replace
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
    ``declared`` is what `open_table` was told of a table that has no manifest. Later calls need not say it again.
    """

    needs_ddl = True

    def __init__(self, path: Any, filesystem: Any, declared: StatedLayout | None = None) -> None:
        self._path, self.filesystem, self._declared = path, filesystem, declared

    @cached_property
    def _folder(self) -> Location:
        return locate(self._path, self.filesystem)

    def open(self, stated: StatedLayout) -> OpenedTable:
        folder, stated, declared = self._folder, self._add_declared(stated), None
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
            declared = stated
        # The handle gets the resolved folder, since the working directory may change.
        handle = FolderTable(folder, self.filesystem, declared)
        return OpenedTable(layout, folder.spark_uri, group_by_bucket(layout, files), handle)

    def _add_declared(self, stated: StatedLayout) -> StatedLayout:
        """Fill in what the caller has left out, unless it names a key of its own."""
        if self._declared is None or stated.by is not None:
            return stated
        given = {name: value for name, value in vars(stated).items() if value is not None}
        return replace(self._declared, **given)

    def open_as_source(
        self, reading: ReadOptions, types: Types, *, keeps_buckets: bool
    ) -> BucketedFiles | Files:
        snapshots = take_snapshots(locate_all(self._path, self.filesystem))
        may_be_table = (
            len(snapshots) == 1 and snapshots[0].is_folder and reading.format in (None, DEFAULT_FORMAT)
        )
        bucketed = _open_by_manifest(snapshots[0], types) if keeps_buckets and may_be_table else None
        return bucketed or open_snapshots(snapshots, reading, types=types)

    def prepare_write(self, source: Any, options: "WriteOptions") -> "PreparedWrite":
        from fastpart.layouts.folder.write.preparing import prepare_write

        # The types of a write are casts of its source, and not those of the table's DDL.
        stated = replace(self._add_declared(options.stated), types=options.stated.types)
        return prepare_write(source, self._path, self._folder, replace(options, stated=stated))

    def prepare_change(self, source: Any, options: "WriteOptions") -> "TableEditor":
        from fastpart.layouts.folder.editor import FolderEditor

        return FolderEditor(self._folder, source, options)

    def list_files_to_verify(self, stated: StatedLayout) -> "TableToVerify":
        from fastpart.layouts.folder.verifying import list_files_to_verify

        return list_files_to_verify(self._folder, self._add_declared(stated))

    def prepare_compaction(self, options: "CompactionOptions") -> "FileMerger[Any]":
        from fastpart.layouts.folder.compaction.merger import FolderMerger

        out = None if options.out is None else locate(options.out, self.filesystem)
        stated = self._add_declared(StatedLayout(sort_by=options.sort_by, scheme=options.scheme))
        options = replace(options, sort_by=stated.sort_by, scheme=stated.scheme)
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
