"""The compaction of a folder: which of its files may merge, and the commit that swaps them for the merged ones."""

import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from fastpart._arrow.metadata import PandasView
from fastpart.errors import FileChangedError
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.commit.protocol import Change, Commit
from fastpart.io.commit.staging import StagedFile, StagingArea
from fastpart.io.formats.access import DATASET_FILE
from fastpart.io.formats.registry import DEFAULT_FORMAT
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import common_format, files_with_known_schema, open_snapshots
from fastpart.io.scan.listing import tables_above
from fastpart.io.scan.snapshots import Snapshot, take_snapshot
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp
from fastpart.keys.names import SortBy, SortColumn, parse_sort_by
from fastpart.layouts.compacting import CompactionOptions, FileMerger, MergeTask, MergeTransaction
from fastpart.layouts.folder.compaction.mergeable import group_mergeable, inspect_files
from fastpart.layouts.folder.compaction.merging import FileRewriter, WriterChoice
from fastpart.layouts.folder.compaction.stored_file import StoredFile, find_declared_order
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.reading import find_undeclared_columns
from fastpart.layouts.folder.registry import SPARK, get_layout_class, parse_layout
from fastpart.layouts.folder.target import WriteTarget, add_checksum_files
from fastpart.layouts.writing import WrittenFile

_SPARK_BUCKET_NAME = re.compile(r".*_[0-9]{5}(\..*)?")
_HIVE_BUCKET_NAME = re.compile(r"[0-9]{5,6}_[0-9]+([_.].*)?")


class FolderMerger(FileMerger[StoredFile]):
    """One snapshot of a folder, with its files' footers. It is compacted in place, or into the new folder ``out``."""

    def __init__(self, folder: Location, out: Location | None, options: CompactionOptions) -> None:
        self._folder, self.is_in_place, self._options = folder, out is None, options
        self._snapshot = snapshot = take_snapshot(folder)
        if snapshot.manifest and not snapshot.files and out is None:
            self.mergeable_sets, self.is_bucketed, self.max_file_bytes = [], True, None
            return
        _check_is_parquet(snapshot, folder)
        self._target = _find_target(snapshot, out)
        inspected = inspect_files(snapshot)
        self._files = [each.file for each in inspected]

        # The manifest gains the columns that other programs have added to the files.
        self._old_table_layout = parse_layout(snapshot.manifest)
        self._table_layout = self._old_table_layout and _add_undeclared_columns(
            self._old_table_layout, snapshot, self._files
        )
        self._layout = layout = self._table_layout and self._table_layout.within_folders(snapshot.prefix)
        self._naming = _choose_bucket_naming(
            [file.fragment.file.name for file in self._files], layout, options, folder
        )
        self._order = _choose_order(options.sort_by, layout, self._files)
        if layout:
            self._check_keeps_layout(layout)

        parse_bucket = self._naming.parse_bucket if self._naming else None
        self.mergeable_sets = group_mergeable(inspected, parse_bucket, layout.by if layout else None)
        self.is_bucketed = self._naming is not None
        self.max_file_bytes = self._target.table.store.max_file_bytes

    def _check_keeps_layout(self, layout: Layout) -> None:
        keeps_order = (self._order or [])[: len(layout.sort_by)] == parse_sort_by(layout.sort_by)
        if self._naming is None or not keeps_order:
            declaration = "buckets and an order" if layout.sort_by else "buckets"
            raise ValueError(f"the manifest of {self._folder} declares {declaration}, which must be kept")

    def check_may_merge(self) -> None:
        if self.is_bucketed and self._order is None:
            _check_order_is_known(self.mergeable_sets, self._folder)
        if self.is_in_place:
            _refuse_summary_files(self._snapshot.root)

    @contextmanager
    def begin(self) -> Iterator[MergeTransaction[StoredFile]]:
        with Commit(
            self._target.table,
            self._target.named,
            partial(self._decide, {}),
            self._options.budget.io_buffer_bytes,
        ) as commit:
            yield _FolderMergeTransaction(self._make_rewriter(commit.staging), partial(self._commit, commit))

    def _make_rewriter(self, staging: StagingArea) -> FileRewriter:
        options, layout, naming = self._options, self._layout, self._naming
        return FileRewriter(
            staging=staging,
            make_name=partial(_name_merged_file, str(uuid.uuid4()), naming, _has_one_schema(self._files)),
            order=self._order,
            total_bytes=sum(file.size for files in self.mergeable_sets if len(files) > 1 for file in files),
            choice=WriterChoice.for_table(naming, layout, options.compression, options.delta_encoding),
        )

    def _commit(self, commit: Commit, files: list[StoredFile]) -> None:
        prefix = self._target.prefix
        added = [file for file in files if file.origins or not self.is_in_place]
        merged_inputs = {prefix + origin.name: origin.stamp for file in added for origin in file.origins}
        if added or self._table_layout != self._old_table_layout:
            commit.commit(
                [StagedFile(prefix + file.name, file.size, file.fragment.file.name) for file in added],
                partial(self._decide, merged_inputs),
            )
        else:  # A compaction that has nothing to merge still clears away the commits that were cut short.
            commit.wait_and_recover([open_commit.table for open_commit in self._snapshot.open_commits])

    def _decide(self, merged_inputs: dict[str, Stamp]) -> Change:
        return self._decide_in_place(merged_inputs) if self.is_in_place else self._decide_new_folder()

    def _decide_new_folder(self) -> Change:
        hidden = self._target.check_is_empty().hidden
        self._target.read_manifest()  # It raises if the folder has become part of a table.
        return Change(new_manifest=self._layout.to_manifest() if self._layout else None, hidden=hidden)

    def _decide_in_place(self, merged_inputs: dict[str, Stamp]) -> Change:
        """``merged_inputs`` are the files that are to go, by their paths under the table."""
        target, old_layout, new_layout = self._target, self._old_table_layout, self._table_layout
        manifest, listing = target.read_manifest(), target.list_files()
        if inner_manifests := [name for name in listing.hidden if name.endswith(f"/{MANIFEST}")]:
            raise ValueError(
                f"{(target.table / min(inner_manifests)).parent} is a table of its own; compact it by itself"
            )
        if parse_layout(manifest) != old_layout:
            raise FileChangedError(
                f"another writer has changed the layout of {target.table} since it was read; run this again"
            )
        target.check_still_has(merged_inputs, listing)
        return Change(
            remove=add_checksum_files(list(merged_inputs), listing),
            read=merged_inputs,
            old_manifest=manifest.data if manifest else None,
            new_manifest=new_layout.to_manifest() if new_layout and new_layout != old_layout else None,
            hidden=listing.hidden,
        )


