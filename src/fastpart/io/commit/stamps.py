"""Tells whether files are still the ones that were read."""

from collections.abc import Mapping
from typing import NamedTuple

from fastpart.errors import FileChangedError
from fastpart.io.storage.location import Location
from fastpart.io.storage.store import Stamp


class Differences(NamedTuple):
    missing: list[str]
    changed: dict[str, Stamp]  # With the stamps that they have now.


def read_stamp(file: Location) -> Stamp | None:
    """Return a file's stamp as a reader sees it, with its ETag where it has one; or None if it is gone."""
    return file.store.stamp_file(file.path)


def compare_files(folder: Location, expected: Mapping[str, Stamp]) -> Differences:
    """Compare files under a folder with their stamps. A listing shows no ETags, so each of those is a request."""
    with_etags = [name for name, stamp in expected.items() if stamp.etag]
    found: dict[str, Stamp | None] = dict(folder.stamp_files(expected.keys() - with_etags))
    found.update(
        zip(with_etags, folder.run_requests(lambda name: read_stamp(folder / name), with_etags), strict=True)
    )
    differences = Differences(missing=[], changed={})
    for name, stamp in expected.items():
        current = found.get(name)
        if current is None:
            differences.missing.append(name)
        elif not stamp.matches(current):
            differences.changed[name] = current
    return differences


def check_unchanged(folder: Location, expected: Mapping[str, Stamp]) -> None:
    missing, changed = compare_files(folder, expected)
    if missing or changed:
        verb, name = ("removed", missing[0]) if missing else ("changed", min(changed))
        raise FileChangedError(f"another writer has {verb} {folder / name} since it was read; run this again")
