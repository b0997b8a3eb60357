"""Merges small Parquet files."""

import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fastpart._kernels.threads import get_num_threads, run_each
from fastpart._sizes import default_memory_limit, format_count, format_size, parse_size
from fastpart.buckets.layout import Layout, bucket_of, file_name
from fastpart.grouping import balance
from fastpart.io import Location, Meter, PathLike, Piece, Progress, StagedFolder, locate, open_source
from fastpart.io.commit import spill_folder
from fastpart.io.tables import as_names
from fastpart.io.writers import ROW_GROUP_BYTES, row_groups, write_parquet
from fastpart.keys.names import resolve_names
from fastpart.partitioners import PartitionIdPassthrough
from fastpart.shuffle import Shuffle

_SPARK_NAME = re.compile(r".*_[0-9]{5,}(\..*)?")
_FLAG = "fastpart:is_null:"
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
class _Order:
    column: str
    descending: bool = False
    nulls_first: bool = True


@dataclass(frozen=True)
class _Part:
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
    sort_by: str | Iterable[str] | None = None,
    bucketed: bool | None = None,
    memory_limit: int | str | None = None,
    filesystem: Any = None,
    progress: Progress | None = None,
) -> Compaction:
    """Merge the Parquet files of ``path`` into files of up to about ``target_size`` in the new folder ``out``.

    Files of different partition folders or buckets never merge. Unless ``bucketed`` says, a folder has buckets if it
    has a manifest or Spark's bucket names. Rows keep the order that ``sort_by``, the manifest or the footers declare.

    >>> for _ in range(3):
    ...     _ = fp.write_buckets(pa.table({"id": range(50)}), "small", by="id", num_buckets=2, mode="append")
    >>> done = fp.compact("small", "merged")
    >>> done.files_before, done.files_after
    (6, 2)
    """
    target_bytes = parse_size(target_size, "target_size")
    limit = default_memory_limit() if memory_limit is None else parse_size(memory_limit, "memory_limit")
    folder, target = locate(path, filesystem), locate(out, filesystem)
    source = open_source(folder)
    if source.format != "parquet":
        raise ValueError(f"compact merges Parquet files, and {folder} holds {source.format}")
    source.check_apart_from(target)
    layout = Layout.read(folder)
    names = [file.file.name for file in source.files]
    if bucketed is None:
        bucketed = bool(layout) or any(map(_SPARK_NAME.fullmatch, names))
    if bucketed and (odd := [name for name in names if bucket_of(name) is None]):
        raise ValueError(
            f"{odd[0]!r} names no bucket, though {folder} seems to have buckets. "
            "If it has none, give --no-bucketed (bucketed=False in Python)"
        )
    declared = resolve_names(source.schema.names, as_names(sort_by) or (layout.sort_by if layout else []))
    if layout and (not bucketed or declared[: len(layout.sort_by)] != layout.sort_by):
        raise ValueError(
            f"the manifest of {folder} declares buckets{' and an order' * bool(layout.sort_by)}, which must be kept"
        )
    shelves = defaultdict(list)
    for file in source.files:
        calendar = tuple(map((file.contents.schema.metadata or {}).get, _CALENDAR_KEYS))
        place = file.name.rpartition("/")[0], bucket_of(file.file.name) if bucketed else None, calendar
        shelves[place].append(_Part(file.file, file.name, file.size, [file]))
    if dry_run:
        groups = [group for parts in shelves.values() for group in _plan(parts, target_bytes)]
        return Compaction(
            [_merge_of([part.origins[0] for part in group]) for group in groups], bucketed, True
        )
    with StagedFolder(target) as staged, spill_folder(staged) as spill_dir:
        merger = _Merger(
            staged, bucketed, [_Order(name) for name in declared], limit // get_num_threads(), spill_dir
        )
        parts = merger.settle(list(shelves.values()), target_bytes, Meter(progress, "Merging", source.size))
        if layout:
            layout.write(staged)
    return Compaction([_merge_of(part.origins, part.name) for part in parts], bucketed, False)


def _merge_of(origins: list[Piece], output: str | None = None) -> Merge:
    return Merge([file.name for file in origins], sum(file.size for file in origins), output)


def _plan(parts: list[_Part], target_bytes: int) -> list[list[_Part]]:
    """Group files by their sizes alone, so that new names cannot change the verdict of a later run."""
    parts = sorted(parts, key=lambda part: part.size)
    groups = balance([part.size for part in parts], target_size=target_bytes).groups
    return [sorted((parts[at] for at in group), key=lambda part: part.origins[0].name) for group in groups]


