"""The folder that a write names, the table that it belongs to, and the one guard of what is there already."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from fastpart.errors import FileChangedError
from fastpart.io.commit.journal import MANIFEST, Journal
from fastpart.io.manifest import Manifest
from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.scan.foreign_tables import refuse_foreign_table_above, refuse_foreign_table_below
from fastpart.io.scan.listing import Listing, tables_above, walk
from fastpart.io.storage.location import Location
from fastpart.layouts import Layout, layout_in


@dataclass(frozen=True)
class Target:
    named: Location  # As the caller spelled it.
    table: Location  # Whose lock and journal the commit uses.
    prefix: str  # The path from the table to the folder, with a last slash: empty, or partition folders.
    layout: Layout | None  # As the table had it when the write began.

    @classmethod
    def find(cls, named: Location) -> Self:
        folder = named.real()
        # A partition folder may be a link to elsewhere, and a link may lead into a table.
        routes = [(place, table) for place in (named, folder) for table in reversed(tables_above(place))]
        routes += [(folder, folder)] + [(folder, folder.parent)] * (
            not is_hidden(folder.name) and bool(folder.parent.path)
        )

        def look(at: int) -> Layout | None:
            if at == len(routes):
                refuse_foreign_table_above(folder)
                return None
            table = routes[at][1]
            with suppress(
                *() if table is folder else (OSError,)
            ):  # The caller need not be allowed to see above it.
                manifest, journal = table.each(lambda read: read(table), [Manifest.read, Journal.read])
                return layout_in(Manifest.read(table, journal) if journal else manifest)
            return None

        for (place, table), layout in zip(routes, folder.each(look, range(len(routes) + 1)), strict=False):
            if layout:
                prefix = place.path[len(table.path) :].strip("/")
                return cls(named, table.real(), f"{prefix}/" * bool(prefix), layout)
        return cls(named, folder, "", None)

    @property
    def folder(self) -> Location:
        return self.table / self.prefix.rstrip("/") if self.prefix else self.table

    def read_manifest(self) -> Manifest | None:
        """Return the table's manifest as it is now. A folder that had none must not have become part of a table since."""
        may_be_partition = self.layout is None and (tables_above(self.named) or tables_above(self.table))
        if may_be_partition and (now := Target.find(self.named)).table != self.table:
            raise ValueError(f"{now.table} has become a bucketed table since the write began; run it again")
        return Manifest.read(self.table)

    def listing(self) -> Listing:
        """List the folder, by paths under the table."""
        found = Listing()
        found.add(self.prefix, walk(self.folder, sizes=False))
        refuse_foreign_table_below(self.table, found.hidden)
        return found

    def refuse_any_files(self) -> Listing:
        listing = self.listing()
        others = (self.table / name for name in listing.hidden if ".fastpart-" not in name)
        if listing.data or any(each.is_file() or each.names() for each in others):
            raise FileExistsError(f"{self.named} already holds files; choose another folder or another mode")
        return listing

    def check_still_has(self, names: Iterable[str], listing: Listing) -> None:
        if gone := set(names).difference(listing.data):
            raise FileChangedError(
                f"another writer has removed {self.table / min(gone)} since it was read; run this again"
            )

    def not_a_table(self, mode: str, files: Iterable[str], remedy: str = "") -> FileExistsError:
        return FileExistsError(
            f"cannot {mode} {self.named}: it holds files, such as {min(files)!r}, and no {MANIFEST} to show that it is a bucketed table{remedy}"
        )

    def list_other_spellings(self, layout: Layout) -> list[str]:
        """Return the folders that name the same partition as `prefix` in another way, as ``p=1.5/`` does ``p=1.50/``."""

        def is_same(folder: str, own: str) -> bool:
            with suppress(ValueError):  # It is no partition folder of this table.
                return layout.partition_of(folder) == layout.partition_of(own)
            return False

        found, own = [""], ""
        for column, part in zip(layout.partition_by, self.prefix.split("/")[:-1], strict=False):
            own += f"{part}/"
            if column in layout.guessed_types:  # It may be text, in which 1 and 01 are two values.
                found = [f"{parent}{part}/" for parent in found]
                continue
            below = (
                f"{parent}{name}/"
                for parent in found
                for name in {part, *(self.table / parent).names()}
                if is_partition_folder(name) and not is_hidden(name)
            )
            found = [folder for folder in below if is_same(folder, own)]
        return [folder for folder in found if folder != self.prefix]

    def own_files(self, mode: str, owns: Callable[[str], bool], other_folders: Iterable[str] = ()) -> Listing:
        """List the folder and any others, and refuse them if a file that readers would see is not one of the table's."""
        listing = self.listing()
        for folder in other_folders:
            listing.add(folder, walk(self.table / folder.rstrip("/"), sizes=False))
        if odd := [name for name in listing.data if not owns(name)]:
            raise FileExistsError(f"cannot {mode} {self.named}: {min(odd)!r} in it is no part of the table")
        return listing


def with_checksums(names: list[str], listing: Listing) -> set[str]:
    """Add the files in which Hadoop keeps these files' checksums."""
    checksums = ("{}{}.{}.crc".format(*name.rpartition("/")) for name in names)
    return listing.hidden.intersection(checksums).union(names)
