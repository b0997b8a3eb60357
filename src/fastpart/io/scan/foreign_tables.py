"""Notices tables whose files only a log can vouch for: Delta Lake, Hudi, Iceberg and Spark's streaming sink."""

import re
from collections.abc import Iterable
from itertools import takewhile

from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.storage.location import Location

_LOGS = {
    "_delta_log": "a Delta Lake table",
    "_spark_metadata": "the output of a Spark stream",
    ".hoodie": "a Hudi table",
}
_ICEBERG = "metadata"
_ICEBERG_FILE = re.compile(r"(?:(.*)/)?metadata/[^/]*\.metadata\.json(\.gz)?")
_HUDI_FILE = re.compile(r".*_[0-9]+-[0-9]+-[0-9]+_[0-9]{14,}\.parquet")


def refuse_foreign_table_below(root: Location, names: Iterable[str]) -> None:
    """Raise if these paths under a folder, hidden ones among them, show such a table."""
    for name in names:
        if (log := name.rpartition("/")[2]) in _LOGS:
            raise _refusal((root / name).parent, log)
        if ".metadata.json" in name and _ICEBERG_FILE.fullmatch(name):
            raise _refusal((root / name).parent.parent, _ICEBERG)


def refuse_foreign_table_above(folder: Location, example: str = "") -> None:
    """Raise if a folder, in which lies the file ``example``, is such a table or part of one."""
    chains = {place.path: [place, *place.parents] for place in (folder, folder.real())}.values()
    probes: dict[str, Location] = {}
    for chain in chains:
        # No such table has its data under a hidden folder.
        places = chain[: len(list(takewhile(lambda place: not is_hidden(place.name), chain))) + 1]
        # Each look at a store is a request. Between these tables and their files lie only partition folders, or one more.
        near = (
            places
            if not folder.store.has_latency
            else places[: len(list(takewhile(lambda place: is_partition_folder(place.name), places))) + 2]
        )
        found = [place / log for place in near for log in _LOGS]
        found += [place / ".hoodie" for place in places if _HUDI_FILE.fullmatch(example)]
        found += [place.parent / _ICEBERG for place in places if place.name == "data"]
        probes |= {log.path: log for log in found}
    for log, is_there in zip(probes.values(), folder.each(_is_log, probes.values()), strict=True):
        if is_there:
            raise _refusal(log.parent, log.name)


def _is_log(log: Location) -> bool:
    try:
        if log.name == _ICEBERG:
            return any(".metadata.json" in name for name in log.names())
        return log.is_folder() if log.store.has_folders else bool(log.names())
    except OSError:  # The caller need not be allowed to see above its own folder.
        return False


def _refusal(table: Location, log: str) -> ValueError:
    return ValueError(
        f"{table} is {_LOGS.get(log, 'an Iceberg table')}: only its log, in {log}, says which of its files and rows "
        "are current. Read it with its own library, and pass the rows"
    )
