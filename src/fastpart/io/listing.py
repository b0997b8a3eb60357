"""The data files that a file, a folder or a glob stands for, as they are before or after any commit under way."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile

from pyarrow import fs

from fastpart.io.journal import JOURNAL, Journal
from fastpart.io.logs import refuse_logs_above, refuse_logs_below
from fastpart.io.manifest import MANIFEST, Manifest
from fastpart.io.paths import Location, is_hidden, is_partition_folder

_WILDCARD = re.compile(r"[*?\[]")
_TRIES, _PAUSE_SECONDS = 8, 0.02


@dataclass(frozen=True)
class Listing:
    """What lies under a folder, by relative path."""

    data: dict[str, int] = field(default_factory=dict)  # The files that Spark would read, with their sizes.
    hidden: set[str] = field(
        default_factory=set
    )  # The files and folders that it would skip, without their contents.

    def add(self, prefix: str, other: "Listing") -> None:
        self.data.update({prefix + name: size for name, size in other.data.items()})
        self.hidden.update(prefix + name for name in other.hidden)


@dataclass(frozen=True)
class Snapshot:
    """A source's files at one moment."""

    root: Location
    files: dict[str, int]
    is_folder: bool = False  # Or else a file or a glob was named.
    manifest: Manifest | None = None  # Of the table that the root is, or is a partition folder of.
    is_mid_commit: bool = False

    @property
    def prefix(self) -> str:
        """The partition folders, each with a last slash, from the manifest's folder to the root."""
        table = self.manifest.folder.path if self.manifest else self.root.real().path
        return f"{self.root.real().path}/"[len(table) + 1 :]


def walk(folder: Location, *, sizes: bool = True) -> Listing:
    """List all that lies under a folder, if there is one. Without ``sizes``, those of local files are given as 0."""
    found = Listing()
    if not folder.is_local:
        for name, info in folder.entries(recursive=True).items():
            parts = name.split("/")
            if (shown := len(list(takewhile(lambda part: not is_hidden(part), parts)))) < len(parts):
                found.hidden.add("/".join(parts[: shown + 1]))
            elif info.is_file:
                found.data[name] = info.size
        return found
    waiting = [""]
    while waiting:
        prefix = waiting.pop()
        with suppress(FileNotFoundError), os.scandir(f"{folder.path}/{prefix}") as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    found.hidden.add(prefix + entry.name)
                elif entry.is_dir():
                    waiting.append(f"{prefix}{entry.name}/")
                elif entry.is_file():
                    with suppress(FileNotFoundError):
                        found.data[prefix + entry.name] = entry.stat().st_size if sizes else 0
    return found


def tables_above(folder: Location) -> list[Location]:
    """Return the folders that this one could be a partition folder of, nearest first."""
    return [
        place.parent
        for place in takewhile(lambda each: is_partition_folder(each.name), [folder, *folder.parents])
    ]


def take_snapshot(location: Location) -> Snapshot:
    """Find the files of a file, a folder or a glob. A commit that is under way, or was cut short, shows whole or not at all."""
    info = location.filesystem.get_file_info(location.path)
    if info.is_file:
        refuse_logs_above(location.parent, location.name)
        return Snapshot(location.parent, {location.name: info.size})
    if info.type == fs.FileType.Unknown:
        raise ValueError(f"{location} is a pipe or a device, which cannot be read twice; save it to a file")
    root, exists = location, info.type == fs.FileType.Directory
    while not exists and _WILDCARD.search(root.path):
        exists = (root := root.parent).is_folder()
    if not exists:
        raise FileNotFoundError(f"there is no file or folder {location}")
    pattern = [part for part in location.path[len(root.path) :].split("/") if part]
    before = _matches(root, pattern, True)
    for attempt in range(_TRIES):
        # No listing is atomic. If two agree, they are what was there when the journals were read between them.
        check = partial(refuse_logs_above, root, next(iter(before.data), ""))
        snapshot, _ = root.together(partial(_settled, root, before), check)
        after = _matches(root, pattern, False)
        if before.data.keys() == after.data.keys() and _journals(before) == _journals(after):
            break
        time.sleep(_PAUSE_SECONDS * 2**attempt)
        before = _matches(root, pattern, True)
    else:
        raise OSError(f"the files of {location} keep changing; read them when the writer has done")
    refuse_logs_below(root, [*before.hidden, *before.data])
    if not snapshot.files and (pattern or snapshot.manifest is None):
        raise FileNotFoundError(
            f"no file matches {location}" if pattern else f"{location} holds no data files"
        )
    return replace(snapshot, is_folder=not pattern)


def _journals(listing: Listing) -> set[str]:
    return {name for name in listing.hidden if name.endswith(JOURNAL)}


def _settled(root: Location, listing: Listing) -> Snapshot:
    """Leave out what a commit has yet to add, or has yet to remove."""
    real = root.real()
    tables = [(real / name).parent for name in _journals(listing)] + (above := tables_above(real))
    journals = dict(zip((table.path for table in tables), root.each(Journal.read, tables), strict=True))
    gone = {
        (real.at(table) / name).path
        for table, journal in journals.items()
        if journal
        for name in (journal.remove if journal.committed else journal.add)
    }
    files = {
        name: listing.data[name]
        for name in sorted(listing.data)
        if not gone or (real / name).path not in gone
    }
    homes = [*reversed(above), *[real] * (MANIFEST in listing.hidden)]
    manifest = next(
        filter(None, (_read_manifest(home, journals.get(home.path), home is real) for home in homes)), None
    )
    return Snapshot(root, files, manifest=manifest, is_mid_commit=any(journals.values()))


def _read_manifest(table: Location, journal: Journal | None, is_own: bool) -> Manifest | None:
    with suppress(
        *() if is_own else (OSError,)
    ):  # The caller need not be allowed to see above its own folder.
        return Manifest.read(table, journal)
    return None


def _matches(folder: Location, pattern: list[str], sizes: bool) -> Listing:
    if not pattern:
        return walk(folder, sizes=sizes)
    first, *rest = pattern
    entries = folder.entries()
    found = _matches(folder, rest, sizes) if first == "**" else Listing()
    found.hidden.update(filter(is_hidden, entries))
    if "metadata" in entries and "data" in entries:
        refuse_logs_above(folder / "data")
    chosen = [name for name in entries if name == first or (not is_hidden(name) and fnmatchcase(name, first))]
    found.data.update({name: entries[name].size for name in chosen if entries[name].is_file and not rest})
    folders = [name for name in chosen if entries[name].type == fs.FileType.Directory]
    below = folder.each(
        lambda name: _matches(folder / name, pattern if first == "**" else rest, sizes), folders
    )
    for name, listing in zip(folders, below, strict=True):
        found.add(f"{name}/", listing)
    return found
