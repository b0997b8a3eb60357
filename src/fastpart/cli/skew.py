"""``fastpart skew``."""

import json
import sys
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import click

from fastpart._checks import require
from fastpart._runtime.progress import open_progress
from fastpart.cli import options
from fastpart.cli.terminal import show

if TYPE_CHECKING:
    from fastpart.skewness.report import SkewReport


@click.command(short_help="Show how evenly rows spread, why, and what would help.")
@options.sources_argument
@options.by_option()
@click.option(
    "-n",
    "--num-partitions",
    "counts",
    metavar="N[,N...]",
    multiple=True,
    help="The number of partitions, or several to compare.",
)
@click.option(
    "--scheme",
    "schemes",
    metavar="NAME[,NAME...]",
    multiple=True,
    help="A scheme that assign takes, such as kafka or range, or several to compare.  [default: spark-sql]",
)
@click.option(
    "--partitioner",
    "saved_files",
    metavar="FILE.json",
    multiple=True,
    help="A partitioner's JSON. Repeat it, or add -n, to compare.",
)
@click.option(
    "--keep-unplaced", is_flag=True, help="Count keys with no fixed place apart, such as nulls under kafka."
)
@click.option(
    "--target-size",
    metavar="SIZE",
    help="Recommend a bucket count that keeps each bucket within this size as Parquet, such as 128MB.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report, with every partition, as JSON.")
@click.option("--plot", metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")
@options.typing_options
@options.memory_options
@options.reading_options
def skew(
    sources: tuple[str, ...],
    by: tuple[str, ...],
    counts: tuple[str, ...],
    schemes: tuple[str, ...],
    saved_files: tuple[str, ...],
    target_size: str | None,
    as_json: bool,
    plot: str | None,
    **settings: Any,
) -> None:
    """Show the rows and bytes in each partition of SOURCE, its hot keys, the cause of any skew, and a cure.

    Give --scheme or -n several values, separated by commas, to compare every scheme at every count with the first.
    Any --partitioner files come before those. A SOURCE of - is standard input.

    \b
    Examples:
      fastpart skew orders.csv --by customer -n 200 --plot skew.png
      fastpart skew orders.csv --by customer --scheme kafka,spark-sql -n 200,256
      fastpart skew orders.csv --by customer --target-size 128MB
    """
    from fastpart.io.storage.location import locate
    from fastpart.skewness import measure

    choices = _list_choices(saved_files, _split_commas(schemes, "--scheme"), _split_commas(counts, "-n"))
    chooses_count = not counts and not saved_files
    if chooses_count and target_size is None:
        raise click.UsageError(
            "give the number of partitions with -n, a --partitioner file, or --target-size"
        )
    if schemes and not counts and len(choices) > 1:
        raise click.UsageError("to compare schemes, give the number of partitions with -n")
    if plot and len(choices) > 1:
        raise click.UsageError(
            "--plot draws one report; give only one scheme and one count, or one --partitioner"
        )
    rows = options.open_keyed(sources, by, settings)
    if plot:  # Before the work, not after it.
        require("matplotlib", "plot")
        rows.check_apart_from(locate(plot))
    with open_progress(True) as progress:
        run = partial(
            measure.skew,
            rows,
            by=rows.keys,
            target_size=target_size,
            types=settings["key_types"],
            memory_limit=settings["memory_limit"],
            spill_dir=settings["spill_dir"],
            progress=progress,
        )
        if chooses_count:
            reports = [run(choices[0]["scheme"])]
            options.announce(rows, choices[0]["scheme"], len(reports[0].sizes))
        else:
            reports = run([options.choose_partitioner(rows, settings | each, progress) for each in choices])
    if plot:
        reports[0].plot(plot)
    _print_reports(reports, [each["saved"] or each["scheme"] for each in choices], as_json)


def _split_commas(given: tuple[str, ...], option: str) -> list[str]:
    values = [value.strip() for text in given for value in text.split(",")]
    if "" in values:
        raise click.UsageError(f"{option} has an empty value in {','.join(given)!r}")
    return values


def _list_choices(
    saved_files: tuple[str, ...], schemes: list[str], counts: list[str]
) -> list[dict[str, Any]]:
    """Return the settings for each saved partitioner, and then for each of the schemes with each of the counts."""
    choices: list[dict[str, Any]] = [{"saved": file, "scheme": None, "count": None} for file in saved_files]
    if schemes or counts or not saved_files:
        numbers: list[int | None] = [click.INT(count) for count in counts]
        for scheme, count in product(schemes or ["spark-sql"], numbers or [None]):
            choices.append({"saved": None, "scheme": scheme, "count": count})
    return choices


def _print_reports(reports: list["SkewReport"], schemes: list[str], as_json: bool) -> None:
    from fastpart.skewness.text import format_comparison

    if as_json:
        values = [_to_json(report) for report in reports]
        show(json.dumps(values if len(values) > 1 else values[0]))
    elif len(reports) > 1:
        show(format_comparison(reports, schemes))
    else:
        show(reports[0].to_text("█" if "utf" in (sys.stdout.encoding or "").lower() else "#"))
        if sql := _write_salted_join(reports[0]):
            show(
                "\nThe salted join in Spark SQL, where `facts` is this table and `names` the other.\n"
                f"It chooses a number of salt values for each frequent key:\n\n{sql}"
            )


def _to_json(report: "SkewReport") -> dict[str, Any]:
    values = report.to_dict()
    if values["advice"]:
        values["advice"]["spark_sql"] = _write_salted_join(report)
    return values


def _write_salted_join(report: "SkewReport") -> str | None:
    """Return the SQL if the advice is to salt a Spark SQL shuffle. A bucketed table's size is not cured by a join."""
    from fastpart.partitioners import SqlHashPartitioner

    advice = report.advice
    if not (advice and advice.salt and isinstance(report.partitioner, SqlHashPartitioner)) or report.buckets:
        return None
    try:
        return advice.spark_sql("facts", "names")
    except (TypeError, ValueError) as error:  # The report is still of use.
        show(f"The salted join cannot be written: {error}", err=True)
        return None
