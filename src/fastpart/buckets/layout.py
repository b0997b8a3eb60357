"""What defines a bucketed table: its layout, its manifest, its file names and its DDL."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

from fastpart._checks import check_count
from fastpart.io import Location
from fastpart.io.manifest import MANIFEST, MANIFEST_VERSION, read_manifest

SCHEME = "spark-sql"
MAX_BUCKETS = 100_000  # The default of spark.sql.sources.bucketing.maxBuckets.
# Spark's BucketingUtils takes the last such number.
_BUCKET = re.compile(r".*_([0-9]+)(?:\..*)?")


def bucket_of(file_name: str) -> int | None:
    """Return the bucket that Spark reads from a file's name.

    >>> bucket_of("part-00000-x_00003.c000.snappy.parquet"), bucket_of("part-3.parquet")
    (3, None)
    """
    match = _BUCKET.fullmatch(file_name)
    return int(match[1]) if match else None


def file_name(job: str, bucket: int | None, number: int, codec: str) -> str:
    """Return the name that Spark would give to a bucket's ``number``-th file, or to a file of no bucket."""
    ending = f"c{number:03d}{ {'none': '', 'gzip': '.gz'}.get(codec, '.' + codec) }.parquet"
    return (
        f"part-00000-{job}-{ending}" if bucket is None else f"part-{bucket:05d}-{job}_{bucket:05d}.{ending}"
    )


@dataclass(frozen=True)
class Layout:
    """All that Spark must be told of a table, and that two writes must share."""

    columns: dict[str, str]  # Spark's type by name, with the partition columns last.
    by: list[str]
    num_buckets: int
    sort_by: list[str]
    partition_by: list[str]
    scheme: str = SCHEME

    def __post_init__(self) -> None:
        check_count(self.num_buckets, "the number of buckets", high=MAX_BUCKETS)
        if self.scheme != SCHEME:
            raise ValueError(
                f"only the scheme {SCHEME!r} has a file layout that is checked against a real reader; got {self.scheme!r}"
            )
        if not all(isinstance(kind, str) for kind in self.columns.values()) or not self.by:
            raise ValueError("a layout needs typed columns and at least one key")
        for role in ("by", "sort_by", "partition_by"):
            names = getattr(self, role)
            if not isinstance(names, list) or len(set(names) & set(self.columns)) != len(names):
                raise ValueError(f"{role} must name columns of the table, each once; got {names}")
        for name in self.partition_by:
            if name in self.by or name in self.sort_by:
                raise ValueError(
                    f"Spark does not let partition column {name!r} be a bucket or sort column too"
                )

    def write(self, folder: Location) -> None:
        manifest = json.dumps({"version": MANIFEST_VERSION, **asdict(self)}, indent=1)
        (folder / MANIFEST).write_bytes(manifest.encode() + b"\n")

    @classmethod
    def read(cls, folder: Location) -> "Layout | None":
        """Return the layout in a folder's manifest, or None if it has none."""
        return read_manifest(folder, lambda members: cls(**members))

    def differences(self, new: "Layout") -> list[str]:
        """Say what keeps the rows of ``new`` from joining this table. The order of columns is free."""
        found = [
            f"{part.name} is {getattr(self, part.name)!r} there but {getattr(new, part.name)!r} here"
            for part in fields(self)
            if part.name != "columns" and getattr(self, part.name) != getattr(new, part.name)
        ]
        return found + [
            f"column {name!r} is {self.columns.get(name, 'missing')} there but {new.columns.get(name, 'missing')} here"
            for name in self.columns | new.columns
            if self.columns.get(name) != new.columns.get(name)
        ]

    def ddl(self, name: str | Sequence[str], location: str) -> list[str]:
        table = quote_table(name)

        def listed(clause: str, names: list[str]) -> str:
            return f"{clause} ({', '.join(map(quote_name, names))}) " if names else ""

        columns = ",\n".join(f"  {quote_name(column)} {kind}" for column, kind in self.columns.items())
        create = (
            f"CREATE TABLE {table} (\n{columns}\n) USING parquet\n"
            f"{listed('PARTITIONED BY', self.partition_by)}{listed('CLUSTERED BY', self.by)}"
            f"{listed('SORTED BY', self.sort_by)}INTO {self.num_buckets} BUCKETS\n"
            f"LOCATION {_quote_text(location)}"
        )
        return [create, f"MSCK REPAIR TABLE {table}"] if self.partition_by else [create]


def quote_table(name: str | Sequence[str]) -> str:
    parts = name.split(".") if isinstance(name, str) else list(name)
    if not parts or not all(parts):
        raise ValueError(f"{name!r} is not a table name")
    return ".".join(map(quote_name, parts))


def quote_name(name: str) -> str:
    if "${" in name:  # Spark fills in ${env:X} before it parses, and names have no escape for it.
        raise ValueError(f"Spark would read the '${{' in {name!r} as a variable; rename it")
    return "`" + name.replace("`", "``") + "`"


def _quote_text(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return "'" + re.sub(r"[\x00-\x1f]|\$(?=\{)", lambda char: f"\\u{ord(char[0]):04X}", escaped) + "'"
