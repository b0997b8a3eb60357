"""Draws a skew report."""

import io
import math
from typing import Any

import numpy as np

from fastpart._checks import require
from fastpart.io.commit.single_file import replace_atomically
from fastpart.io.storage.location import PathLike, locate

_MAX_BARS = 1000
_LABELLED_KEYS = 5
_UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"]
_BAR_COLOR, _HOT_COLOR, _ADVICE_COLOR = "#4878a8", "#d1495b", "#2a9d5c"


def plot_skew(report: Any, path: PathLike | None) -> Any:
    """Draw a `SkewReport`."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 6), layout="constrained")
    rows_axes, bytes_axes = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    count = len(report.sizes)
    # Past a bar a pixel, each bar shows the largest of its partitions, so that no spike is lost.
    step = math.ceil(count / _MAX_BARS)
    starts = np.arange(0, count, step)
    hot_rows = np.zeros(count, np.int64)
    placed = [hot for hot in report.hot_keys if hot.partition >= 0]
    for hot in placed:
        hot_rows[hot.partition] += hot.rows

    def draw_bars(axes: Any, values: Any, color: str, label: str | None = None) -> None:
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

    draw_bars(rows_axes, report.sizes, _BAR_COLOR)
    power = max(int(report.bytes.max()).bit_length() - 1, 0) // 10
    draw_bars(bytes_axes, report.bytes / 1024**power, _BAR_COLOR)
    if placed:
        draw_bars(rows_axes, hot_rows, _HOT_COLOR, "rows of hot keys")
    rows_axes.axhline(report.sizes.mean(), color="black", linewidth=1, linestyle="--", label="mean")
    if report.advice:
        change = (
            f"salt {report.advice.salt:,}"
            if report.advice.salt
            else f"{report.advice.num_partitions:,} partitions"
        )
        rows_axes.axhline(
            report.advice.sizes.max(), color=_ADVICE_COLOR, linewidth=1, label=f"largest with {change}"
        )
    _label_hot_keys(rows_axes, placed[:_LABELLED_KEYS], report.sizes)
    title = f"{report.num_rows:,} rows by {', '.join(report.by)}: imbalance {report.imbalance:.2f} ({report.cause or 'even'})"
    figure.suptitle(title, parse_math=False)
    rows_axes.set(ylabel="rows", ylim=(0, max(report.sizes.max(), 1) * 1.1))
    rows_axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    rows_axes.yaxis.set_major_formatter("{x:,.0f}")
    rows_axes.yaxis.get_major_locator().set_params(integer=True)
    bytes_axes.set(
        ylabel=_UNITS[power],
        xlabel="partition" if step == 1 else f"partition (a bar is the largest of {step:,})",
    )
    bytes_axes.set_xlim(-0.5 - count / 100, count * 1.01 - 0.5)
    bytes_axes.xaxis.get_major_locator().set_params(integer=True)
    for axes in (rows_axes, bytes_axes):
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        file, image = locate(path), io.BytesIO()
        figure.savefig(image, format=file.name.rpartition(".")[2] if "." in file.name else "png", dpi=120)
        with replace_atomically(file) as sink:
            sink.write(image.getbuffer())
    return figure


def _label_hot_keys(axes: Any, hot_keys: list[Any], sizes: Any) -> None:
    """Write each key above its bar, unless that would cover an earlier label."""
    labelled: list[int] = []
    for hot in hot_keys:
        height = sizes[hot.partition]
        if any(
            abs(other - hot.partition) <= len(sizes) / 4 and abs(sizes[other] - height) <= sizes.max() / 15
            for other in labelled
        ):
            continue
        labelled.append(hot.partition)
        quarter = 4 * hot.partition // len(sizes)
        axes.annotate(
            f"{hot.label} ({hot.share:.1%})",
            (hot.partition, height),
            (0, 3),
            textcoords="offset points",
            ha=("left", "center", "center", "right")[quarter],  # Labels at the edges stay within the plot.
            fontsize=9,
            parse_math=False,
        )
