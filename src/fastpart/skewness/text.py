"""Formats the records of `report` for a terminal. They are typed as Any here, because that module imports this one."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from fastpart._sizes import format_count, format_size
from fastpart.skewness.counting import EVEN

_BAR_WIDTH = _KEY_WIDTH = 40  # In characters.
_ALL_SHOWN = 24  # Up to this many partitions, the text has a line for each.
_FULLEST_SHOWN = 5  # With more partitions, it has lines for this many.
_KEYS_SHOWN = 10  # The most hot keys in the text.
# The edges of the histogram of partitions, as multiples of the mean.
_SIZE_CLASSES = [0, 0.5, 0.8, EVEN, 2, 5, math.inf]


def format_report(report: Any, block: str) -> str:
    about = "" if report.is_exact else "about "
    summary = [
        f"{format_count(report.num_rows, 'row')}, {format_size(int(report.bytes.sum()))}, "
        f"{about}{format_count(report.distinct_keys, 'distinct key')}, "
        f"{format_count(len(report.sizes), 'partition')} ({report.empty_partitions:,} empty)",
        f"Imbalance {report.imbalance:.2f}: the largest partition has {report.sizes.max():,} rows, "
        f"the mean {report.sizes.mean():,.1f}",
    ]
    if report.unplaced:
        summary.append(f"{report.unplaced:,} rows have no fixed partition")
    recommendation = [str(report.buckets)] if report.buckets else []
    if not report.sizes.any():
        return "\n".join(summary + recommendation)
    sections = [
        summary,
        _format_partitions(report, block),
        _format_size_classes(report, block),
        _format_hot_keys(report),
        _format_verdict(report),
        recommendation,
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def format_comparison(reports: list[Any], schemes: list[str]) -> str:
    """Return a table with a line for each of several reports on the same rows, and then any recommended counts."""
    rows = [
        {
            "scheme": scheme,
            "partitions": f"{len(report.sizes):,}",
            "empty": f"{report.empty_partitions:,}",
            "largest": f"{report.sizes.max():,}",
            "imbalance": f"{report.imbalance:.2f}",
            "moved": f"{report.moved:.1%}",
            "unplaced": f"{report.unplaced:,}",
            "cause": report.cause or "even",
        }
        for report, scheme in zip(reports, schemes, strict=True)
    ]
    header = [name for name in rows[0] if name != "unplaced" or any(report.unplaced for report in reports)]
    lines = _format_table(header, [[row[name] for name in header] for row in rows])
    for scheme, report in dict(zip(schemes, reports, strict=True)).items():
        if report.buckets:
            lines += ["", f"Scheme {scheme}", str(report.buckets)]
    return "\n".join(lines)


def format_advice(advice: Any) -> str:
    if advice.without_nulls:
        change = "set the rows with a null key aside: a join matches none of them, and a group-by can take them apart"
    elif advice.salt is None:
        change = f"use {advice.num_partitions:,} partitions"
    elif advice.salt_all_keys:
        change = f"salt by {advice.salt:,}: add a key column that cycles through 0..{advice.salt - 1}"
    else:
        change = (
            f"salt by {advice.salt:,}: add a key column that cycles through 0..{advice.salt - 1} "
            "for the hot keys, else 0"
        )
    return f"{change}.\nPredicted: imbalance {advice.imbalance:.2f}, largest partition {advice.sizes.max():,} rows"


def format_bucket_advice(buckets: Any) -> str:
    target = format_size(buckets.target_size)
    lines = [
        f"Recommended: {format_count(buckets.num_buckets, 'bucket')} for a target of {target}.",
        f"As unsorted Parquet the table takes about {format_size(buckets.stored_size)}, "
        f"and its largest bucket {format_size(buckets.largest_size)}.",
    ]
    if buckets.oversized_keys:
        first, *others = buckets.oversized_keys
        more = f" and of {format_count(len(others), 'other key')}" if others else ""
        lines.append(
            f"No count can meet the target, because a key's rows all go to one bucket. "
            f"Those of the hot key {first.label}{more} exceed it alone."
        )
    elif buckets.largest_size > buckets.target_size:
        lines.append("The largest bucket is over the target, but more buckets would help little.")
    return "\n".join(lines)


def format_key(key: Any) -> str:
    parts = key if isinstance(key, tuple) else (key,)
    text = ", ".join(map(_format_key_part, parts))
    return text if len(text) <= _KEY_WIDTH else text[: _KEY_WIDTH - 3] + "..."


def _format_partitions(report: Any, block: str) -> list[str]:
    shows_all = len(report.sizes) <= _ALL_SHOWN
    shown = (
        range(len(report.sizes)) if shows_all else np.argsort(-report.sizes, kind="stable")[:_FULLEST_SHOWN]
    )
    rows = [
        [
            str(partition),
            f"{report.sizes[partition]:,}",
            format_size(int(report.bytes[partition])),
            _format_bar(report.sizes[partition], report.sizes.max(), block),
        ]
        for partition in shown
        if shows_all or report.sizes[partition]
    ]
    return _format_table(["partition" if shows_all else "fullest", "rows", "bytes", ""], rows)


def _format_size_classes(report: Any, block: str) -> list[str]:
    if len(report.sizes) <= _ALL_SHOWN:
        return []
    relative = report.sizes / report.sizes.mean()
    classes = {"empty": report.empty_partitions}
    for low, high in pairwise(_SIZE_CLASSES):
        name = f"over {low}" if high == math.inf else f"{low} to {high}"
        classes[name] = int(np.count_nonzero((low < relative) & (relative <= high)))
    rows = [
        [name, f"{count:,}", _format_bar(count, max(classes.values()), block)]
        for name, count in classes.items()
        if count
    ]
    return _format_table(["rows / mean", "partitions", ""], rows)


def _format_hot_keys(report: Any) -> list[str]:
    rows = [
        [str(hot.partition), f"{hot.rows:,}", f"{hot.share:.1%}", hot.label]
        for hot in report.hot_keys[:_KEYS_SHOWN]
    ]
    lines = _format_table(["partition", "rows", "share", "hot key"], rows) if rows else []
    more = len(report.hot_keys) - len(rows)
    return [*lines, f"and {more:,} more hot keys"] if more else lines


def _format_verdict(report: Any) -> list[str]:
    if report.cause is None:
        return ["The spread is even."]
    why = {
        "hot key": "a hot key. All rows of a key go to one partition, whatever the count",
        "too few keys": f"too few keys. {report.distinct_keys:,} cannot fill {len(report.sizes):,} partitions",
        "collisions": "collisions. No one key is to blame, but too many share a partition",
    }
    cause = f"Cause: {why[report.cause]}."
    if report.buckets:  # The recommended count follows, and a table's buckets cannot be salted.
        return [cause]
    return [cause, f"Advice: {report.advice or 'no count or salt that was tried does better'}."]


def _format_key_part(value: Any) -> str:
    if value is None:
        return "null"
    return repr(value) if isinstance(value, str | bytes) else str(value)


def _format_bar(value: int, largest: int, block: str) -> str:
    return block * math.ceil(_BAR_WIDTH * value / largest)


def _format_table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Align all columns to the right but the last, which may be of any width."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)][:-1]
    return ["  ".join([*map(str.rjust, row, widths), row[-1]]).rstrip() for row in [header, *rows]]
