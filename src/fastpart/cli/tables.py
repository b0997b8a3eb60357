"""``fastpart bucket``, ``verify`` and ``compact``."""

import json
import re
from typing import Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import has_committed, progress_bar, show


@click.command(short_help="Write a bucketed table that Spark joins without a shuffle.")
@click.argument("source")
@click.argument("out")
@options.by_option()
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@click.option(
    "--sort-by", metavar="COL", multiple=True, help="Sort each file by this column. Repeat for several."
)
@click.option(
    "--partition-by", metavar="COL", multiple=True, help="Write COL=value folders. Repeat for several."
)
@click.option(
    "--mode",
    type=click.Choice(["error", "append", "overwrite", "replace"]),
    default="error",
    show_default=True,
    help="What to do if OUT holds a table. Only replace may change its layout.",
)
@click.option("--table", metavar="NAME", help="The table's name in the DDL.  [default: OUT's name]")
@click.option("--scheme", metavar="NAME", help="Only spark-sql has a layout that Spark reads.")
@click.option(
    "--partitioner", "saved", metavar="FILE.json", help="A SqlHashPartitioner's JSON, in place of -n."
)
@options.memory_options
@click.option("--max-file-size", metavar="SIZE", help="Start another file for a bucket at this size.")
@click.option("--write-empty", is_flag=True, help="Write a file for each empty bucket too.")
@options.compression_option
@click.option(
    "--type",
    "typed",
    metavar="COL:TYPE",
    multiple=True,
    help="Store a column as this type. Repeat for several.",
)
@click.option(
    "--infer-types", is_flag=True, help="Infer the types of other CSV columns, which else stay text."
)
@options.reading_options
def bucket(
    source: str,
    out: str,
    by: tuple[str, ...],
    count: int | None,
    table: str | None,
    scheme: str | None,
    saved: str | None,
    **rest: Any,
) -> None:
    """Write SOURCE to the folder OUT as a bucketed Parquet table, and print the DDL that tells Spark of it.

    \b
    Example:
      fastpart bucket orders.csv orders --by id:bigint -n 64 --sort-by id --infer-types > orders.sql
    """
    from fastpart._sizes import format_count, format_size
    from fastpart.buckets.write import write_buckets
    from fastpart.io.paths import locate
    from fastpart.layouts.spark import check_location, quote_table
    from fastpart.partitioners import SqlHashPartitioner

    if saved is not None:
        partitioner = options.load_partitioner(saved, count, scheme)
        count = partitioner.num_partitions
        scheme = None if isinstance(partitioner, SqlHashPartitioner) else type(partitioner).__name__
    count = options.require_count(count)
    # Spark allows only letters, digits and underscores in a table's name.
    name = table or re.sub(r"\W", "_", locate(out).name, flags=re.ASCII)
    quote_table(name)  # Refuse what the DDL cannot say before the work.
    check_location(locate(out).for_spark, bool(rest["partition_by"]))
    rows = options.open_keyed(source, by, rest)
    del rest["key_types"]
    with progress_bar() as progress:
        done = write_buckets(
            rows, out, rows.keys, count, scheme=scheme or "spark-sql", progress=progress, **rest
        )
    has_committed()
    options.announce(rows, done.layout.scheme, count, "buckets")
    written = f"{format_count(done.num_rows, 'row')} in {format_count(len(done.files), 'file')}"
    show(f"wrote {written} ({format_size(done.size)})", err=True)
    click.echo("".join(f"{statement};\n" for statement in done.ddl(name)).encode(), nl=False)


@click.command(short_help="Check a bucketed table, ours or Spark's.")
@click.argument("path")
@options.by_option(required=False)
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@click.option("--sort-by", metavar="COL", multiple=True, help="Check this order too. Repeat for several.")
@click.option("--json", "as_json", is_flag=True, help="Print every problem, as JSON.")
def verify(
    path: str, by: tuple[str, ...], count: int | None, sort_by: tuple[str, ...], as_json: bool
) -> None:
    """Check that each row of the table at PATH is where Spark will look for it, and exit with 1 if not.

    A table that fastpart wrote needs no options. For any other, give --by and -n as its DDL has them.

    \b
    Example:
      fastpart verify warehouse/orders --by id:bigint -n 64 --sort-by id
    """
    from fastpart.buckets.verify import verify_buckets

    keys, types = options.parse_columns(by)
    with progress_bar() as progress:
        found = verify_buckets(path, keys, count, sort_by or None, types=types, progress=progress)
    show(json.dumps(found.to_dict()) if as_json else str(found))
    if not found.ok:
        raise SystemExit(1)


@click.command(short_help="Merge small Parquet files into a new folder.")
@click.argument("path")
@click.argument("out")
@click.option(
    "--target-size", metavar="SIZE", default="128MB", show_default=True, help="Merge files up to this size."
)
@click.option("--dry-run", is_flag=True, help="Show the plan and write nothing.")
@click.option(
    "--sort-by", metavar="COL", multiple=True, help="The order to keep, if no manifest or footer declares it."
)
@click.option("--unsorted", is_flag=True, help="Say that the files have no order to keep.")
@click.option(
    "--bucketed/--no-bucketed",
    default=None,
    help="Whether file names give buckets.  [default: if they look like Spark's]",
)
@options.compression_option
@options.memory_options
def compact(path: str, out: str, sort_by: tuple[str, ...], unsorted: bool, **settings: Any) -> None:
    """Merge the Parquet files under PATH into the new folder OUT, never across buckets or partition folders.

    \b
    Example:
      fastpart compact events events-merged --target-size 128MB --dry-run
    """
    from fastpart._sizes import format_size
    from fastpart.buckets import compaction

    if sort_by and unsorted:
        raise click.UsageError("give --sort-by or --unsorted, not both")
    with progress_bar() as progress:
        done = compaction.compact(
            path, out, sort_by=sort_by or ([] if unsorted else None), progress=progress, **settings
        )
    has_committed()
    for merge in done.merges if done.dry_run else ():
        if len(merge.inputs) > 1:
            show(f"merge {merge.inputs[0]} and {len(merge.inputs) - 1:,} more: {format_size(merge.size)}")
    show(str(done))
