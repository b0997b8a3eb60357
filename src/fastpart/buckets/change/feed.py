"""The source of an upsert: which of its rows delete, and which one counts for each value of ``on``."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from fastpart._arrow.batches import Batches, as_table, cast_rows
from fastpart._arrow.take import take_table, to_mask
from fastpart.io.scan.files import Files
from fastpart.io.scan.inferred_types import check_order
from fastpart.io.scan.source import Source
from fastpart.keys.buffers import from_numbers
from fastpart.keys.names import Names, has_column, match_names, resolve_names
from fastpart.keys.order import ascending_rows
from fastpart.keys.sort_keys import make_sort_keys
from fastpart.keys.types import list_unmatched_fields
from fastpart.layouts.conforming import select_stored_columns
from fastpart.layouts.writing import TableWriter
from fastpart.lineage.operators.expressions import Filter

# The columns that travel with the rows through the shuffle.
DELETES = "fastpart: deletes"
_UNSTORED_LATEST = "fastpart: latest"
_MAX_SHOWN_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True)
class Feed:
    """An upsert's options, resolved against its source and its table. It pickles, and holds no rows.

    Attributes:
        on: The columns that identify a row, in the table's spelling and with the bucket key first.
        latest: The column whose greatest value wins, as it is named after `prepare_rows`; or None.
        source_latest: The same column in the source.
        stored_columns: The source's columns that are stored.
        missing_columns: The table's columns and struct fields that the source lacks.
    """

    writer: TableWriter
    source_schema: pa.Schema
    on: list[str]
    latest: str | None
    source_latest: pa.Field | None
    delete_where: Filter | None
    stored_columns: list[str]
    missing_columns: list[str]

    @classmethod
    def resolve(
        cls,
        rows: Source,
        writer: TableWriter,
        table: pa.Schema,
        *,
        on: Names,
        latest_by: str | None,
        delete_where: Any,
        control_columns: Sequence[str],
    ) -> Self:
        on_columns = resolve_names(table.names, on, as_key=True)
        resolve_names(rows.schema.names, on_columns)  # It raises for one that the source lacks.
        bucket_key = writer.describe_table().layout.by
        if lacking := [name for name in bucket_key if name not in on_columns]:
            raise ValueError(
                f"on must include the bucket key {lacking[0]!r}, since that says which files a row may be in. "
                "To change a row's key, delete the row and insert it again"
            )
        latest, source_latest = None, None
        if latest_by is not None:
            (name,) = resolve_names(rows.schema.names, [latest_by])
            check_order(rows, [name])
            source_latest = rows.schema.field(name)
            latest = (
                resolve_names(table.names, name)[0] if has_column(table.names, name) else _UNSTORED_LATEST
            )
        feed = cls(
            writer=writer,
            source_schema=rows.schema,
            on=list(dict.fromkeys([*bucket_key, *on_columns])),
            latest=latest,
            source_latest=source_latest,
            delete_where=None if delete_where is None else Filter(delete_where, rows.schema),
            stored_columns=select_stored_columns(rows.schema, table.names, control_columns).names,
            missing_columns=_list_missing_columns(rows.schema, table),
        )
        if delete_where is None:
            feed._refuse_missing_columns()
        if isinstance(rows, Files) and len(rows.files) > 1:
            feed._check_each_file(rows, table)
        return feed

    def _check_each_file(self, rows: Files, table: pa.Schema) -> None:
        """A column that only some of the files have reads as null in the others, so each of those may only delete."""
        for file in rows.files:
            if (
                not file.is_open
            ):  # It belongs to a table, in which an added column is null in the older files.
                continue
            in_folders = list(file.partition_values(rows.schema))
            columns = [rows.schema.field(name) for name in in_folders]
            columns += [field for field in file.metadata.schema if not has_column(in_folders, field.name)]
            missing = _list_missing_columns(pa.schema(columns), table)
            missing = [name for name in missing if name not in self.missing_columns]
            if missing and not all(map(self._only_deletes, file.batches())):
                _refuse_missing_column(str(file.file), missing[0])

    def _only_deletes(self, source: pa.RecordBatch) -> bool:
        if self.delete_where is None:
            return not source.num_rows
        return bool(to_mask(self.delete_where.test_rows(as_table(source))).all())

    @property
    def stored_latest(self) -> str | None:
        """The column by which a stored row may be newer than the source's."""
        return None if self.latest == _UNSTORED_LATEST else self.latest

    @property
    def order(self) -> list[str]:
        """After a stable sort by these, the row that counts is the last of those that have its ``on`` values."""
        return list(dict.fromkeys([*self.on, self.latest] if self.latest else self.on))

    @property
    def prepared_schema(self) -> pa.Schema:
        schema = self.writer.prepared_schema.append(pa.field(DELETES, pa.bool_()))
        if self.source_latest is not None and self.stored_latest is None:
            schema = schema.append(pa.field(_UNSTORED_LATEST, self.source_latest.type))
        return schema

    def prepare_rows(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Cast the source's rows as a write does, and add the columns that steer the upsert."""
        schema, unprepared = self.prepared_schema, deque[pa.RecordBatch]()

        def select_stored() -> Batches:
            for batch in batches:
                batch = cast_rows(
                    batch, self.source_schema
                )  # A stream's copy for a cluster has numbers for names.
                unprepared.append(batch)
                yield batch.select(self.stored_columns)

        for prepared in self.writer.prepare_rows(
            select_stored()
        ):  # It yields one batch for each that it takes.
            source = unprepared.popleft()
            columns = [*prepared.columns, self._mark_deletes(source)]
            if self.source_latest is not None and self.stored_latest is None:
                columns.append(source.column(self.source_latest.name))
            batch = pa.RecordBatch.from_arrays(columns, schema=schema)
            self._check_latest(batch)
            yield batch

    def _mark_deletes(self, source: pa.RecordBatch) -> pa.Array:
        if self.delete_where is None:
            return from_numbers(np.zeros(len(source), np.bool_))
        deletes = to_mask(self.delete_where.test_rows(as_table(source)))
        if not deletes.all():
            self._refuse_missing_columns()
        return from_numbers(deletes)

    def _refuse_missing_columns(self) -> None:
        if self.missing_columns:
            _refuse_missing_column("the source", self.missing_columns[0])

    def _check_latest(self, batch: pa.RecordBatch) -> None:
        if self.latest and self.source_latest is not None:
            is_null = to_mask(batch.column(self.latest).is_null())
            if is_null.any():
                row = self._describe(batch.slice(int(is_null.argmax()), 1), self.on)
                raise ValueError(
                    f"latest_by column {self.source_latest.name!r} is null in the source row with {row}"
                )

    def keep_winners(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Given rows that are sorted by `order`, yield the one that counts for each value of ``on``."""
        last_row = None  # It may yet lose to the first row of the next table.
        for table in tables:
            if last_row is not None:
                table = pa.concat_tables([last_row, table])
            differs_from_next = ascending_rows(
                make_sort_keys(table.select(self.on), comparable="within_table", allow_signed=True)
            )
            if differs_from_next.all():
                yield table.slice(0, len(table) - 1)
            elif self.latest is None:
                self._refuse_duplicates(table.slice(int(differs_from_next.argmin()), 2))
            else:
                yield take_table(table, np.flatnonzero(differs_from_next))
            last_row = take_table(table, np.array([len(table) - 1]))
        if last_row is not None:
            yield last_row

    def _refuse_duplicates(self, pair: pa.Table) -> None:
        names = resolve_names(pair.column_names, self.stored_columns)
        rows = " and ".join(f"({self._describe(pair.slice(row, 1), names)})" for row in range(2))
        raise ValueError(
            f"two source rows have {self._describe(pair, self.on)}: {rows}. Keep one of them, or name the column that "
            "tells the newer with latest_by="
        )

    @staticmethod
    def _describe(rows: pa.Table | pa.RecordBatch, names: list[str]) -> str:
        text = ", ".join(f"{name}={rows[name][0]}" for name in names)
        return text if len(text) <= _MAX_SHOWN_CHARACTERS else text[:_MAX_SHOWN_CHARACTERS] + "..."


def _refuse_missing_column(source: str, column: str) -> None:
    raise ValueError(
        f"{source} lacks the table's column {column!r}, and a null there would erase the stored value. "
        "Only a source whose rows all meet delete_where may lack columns"
    )


def _list_missing_columns(source: pa.Schema, table: pa.Schema) -> list[str]:
    missing = []
    for column, position in zip(table, match_names(source.names, table.names), strict=True):
        if position is None:
            missing.append(column.name)
        else:
            missing += list_unmatched_fields(column.type, source.field(position).type, column.name)
    return missing
