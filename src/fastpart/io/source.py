"""A file, folder or glob as one table, cut into pieces that can each be read alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from fastpart._checks import check_choice
from fastpart._kernels.threads import run_each
from fastpart.io import text_types
from fastpart.io.commit import is_mid_commit
from fastpart.io.delimited import HEADER_HINT, LINE_COLUMN, CsvOptions
from fastpart.io.formats import BATCH_BYTES, FORMATS, Contents, detect_format, inspect_file, read_file
from fastpart.io.manifest import folder_types
from fastpart.io.paths import PATH_TYPES, Location, PathLike, find_files, folder_values, is_hidden, locate
from fastpart.io.streams import Meter
from fastpart.keys import RefusedKeyError, cast_key, parse_type
from fastpart.keys.names import find_column, resolve_names
from fastpart.keys.types import plain_type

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
    ) -> Iterator[pa.RecordBatch]:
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
            positions = [find_column(own, name) for name in schema.names if _has(own, name)]
        is_stored = [_has(own, name) for name in schema.names]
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


@dataclass(frozen=True)
class Source:
    """Files that share a schema. Columns from ``column=value`` folders come last."""

    schema: pa.Schema
    format: str
    files: tuple[Piece, ...]
    stored_schema: pa.Schema  # Before any column was given a type.
    folders: tuple[Location, ...]  # Those that were named whole.
    keys: tuple[str, ...] = ()  # The columns that were named as keys, in the files' spelling.
    # Columns whose type nobody stated: those of folders with their values, and inferred ones of CSV with None.
    guessed: Mapping[str, pa.Array | None] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def num_rows(self) -> int | None:
        return sum(file.num_rows or 0 for file in self.files) if self.format == "parquet" else None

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
    ) -> Iterator[pa.RecordBatch]:
        for file in self.files:
            yield from file.batches(columns, batch_bytes=batch_bytes, meter=meter)

    def reader(
        self, columns: Sequence[str] | None = None, *, meter: Meter | None = None
    ) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(
            select(self.schema, columns), self.batches(columns, meter=meter)
        )

    def with_types(self, types: Mapping[str, pa.DataType]) -> "Source":
        """Return a source that casts these columns as it reads, without loss or not at all."""
        schema = self.schema
        for name, kind in types.items():
            at, kind = find_column(schema.names, name), plain_type(kind)
            if schema.field(at).type != kind:
                schema = schema.set(at, schema.field(at).with_type(kind)).remove_metadata()
        files = tuple(replace(file, schema=schema, typed=file.typed.union(types)) for file in self.files)
        stated = resolve_names(schema.names, types)
        guessed = {name: values for name, values in self.guessed.items() if name not in stated}
        return replace(self, schema=schema, files=files, guessed=guessed)

    def with_keys(self, names: Sequence[str]) -> "Source":
        """Return a source whose keys are these columns, once they pass `check_text_key`."""
        keys = tuple(resolve_names(self.schema.names, names))
        for key in set(keys) - set(self.keys):
            self.check_text_key(key)
        return replace(self, keys=keys, files=tuple(replace(file, keys=keys) for file in self.files))

    def as_stored(self) -> "Source":
        """Return a source whose keys have the types that they have in the files."""
        stored = zip(self.schema, self.stored_schema, strict=True)
        schema = pa.schema(
            [old if new.name in self.keys else new for new, old in stored], self.stored_schema.metadata
        )
        files = tuple(
            replace(file, schema=schema, typed=file.typed.difference(self.keys)) for file in self.files
        )
        return replace(self, schema=schema, files=files)

    def check_text_key(self, name: str) -> None:
        """Raise `AmbiguousKeyError` if a CSV or folder column that was given no type reads as numbers or dates."""
        name = self.schema.names[find_column(self.schema.names, name)]
        if (values := self.guessed.get(name)) is not None:
            text_types.check_plain_text(name, [values])
        elif self.format == "csv" and (name in self.guessed or name not in self.files[0].typed):
            text = replace(self, keys=(name,)).as_stored().batches([name])
            text_types.check_plain_text(name, (batch.column(0) for batch in text))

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


def open_source(
    path: PathLike | Location | Iterable[PathLike | Location],
    *,
    format: str | None = None,
    filesystem: Any = None,
    csv: CsvOptions | None = None,
    keys: Sequence[str] = (),
    types: Mapping[str, Any] | None = None,
    infer_types: bool = False,
) -> Source:
    """List a file, folder or glob (or several), and check that the files agree. Only headers and footers are read.

    Names that Spark ignores, such as ``_SUCCESS``, are left out. CSV columns are text unless ``types`` (Spark
    names or pyarrow types, by column) or ``infer_types``, which reads all the files once, says otherwise.
    ``keys`` names the columns that will be hashed. They are never inferred: one that is stored as text, in
    CSV or in folder names, and reads as a number or a date needs an entry in ``types``.
    """
    if format is not None:
        check_choice(format, "format", FORMATS)
    csv = csv or CsvOptions()
    places = [locate(one, filesystem) for one in ([path] if isinstance(path, PATH_TYPES) else path)]
    roots, found = _list_files(places)
    format = format or _common_format([file for file, _, _ in found], keys)
    contents = run_each(lambda entry: inspect_file(entry[0], format, csv), found)
    described = [
        (file, about.schema) for (file, _, _), about in zip(found, contents, strict=True) if about.schema
    ]
    schema = _common_schema(described) if described else pa.schema(dict.fromkeys(keys, pa.string()))
    folders = _folder_columns([name for _, name, _ in found], schema.names)
    declared = _declared_types(roots, folders)
    added = [pa.field(name, declared.get(name, pa.string())) for name in folders]
    schema = pa.schema([*schema, *added], schema.metadata)

    def resolve(name: str) -> str:
        try:
            return schema.names[find_column(schema.names, name)]
        except ValueError as error:
            raise ValueError(f"{error}. {HEADER_HINT}" if format == "csv" else str(error)) from None

    keys = tuple(map(resolve, keys))
    files = tuple(
        Piece(file, name, format, size, about, schema, csv, keys=keys)
        for (file, name, size), about in zip(found, contents, strict=True)
    )
    source = Source(schema, format, files, schema, tuple(filter(Location.is_folder, places)), keys)
    given = {resolve(name): parse_type(kind) for name, kind in (types or {}).items()}
    guessed = {name: values for name, values in folders.items() if name not in declared | given}
    for key in keys:
        if key not in given:
            replace(source, guessed=guessed).check_text_key(key)
    inferred = {name: text_types.folder_type(values) for name, values in guessed.items() if name not in keys}
    if infer_types and format == "csv":
        free = [name for name in schema.names if name not in {*keys, *given, *folders}]
        inferred |= text_types.infer_types(source.batches(free), free)
    return replace(source.with_types(declared | inferred | given), guessed=dict.fromkeys(inferred) | guessed)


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
    if "text" in examples and not all(_has([LINE_COLUMN], key) for key in keys):
        examples["csv"] = examples.pop("text")  # Spreadsheets save tab-separated tables as .txt.
    if len(examples) > 1:
        shown = " and ".join(map(str, examples.values()))
        raise ValueError(
            f"{shown} have different formats; choose files with a glob, such as 'folder/*.parquet'"
        )
    return next(iter(examples))


def _has(names: Sequence[str], wanted: str) -> bool:
    return wanted in names or any(name.strip().lower() == wanted.strip().lower() for name in names)


def _common_schema(files: list[tuple[Location, pa.Schema]]) -> pa.Schema:
    """Merge schemas that differ only in column order, letter case, nullability or physical form."""
    first, schema = files[0]
    for file, other in files[1:]:
        if other.equals(schema):
            continue
        odd = [name for name in schema.names if not _has(other.names, name)]
        odd += [name for name in other.names if not _has(schema.names, name)]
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
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if kind in (pa.large_string(), pa.string_view()):
        kind = pa.string()
    elif kind in (pa.large_binary(), pa.binary_view()):
        kind = pa.binary()
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.list_(_plain(kind.value_field))
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_plain, kind))
    elif pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz and "UTC")
    return column.with_type(kind)


def _folder_columns(file_names: list[str], stored: list[str]) -> dict[str, pa.Array]:
    """Return each file's value of the columns that only folder names hold."""
    values = [
        {column: value for column, value in folder_values(name).items() if not _has(stored, column)}
        for name in file_names
    ]
    for name, own in zip(file_names, values, strict=True):
        if own.keys() != values[0].keys():
            raise ValueError(f"{file_names[0]} and {name} lie under unlike partition folders")
    return {column: pa.array([own[column] for own in values], pa.string()) for column in values[0]}
