"""Options that several commands share, and what they stand for."""

from collections.abc import Callable, Sequence
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastpart._checks import MAX_JAVA_INT, check_choice
from fastpart.cli.terminal import show

if TYPE_CHECKING:
    from fastpart.io import Progress, Source
    from fastpart.partitioners import Partitioner

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _together(*options: Decorator) -> Decorator:
    def add_all(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


def by_option(*, required: bool = True) -> Decorator:
    return click.option(
        "--by",
        metavar="COL[:TYPE]",
        multiple=True,
        required=required,
        help="A key column, and its type in Spark if the file does not say. Repeat for several, in order.",
    )


def count_option(help: str) -> Decorator:
    return click.option("-n", "--num-partitions", "count", type=int, metavar="N", help=help)


memory_option = click.option(
    "--memory-limit",
    metavar="SIZE",
    help="Spill to disk past this, such as 512MB.  [default: half the memory]",
)
partitioner_options = _together(
    count_option("The number of partitions."),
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
)
unplaced_option = click.option(
    "--keep-unplaced", is_flag=True, help="Give -1 to keys with no fixed place, such as nulls under kafka."
)
reading_options = _together(
    click.option(
        "--format",
        type=click.Choice(["parquet", "arrow", "csv", "text"]),
        help="The format of SOURCE.  [default: by its name]",
    ),
    click.option(
        "--delimiter", metavar="CHAR", help="The CSV separator, or 'tab'.  [default: from the header]"
    ),
    click.option("--encoding", metavar="NAME", default="utf-8", show_default=True, help="Of CSV and text."),
    click.option("--skip-rows", metavar="N", default=0, help="Lines above the CSV header."),
)


def parse_columns(specs: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Split each ``COL[:TYPE]`` into the names, and the types that were given. Names and types may hold colons."""
    from fastpart.keys import parse_type

    names, types = [], {}
    seen: dict[str, Any] = {}
    for spec in specs:
        errors, kind = [], None
        for at in (at for at, char in enumerate(spec) if char == ":"):
            try:
                if spec[at + 1 :]:
                    types[spec[:at]] = kind = parse_type(spec[at + 1 :])
                names.append(spec[:at])
                break
            except (ValueError, TypeError) as error:
                errors.append(error)
        else:
            if errors:
                raise ValueError(f"{errors[0]}. If the column itself is named {spec!r}, end it with a colon")
            names.append(spec)
        if seen.setdefault(names[-1].strip().lower(), kind) != kind:
            raise ValueError(f"column {names[-1]!r} is named twice, with unlike types")
    return names, types


def open_keyed(
    path: str,
    by: Sequence[str],
    *,
    format: str | None,
    delimiter: str | None,
    encoding: str,
    skip_rows: int,
    typed: Sequence[str] = (),
    infer_types: bool = False,
) -> "Source":
    """Open SOURCE with its keys, and any other ``typed`` columns, cast to the types given."""
    from fastpart.io import CsvOptions, open_source

    keys, key_types = parse_columns(by)
    names, types = parse_columns(typed)
    if untyped := [name for name in names if name not in types]:
        raise click.UsageError(f"--type takes COL:TYPE, got {untyped[0]!r}")
    csv = CsvOptions("\t" if delimiter in ("tab", r"\t") else delimiter, encoding, skip_rows)
    return open_source(
        path, format=format, csv=csv, keys=keys, types=types | key_types, infer_types=infer_types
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
    source: "Source",
    count: int | None,
    scheme: str | None,
    saved: str | None,
    keep_unplaced: bool,
    progress: "Progress | None",
) -> "Partitioner":
    """Build the partitioner that the options ask for. The range scheme reads the keys to find its bounds."""
    from fastpart.io import Meter
    from fastpart.partitioners import SCHEMES, RangePartitioner

    if saved is not None:
        return load_partitioner(saved, count, scheme)
    count, scheme = require_count(count), scheme or "spark-sql"
    check_choice(scheme, "--scheme", [*SCHEMES, "range"])
    if scheme == "range":
        keys = source.reader(source.keys, meter=Meter(progress, "Finding bounds", source.size))
        return RangePartitioner.fit(keys, count, order="sql")
    build: Callable[..., Partitioner] = SCHEMES[scheme]
    return (
        build(count, unplaced=-1)
        if keep_unplaced and "unplaced" in signature(build).parameters
        else build(count)
    )


def announce(source: "Source", scheme: str, count: int, parts: str = "partitions") -> None:
    """Say on stderr what decides the answer, since another scheme or type gives other partitions."""
    from fastpart.keys import spark_type_name

    def described(name: str) -> str:
        kind = source.schema.field(name).type
        try:
            return f"{name}:{spark_type_name(kind)}"
        except (TypeError, ValueError):  # Other systems have types that Spark lacks.
            return f"{name}:{kind}"

    show(f"scheme {scheme}, {count} {parts}, key {', '.join(map(described, source.keys))}", err=True)
