"""A file, or some row groups of one, read under the schema of the source that it belongs to."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import DEFAULT_BUDGET, Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.errors import FileChangedError, RefusedKeyError
from fastpart.io import text_types
from fastpart.io.formats.base import FileMetadata, inspect_file, read_file
from fastpart.io.formats.parquet.passthrough import (
    as_carried,
    carrier,
    coded_leaves,
    is_passthrough,
    may_carry,
    meant_type,
)
from fastpart.io.formats.parquet.reader import Coded, repeating_leaves
from fastpart.io.options import CsvOptions
from fastpart.io.partition_paths import folder_values
from fastpart.io.storage.fetch import Fetch, ReadAhead, coalesced
from fastpart.io.storage.location import Location
from fastpart.keys import logical_type, spark_type_name
from fastpart.keys.buffers import from_numbers
from fastpart.keys.casts import cast_exactly, change_form
from fastpart.keys.names import find_column, has_column, match_names, resolve_names
from fastpart.keys.types import is_alike, is_alike_by_name, widen_types, with_new_fields

_FETCHES_AHEAD = 4  # The largest fetch is this share of the room for all.
_TAKE_INTO_MANIFEST = "Select the columns to read; or have the manifest take it in, by a compaction in place or a write with add_columns=True"


class _Visit(NamedTuple):
    """Row groups that are read in one go: from a fetch, or else from the file."""

    row_groups: Sequence[int] | None
    fetch: Fetch | None


class _Fit(NamedTuple):
    """How a file's columns become the wanted ones."""

    schema: pa.Schema
    fields: list[tuple[pa.Field, str | None]]  # Each with its name in the file, if it is there.
    ready: list[pa.DataType | None]  # A column that is read as this needs no check and no cast.
    positions: list[int]
    coded: Coded
    is_direct: bool  # Whether a batch that is read with the wanted schema is ready too.


_fitted_lately: deque[tuple[Any, Any, _Fit]] = deque(maxlen=8)


