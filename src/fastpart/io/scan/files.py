"""A file, folder or glob as one table, cut into pieces that can each be read alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._arrow.metadata import drop_stale_metadata
from fastpart._arrow.schemas import merge_schemas
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.errors import AmbiguousKeyError
from fastpart.io import text_types
from fastpart.io.formats.base import (
    UNOPENED,
    FileMetadata,
    detect_format,
    format_from_name,
    inspect_file,
    read_first_dictionary,
)
from fastpart.io.formats.csv.reader import HEADER_HINT, LINE_COLUMN
from fastpart.io.options import CsvOptions, ReadOptions
from fastpart.io.partition_paths import folder_values, is_hidden
from fastpart.io.scan.fragments import Fragment, choose_passthrough_schema, plan_prefetch
from fastpart.io.scan.inferred_types import COMPARED, ORDERED, InferredType
from fastpart.io.scan.snapshots import Snapshot, retry_after_commits, take_snapshot
from fastpart.io.scan.source import Source
from fastpart.io.storage.location import Location, PathLike, locate
from fastpart.keys import Types, spark_type_name
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, find_column, has_column, resolve_names
from fastpart.keys.types import plain_type


@dataclass(frozen=True, kw_only=True, repr=False)
class Files(Source):
    """Files that share a schema. Columns from ``column=value`` folders come last."""

    format: str
    files: tuple[Fragment, ...]
    stored_schema: pa.Schema  # Before any column was given a type.
    folders: tuple[Location, ...]  # Those that were named whole.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_blank(self) -> bool:
        """Whether no file has so much as a header, which is what a failed export leaves."""
        if self.format == "text":
            return not any(batch.num_rows for batch in self.batches())
        return bool(self.files) and all(
            not file.size or (file.is_open and not file.contents.schema) for file in self.files
        )

    def pieces(self, target_bytes: int = 0, *, on_average: bool = False) -> list[Fragment]:
        """Cut Parquet files into runs of row groups of ``target_bytes``, at least or ``on_average``; other files stay whole."""
        pieces = []
        for file in self.files:
            groups = file.contents.row_groups
            if not groups:
                pieces.append(file)
                continue
            start = size = excess = 0
            for stop, (_, group_bytes) in enumerate(groups, 1):
                size += group_bytes
                if size + excess >= target_bytes or stop == len(groups):
                    pieces.append(replace(file, size=size, row_groups=range(start, stop)))
                    excess = (size + excess) % target_bytes if on_average else 0
                    start, size = stop, 0
        return pieces

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        for file in plan_prefetch(self.files, columns, budget.in_transit):
            yield from file.batches(columns, budget=budget, meter=meter)

    def with_types(self, types: Types, *, by_position: bool = False) -> Self:
        source = super().with_types(types, by_position=by_position)
        kinds = zip(self.schema.names, types_in_order(types, self.schema.names, self.keys), strict=True)
        stated = {name for name, kind in kinds if kind is not None}
        return (
            source._with_pieces(schema=source.schema, typed=self.files[0].typed | stated)
            if stated and self.files
            else source
        )

    def only_measured(self) -> Self:
        """Return a source that reads other columns than the keys as they are stored, whatever they mean."""

        def unchecked(file: Fragment) -> Fragment:
            old, keys = (
                file.contents.meaning,
                [name for name in file.contents.schema.names if has_column(self.keys, name)],
            )
            meaning = replace(
                old, old_dates=old.old_dates.intersection(keys), int96=old.int96.intersection(keys)
            )
            return replace(
                file,
                contents=replace(file.contents, meaning=meaning),
                typed=file.typed | (old.opaque.keys() - keys),
            )

        return replace(self, files=tuple(map(unchecked, self.files))) if self.format == "parquet" else self

    def with_keys(self, names: Names | None) -> Self:
        source = super().with_keys(names)
        return source if source.keys == self.keys else source._with_pieces(keys=source.keys)

    def with_null_for_empty(self) -> Self:
        """Read every empty CSV field as Spark does, and as a key must be: as null."""
        return self._with_pieces(keys=tuple(self.schema.names)) if self.format == "csv" else self

    def as_stored(self) -> Self:
        """Return a source whose keys have the types that they have in the files."""
        stored = zip(self.schema, self.stored_schema, strict=True)
        schema = pa.schema(
            [old if new.name in self.keys else new for new, old in stored], self.stored_schema.metadata
        )
        return replace(self, schema=schema)._with_pieces(schema=schema)

    def carried(self, kinds: Mapping[str, pa.DataType]) -> Self:
        """Read columns that a Parquet writer will store as ``kinds`` in the forms that are cheapest for both."""
        schema = choose_passthrough_schema(self.files, self.schema, kinds)
        return self if schema is self.schema else replace(self, schema=schema)._with_pieces(schema=schema)

    def under(self, schema: pa.Schema) -> Self:
        """Read the files as those of a table that has these columns."""
        return replace(self, schema=schema, files=tuple(file.under(schema) for file in self.files))

    def _with_pieces(self, **changes: Any) -> Self:
        return replace(self, files=tuple(replace(file, **changes) for file in self.files))

    def check_apart_from(self, output: Location) -> None:
        """Refuse an output that is or holds one of these files, or that would be read with them next time."""
        # Only a file that exists can be at risk, and following every input's links is slow.
        for file in self.files if not output.os_path or os.path.lexists(output.path) else ():
            if output.holds(file.file):
                raise ValueError(f"the output {output} is, or holds, the input {file.file}; write elsewhere")
        for folder in self.folders:
            if folder.holds(output) and not is_hidden(output.name):
                raise ValueError(f"the output {output} lies in the input folder {folder}; write elsewhere")


def open_files(
    path: PathLike | Location | Iterable[PathLike | Location],
    reading: ReadOptions,
    keys: Sequence[str] = (),
    types: Types = None,
) -> Files:
    """List a file, folder or glob (or several), and check that the files agree. Only headers and footers are read.

    Names that Spark ignores, such as ``_SUCCESS``, are left out. CSV columns are text, unless ``types`` names them or
    they are inferred, which reads all the files once. The types of ``keys`` are never inferred.
    """
    places = locate_all(path, reading.filesystem)
    return retry_after_commits(lambda: open_snapshots(take_snapshots(places), reading, keys, types))


def refuse_blank_sources(inputs: Iterable[Files]) -> None:
    """Call this before a write of no rows replaces those of a table."""
    for files in inputs:
        if files.is_blank:
            raise ValueError(
                f"{files.files[0].file} has no bytes or no header, as after a failed export, so it does not replace the "
                "table's rows. To empty a table, give a source that has its columns and no rows"
            )


def locate_all(path: PathLike | Location | Iterable[PathLike | Location], filesystem: Any) -> list[Location]:
    paths = path if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    if not (places := [locate(one, filesystem) for one in paths]):
        raise ValueError("no paths were given")
    return places


def take_snapshots(places: list[Location]) -> list[Snapshot]:
    return places[0].each(take_snapshot, places)


def files_with_known_schema(snapshot: Snapshot, schema: pa.Schema) -> Files:
    """Return a table's Parquet files, whose columns are known without opening any."""
    csv = CsvOptions()
    files = tuple(
        Fragment(snapshot.root / name, name, "parquet", size, UNOPENED, schema, csv)
        for name, size in snapshot.files.items()
        if size
    )
    return Files(schema=schema, format="parquet", files=files, stored_schema=schema, folders=(snapshot.root,))


