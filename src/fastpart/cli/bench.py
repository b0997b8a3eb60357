"""``fastpart bench``."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import show

if TYPE_CHECKING:
    from fastpart.bench.inputs import Inputs

_MAX_ROWS = 20_000_000
_MAX_PARTITIONS = 10_000
_COPIES_IN_MEMORY = 8  # A worker holds the rows, a peer's form of them, an answer and the check's copies.
_MADE_UP_ROW_BYTES = 50


@click.command(short_help="Time fastpart beside the other libraries that are installed.")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@options.by_option(required=False)
@click.option(
    "-n",
    "--num-partitions",
    "count",
    type=click.IntRange(1, _MAX_PARTITIONS),
    metavar="N",
    help="The number of partitions and of buckets.  [default: 200 partitions, 64 buckets]",
)
@click.option(
    "--rows",
    type=click.IntRange(1, _MAX_ROWS),
    metavar="N",
    default=2_000_000,
    show_default=True,
    help="How many rows to make up, or the most to read from SOURCE.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--temp-dir",
    "spill_dir",
    type=click.Path(exists=True, file_okay=False),
    metavar="FOLDER",
    help="Where to write while it runs.  [default: the temporary folder]",
)
@options.typing_options
@options.reading_options
def bench(
    sources: tuple[str, ...],
    by: tuple[str, ...],
    count: int | None,
    rows: int,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time fastpart beside Polars, DuckDB, pandas and delta-rs, or those of them that are installed.

    It times assign, split and a bucket write on the first rows of SOURCE, up to 256 MiB of them. With no SOURCE it makes
    up the rows, and also times a sum, a join, a look-up and an upsert on a table with a folder for each day. Every answer
    is checked, and no file is left behind. A SOURCE of - is standard input.

    \b
    Examples:
      fastpart bench
      fastpart bench orders.parquet --by customer --json
    """
    if sources and not by:
        raise click.UsageError("Missing option '--by': name the key column of SOURCE")
    if by and not sources:
        raise click.UsageError("--by names a column of SOURCE, but no SOURCE is given")
    from tempfile import TemporaryDirectory

    from fastpart._runtime.progress import open_progress
    from fastpart.bench.cases import FASTPART
    from fastpart.bench.runner import run_cases
    from fastpart.bench.text import format_report

    with TemporaryDirectory(prefix="fastpart-bench-", dir=settings["spill_dir"]) as name:
        folder = Path(name).absolute()
        inputs = _sample_source(folder, sources, by, rows, settings) if sources else _make_up(folder, rows)
        if count is not None:
            inputs = replace(inputs, num_partitions=count, num_buckets=count)
        with open_progress(True) as progress:
            report = run_cases(inputs, progress)
    show(json.dumps(report) if as_json else format_report(report))
    if any("error" in result and result["contender"] == FASTPART for result in report["results"]):
        click.get_current_context().exit(1)


def _make_up(folder: Path, rows: int) -> "Inputs":
    from fastpart._runtime.limits import default_memory_limit
    from fastpart.bench.inputs import write_made_up

    max_rows = default_memory_limit() // (_COPIES_IN_MEMORY * _MADE_UP_ROW_BYTES)
    if rows > max_rows:
        raise ValueError(
            f"{rows:,} rows would not fit in half of the memory; give --rows {max_rows} or fewer"
        )
    return write_made_up(folder, rows)


def _sample_source(
    folder: Path, sources: tuple[str, ...], by: tuple[str, ...], max_rows: int, settings: dict[str, Any]
) -> "Inputs":
    from fastpart._runtime.budget import Budget
    from fastpart._runtime.limits import default_memory_limit
    from fastpart.bench.inputs import MAX_SAMPLE_BYTES, write_sample
    from fastpart.io.scan.inferred_types import check_keys
    from fastpart.partitioners import SqlHashPartitioner

    max_bytes = min(MAX_SAMPLE_BYTES, default_memory_limit() // _COPIES_IN_MEMORY)
    settings["memory_limit"] = max_bytes
    files = options.open_keyed(sources, by, settings)
    keys, partitioner = list(files.keys), SqlHashPartitioner(1)
    # A key that cannot be hashed is refused here, with the same message as in the other commands.
    check_keys(files, keys, settings["key_types"], partitioner)
    partitioner.assign(files.schema.empty_table().select(keys), types=settings["key_types"])
    types = {key: given for key, given in zip(keys, settings["key_types"], strict=True) if given}
    return write_sample(
        folder, files.batches(budget=Budget.of(max_bytes, None)), keys, types, max_rows, max_bytes
    )
