"""The folder that a write names, the table that it belongs to, and the checks of what is there already."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from fastpart.errors import FileChangedError
from fastpart.io.commit.journal import MANIFEST, Journal
from fastpart.io.manifest import Manifest
from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.scan.foreign_tables import refuse_foreign_table_above, refuse_foreign_table_below
from fastpart.io.scan.listing import tables_above, walk
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Listing
from fastpart.layouts.folder.layout import Layout
from fastpart.layouts.folder.registry import parse_layout


class _Candidate(NamedTuple):
    """A folder that may be the table, and the written folder by a path that leads through it."""

    table: Location
    folder: Location


@dataclass(frozen=True)
class WriteTarget:
    """Where a write or a compaction puts its files.

    Attributes:
        named: The folder as the caller spelled it. It may be one of a table's partition folders.
        table: The table's top folder, whose lock and journal the commit uses.
        prefix: The path from the table to the named folder, such as ``day=1/``; or empty.
        layout: The table's when the write began, or None if it had no manifest.
    """

    named: Location
    table: Location
    prefix: str
    layout: Layout | None

    @classmethod
    def find(cls, named: Location) -> Self:
        folder = named.resolve_links()
        # A partition folder may be a link to elsewhere, and a link may lead into a table.
        candidates = [
            _Candidate(table, path) for path in (named, folder) for table in reversed(tables_above(path))
        ]
        candidates.append(_Candidate(folder, folder))
        if folder.parent.path and not is_hidden(folder.name):
            candidates.append(_Candidate(folder.parent, folder))

        def read_layout(candidate: _Candidate) -> Layout | None:
            try:
                return _read_committed_layout(candidate.table)
            except OSError:
                if candidate.table is folder:
                    raise
                return None  # The caller need not be allowed to see above its own folder.

        requests = [partial(read_layout, candidate) for candidate in candidates]
        *layouts, _ = folder.run_together(*requests, partial(refuse_foreign_table_above, folder))
        for candidate, layout in zip(candidates, layouts, strict=True):
            if layout:
                path_below = candidate.folder.path[len(candidate.table.path) :].strip("/")
                return cls(
                    named, candidate.table.resolve_links(), f"{path_below}/" if path_below else "", layout
                )
        return cls(named, folder, "", None)

    @property
    def folder(self) -> Location:
        """The named folder, by its path through the table."""
        return self.table / self.prefix.rstrip("/") if self.prefix else self.table

    def read_manifest(self) -> Manifest | None:
        """Return the table's manifest as it is now. A folder that had none must not have become part of a table since."""
        if self.layout is None and (tables_above(self.named) or tables_above(self.table)):
            table_now = WriteTarget.find(self.named).table
            if table_now != self.table:
                raise ValueError(
                    f"{table_now} has become a bucketed table since the write began; run it again"
                )
        return Manifest.read(self.table)

    def list_files(self) -> Listing:
        """List the folder, by paths under the table."""
        listing = Listing()
        listing.add(self.prefix, walk(self.folder, sizes=False))
        refuse_foreign_table_below(self.table, listing.hidden)
        return listing

    def list_own_files(
        self, mode: str, is_own: Callable[[str], bool], other_folders: Iterable[str] = ()
    ) -> Listing:
        """List the folder and any others, and refuse them if a file that readers would see is not one of the table's."""
        listing = self.list_files()
        for folder in other_folders:
            listing.add(folder, walk(self.table / folder.rstrip("/"), sizes=False))
        if foreign := [name for name in listing.data if not is_own(name)]:
            raise FileExistsError(
                f"cannot {mode} {self.named}: {min(foreign)!r} in it is no part of the table"
            )
        return listing

    def check_is_empty(self) -> Listing:
        """Refuse a folder that holds any files but those of other fastpart writers at work. Return its listing."""
        listing = self.list_files()
        hidden = (self.table / name for name in listing.hidden if ".fastpart-" not in name)
        if listing.data or any(path.is_file() or path.names() for path in hidden):
            raise FileExistsError(f"{self.named} already holds files; choose another folder or another mode")
        return listing

    def check_still_has(self, names: Iterable[str], listing: Listing) -> None:
        if gone := set(names).difference(listing.data):
            raise FileChangedError(
                f"another writer has removed {self.table / min(gone)} since it was read; run this again"
            )

    def make_no_manifest_error(self, mode: str, files: Iterable[str], remedy: str = "") -> FileExistsError:
        return FileExistsError(
            f"cannot {mode} {self.named}: it holds files, such as {min(files)!r}, and no {MANIFEST} to show that it is a bucketed table{remedy}"
        )

    def list_other_spellings(self, layout: Layout) -> list[str]:
        """Return the folders that name the same partition as `prefix` in another way, as ``p=1.5/`` does ``p=1.50/``."""

        def is_same_partition(first: str, second: str) -> bool:
            with suppress(ValueError):  # It is no partition folder of this table.
                return layout.parse_partition(first) == layout.parse_partition(second)
            return False

        spellings, prefix = [""], ""
        for column, part in zip(layout.partition_by, self.prefix.split("/")[:-1], strict=False):
            prefix += f"{part}/"
            if column in layout.guessed_types:  # It may be text, in which 1 and 01 are two values.
                spellings = [f"{parent}{part}/" for parent in spellings]
                continue
            children = (
                f"{parent}{name}/"
                for parent in spellings
                for name in {part, *(self.table / parent).names()}
                if is_partition_folder(name) and not is_hidden(name)
            )
            spellings = [child for child in children if is_same_partition(child, prefix)]
        return [spelling for spelling in spellings if spelling != self.prefix]


def _read_committed_layout(table: Location) -> Layout | None:
    """While a commit is under way, its journal says which manifest holds."""
    manifest, journal = table.run_together(lambda: Manifest.read(table), lambda: Journal.read(table))
    return parse_layout(Manifest.read(table, journal) if journal else manifest)


def add_checksum_files(names: list[str], listing: Listing) -> set[str]:
    """Return these files, and the hidden ones in which Hadoop keeps their checksums."""
    checksums = []
    for path in names:
        folder, slash, name = path.rpartition("/")
        checksums.append(f"{folder}{slash}.{name}.crc")
    return listing.hidden.intersection(checksums).union(names)
