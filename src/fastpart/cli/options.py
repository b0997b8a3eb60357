"""Options that several commands share, and what they stand for."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastpart._checks import MAX_JAVA_INT, check_choice, require
from fastpart.cli.terminal import show
from fastpart.io.formats.registry import FORMATS, get_format
from fastpart.io.formats.unsupported import refuse_unsupported_format
from fastpart.io.options import CsvKeywords, ReadOptions

if TYPE_CHECKING:
    from fastpart._runtime.progress import Progress
    from fastpart.io.scan.files import Files
    from fastpart.io.storage.location import Location
    from fastpart.partitioners import Partitioner

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _FormatChoice(click.Choice):  # type: ignore[type-arg]
    """Answers ORC and Avro with advice, and not with the list of formats."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            refuse_unsupported_format(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return super().convert(value, param, ctx)


def _combine(*options: Decorator) -> Decorator:
    def add_all(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


sources_argument = click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)


def by_option(*, required: bool = True) -> Decorator:
    return click.option(
        "--by",
        metavar="COL[:TYPE]",
        multiple=True,
        required=required,
        help="A key column, and its type in Spark if the file does not say. Repeat for several, in order.",
    )


memory_options = _combine(
    click.option(
        "--memory-limit",
        metavar="SIZE",
        help="Spill to disk past this, such as 512MB.  [default: half the memory]",
    ),
    click.option(
        "--spill-dir",
        metavar="FOLDER",
        help="Where to spill.  [default: beside a local table, else the temporary folder]",
    ),
)
catalog_option = click.option(
    "--catalog",
    metavar="NAME",
    help="Take the table as an Iceberg table's name in this catalog of PyIceberg's configuration.",
)
table_options = _combine(
    click.option(
        "--scheme",
        metavar="NAME",
        help="The layout: spark-sql, hive-v1 or hive-v2.  [default: the manifest's, or spark-sql]",
    ),
    catalog_option,
)
typing_options = _combine(
    click.option(
        "--type",
        "typed",
        metavar="COL:TYPE",
        multiple=True,
        help="Store a column as this type. Repeat for several.",
    ),
    click.option(
        "--infer-types", is_flag=True, help="Infer the types of other CSV columns, which else stay text."
    ),
)
compression_option = click.option(
    "--compression",
    metavar="CODEC",
    help="For Parquet: snappy (the default for new data), zstd, gzip or none.",
)
delta_encoding_option = click.option(
    "--delta-encoding/--no-delta-encoding",
    default=None,
    help="Whether Parquet may use DELTA_BINARY_PACKED, which some readers fail on.  [default: only in Spark's layout]",
)
partitioner_options = _combine(
    click.option(
        "--scheme",
        metavar="NAME",
        help="spark-sql (the default: repartition and bucketBy), spark-rdd, pyspark, range, kafka, kafka-crc32, "
        "kafka-fnv1a, iceberg, hive-v1, hive-v2 or flink.",
    ),
    click.option(
        "--partitioner",
        "saved",
        metavar="FILE.json",
        help="A partitioner's JSON, in place of --scheme and -n.",
    ),
    click.option(
        "--keep-unplaced",
        is_flag=True,
        help="Give -1 to keys with no fixed place, such as nulls under kafka.",
    ),
)
reading_options = _combine(
    click.option(
        "--format",
        type=_FormatChoice(FORMATS),
        help="The format of SOURCE.  [default: by its name, or its first bytes]",
    ),
    click.option(
        "--delimiter", metavar="CHAR", help="The CSV separator, or 'tab'.  [default: from the header]"
    ),
    click.option("--encoding", metavar="NAME", default="utf-8", show_default=True, help="Of CSV and text."),
    click.option("--skip-rows", metavar="N", default=0, help="Lines above the CSV header."),
    click.option(
        "--header/--no-header",
        default=True,
        help="Without one, CSV columns are _c0, _c1 and so on, as in Spark.",
    ),
    click.option(
        "--escape",
        metavar="CHAR",
        help="What stands before a quote within quotes: '\\' from Spark, else '\"'.",
    ),
    click.option(
        "--null-value", metavar="TEXT", help="What stands for null in CSV, such as '\\N', NULL or NA."
    ),
)


