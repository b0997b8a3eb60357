"""Merges small Parquet files."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any

import pyarrow as pa

from fastpart._arrow.metadata import PandasView
from fastpart._runtime.budget import Budget, SpillDir
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart._sizes import format_count, format_size, parse_size
from fastpart.buckets.mergeable import group_mergeable, inspect_files
from fastpart.buckets.merging import Merger, StoredFile, declared_order
from fastpart.errors import FileChangedError
from fastpart.grouping import balance
from fastpart.io.commit.journal import MANIFEST
from fastpart.io.commit.protocol import Change, Commit
from fastpart.io.commit.staging import StagedFile
from fastpart.io.formats.base import DATASET_FILE
from fastpart.io.formats.parquet.writer import SEARCHED_BYTES, ParquetOptions
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import common_format, files_with_known_schema, open_snapshots
from fastpart.io.scan.listing import tables_above
from fastpart.io.scan.snapshots import Snapshot, take_snapshot
from fastpart.io.sink import Sink
from fastpart.io.storage.location import Location, PathLike, locate
from fastpart.io.storage.store import Stamp
from fastpart.keys.names import SortBy, SortColumn, parse_sort_by
from fastpart.layouts import SPARK, Layout, is_iceberg, layout_class, layout_in
from fastpart.layouts.stored import columns_beyond
from fastpart.layouts.targets import Target, with_checksums

_SPARK_NAME = re.compile(r".*_[0-9]{5}(\..*)?")
_HIVE_NAME = re.compile(r"[0-9]{5,6}_[0-9]+([_.].*)?")


@dataclass(frozen=True)
class Merge:
    """Files that become one. A file that stands alone is copied, or in place is left as it is."""

    inputs: list[str]  # Paths under the source folder.
    size: int  # Of the inputs together.
    output: str | None = None  # Its path likewise; None in a dry run.


@dataclass(frozen=True)
class Compaction:
    """What `compact` did, or would do. Merged files often shrink and merge further, so a real run may leave fewer."""

    merges: list[Merge] = field(repr=False)
    is_bucketed: bool
    dry_run: bool

    @property
    def files_before(self) -> int:
        return sum(len(merge.inputs) for merge in self.merges)

    @property
    def files_after(self) -> int:
        return len(self.merges)

    def __str__(self) -> str:
        size = format_size(sum(merge.size for merge in self.merges))
        files = format_count(self.files_before, "file")
        apart = ", buckets kept apart" if self.is_bucketed else ""
        if self.files_before == self.files_after:
            return f"{files} ({size}) need{'s' * (self.files_before == 1)} no merging{apart}"
        verb = "would become at most" if self.dry_run else "became"
        return f"{files} ({size}) {verb} {self.files_after:,}{apart}"


def compact(
    path: PathLike,
    out: PathLike | None = None,
    target_size: int | str = "128MB",
    *,
    dry_run: bool = False,
    sort_by: SortBy | None = None,
    bucketed: bool | None = None,
    scheme: str | None = None,
    compression: str | None = None,
    delta_encoding: bool | None = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Compaction:
    """Merge the Parquet files of ``path`` into files of up to about ``target_size``; in place, or in the new folder ``out``.

    Files of different partition folders or buckets never merge. Nor do files that some reader would see otherwise
    afterwards: those stay as they are.

    Args:
        path: A folder; or, to choose partition folders, one of them or a glob.
        out, filesystem: The new folder, and the pyarrow or fsspec filesystem that holds both.
        target_size: Bytes, or a size such as "128MB".
        dry_run: Whether only to plan.
        sort_by: The order to keep, if no manifest or footer declares it. ``[]`` says that there is none.
        bucketed: Whether file names give buckets; by default if there is a manifest, or they look like Spark's.
        scheme: "hive-v1" or "hive-v2" for a table with Hive's names and no manifest.
        compression: The merged files' codec; by default their inputs'.
        delta_encoding: As in `write_buckets`. By default it is used only in Spark's layout, where an input has it.
        memory_limit, spill_dir, progress: As in `Dataset.partitions`.

    Raises:
        FileExistsError: ``out`` holds files.
        OSError: Another writer removed a file that was merged, or changed the layout.
        ValueError: The files are not Parquet, are not parts of one table, or contradict the options; or buckets would merge
            whose order is not known.

    >>> for _ in range(3):
    ...     _ = fp.write_buckets(pa.table({"id": range(50)}), "small", by="id", num_buckets=2, mode="append")
    >>> done = fp.compact("small")
    >>> done.files_before, done.files_after
    (6, 2)
    """
    if is_iceberg(path) or is_iceberg(out):
        raise NotImplementedError(
            "compaction of an Iceberg table is not supported; use its engine's rewrite_data_files or OPTIMIZE"
        )
    target_bytes, budget = parse_size(target_size, "target_size"), Budget.of(memory_limit, spill_dir)
    Sink.of("parquet", compression)
    folder = locate(path, filesystem)
    snapshot = take_snapshot(folder)
    if snapshot.manifest and not snapshot.files and out is None:
        return Compaction([], True, dry_run)
    _check_is_parquet(snapshot, folder)
    target = _find_target(snapshot, None if out is None else locate(out, filesystem))
    if limit := target.table.store.max_file_bytes:
        target_bytes = min(target_bytes, limit // 2)  # Merged files may grow.
    inspected = inspect_files(snapshot)
    files = [each.file for each in inspected]
    declared = layout_in(snapshot.manifest)
    whole = declared and _with_columns_of_files(declared, snapshot, files)
    layout = whole and whole.under(snapshot.prefix)
    kind = _bucket_names([file.piece.file.name for file in files], layout, bucketed, scheme, folder)
    order = _choose_order(sort_by, layout, files)
    if layout and (kind is None or (order or [])[: len(layout.sort_by)] != parse_sort_by(layout.sort_by)):
        declaration = "buckets and an order" if layout.sort_by else "buckets"
        raise ValueError(f"the manifest of {folder} declares {declaration}, which must be kept")
    mergeable = group_mergeable(inspected, kind.bucket_of if kind else None, layout.by if layout else None)
    groups = [group for own in mergeable for group in _plan(own, target_bytes)]
    if kind and order is None and len(groups) < len(files):
        _check_order_is_known(mergeable, folder)
    if out is None and len(groups) < len(files):
        _refuse_summary_files(snapshot.root)
    if dry_run:
        return Compaction(list(map(_merge_of, groups)), bool(kind), True)
    merged: dict[str, Stamp] = {}  # The inputs that are to go, by their paths under the table.

    def decide() -> Change:
        if out is not None:
            hidden = target.refuse_any_files().hidden
            target.read_manifest()
            return Change(new_manifest=layout.manifest if layout else None, hidden=hidden)
        manifest, listing = target.read_manifest(), target.listing()
        if inner := [name for name in listing.hidden if name.endswith(f"/{MANIFEST}")]:
            raise ValueError(
                f"{target.table / min(inner).rpartition('/')[0]} is a table of its own; compact it by itself"
            )
        if layout_in(manifest) != declared:
            raise FileChangedError(
                f"another writer has changed the layout of {target.table} since it was read; run this again"
            )
        target.check_still_has(merged, listing)
        return Change(
            remove=with_checksums(list(merged), listing),
            read=merged,
            old_manifest=manifest.data if manifest else None,
            new_manifest=whole.manifest if whole and whole != declared else None,
            hidden=listing.hidden,
        )

    with Commit(target.table, target.named, decide, budget.in_transit) as commit:
        stage, meter = commit.stage, ProgressMeter(progress, "Merging", sum(file.size for file in files))
        style = ParquetOptions(
            small_group_bytes=SEARCHED_BYTES if layout and layout.is_sorted_by_key else None,
            delta_encoding=bool(delta_encoding),
            decimals_as_integers=kind.decimals_as_integers if kind else True,
        )
        merger = Merger(
            stage,
            partial(_name_merged_file, str(uuid.uuid4()), kind, _has_one_schema(files)),
            order,
            compression,
            style,
            keeps_delta_encoding=delta_encoding is None and kind is not None and kind.delta_encoding,
            budget=budget.spilling_in(stage.folder.os_path),
            meter=meter,
        )
        parts = _merge_until_settled(mergeable, target_bytes, merger)
        if out is not None:
            parts = run_each(lambda part: part if part.origins else merger.copy(part), parts)
        meter.finish()
        done = Compaction([_merge_of(part.inputs, part.name) for part in parts], bool(kind), False)
        parts = [part for part in parts if out is not None or part.origins]
        merged.update((target.prefix + file.name, file.stamp) for part in parts for file in part.origins)
        if parts or whole != declared:
            commit.commit(
                [StagedFile(target.prefix + part.name, part.size, part.piece.file.name) for part in parts]
            )
        else:
            commit.wait_and_recover([each.table for each in snapshot.open_commits])
    return done


def _check_is_parquet(snapshot: Snapshot, folder: Location) -> None:
    filled = [snapshot.root / name for name, size in snapshot.files.items() if size]
    if not filled:
        raise FileNotFoundError(f"{folder} holds no data files")
    if (format := common_format(filled, ())) != "parquet":
        raise ValueError(f"compact merges Parquet files, and {folder} holds {format}")


def _refuse_summary_files(root: Location) -> None:
    """Dask and fastparquet take a folder's files from its summary, and would fail on those that are gone."""
    summaries = [folder / "_metadata" for folder in (root, *tables_above(root))]
    for summary in summaries:
        with suppress(OSError):  # The caller need not be allowed to see above its own folder.
            if summary.is_file():
                raise ValueError(
                    f"{summary} lists the folder's files for Dask and fastparquet, and would be wrong afterwards; "
                    "delete it, or compact into another folder"
                )