@dataclass(frozen=True)
class Fragment:
    """One file, or some row groups of one. It pickles, and holds nothing open."""

    file: Location
    name: str  # The path under the source's folder.
    format: str
    size: int  # Stored bytes.
    contents: FileMetadata = field(repr=False)
    schema: pa.Schema = field(repr=False)  # Of the whole source.
    csv: CsvOptions = field(repr=False)
    row_groups: range | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    typed: frozenset[str] = field(default=frozenset(), repr=False)  # Columns that were given a type.
    ahead: tuple[ReadAhead, list[_Visit]] | None = field(default=None, repr=False)  # Only within one process.

    @property
    def is_open(self) -> bool:
        """Whether `contents` is known. A table's manifest spares its files that until they are read."""
        return self.contents.stamp is not None

    def opened(self, *, keeps_footer: bool = False) -> "Fragment":
        if self.is_open and (not keeps_footer or self.contents.footer is not None):
            return self
        found = inspect_file(
            self.file, self.format, self.csv, keeps_footer or not self.file.store.has_latency
        )
        if self.is_open and found.stamp != self.contents.stamp:
            raise FileChangedError(
                f"{self.file} has changed or gone since it was listed; open its table again"
            )
        if self.is_open:
            return replace(self, contents=replace(self.contents, footer=found.footer))
        return replace(self, contents=found).under(self.schema)

    def under(self, schema: pa.Schema) -> "Fragment":
        """Return a piece of a table that has these columns, or refuse a file whose own do not fit them."""
        piece, typed = (
            self if schema is self.schema else replace(self, schema=schema),
            set(folder_values(self.name)),
        )
        if not typed and not self.contents.meaning.opaque and self.contents.schema.equals(schema):
            return piece
        kinds, own_kinds = dict(zip(schema.names, schema.types, strict=True)), self.contents.schema.types
        for name, at in piece.own_columns(None).items():
            own, kind = own_kinds[at], kinds[name]
            if pa.types.is_duration(kind) and own in (
                kind,
                pa.int64(),
            ):  # Parquet holds an interval as a count.
                typed |= {name} if own == kind else set()
            elif own != kind and name not in self.typed and not _fits(own, kind):
                remedy = f". {_TAKE_INTO_MANIFEST}" if _fits(own, with_new_fields(kind, own)) else ""
                raise ValueError(
                    f"column {name!r} of {self.file} is {own}, but the table's is {kind}{remedy}"
                )
        return replace(
            piece, typed=self.typed | {name for name in schema.names if has_column(list(typed), name)}
        )

    @property
    def partition(self) -> Hashable:
        """What is equal for pieces that have the same `partition_values`."""
        return self.name.rpartition("/")[0]

    def partition_values(self, schema: pa.Schema) -> dict[str, pa.Scalar]:
        """Return the values that the names of its folders give any of these columns."""
        texts = folder_values(self.name)
        names = list(texts)
        return {
            each.name: self._conform(
                pa.array([texts[names[find_column(names, each.name)]]], pa.string()), each, 0
            )[0]
            for each in schema
            if names and has_column(names, each.name)
        }

    @property
    def num_rows(self) -> int | None:
        """The number of rows, where the format records it."""
        groups = self.contents.row_groups
        return None if groups is None else sum(groups[at][0] for at in self.row_groups or range(len(groups)))

    @property
    def first_row(self) -> int:
        """The position of its first row in the file."""
        groups = self.contents.row_groups or ()
        return sum(rows for rows, _ in groups[: self.row_groups[0]]) if self.row_groups else 0

    def count_rows(self) -> int | None:
        """Return how many rows `batches` yields, if that is known without reading them."""
        return self.opened().num_rows if self.format == "parquet" else None

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        budget: Budget = DEFAULT_BUDGET,
        meter: ProgressMeter | None = None,
    ) -> Batches:
        """Yield the rows in order, with the source's schema or only ``columns`` of it.

        ``meter`` gains `size` in all.
        """
        if not self.is_open:
            yield from self.opened().batches(columns, budget=budget, meter=meter)
            return
        about = self.contents
        if not about.schema or (num_rows := self.num_rows) == 0:
            return
        fit = self._fit(columns)
        folders = self.partition_values(fit.schema)
        rows_before = self.first_row
        unread = float(self.size)
        for batch in self._read(columns, budget, fit):
            yield self._rebuilt(batch, fit, folders, rows_before)
            rows_before += batch.num_rows
            if meter:
                share = self.size * len(batch) / num_rows if num_rows else min(batch.nbytes, unread / 2)
                meter.add(share)
                unread -= share
        if meter:
            meter.add(unread)

    def _fit(self, columns: Sequence[str] | None) -> _Fit:
        """Match the file's columns to those that are wanted. A table's files nearly all match alike."""
        about = self.contents
        same = self.schema, about.schema, about.meaning, about.stored
        equal = (
            None if columns is None else list(columns),
            list(folder_values(self.name)),
            self.typed,
        )
        for old_same, old_equal, fit in tuple(_fitted_lately):
            if all(map(is_, same, old_same)) and equal == old_equal:
                return fit
        schema, names = select_fields(self.schema, columns), about.schema.names
        spelled = {name: names[at] for name, at in self.own_columns(columns).items()}
        if columns is None and len(spelled) < len(names):
            self._refuse_other_columns()
        for name, own in spelled.items():
            if own in about.meaning.opaque and name not in self.typed:
                kind = spark_type_name(about.schema.field(own).type)
                raise ValueError(
                    f"column {name!r} of {self.file} is {about.meaning.opaque[own]}, which fastpart cannot keep; leave it "
                    f"out, or take its stored values with types={kind!r}"
                )
        fields = [(each, spelled.get(each.name)) for each in schema]
        coded = {
            own: coded_leaves(each.type) if each.type.num_fields or "." in own else None
            for each, own in fields
            if own
            and is_passthrough(each)
            and any(coded_leaves(each.type))
            and is_alike(about.schema.field(own).type, meant_type(each))
        }
        is_trusted = self._needs_no_conversion()
        fit = _Fit(
            schema,
            fields,
            schema.types if is_trusted else [None] * len(schema),
            self._positions(columns),
            coded,
            is_trusted and 0 < len(spelled) == len(schema) and not about.meaning.counted,
        )
        _fitted_lately.appendleft((same, equal, fit))
        return fit

    def _refuse_other_columns(self) -> None:
        for name in self.contents.schema.names:
            if not has_column(self.schema.names, name):
                raise ValueError(
                    f"{self.file} has a column {name!r} that the table's manifest lacks. {_TAKE_INTO_MANIFEST}"
                )

    def _needs_no_conversion(self) -> bool:
        """Tell whether a column that is read with the wanted type has the wanted values too."""
        return self.format != "csv" and not (self.contents.meaning.old_dates or self.contents.meaning.int96)

    def _rebuilt(
        self, batch: pa.RecordBatch, fit: _Fit, folders: dict[str, pa.Scalar], rows_before: int
    ) -> pa.RecordBatch:
        if fit.is_direct and (own_schema := batch.schema).equals(fit.schema):
            has_marks = own_schema.equals(fit.schema, check_metadata=True)
            return batch if has_marks else pa.RecordBatch.from_arrays(batch.columns, schema=fit.schema)
        stored, arrays, counts = iter(batch.columns), [], self.contents.meaning.counted
        for (wanted, own), ready in zip(fit.fields, fit.ready, strict=True):
            if own is None:
                value = folders.get(wanted.name)
                column = pa.nulls(len(batch), wanted.type) if value is None else pa.repeat(value, len(batch))
            elif counted := counts.get(own):
                values = counted[rows_before : rows_before + len(batch)]
                column = from_numbers(np.arange(values.start, values.stop, values.step, dtype=np.int64))
            else:
                column = next(stored)
            is_ready = ready is not None and column.type.equals(ready)
            arrays.append(column if is_ready else self._conform(column, wanted, rows_before, own))
        return pa.RecordBatch.from_arrays(arrays, schema=fit.schema) if arrays else batch.select([])

    def plan_visits(self, columns: Sequence[str] | None, most: int) -> Iterator[_Visit]:
        """Cut the reading into fetches of up to ``most`` bytes. What is larger by itself is streamed."""
        about = self.contents
        if not self.file.store.has_latency or not about.schema or about.spans is None:
            is_fetched = self.file.store.has_latency and about.row_groups is None and self.size <= most
            yield _Visit(
                self.row_groups, Fetch(self.file, about.stamp, ((0, self.size),)) if is_fetched else None
            )
            return
        spans, total = about.spans[:, self._positions(columns)], 0
        runs: list[list[int]] = []
        sizes = (spans[..., 1] - spans[..., 0]).sum(1).tolist()
        for group in range(len(sizes)) if self.row_groups is None else self.row_groups:
            if not runs or (total := total + sizes[group]) > most:
                runs.append([])
                total = sizes[group]
            runs[-1].append(group)
        for run in runs:
            fetch = Fetch(
                self.file,
                about.stamp,
                coalesced([about.tail, *spans[run].reshape(-1, 2).tolist()]),
            )
            yield _Visit(run, fetch if sizes[run[0]] <= most else None)

    def own_columns(self, columns: Sequence[str] | None) -> dict[str, int]:
        """Return where in the file's own schema those of the wanted columns are that come from it."""
        own, folders = self.contents.schema.names, list(folder_values(self.name))
        positions = dict(zip(names := self.schema.names, match_names(own, names), strict=True))
        return {
            name: at
            for name in select_fields(self.schema, columns).names
            if (at := positions[name]) is not None and not (folders and has_column(folders, name))
        }

    def _positions(self, columns: Sequence[str] | None) -> list[int]:
        """Return where in the file the wanted columns lie; one at least, since its rows must be counted."""
        own = self.contents.schema.names
        if len(set(own)) < len(own) and columns is None:
            return list(range(len(own)))
        places = {name: at for at, name in enumerate(self.contents.stored or own)}
        return [places[own[at]] for at in self.own_columns(columns).values() if own[at] in places] or [0]

    def _read(self, columns: Sequence[str] | None, budget: Budget, fit: _Fit) -> Batches:
        ahead, visits = (
            self.ahead
            or plan_prefetch([self], columns, budget.in_transit)[0].ahead
            or (None, [_Visit(self.row_groups, None)])
        )
        for groups, fetch in visits:
            fetched = ahead.take(fetch) if ahead and fetch else None
            yield from read_file(
                self.file,
                self.contents,
                self.format,
                self.csv,
                fit.positions,
                groups,
                budget,
                fetched,
                fit.coded,
            )

    def _conform(
        self, column: pa.Array, wanted: pa.Field, rows_before: int, own: str | None = None
    ) -> pa.Array:
        if self.format == "csv" and own and (wanted.name in self.keys or column.type != wanted.type):
            column = text_types.with_nulls_for(column, wanted.type, self.csv.null_value)
        try:
            if own:
                self.contents.meaning.check(own, column)
            if column.type == wanted.type:
                return column
            if is_passthrough(wanted):
                return as_carried(
                    column, wanted, lambda plain: self._conform(column, plain, rows_before, own)
                )
            if own and self.format == "parquet":  # As its writer meant it.
                column = change_form(column, self.contents.schema.field(own).type, wanted.name)
            return self._cast(column, wanted)
        except RefusedKeyError as error:
            advice = (
                text_types.advise_null_value(column[error.row].as_py())
                if own and self.format == "csv"
                else ""
            )
            raise ValueError(f"in {self.file}, {error.shifted(rows_before)}{advice}") from None
        except ValueError as error:
            raise ValueError(f"in {self.file}, {error}") from error

    def _cast(self, column: pa.Array, wanted: pa.Field) -> pa.Array:
        return (cast_exactly if wanted.name in self.typed else change_form)(column, wanted.type, wanted.name)


