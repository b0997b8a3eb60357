"""Draws a run: a row for each section, and a dot for each case at its ratio to the best peer."""

import numpy as np
from matplotlib.figure import Figure

from bench.tables import format_ratio, headline_cases

FASTER, SLOWER = "#1f6fb2", "#d1495b"


def colours(ratios):
    return [FASTER if ratio >= 1 else SLOWER for ratio in ratios]


def draw_headline(axes, cases_by_label):
    peers = [case.best_peer for case in cases_by_label.values()]
    ratios = [peer.ratio for peer in peers]
    bars = axes.barh([label.replace("`", "") for label in cases_by_label], ratios, 0.6, color=colours(ratios))
    labels = [f"{format_ratio(peer.ratio, 2)} {peer.name.replace('`', '')}" for peer in peers]
    axes.bar_label(bars, labels, padding=4)
    axes.set_xlim(0, 1.7 * max(ratios, default=1))
    axes.set_title("Times faster than the peer", loc="left", weight="bold")


def draw_sections(axes, ratios):
    random = np.random.default_rng(0)
    for y, found in enumerate(ratios.values()):
        axes.scatter(found, y + random.uniform(-0.2, 0.2, len(found)), 18, colours(found), alpha=0.7, lw=0)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_xscale("log")
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.set_title("Each bulk case beside its best peer; red is slower", loc="left", weight="bold")


def draw_chart(sections, path):
    rows = headline_cases([case for section in sections for case in section.cases])
    ratios = {
        section.title: found
        for section in sections
        if (found := [case.best_peer.ratio for case in section.cases if case.best_peer and case.is_bulk])
    }
    heights = [len(rows) + 1, len(ratios) + 1]
    figure = Figure(figsize=(9, 1.2 + 0.32 * sum(heights)), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08)
    top, bottom = figure.subplots(2, height_ratios=heights)
    draw_headline(top, rows)
    draw_sections(bottom, ratios)
    for axes in top, bottom:
        axes.invert_yaxis()
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0.8)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
