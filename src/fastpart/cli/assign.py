"""``fastpart assign``."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click

from fastpart.cli import options
from fastpart.cli.terminal import binary_output, progress_bar

if TYPE_CHECKING:
    import pyarrow as pa

    from fastpart.io.scan.files import Files
    from fastpart.io.storage.location import Location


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
    from fastpart.io.commit.single_file import replace_atomically
    from fastpart.io.formats.parquet.writer import ParquetOptions
    from fastpart.io.formats.registry import FALLBACK_FORMAT
    from fastpart.io.sink import Sink, wrap_without_closing, write_file
    from fastpart.io.storage.location import locate
    from fastpart.keys.buffers import from_numbers
    from fastpart.keys.names import has_column
    from fastpart.keys.row_numbers import map_with_row_offsets

    budget = Budget.of(settings["memory_limit"], settings["spill_dir"])
    files = options.open_keyed(source, by, settings)
    if has_column(files.schema.names, column):
        raise ValueError(
            f"{locate(source)} already has a column {column!r}; give the new one another name with --column"
        )
    output_file = locate(output) if output and output != "-" else None
    partitioner_file = locate(save_partitioner) if save_partitioner else None
    _check_outputs(files, output_file, partitioner_file)
    rows = _choose_output_types(files, output_file)
    schema = rows.schema.append(pa.field(column, pa.int32()))

    def add_partition_ids(batch: pa.RecordBatch) -> pa.RecordBatch:
        keys = [_cast_key_column(files, key, batch.column(key)) for key in rows.keys]
        ids = partitioner.assign(pa.RecordBatch.from_arrays(keys, rows.keys), types=settings["key_types"])
        return pa.RecordBatch.from_arrays([*batch.columns, from_numbers(ids)], schema=schema)

    prints_rows_to_terminal = output_file is None and sys.stdout.isatty()
    with progress_bar(wanted=not prints_rows_to_terminal) as progress, ExitStack() as stack:
        partitioner = options.choose_partitioner(files, settings, progress)
        meter = ProgressMeter(progress, "Assigning", rows.size)
        batches = map_with_row_offsets(add_partition_ids, rows.batches(budget=budget, meter=meter))
        if partitioner_file is not None:  # It is published when the stack exits, so only if the rows are too.
            stack.enter_context(replace_atomically(partitioner_file)).write(partitioner.to_json().encode())
        if output_file is not None:
            write_file(
                output_file,
                schema,
                batches,
                settings["compression"],
                row_group_bytes=budget.row_group_bytes,
                parquet=ParquetOptions(delta_encoding=bool(settings["delta_encoding"])),
            )
        else:
            sink = Sink.of(FALLBACK_FORMAT, settings["compression"])
            sink.write(lambda _: wrap_without_closing(binary_output()), schema, batches)
            sys.stdout.flush()


def _check_outputs(
    files: "Files", output_file: "Location | None", partitioner_file: "Location | None"
) -> None:
    """Refuse outputs that would replace an input, or each other."""
    for location in (output_file, partitioner_file):
        if location is not None:
            files.check_apart_from(location)
    if output_file is not None and partitioner_file is not None and output_file.contains(partitioner_file):
        raise ValueError(f"-o and --save-partitioner both name {output_file}; give each a file of its own")


def _choose_output_types(files: "Files", output_file: "Location | None") -> "Files":
    """Columns are copied as they are stored, but CSV keys take the type that was given if the output stores types."""
    from fastpart.io.formats.access import format_from_name
    from fastpart.io.formats.registry import FALLBACK_FORMAT, get_format

    format = FALLBACK_FORMAT if output_file is None else format_from_name(output_file.name)
    if format is None:  # Writing it will fail, with an error that says how to name it.
        return files
    output_format = get_format(format)
    keys_gain_types = output_format.stores_types and not files.file_format.stores_types
    rows = files if keys_gain_types else files.as_stored()
    if output_format.takes_passthrough:
        rows = rows.with_passthrough(
            {field.name: field.type for field in rows.schema if field.name not in rows.keys}
        )
    return rows


def _cast_key_column(files: "Files", key: str, values: "pa.Array") -> "pa.Array":
    """Cast a key column, which may have been read as it is stored, to the type that it is hashed as."""
    from fastpart.errors import RefusedKeyError
    from fastpart.io.text_types import advise_null_value, with_nulls_for
    from fastpart.keys import cast_key

    key_type = files.schema.field(key).type
    is_untyped_text = not files.file_format.stores_types
    if is_untyped_text and values.type != key_type:
        values = with_nulls_for(values, key_type, files.files[0].csv.null_value)
    try:
        return cast_key(values, key_type, key)
    except RefusedKeyError as error:
        advice = advise_null_value(values[error.row].as_py()) if is_untyped_text else ""
        raise RefusedKeyError(key, error.row, error.problem + advice) from None
