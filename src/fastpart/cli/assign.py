"""``fastpart assign``."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import progress_bar

if TYPE_CHECKING:
    import pyarrow as pa

    from fastpart.io import Meter, Source
    from fastpart.partitioners import Partitioner


@click.command(short_help="Add each row's partition as a column.")
@click.argument("source")
@options.by_option()
@options.partitioner_options
@options.unplaced_option
@click.option(
    "-o", "--output", metavar="OUT", help="A .parquet, .arrow or .csv file.  [default: CSV on stdout]"
)
@click.option(
    "--column", metavar="NAME", default="partition", show_default=True, help="The new column's name."
)
@click.option(
    "--save-partitioner",
    metavar="FILE.json",
    help="Keep the partitioner, such as range's bounds, for --partitioner.",
)
@options.reading_options
def assign(
    source: str,
    by: tuple[str, ...],
    count: int | None,
    scheme: str | None,
    saved: str | None,
    keep_unplaced: bool,
    output: str | None,
    column: str,
    save_partitioner: str | None,
    **reading: Any,
) -> None:
    """Add each row's partition as a last column. SOURCE is a Parquet, Arrow or CSV file, a folder or a glob.

    \b
    Examples:
      fastpart assign orders.csv --by customer -n 200
      fastpart assign 'orders/*.parquet' --by id:bigint -n 12 --scheme kafka -o placed.parquet
    """
    import pyarrow as pa

    from fastpart import io
    from fastpart.keys.names import find_column

    typed = options.open_keyed(source, by, **reading)
    if column.strip().lower() in (name.strip().lower() for name in typed.schema.names):
        raise ValueError(
            f"{source} already has a column {column!r}; give the new one another name with --column"
        )
    output = None if output == "-" else output
    written = [io.locate(path) for path in (output, save_partitioner) if path]
    for place in written:
        typed.check_apart_from(place)
    if len(written) == 2 and written[0].holds(written[1]):
        raise ValueError(f"-o and --save-partitioner both name {output}; give each a file of its own")
    format = io.format_from_name(io.locate(output).name) if output else "csv"
    key_types = {key: typed.schema.field(find_column(typed.schema.names, key)).type for key in typed.keys}
    # Columns pass through as they were, but CSV keys keep the type that was given where the output has types.
    rows = typed if typed.format == "csv" and format != "csv" else typed.as_stored()
    schema = rows.schema.append(pa.field(column, pa.int32()))
    with progress_bar(wanted=bool(output) or not sys.stdout.isatty()) as progress:
        partitioner = options.choose_partitioner(typed, count, scheme, saved, keep_unplaced, progress)
        partitioner.assign(pa.schema([(key, key_types[key]) for key in typed.keys]).empty_table())
        options.announce(
            typed, type(partitioner).__name__ if saved else scheme or "spark-sql", partitioner.num_partitions
        )
        batches = _with_ids(rows, key_types, partitioner, schema, io.Meter(progress, "Assigning", rows.size))
        with ExitStack() as stack:
            if save_partitioner:
                stack.enter_context(io.whole_file(save_partitioner)).write(partitioner.to_json().encode())
            if output:
                io.write_file(output, schema, batches)
            else:
                io.write_batches(sys.stdout.buffer, schema, batches, "csv")
                sys.stdout.flush()


def _with_ids(
    rows: "Source",
    key_types: "dict[str, pa.DataType]",
    partitioner: "Partitioner",
    schema: "pa.Schema",
    meter: "Meter",
) -> "Iterator[pa.RecordBatch]":
    import pyarrow as pa

    from fastpart.keys import RefusedKeyError, cast_key

    rows_before = 0
    for batch in rows.batches(meter=meter):
        try:
            keys = [cast_key(batch.column(key), key_types[key], key) for key in rows.keys]
            ids = partitioner.assign(pa.RecordBatch.from_arrays(keys, rows.keys))
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None
        rows_before += batch.num_rows
        yield pa.RecordBatch.from_arrays([*batch.columns, pa.array(ids)], schema=schema)
