"""Plans which bytes of a remote file to fetch before they are decoded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastpart.io.formats.interface import FileMetadata
from fastpart.io.storage.fetch import Fetch, ReadAhead, coalesce_ranges
from fastpart.io.storage.location import Location


class ReadStep(NamedTuple):
    """Row groups (None for the whole file) that are read in one go: from a fetch, or else straight from the file."""

    row_groups: Sequence[int] | None
    fetch: Fetch | None


class Prefetch(NamedTuple):
    """One fragment's steps, and the queue of fetches that it shares with the fragments that are read around it."""

    queue: ReadAhead
    steps: list[ReadStep]


def plan_column_fetches(
    file: Location,
    metadata: FileMetadata,
    columns: Sequence[int],
    row_groups: Sequence[int] | None,
    max_bytes: int,
) -> Iterator[ReadStep]:
    """Fetch these columns of as many row groups at a time as fit ``max_bytes``. A larger row group is streamed."""
    assert metadata.column_ranges is not None
    ranges = metadata.column_ranges[:, columns]
    starts, stops = ranges[..., 0], ranges[..., 1]
    group_bytes = (stops - starts).sum(axis=1).tolist()
    if row_groups is None:
        row_groups = range(len(group_bytes))
    runs: list[list[int]] = []
    run_bytes = 0
    for group in row_groups:
        if not runs or run_bytes + group_bytes[group] > max_bytes:
            runs.append([])
            run_bytes = 0
        runs[-1].append(group)
        run_bytes += group_bytes[group]
    for run in runs:
        if group_bytes[run[0]] > max_bytes:
            yield ReadStep(run, fetch=None)
        else:
            wanted = coalesce_ranges([metadata.footer_range, *ranges[run].reshape(-1, 2).tolist()])
            yield ReadStep(run, Fetch(file, metadata.stamp, wanted))
