"""``fastpart bucket``."""

import re
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from fastpart.cli import options
from fastpart.cli.terminal import binary_output, ignore_signals_after_commit, show

if TYPE_CHECKING:
    from fastpart.buckets.write import BucketedTable


@click.command(short_help="Write a bucketed table that Spark joins without a shuffle.")
@options.sources_argument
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
@options.typing_options
@options.reading_options
def bucket(
    sources: tuple[str, ...],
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

    A table that is there gives the layout and the column types. A SOURCE of - is standard input.

    \b
    Example:
      fastpart bucket orders.csv orders --by id:bigint -n 64 --sort-by id --infer-types > orders.sql
      fastpart bucket day.csv orders --mode append
    """
    from fastpart.buckets.write import write_buckets
    from fastpart.layouts.resolve import resolve_table

    if saved is not None:
        count, scheme = _read_saved_scheme(saved, count, scheme)
    place = options.load_table(out, catalog)
    name = None
    if resolve_table(place).needs_ddl:
        request = _DdlRequest(table=table, dialect=dialect, location=location, scheme=scheme)
        name = _check_and_name_table(
            out, request, has_key=bool(by), count=count, has_partition_columns=bool(rest["partition_by"])
        )
    keys, stated = options.parse_columns(by)
    types, reading = options.typed_columns(rest.pop("typed")) | stated, options.reading_keywords(rest)
    rest |= {
        "sort_by": options.parse_sort_options(rest["sort_by"], rest.pop("unsorted")),
        "partition_by": rest["partition_by"] or None,
    }
    paths = options.resolve_sources(sources, rest["spill_dir"], reading["format"])
    done = write_buckets(
        paths[0] if len(paths) == 1 else paths,  # Only a lone path is recognised as the table itself.
        place,
        keys or None,
        count,
        scheme=scheme,
        types=types,
        progress=True,
        **reading,
        **rest,
    )
    ignore_signals_after_commit()
    _report_write(done)
    if name is not None:
        _print_ddl(done, name, location, dialect)


class _DdlRequest(NamedTuple):
    table: str | None
    dialect: str | None
    location: str | None
    scheme: str | None


def _read_saved_scheme(saved: str, count: int | None, scheme: str | None) -> tuple[int, str]:
    from fastpart.partitioners import SCHEMES

    partitioner = options.load_partitioner(saved, count, scheme)
    count = partitioner.num_partitions
    matching = (name for name, build in SCHEMES.items() if build(count) == partitioner)
    return count, next(matching, type(partitioner).__name__)


def _check_and_name_table(
    out: str, request: _DdlRequest, *, has_key: bool, count: int | None, has_partition_columns: bool
) -> str:
    """Return the table's name in the DDL. Refuse now what is missing, and what the DDL could not say after the work."""
    from fastpart.io.partition_paths import is_partition_folder
    from fastpart.io.storage.location import locate
    from fastpart.io.storage.uri import without_secrets
    from fastpart.layouts.folder.ddl import check_for_athena, check_spark_location, split_table_name
    from fastpart.layouts.folder.registry import SPARK
    from fastpart.layouts.folder.sql_text import quote_spark_name
    from fastpart.layouts.folder.target import WriteTarget

    folder = locate(out)
    target = WriteTarget.find(folder)
    old = target.layout
    if old is None and not has_key:
        raise click.UsageError("Missing option '--by': OUT has no manifest to take the key from")
    if count is not None or old is None:
        options.require_count(count)
    # Spark allows only letters, digits and underscores in a table's name.
    name = request.table or re.sub(
        r"\W", "_", (target.table if target.prefix else folder).name, flags=re.ASCII
    )
    for part in split_table_name(name):
        quote_spark_name(part)
    location = without_secrets(request.location or folder.spark_uri)
    scheme = request.scheme or (old.scheme if old else SPARK)
    if request.dialect == "athena":
        check_for_athena(split_table_name(name), location)
    elif request.dialect == "spark" or (request.dialect is None and scheme == SPARK):
        names = folder.names() if folder.is_folder() else ()
        is_partitioned = (
            has_partition_columns or bool(old and old.partition_by) or any(map(is_partition_folder, names))
        )
        check_spark_location(location, is_partitioned)
    return name


def _report_write(written: "BucketedTable") -> None:
    from fastpart._sizes import format_count, format_size

    layout = written.layout
    key = ", ".join(f"{column}:{layout.columns[column]}" for column in layout.by) or "none"
    show(f"scheme {layout.scheme}, {layout.num_buckets} buckets, key {key}", err=True)
    counts = f"{format_count(written.num_rows, 'row')} in {format_count(len(written.files), 'file')}"
    show(f"wrote {counts} ({format_size(written.size)})", err=True)


def _print_ddl(written: "BucketedTable", name: str, location: str | None, dialect: str | None) -> None:
    try:
        statements = written.ddl(name, location=location, dialect=dialect)
    except (TypeError, ValueError) as error:  # The rows are written, so this is no failure.
        show(f"Warning: no DDL, since {error}", err=True)
        return
    binary_output().write("".join(f"{statement};\n" for statement in statements).encode())
    sys.stdout.flush()