class _Merger:
    def __init__(
        self,
        folder: Location,
        bucketed: bool,
        order: list[_Order],
        memory_limit: int,
        spill_dir: PathLike | None,
    ) -> None:
        self._folder, self._bucketed, self._order, self._memory_limit = folder, bucketed, order, memory_limit
        self._spill_dir, self._job = spill_dir, str(uuid.uuid4())

    def settle(self, shelves: list[list[_Part]], target_bytes: int, meter: Meter) -> list[_Part]:
        """Merge within each shelf until a plan over the real sizes merges nothing, then copy what stood alone."""
        numbers = count()
        while True:
            groups = [
                (at, group, next(numbers))
                for at, parts in enumerate(shelves)
                for group in _plan(parts, target_bytes)
            ]
            if all(len(group) == 1 for _, group, _ in groups):
                return run_each(lambda part: self._copy(part, meter), chain.from_iterable(shelves))
            merged = run_each(
                lambda job: job[1][0] if len(job[1]) == 1 else self._merge(*job[1:], meter), groups
            )
            shelves = [[] for _ in shelves]
            for (at, _, _), part in zip(groups, merged, strict=True):
                shelves[at].append(part)

    def _create(self, name: str) -> pa.NativeFile:
        file = self._folder / name
        file.filesystem.create_dir(file.parent.path)
        return file.filesystem.open_output_stream(file.path, compression=None)

    def _copy(self, part: _Part, meter: Meter) -> _Part:
        if len(part.origins) == 1:
            with part.file.filesystem.open_input_file(part.file.path) as old, self._create(part.name) as new:
                shutil.copyfileobj(old, new, 1 << 20)
            meter.add(part.size)
        return part

    def _merge(self, parts: list[_Part], number: int, meter: Meter) -> _Part:
        source = open_source([part.file for part in parts], format="parquet")
        footers = [_read_footer(part.file) for part in parts]
        order = self._order or _footer_order(footers, source.schema)
        options = _options_like(footers, source.schema, order)
        bucket = bucket_of(parts[0].file.name) if self._bucketed else None
        folder, slash, _ = parts[0].name.rpartition("/")
        name = folder + slash + file_name(self._job, bucket, number, options["compression"])
        batches: Iterable[pa.RecordBatch] = chain.from_iterable(
            file.batches(meter=meter if len(part.origins) == 1 else None)
            for file, part in zip(source.files, parts, strict=True)
        )
        if order:
            batches = _in_order(
                batches, source.schema, order, memory_limit=self._memory_limit // 2, spill_dir=self._spill_dir
            )
        with self._create(name) as sink:
            groups = row_groups(batches, min(ROW_GROUP_BYTES, self._memory_limit // 4))
            write_parquet(sink, source.schema, groups, **options)
            size = sink.tell()
        for part in parts:
            if len(part.origins) > 1:
                part.file.filesystem.delete_file(part.file.path)
        return _Part(self._folder / name, name, size, [origin for part in parts for origin in part.origins])


@dataclass(frozen=True)
class _Footer:
    codec: str | None
    orders: set[tuple[_Order, ...]]  # One for each way in which its row groups are sorted.
    time_forms: set[str]


def _read_footer(file: Location) -> _Footer:
    with file.filesystem.open_input_file(file.path) as stream:
        about = pq.read_metadata(stream)
    columns = [about.schema.column(at) for at in range(about.num_columns)]
    groups = [group for group in map(about.row_group, range(about.num_row_groups)) if group.num_rows]
    return _Footer(
        _CODECS.get(groups[0].column(0).compression, "snappy") if groups else None,
        {
            tuple(
                _Order(columns[by.column_index].path, by.descending, by.nulls_first)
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


def _footer_order(footers: list[_Footer], schema: pa.Schema) -> list[_Order]:
    """Return the order that all the files declare, as far as it names whole columns."""
    orders = set().union(*(footer.orders for footer in footers))
    return list(takewhile(lambda by: by.column in schema.names, orders.pop())) if len(orders) == 1 else []


def _options_like(footers: list[_Footer], schema: pa.Schema, order: list[_Order]) -> dict[str, Any]:
    """Write as the inputs were written, since merged files will lie beside copied ones."""
    sorting = [
        pq.SortingColumn(
            pq.SortingColumn.from_ordering(schema, [by.column])[0].column_index, by.descending, by.nulls_first
        )
        for by in takewhile(lambda by: not schema.field(by.column).type.num_fields, order)
    ]
    return {
        "compression": next((footer.codec for footer in footers if footer.codec), "snappy"),
        "use_deprecated_int96_timestamps": set().union(*(footer.time_forms for footer in footers))
        == {"INT96"},
        "sorting_columns": sorting or None,
    }


def _in_order(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, order: list[_Order], **options: Any
) -> Iterator[pa.RecordBatch]:
    """Sort in bounded memory. Where nulls go to the other end than in Spark, a flag column leads them there."""
    flagged = {f"{_FLAG}{at}": by for at, by in enumerate(order) if by.nulls_first == by.descending}
    sort_by = []
    for at, by in enumerate(order):
        direction = "descending" if by.descending else "ascending"
        sort_by += [(f"{_FLAG}{at}", direction)] * (f"{_FLAG}{at}" in flagged) + [(by.column, direction)]

    def with_flags(batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, by in flagged.items():
            batch = batch.append_column(name, pc.is_null(batch.column(by.column)))
        return batch

    wide = with_flags(pa.RecordBatch.from_pylist([], schema)).schema
    with Shuffle(PartitionIdPassthrough(1), schema=wide, sort_by=sort_by, **options) as sorter:
        for batch in sorter.write(map(with_flags, batches), ids=0).read(0):
            yield pa.RecordBatch.from_arrays(batch.columns[: len(schema)], schema=schema)
