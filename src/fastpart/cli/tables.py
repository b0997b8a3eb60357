"""``fastpart bucket``, ``verify`` and ``compact``."""

import json
import re
import sys
from typing import Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import binary_output, has_committed, progress_bar, show


@click.command(short_help="Write a bucketed table that Spark joins without a shuffle.")
@click.argument("source")
@click.argument("out")
@options.by_option(required=False)
@click.option("-n", "--num-buckets", "count", type=int, metavar="N", help="The number of buckets.")
@click.option(
    "--sort-by", metavar="COL", multiple=True, help="Sort each file by this column. Repeat for several."
)
@click.option(
    "--partition-by", metavar="COL", multiple=True, help="Write COL=value folders. Repeat for several."
)
@click.option(
    "--mode",
    type=click.Choice(["error", "append", "overwrite", "overwrite_partitions", "replace"]),
    default="error",
    show_default=True,
    help="What to do if OUT holds a table. Only replace may change its layout.",
)
@click.option(
    "--add-columns",
    is_flag=True,
    help="Add SOURCE's other columns to the table, and store null in those that it lacks.",
)
@click.option("--unsorted", is_flag=True, help="With replace, drop the table's order.")
@click.option("--table", metavar="NAME", help="The table's name in the DDL.  [default: OUT's name]")
@click.option(
    "--dialect",
    type=click.Choice(["spark", "trino", "athena"]),
    help="Whose DDL to print.  [default: spark, or for Hive's layout trino]",
)
@click.option("--location", metavar="URI", help="The table's folder in the DDL.  [default: OUT]")
@options.table_options
@click.option(
    "--partitioner", "saved", metavar="FILE.json", help="A SqlHashPartitioner's JSON, in place of -n."
)
@options.memory_options
@click.option("--max-file-size", metavar="SIZE", help="Start another file for a bucket at this size.")
@click.option("--write-empty", is_flag=True, help="Write a file for each empty bucket too.")
@options.compression_option
@options.delta_encoding_option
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
    catalog: str | None,
    dialect: str | None,
    location: str | None,
    **rest: Any,
) -> None:
    """Write SOURCE to the folder OUT as a bucketed Parquet table, and print the DDL that declares it.

    A table that is there gives the layout and the column types.

    \b
    Example:
      fastpart bucket orders.csv orders --by id:bigint -n 64 --sort-by id --infer-types > orders.sql
      fastpart bucket day.csv orders --mode append
    """
    from fastpart._sizes import format_count, format_size
    from fastpart.buckets.write import write_buckets
    from fastpart.partitioners import SCHEMES

    if saved is not None:
        partitioner = options.load_partitioner(saved, count, scheme)
        count = partitioner.num_partitions
        scheme = next(
            (name for name, build in SCHEMES.items() if build(count) == partitioner),
            type(partitioner).__name__,
        )
    place, name = options.table_at(out, catalog), table or ""
    if catalog is None:
        name = _name_for_ddl(
            out, table, dialect, location, scheme, bool(by), count, bool(rest["partition_by"])
        )
    keys, stated = options.parse_columns(by)
    types, reading = options.typed_columns(rest.pop("typed")) | stated, options.reading_keywords(rest)
    rest |= {
        "sort_by": options.order_of(rest["sort_by"], rest.pop("unsorted")),
        "partition_by": rest["partition_by"] or None,
    }
    with progress_bar() as progress:
        done = write_buckets(
            source,
            place,
            keys or None,
            count,
            scheme=scheme,
            types=types,
            progress=progress,
            **reading,
            **rest,
        )
    has_committed()
    layout = done.layout
    key = ", ".join(f"{column}:{layout.columns[column]}" for column in layout.by) or "none"
    show(f"scheme {layout.scheme}, {layout.num_buckets} buckets, key {key}", err=True)
    written = f"{format_count(done.num_rows, 'row')} in {format_count(len(done.files), 'file')}"
    show(f"wrote {written} ({format_size(done.size)})", err=True)
    try:
        statements = [] if catalog else done.ddl(name, location=location, dialect=dialect)
    except (TypeError, ValueError) as error:  # The rows are written, so this is no failure.
        show(f"Warning: no DDL, since {error}", err=True)
        return
    binary_output().write("".join(f"{statement};\n" for statement in statements).encode())
    sys.stdout.flush()


def _name_for_ddl(
    out: str,
    table: str | None,
    dialect: str | None,
    location: str | None,
    scheme: str | None,
    has_key: bool,
    count: int | None,
    has_folders: bool,
) -> str:
    """Refuse now what is missing, and what the DDL could not say after the work."""
    from fastpart.io.partition_paths import is_partition_folder
    from fastpart.io.storage.location import locate
    from fastpart.io.storage.uri import without_secrets
    from fastpart.layouts import SPARK
    from fastpart.layouts.dialects import check_for_athena, check_location, name_parts, quote_name
    from fastpart.layouts.targets import Target

    target = Target.find(place := locate(out))
    if (old := target.layout) is None and not has_key:
        raise click.UsageError("Missing option '--by': OUT has no manifest to take the key from")
    if count is not None or old is None:
        options.require_count(count)
    # Spark allows only letters, digits and underscores in a table's name.
    name = table or re.sub(r"\W", "_", (target.table if target.prefix else place).name, flags=re.ASCII)
    for part in name_parts(name):
        quote_name(part)
    if dialect == "athena":
        check_for_athena(name_parts(name), without_secrets(location or place.for_spark))
    elif dialect == "spark" or (dialect is None and (scheme or (old.scheme if old else SPARK)) == SPARK):
        names = place.names() if place.is_folder() else ()
        check_location(
            without_secrets(location or place.for_spark),
            has_folders or bool(old and old.partition_by) or any(map(is_partition_folder, names)),
        )
    return name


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
    import csv

    from fastpart.buckets.table import open_table
    from fastpart.io.sink import Sink, wrap_without_closing, write_file
    from fastpart.io.storage.location import locate

    names, types = options.parse_columns(by)
    table = open_table(options.table_at(path, catalog), names, count, scheme=scheme, types=types or None)
    wanted = (
        list(keys)
        if len(table.layout.by) == 1
        else [tuple(part or None for part in row) for row in csv.reader(keys)]
    )
    rows = table.lookup(wanted, columns or None)
    if output in (None, "-"):
        Sink.of("csv", None).write(lambda _: wrap_without_closing(binary_output()), rows.schema, [rows])
        sys.stdout.flush()
    elif not catalog and locate(path).holds(locate(str(output))):
        raise ValueError(f"the output {locate(str(output))} lies in the table; write elsewhere")
    else:
        write_file(locate(str(output)), rows.schema, [rows])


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
    with progress_bar() as progress:
        found = verify_buckets(
            options.table_at(path, catalog),
            keys,
            count,
            sort_by or None,
            scheme=scheme,
            types=types,
            progress=progress,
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

    with progress_bar() as progress:
        done = compaction.compact(
            options.table_at(path, catalog),
            out,
            sort_by=options.order_of(sort_by, unsorted),
            progress=progress,
            **settings,
        )
    has_committed()
    for merge in done.merges if done.dry_run else ():
        if len(merge.inputs) > 1:
            show(f"merge {merge.inputs[0]} and {len(merge.inputs) - 1:,} more: {format_size(merge.size)}")
    show(str(done))
