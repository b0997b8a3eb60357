"""Writes a Dataset to a folder that has no buckets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Literal

import pyarrow as pa

from fastpart._arrow.batches import describe_schema
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import Progress, ProgressMeter
from fastpart._runtime.threads import run_each
from fastpart.io.commit.protocol import Change
from fastpart.io.commit.staging import StagingArea
from fastpart.io.copying import ChunkCopier
from fastpart.io.formats.access import DATASET_FILE, format_from_name
from fastpart.io.formats.registry import get_format
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from fastpart.io.scan.fragments import Fragment
from fastpart.io.storage.store import Listing
from fastpart.keys import logical_type
from fastpart.layouts.folder.target import WriteTarget, add_checksum_files
from fastpart.layouts.folder.write.transaction import FolderWriter, stage_files
from fastpart.layouts.writing import WrittenFile

PlainMode = Literal["error", "append", "overwrite"]

_MIN_COPIED_ROW_GROUP_BYTES = 256 << 10  # Smaller ones take little time to encode, and are better merged.


@dataclass(frozen=True, kw_only=True)
class PlainWriter(FolderWriter):
    """Writes one file for each partition, or several where a store limits their size."""

    num_partitions: int

    @property
    def writes_empty_partitions(self) -> bool:
        return True

    def write_partition(
        self, staging: StagingArea, partition: int, batches: Iterable[pa.RecordBatch]
    ) -> list[WrittenFile]:
        digits = max(
            len(str(self.num_partitions - 1)), 5
        )  # Names of one width sort in the order of their rows.

        def make_name(number: int) -> str:
            continuation = f"x{number:04}" if number else ""
            return f"part-{partition:0{digits}}-{self.write_id[-12:]}{continuation}{self.sink.extension}"

        return stage_files(staging, self.sink, make_name, partition, self.schema, batches)

    def copy_partitions(
        self, partitions: Sequence[Sequence[Fragment]], budget: Budget, progress: Progress | None
    ) -> list[WrittenFile] | None:
        """Write and commit partitions that are fragments of Parquet files, with their row groups copied where possible.

        Return None, having done nothing, if the largest fragment cannot be copied.
        """
        fragments = list(chain.from_iterable(partitions))
        # Whoever asks for delta encoding wants all the rows to have it.
        if not fragments or self.sink.parquet.delta_encoding:
            return None
        sink, reading_budget = self.sink.limit_to_store(self.target.table), budget.without_writer_buffers
        copier = ChunkCopier(sink, self.schema, reading_budget, _MIN_COPIED_ROW_GROUP_BYTES)
        if not any(copier.find_copies([max(fragments, key=lambda fragment: fragment.size)])):
            return None
        with self.begin(budget) as transaction:
            reading = ProgressMeter(progress, "Reading", sum(fragment.size for fragment in fragments))
            writing = ProgressMeter(progress, "Writing", len(partitions))

            def write(partition: int) -> list[WrittenFile]:
                written = transaction.task(partition, copier.read(partitions[partition], repeat(reading)))
                writing.add(1)
                return written

            files = list(chain.from_iterable(run_each(write, range(len(partitions)))))
            reading.finish()
            transaction.commit(files)
        return files

    def write_missing_files(self, staging: StagingArea, files: Sequence[WrittenFile]) -> list[WrittenFile]:
        return [] if files else self.write_partition(staging, 0, [])  # The folder must still tell its schema.

    def decide_change(self, files: Sequence[WrittenFile]) -> Change:
        target = self.target
        if target.layout or target.read_manifest():
            raise FileExistsError(
                f"{target.table} is a bucketed table, which only write_buckets may add files to"
            )
        if self.mode == "error":
            return Change(hidden=target.check_is_empty().hidden)
        listing = target.list_own_files(self.mode, lambda name: bool(DATASET_FILE.fullmatch(name)))
        if self.mode == "overwrite":
            return Change(remove=add_checksum_files(list(listing.data), listing), hidden=listing.hidden)
        self._check_may_append(listing)
        return Change(hidden=listing.hidden)

    def _check_may_append(self, listing: Listing) -> None:
        folder, format = self.target.named, self.sink.format
        one_per_extension = {name.partition(".")[2]: name for name in listing.data}
        for name in one_per_extension.values():
            if format_from_name(name) != format:
                raise ValueError(f"cannot append {format} files to {folder}, which holds {name!r}")
        stored = read_stored_schema(self.target, format, listing)
        if stored is None:
            return
        has_same_types = not self.sink.file_format.stores_types or list(
            map(logical_type, stored.types)
        ) == list(map(logical_type, self.schema.types))
        if stored.names != self.schema.names or not has_same_types:
            raise ValueError(
                f"cannot append {describe_schema(self.schema)} to {folder}, which holds {describe_schema(stored)}"
            )


def read_stored_schema(target: WriteTarget, format: str, listing: Listing | None = None) -> pa.Schema | None:
    """Return the columns of the files of this format that a Dataset has written to a folder, if there are any."""
    names = (name for name in (listing or target.list_files()).data if DATASET_FILE.fullmatch(name))
    example = min((name for name in names if format_from_name(name) == format), default=None)
    if example is None or not get_format(format).stores_column_names:
        return None
    return open_files(target.table / example, ReadOptions()).schema
