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
@click.option("--json", "as_json", is_flag=True, help="Print the report, with every partition, as JSON.")
@click.option("--plot", metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
@options.memory_options
@options.reading_options
def skew(source: str, by: tuple[str, ...], as_json: bool, plot: str | None, **settings: Any) -> None:
    """Show the rows and bytes in each partition of SOURCE, its hot keys, the cause of any skew, and a cure.

    \b
    Example:
      fastpart skew orders.csv --by customer -n 200 --plot skew.png
    """
    from fastpart.io.paths import locate
    from fastpart.skewness import measure

    rows = options.open_keyed(source, by, settings)
    if plot:  # Before the work, not after it.
        require("matplotlib", "plot")
        rows.check_apart_from(locate(plot))
    with progress_bar() as progress:
        partitioner = options.choose_partitioner(rows, settings, progress)
        report = measure.skew(
            rows,
            partitioner,
            rows.keys,
            types=settings["key_types"],
            memory_limit=settings["memory_limit"],
            progress=progress,
        )
    if plot:
        report.plot(plot)
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    show(json.dumps(report.to_dict()) if as_json else report.to_text(block))