def parse_columns(specs: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Split each ``COL[:TYPE]`` into the names, and the types that were given. Names and types may hold colons."""
    from fastpart.keys import parse_type

    names, types = [], {}
    first_types: dict[str, Any] = {}
    for spec in specs:
        name, type_name = _split_column(spec)
        names.append(name)
        if type_name:
            types[name] = type_name
        data_type = parse_type(type_name) if type_name else None
        if first_types.setdefault(name.strip().lower(), data_type) != data_type:
            raise ValueError(f"column {name!r} is named twice, with different types")
    return names, types


def _split_column(spec: str) -> tuple[str, str]:
    """Split at the first colon that a type, or nothing, follows."""
    from fastpart.keys import parse_type

    errors = []
    for position, char in enumerate(spec):
        if char == ":":
            name, type_name = spec[:position], spec[position + 1 :]
            try:
                if type_name:
                    parse_type(type_name)
                return name, type_name
            except (ValueError, TypeError) as error:
                errors.append(error)
    if errors:
        raise ValueError(f"{errors[0]}. If the column itself is named {spec!r}, end it with a colon")
    return spec, ""


def parse_keys(texts: Sequence[str], num_columns: int) -> list[Any]:
    """A key of several columns is a line of CSV, in which an empty field is null."""
    if num_columns == 1:
        return list(texts)
    return [tuple(part or None for part in row) for row in csv.reader(texts)]


def load_table(name: str, catalog: str | None) -> Any:
    """Return a table's path as it is, or the PyIceberg table of that name."""
    if catalog is None:
        return name
    require("pyiceberg", "iceberg")
    from pyiceberg.catalog import load_catalog

    try:
        return load_catalog(catalog).load_table(name)
    except Exception as error:  # Each kind of catalog has errors of its own.
        raise ValueError(f"cannot load {name} from the catalog {catalog}: {error}") from error


def typed_columns(specs: Sequence[str]) -> dict[str, Any]:
    names, types = parse_columns(specs)
    if untyped := [name for name in names if name not in types]:
        raise click.UsageError(f"--type takes COL:TYPE, got {untyped[0]!r}")
    return types


def parse_sort_options(sort_by: Sequence[str], unsorted: bool) -> Sequence[str] | None:
    if sort_by and unsorted:
        raise click.UsageError("give --sort-by or --unsorted, not both")
    return sort_by or ([] if unsorted else None)


def reading_keywords(settings: dict[str, Any]) -> dict[str, Any]:
    """Take `reading_options` out of a command's settings, as the library's keywords."""
    taken = {name: settings.pop(name) for name in ("format", *CsvKeywords.__optional_keys__)}
    return taken | {"delimiter": "\t"} if taken["delimiter"] in ("tab", r"\t") else taken


def resolve_sources(
    sources: Sequence[str], spill_dir: str | None, format: str | None = None
) -> list["str | Location"]:
    """Return the sources with a file in place of ``-``. It holds standard input, and lasts until the command ends."""
    if "-" not in sources:
        return list(sources)
    if sources.count("-") > 1:
        raise click.UsageError("- is given twice, but standard input can be read only once")
    from fastpart.cli.standard_input import save_standard_input

    saving = save_standard_input(spill_dir, may_be_binary=not (format and get_format(format).is_text))
    saved = click.get_current_context().with_resource(saving)
    return [saved if source == "-" else source for source in sources]


def open_keyed(sources: Sequence[str], by: Sequence[str], settings: dict[str, Any]) -> "Files":
    """Open SOURCE with its keys, and any other typed columns, cast to the types given. Its options leave ``settings``."""
    from fastpart._runtime.budget import Budget
    from fastpart.io.scan.files import open_files
    from fastpart.io.scan.inferred_types import check_keys

    keys, stated = parse_columns(by)
    types = typed_columns(settings.pop("typed", ()))
    keywords: Any = reading_keywords(settings)
    reading = ReadOptions.of(keywords.pop("format"), None, keywords, settings.pop("infer_types", False))
    paths = resolve_sources(sources, settings["spill_dir"], reading.format)
    reading = reading.within(Budget.of(settings["memory_limit"], settings["spill_dir"]))
    files = open_files(paths, replace(reading, types_by_position=True), keys, types | stated)
    settings["key_types"] = list(map(stated.get, keys))  # As spelled, which may say more than Arrow's.
    check_keys(files, files.keys)
    return replace(
        files,
        inferred_types={
            name: checks for name, checks in files.inferred_types.items() if name not in files.keys
        },
    )


def load_partitioner(saved: str, count: int | None, scheme: str | None) -> "Partitioner":
    from fastpart.partitioners import Partitioner

    if count is not None or scheme is not None:
        raise click.UsageError("--partitioner stands in for --scheme and -n; give one or the other")
    try:
        return Partitioner.from_json(Path(saved).read_text(encoding="utf-8-sig"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read a partitioner from {saved}: {error}") from error


def require_count(count: int | None) -> int:
    if count is None:
        raise click.UsageError("give the number of partitions with -n, or a --partitioner file")
    if not 1 <= count <= MAX_JAVA_INT:
        raise click.UsageError(f"-n must be between 1 and {MAX_JAVA_INT}, got {count}")
    return count


def choose_partitioner(
    source: "Files", settings: dict[str, Any], progress: "Progress | None"
) -> "Partitioner":
    """Build and announce the partitioner that the options ask for. The range scheme reads the keys to find its bounds."""
    from fastpart._runtime.progress import ProgressMeter
    from fastpart.io.scan.inferred_types import check_keys
    from fastpart.partitioners import SCHEMES, RangePartitioner

    count, scheme, saved = settings["count"], settings["scheme"], settings["saved"]
    if saved is not None:
        partitioner = load_partitioner(saved, count, scheme)
        scheme = type(partitioner).__name__
    elif scheme == "range":
        keys = source.batches(source.keys, meter=ProgressMeter(progress, "Finding bounds", source.size))
        limits = {name: settings[name] for name in ("memory_limit", "spill_dir")}
        partitioner = RangePartitioner.fit(keys, require_count(count), order="sql", **limits)
    else:
        scheme = scheme or "spark-sql"
        check_choice(scheme, "--scheme", [*SCHEMES, "range"])
        build: Callable[..., Partitioner] = SCHEMES[scheme]
        if settings["keep_unplaced"] and "unplaced" in signature(build).parameters:
            partitioner = build(require_count(count), unplaced=-1)
        else:
            partitioner = build(require_count(count))
    check_keys(source, source.keys, settings["key_types"], partitioner)
    announce(source, scheme, partitioner.num_partitions)
    return partitioner


def announce(source: "Files", scheme: str, count: int) -> None:
    """Say on stderr what decides the answer, since another scheme or type gives other partitions."""
    from fastpart.keys import spark_type_name

    def describe_key(name: str) -> str:
        data_type = source.schema.field(name).type
        try:
            return f"{name}:{spark_type_name(data_type)}"
        except (TypeError, ValueError):  # Other systems have types that Spark lacks.
            return f"{name}:{data_type}"

    show(f"scheme {scheme}, {count} partitions, key {', '.join(map(describe_key, source.keys))}", err=True)
