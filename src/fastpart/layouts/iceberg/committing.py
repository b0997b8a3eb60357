"""Commits data files to an Iceberg table as one snapshot, and finds out whether that has happened.

PyIceberg builds the snapshot, but its retries and its clean-up are kept out. A retry would list the files under whatever
spec a rival has set since, and the clean-up would delete the manifests of a commit that was sent twice and has landed.
"""

import logging
import random
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyiceberg.exceptions import (
    BadRequestError,
    CommitFailedException,
    ForbiddenError,
    NoSuchTableError,
    UnauthorizedError,
)
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.schema import Schema, index_by_name
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Operation, Summary, ancestors_of
from pyiceberg.table.update import AddSnapshotUpdate
from pyiceberg.transforms import VoidTransform
from pyiceberg.types import NestedField

from fastpart.errors import CatalogRequestError, CommitUnknownError, FileChangedError
from fastpart.keys.types import list_unmatched_fields
from fastpart.layouts.iceberg.layout import arrow_schema

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 12
_FIRST_PAUSE_SECONDS = 0.05
_MAX_PAUSE_SECONDS = 2
_WRITE_ID = "fastpart.write-id"
_DENIALS = (BadRequestError, ForbiddenError, NoSuchTableError, UnauthorizedError)

# Given the data files and delete files of the table's newest snapshot by path, it returns the data files that the commit
# removes; or it raises, if a rival's commit conflicts. It runs again before each attempt.
ChooseRemoved = Callable[[dict[str, Any]], list[Any]]


class _RecordingCatalog:
    """Stands for a catalog during one commit, and notes the snapshot that was sent."""

    def __init__(self, catalog: Any, is_compaction: bool) -> None:
        self._catalog, self._is_compaction = catalog, is_compaction
        self.sent: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._catalog, name)

    def commit_table(self, table: Any, requirements: Any, updates: Any) -> Any:
        if self._is_compaction:
            updates = tuple(map(_label_as_replace, updates))
        self.sent = next(update.snapshot for update in updates if isinstance(update, AddSnapshotUpdate))
        try:
            return self._catalog.commit_table(table, requirements, updates)
        except Exception as error:
            raise CatalogRequestError from error


def _label_as_replace(update: Any) -> Any:
    """Incremental readers skip a "replace" snapshot, since it changes no row. PyIceberg can make only an "overwrite"."""
    if not isinstance(update, AddSnapshotUpdate) or update.snapshot.summary is None:
        return update
    summary = Summary(Operation.REPLACE, **update.snapshot.summary.additional_properties)
    return AddSnapshotUpdate(snapshot=update.snapshot.model_copy(update={"summary": summary}))


