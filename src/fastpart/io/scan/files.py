"""A file, folder or glob as one source, cut into fragments that can each be read alone."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io import text_types
from fastpart.io.formats.access import UNOPENED, detect_format, format_from_name, inspect_file
from fastpart.io.formats.interface import FileFormat, OpenedFile
from fastpart.io.formats.kept_rows import RowStore, open_row_store
from fastpart.io.formats.registry import DEFAULT_FORMAT, get_format
from fastpart.io.options import CsvOptions, ReadOptions
from fastpart.io.partition_paths import is_hidden
from fastpart.io.scan.column_mapping import ScanCache
from fastpart.io.scan.file_schemas import (
    MergedSchema,
    PartitionColumns,
    add_partition_columns,
    find_partition_columns,
    merge_file_schemas,
)
from fastpart.io.scan.fragments import Fragment, plan_prefetch
from fastpart.io.scan.inferred_types import COMPARED, ORDERED, InferredType, accept_type, check_merged_type
from fastpart.io.scan.passthrough_schema import choose_passthrough_schema
from fastpart.io.scan.snapshots import Snapshot, retry_after_commits, take_snapshot
from fastpart.io.scan.source import Source
from fastpart.io.storage.location import Location, PathLike, locate
from fastpart.keys import Types
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, find_column, has_column, resolve_names
from fastpart.keys.types import plain_type

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, repr=False)
class Files(Source):
    """Files that share a format and a schema. Columns from ``column=value`` folders come last.

    It holds nothing open, so it can be read again after a failure.

    Attributes:
        format: The name of the format.
        files: One fragment for each file. They share one `ScanCache`.
        stored_schema: The schema before any column was given a type.
        folders: The folders that were named whole, and not through a file or a glob.
    """

    format: str
    files: tuple[Fragment, ...]
    stored_schema: pa.Schema
    folders: tuple[Location, ...]

    def __post_init__(self) -> None:
        if self.files and self.files[0].cache is None:
            cache = ScanCache()
            object.__setattr__(self, "files", tuple(replace(file, cache=cache) for file in self.files))

    @property
    def file_format(self) -> FileFormat:
        return get_format(self.format)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_blank(self) -> bool:
        """Whether no file has so much as a header, which is what a failed export leaves."""
        if not self.file_format.stores_column_names:
            return not any(batch.num_rows for batch in self.batches())
        return bool(self.files) and all(
            not file.size or (file.is_open and not file.metadata.schema) for file in self.files
        )

    def split(self, target_bytes: int = 0, *, on_average: bool = False) -> list[Fragment]:
        """Cut the files into fragments of at least ``target_bytes``, or of that size ``on_average``.

        Only row groups are parted, so a file without them stays whole.
        """
        fragments = []
        for file in self.files:
            row_groups = file.metadata.row_groups
            if not row_groups:
                fragments.append(file)
                continue
            start = size = excess = 0
            for stop, row_group in enumerate(row_groups, 1):
                size += row_group.stored_bytes
                if size + excess >= target_bytes or stop == len(row_groups):
                    fragments.append(replace(file, size=size, row_groups=range(start, stop)))
                    if on_average:  # What this fragment has too much, the next may have too little.
                        excess = (size + excess) % target_bytes
                    start, size = stop, 0
        return fragments

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        for file in plan_prefetch(self.files, columns, budget.io_buffer_bytes):
            yield from file.batches(columns, budget=budget, meter=meter)

    def with_types(self, types: Types, *, by_position: bool = False) -> Self:
        source = super().with_types(types, by_position=by_position)
        stated = _list_stated_columns(self, types)
        if not stated or not self.files:
            return source
        return source._update_fragments(
            schema=source.schema, typed_columns=self.files[0].typed_columns | stated
        )

    def checking_only_keys(self) -> Self:
        """Return a source that checks only its keys, and reads other columns as they are stored, whatever they mean."""
        if not self.file_format.has_logical_types:
            return self

        def check_only_keys(file: Fragment) -> Fragment:
            keys = [name for name in file.metadata.schema.names if has_column(self.keys, name)]
            old = file.metadata.logical_types
            new = replace(
                old,
                legacy_calendar_columns=old.legacy_calendar_columns.intersection(keys),
                int96=old.int96.intersection(keys),
            )
            typed = file.typed_columns | (old.unsupported.keys() - keys)
            return replace(file, metadata=replace(file.metadata, logical_types=new), typed_columns=typed)

        return replace(self, files=tuple(map(check_only_keys, self.files)))

    def with_keys(self, names: Names | None) -> Self:
        source = super().with_keys(names)
        return source if source.keys == self.keys else source._update_fragments(keys=source.keys)

    def with_null_for_empty(self) -> Self:
        """Read every empty CSV field as Spark does, and as a key must be: as null."""
        if self.file_format.stores_types:
            return self
        return self._update_fragments(keys=tuple(self.schema.names))

    def as_stored(self) -> Self:
        """Return a source whose keys have the types that they have in the files."""
        fields = [
            stored if column.name in self.keys else column
            for column, stored in zip(self.schema, self.stored_schema, strict=True)
        ]
        return self._with_schema(pa.schema(fields, self.stored_schema.metadata))

    def with_passthrough(self, written_types: Mapping[str, pa.DataType]) -> Self:
        """Read the columns that a Parquet writer will store as ``written_types`` in passthrough forms, where that pays."""
        schema = choose_passthrough_schema(self.files, self.schema, written_types)
        return self if schema is self.schema else self._with_schema(schema)

    def with_table_schema(self, schema: pa.Schema) -> Self:
        """Read the files as those of a table that has these columns."""
        return replace(
            self, schema=schema, files=tuple(file.with_table_schema(schema) for file in self.files)
        )

    def _with_schema(self, schema: pa.Schema) -> Self:
        return replace(self, schema=schema)._update_fragments(schema=schema)

    def _update_fragments(self, **changes: Any) -> Self:
        return replace(self, files=tuple(replace(file, **changes) for file in self.files))

    def check_apart_from(self, output: Location) -> None:
        """Refuse an output that is or holds one of these files, or that would be read with them next time."""
        # Only an output that exists can hold an input, and following every input's links is slow.
        if not output.is_known_missing():
            for file in self.files:
                if output.contains(file.file):
                    raise ValueError(
                        f"the output {output} is, or holds, the input {file.file}; write elsewhere"
                    )
        for folder in self.folders:
            if folder.contains(output) and not is_hidden(output.name):
                raise ValueError(f"the output {output} lies in the input folder {folder}; write elsewhere")


class _ListedFile(NamedTuple):
    location: Location
    name: str  # Its path under the snapshot's root.
    size: int


def open_files(
    path: PathLike | Location | Iterable[PathLike | Location],
    reading: ReadOptions,
    keys: Sequence[str] = (),
    types: Types = None,
) -> Files:
    """List a file, folder or glob (or several), and check that the files agree. Only headers and footers are read,
    except that JSON is read through for its schema.

    Names that Spark ignores, such as ``_SUCCESS``, are left out. CSV columns are text, unless ``types`` names them or
    they are inferred, which reads all the files once. The types of ``keys`` are never inferred.
    """
    locations = locate_all(path, reading.filesystem)
    return retry_after_commits(lambda: open_snapshots(take_snapshots(locations), reading, keys, types))


def refuse_blank_sources(inputs: Iterable[Files]) -> None:
    """Call this before a write of no rows relocations those of a table."""
    for files in inputs:
        if files.is_blank:
            raise ValueError(
                f"{files.files[0].file} has no bytes or no header, as after a failed export, so it does not replace the "
                "table's rows. To empty a table, give a source that has its columns and no rows"
            )


def locate_all(path: PathLike | Location | Iterable[PathLike | Location], filesystem: Any) -> list[Location]:
    paths = path if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    locations = [locate(single_path, filesystem) for single_path in paths]
    if not locations:
        raise ValueError("no paths were given")
    return locations


def take_snapshots(locations: list[Location]) -> list[Snapshot]:
    return locations[0].run_requests(take_snapshot, locations)


def files_with_known_schema(snapshot: Snapshot, schema: pa.Schema) -> Files:
    """Return a table's Parquet files, whose columns are known without opening any."""
    csv, cache = CsvOptions(), ScanCache()
    files = tuple(
        Fragment(snapshot.root / name, name, DEFAULT_FORMAT, size, UNOPENED, schema, csv, cache=cache)
        for name, size in snapshot.files.items()
        if size
    )
    return Files(
        schema=schema, format=DEFAULT_FORMAT, files=files, stored_schema=schema, folders=(snapshot.root,)
    )


