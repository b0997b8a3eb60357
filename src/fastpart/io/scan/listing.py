"""Lists what lies under a folder or matches a glob, as Spark would. One listing is not atomic; see `snapshots`."""

from fnmatch import fnmatchcase
from itertools import takewhile

from pyarrow import fs

from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.scan.foreign_tables import refuse_foreign_table_above
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Listing


def walk(folder: Location, *, sizes: bool = True) -> Listing:
    """List all that lies under a folder, if there is one. Without ``sizes``, those of local files are given as 0."""
    return folder.store.walk(folder.path, sizes)


def tables_above(folder: Location) -> list[Location]:
    """Return the folders that this one could be a partition folder of, nearest first."""
    partition_folders = takewhile(lambda place: is_partition_folder(place.name), [folder, *folder.parents])
    return [place.parent for place in partition_folders]


def list_matches(folder: Location, pattern: list[str], sizes: bool) -> Listing:
    """List the files under a folder whose paths match the parts of a glob; or with no parts, all."""
    if not pattern:
        return walk(folder, sizes=sizes)
    first, *rest = pattern
    entries = folder.entries()
    found = list_matches(folder, rest, sizes) if first == "**" else Listing()
    found.hidden.update(filter(is_hidden, entries))
    if "metadata" in entries and "data" in entries:  # As in an Iceberg table.
        refuse_foreign_table_above(folder / "data")
    chosen = [name for name in entries if name == first or (not is_hidden(name) and fnmatchcase(name, first))]
    if not rest:
        found.data.update({name: entries[name].size for name in chosen if entries[name].is_file})
    folders = [name for name in chosen if entries[name].type == fs.FileType.Directory]
    found.links.update(name for name in folders if (folder / name).is_link())
    pattern_below = pattern if first == "**" else rest
    below = folder.run_requests(lambda name: list_matches(folder / name, pattern_below, sizes), folders)
    for name, listing in zip(folders, below, strict=True):
        found.add(f"{name}/", listing)
    return found