class _FolderMergeTransaction(MergeTransaction[StoredFile]):
    def __init__(self, rewriter: FileRewriter, commit_files: Callable[[list[StoredFile]], None]) -> None:
        self._rewriter, self._commit_files = rewriter, commit_files

    @property
    def task(self) -> MergeTask[StoredFile]:
        return self._rewriter.write

    @property
    def spill_folder(self) -> str | None:
        return self._rewriter.staging.spill_dir

    def describe_output(self, files: list[StoredFile], written: list[WrittenFile]) -> StoredFile:
        (output,), first = written, files[0]
        fragment = replace(
            first.fragment, file=self._rewriter.staging.folder / output.staged, size=output.size
        )
        origins = tuple(origin for file in files for origin in file.inputs) if len(files) > 1 else ()
        return StoredFile(output.name, fragment, first.settings, origins)

    def flush(self) -> None:
        self._rewriter.staging.wait()

    def discard(self, files: list[StoredFile]) -> None:
        self._rewriter.staging.folder.run_requests(Location.delete, [file.fragment.file for file in files])

    def commit(self, files: list[StoredFile]) -> None:
        self._commit_files(files)


def _check_is_parquet(snapshot: Snapshot, folder: Location) -> None:
    nonempty = [snapshot.root / name for name, size in snapshot.files.items() if size]
    if not nonempty:
        raise FileNotFoundError(f"{folder} holds no data files")
    format = common_format(nonempty, ())
    if format != DEFAULT_FORMAT:
        raise ValueError(f"compact merges Parquet files, and {folder} holds {format}")


def _find_target(snapshot: Snapshot, out: Location | None) -> WriteTarget:
    if out is None:
        return WriteTarget.find(snapshot.root)
    target = WriteTarget.find(out)
    source = files_with_known_schema(snapshot, pa.schema([]))
    if not snapshot.is_folder:  # The output may then lie beside the files that a glob matches.
        source = replace(source, folders=())
    source.check_apart_from(out)
    if target.prefix:
        raise ValueError(f"{out} lies in the bucketed table {target.table}; write elsewhere")
    return target


