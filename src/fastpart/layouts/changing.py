"""The part of the table interface that deletes and upserts: files are written again without some rows, and swapped."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from fastpart._arrow.row_sets import RowSet
from fastpart._runtime.budget import Budget
from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.io.scan.source import Source
from fastpart.io.storage.store import Stamp
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.writing import TableWriter, Transaction, WrittenFile


@dataclass(frozen=True)
class RowsToRemove:
    """The rows that leave one of a table's files.

    Attributes:
        fragment: The whole file, as the table lists it.
        stamp: The file's when it was searched. The positions are true only of that very file.
        positions: Those of the rows that leave, and of any that delete files had removed before.
    """

    fragment: Fragment
    stamp: Stamp
    positions: RowSet

    @property
    def leaves_rows(self) -> bool:
        return len(self.positions) < self.positions.num_rows


RewriteTask = Callable[[RowsToRemove, Budget], list[WrittenFile]]
# Given the files that other writers have added since the change began, it tells whether they may hold rows that matter.
ConflictTest = Callable[[BucketedFiles], bool]


class ChangeTransaction(Transaction):
    """A write that also removes rows. It ends with `commit_change`."""

    @property
    @abstractmethod
    def rewrite_task(self) -> RewriteTask:
        """The function that writes a file's other rows as a new file. If it may run on a cluster, it pickles."""

    @abstractmethod
    def commit_change(
        self, added: Sequence[WrittenFile], removals: Sequence[RowsToRemove], has_conflict: ConflictTest
    ) -> None:
        """Add these files and remove those. Raise `WriteConflictError` if one has gone, or a rival's new file conflicts."""


class TableEditor(ABC):
    """One committed state of a table, ready to be changed. It holds nothing open.

    Attributes:
        files: The table's data files, under the columns that it will have after the change.
        rows: The source of an upsert, with any columns that are not stored; None for a delete.
        writer: Writes the rows that are added. It takes the source's `select_stored_columns`, and fills in any others.
    """

    files: BucketedFiles
    rows: Source | None
    writer: TableWriter

    @abstractmethod
    def reads_own_rows(self, inputs: Sequence[Files]) -> bool:
        """Tell whether a source's files are this table's. Raise `WriteConflictError` if they are of an older state."""

    @abstractmethod
    def begin(self, budget: Budget) -> AbstractContextManager[ChangeTransaction]: ...