def open_snapshots(
    snapshots: list[Snapshot],
    reading: ReadOptions,
    keys: Sequence[str] = (),
    types: Types = None,
    *,
    cache: ScanCache | None = None,
) -> Files:
    """Open listed files as one source, as `open_files` does. A job that opens its files one by one gives a ``cache``."""
    cache = cache or ScanCache()
    file_format, listed = _choose_format(_list_distinct_files(snapshots), reading.format, keys)
    opened = _read_all_metadata(listed, file_format, reading, cache)
    merged = merge_file_schemas(opened, file_format, keys)
    partitions = find_partition_columns([file.name for file in listed], snapshots)
    schema = add_partition_columns(merged.schema, partitions)
    keys = _resolve_columns(schema, keys, types, file_format)

    format, typed = file_format.name, frozenset(partitions.declared_types)
    fragments = tuple(
        Fragment(
            location,
            name,
            format,
            size,
            file.metadata,
            schema,
            reading.csv,
            keys=keys,
            typed_columns=typed,
            cache=cache,
        )
        for (location, name, size), file in zip(listed, opened, strict=True)
    )
    folders = tuple(snapshot.root for snapshot in snapshots if snapshot.is_folder)
    as_stored = Files(
        schema=schema, keys=keys, format=format, files=fragments, stored_schema=schema, folders=folders
    )

    untyped = _list_untyped_columns(as_stored, partitions, types)
    inferred = _infer_types(as_stored, untyped, partitions, merged, reads_rows=reading.infer_types)
    checks = _make_type_checks(as_stored, untyped, partitions, merged)
    defaults = file_format.choose_default_types(schema)
    checks |= dict.fromkeys(defaults, (accept_type,))
    files = replace(as_stored.with_types(inferred | defaults), inferred_types=checks)
    return files.with_types(types, by_position=reading.types_by_position)


