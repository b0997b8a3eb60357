"""Lists what lies under a folder or matches a glob, as Spark would. One listing is not atomic; see `snapshots`."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile

from pyarrow import fs

from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.scan.foreign_tables import refuse_foreign_table_above
from fastpart.io.storage.location import Location


@dataclass(frozen=True)
class Listing:
    """What lies under a folder, by relative path.

    Attributes:
        data: The files that Spark would read, with their sizes.
        hidden: The files and folders that it would skip, without their contents.
        links: The folders that are symbolic links.
    """

    data: dict[str, int] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)

    def add(self, prefix: str, other: "Listing") -> None:
        self.data.update({prefix + name: size for name, size in other.data.items()})
        self.hidden.update(prefix + name for name in other.hidden)
        self.links.update(prefix + name for name in other.links)


def walk(folder: Location, *, sizes: bool = True) -> Listing:
    """List all that lies under a folder, if there is one. Without ``sizes``, those of local files are given as 0."""
    found = Listing()
    if not folder.os_path:
        for name, info in folder.entries(recursive=True).items():
            hidden_path = _find_hidden_prefix(name)
            if hidden_path is not None:
                found.hidden.add(hidden_path)
            elif info.is_file:
                found.data[name] = info.size
        return found
    unvisited = [""]
    while unvisited:
        prefix = unvisited.pop()
        with suppress(FileNotFoundError), os.scandir(f"{folder.path}/{prefix}") as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    found.hidden.add(prefix + entry.name)
                elif entry.is_dir():
                    unvisited.append(f"{prefix}{entry.name}/")
                    if entry.is_symlink():
                        found.links.add(prefix + entry.name)
                elif entry.is_file():
                    with suppress(FileNotFoundError):
                        found.data[prefix + entry.name] = entry.stat().st_size if sizes else 0
    return found


def _find_hidden_prefix(path: str) -> str | None:
    """Return a path up to its first hidden file or folder, if it has one."""
    parts = path.split("/")
    for index, part in enumerate(parts):
        if is_hidden(part):
            return "/".join(parts[: index + 1])
    return None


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
    found.links.update(name for name in folders if folder.os_path and os.path.islink((folder / name).path))
    pattern_below = pattern if first == "**" else rest
    below = folder.each(lambda name: list_matches(folder / name, pattern_below, sizes), folders)
    for name, listing in zip(folders, below, strict=True):
        found.add(f"{name}/", listing)
    return found