def open_snapshots(
    snapshots: list[Snapshot], reading: ReadOptions, keys: Sequence[str] = (), types: Types = None
) -> Files:
    listed = ((each.root / name, name, size) for each in snapshots for name, size in each.files.items())
    if not (found := list({str(entry[0]): entry for entry in listed}.values())):
        raise FileNotFoundError(f"{snapshots[0].root} holds no data files")
    # Spark skips a file of no bytes. One that is named as text is an empty partition.
    found = [each for each in found if each[2] or format_from_name(each[0].name) in ("csv", "text")] or found
    filled = [each for each in found if each[2]] or found
    format = reading.format or common_format([file for file, _, _ in filled], keys)
    found = found if format in ("csv", "text") else filled
    contents = run_each(
        lambda entry: inspect_file(entry[0], format, reading.csv), found, waits=found[0][0].store.has_latency
    )
    described = [(file, about) for (file, _, _), about in zip(found, contents, strict=True) if about.schema]
    described = [
        (file, about)
        for file, about in described
        if about.row_groups is None or any(rows for rows, _ in about.row_groups)
    ] or described[:1]
    schema, kinds = (
        _common_schema(described, format) if described else (pa.schema(dict.fromkeys(keys, pa.string())), {})
    )
    folders = _folder_columns([name for _, name, _ in found])
    declared = _declared_types(snapshots, folders)
    in_files = {}  # A column in both the files and the folders' names is the folders', as in Spark.
    for name in folders:
        added = pa.field(name, declared.get(name, pa.string()))
        if has_column(schema.names, name):
            in_files[name] = schema.types[at := find_column(schema.names, name)]
            schema = drop_stale_metadata(schema.set(at, added), [name])
        else:
            schema = schema.append(added)
    try:
        keys = tuple(resolve_names(schema.names, keys))
        resolve_names(schema.names, types if isinstance(types, Mapping) else None)
    except ValueError as error:
        raise ValueError(f"{error}. {HEADER_HINT}" if format == "csv" else str(error)) from None
    files = tuple(
        Fragment(file, name, format, size, about, schema, reading.csv, keys=keys, typed=frozenset(declared))
        for (file, name, size), about in zip(found, contents, strict=True)
    )
    named = tuple(each.root for each in snapshots if each.is_folder)
    text = Files(schema=schema, keys=keys, format=format, files=files, stored_schema=schema, folders=named)
    stated = zip(schema.names, types_in_order(types, schema.names, keys), strict=True)
    guessed = [
        name
        for name, kind in stated
        if kind is None and name not in declared and (format == "csv" or name in folders)
    ]
    free = [name for name in guessed if name not in keys]
    inferred = {
        name: text_types.folder_type(folders[name], in_files.get(name)) for name in free if name in folders
    }
    if reading.infer_types and (free := [name for name in free if name not in folders]):
        inferred |= text_types.infer_types(text.batches(free), free)
    inferred_types: dict[str, tuple[InferredType, ...]] = {
        name: (partial(_doubt_width, name, each),)
        for name, each in kinds.items()
        if len(each) > 1 and name not in folders
    }
    inferred_types |= {name: (partial(_doubt_text, text, name, folders.get(name)),) for name in guessed}
    return replace(text.with_types(inferred), inferred_types=inferred_types).with_types(
        types, by_position=reading.types_by_position
    )