def _list_distinct_files(snapshots: list[Snapshot]) -> list[_ListedFile]:
    by_path = {}
    for snapshot in snapshots:
        for name, size in snapshot.files.items():
            location = snapshot.root / name
            by_path[str(location)] = _ListedFile(location, name, size)
    if not by_path:
        raise FileNotFoundError(f"{snapshots[0].root} holds no data files")
    return list(by_path.values())


def _choose_format(
    listed: list[_ListedFile], given_format: str | None, keys: Sequence[str]
) -> tuple[FileFormat, list[_ListedFile]]:
    """Return the format, and the files to read in it.

    Spark skips a file of no bytes, but one that is named as text is an empty partition. If all the files would be
    skipped, none is, so that the error names one.
    """
    kept = [file for file in listed if file.size or _is_named_as_text(file.name)] or listed
    not_empty = [file for file in kept if file.size] or kept
    file_format = get_format(given_format or common_format([file.location for file in not_empty], keys))
    if not file_format.is_text:
        kept = not_empty
    logger.debug(
        "reading %d files as %s (%s), starting with %s; skipped %d of no bytes",
        len(kept),
        file_format.title,
        "as given" if given_format else "detected",
        kept[0].name,
        len(listed) - len(kept),
    )
    return file_format, kept


def _is_named_as_text(path: str) -> bool:
    format = format_from_name(path.rpartition("/")[2])
    return format is not None and get_format(format).is_text


def common_format(files: list[Location], keys: Sequence[str]) -> str:
    """Detect the one format of some files that must have these key columns. Raise if they have several."""
    detected = dict(zip(files[0].run_requests(detect_format, files), files, strict=True))
    examples = {get_format(format).choose_for_keys(keys): file for format, file in detected.items()}
    if len(examples) > 1:
        shown = " and ".join(map(str, examples.values()))
        raise ValueError(
            f"{shown} have different formats, which cannot be read together. Read each by itself, or choose "
            "files with a glob, such as 'folder/*.parquet'"
        )
    return next(iter(examples))


