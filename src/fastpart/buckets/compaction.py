"""Merges small Parquet files."""

import re
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from fastpart._kernels.threads import run_each
from fastpart._sizes import format_count, format_size, parse_size
from fastpart.buckets.merging import Candidate, Manner, Merger, declared_order
from fastpart.grouping import balance
from fastpart.io.budget import Budget, SpillDir
from fastpart.io.commit import Change, Commit
from fastpart.io.fetch import FileChangedError
from fastpart.io.files import Files, open_snapshots
from fastpart.io.listing import take_snapshot
from fastpart.io.manifest import MANIFEST
from fastpart.io.options import ReadOptions
from fastpart.io.paths import Location, PathLike, locate
from fastpart.io.pieces import Piece
from fastpart.io.progress import Meter, Progress
from fastpart.io.sink import Sink
from fastpart.io.staging import StagedFile
from fastpart.io.stores import MOST_OBJECT_BYTES
from fastpart.keys import logical_type
from fastpart.keys.names import SortBy, parse_sort_by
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
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Compaction:
    """Merge the Parquet files of ``path`` into files of up to about ``target_size``; in place, or in the new folder ``out``.

    Files of different partition folders or buckets never merge.

    Args:
        path: A folder; or, to choose partition folders, one of them or a glob.
        out, filesystem: The new folder, and the pyarrow or fsspec filesystem that holds both.
        target_size: Bytes, or a size such as "128MB".
        dry_run: Whether only to plan.
        sort_by: The order to keep, if no manifest or footer declares it. ``[]`` says that there is none.
        bucketed: Whether file names give buckets; by default if there is a manifest, or they look like Spark's.
        scheme: "hive-v1" or "hive-v2" for a table with Hive's names and no manifest.
        compression: The merged files' codec; by default their inputs'.
        memory_limit, spill_dir, progress: As in `Dataset.partitions`.

    Raises:
        FileExistsError: ``out`` holds files.
        OSError: Another writer removed a file that was merged, or changed the layout.
        ValueError: The files are not Parquet, do not agree, or contradict the options; or buckets would merge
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
    source = open_snapshots([snapshot], ReadOptions())
    if source.format != "parquet":
        raise ValueError(f"compact merges Parquet files, and {folder} holds {source.format}")
    target = Target.find(snapshot.root if out is None else locate(out, filesystem))
    if out is not None:
        source.check_apart_from(target.named)
        if target.prefix:
            raise ValueError(f"{target.named} lies in the bucketed table {target.table}; write elsewhere")
    if target.table.is_on_store:
        target_bytes = min(target_bytes, MOST_OBJECT_BYTES // 2)  # Merged files may grow.
    declared = layout_in(snapshot.manifest)
    whole = declared and declared.with_columns(columns_beyond(declared, source, skips_opaque=True))
    layout = whole and whole.under(snapshot.prefix)
    kind = _bucket_names(source, layout, bucketed, scheme, folder)
    order = (
        None
        if sort_by is None and layout is None
        else parse_sort_by(layout.sort_by if layout and sort_by is None else sort_by, source.schema.names)
    )
    if layout and (kind is None or (order or [])[: len(layout.sort_by)] != parse_sort_by(layout.sort_by)):
        raise ValueError(
            f"the manifest of {folder} declares buckets{' and an order' * bool(layout.sort_by)}, which must be kept"
        )
    mergeable = _mergeable(source, kind)
    groups = [group for parts in mergeable for group in _plan(parts, target_bytes)]
    if kind and order is None and len(groups) < len(source.files):
        _check_order_is_known(mergeable, source.schema.names, folder)
    if dry_run:
        return Compaction(
            [_merge_of([part.origins[0] for part in group]) for group in groups], bool(kind), True
        )
    job = str(uuid.uuid4())

    def name_of(example: str, number: int, codec: str) -> str:
        home, slash, own = example.rpartition("/")
        bucket = kind.bucket_of(own) if kind else None
        return (
            home
            + slash
            + (
                kind.file_name(job, bucket, number, codec)
                if kind and bucket is not None
                else f"part-{number:05}-{job[-12:]}.parquet"
            )
        )

    merged: list[str] = []  # The inputs that are to go, by their paths under the table.

    def decide() -> Change:
        if out is not None:
            target.refuse_any_files()
            return Change(manifest=layout.manifest if layout else None)
        now, listing = target.current_layout(), target.listing()
        if inner := [name for name in listing.hidden if name.endswith(f"/{MANIFEST}")]:
            raise ValueError(
                f"{target.table / min(inner).rpartition('/')[0]} is a table of its own; compact it by itself"
            )
        if now != declared:
            raise FileChangedError(
                f"another writer has changed the layout of {target.table} since it was read; run this again"
            )
        target.check_still_has(merged, listing)
        return Change(
            with_checksums(merged, listing), whole.manifest if whole and whole != declared else None, True
        )

    with Commit(target.table, decide, budget.in_transit) as commit:
        stage, meter = commit.stage, Meter(progress, "Merging", source.size)
        budget = budget.spilling_in(stage.folder.path if stage.folder.is_local else None)
        merger = Merger(
            stage, name_of, order, compression, budget, meter, bool(layout and layout.is_sorted_by_key)
        )
        parts = _settle(mergeable, target_bytes, merger)
        if out is not None:
            parts = run_each(lambda part: part if len(part.origins) > 1 else merger.copy(part), parts)
        meter.finish()
        done = Compaction([_merge_of(part.origins, part.name) for part in parts], bool(kind), False)
        parts = [part for part in parts if out is not None or len(part.origins) > 1]
        merged += [target.prefix + file.name for part in parts for file in part.origins]
        if parts or whole != declared:
            commit.commit(
                [StagedFile(target.prefix + part.name, part.size, part.file.name) for part in parts]
            )
    return done


def _bucket_names(
    source: Files, layout: Layout | None, bucketed: bool | None, scheme: str | None, folder: Location
) -> type[Layout] | None:
    """Return the layout by whose names the files are in buckets, if they are."""
    names = [file.file.name for file in source.files]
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


def _mergeable(source: Files, kind: type[Layout] | None) -> list[list[Candidate]]:
    """Sort files into sets within which any may merge."""
    sets = defaultdict(list)
    widened = [
        name for name in source.doubts if kind
    ]  # Any of them could be the key, whose type decides its bucket.
    for file in source.files:
        schema, meaning = file.contents.schema, file.contents.meaning
        kinds = tuple(str(logical_type(schema.field(name).type)) for name in widened if name in schema.names)
        alike = (
            file.name.rpartition("/")[0],
            kind and kind.bucket_of(file.file.name),
            kinds,
            str(meaning.calendar),
            bool(meaning.calendar and meaning.int96),
        )
        # A type that Arrow lacks would be lost, so such a file stays as it is.
        sets[file.name if meaning.opaque else alike].append(
            Candidate(file.file, file.name, file.size, [file])
        )
    return list(sets.values())


def _check_order_is_known(mergeable: list[list[Candidate]], names: list[str], folder: Location) -> None:
    for group in mergeable:
        manners = folder.each(Manner.of, [part.file for part in group]) if len(group) > 1 else []
        if sum(bool(each.codec) for each in manners) > 1 and not declared_order(manners, names):
            raise ValueError(
                f"the buckets of {folder} may be sorted, but their files do not say, and Spark would trust a merged one to be. "
                "Give the columns that its DDL is SORTED BY as sort_by=, or sort_by=[] if it has none"
            )


def _merge_of(origins: list[Piece], output: str | None = None) -> Merge:
    return Merge([file.name for file in origins], sum(file.size for file in origins), output)


def _plan(parts: list[Candidate], target_bytes: int) -> list[list[Candidate]]:
    """Group files by their sizes alone, so that new names cannot change the verdict of a later run."""
    parts = sorted(parts, key=lambda part: part.size)
    groups = balance([part.size for part in parts], target_size=target_bytes).groups
    return [sorted((parts[at] for at in group), key=lambda part: part.origins[0].name) for group in groups]


def _settle(mergeable: list[list[Candidate]], target_bytes: int, merger: Merger) -> list[Candidate]:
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