def _fits(own: pa.DataType, kind: pa.DataType) -> bool:
    wide = widen_types(kind, logical_type(own))
    return is_alike_by_name(own, kind) or (wide is not None and is_alike(wide, kind))


def choose_passthrough_schema(
    pieces: Sequence[Fragment], schema: pa.Schema, kinds: Mapping[str, pa.DataType], *, narrows: bool = True
) -> pa.Schema:
    """Have the columns that will be written as ``kinds`` carried where that pays, going by the largest of the files."""
    if not pieces or pieces[0].format != "parquet" or len(set(schema.names)) < len(schema):
        return schema
    fields = {each.name: each for each in schema}
    kinds = {name: kind for name, kind in kinds.items() if is_alike(fields[name].type, kind)}
    repeats = {}
    if texts := [name for name, kind in kinds.items() if may_carry(kind) and may_carry(fields[name].type)]:
        largest = max(pieces, key=lambda piece: piece.size).opened(keeps_footer=True)
        stored = largest.contents.stored or largest.contents.schema.names
        found = dict(zip(stored, repeating_leaves(largest.contents.footer), strict=False))
        names = largest.contents.schema.names
        repeats = {name: found.get(names[at], ()) for name, at in largest.own_columns(texts).items()}
    changed = {
        name: own
        for name, kind in kinds.items()
        if (name in repeats or pa.types.is_decimal(kind))
        and is_passthrough(own := carrier(fields[name].with_type(kind), repeats.get(name, ()), narrows))
    }
    return pa.schema((fields | changed).values(), schema.metadata) if changed else schema


def select_fields(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    if columns is None:
        return schema
    return pa.schema([schema.field(name) for name in dict.fromkeys(resolve_names(schema.names, columns))])


def plan_prefetch(pieces: Sequence[Fragment], columns: Sequence[str] | None, room: int) -> list[Fragment]:
    """Return pieces that, when these columns are read in this order, fetch up to ``room`` bytes ahead from a store."""
    if not any(piece.file.store.has_latency for piece in pieces):
        return list(pieces)
    pieces = pieces[0].file.each(Fragment.opened, pieces)
    visits = [list(piece.plan_visits(columns, room // _FETCHES_AHEAD)) for piece in pieces]
    ahead = ReadAhead([fetch for own in visits for _, fetch in own if fetch], room)
    return [replace(piece, ahead=(ahead, own)) for piece, own in zip(pieces, visits, strict=True)]
