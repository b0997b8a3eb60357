"""Draws coalescing.png and prints the table in coalescing.md. Run `python -m docs.draw_coalescing`."""

from pathlib import Path

import numpy as np

import fastpart as fp
from tests.grouping.layouts import LAYOUTS, log_normal

SIZES = {"equal sizes": log_normal(sigma=0), "log-normal sizes": log_normal(sigma=1.0)}
COLOURS = {"Spark's coalesce": "#d55e00", "fp.balance": "#0072b2"}
DRAWN = ["uniform", "1 replica", "sorted by host, 100 groups"]


def plans(name, sizes):
    """Return Spark's plan and ours, both measured by size."""
    layout = LAYOUTS[name]
    locations = layout.matrix()
    spark = fp.coalesce(locations, layout.groups, balance_slack=layout.slack)
    return spark.weigh(sizes), fp.balance(sizes, layout.groups, locations)


def table_rows():
    for name in LAYOUTS:
        cells = [name]
        for sizes in SIZES.values():
            spark, ours = plans(name, sizes)
            cells += [
                f"{spark.imbalance:.2f} / {ours.imbalance:.2f}",
                f"{spark.locality:.3f} / {ours.locality:.3f}",
            ]
        yield f"| {' | '.join(cells)} |"


def draw(path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 3.6), layout="constrained")
    figure.suptitle("Group sizes for 100,000 parents of log-normal size on 200 hosts")
    panels = figure.subplots(1, len(DRAWN))
    for panel, name in zip(panels, DRAWN, strict=True):
        for (label, colour), plan in zip(
            COLOURS.items(), plans(name, SIZES["log-normal sizes"]), strict=True
        ):
            relative = np.sort(plan.sizes)[::-1] / plan.sizes.mean()
            legend = f"{label}: largest {plan.imbalance:.2f}, {plan.locality:.1%} local"
            panel.stairs(relative, baseline=None, color=colour, linewidth=2, label=legend)
        panel.set(title=name, xlabel="groups, largest first", ylim=(0, panel.get_ylim()[1] * 1.25))
        panel.legend(frameon=False, fontsize=8, loc="upper right")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("size / mean size")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(Path(__file__).with_name("coalescing.png"))
    print(*table_rows(), sep="\n")
