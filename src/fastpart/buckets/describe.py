"""Describes a table of any kind: its layout, its size, the spread of its rows, and whether compaction would help."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from fastpart._sizes import format_count, format_size, parse_size
from fastpart.grouping import balance
from fastpart.layouts.bucketed_files import BucketedFiles
from fastpart.layouts.description import TableLayout

# A compaction is worth its cost if it leaves at most this share of the files.
_WORTHWHILE_SHARE = 0.5


@dataclass(frozen=True)
class TableDescription:
    """The result of `Table.describe`. It prints as a short report.

    Attributes:
        layout: The table's columns and bucketing, with the attributes of `Layout`.
        num_rows: The number of rows.
        num_files: The number of data files.
        size: The total size of the data files, in bytes.
        bucket_rows: The number of rows in each bucket. For an Iceberg table, a last entry counts the rows with a null
            key, and the list is empty if the files do not all use the same bucket transform.
        files_after_compaction: An estimate, from the files' sizes, of how many files `compact` would leave.
    """

    layout: TableLayout = field(repr=False)
    num_rows: int
    num_files: int
    size: int
    bucket_rows: list[int] = field(repr=False)
    files_after_compaction: int

    @property
    def needs_compaction(self) -> bool:
        """Whether `compact` would at least halve the number of files."""
        return 0 < self.files_after_compaction <= _WORTHWHILE_SHARE * self.num_files

    def to_dict(self) -> dict[str, Any]:
        """Return the layout and the counts as a dict that can be written as JSON."""
        layout = {
            name: getattr(self.layout, name)
            for name in ("scheme", "by", "num_buckets", "sort_by", "partition_by", "columns")
        }
        counts = (
            "num_rows",
            "num_files",
            "size",
            "bucket_rows",
            "files_after_compaction",
            "needs_compaction",
        )
        return layout | {name: getattr(self, name) for name in counts}

    def __str__(self) -> str:
        layout = self.layout
        lines = {
            "Layout": self._describe_layout(),
            "Columns": ", ".join(f"{name}:{type_name}" for name, type_name in layout.columns.items()),
            "Size": f"{format_count(self.num_rows, 'row')} in {format_count(self.num_files, 'file')} ({format_size(self.size)})",
        }
        if self.bucket_rows and self.num_rows:
            lines["Buckets"] = self._describe_spread()
        lines["Compaction"] = self._advise_compaction()
        return "\n".join(f"{title + ':':<12}{text}" for title, text in lines.items())

    def _describe_layout(self) -> str:
        layout = self.layout
        parts = [
            layout.scheme,
            f"{format_count(layout.num_buckets, 'bucket')} by {', '.join(layout.by)}"
            if layout.by
            else "no buckets",
        ]
        if layout.sort_by:
            parts.append(f"sorted by {', '.join(layout.sort_by)}")
        if layout.partition_by:
            parts.append(f"partitioned by {', '.join(layout.partition_by)}")
        return "; ".join(parts)

    def _describe_spread(self) -> str:
        rows = self.bucket_rows[: self.layout.num_buckets]
        text = f"{min(rows):,} to {max(rows):,} rows each"
        if sum(rows):
            text += f"; the largest is {max(rows) * len(rows) / sum(rows):.2f} times the mean"
        if sum(rows) < self.num_rows:
            text += f"; {format_count(self.num_rows - sum(rows), 'row')} with a null key"
        return text

    def _advise_compaction(self) -> str:
        if self.files_after_compaction == self.num_files:
            return "would not help, since no files can merge"
        verdict = "would help" if self.needs_compaction else "would help little"
        return f"{verdict}: about {format_count(self.files_after_compaction, 'file')} would be left"


def describe_table(layout: TableLayout, table: BucketedFiles, target_size: int | str) -> TableDescription:
    fragments = [fragment for bucket in table.buckets for fragment in bucket]
    counts = iter(
        fragments[0].file.run_requests(lambda fragment: fragment.count_rows() or 0, fragments)
        if fragments
        else []
    )
    group_rows = [sum(next(counts) for _ in bucket) for bucket in table.buckets]
    return TableDescription(
        layout=layout,
        num_rows=sum(group_rows),
        num_files=len(fragments),
        size=sum(fragment.size for fragment in fragments),
        bucket_rows=group_rows if table.bucket_spec else [],
        files_after_compaction=_estimate_files_after_compaction(
            table, parse_size(target_size, "target_size")
        ),
    )


def _estimate_files_after_compaction(table: BucketedFiles, target_bytes: int) -> int:
    sizes: dict[Hashable, list[int]] = defaultdict(list)
    for bucket, fragments in enumerate(table.buckets):
        for fragment in fragments:
            sizes[bucket if table.bucket_spec else None, fragment.partition_id].append(fragment.size)
    return sum(
        len(balance(sorted(own), target_size=target_bytes)) if len(own) > 1 else 1 for own in sizes.values()
    )
