"""``fastpart delete`` and ``upsert``."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from fastpart.cli import options
from fastpart.cli.conditions import parse_comparison
from fastpart.cli.terminal import ignore_signals_after_commit, show

if TYPE_CHECKING:
    import pyarrow as pa

    from fastpart._runtime.budget import Budget
    from fastpart.io.storage.location import Location


@click.command(short_help="Delete the rows of a bucketed table that have some keys.")
@click.argument("path", metavar="TABLE")
@click.argument("keys", metavar="[KEY]...", nargs=-1)
@click.option(
    "--keys-from",
    metavar="FILE",
    help="Also take keys from this file, or - for standard input: one on each line, or the key's columns of a table.",
)
@click.option(
    "--where",
    metavar="COL=VALUE",
    multiple=True,
    help="Delete only such rows. It takes != < <= > >= too, and VALUE may be in quotes. Repeat for several, which must all hold.",
)
@options.catalog_option
@options.memory_options
def delete(
    path: str,
    keys: tuple[str, ...],
    keys_from: str | None,
    where: tuple[str, ...],
    catalog: str | None,
    **limits: Any,
) -> None:
    """Delete the rows of TABLE that have any KEY, in one commit. Only the files that hold one are written again.

    A key of several columns is a line of CSV. Put -- before a key that starts with a minus.

    \b
    Example:
      fastpart delete orders 17 99
      fastpart delete events --where 'day<2026-01-01'
    """
    import pyarrow as pa

    from fastpart._runtime.budget import Budget
    from fastpart.buckets.change import delete as deleting
    from fastpart.buckets.lookup import read_wanted_keys
    from fastpart.buckets.table import open_table

    if not keys and keys_from is None and not where:
        raise click.UsageError("give a KEY, --keys-from or --where")
    place = options.load_table(path, catalog)
    table = open_table(place)
    by, given = table.layout.by, []
    if keys:
        given.append(options.parse_keys(keys, len(by)))
    if keys_from is not None:
        (file,) = options.resolve_sources([keys_from], limits["spill_dir"])
        given.append(_read_keys(file, by, Budget.of(limits["memory_limit"], limits["spill_dir"])))
    wanted = pa.concat_tables(read_wanted_keys(each, table.schema, by) for each in given) if given else None
    condition = (
        reduce(operator.and_, (_build_filter(text, table.schema) for text in where)) if where else None
    )
    changes = deleting.delete(place, wanted, where=condition, progress=True, **limits)
    ignore_signals_after_commit()
    show(str(changes))


def _read_keys(path: "str | Location", by: list[str], budget: "Budget") -> Any:
    """A file of text has one key on each line, and may start with the key's names. Any other has the key's columns.

    An empty line or row is skipped. It would otherwise stand for null, and delete all the rows that have no key.
    """
    import pyarrow as pa

    from fastpart.io.formats.access import format_from_name
    from fastpart.io.formats.registry import get_format
    from fastpart.io.options import ReadOptions
    from fastpart.io.scan.files import open_files

    format = format_from_name(path) if isinstance(path, str) else _detect_format_of_keys(path, by)
    if format and get_format(format).stores_column_names:
        files = open_files(path, ReadOptions().within(budget), by)
        keys = pa.Table.from_batches(
            files.batches(files.keys), pa.schema(map(files.schema.field, files.keys))
        )
        return keys.filter(reduce(operator.or_, map(_mark_filled, keys.columns)))
    batches = open_files(path, ReadOptions("text")).batches()
    lines = [line for batch in batches for line in batch.column(0).to_pylist() if line and line.strip()]
    if lines and lines[0].strip().lower() == ",".join(by).lower():
        del lines[0]
    return options.parse_keys(lines, len(by))


def _detect_format_of_keys(file: "Location", by: list[str]) -> str | None:
    """Standard input has no name to tell CSV from lines of keys. It is CSV if its first line names the key's columns."""
    from fastpart.io.formats.access import detect_format
    from fastpart.io.formats.registry import FALLBACK_FORMAT
    from fastpart.io.options import ReadOptions
    from fastpart.io.scan.files import open_files

    format = detect_format(file)
    if format == FALLBACK_FORMAT:
        try:
            open_files(file, ReadOptions(format), by)
        except ValueError:
            return None
    return format


