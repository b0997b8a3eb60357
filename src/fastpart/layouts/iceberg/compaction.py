"""Merges the small files of each partition of an Iceberg table, and commits that as one "replace" snapshot."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.layouts.compacting import FileMerger, MergeTransaction
from fastpart.layouts.iceberg.committing import SnapshotCommit
from fastpart.layouts.iceberg.data_file import DataFile
from fastpart.layouts.iceberg.layout import IcebergLayout
from fastpart.layouts.iceberg.removals import FilesByPath
from fastpart.layouts.iceberg.rewriting import SnapshotRewrite
from fastpart.layouts.iceberg.transaction import IcebergTransaction, list_entries
from fastpart.layouts.iceberg.writing import IcebergWriter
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

    def __init__(self, table: Any, commit: SnapshotCommit, writer: IcebergWriter, budget: Budget) -> None:
        self._rewrite, self._budget = SnapshotRewrite(table, commit, writer), budget.without_writer_buffers
        sets: dict[Hashable, list[_Mergeable]] = defaultdict(list)
        for fragment in self._rewrite.files.files:
            sets[fragment.partition_id].append(_Mergeable.of((fragment,), commit.metadata))
        self.mergeable_sets = list(sets.values())
        self.is_bucketed = bool(IcebergLayout.of(commit.metadata).by)

    def check_may_merge(self) -> None:
        """Iceberg's readers go by its manifests, which stay true."""

    @contextmanager
    def begin(self, meter: ProgressMeter) -> Iterator[MergeTransaction[_Mergeable]]:
        with self._rewrite.writer.begin(self._budget) as transaction:
            yield _IcebergMergeTransaction(self._rewrite, transaction, self._budget, meter)


class _IcebergMergeTransaction(MergeTransaction[_Mergeable]):
    """Holds a record of each merged file. After a failure the `IcebergTransaction` deletes the files."""

    def __init__(
        self, rewrite: SnapshotRewrite, transaction: IcebergTransaction, budget: Budget, meter: ProgressMeter
    ) -> None:
        self._rewrite, self._transaction, self._budget, self._meter = rewrite, transaction, budget, meter
        self._sorting_writer = rewrite.make_sorting_writer(transaction)
        self._written: dict[str, WrittenFile] = {}

    def merge(self, files: list[_Mergeable], number: int) -> _Mergeable:
        batches = chain.from_iterable(
            fragment.batches(budget=self._budget, meter=None if file.origins else self._meter)
            for file in files
            for fragment in file.fragments
        )
        rewrite, transaction = self._rewrite, self._transaction
        written = self._sorting_writer.write(
            rewrite.writer.prepare_rows(batches), self._budget.share(self._budget.threads)
        )
        self._written.update({file.name: file for file in written})
        # No snapshot lists what an earlier round has merged.
        transaction.file_writer.delete_files(path for file in files if file.origins for path in file.paths)
        merged = rewrite.describe_entries(list_entries(written))
        return _Mergeable.of(
            merged.files, rewrite.commit.metadata, tuple(origin for file in files for origin in file.inputs)
        )

    def flush(self) -> None:
        """Each file is complete when `merge` returns."""

    def commit(self, files: list[_Mergeable]) -> None:
        self._meter.finish()
        merged = [file for file in files if file.origins]
        if not merged:
            return
        removed_paths = [path for file in merged for origin in file.origins for path in origin.paths]

        def choose_removed(added: list[Any], live: FilesByPath) -> list[Any]:
            self._rewrite.check_for_rivals(removed_paths, live)  # A rival's new data files simply stay.
            return [live[path] for path in removed_paths]

        self._transaction.choose_removed = choose_removed
        self._transaction.commit([self._written[path] for file in merged for path in file.paths])
