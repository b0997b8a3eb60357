"""Writes a bucketed table."""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._kernels.threads import get_num_threads, run_each
from fastpart._sizes import default_memory_limit, parse_size
from fastpart.buckets.files import CODECS, BucketWriter, WrittenFile
from fastpart.buckets.layout import SCHEME, Layout, bucket_of
from fastpart.buckets.storage import check_partition_column, ddl_type, stored_batches, stored_schema
from fastpart.io import CsvOptions, Location, Meter, PathLike, Progress, Source, StagedFolder, locate
from fastpart.io.commit import spill_folder
from fastpart.io.formats import BATCH_BYTES
from fastpart.io.manifest import MANIFEST
from fastpart.io.tables import Stream, as_names, cast_batches, is_dataset, open_rows
from fastpart.io.writers import ROW_GROUP_BYTES
from fastpart.keys import parse_type
from fastpart.keys.names import resolve_names
from fastpart.partitioners import SqlHashPartitioner
from fastpart.shuffle import Shuffle

_MIN_FILE_BYTES = 16 << 10
_TASK_BYTES = 16 << 20


@dataclass(frozen=True)
class BucketedTable:
    """What `write_buckets` wrote. After an append, ``files`` holds only the new ones."""

    path: str
    layout: Layout
    files: list[WrittenFile] = field(repr=False)

    @property
    def num_rows(self) -> int:
        return sum(file.num_rows for file in self.files)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def ddl(self, name: str | Sequence[str], *, location: str | None = None) -> list[str]:
        """Return the statements that make the table known to Spark.

        Dots in ``name`` part a catalog, a database and a table; a list gives the parts as they are.
        ``location`` is the folder as Spark sees it, if that differs from `path`.
        """
        return self.layout.ddl(name, location or self.path)