def _mark_filled(column: "pa.ChunkedArray") -> Any:
    import pyarrow as pa

    from fastpart import _compute as pc
    from fastpart._arrow.take import to_mask

    return to_mask(
        pc.not_equal(pc.utf8_trim_whitespace(column), "") if column.type == pa.string() else column.is_valid()
    )


def _build_filter(text: str, schema: "pa.Schema") -> Any:
    from fastpart import _compute as pc
    from fastpart.keys.columns import read_column
    from fastpart.keys.names import resolve_names
    from fastpart.keys.types import plain_type

    given_name, compare, value = parse_comparison(text, "--where")
    (name,) = resolve_names(schema.names, [given_name])
    literal = read_column([value], plain_type(schema.field(name).type), name)[0]
    return compare(pc.field(name), literal)


@click.command(short_help="Apply new, changed and deleted rows to a bucketed table.")
@options.sources_argument
@click.argument("path", metavar="TABLE")
@click.option(
    "--on",
    metavar="COL",
    multiple=True,
    required=True,
    help="A column that identifies a row. Repeat for several; the bucket key must be one.",
)
@click.option(
    "--latest-by",
    metavar="COL[:TYPE]",
    help="Of rows with the same --on values, keep the greatest in this column.",
)
@click.option(
    "--delete-where",
    metavar="COL=VALUE",
    help="A source row with this text in this column deletes its match.",
)
@click.option("--add-columns", is_flag=True, help="Add SOURCE's other columns to the table.")
@options.catalog_option
@options.memory_options
@options.compression_option
@options.delta_encoding_option
@options.typing_options
@options.reading_options
def upsert(
    sources: tuple[str, ...],
    path: str,
    on: tuple[str, ...],
    latest_by: str | None,
    delete_where: str | None,
    catalog: str | None,
    typed: tuple[str, ...],
    **settings: Any,
) -> None:
    """Apply the changes in SOURCE to TABLE, in one commit.

    A source row replaces the stored rows that have the same --on values, or is inserted if there are none.
    A SOURCE of - is standard input.

    \b
    Example:
      fastpart upsert changes.csv orders --on id --latest-by seen:timestamp --delete-where op=D
    """
    from fastpart._runtime.budget import Budget
    from fastpart.buckets.change import upsert as upserting

    latest_names, latest_types = options.parse_columns([] if latest_by is None else [latest_by])
    reading = options.reading_keywords(settings)
    place = options.load_table(path, catalog)
    paths = options.resolve_sources(sources, settings["spill_dir"], reading["format"])
    budget = Budget.of(settings["memory_limit"], settings["spill_dir"])
    changes = upserting.upsert(
        paths,
        place,
        list(on),
        latest_by=latest_names[0] if latest_names else None,
        delete_where=None
        if delete_where is None
        else _parse_delete_marker(delete_where, paths, reading, budget),
        types=options.typed_columns(typed) | latest_types,
        progress=True,
        **reading,
        **settings,
    )
    ignore_signals_after_commit()
    show(str(changes))


def _parse_delete_marker(
    text: str, sources: Sequence["str | Location"], reading: dict[str, Any], budget: "Budget"
) -> Any:
    import pyarrow as pa

    from fastpart import _compute as pc
    from fastpart.io.options import ReadOptions
    from fastpart.io.scan.files import open_files

    given_name, compare, value = parse_comparison(text, "--delete-where")
    if compare is not operator.eq:
        raise click.UsageError(f"--delete-where takes COL=VALUE, got {text!r}")
    csv_options: Any = {name: value for name, value in reading.items() if name != "format"}
    for_names = ReadOptions.of(reading["format"], None, csv_options, False).within(budget, keeps_rows=False)
    (name,) = open_files(list(sources), for_names, [given_name]).keys
    return pc.field(name).cast(pa.string()) == value
