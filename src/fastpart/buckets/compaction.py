"""Merges small Parquet files."""

import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count, takewhile
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastpart._kernels.threads import run_each
from fastpart._sizes import format_count, format_size, parse_size
from fastpart.grouping import balance
from fastpart.io.budget import Budget, SpillDir
from fastpart.io.commit import Change, Commit
from fastpart.io.fetch import unchanged
from fastpart.io.files import open_snapshots
from fastpart.io.listing import Snapshot, take_snapshot
from fastpart.io.options import ReadOptions
from fastpart.io.paths import Location, PathLike, locate
from fastpart.io.pieces import Piece, reading_ahead
from fastpart.io.progress import Meter, Progress
from fastpart.io.sink import Sink
from fastpart.io.staging import Stage, StagedFile
from fastpart.io.stores import MOST_OBJECT_BYTES
from fastpart.keys.names import SortBy, SortColumn, parse_sort_by
from fastpart.layouts import LAYOUTS, SPARK, Layout, layout_in
from fastpart.layouts.targets import Target
from fastpart.layouts.writer import stage_files
from fastpart.lineage.operators.exchange import in_place, within

_SPARK_NAME = re.compile(r".*_[0-9]{5,}(\..*)?")
_CODECS = {"UNCOMPRESSED": "none", "ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli"}
# Spark reads old dates by the calendar that these footer entries name, so unlike files must not merge.
_CALENDAR_KEYS = [b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96"]


@dataclass(frozen=True)
class Merge:
    """Files that become one. A file that stands alone is copied."""

    inputs: list[str]  # Paths under the source folder.
    size: int  # Of the inputs together.
    output: str | None = None  # The path under the new folder; None in a dry run.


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


@dataclass(frozen=True)
class _Candidate:
    """A file of the source, or one merged from several."""

    file: Location
    name: str
    size: int
    origins: list[Piece]


def compact(
    path: PathLike,
    out: PathLike,
    target_size: int | str = "128MB",
    *,
    dry_run: bool = False,
    sort_by: SortBy | None = None,
    bucketed: bool | None = None,
    compression: str | None = None,
    memory_limit: int | str | None = None,
    spill_dir: SpillDir = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Compaction:
    """Merge the Parquet files of ``path`` into files of up to about ``target_size`` in the new folder ``out``.

    Files of different partition folders or buckets never merge.

    Args:
        path, out, filesystem: The two folders, and the pyarrow or fsspec filesystem that holds them.
        target_size: Bytes, or a size such as "128MB".
        dry_run: Whether only to plan.
        sort_by: The order to keep, if no manifest or footer declares it.
        bucketed: Whether file names give buckets; by default if there is a manifest, or they look like Spark's.
        compression: The merged files' codec; by default their inputs'.
        memory_limit, spill_dir, progress: As in `Dataset.partitions`.

    Raises:
        FileExistsError: ``out`` holds files.
        ValueError: The files are not Parquet, do not agree, or contradict the options.

    >>> for _ in range(3):
    ...     _ = fp.write_buckets(pa.table({"id": range(50)}), "small", by="id", num_buckets=2, mode="append")
    >>> done = fp.compact("small", "merged")
    >>> done.files_before, done.files_after
    (6, 2)
    """
    target_bytes = parse_size(target_size, "target_size")
    budget = Budget.of(memory_limit, spill_dir)
    Sink.of("parquet", compression)
    folder, target = locate(path, filesystem), locate(out, filesystem)
    snapshot = take_snapshot(folder)
    source = open_snapshots([snapshot], ReadOptions())
    if source.format != "parquet":
        raise ValueError(f"compact merges Parquet files, and {folder} holds {source.format}")
    source.check_apart_from(target)
    if target.is_on_store:
        target_bytes = min(target_bytes, MOST_OBJECT_BYTES // 2)  # Merged files may grow.
    layout = layout_in(snapshot.manifest) if snapshot.is_folder else None
    layout = layout and layout.under(snapshot.prefix)
    kind = type(layout) if layout else LAYOUTS[SPARK]
    names = [file.file.name for file in source.files]
    if bucketed is None:
        bucketed = bool(layout) or any(map(_SPARK_NAME.fullmatch, names))
    if bucketed and (odd := [name for name in names if kind.bucket_of(name) is None]):
        raise ValueError(
            f"{odd[0]!r} names no bucket, though {folder} seems to have buckets. "
            "If it has none, give bucketed=False"
        )
    declared = parse_sort_by(sort_by or (layout.sort_by if layout else []), source.schema.names)
    if layout and (not bucketed or declared[: len(layout.sort_by)] != parse_sort_by(layout.sort_by)):
        raise ValueError(
            f"the manifest of {folder} declares buckets{' and an order' * bool(layout.sort_by)}, which must be kept"
        )
    mergeable = defaultdict(list)
    for file in source.files:
        calendar = tuple(map((file.contents.schema.metadata or {}).get, _CALENDAR_KEYS))
        place = file.name.rpartition("/")[0], kind.bucket_of(file.file.name) if bucketed else None, calendar
        mergeable[place].append(_Candidate(file.file, file.name, file.size, [file]))
    if dry_run:
        groups = [group for parts in mergeable.values() for group in _plan(parts, target_bytes)]
        return Compaction(
            [_merge_of([part.origins[0] for part in group]) for group in groups], bucketed, True
        )
    new = Target.find(target)
    if new.prefix:
        raise ValueError(f"{target} lies in the bucketed table {new.table}; write elsewhere")

    def decide() -> Change:
        new.refuse_any_files()
        return Change(manifest=layout.manifest if layout else None)

    with Commit(new.table, decide, budget.in_transit) as commit:
        stage, meter = commit.stage, Meter(progress, "Merging", source.size)
        budget = budget.spilling_in(stage.folder.path if stage.folder.is_local else None)
        merger = _Merger(stage, kind, bucketed, declared, compression, budget, str(uuid.uuid4()))
        parts = merger.settle(list(mergeable.values()), target_bytes, meter)
        meter.finish()
        commit.commit([StagedFile(part.name, part.size, part.file.name) for part in parts])
    return Compaction([_merge_of(part.origins, part.name) for part in parts], bucketed, False)


def _merge_of(origins: list[Piece], output: str | None = None) -> Merge:
    return Merge([file.name for file in origins], sum(file.size for file in origins), output)


def _plan(parts: list[_Candidate], target_bytes: int) -> list[list[_Candidate]]:
    """Group files by their sizes alone, so that new names cannot change the verdict of a later run."""
    parts = sorted(parts, key=lambda part: part.size)
    groups = balance([part.size for part in parts], target_size=target_bytes).groups
    return [sorted((parts[at] for at in group), key=lambda part: part.origins[0].name) for group in groups]


@dataclass(frozen=True)
class _Merger:
    stage: Stage
    layout: type[Layout]
    bucketed: bool
    order: list[SortColumn]
    compression: str | None
    budget: Budget
    job: str

    def settle(self, mergeable: list[list[_Candidate]], target_bytes: int, meter: Meter) -> list[_Candidate]:
        """Merge within each set until a plan over the real sizes merges nothing, then copy what stood alone."""
        numbers = count()
        while True:
            groups = [
                (at, group, next(numbers))
                for at, parts in enumerate(mergeable)
                for group in _plan(parts, target_bytes)
            ]
            if all(len(group) == 1 for _, group, _ in groups):
                return run_each(lambda part: self._copy(part, meter), chain.from_iterable(mergeable))
            merged = run_each(
                lambda job: job[1][0] if len(job[1]) == 1 else self._merge(*job[1:], meter), groups
            )
            self.stage.wait()
            mergeable = [[] for _ in mergeable]
            for (at, _, _), part in zip(groups, merged, strict=True):
                mergeable[at].append(part)

    def _copy(self, part: _Candidate, meter: Meter) -> _Candidate:
        if len(part.origins) > 1:
            return part
        if self.stage.folder.is_on_store and part.size > MOST_OBJECT_BYTES:
            raise ValueError(f"{part.file} is too large for its store to copy; rewrite it with Dataset.write")
        name = self.stage.new_name()
        with unchanged(part.file, part.origins[0].contents.stamp) as old, self.stage.create(name) as new:
            shutil.copyfileobj(old, new, self.budget.batch)
        meter.add(part.size)
        return replace(part, file=self.stage.folder / name)

    def _merge(self, parts: list[_Candidate], number: int, meter: Meter) -> _Candidate:
        source = open_snapshots(
            [Snapshot(part.file.parent, {part.file.name: part.size}) for part in parts],
            ReadOptions("parquet"),
        )
        footers = parts[0].file.each(_read_footer, [part.file for part in parts])
        order = self.order or _footer_order(footers, source.schema)
        # Write as the inputs were written, since merged files will lie beside copied ones.
        codec = self.compression or next((footer.codec for footer in footers if footer.codec), "snappy")
        is_int96 = set().union(*(footer.time_forms for footer in footers)) == {"INT96"}
        sink = Sink("parquet", codec, self.budget.row_group, sorted_by=tuple(order), as_int96=is_int96)
        bucket = self.layout.bucket_of(parts[0].file.name) if self.bucketed else None
        folder, slash, _ = parts[0].name.rpartition("/")
        name = folder + slash + self.layout.file_name(self.job, bucket, number, codec)
        batches: Iterator[pa.RecordBatch] = chain.from_iterable(
            file.batches(batch_bytes=self.budget.batch, meter=meter if len(part.origins) == 1 else None)
            for file, part in zip(
                reading_ahead(source.files, None, self.budget.share(self.budget.threads).in_transit),
                parts,
                strict=True,
            )
        )
        if order:
            sorting = self.budget.beside_sinks.share(self.budget.threads)
            batches = within(in_place(source.schema, sort_by=order), batches, sorting)
        (written,) = stage_files(self.stage, sink, lambda _: name, 0, source.schema, batches)
        origins = [origin for part in parts for origin in part.origins]
        if len(origins) > len(parts):
            self.stage.folder.each(Location.delete, [part.file for part in parts if len(part.origins) > 1])
        return _Candidate(self.stage.folder / written.staged, name, written.size, origins)


@dataclass(frozen=True)
class _Footer:
    codec: str | None
    orders: set[tuple[SortColumn, ...]]  # One for each way in which its row groups are sorted.
    time_forms: set[str]


def _read_footer(file: Location) -> _Footer:
    with file.open() as stream:
        about = pq.read_metadata(stream)
    columns = [about.schema.column(at) for at in range(about.num_columns)]
    groups = [group for group in map(about.row_group, range(about.num_row_groups)) if group.num_rows]
    return _Footer(
        _CODECS.get(groups[0].column(0).compression, "snappy") if groups else None,
        {
            tuple(
                SortColumn(columns[by.column_index].path, by.descending, by.descending == by.nulls_first)
                for by in group.sorting_columns
            )
            for group in groups
        },
        {
            column.physical_type
            for column in columns
            if column.physical_type == "INT96" or column.logical_type.type == "TIMESTAMP"
        },
    )


def _footer_order(footers: list[_Footer], schema: pa.Schema) -> list[SortColumn]:
    """Return the order that all the files declare, as far as it names whole columns."""
    orders = set().union(*(footer.orders for footer in footers))
    return list(takewhile(lambda by: by.name in schema.names, orders.pop())) if len(orders) == 1 else []