def _add_undeclared_columns(layout: Layout, snapshot: Snapshot, files: list[StoredFile]) -> Layout:
    one_per_schema = {
        (str(file.schema.types), *file.schema.names, *file.fragment.metadata.logical_types.unsupported): file
        for file in files
    }
    examples = replace(snapshot, files={file.name: file.size for file in one_per_schema.values()})
    return layout.with_columns(
        find_undeclared_columns(layout, open_snapshots([examples], ReadOptions()), skips_unsupported=True)
    )


def _choose_bucket_naming(
    names: list[str], layout: Layout | None, options: CompactionOptions, folder: Location
) -> type[Layout] | None:
    """Return the layout whose file names give these files' buckets, or None if they have no buckets."""
    scheme = options.scheme
    if options.bucketed is False:
        return None
    if layout and scheme not in (None, layout.scheme):
        raise ValueError(f"the manifest of {folder} has the scheme {layout.scheme}, not {scheme}")
    hive_name = next(filter(_HIVE_BUCKET_NAME.fullmatch, names), None)
    if hive_name and layout is None and scheme in (None, SPARK):
        raise ValueError(
            f"{hive_name!r} is named as Hive names a bucket, which must not be merged with others. Give its scheme=, or if {folder} has no buckets, bucketed=False"
        )
    naming = type(layout) if layout else get_layout_class(scheme or SPARK)
    if not (options.bucketed or layout or scheme or any(map(_SPARK_BUCKET_NAME.fullmatch, names))):
        return None
    for name in names:
        if naming.parse_bucket(name) is None:
            raise ValueError(
                f"{name!r} names no bucket, though {folder} seems to have buckets. If it has none, give bucketed=False"
            )
    return naming


def _choose_order(
    sort_by: SortBy | None, layout: Layout | None, files: list[StoredFile]
) -> list[SortColumn] | None:
    """Return the order that merged files must have, or None if only their footers can tell."""
    if layout:
        return parse_sort_by(layout.sort_by if sort_by is None else sort_by, list(layout.columns))
    if sort_by is None:
        return None
    first_spellings = {name.strip().lower(): name for file in reversed(files) for name in file.schema.names}
    return parse_sort_by(sort_by, list(first_spellings.values()))


def _check_order_is_known(mergeable_sets: list[list[StoredFile]], folder: Location) -> None:
    for files in mergeable_sets:
        num_with_rows = sum(file.settings.codec is not None for file in files)
        if num_with_rows > 1 and not find_declared_order(files, files[0].schema.names):
            raise ValueError(
                f"the buckets of {folder} may be sorted, but their files do not say, and Spark would trust a merged one to be. "
                "Give the columns that its DDL is SORTED BY as sort_by=, or sort_by=[] if it has none"
            )


def _refuse_summary_files(root: Location) -> None:
    """Dask and fastparquet take a folder's files from its summary, and would fail on those that are gone."""
    for folder in (root, *tables_above(root)):
        summary = folder / "_metadata"
        with suppress(OSError):  # The caller need not be allowed to see above its own folder.
            if summary.is_file():
                raise ValueError(
                    f"{summary} lists the folder's files for Dask and fastparquet, and would be wrong afterwards; "
                    "delete it, or compact into another folder"
                )


def _has_one_schema(files: list[StoredFile]) -> bool:
    first = files[0].schema
    view = PandasView.of(first)
    return all(
        file.schema.equals(first)
        and (file.schema.metadata == first.metadata or PandasView.of(file.schema) == view)
        for file in files
    )


def _name_merged_file(
    write_id: str,
    naming: type[Layout] | None,
    has_one_schema: bool,
    first_input: str,
    number: int,
    codec: str,
) -> str:
    folder, slash, name = first_input.rpartition("/")
    if naming and (bucket := naming.parse_bucket(name)) is not None:
        name = naming.make_file_name(write_id, bucket, number, codec)
    elif has_one_schema or DATASET_FILE.fullmatch(name):
        name = f"part-{number:05}-{write_id[-12:]}.parquet"
    else:  # pandas, Polars and DuckDB take a folder's types from its first file, so the names keep their order.
        name = f"{name.partition('.')[0]}.{number:05}-{write_id[-12:]}.parquet"
    return folder + slash + name