def _find_target(snapshot: Snapshot, out: Location | None) -> Target:
    if out is None:
        return Target.find(snapshot.root)
    target = Target.find(out)
    source = files_with_known_schema(snapshot, pa.schema([]))
    (source if snapshot.is_folder else replace(source, folders=())).check_apart_from(out)
    if target.prefix:
        raise ValueError(f"{out} lies in the bucketed table {target.table}; write elsewhere")
    return target


def _with_columns_of_files(layout: Layout, snapshot: Snapshot, files: list[StoredFile]) -> Layout:
    """Add the columns that other programs have written. One file of each schema tells them."""
    examples = {
        (
            str(file.piece.contents.schema.types),
            *file.piece.contents.schema.names,
            *file.piece.contents.meaning.opaque,
        ): file
        for file in files
    }
    own = replace(snapshot, files={file.name: file.size for file in examples.values()})
    return layout.with_columns(
        columns_beyond(layout, open_snapshots([own], ReadOptions()), skips_opaque=True)
    )


def _choose_order(
    sort_by: SortBy | None, layout: Layout | None, files: list[StoredFile]
) -> list[SortColumn] | None:
    if sort_by is None:
        return None if layout is None else parse_sort_by(layout.sort_by)
    names = {
        name.strip().lower(): name for file in reversed(files) for name in file.piece.contents.schema.names
    }
    return parse_sort_by(sort_by, list(layout.columns) if layout else list(names.values()))


