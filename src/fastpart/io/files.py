"""A file, folder or glob as one table, cut into pieces that can each be read alone."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from fastpart._kernels.threads import run_each
from fastpart.io import text_types
from fastpart.io.base import Source
from fastpart.io.batches import Batches
from fastpart.io.budget import BATCH_BYTES
from fastpart.io.delimited import HEADER_HINT, LINE_COLUMN
from fastpart.io.formats import detect_format, inspect_file
from fastpart.io.listing import Snapshot, take_snapshot
from fastpart.io.options import ReadOptions
from fastpart.io.paths import Location, PathLike, folder_values, is_hidden, locate
from fastpart.io.pieces import Piece, reading_ahead
from fastpart.io.progress import Meter
from fastpart.keys import Types
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, find_column, has_column, resolve_names
from fastpart.keys.types import as_spark_holds, plain_type


@dataclass(frozen=True, kw_only=True, repr=False)
class Files(Source):
    """Files that share a schema. Columns from ``column=value`` folders come last."""

    format: str
    files: tuple[Piece, ...]
    stored_schema: pa.Schema  # Before any column was given a type.
    folders: tuple[Location, ...]  # Those that were named whole.

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def pieces(self, target_bytes: int = 0) -> list[Piece]:
        """Cut Parquet files into runs of row groups of at least ``target_bytes``; other files stay whole."""
        pieces = []
        for file in self.files:
            groups = file.contents.row_groups
            if not groups:
                pieces.append(file)
                continue
            start = size = 0
            for stop, (_, group_bytes) in enumerate(groups, 1):
                size += group_bytes
                if size >= target_bytes or stop == len(groups):
                    pieces.append(replace(file, size=size, row_groups=range(start, stop)))
                    start, size = stop, 0
        return pieces

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        batch_bytes: int = BATCH_BYTES,
        meter: Meter | None = None,
    ) -> Batches:
        for file in reading_ahead(self.files, columns, 8 * batch_bytes):
            yield from file.batches(columns, batch_bytes=batch_bytes, meter=meter)

    def with_types(self, types: Types) -> Self:
        source = super().with_types(types)
        retyped = {new.name for new, old in zip(source.schema, self.schema, strict=True) if new != old}
        return (
            source._with_pieces(schema=source.schema, typed=self.files[0].typed | retyped)
            if retyped
            else source
        )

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
        return replace(self, schema=schema)._with_pieces(
            schema=schema, typed=self.files[0].typed.difference(self.keys)
        )

    def _with_pieces(self, **changes: Any) -> Self:
        return replace(self, files=tuple(replace(file, **changes) for file in self.files))

    def check_apart_from(self, output: Location) -> None:
        """Refuse an output that is or holds one of these files, or that would be read with them next time."""
        # Only a file that exists can be at risk, and following every input's links is slow.
        for file in self.files if not output.is_local or os.path.lexists(output.path) else ():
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
    paths = path if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    places = [locate(one, reading.filesystem) for one in paths]
    if not places:
        raise ValueError("no paths were given")
    return open_snapshots(places[0].each(take_snapshot, places), reading, keys, types)


def open_snapshots(
    snapshots: list[Snapshot], reading: ReadOptions, keys: Sequence[str] = (), types: Types = None
) -> Files:
    listed = ((each.root / name, name, size) for each in snapshots for name, size in each.files.items())
    if not (found := list({str(entry[0]): entry for entry in listed}.values())):
        raise FileNotFoundError(f"{snapshots[0].root} holds no data files")
    format = reading.format or _common_format([file for file, _, _ in found], keys)
    contents = run_each(
        lambda entry: inspect_file(entry[0], format, reading.csv), found, waits=not found[0][0].is_local
    )
    described = [
        (file, about.schema) for (file, _, _), about in zip(found, contents, strict=True) if about.schema
    ]
    schema = _common_schema(described) if described else pa.schema(dict.fromkeys(keys, pa.string()))
    folders = _folder_columns([name for _, name, _ in found], schema.names)
    declared = _declared_types(snapshots, folders)
    added = [pa.field(name, declared.get(name, pa.string())) for name in folders]
    schema = pa.schema([*schema, *added], schema.metadata)
    try:
        keys = tuple(resolve_names(schema.names, keys))
        resolve_names(schema.names, types if isinstance(types, Mapping) else None)
    except ValueError as error:
        raise ValueError(f"{error}. {HEADER_HINT}" if format == "csv" else str(error)) from None
    files = tuple(
        Piece(file, name, format, size, about, schema, reading.csv, keys=keys, typed=frozenset(declared))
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
    inferred = {name: text_types.folder_type(folders[name]) for name in free if name in folders}
    if reading.infer_types and (free := [name for name in free if name not in folders]):
        inferred |= text_types.infer_types(text.batches(free), free)
    doubts = {name: (partial(_doubt_text, text, name, folders.get(name)),) for name in guessed}
    return replace(text.with_types(inferred).with_types(types), doubts=doubts)


def _doubt_text(
    text: Files, name: str, values: pa.Array | None, column: pa.Field, is_placed: bool
) -> pa.DataType:
    # An inferred type groups and sorts its values rightly, and can only get a partitioner's ids wrong.
    if is_placed or plain_type(column.type) == pa.string():
        chunks = [values] if values is not None else (batch.column(0) for batch in text.batches([name]))
        text_types.check_plain_text(column.name, name, chunks)
    return column.type


def _declared_types(snapshots: list[Snapshot], columns: Mapping[str, pa.Array]) -> dict[str, pa.DataType]:
    """Return the types of those folder columns on which the manifests of all the roots agree."""
    tables = [each.manifest.folder_types if each.manifest else {} for each in snapshots] if columns else []
    stated = {name: {types.get(name) for types in tables} for name in columns}
    return {name: kinds.pop() for name, kinds in stated.items() if len(kinds) == 1 and None not in kinds}


def _common_format(files: list[Location], keys: Sequence[str]) -> str:
    examples = dict(zip(files[0].each(detect_format, files), files, strict=True))
    if "text" in examples and not all(has_column([LINE_COLUMN], key) for key in keys):
        examples["csv"] = examples.pop("text")  # Spreadsheets save tab-separated tables as .txt.
    if len(examples) > 1:
        shown = " and ".join(map(str, examples.values()))
        raise ValueError(
            f"{shown} have different formats; choose files with a glob, such as 'folder/*.parquet'"
        )
    return next(iter(examples))


def _common_schema(files: list[tuple[Location, pa.Schema]]) -> pa.Schema:
    """Merge schemas that differ only in column order, letter case, nullability or physical form."""
    first, schema = files[0]
    for file, other in files[1:]:
        if other.equals(schema):
            continue
        odd = [name for name in schema.names if not has_column(other.names, name)]
        odd += [name for name in other.names if not has_column(schema.names, name)]
        if odd or len(other) != len(schema):
            raise ValueError(f"{first} and {file} have unlike columns: {odd or other.names} are not in both")
        fields = []
        for ours in schema:
            theirs = other.field(find_column(other.names, ours.name)).with_name(ours.name)
            pair = [ours, theirs] if ours.type == theirs.type else [_plain(ours), _plain(theirs)]
            try:
                fields.append(pa.unify_schemas([pa.schema([one]) for one in pair]).field(0))
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                raise ValueError(
                    f"the files have unlike schemas: column {ours.name!r} is {ours.type} in {first} "
                    f"but {theirs.type} in {file}"
                ) from None
        schema = pa.schema(fields, schema.metadata)
    return schema


def _plain(column: pa.Field) -> pa.Field:
    return column.with_type(
        plain_type(column.type, lambda kind: as_spark_holds(kind) if pa.types.is_timestamp(kind) else kind)
    )


def _folder_columns(file_names: list[str], stored: list[str]) -> dict[str, pa.Array]:
    """Return each file's value of the columns that only folder names hold."""
    values = [
        {column: value for column, value in folder_values(name).items() if not has_column(stored, column)}
        for name in file_names
    ]
    for name, own in zip(file_names, values, strict=True):
        if own.keys() != values[0].keys():
            raise ValueError(f"{file_names[0]} and {name} lie under unlike partition folders")
    return {column: pa.array([own[column] for own in values], pa.string()) for column in values[0]}
