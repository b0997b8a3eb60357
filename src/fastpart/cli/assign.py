"""``fastpart assign``."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from fastpart._runtime.progress import open_progress
from fastpart.cli import options
from fastpart.cli.terminal import binary_output

if TYPE_CHECKING:
    import pyarrow as pa

    from fastpart._runtime.budget import Budget
    from fastpart._runtime.progress import ProgressMeter
    from fastpart.io.scan.files import Files
    from fastpart.io.sink import Sink
    from fastpart.io.storage.location import Location

logger = logging.getLogger(__name__)

# Batches and row groups are sized as for this many threads, so that the output does not depend on the machine.
_SIZING_THREADS = 2
# Parquet sources are decoded if they have more row groups than this and those are smaller, so that they are merged.
_MAX_SMALL_ROW_GROUPS, _SMALL_ROW_GROUP_BYTES = 64, 128 << 10


@click.command(short_help="Add each row's partition as a column.")
@options.sources_argument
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
    sources: tuple[str, ...],
    by: tuple[str, ...],
    output: str | None,
    column: str,
    save_partitioner: str | None,
    **settings: Any,
) -> None:
    """Add each row's partition as a last column.

    Each SOURCE is a file, a folder, a glob, or - for standard input. They must have one format.

    \b
    Examples:
      fastpart assign orders.csv --by customer -n 200
      fastpart assign 'orders/*.parquet' --by id:bigint -n 12 --scheme kafka -o placed.parquet
    """
    import pyarrow as pa

    from fastpart._runtime.budget import Budget
    from fastpart._runtime.progress import ProgressMeter
    from fastpart.errors import RefusedKeyError
    from fastpart.io.commit.single_file import replace_atomically
    from fastpart.io.formats.registry import FALLBACK_FORMAT
    from fastpart.io.sink import Sink, wrap_without_closing
    from fastpart.io.storage.location import locate
    from fastpart.keys.buffers import from_numbers
    from fastpart.keys.names import has_column

    given_budget = Budget.of(settings["memory_limit"], settings["spill_dir"])
    budget = replace(given_budget, threads=_SIZING_THREADS)
    files = options.open_keyed(sources, by, settings)
    if has_column(files.schema.names, column):
        named = locate(sources[0]) if len(sources) == 1 and sources[0] != "-" else "the source"
        raise ValueError(
            f"{named} already has a column {column!r}; give the new one another name with --column"
        )
    output_file = locate(output) if output and output != "-" else None
    partitioner_file = locate(save_partitioner) if save_partitioner else None
    _check_outputs(files, output_file, partitioner_file)
    rows = _choose_output_types(files, output_file)
    id_field = pa.field(column, pa.int32())

    def find_partitions(batch: pa.RecordBatch, rows_before: int) -> pa.Array:
        try:
            keys = [_cast_key_column(files, key, batch.column(key)) for key in rows.keys]
            ids = partitioner.assign(pa.RecordBatch.from_arrays(keys, rows.keys), types=settings["key_types"])
        except RefusedKeyError as error:
            raise error.shifted(rows_before) from None
        return from_numbers(ids)

    prints_rows_to_terminal = output_file is None and sys.stdout.isatty()
    with open_progress(not prints_rows_to_terminal) as progress, ExitStack() as stack:
        partitioner = options.choose_partitioner(files, settings, progress)
        stack.enter_context(budget.new_task_group().ensure_task())  # So that the limit bounds its threads.
        job = _Assignment(
            rows, id_field, find_partitions, budget, ProgressMeter(progress, "Assigning", rows.size)
        )
        if partitioner_file is not None:  # It is published when the stack exits, so only if the rows are too.
            stack.enter_context(replace_atomically(partitioner_file)).write(partitioner.to_json().encode())
        if output_file is not None:
            sink = _make_sink(output_file, settings, given_budget, budget)
            job.write_file(output_file, sink, keeps_codec=settings["compression"] is None)
        else:
            sink = Sink.of(FALLBACK_FORMAT, settings["compression"])
            sink.write(lambda _: wrap_without_closing(binary_output()), job.schema, job.decode())
            sys.stdout.flush()


class _Assignment(NamedTuple):
    """A source's rows, and the new column that ``find_partitions`` makes of a batch and the number of rows before it."""

    rows: "Files"
    id_field: "pa.Field"
    find_partitions: Callable[["pa.RecordBatch", int], "pa.Array"]
    budget: "Budget"
    meter: "ProgressMeter"

    @property
    def schema(self) -> "pa.Schema":
        return self.rows.schema.append(self.id_field)

    def decode(self) -> Iterator["pa.RecordBatch"]:
        import pyarrow as pa

        schema, rows_before = self.schema, 0
        for batch in self.rows.batches(budget=self.budget, meter=self.meter):
            ids = self.find_partitions(batch, rows_before)
            rows_before += len(batch)
            yield pa.RecordBatch.from_arrays([*batch.columns, ids], schema=schema)

    def write_file(self, file: "Location", sink: "Sink", *, keeps_codec: bool) -> None:
        if sink.file_format.has_row_groups and self.rows.file_format.has_row_groups:
            from fastpart.io.copying import check_parquet_footer
            from fastpart.io.formats.parquet.copyable import read_codec

            largest = max(self.rows.files, key=lambda source: source.size).open(keeps_footer=True)
            check_parquet_footer(largest.file, largest.metadata)
            if keeps_codec:
                sink = replace(sink, compression=read_codec(largest.metadata.footer) or sink.compression)
            if self._copy_chunks(file, sink, largest.metadata.footer):
                return
        job = self
        if sink.file_format.takes_passthrough:
            others = {
                field.name: field.type for field in self.rows.schema if field.name not in self.rows.keys
            }
            job = self._replace(rows=self.rows.with_passthrough(others))
        sink.write_file(file, job.schema, job.decode())

    def _copy_chunks(self, file: "Location", sink: "Sink", footer: Any) -> bool:
        """Write the source's column chunks as they are, beside the new column's. Return False if that cannot be done."""
        from fastpart.io.copying import ChunkCopier
        from fastpart.io.formats.parquet.copyable import has_decimals_as_bytes

        # Whoever asks for delta encoding wants the source's columns to have it too.
        if sink.parquet.delta_encoding:
            return False
        num_row_groups = sum(len(source.metadata.row_groups or ()) for source in self.rows.files)
        if num_row_groups > max(_MAX_SMALL_ROW_GROUPS, self.rows.size // _SMALL_ROW_GROUP_BYTES):
            logger.debug("decoding, since the %d row groups are small, and are better merged", num_row_groups)
            return False
        sink = replace(
            sink, parquet=replace(sink.parquet, decimals_as_integers=not has_decimals_as_bytes(footer))
        )
        copier = ChunkCopier(sink, self.schema, self.budget)
        row_groups = copier.read_with_column(
            self.rows.files, self.rows.keys, self.find_partitions, self.meter
        )
        if row_groups is None:
            return False
        sink.write_file(file, self.schema, row_groups)
        return True


def _make_sink(
    file: "Location", settings: dict[str, Any], given_budget: "Budget", budget: "Budget"
) -> "Sink":
    from fastpart.io.formats.parquet.writer import ParquetOptions
    from fastpart.io.sink import Sink

    # As many row groups are encoded at once as fit in the memory that all threads have for them.
    fitting = given_budget.threads * given_budget.row_group_bytes // budget.row_group_bytes
    return Sink.for_file(
        file,
        settings["compression"],
        row_group_bytes=budget.row_group_bytes,
        parquet=ParquetOptions(delta_encoding=bool(settings["delta_encoding"])),
        threads=max(min(fitting, given_budget.threads), 1),
    )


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
    return files if keys_gain_types else files.as_stored()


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
