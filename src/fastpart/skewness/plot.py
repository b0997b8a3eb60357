"""Draws a skew report."""

import io
from typing import Any

import numpy as np

from fastpart._checks import require
from fastpart.io.commit.single_file import whole_file
from fastpart.io.storage.location import PathLike, locate

_MAX_BARS = 1000
_LABELLED_KEYS = 5
_UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"]
_PLAIN, _HOT = "#4878a8", "#d1495b"


def plot_skew(report: Any, path: PathLike | None) -> Any:
    """Draw a `SkewReport`."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 6), layout="constrained")
    rows, stored = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    count = len(report.sizes)
    # Past a bar a pixel, each bar shows the largest of its partitions, so that no spike is lost.
    step = -(-count // _MAX_BARS)
    starts = np.arange(0, count, step)
    hot_rows = np.zeros(count, np.int64)
    placed = [hot for hot in report.hot_keys if hot.partition >= 0]
    for hot in placed:
        hot_rows[hot.partition] += hot.rows

    def bars(axes: Any, values: Any, color: str, label: str | None = None) -> None:
        heights = np.maximum.reduceat(values, starts)
        shown = heights > 0
        width = 0.85 if count <= 100 else step
        axes.bar(
            starts[shown] + (step - 1) / 2,
            heights[shown],
            width,
            color=color,
            edgecolor=color,
            linewidth=0.5,
            label=label,
        )

    bars(rows, report.sizes, _PLAIN)
    power = max(int(report.bytes.max()).bit_length() - 1, 0) // 10
    bars(stored, report.bytes / 1024**power, _PLAIN)
    if placed:
        bars(rows, hot_rows, _HOT, "rows of hot keys")
    rows.axhline(report.sizes.mean(), color="black", linewidth=1, linestyle="--", label="mean")
    if report.advice:
        change = (
            f"salt {report.advice.salt:,}"
            if report.advice.salt
            else f"{report.advice.num_partitions:,} partitions"
        )
        rows.axhline(report.advice.sizes.max(), color="#2a9d5c", linewidth=1, label=f"largest with {change}")
    labelled: list[int] = []
    for hot in placed[:_LABELLED_KEYS]:
        height = report.sizes[hot.partition]
        if all(
            abs(at - hot.partition) > count / 4 or abs(report.sizes[at] - height) > report.sizes.max() / 15
            for at in labelled
        ):
            labelled.append(hot.partition)
            rows.annotate(
                f"{hot.label} ({hot.share:.1%})",
                (hot.partition, height),
                (0, 3),
                textcoords="offset points",
                ha=("left", "center", "center", "right")[4 * hot.partition // count],
                fontsize=9,
                parse_math=False,
            )
    title = f"{report.num_rows:,} rows by {', '.join(report.by)}: imbalance {report.imbalance:.2f} ({report.cause or 'even'})"
    figure.suptitle(title, parse_math=False)
    rows.set(ylabel="rows", ylim=(0, max(report.sizes.max(), 1) * 1.1))
    rows.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    rows.yaxis.set_major_formatter("{x:,.0f}")
    rows.yaxis.get_major_locator().set_params(integer=True)
    stored.set(
        ylabel=_UNITS[power],
        xlabel="partition" if step == 1 else f"partition (a bar is the largest of {step:,})",
    )
    stored.set_xlim(-0.5 - count / 100, count * 1.01 - 0.5)
    stored.xaxis.get_major_locator().set_params(integer=True)
    for axes in (rows, stored):
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        file, image = locate(path), io.BytesIO()
        figure.savefig(image, format=file.name.rpartition(".")[2] if "." in file.name else "png", dpi=120)
        with whole_file(file) as sink:
            sink.write(image.getbuffer())
    return figure