def _doubt_text(text: Files, name: str, values: pa.Array | None, column: pa.Field, use: Any) -> pa.DataType:
    # An inferred type groups and sorts its values rightly, and can only get a partitioner's ids wrong.
    if use not in (COMPARED, ORDERED) or plain_type(column.type) == pa.string():
        chunks = [values] if values is not None else (batch.column(0) for batch in text.batches([name]))
        text_types.check_plain_text(column.name, name, chunks, is_key=use != ORDERED)
    return column.type


def _doubt_width(name: str, kinds: list[pa.DataType], column: pa.Field, use: Any) -> pa.DataType:
    choices = list(
        dict.fromkeys(spark_type_name(kind) for kind in [column.type, *kinds] if kind != pa.null())
    )
    if use not in (COMPARED, ORDERED) and len(choices) > 1:
        finding = f"key {column.name!r} is {' in some files and '.join(choices)} in others, and each type lands in different partitions"
        raise AmbiguousKeyError(finding, name, choices)
    return column.type


def _declared_types(snapshots: list[Snapshot], columns: Mapping[str, pa.Array]) -> dict[str, pa.DataType]:
    """Return the types of those folder columns on which the manifests of all the roots agree."""
    tables = [each.manifest.folder_types if each.manifest else {} for each in snapshots] if columns else []
    stated = {
        name: {
            next((kind for own, kind in types.items() if own.lower() == name.lower()), None)
            for types in tables
        }
        for name in columns
    }
    return {name: kinds.pop() for name, kinds in stated.items() if len(kinds) == 1 and None not in kinds}


def common_format(files: list[Location], keys: Sequence[str]) -> str:
    examples = dict(zip(files[0].each(detect_format, files), files, strict=True))
    if "text" in examples and not all(has_column([LINE_COLUMN], key) for key in keys):
        examples["csv"] = examples.pop("text")  # Spreadsheets save tab-separated tables as .txt.
    if len(examples) > 1:
        shown = " and ".join(map(str, examples.values()))
        raise ValueError(
            f"{shown} have different formats; choose files with a glob, such as 'folder/*.parquet'"
        )
    return next(iter(examples))


def _common_schema(
    files: list[tuple[Location, FileMetadata]], format: str
) -> tuple[pa.Schema, dict[str, list[pa.DataType]]]:
    if format == "csv":  # A first row that was taken for a header would else add columns.
        widest, most = max(files, key=lambda pair: len(pair[1].schema))
        for file, about in files:
            if odd := [name for name in about.schema.names if not has_column(most.schema.names, name)]:
                raise ValueError(
                    f"{widest} and {file} have unlike columns: {odd} are not in both. {HEADER_HINT}"
                )
    schema, kinds = merge_schemas([(file, about.schema) for file, about in files])
    for at, column in enumerate(schema if len(files) > 1 else ()):
        if (
            pa.types.is_dictionary(column.type) and not column.metadata
        ):  # Polars' metadata lists an Enum's members.
            holders = (
                [pair for pair in files if column.name in pair[1].schema.names] if column.type.ordered else []
            )
            found = [read_first_dictionary(file, about, column.name) for file, about in holders]
            members = [each for each in found if each is not None]
            is_ordered = bool(members) and all(each.equals(members[0]) for each in members)
            schema = schema.set(
                at, column.with_type(pa.dictionary(pa.int32(), column.type.value_type, is_ordered))
            )
    return schema, kinds


def _folder_columns(file_names: list[str]) -> dict[str, pa.Array]:
    """Return each file's value of the columns that folder names hold."""
    values = list(map(folder_values, file_names))
    for name, own in zip(file_names, values, strict=True):
        if own.keys() != values[0].keys():
            raise ValueError(f"{file_names[0]} and {name} lie under unlike partition folders")
    return {column: pa.array([own[column] for own in values], pa.string()) for column in values[0]}