def write_buckets(
    source: Any,
    path: PathLike,
    by: str | Iterable[str],
    num_buckets: int,
    sort_by: str | Iterable[str] | None = None,
    *,
    partition_by: str | Iterable[str] | None = None,
    scheme: str = SCHEME,
    mode: str = "error",
    types: Any = None,
    memory_limit: int | str | None = None,
    spill_dir: PathLike | None = None,
    max_file_size: int | str | None = None,
    write_empty: bool = False,
    compression: str = "snappy",
    engine: Any = None,
    filesystem: Any = None,
    format: str | None = None,
    csv: CsvOptions | None = None,
    infer_types: bool = False,
    progress: Progress | None = None,
) -> BucketedTable:
    """Write ``source`` as the Parquet files that Spark's ``bucketBy`` would, so that joins on ``by`` need no shuffle.

    ``source`` is a path, a table, a frame, a stream of batches or a Dataset, of any size. ``types`` casts columns
    first, by name or one for each key. ``mode`` is "error", "append" (to an equal layout) or "overwrite" (of a table
    that fastpart wrote). ``filesystem`` holds ``path``; a source elsewhere is a local path or a URI. The files
    appear together or not at all.

    >>> table = fp.write_buckets(pa.table({"id": [1, 2, 3]}), "ids", by="id", num_buckets=4)
    >>> table.num_rows, sorted(file.bucket for file in table.files)
    (3, [0, 1, 3])
    """
    check_choice(compression, "compression", CODECS)
    limit = default_memory_limit() if memory_limit is None else parse_size(memory_limit, "memory_limit")
    max_file_bytes = None if max_file_size is None else parse_size(max_file_size, "max_file_size")
    if max_file_bytes is not None and max_file_bytes < _MIN_FILE_BYTES:
        raise ValueError(f"max_file_size must be at least {_MIN_FILE_BYTES} bytes, got {max_file_bytes}")
    target = locate(path, filesystem)
    rows = open_rows(source, by, types, format=format, csv=csv, infer_types=infer_types)
    dataset = source if is_dataset(source) else None
    for files_read in _sources_of(dataset) if dataset is not None else [rows]:
        if isinstance(files_read, Source):
            files_read.check_apart_from(target)
    schema = stored_schema(_with_known_types(rows.schema, Layout.read(target) if mode == "append" else None))
    layout = _plan_layout(schema, rows.keys, num_buckets, sort_by, partition_by, scheme)
    with (
        StagedFolder(target, mode, check=partial(_check_target, layout, mode)) as folder,
        spill_folder(folder, spill_dir) if engine is None else nullcontext(spill_dir) as spill_dir,
    ):
        writer = BucketWriter(
            folder,
            layout,
            pa.schema(column for column in schema if column.name not in layout.partition_by),
            job=str(uuid.uuid4()),
            compression=compression,
            row_group_bytes=min(
                ROW_GROUP_BYTES, limit // (4 * get_num_threads())
            ),  # The shuffle has the rest.
            max_file_bytes=max_file_bytes,
        )
        if dataset is None and engine is None:
            files = _write_here(rows, schema, writer, limit - limit // 4, spill_dir, progress)
        else:
            # A cluster's workers know their own memory best.
            options = {
                "engine": engine,
                "memory_limit": memory_limit and limit - limit // 4,
                "spill_dir": spill_dir,
            }
            files = _write_dataset(dataset, rows, schema, writer, options, progress)
        files += _write_empty(writer, files, every_bucket=write_empty, is_new=mode != "append")
        layout.write(folder)
    return BucketedTable(f"file:{target.path}" if target.is_local else str(target), layout, files)


def _with_known_types(schema: pa.Schema, table: Layout | None) -> pa.Schema:
    """Give a column of nothing but nulls the type that it has in the table it will join."""
    known = table.columns if table else {}
    return pa.schema(
        column.with_type(parse_type(known[column.name]))
        if column.type == pa.null() and column.name in known
        else column
        for column in schema
    )


def _plan_layout(
    schema: pa.Schema, keys: Sequence[str], num_buckets: int, sort_by: Any, partition_by: Any, scheme: str
) -> Layout:
    sorted_on, folders = (resolve_names(schema.names, as_names(names)) for names in (sort_by, partition_by))
    for name in folders:
        check_partition_column(schema.field(name))
    names = [name for name in schema.names if name not in folders] + folders
    columns = {name: ddl_type(schema.field(name).type) for name in names}
    layout = Layout(columns, list(keys), num_buckets, sorted_on, folders, scheme)
    # Refuse now what would fail only after the work.
    layout.ddl("t", "")
    SqlHashPartitioner(num_buckets).assign(pa.Table.from_batches([], schema).select(keys))
    return layout


def _check_target(layout: Layout, mode: str, target: Location) -> None:
    if mode == "error" or not (present := [name for name in target.files() if ".fastpart-" not in name]):
        return
    if (old := Layout.read(target)) is None:
        raise FileExistsError(
            f"cannot {mode} {target}: it holds files, such as {present[0]!r}, and no {MANIFEST} to show that it is a bucketed table"
        )
    if mode == "append" and (differences := old.differences(layout)):
        raise ValueError(f"cannot append to {target}, whose layout differs: {'; '.join(differences)}")
    for name in target.data_files() if mode == "overwrite" else ():
        if not name.endswith(".parquet") or bucket_of(name.rpartition("/")[2]) is None:
            raise FileExistsError(f"cannot overwrite {target}: {name!r} in it is no part of the table")


def _write_here(
    rows: Source | Stream,
    schema: pa.Schema,
    writer: BucketWriter,
    limit: int,
    spill_dir: PathLike | None,
    progress: Progress | None,
) -> list[WrittenFile]:
    layout = writer.layout
    batch_bytes = min(BATCH_BYTES, limit // (16 * get_num_threads()))
    with Shuffle(
        SqlHashPartitioner(layout.num_buckets),
        layout.by,
        schema=schema,
        sort_by=[*layout.partition_by, *layout.sort_by] or None,
        memory_limit=limit,
        spill_dir=spill_dir,
    ) as shuffle:
        reading = Meter(progress, "Reading", rows.size)
        tasks: list[list[Any]] = [[rows]]
        if isinstance(rows, Source):  # Small files share a task, so that the shuffle can join their rows.
            pieces = rows.pieces(_TASK_BYTES)
            task_bytes = min(_TASK_BYTES, rows.size // (4 * get_num_threads()) + 1)
            starts = accumulate((piece.size for piece in pieces), initial=0)
            tasks = [list(run) for _, run in groupby(pieces, lambda _: next(starts) // task_bytes)]

        def read(at: int) -> None:
            batches = (
                batch for part in tasks[at] for batch in part.batches(batch_bytes=batch_bytes, meter=reading)
            )
            shuffle.write(stored_batches(batches, rows.schema, schema, layout.partition_by), source=at)

        run_each(read, range(len(tasks)))
        writing = Meter(progress, "Writing", int(shuffle.sizes.sum()))
        shuffle.finish()

        def write(bucket: int) -> list[WrittenFile]:
            files = writer(bucket, shuffle.read(bucket))
            writing.add(sum(file.num_rows for file in files))
            return files

        return [file for files in run_each(write, shuffle.sizes.nonzero()[0].tolist()) for file in files]


def _sources_of(dataset: Any) -> list[Source]:
    from fastpart.lineage import input_sources

    return input_sources(dataset)


def _write_dataset(
    dataset: Any,
    rows: Source | Stream,
    schema: pa.Schema,
    writer: BucketWriter,
    options: dict[str, Any],
    progress: Progress | None,
) -> list[WrittenFile]:
    from fastpart.lineage import Dataset, run_partitions

    if dataset is None and isinstance(rows, Source):
        dataset = Dataset.read(rows)
    elif dataset is None:
        dataset = Dataset.from_table(pa.Table.from_batches(rows.batches(), rows.schema))
    layout, given, typed = writer.layout, dataset.schema, rows.schema

    def store(batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        return stored_batches(cast_batches(batches, given, typed), typed, schema, layout.partition_by)

    keeps_keys = all(given.field(key).type == schema.field(key).type for key in dataset.keys or ())
    buckets = dataset.map_partitions(store, schema, preserves_partitioning=keeps_keys).partition_by(
        SqlHashPartitioner(layout.num_buckets),
        layout.by,
        sort_by=[*layout.partition_by, *layout.sort_by] or None,
        types=[schema.field(key).type for key in layout.by],
    )
    writing = Meter(progress, "Writing", layout.num_buckets)
    written = run_partitions(buckets, writer, on_done=lambda *_: writing.add(1), **options)
    return [file for files in written for file in files]


def _write_empty(
    writer: BucketWriter, files: list[WrittenFile], *, every_bucket: bool, is_new: bool
) -> list[WrittenFile]:
    """Write the empty files that were asked for. A new table of no rows gets one anyway, to carry its schema."""
    present = {(file.name.rpartition("/")[0], file.bucket) for file in files}
    folders = sorted({folder for folder, _ in present}) if writer.layout.partition_by else [""]
    buckets = range(writer.layout.num_buckets if every_bucket else int(is_new and not files))
    missing = [
        (folder, bucket) for folder in folders for bucket in buckets if (folder, bucket) not in present
    ]
    return [file for files in run_each(lambda place: writer.write_empty(*place), missing) for file in files]