class SnapshotCommit:
    """One write's commit. It uses the FileIO and the token of the caller's table object, and brings that up to date.

    Attributes:
        metadata: The table's when the write began, with any columns that the write adds. If a rival changes its schema or
            its spec, the commit fails.
        may_have_landed: Whether the table lists the write's files, or may yet. Otherwise they can be deleted.
    """

    def __init__(self, table: Any, *, is_compaction: bool = False) -> None:
        self._table, self._is_compaction = table, is_compaction
        self.name, self._write_id = ".".join(table.name()), str(uuid.uuid4())
        self._sent_ids: set[int] = set()
        self._new_columns: pa.Schema | None = None
        self.may_have_landed = False
        self._first_state = self._with_callers_io(self._load())
        self.metadata = self._first_state.metadata

    def list_first_files(self) -> list[Any]:
        """Return PyIceberg's scan tasks for the snapshot that was current when the write began."""
        return list(self._first_state.scan().plan_files())

    def add_columns(self, columns: pa.Schema) -> None:
        """Have the commit add those of these columns and struct fields that the table lacks. `metadata` gains them now."""
        self._new_columns = columns
        self.metadata = self._start_transaction(self._first_state).table_metadata

    def list_added_columns(self) -> list[str]:
        """Return the names of the columns that the commit adds, and the dotted paths of the struct fields."""
        old, new = arrow_schema(self._first_state.metadata.schema()), arrow_schema(self.metadata.schema())
        columns = [name for name in new.names if name not in old.names]
        return columns + [
            path
            for name in old.names
            for path in list_unmatched_fields(new.field(name).type, old.field(name).type, name)
        ]

    def check_columns_read(self, schema_id: int, written: Sequence[str]) -> None:
        """Refuse rows of this table that were read under an older schema, if a name has changed its meaning since."""
        schema, ids_read = self.metadata.schema(), index_by_name(self.metadata.schema_by_id(schema_id))
        for name, field_id in index_by_name(schema).items():
            if name in ids_read:
                has_changed = ids_read[name] != field_id
            else:  # The stored rows have its default, and the new ones would have null.
                has_changed = name not in written and schema.find_field(field_id).initial_default is not None
            if has_changed:
                raise FileChangedError(
                    f"column {name!r} of {self.name} has changed since its rows were read; refresh the table and run this again"
                )

    def commit(self, added: Sequence[Any], choose_removed: ChooseRemoved | None = None) -> None:
        """Return once it has committed. Any error but `CommitUnknownError` means that it has not."""
        for attempt in range(_MAX_ATTEMPTS):
            current = self._load()
            if self._has_landed(current):  # A copy of a request that was refused may land later.
                self.may_have_landed, committed = True, current
            else:
                committed = self._try_commit(current, added, choose_removed)
            if committed is not None:
                self._table.metadata = committed.metadata
                self._table.metadata_location = committed.metadata_location
                return
            logger.debug("another writer committed to %s first; trying again", self.name)
            time.sleep(random.uniform(0, min(_FIRST_PAUSE_SECONDS * 2**attempt, _MAX_PAUSE_SECONDS)))
        raise OSError(f"other writers kept committing to {self.name} first; run this again")

    def _try_commit(self, current: Any, added: Sequence[Any], choose_removed: ChooseRemoved | None) -> Any:
        """Return the table after the commit, or None if a rival came first."""
        self._check_layout(current.metadata)
        removed = choose_removed(self.list_files(current.current_snapshot())) if choose_removed else []
        catalog = _RecordingCatalog(self._table.catalog, self._is_compaction)
        transaction = self._build_transaction(self._with_callers_io(current, catalog), added, removed)
        self.may_have_landed = True
        try:
            return transaction.commit_transaction()
        except CatalogRequestError as failure:
            error = failure.__cause__ or failure
        except BaseException as interruption:
            error = interruption
        landed = self._find_outcome(catalog.sent, error)
        if landed is not None:
            return landed
        self.may_have_landed = False
        if isinstance(error, CommitFailedException):
            return None
        raise error

    def _has_landed(self, current: Any) -> bool:
        """A snapshot that a rival has expired meanwhile still shows in the manifests that it added."""
        if not self._sent_ids or (head := current.current_snapshot()) is None:
            return False
        if any(snapshot.snapshot_id in self._sent_ids for snapshot in current.snapshots()):
            return True
        return any(
            manifest.added_snapshot_id in self._sent_ids for manifest in head.manifests(self._table.io)
        )

    def _load(self) -> Any:
        """Unlike ``refresh``, this leaves the table object its FileIO and its token."""
        current = self._table.catalog.load_table(self._table.name())
        if current.metadata.table_uuid != self._table.metadata.table_uuid:
            raise ValueError(
                f"{self.name} has been dropped and made again since it was loaded; load it again"
            )
        return current

    def _with_callers_io(self, loaded: Any, catalog: Any = None) -> Any:
        catalog = catalog or self._table.catalog
        return Table(
            loaded.name(),
            loaded.metadata,
            loaded.metadata_location,
            self._table.io,
            catalog,
            self._table.config,
        )

    def _check_layout(self, now: Any) -> None:
        old = self._first_state.metadata
        if (now.default_spec_id, now.current_schema_id) != (old.default_spec_id, old.current_schema_id):
            raise ValueError(
                f"the schema or the partition spec of {self.name} changed during the write; run it again"
            )

    def list_files(self, snapshot: Any) -> dict[str, Any]:
        """Return a snapshot's data files and delete files by path. The totals in its summary are optional, and may be false."""
        io = self._table.io
        entries = (
            entry
            for manifest in (snapshot.manifests(io) if snapshot else ())
            for entry in manifest.fetch_manifest_entry(io)
        )
        return {entry.data_file.file_path: entry.data_file for entry in entries}

    def _start_transaction(self, table: Any) -> Any:
        transaction = table.transaction()
        if self._new_columns is not None:
            with transaction.update_schema() as update:
                update.union_by_name(self._new_columns, format_version=table.metadata.format_version)
        return transaction

    def _build_transaction(self, table: Any, added: Iterable[Any], removed: Sequence[Any]) -> Any:
        transaction = self._start_transaction(table)
        if (
            transaction.table_metadata.schema() != self.metadata.schema()
        ):  # New columns would get other ids than in the files.
            raise ValueError(f"the schema of {self.name} changed during the write; run it again")
        update = transaction.update_snapshot(snapshot_properties={_WRITE_ID: self._write_id})
        with update.overwrite() if removed else update.fast_append() as snapshot:
            schema = _schema_for_manifests(transaction.table_metadata)
            snapshot.schema = lambda: schema
            if removed:  # It then looks in every manifest, and needs no filter on partitions of old specs.
                snapshot.delete_by_predicate(AlwaysTrue())
            for file in removed:
                snapshot.delete_data_file(file)
            for file in added:
                snapshot.append_data_file(file)
        return transaction

    def _find_outcome(self, sent: Any, error: BaseException) -> Any:
        """After an error, return the table if the snapshot has landed all the same, or None if it never will.

        A refusal may answer a request that the client sent twice, of which the first has landed.
        """
        if sent is None:
            return None
        self._sent_ids.add(sent.snapshot_id)
        try:
            current = self._load()
            if self._has_landed(current):
                return current
            history = ancestors_of(current.current_snapshot(), current.metadata)
            if any(snapshot.parent_snapshot_id == sent.parent_snapshot_id for snapshot in history):
                self._delete_manifests(sent)  # A rival's snapshot has its place, so no copy of it can land.
                return None
            is_unchanged = current.metadata.current_snapshot_id == sent.parent_snapshot_id
            if is_unchanged and isinstance(error, (CommitFailedException, *_DENIALS)):
                return None
        except Exception as load_error:
            if isinstance(error, NoSuchTableError) and isinstance(load_error, NoSuchTableError):
                return None
        raise CommitUnknownError(
            f"the catalog did not say whether the write to {self.name} committed ({error!r}), so its files are kept. "
            f"It has if a snapshot's summary has {_WRITE_ID} = {self._write_id}; if not, they are orphans"
        ) from error

    def _delete_manifests(self, snapshot: Any) -> None:
        io = self._table.io
        with suppress(OSError):
            manifests = snapshot.manifests(io)
            added = [
                manifest.manifest_path
                for manifest in manifests
                if manifest.added_snapshot_id == snapshot.snapshot_id
            ]
            for path in [*added, snapshot.manifest_list]:
                io.delete(path)


def _schema_for_manifests(metadata: Any) -> Any:
    """Return a schema from which PyIceberg finds the right type for every partition field, old and new.

    For a field whose column has been dropped it would write a manifest that cannot be read, and a void field of a
    required column would be required too.
    """
    schema = metadata.schema()
    partition_fields = [field for spec in metadata.partition_specs for field in spec.fields]
    voided = {field.source_id for field in partition_fields if isinstance(field.transform, VoidTransform)}
    dropped = {field.source_id for field in partition_fields} - set(schema.field_ids)
    if not voided and not dropped:
        return schema
    columns = [
        column.model_copy(update={"required": False}) if column.field_id in voided else column
        for column in schema.fields
    ]
    for field_id in sorted(dropped):
        old_schemas = [old for old in metadata.schemas if field_id in old.field_ids]
        if old_schemas:
            columns.append(
                NestedField(
                    field_id,
                    f"dropped column {field_id}",
                    old_schemas[-1].find_type(field_id),
                    required=False,
                )
            )
    return Schema(*columns, schema_id=schema.schema_id)
