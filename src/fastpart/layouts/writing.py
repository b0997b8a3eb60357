"""The part of the table interface that writes: what tasks do with their rows, and how their files are committed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._runtime.budget import Budget
from fastpart.io.commit.staging import StagedFile
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import Files
from fastpart.io.scan.source import Source
from fastpart.keys.names import SortBy
from fastpart.layouts.description import StatedLayout, TableLayout
from fastpart.partitioners import Partitioner

WriteMode = Literal["error", "append", "overwrite", "overwrite_partitions", "replace"]
SHARED_FILE_BYTES = 16 << 20  # Each file that `Transaction.share_with_workers` saves becomes one task.


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """The arguments of `write_buckets` or `upsert` that concern the table, after they have been checked.

    Attributes:
        has_delete_rows: Whether some of the source's rows may only name rows to delete, and are never written. The
            source may then lack columns, and have nulls in required ones.
        control_columns: Those of the source that steer an upsert. They are stored only if the table has them.
    """

    budget: Budget
    mode: WriteMode = "append"
    stated: StatedLayout = field(default_factory=StatedLayout)
    add_columns: bool = False
    write_empty: bool = False
    compression: str | None = None
    delta_encoding: bool | None = None
    max_file_bytes: int | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    has_delete_rows: bool = False
    control_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class WrittenFile(StagedFile):
    """A data file that a write added.

    Attributes:
        name: The file's path, relative to the table's folder.
        bucket: The bucket whose rows it holds. When a `Dataset` is written, this is the partition id.
        num_rows: The number of rows in the file.
        size: The file's size in bytes.
    """

    bucket: int
    num_rows: int


WriteTask = Callable[[int, Iterable[pa.RecordBatch]], list[WrittenFile]]


class PendingCommit(ABC):
    """A write or a compaction under way, as the job that runs its tasks sees it."""

    @property
    @abstractmethod
    def spill_folder(self) -> str | None:
        """A folder on the table's own disk that this process may spill to, if there is one."""

    def prepare_for_workers(self) -> None:  # noqa: B027
        """Do what is needed before any task runs on a cluster, where a worker may be lost with its files half written."""


class Transaction(PendingCommit):
    """One write under way. No reader sees its files until `commit`, and they are deleted if the write fails before."""

    @property
    @abstractmethod
    def task(self) -> WriteTask:
        """The function that writes one partition's rows. If it may run on a cluster, it pickles."""

    @abstractmethod
    def share_with_workers(self, rows: Source, budget: Budget) -> Source:
        """Save rows that only this process can read, such as a stream, where the workers of a cluster can read them."""

    @abstractmethod
    def write_missing_files(self, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        """Write the files of no rows that the table needs beside those that the tasks have written."""

    @abstractmethod
    def commit(self, files: Sequence[WrittenFile]) -> None:
        """Add the files to the table, and remove those that the write's mode replaces, in one step.

        Any error but `CommitUnknownError` means that the table is unchanged.
        """


class PartitionWriter(ABC):
    """Writes the partitions of a plan as files. It holds nothing open."""

    @property
    @abstractmethod
    def replaces_all_rows(self) -> bool: ...

    @property
    @abstractmethod
    def writes_empty_partitions(self) -> bool:
        """Whether a partition that has no rows needs a task all the same."""

    @abstractmethod
    def begin(self, budget: Budget) -> AbstractContextManager[Transaction]: ...


class Distribution(NamedTuple):
    """How rows must be partitioned, and sorted within each partition, before they are written."""

    partitioner: Partitioner
    by: list[str]
    sort_by: SortBy


@dataclass(frozen=True, kw_only=True)
class TableAfterWrite:
    """What a write makes of its table. `BucketedTable` describes the attributes."""

    path: str
    location: str
    layout: TableLayout
    needs_registering: bool = False
    added_columns: list[str] = field(default_factory=list)
    warning: str | None = None  # What the user must be told once the write has committed.


class TableWriter(PartitionWriter):
    """Writes a bucketed table. Rows go through `prepare_rows`, then a shuffle by `distribution`, and then to the tasks."""

    @abstractmethod
    def prepare_rows(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Cast the source's rows to the table's types, and add any columns that only the shuffle needs."""

    @property
    @abstractmethod
    def prepared_schema(self) -> pa.Schema:
        """The schema of what `prepare_rows` yields."""

    @property
    @abstractmethod
    def distribution(self) -> Distribution: ...

    @abstractmethod
    def with_inputs(self, inputs: Sequence[Files]) -> Self:
        """Take note of the files that the rows come from, or refuse them.

        If they are the table's own, the commit removes only those, so that a rival's new rows stay.
        """

    @abstractmethod
    def describe_table(self) -> TableAfterWrite: ...


class PreparedWrite(NamedTuple):
    rows: Source
    writer: TableWriter
    # Set if the table's files have no manifest yet. They must pass `verify_buckets` with it before the write begins.
    layout_to_verify: StatedLayout | None = None
