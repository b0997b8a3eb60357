"""The part of the table interface that compacts: which files may merge, how they do, and how that is committed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.keys.names import SortBy
from fastpart.layouts.writing import PendingCommit, WrittenFile


@dataclass(frozen=True, kw_only=True)
class CompactionOptions:
    """The arguments of `compact` that concern the table, after they have been checked."""

    out: Any  # The new folder, or None to compact in place.
    sort_by: SortBy | None
    bucketed: bool | None
    scheme: str | None
    compression: str | None
    delta_encoding: bool | None
    budget: Budget


class MergeableFile(Protocol):
    """One of the table's files, or one that was merged from several."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def inputs(self) -> Sequence[Self]:
        """The table's files whose rows it has: itself, unless it was merged."""


File = TypeVar("File", bound=MergeableFile)


# Writes some files as one. It takes the files, a number that is unique within the compaction, the budget that it shares
# with the tasks beside it, and a meter for the bytes that it reads from the table's own files.
MergeTask = Callable[[list[File], int, Budget, ProgressMeter | None], list[WrittenFile]]


class MergeTransaction(PendingCommit, Generic[File]):
    """One compaction under way. No reader sees its files until `commit`, and they are deleted if it fails before."""

    @property
    @abstractmethod
    def task(self) -> MergeTask[File]:
        """The function that merges files. It pickles, and leaves its inputs as they are, so that it can run again."""

    @abstractmethod
    def describe_output(self, files: list[File], written: list[WrittenFile]) -> File:
        """Return the file that a task has made of ``files``."""

    @abstractmethod
    def flush(self) -> None:
        """Wait until the merged files can be read, so that they can merge again."""

    @abstractmethod
    def discard(self, files: list[File]) -> None:
        """Delete merged files that have since merged again."""

    @abstractmethod
    def commit(self, files: list[File]) -> None:
        """Make the table consist of these files, some merged and some as they were, in one commit."""


class FileMerger(ABC, Generic[File]):
    """One table's files, ready to be merged. It holds what their footers say, and changes nothing until a commit.

    Attributes:
        mergeable_sets: All the files, in sets within which any may merge.
        is_bucketed: Whether those sets keep buckets apart.
        max_file_bytes: The largest file that the table's store can take, if it has a limit.
        is_in_place: If false, a file that merges with no other must be given to a task by itself, which copies it.
    """

    mergeable_sets: list[list[File]]
    is_bucketed: bool
    max_file_bytes: int | None
    is_in_place: bool

    @abstractmethod
    def check_may_merge(self) -> None:
        """Raise if merging would harm some reader of the table. It is called only if some files would merge."""

    @abstractmethod
    def begin(self) -> AbstractContextManager[MergeTransaction[File]]: ...
