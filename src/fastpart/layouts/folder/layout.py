"""What the layout of a bucketed folder states, and what each system's subclass adds to it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from fastpart._arrow.metadata import GEO, PANDAS, drop_stale_metadata
from fastpart._checks import check_choice, check_count
from fastpart._kernels.keys.columns import MAX_NESTING
from fastpart.errors import NonKeyColumn
from fastpart.io.partition_paths import folder_values, is_partition_folder
from fastpart.keys import cast_key, parse_type
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column, parse_sort_by, resolve_names
from fastpart.keys.types import VARCHAR, count_nesting, find_duplicate_name, plain_type, with_new_fields
from fastpart.layouts.description import StatedLayout
from fastpart.layouts.folder.ddl import DIALECTS, TableDefinition, TableName, split_table_name
from fastpart.partitioners import SCHEMES, Partitioner

MAX_BUCKETS = 100_000  # The default of spark.sql.sources.bucketing.maxBuckets.


@dataclass(frozen=True)
class Layout(ABC):
    """The columns and bucketing of a table that is stored in a folder.

    The table's manifest, ``_fastpart.json``, stores the layout, and every write must agree with it. You get one from
    the ``layout`` attribute of a `Table` or a `BucketedTable`. An Iceberg table's layout has the first six attributes
    too.

    Attributes:
        columns: A dict from each column's name to its SQL type, with the partition columns last.
        by: The names of the bucket key's columns.
        num_buckets: The number of buckets.
        sort_by: The columns by which each file is sorted, in ascending order with nulls first.
        partition_by: The partition columns, which are stored as ``column=value`` folders.
        scheme: The name of the hash function and file naming, such as "spark-sql".
        guessed_types: The partition columns whose types were only inferred from the names of their folders.
        schema: The columns as a pyarrow schema.
        partitioner: The `Partitioner` that assigns keys to buckets.
    """

    columns: dict[str, str]
    by: list[str]
    num_buckets: int
    sort_by: list[str]
    partition_by: list[str]
    scheme: str
    guessed_types: list[str] = field(default_factory=list, repr=False)

    # What each system's subclass defines.

    default_dialect: ClassVar[str] = "spark"
    file_extension: ClassVar[str] = ".parquet"
    # How its Parquet files are written by default, so that all the engines that read this layout can.
    delta_encoding: ClassVar[bool] = True
    decimals_as_integers: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def parse_bucket(file_name: str) -> int | None:
        """Return the bucket that the system reads from a file's name."""

    @staticmethod
    @abstractmethod
    def make_file_name(write_id: str, bucket: int, number: int, codec: str) -> str:
        """Return the name of a bucket's ``number``-th file in one write.

        The name must hold ``write_id`` unchanged, with no later run of 12 hex digits. Readers of a busy table tell by it
        which files belong to one write.
        """

    @staticmethod
    @abstractmethod
    def to_stored_type(data_type: pa.DataType) -> pa.DataType | None:
        """Return what one plain type is hashed and written as, or None if the system could not read it back."""

    @staticmethod
    @abstractmethod
    def format_type(data_type: pa.DataType) -> str:
        """Return a stored type's name in the manifest."""

    @staticmethod
    @abstractmethod
    def format_folder_values(column: pa.Field, values: pa.Array) -> list[str | None]:
        """Return a partition column's values as the system spells them in folder names, or raise."""

    @staticmethod
    def format_folder_column(name: str) -> str:
        """Return how a partition column is spelled in its folders' names."""
        return name

    # What all systems share.

    def __post_init__(self) -> None:
        check_count(self.num_buckets, "the number of buckets", high=MAX_BUCKETS)
        if not all(isinstance(type_name, str) for type_name in self.columns.values()) or not self.by:
            raise ValueError("a layout needs typed columns and at least one key")
        for role in ("by", "sort_by", "partition_by", "guessed_types"):
            names = getattr(self, role)
            if not isinstance(names, list) or len(set(names) & set(self.columns)) != len(names):
                raise ValueError(f"{role} must name columns of the table, each once; got {names}")
        for name in self.partition_by:
            if name in self.by or name in self.sort_by:
                raise ValueError(
                    f"Spark does not let partition column {name!r} be a bucket or sort column too"
                )

    @classmethod
    def for_schema(
        cls,
        schema: pa.Schema,
        *,
        by: Names,
        num_buckets: int,
        sort_by: SortBy | None,
        partition_by: Names | None,
        scheme: str,
    ) -> Self:
        """Make the layout for a schema from `to_stored_schema`, and refuse now what would fail only after the work."""
        sort_columns = _parse_ascending(sort_by, schema.names)
        partition_columns = resolve_names(schema.names, partition_by)
        names = [name for name in schema.names if name not in partition_columns] + partition_columns
        layout = cls(
            columns={name: cls.format_type(schema.field(name).type) for name in names},
            by=resolve_names(names, by),
            num_buckets=num_buckets,
            sort_by=sort_columns,
            partition_by=partition_columns,
            scheme=scheme,
        )
        # These raise for a name that no DDL can hold, and for a type that no folder's name can.
        layout.ddl("t", "")
        for column in map(schema.field, partition_columns):
            cls.format_folder_values(column, pa.nulls(0, column.type))
        return layout

    @classmethod
    def to_stored_schema(cls, schema: pa.Schema) -> pa.Schema:
        """Return the schema as it is hashed and written, or refuse what could not be read back."""
        # Columns with no name are named as Spark's CSV reader names them.
        names = [name or f"_c{position}" for position, name in enumerate(schema.names)]
        if repeated := find_duplicate_name(names, schema.types):
            raise ValueError(
                f"Spark needs a name of its own for each column and struct field, whatever the letter case; {repeated!r} is not one"
            )
        types = list(map(cls._to_stored_column_type, schema.types, names))
        for name, data_type in zip(names, types, strict=True):
            if count_nesting(data_type) > MAX_NESTING:  # `parse_type` would refuse it in the manifest.
                raise ValueError(
                    f"column {name!r} is nested more than {MAX_NESTING} levels deep, which a table cannot hold"
                )
        retyped = [name for name, old, new in zip(names, schema.types, types, strict=True) if new != old]
        # Without its metadata, pandas would read integers with nulls as floats.
        metadata = {key: value for key, value in (schema.metadata or {}).items() if key in (GEO, PANDAS)}
        stored = pa.schema(list(zip(names, types, strict=True)), metadata or None)
        return drop_stale_metadata(stored, retyped, keeps_index=False)

    @classmethod
    def _to_stored_column_type(cls, data_type: pa.DataType, name: str) -> pa.DataType:
        def convert(plain: pa.DataType) -> pa.DataType:
            if isinstance(plain, pa.Bool8Type):
                return pa.bool_()
            if isinstance(plain, pa.BaseExtensionType):
                return cls._to_stored_column_type(plain.storage_type, name)
            stored = cls.to_stored_type(plain)
            if stored is None:
                raise TypeError(
                    f"Spark cannot read column {name!r} of type {plain} from Parquet; give it another type"
                )
            return stored

        if data_type in (pa.large_string(), pa.large_binary()):
            return data_type  # Parquet stores large offsets as it does small ones.
        return plain_type(data_type, convert)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            [(name, parse_type(type_name, with_maps=True)) for name, type_name in self.columns.items()]
        )

    @property
    def key_types(self) -> list[str | None] | None:
        """The ``types=`` that places the keys, if the DDL says more than Arrow can, as it does of a varchar."""
        varchars = [self.columns[name] if VARCHAR.fullmatch(self.columns[name]) else None for name in self.by]
        return varchars if any(varchars) else None

    @property
    def is_sorted_by_key(self) -> bool:
        return bool(self.sort_by) and self.sort_by[0] in self.by

    @property
    def partitioner(self) -> Partitioner:
        return SCHEMES[self.scheme](self.num_buckets)

    def to_manifest(self) -> bytes:
        members = {"version": 2 if self.guessed_types else 1, **asdict(self)}
        if not self.guessed_types:
            del members["guessed_types"]
        return json.dumps(members, indent=1).encode() + b"\n"

    def ddl(
        self,
        name: TableName,
        location: str,
        added: Sequence[str] = (),
        dialect: str | None = None,
        files: Iterable[str] = (),
    ) -> list[str]:
        """Return the statements that make the table known to a system, or else tell it of the columns ``added``.

        ``files`` are paths under the table, for a system that must be told of their partition folders one by one.
        """
        dialect = dialect or self.default_dialect
        check_choice(dialect, "dialect", DIALECTS)
        return DIALECTS[dialect](TableDefinition(self, split_table_name(name), location, added, files))

    @classmethod
    def is_data_file(cls, path: str) -> bool:
        """Tell whether a path under the table could be one of its data files."""
        folder, _, name = path.rpartition("/")
        if folder and not all(map(is_partition_folder, folder.split("/"))):
            return False
        return name.endswith(cls.file_extension) and cls.parse_bucket(name) is not None

    def is_in_partition_folder(self, path: str) -> bool:
        """Tell whether a file lies under one folder for each partition column, in their order, and under no other."""
        if path.count("/") != len(self.partition_by):
            return False
        return [name.lower() for name in folder_values(path)] == [name.lower() for name in self.partition_by]

    def within_folders(self, folders: str) -> Self:
        """Return the layout of the rows in some of the table's partition folders, such as ``day=1/``."""
        if not folders:
            return self
        found = folder_values(folders)
        values = dict(zip(self.partition_by, found.values(), strict=False))
        if list(map(str.lower, found)) != list(map(str.lower, values)) or len(values) != folders.count("/"):
            expected = "".join(f"{name}=.../" for name in self.partition_by) or "none"
            raise ValueError(
                f"{folders} lies in a bucketed table, but is not one of its partition folders ({expected})"
            )
        for name, value in values.items():  # The cast raises for a value that is not of its column's type.
            cast_key(pa.array([value], pa.string()), self.columns[name], NonKeyColumn(name))
        columns = {name: type_name for name, type_name in self.columns.items() if name not in values}
        guessed = [name for name in self.guessed_types if name in columns]
        return replace(
            self, columns=columns, partition_by=self.partition_by[len(values) :], guessed_types=guessed
        )

    def parse_partition(self, folders: str) -> tuple[str | None, ...]:
        """Return the values in a path of partition folders, such as ``day=01/``, in the system's own spelling."""
        self.within_folders(folders)  # It refuses a path that is not one of this table's.
        schema, values = self.schema, []
        for name, text in zip(self.partition_by, folder_values(folders).values(), strict=False):
            column = schema.field(name)
            values += self.format_folder_values(column, cast_key(pa.array([text], pa.string()), column.type))
        return tuple(values)

    def with_columns(self, columns: Mapping[str, str]) -> Self:
        """Add the columns that it lacks, before the partition columns, and to the others the struct fields that they lack."""
        names, existing, added = list(self.columns), dict(self.columns), {}
        for given_name, given_type in columns.items():
            if not has_column(names, given_name):
                added[given_name] = given_type
                continue
            name = names[find_column(names, given_name)]
            if existing[name] != given_type and "struct<" in existing[name]:
                merged = with_new_fields(
                    parse_type(existing[name], with_maps=True), parse_type(given_type, with_maps=True)
                )
                existing[name] = self.format_type(merged)
        if not added and existing == self.columns:
            return self
        in_files = {name: type_name for name, type_name in existing.items() if name not in self.partition_by}
        in_folders = {name: type_name for name, type_name in existing.items() if name in self.partition_by}
        return replace(self, columns=in_files | added | in_folders)

    def with_stated(self, stated: StatedLayout) -> Self:
        """Return the layout with those parts replaced that a caller has stated."""
        names = list(self.columns)
        changes: dict[str, Any] = {}
        if as_names(stated.by):
            changes["by"] = resolve_names(names, stated.by)
        if stated.num_buckets is not None:
            changes["num_buckets"] = stated.num_buckets
        if stated.sort_by is not None:
            changes["sort_by"] = _parse_ascending(stated.sort_by, names)
        if stated.partition_by is not None:
            changes["partition_by"] = resolve_names(names, stated.partition_by)
        if stated.scheme is not None:
            changes["scheme"] = stated.scheme
        if stated.types is not None:
            types = types_in_order(stated.types, names, changes.get("by", self.by))
            changes["columns"] = self.columns | {
                name: self.format_type(self._to_stored_column_type(parse_type(given), name))
                for name, given in zip(names, types, strict=True)
                if given is not None
            }
        return replace(self, **changes) if changes else self

    def list_differences(self, new: "Layout") -> list[str]:
        """Say what keeps the rows of ``new`` from joining this table. The order of columns does not matter."""
        differences = [
            f"{part} is {getattr(self, part)!r} in the table, but {getattr(new, part)!r} was given"
            for part in ("by", "num_buckets", "sort_by", "partition_by", "scheme")
            if getattr(self, part) != getattr(new, part)
        ]
        for name in self.columns | new.columns:
            old_type, new_type = self.columns.get(name, "missing"), new.columns.get(name, "missing")
            if old_type != new_type:
                differences.append(f"column {name!r} is {old_type} in the table but {new_type} in the source")
        return differences


def _parse_ascending(sort_by: SortBy | None, names: list[str]) -> list[str]:
    order = parse_sort_by(sort_by, names)
    if any(column.descending for column in order):
        raise ValueError("a bucketed table is sorted in ascending order only")
    return [column.name for column in order]
