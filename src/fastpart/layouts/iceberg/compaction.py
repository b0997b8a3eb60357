"""Merges the small files of each partition of an Iceberg table, and commits that as one "replace" snapshot."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.layouts.compacting import FileMerger, MergeTask, MergeTransaction
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.data_file import DataFile
from fastpart.layouts.iceberg.layout import IcebergLayout
from fastpart.layouts.iceberg.removals import FilesByPath
from fastpart.layouts.iceberg.rewriting import SnapshotRewrite
from fastpart.layouts.iceberg.transaction import IcebergTransaction, list_entries
from fastpart.layouts.iceberg.writing import IcebergWriter
from fastpart.layouts.sorted_writes import SortingWriter
from fastpart.layouts.writing import WrittenFile


@dataclass(frozen=True)
class _Mergeable:
    """One of the table's data files, or what several have been merged into: no file, if all their rows were deleted."""

    name: str  # Its path under the table's folder.
    fragments: tuple[DataFile, ...]
    origins: tuple["_Mergeable", ...] = ()

    @classmethod
    def of(
        cls, fragments: tuple[DataFile, ...], metadata: Any, origins: tuple["_Mergeable", ...] = ()
    ) -> "_Mergeable":
        name = fragments[0].entry.file_path.removeprefix(f"{metadata.location}/") if fragments else ""
        return cls(name, fragments, origins)

    @property
    def size(self) -> int:
        return sum(fragment.size for fragment in self.fragments)

    @property
    def paths(self) -> list[str]:
        return [fragment.entry.file_path for fragment in self.fragments]

    @property
    def inputs(self) -> tuple["_Mergeable", ...]:
        return self.origins or (self,)


class IcebergMerger(FileMerger[_Mergeable]):
    """The newest snapshot's files, by partition. One of an older spec stays as it is, since it may span partitions."""

    max_file_bytes = None
    is_in_place = True

    def __init__(self, table: Any, commit: SnapshotCommit, writer: IcebergWriter, budget: Budget) -> None:
        self._rewrite, self._budget = SnapshotRewrite(table, commit, writer), budget
        sets: dict[Hashable, list[_Mergeable]] = defaultdict(list)
        for fragment in self._rewrite.files.files:
            sets[fragment.partition_id].append(_Mergeable.of((fragment,), commit.metadata))
        self.mergeable_sets = list(sets.values())
        self.is_bucketed = bool(IcebergLayout.of(commit.metadata).by)

    def check_may_merge(self) -> None:
        """Iceberg's readers go by its manifests, which stay true."""

    @contextmanager
    def begin(self) -> Iterator[MergeTransaction[_Mergeable]]:
        with self._rewrite.writer.begin(self._budget) as transaction:
            yield _IcebergMergeTransaction(self._rewrite, transaction)


class _IcebergMergeTransaction(MergeTransaction[_Mergeable]):
    """Holds a record of each merged file. After a failure the `IcebergTransaction` deletes the files."""

    def __init__(self, rewrite: SnapshotRewrite, transaction: IcebergTransaction) -> None:
        self._rewrite, self._transaction = rewrite, transaction
        self._written: dict[str, WrittenFile] = {}

    @property
    def task(self) -> MergeTask[_Mergeable]:
        return partial(
            _merge_files, self._rewrite.writer, self._rewrite.make_sorting_writer(self._transaction)
        )

    @property
    def spill_folder(self) -> str | None:
        return self._transaction.spill_folder

    def prepare_for_workers(self) -> None:
        self._transaction.prepare_for_workers()

    def describe_output(self, files: list[_Mergeable], written: list[WrittenFile]) -> _Mergeable:
        self._written.update({file.name: file for file in written})
        merged = self._rewrite.describe_entries(list_entries(written))
        origins = tuple(origin for file in files for origin in file.inputs)
        return _Mergeable.of(merged.files, self._rewrite.commit.metadata, origins)

    def flush(self) -> None:
        """Each file is complete when its task returns."""

    def discard(self, files: list[_Mergeable]) -> None:
        self._transaction.file_writer.delete_files(path for file in files for path in file.paths)

    def commit(self, files: list[_Mergeable]) -> None:
        merged = [file for file in files if file.origins]
        if not merged:
            return
        removed_paths = [path for file in merged for origin in file.origins for path in origin.paths]

        def choose_removed(added: list[Any], live: FilesByPath) -> list[Any]:
            self._rewrite.check_for_rivals(removed_paths, live)  # A rival's new data files simply stay.
            return [live[path] for path in removed_paths]

        self._transaction.choose_removed = choose_removed
        self._transaction.commit([self._written[path] for file in merged for path in file.paths])


def _merge_files(
    writer: IcebergWriter,
    sorting_writer: SortingWriter,
    files: list[_Mergeable],
    _number: int,
    budget: Budget,
    meter: ProgressMeter | None,
) -> list[WrittenFile]:
    budget = budget.without_writer_buffers
    batches = chain.from_iterable(
        fragment.batches(budget=budget, meter=None if file.origins else meter)
        for file in files
        for fragment in file.fragments
    )
    return sorting_writer.write(writer.prepare_rows(batches), budget.share(budget.threads))
