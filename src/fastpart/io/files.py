"""A file, folder or glob as one table, cut into pieces that can each be read alone."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import pyarrow as pa

from fastpart._kernels.threads import run_each
from fastpart.io import text_types
from fastpart.io.base import Source
from fastpart.io.batches import Batches
from fastpart.io.budget import BATCH_BYTES
from fastpart.io.commit import is_mid_commit
from fastpart.io.delimited import HEADER_HINT, LINE_COLUMN
from fastpart.io.formats import Contents, detect_format, inspect_file, read_file
from fastpart.io.manifest import folder_types
from fastpart.io.options import CsvOptions, ReadOptions
from fastpart.io.paths import Location, PathLike, find_files, folder_values, is_hidden, locate
from fastpart.io.progress import Meter
from fastpart.keys import RefusedKeyError, Types, cast_key
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, find_column, has_column, resolve_names
from fastpart.keys.types import as_spark_holds, plain_type

_TABLE_LOGS = ("_delta_log", ".hoodie")


@dataclass(frozen=True)
class Piece:
    """One file, or some row groups of one. It pickles, and holds nothing open."""

    file: Location
    name: str  # The path under the source's folder.
    format: str
    size: int  # Stored bytes.
    contents: Contents = field(repr=False)
    schema: pa.Schema = field(repr=False)  # Of the whole source.
    csv: CsvOptions = field(repr=False)
    row_groups: range | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    typed: frozenset[str] = field(default=frozenset(), repr=False)  # Columns that were given a type.

    @property
    def num_rows(self) -> int | None:
        """The number of rows, where the format records it."""
        groups = self.contents.row_groups
        return None if groups is None else sum(groups[at][0] for at in self.row_groups or range(len(groups)))

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        batch_bytes: int = BATCH_BYTES,
        meter: Meter | None = None,
    ) -> Batches:
        """Yield the rows in order, with the source's schema or only ``columns`` of it.

        ``meter`` gains `size` in all.
        """
        schema = select(self.schema, columns)
        own, folders = self.contents.schema.names, folder_values(self.name)
        if not own:
            return
        if columns is None and schema.names[: len(own)] == own:  # Holds for repeated names too.
            positions = list(range(len(own)))
        else:
            positions = [find_column(own, name) for name in schema.names if has_column(own, name)]
        is_stored = [has_column(own, name) for name in schema.names]
        rows_before, num_rows, unread = 0, self.num_rows, float(self.size)
        for batch in read_file(
            self.file, self.format, self.csv, positions or [0], self.row_groups, batch_bytes
        ):
            stored = iter(batch.columns)
            arrays = [
                self._conform(next(stored), wanted, rows_before)
                if in_file
                else pa.repeat(
                    self._conform(pa.array([folders[wanted.name]], pa.string()), wanted, 0)[0], len(batch)
                )
                for wanted, in_file in zip(schema, is_stored, strict=True)
            ]
            rows_before += batch.num_rows
            yield pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else batch.select([])
            if meter:
                share = self.size * len(batch) / num_rows if num_rows else min(batch.nbytes, unread / 2)
                meter.add(share)
                unread -= share
        if meter:
            meter.add(unread)

    def _conform(self, column: pa.Array, wanted: pa.Field, rows_before: int) -> pa.Array:
        if self.format == "csv" and (wanted.name in self.keys or column.type != wanted.type):
            column = text_types.empty_as_null(column)
        if column.type == wanted.type:
            return column
        try:
            if wanted.name not in self.typed:
                return column.cast(wanted.type)
            try:
                return cast_key(column, wanted.type, wanted.name)
            except RefusedKeyError as error:
                raise error.shifted(rows_before) from None
        except (ValueError, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"in {self.file}, {error}") from error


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
        for file in self.files:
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
        for file in self.files if output.is_file() or output.is_folder() else ():
            if output.holds(file.file):
                raise ValueError(f"the output {output} is, or holds, the input {file.file}; write elsewhere")
        for folder in self.folders:
            if folder.holds(output) and not is_hidden(output.name):
                raise ValueError(f"the output {output} lies in the input folder {folder}; write elsewhere")


def select(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    return pa.schema([schema.field(find_column(schema.names, name)) for name in columns])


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
    roots, found = _list_files(places)
    format = reading.format or _common_format([file for file, _, _ in found], keys)
    contents = run_each(lambda entry: inspect_file(entry[0], format, reading.csv), found)
    described = [
        (file, about.schema) for (file, _, _), about in zip(found, contents, strict=True) if about.schema
    ]
    schema = _common_schema(described) if described else pa.schema(dict.fromkeys(keys, pa.string()))
    folders = _folder_columns([name for _, name, _ in found], schema.names)
    declared = _declared_types(roots, folders)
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
    named = tuple(filter(Location.is_folder, places))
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


def _list_files(places: list[Location]) -> tuple[list[Location], list[tuple[Location, str, int]]]:
    """Return each place's root folder, and each file with its path under its root and its size."""
    roots, found = [], {}
    for place in places:
        if is_mid_commit(place):
            raise ValueError(f"a write to {place} is under way or was cut short; let it end, or run it again")
        if log := next((name for name in _TABLE_LOGS if (place / name).is_folder()), None):
            raise ValueError(
                f"{place} has a {log} folder, which alone says which of its files are current; export the table first"
            )
        root, sizes = find_files(place)
        roots.append(root)
        found.update({str(root / name): (root / name, name, size) for name, size in sizes.items()})
    if not found:
        raise ValueError("no paths were given")
    return roots, list(found.values())


def _declared_types(roots: list[Location], columns: Mapping[str, pa.Array]) -> dict[str, pa.DataType]:
    """Return the types of those folder columns on which the manifests of all the roots agree."""
    tables = list(map(folder_types, roots)) if columns else []
    stated = {name: {types.get(name) for types in tables} for name in columns}
    return {name: kinds.pop() for name, kinds in stated.items() if len(kinds) == 1 and None not in kinds}


def _common_format(files: list[Location], keys: Sequence[str]) -> str:
    examples = dict(zip(run_each(detect_format, files), files, strict=True))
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