def _read_all_metadata(
    listed: list[_ListedFile], file_format: FileFormat, reading: ReadOptions, cache: ScanCache
) -> list[OpenedFile]:
    def open_file(file: _ListedFile, kept_rows: RowStore | None = None) -> OpenedFile:
        metadata = inspect_file(
            file.location, file_format.name, reading.csv, cache=cache.schemas, kept_rows=kept_rows
        )
        return OpenedFile(file.location, metadata)

    store = listed[0].location.store
    if not file_format.is_read_for_schema:
        return file_format.share_schema(store.run_tasks(open_file, listed))
    budget = reading.budget or Budget.of(None)
    kept_rows = open_row_store(budget, sum(file.size for file in listed)) if reading.keeps_rows else None
    opened = store.run_tasks(
        partial(open_file, kept_rows=kept_rows), listed, budget.new_task_group().run_each
    )
    return file_format.share_schema(opened)


def _resolve_columns(
    schema: pa.Schema, keys: Sequence[str], types: Types, file_format: FileFormat
) -> tuple[str, ...]:
    """Return the keys as the schema spells them. Raise if it lacks a key, or a column that ``types`` names."""
    try:
        resolved = resolve_names(schema.names, keys)
        if isinstance(types, Mapping):
            resolve_names(schema.names, types)
    except ValueError as error:
        hint = file_format.missing_column_hint
        raise ValueError(f"{error}. {hint}" if hint else str(error)) from None
    return tuple(resolved)


def _list_stated_columns(files: Files, types: Types) -> set[str]:
    names = files.schema.names
    stated_types = types_in_order(types, names, files.keys)
    return {name for name, stated in zip(names, stated_types, strict=True) if stated is not None}


def _list_untyped_columns(files: Files, partitions: PartitionColumns, types: Types) -> list[str]:
    """Return the columns that are text only because neither the files, a manifest nor the caller gives them a type."""
    typed = _list_stated_columns(files, types) | partitions.declared_types.keys()
    untyped = [name for name in files.schema.names if name not in typed]
    if files.file_format.stores_types:
        return [name for name in untyped if name in partitions.values]
    return untyped


def _infer_types(
    files: Files, untyped: list[str], partitions: PartitionColumns, merged: MergedSchema, *, reads_rows: bool
) -> dict[str, pa.DataType]:
    """Infer the types of partition columns from their values, and of the others if it ``reads_rows``; never of keys."""
    inferred, to_read = {}, []
    file_names = merged.schema.names
    for name in untyped:
        if name in files.keys:
            continue
        if name in partitions.values:
            type_in_files = None
            if has_column(file_names, name):
                type_in_files = merged.schema.types[find_column(file_names, name)]
            inferred[name] = text_types.folder_type(partitions.values[name], type_in_files)
        elif reads_rows:
            to_read.append(name)
    if to_read:
        inferred |= text_types.infer_types(files.batches(to_read), to_read)
    if inferred:
        logger.debug("inferred the types %s", inferred)
    return inferred


def _make_type_checks(
    files: Files, untyped: list[str], partitions: PartitionColumns, merged: MergedSchema
) -> dict[str, tuple[InferredType, ...]]:
    """Return the checks to run if a column whose type is inferred, or differs among the files, is used as a key."""
    checks: dict[str, tuple[InferredType, ...]] = {}
    for name, types in merged.types_in_files.items():
        if len(types) > 1 and name not in partitions.values:
            checks[name] = (partial(check_merged_type, name, types),)
    for name in untyped:
        checks[name] = (partial(_check_text_column, files, name, partitions.values.get(name)),)
    return checks


def _check_text_column(
    files: Files, name: str, partition_values: pa.Array | None, column: pa.Field, use: Any
) -> pa.DataType:
    """The `InferredType` check for untyped text: refuse it if it reads as numbers or dates."""
    # An inferred type groups and sorts its values rightly, and can only get a partitioner's ids wrong.
    if use in (COMPARED, ORDERED) and plain_type(column.type) != pa.string():
        return column.type
    chunks: Iterable[pa.Array] = [partition_values]
    if partition_values is None:
        chunks = (batch.column(0) for batch in files.batches([name]))
    text_types.check_plain_text(column.name, name, chunks, is_key=use != ORDERED)
    return column.type
