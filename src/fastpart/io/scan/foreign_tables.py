"""Notices tables whose current files only a transaction log can tell: Delta Lake, Hudi, Iceberg and Spark's streaming sink."""

import re
from collections.abc import Iterable

from fastpart.io.partition_paths import is_hidden, is_partition_folder
from fastpart.io.storage.location import Location

_TABLES_BY_LOG = {
    "_delta_log": "a Delta Lake table",
    "_spark_metadata": "the output of a Spark stream",
    ".hoodie": "a Hudi table",
}
_ICEBERG_LOG = "metadata"
_ICEBERG_FILE = re.compile(r"(?:(.*)/)?metadata/[^/]*\.metadata\.json(\.gz)?")
_HUDI_FILE = re.compile(r".*_[0-9]+-[0-9]+-[0-9]+_[0-9]{14,}\.parquet")


def refuse_foreign_table_below(root: Location, names: Iterable[str]) -> None:
    """Raise if these paths under a folder, hidden ones among them, show such a table."""
    for name in names:
        log = name.rpartition("/")[2]
        if log in _TABLES_BY_LOG:
            raise _make_error((root / name).parent, log)
        if ".metadata.json" in name and _ICEBERG_FILE.fullmatch(name):
            raise _make_error((root / name).parent.parent, _ICEBERG_LOG)


def refuse_foreign_table_above(folder: Location, example: str = "") -> None:
    """Raise if a folder, in which lies the file ``example``, is such a table or part of one."""
    logs: dict[str, Location] = {}
    for start in {place.path: place for place in (folder, folder.resolve_links())}.values():
        logs |= {log.path: log for log in _list_possible_logs(start, example)}
    for log, exists in zip(logs.values(), folder.run_requests(_is_log, logs.values()), strict=True):
        if exists:
            raise _make_error(log.parent, log.name)


def _list_possible_logs(folder: Location, example: str) -> list[Location]:
    """Return where the log of a table that holds this folder could be."""
    ancestors = []
    for ancestor in [folder, *folder.parents]:
        ancestors.append(ancestor)
        if is_hidden(ancestor.name):  # No such table has its data under a hidden folder.
            break
    # Between these tables and their files lie only partition folders, and at most one more folder.
    depth = 0
    while depth < len(ancestors) and is_partition_folder(ancestors[depth].name):
        depth += 1
    roots = folder.store.limit_requests(ancestors, depth + 2)
    logs = [root / log for root in roots for log in _TABLES_BY_LOG]
    if _HUDI_FILE.fullmatch(example):
        logs += [ancestor / ".hoodie" for ancestor in ancestors]
    logs += [ancestor.parent / _ICEBERG_LOG for ancestor in ancestors if ancestor.name == "data"]
    return logs


def _is_log(log: Location) -> bool:
    try:
        if log.name == _ICEBERG_LOG:
            return any(".metadata.json" in name for name in log.names())
        return log.store.contains_folder(log.path)
    except OSError:  # The caller need not be allowed to see above its own folder.
        return False


def _make_error(table: Location, log: str) -> ValueError:
    return ValueError(
        f"{table} is {_TABLES_BY_LOG.get(log, 'an Iceberg table')}: only its log, in {log}, says which of its files and rows "
        "are current. Read it with its own library, and pass the rows"
    )
