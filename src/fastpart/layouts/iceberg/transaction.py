"""One write to an Iceberg table: its files, its commit, and the cleaning up after a failure."""

import logging
import uuid
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, cast

from fastpart._runtime.budget import Budget
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_snapshots
from fastpart.io.scan.snapshots import Snapshot
from fastpart.io.scan.source import Source
from fastpart.io.sink import Sink
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.data_writer import DataFileWriter, WrittenDataFile
from fastpart.layouts.iceberg.file_io import locate_file
from fastpart.layouts.iceberg.removals import FilesByPath
from fastpart.layouts.writing import (
    SHARED_FILE_BYTES,
    Transaction,
    WriteTask,
    WrittenFile,
)

logger = logging.getLogger(__name__)


class IcebergTransaction(Transaction):
    """As a context manager, it deletes the write's files after a failure, unless the commit may have landed.

    After a job on a cluster, it also deletes the files that no task has reported, such as those of a lost worker.

    Attributes:
        choose_removed: Given the entries that are added and the table's files at the commit, it says which of those go.
    """

    def __init__(self, io: Any, commit: SnapshotCommit, file_writer: DataFileWriter) -> None:
        self._io, self._commit, self.file_writer = io, commit, file_writer
        self._reported_paths: list[str] = []
        self._shared_paths: list[str] = []
        self.choose_removed: Callable[[list[Any], FilesByPath], list[Any]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.file_writer.delete_files(self._shared_paths)
        if error_type is not None and not self._commit.may_have_landed:
            self.file_writer.delete_files({*self.file_writer.created_paths, *self._reported_paths})
        try:
            self._delete_unreported_files()
        except OSError as error:  # No snapshot lists them, and the commit's outcome matters more.
            logger.warning("could not delete the unused files of a write to %s: %s", self._commit.name, error)

    def _delete_unreported_files(self) -> None:
        if markers := self.file_writer.markers:
            self.file_writer.delete_files(markers.list_paths_except(self._reported_paths))
            markers.folder.delete_tree()

    def prepare_for_workers(self) -> None:
        self.file_writer.start_marking()

    @property
    def task(self) -> WriteTask:
        return self.file_writer.write_task

    @property
    def spill_folder(self) -> None:
        return None

    def share_with_workers(self, rows: Source, budget: Budget) -> Source:
        sink = Sink("arrow", "none", budget.row_group_bytes, SHARED_FILE_BYTES)
        sizes = sink.write(
            lambda _: self.file_writer.create_file(
                f"fastpart-{uuid.uuid4()}.arrow", None, self._shared_paths
            ),
            rows.schema,
            rows.batches(budget=budget),
        )
        files = [locate_file(self._io, path) for path in self._shared_paths]
        snapshots = [
            Snapshot(file.parent, {file.name: size.num_bytes})
            for file, size in zip(files, sizes, strict=True)
        ]
        return open_snapshots(snapshots, ReadOptions("arrow"))

    def write_missing_files(self, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        return []  # The table's metadata has its schema.

    def commit(self, files: Sequence[WrittenFile]) -> None:
        self._reported_paths = [file.name for file in files]
        added = list_entries(sorted(files, key=lambda file: file.name))
        self._commit.commit(added, partial(self.choose_removed, added) if self.choose_removed else None)


def list_entries(files: Iterable[WrittenFile]) -> list[Any]:
    return [cast(WrittenDataFile, file).entry for file in files]
