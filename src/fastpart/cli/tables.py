"""``fastpart lookup``, ``info``, ``verify`` and ``compact``."""

import json
import sys
from typing import Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import binary_output, ignore_signals_after_commit, show


@click.command(short_help="Print the rows of a bucketed table that have some keys.")
@click.argument("path", metavar="TABLE")
@click.argument("keys", metavar="KEY...", nargs=-1, required=True)
@click.option("--columns", metavar="COL", multiple=True, help="Print only this column. Repeat for several.")
@click.option(
    "-o", "--output", metavar="FILE", help="Write a .parquet, .arrow or .csv file.  [default: CSV on stdout]"
)
@options.by_option(required=False)
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@options.table_options
def lookup(
    path: str,
    keys: tuple[str, ...],
    columns: tuple[str, ...],
    output: str | None,
    by: tuple[str, ...],
    count: int | None,
    scheme: str | None,
    catalog: str | None,
) -> None:
    """Print the rows of TABLE that have any KEY, as CSV. Only their buckets are read.

    A key of several columns is a line of CSV. Put -- before a key that starts with a minus. For a table that has no
    manifest, give --by and -n as its DDL has them.

    \b
    Example:
      fastpart lookup orders 17 99 --columns id --columns amount
    """
    from fastpart.buckets.table import open_table
    from fastpart.io.sink import Sink, wrap_without_closing, write_file
    from fastpart.io.storage.location import locate
    from fastpart.layouts.resolve import resolve_table

    names, types = options.parse_columns(by)
    place = options.load_table(path, catalog)
    table = open_table(place, names, count, scheme=scheme, types=types or None)
    rows = table.lookup(options.parse_keys(keys, len(table.layout.by)), columns or None)
    if output is None or output == "-":
        Sink.of("csv", None).write(lambda _: wrap_without_closing(binary_output()), rows.schema, [rows])
        sys.stdout.flush()
        return
    file = locate(output)
    if resolve_table(place).would_read(file):
        raise ValueError(f"the output {file} lies in the table; write elsewhere")
    write_file(file, rows.schema, [rows])


@click.command(short_help="Show a bucketed table's layout and size, and whether compact would help.")
@click.argument("path", metavar="TABLE")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON, with each bucket's rows.")
@options.by_option(required=False)
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@options.table_options
def info(
    path: str, as_json: bool, by: tuple[str, ...], count: int | None, scheme: str | None, catalog: str | None
) -> None:
    """Show the layout of TABLE, its rows, files and bytes, their spread over the buckets, and whether compact would help.

    For a table that has no manifest, give --by and -n as its DDL has them.

    \b
    Example:
      fastpart info orders
    """
    from fastpart.buckets.table import open_table

    names, types = options.parse_columns(by)
    description = open_table(
        options.load_table(path, catalog), names, count, scheme=scheme, types=types or None
    ).describe()
    show(json.dumps(description.to_dict()) if as_json else str(description))


@click.command(short_help="Check a bucketed table, ours or Spark's.")
@click.argument("path")
@options.by_option(required=False)
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@click.option("--sort-by", metavar="COL", multiple=True, help="Check this order too. Repeat for several.")
@click.option("--json", "as_json", is_flag=True, help="Print every problem, as JSON.")
@options.table_options
def verify(
    path: str,
    scheme: str | None,
    catalog: str | None,
    by: tuple[str, ...],
    count: int | None,
    sort_by: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check that each row of the table at PATH is where its readers will look for it, and exit with 1 if not.

    A table that fastpart wrote needs no options. For any other, give --by and -n as its DDL has them.

    \b
    Example:
      fastpart verify warehouse/orders --by id:bigint -n 64 --sort-by id
    """
    from fastpart.buckets.verify import verify_buckets

    keys, types = options.parse_columns(by)
    found = verify_buckets(
        options.load_table(path, catalog),
        keys,
        count,
        sort_by or None,
        scheme=scheme,
        types=types,
        progress=True,
    )
    show(json.dumps(found.to_dict()) if as_json else str(found))
    if not found.ok:
        raise SystemExit(1)


@click.command(short_help="Merge small Parquet files, in place or into a new folder.")
@click.argument("path")
@click.argument("out", required=False)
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
@options.delta_encoding_option
@options.memory_options
@options.table_options
def compact(
    path: str, out: str | None, catalog: str | None, sort_by: tuple[str, ...], unsorted: bool, **settings: Any
) -> None:
    """Merge the Parquet files under PATH, in place or into the new folder OUT, never across buckets or partition folders.

    \b
    Example:
      fastpart compact events --target-size 128MB --dry-run
    """
    from fastpart._sizes import format_size
    from fastpart.buckets import compaction

    done = compaction.compact(
        options.load_table(path, catalog),
        out,
        sort_by=options.parse_sort_options(sort_by, unsorted),
        progress=True,
        **settings,
    )
    ignore_signals_after_commit()
    for merge in done.merges:
        if done.dry_run and len(merge.inputs) > 1:
            show(f"merge {merge.inputs[0]} and {len(merge.inputs) - 1:,} more: {format_size(merge.size)}")
    show(str(done))
