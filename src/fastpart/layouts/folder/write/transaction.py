"""What all writers of a folder share: tasks put files in a staging area, and `io.commit` moves them into the folder."""

import uuid
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from fastpart._runtime.budget import Budget
from fastpart.io.commit.protocol import Change, Commit
from fastpart.io.commit.staging import StagingArea
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_snapshots
from fastpart.io.scan.snapshots import Snapshot
from fastpart.io.scan.source import Source
from fastpart.io.sink import Sink
from fastpart.layouts.folder.target import WriteTarget
from fastpart.layouts.writing import (
    SHARED_FILE_BYTES,
    PartitionWriter,
    Transaction,
    WriteMode,
    WriteTask,
    WrittenFile,
)


def stage_files(
    staging: StagingArea,
    sink: Sink,
    make_name: Callable[[int], str],
    bucket: int,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
) -> list[WrittenFile]:
    """Write rows as one staged file, or several if the sink limits their size. ``make_name`` gives their final paths."""
    staged = staging.new_name()
    written = sink.limit_to_store(staging.folder).write(
        lambda number: staging.create(f"{staged}-{number}"), schema, batches
    )
    return [
        WrittenFile(
            name=make_name(number), size=size, staged=f"{staged}-{number}", bucket=bucket, num_rows=num_rows
        )
        for number, (num_rows, size) in enumerate(written)
    ]


@dataclass(frozen=True, kw_only=True)
class FolderWriter(PartitionWriter):
    """One write to a folder. It pickles, and holds nothing open.

    Attributes:
        schema: The rows' as they are stored, with any partition columns.
        write_id: Part of each file's name, so that no two writes choose the same.
    """

    target: WriteTarget
    mode: WriteMode
    schema: pa.Schema
    sink: Sink
    write_id: str = field(default_factory=lambda: str(uuid.uuid4()))

    @abstractmethod
    def write_partition(
        self, staging: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        """Write one partition's rows to the staging area."""

    @abstractmethod
    def write_missing_files(self, staging: StagingArea, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        """Write the files of no rows that are needed beside these."""

    @abstractmethod
    def decide_change(self, files: Sequence[WrittenFile]) -> Change:
        """Say what the commit removes and which manifest it leaves; or refuse the folder as it is now.

        It runs before any file is written, with no ``files``, and again under the table's lock.
        """

    @property
    def replaces_all_rows(self) -> bool:
        return self.mode in ("overwrite", "replace")

    @contextmanager
    def begin(self, budget: Budget) -> Iterator[Transaction]:
        with Commit(
            self.target.table, self.target.named, partial(self.decide_change, []), budget.io_buffer_bytes
        ) as commit:
            yield FolderTransaction(self, commit)


class FolderTransaction(Transaction):
    """Holds the commit and its staging area. After a failure the commit deletes that, with all that was written."""

    def __init__(self, writer: FolderWriter, commit: Commit) -> None:
        self._writer, self._commit, self._staging = writer, commit, commit.staging

    @property
    def task(self) -> WriteTask:
        return partial(_run_task, self._writer, self._staging)

    @property
    def spill_folder(self) -> str | None:
        return self._staging.spill_dir

    def share_with_workers(self, rows: Source, budget: Budget) -> Source:
        sink = Sink("arrow", "none", budget.row_group_bytes, SHARED_FILE_BYTES)
        # Columns are named by position, since a source's own names may repeat or be empty.
        schema = pa.schema(column.with_name(str(position)) for position, column in enumerate(rows.schema))
        batches = (batch.rename_columns(schema.names) for batch in rows.batches(budget=budget))
        files = stage_files(self._staging, sink, str, 0, schema, batches)
        self._staging.wait()
        return open_snapshots(
            [Snapshot(self._staging.folder, {file.staged: file.size for file in files})], ReadOptions("arrow")
        )

    def write_missing_files(self, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        return self._writer.write_missing_files(self._staging, files)

    def commit(self, files: Sequence[WrittenFile]) -> None:
        self._commit.commit(files, partial(self._writer.decide_change, files))


def _run_task(
    writer: FolderWriter, staging: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
) -> list[WrittenFile]:
    with staging.task() as task_staging:
        return writer.write_partition(task_staging, partition, batches)
