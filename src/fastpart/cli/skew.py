"""``fastpart skew``."""

import json
import sys
from typing import Any

import click

from fastpart._checks import require
from fastpart.cli import options
from fastpart.cli.terminal import progress_bar, show


@click.command(short_help="Show how evenly rows spread, why, and what would help.")
@click.argument("source")
@options.by_option()
@options.partitioner_options
@options.unplaced_option
@click.option("--json", "as_json", is_flag=True, help="Print the report, with every partition, as JSON.")
@click.option("--plot", metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
@options.reading_options
def skew(
    source: str,
    by: tuple[str, ...],
    count: int | None,
    scheme: str | None,
    saved: str | None,
    keep_unplaced: bool,
    as_json: bool,
    plot: str | None,
    **reading: Any,
) -> None:
    """Show the rows and bytes in each partition of SOURCE, its hot keys, the cause of any skew, and a cure.

    \b
    Example:
      fastpart skew orders.csv --by customer -n 200 --plot skew.png
    """
    from fastpart import skewness
    from fastpart.io import locate

    rows = options.open_keyed(source, by, **reading)
    if plot:  # Before the work, not after it.
        require("matplotlib", "plot")
        rows.check_apart_from(locate(plot))
    with progress_bar() as progress:
        partitioner = options.choose_partitioner(rows, count, scheme, saved, keep_unplaced, progress)
        options.announce(
            rows, type(partitioner).__name__ if saved else scheme or "spark-sql", partitioner.num_partitions
        )
        report = skewness.skew(rows, partitioner, rows.keys, progress=progress)
    if plot:
        report.plot(plot)
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    show(json.dumps(report.to_dict()) if as_json else report.to_text(block))