def _has_one_schema(files: list[StoredFile]) -> bool:
    first = files[0].piece.contents.schema
    view = PandasView.of(first)
    others = (file.piece.contents.schema for file in files)
    return all(
        own.equals(first) and (own.metadata == first.metadata or PandasView.of(own) == view) for own in others
    )


def _name_merged_file(
    job: str, kind: type[Layout] | None, has_one_schema: bool, first: str, number: int, codec: str
) -> str:
    folder, slash, name = first.rpartition("/")
    if kind and (bucket := kind.bucket_of(name)) is not None:
        name = kind.file_name(job, bucket, number, codec)
    elif has_one_schema or DATASET_FILE.fullmatch(name):
        name = f"part-{number:05}-{job[-12:]}.parquet"
    else:  # pandas, Polars and DuckDB take a folder's types from its first file, so the names keep their order.
        name = f"{name.partition('.')[0]}.{number:05}-{job[-12:]}.parquet"
    return folder + slash + name


def _bucket_names(
    names: list[str], layout: Layout | None, bucketed: bool | None, scheme: str | None, folder: Location
) -> type[Layout] | None:
    """Return the layout by whose names the files are in buckets, if they are."""
    if bucketed is False:
        return None
    if layout and scheme not in (None, layout.scheme):
        raise ValueError(f"the manifest of {folder} has the scheme {layout.scheme}, not {scheme}")
    if (
        layout is None
        and scheme in (None, SPARK)
        and (odd := next(filter(_HIVE_NAME.fullmatch, names), None))
    ):
        raise ValueError(
            f"{odd!r} is named as Hive names a bucket, which must not be merged with others. Give its scheme=, or if {folder} has no buckets, bucketed=False"
        )
    kind = type(layout) if layout else layout_class(scheme or SPARK)
    if not (bucketed or layout or scheme or any(map(_SPARK_NAME.fullmatch, names))):
        return None
    if odd := next((name for name in names if kind.bucket_of(name) is None), None):
        raise ValueError(
            f"{odd!r} names no bucket, though {folder} seems to have buckets. If it has none, give bucketed=False"
        )
    return kind


def _check_order_is_known(mergeable: list[list[StoredFile]], folder: Location) -> None:
    for group in mergeable:
        if sum(bool(file.settings.codec) for file in group) > 1 and not declared_order(
            group, group[0].piece.contents.schema.names
        ):
            raise ValueError(
                f"the buckets of {folder} may be sorted, but their files do not say, and Spark would trust a merged one to be. "
                "Give the columns that its DDL is SORTED BY as sort_by=, or sort_by=[] if it has none"
            )


def _merge_of(origins: Sequence[StoredFile], output: str | None = None) -> Merge:
    return Merge([file.name for file in origins], sum(file.size for file in origins), output)


def _plan(parts: list[StoredFile], target_bytes: int) -> list[list[StoredFile]]:
    """Group files by their sizes alone, so that new names cannot change the verdict of a later run."""
    parts = sorted(parts, key=lambda part: part.size)
    groups = balance([part.size for part in parts], target_size=target_bytes).groups
    return [sorted((parts[at] for at in group), key=lambda part: part.inputs[0].name) for group in groups]


def _merge_until_settled(
    mergeable: list[list[StoredFile]], target_bytes: int, merger: Merger
) -> list[StoredFile]:
    """Merge within each set until a plan over the real sizes merges nothing."""
    numbers = count()
    while True:
        jobs = [
            (at, group, next(numbers))
            for at, parts in enumerate(mergeable)
            for group in _plan(parts, target_bytes)
        ]
        if all(len(group) == 1 for _, group, _ in jobs):
            return list(chain.from_iterable(mergeable))
        merged = run_each(lambda job: job[1][0] if len(job[1]) == 1 else merger.merge(*job[1:]), jobs)
        merger.stage.wait()
        mergeable = [[] for _ in mergeable]
        for (at, _, _), part in zip(jobs, merged, strict=True):
            mergeable[at].append(part)
