"""Chooses the data files that a commit removes from an Iceberg table, and finds the rivals' commits that conflict with it.

Each function that takes ``live`` is a `ChooseRemoved`: it gets the files of the table's newest snapshot.
"""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

from pyiceberg.manifest import DataFileContent
from pyiceberg.transforms import BucketTransform, VoidTransform

from fastpart.errors import WriteConflictError

FilesByPath = dict[str, Any]


def select_data_files(files: FilesByPath) -> list[Any]:
    return [file for file in files.values() if file.content == DataFileContent.DATA]


def refuse_any_rows(table_name: str, live: FilesByPath) -> list[Any]:
    if select_data_files(live):
        raise FileExistsError(f"{table_name} already holds rows; give mode='append' or mode='overwrite'")
    return []


def choose_files_read(table_name: str, states_read: Sequence[FilesByPath], live: FilesByPath) -> list[Any]:
    """A table that is rewritten from itself loses only the files that were read, and keeps a rival's new ones."""
    for read in states_read:
        check_rows_still_there(table_name, read, read, live)
    return select_data_files({path: live[path] for read in states_read for path in read})


def check_rows_still_there(
    table_name: str, paths: Collection[str], read: Collection[str], live: FilesByPath
) -> None:
    """Raise if one of ``paths`` is gone, or if there is a delete file that the state ``read`` did not have."""
    has_new_deletes = any(
        file.content != DataFileContent.DATA and path not in read for path, file in live.items()
    )
    if has_new_deletes or any(path not in live for path in paths):
        raise WriteConflictError(
            f"another writer has changed or deleted rows of {table_name} since they were read; refresh the table and run this again"
        )


class PartitionOverwrite:
    """Overwrites whole partitions. A partition is one value of the fields that are not buckets, with all its buckets."""

    def __init__(self, table_name: str, metadata: Any) -> None:
        self._table_name, self._specs = table_name, metadata.specs()
        self._fields = [
            (field.source_id, field.transform)
            for field in metadata.spec().fields
            if not isinstance(field.transform, BucketTransform | VoidTransform)
        ]
        if not self._fields:
            raise ValueError(
                f"{table_name} has no partition fields but buckets, so there are no partitions to overwrite; give mode='overwrite'"
            )

    def choose_removed(
        self, added: Sequence[Any], states_read: Sequence[FilesByPath], live: FilesByPath
    ) -> list[Any]:
        written = set(map(self._get_partition, added))
        removed = (
            [file for file in select_data_files(live) if self._get_partition(file) in written]
            if written
            else []
        )
        for read in states_read:
            check_rows_still_there(self._table_name, read, read, live)
            if any(file.file_path not in read for file in removed):
                raise WriteConflictError(
                    f"another writer has added rows to these partitions of {self._table_name} since they were read; "
                    "refresh the table and run this again"
                )
        return removed

    def _get_partition(self, file: Any) -> Hashable:
        own_fields = [(field.source_id, field.transform) for field in self._specs[file.spec_id].fields]
        if any(field not in own_fields for field in self._fields):
            raise ValueError(
                f"{file.file_path} was written under an older partition spec, so it may hold rows of several partitions. "
                "First rewrite the table from itself, with mode='overwrite'"
            )
        return tuple(file.partition[own_fields.index(field)] for field in self._fields)
