"""``fastpart assign``."""

import sys
from contextlib import ExitStack
from typing import Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import binary_output, progress_bar


@click.command(short_help="Add each row's partition as a column.")
@click.argument("source")
@options.by_option()
@click.option("-n", "--num-partitions", "count", type=int, metavar="N", help="The number of partitions.")
@options.partitioner_options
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
@options.compression_option
@options.delta_encoding_option
@options.memory_options
@options.reading_options
def assign(
    source: str,
    by: tuple[str, ...],
    output: str | None,
    column: str,
    save_partitioner: str | None,
    **settings: Any,
) -> None:
    """Add each row's partition as a last column. SOURCE is a Parquet, Arrow or CSV file, a folder or a glob.

    \b
    Examples:
      fastpart assign orders.csv --by customer -n 200
      fastpart assign 'orders/*.parquet' --by id:bigint -n 12 --scheme kafka -o placed.parquet
    """
    import pyarrow as pa

    from fastpart._runtime.budget import Budget
    from fastpart._runtime.progress import ProgressMeter
    from fastpart.errors import RefusedKeyError
    from fastpart.io.commit.single_file import whole_file
    from fastpart.io.formats.base import format_from_name
    from fastpart.io.formats.parquet.writer import ParquetOptions
    from fastpart.io.sink import Sink, wrap_without_closing, write_file
    from fastpart.io.storage.location import locate
    from fastpart.io.text_types import advise_null_value, with_nulls_for
    from fastpart.keys import cast_key
    from fastpart.keys.buffers import from_numbers
    from fastpart.keys.names import has_column
    from fastpart.keys.row_numbers import map_numbered

    budget = Budget.of(settings["memory_limit"], settings["spill_dir"])
    typed = options.open_keyed(source, by, settings)
    if has_column(typed.schema.names, column):
        raise ValueError(
            f"{locate(source)} already has a column {column!r}; give the new one another name with --column"
        )
    output = None if output == "-" else output
    written = [locate(path) for path in (output, save_partitioner) if path]
    for place in written:
        typed.check_apart_from(place)
    if len(written) == 2 and written[0].holds(written[1]):
        raise ValueError(f"-o and --save-partitioner both name {written[0]}; give each a file of its own")
    format = format_from_name(written[0].name) if output else "csv"
    # Columns pass through as they were, but CSV keys keep the type that was given where the output has types.
    rows = typed if typed.format == "csv" and format != "csv" else typed.as_stored()
    if format == "parquet":
        rows = rows.carried({each.name: each.type for each in rows.schema if each.name not in rows.keys})
    schema = rows.schema.append(pa.field(column, pa.int32()))

    def cast(values: pa.Array, key: str) -> pa.Array:
        kind = typed.schema.field(key).type
        if typed.format == "csv" and values.type != kind:
            values = with_nulls_for(values, kind, typed.files[0].csv.null_value)
        try:
            return cast_key(values, kind, key)
        except RefusedKeyError as error:
            advice = advise_null_value(values[error.row].as_py()) if typed.format == "csv" else ""
            raise RefusedKeyError(key, error.row, error.problem + advice) from None

    def with_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = [cast(batch.column(key), key) for key in rows.keys]
        ids = partitioner.assign(pa.RecordBatch.from_arrays(keys, rows.keys), types=settings["key_types"])
        return pa.RecordBatch.from_arrays([*batch.columns, from_numbers(ids)], schema=schema)

    with progress_bar(wanted=bool(output) or not sys.stdout.isatty()) as progress, ExitStack() as stack:
        partitioner = options.choose_partitioner(typed, settings, progress)
        meter = ProgressMeter(progress, "Assigning", rows.size)
        batches = map_numbered(with_ids, rows.batches(budget=budget, meter=meter))
        if save_partitioner:
            stack.enter_context(whole_file(save_partitioner)).write(partitioner.to_json().encode())
        if output:
            style = ParquetOptions(delta_encoding=bool(settings["delta_encoding"]))
            write_file(
                written[0],
                schema,
                batches,
                settings["compression"],
                row_group_bytes=budget.row_group,
                parquet=style,
            )
        else:
            Sink.of("csv", settings["compression"]).write(
                lambda _: wrap_without_closing(binary_output()), schema, batches
            )
            sys.stdout.flush()
