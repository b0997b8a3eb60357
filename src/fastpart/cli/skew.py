"""``fastpart skew``."""

import json
import sys
from typing import Any

import click

from fastpart._checks import require
from fastpart._runtime.progress import open_progress
from fastpart.cli import options
from fastpart.cli.terminal import show


@click.command(short_help="Show how evenly rows spread, why, and what would help.")
@options.sources_argument
@options.by_option()
@click.option(
    "-n",
    "--num-partitions",
    "count",
    metavar="N[,N...]",
    help="The number of partitions, or several to compare.",
)
@options.partitioner_options
@click.option("--json", "as_json", is_flag=True, help="Print the report, with every partition, as JSON.")
@click.option("--plot", metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
@options.memory_options
@options.reading_options
def skew(
    sources: tuple[str, ...], by: tuple[str, ...], as_json: bool, plot: str | None, **settings: Any
) -> None:
    """Show the rows and bytes in each partition of SOURCE, its hot keys, the cause of any skew, and a cure.

    A SOURCE of - is standard input.

    \b
    Example:
      fastpart skew orders.csv --by customer -n 200 --plot skew.png
    """
    from fastpart.io.storage.location import locate
    from fastpart.skewness import measure
    from fastpart.skewness.report import format_comparison

    given = settings["count"]
    counts = [None] if given is None else [click.INT.convert(each, None, None) for each in given.split(",")]
    if plot and len(counts) > 1:
        raise click.UsageError("--plot draws one count; give -n only that")
    rows = options.open_keyed(sources, by, settings)
    if plot:  # Before the work, not after it.
        require("matplotlib", "plot")
        rows.check_apart_from(locate(plot))
    with open_progress(True) as progress:
        rules = [options.choose_partitioner(rows, settings | {"count": count}, progress) for count in counts]
        reports = measure.skew(
            rows,
            rules,
            rows.keys,
            types=settings["key_types"],
            memory_limit=settings["memory_limit"],
            progress=progress,
        )
    if plot:
        reports[0].plot(plot)
    block = "█" if "utf" in (sys.stdout.encoding or "").lower() else "#"
    if len(reports) > 1:
        show(json.dumps([each.to_dict() for each in reports]) if as_json else format_comparison(reports))
    else:
        show(json.dumps(reports[0].to_dict()) if as_json else reports[0].to_text(block))
