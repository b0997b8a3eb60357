"""What every layout of a bucketed table states, and what each system's module adds to it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from fastpart._arrow.metadata import GEO, PANDAS, drop_stale_metadata
from fastpart._checks import check_choice, check_count
from fastpart.errors import NonKeyColumn
from fastpart.io.partition_paths import folder_values, is_partition_folder
from fastpart.io.text_types import find_respelled, folder_type
from fastpart.keys import Types, cast_key, parse_type
from fastpart.keys.columns import types_in_order
from fastpart.keys.names import Names, SortBy, as_names, find_column, has_column, parse_sort_by, resolve_names
from fastpart.keys.types import VARCHAR, find_twin_names, plain_type, with_new_fields
from fastpart.layouts.dialects import DIALECTS, Name, Statement, name_parts
from fastpart.partitioners import SCHEMES, Partitioner

MAX_BUCKETS = 100_000  # The default of spark.sql.sources.bucketing.maxBuckets.
_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+(E-?[0-9]+)?")


@dataclass(frozen=True)
class Layout(ABC):
    """All that a reader must be told of a table, and that two writes must share.

    Attributes:
        columns: Each column's type by its name, with the partition columns last.
        by, num_buckets, scheme: The key, the count and the rule that place rows in buckets.
        sort_by: The columns that order each file: ascending, nulls first.
        partition_by: The columns of its ``column=value`` folders.
        guessed_types: The partition columns whose types are known only from the names of their folders.
    """

    columns: dict[str, str]
    by: list[str]
    num_buckets: int
    sort_by: list[str]
    partition_by: list[str]
    scheme: str
    guessed_types: list[str] = field(default_factory=list, repr=False)

    own_dialect: ClassVar[str] = "spark"
    ending: ClassVar[str] = ".parquet"
    # How its Parquet files are written by default, so that all the engines that read this layout can.
    delta_encoding: ClassVar[bool] = True
    decimals_as_integers: ClassVar[bool] = True

    @staticmethod
    @abstractmethod
    def bucket_of(file_name: str) -> int | None:
        """Return the bucket that the system reads from a file's name."""

    @staticmethod
    @abstractmethod
    def file_name(job: str, bucket: int, number: int, codec: str) -> str:
        """Return the name of a bucket's ``number``-th file in one write."""

    @staticmethod
    @abstractmethod
    def stored_type(kind: pa.DataType) -> pa.DataType | None:
        """Return what one plain type is hashed and written as, or None if the system could not read it back."""

    @staticmethod
    @abstractmethod
    def type_name(kind: pa.DataType) -> str:
        """Return a stored type's name in the manifest."""

    @staticmethod
    @abstractmethod
    def folder_texts(column: pa.Field, values: pa.Array) -> list[str | None]:
        """Return a partition column's values as the system spells them in folder names, or raise."""

    def ddl(
        self,
        name: Name,
        location: str,
        added: Sequence[str] = (),
        dialect: str | None = None,
        files: Iterable[str] = (),
    ) -> list[str]:
        """Return the statements that make the table known to a system, or else tell it of the columns ``added``.

        ``files`` are paths under the table, for a system that must be told of their partition folders one by one.
        """
        check_choice(dialect := dialect or self.own_dialect, "dialect", DIALECTS)
        return DIALECTS[dialect](Statement(self, name_parts(name), location, added, files))

    @staticmethod
    def folder_column(name: str) -> str:
        """Return how a partition column is spelled in its folders' names."""
        return name

    def __post_init__(self) -> None:
        check_count(self.num_buckets, "the number of buckets", high=MAX_BUCKETS)
        if not all(isinstance(kind, str) for kind in self.columns.values()) or not self.by:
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
    def plan(
        cls,
        schema: pa.Schema,
        by: Names,
        num_buckets: int,
        sort_by: SortBy | None,
        partition_by: Names | None,
        scheme: str,
    ) -> Self:
        """Lay out rows of a `stored_schema`, and refuse now what would fail only after the work."""
        order, folders = _ascending(sort_by, schema.names), resolve_names(schema.names, partition_by)
        names = [name for name in schema.names if name not in folders] + folders
        columns = {name: cls.type_name(schema.field(name).type) for name in names}
        layout = cls(columns, resolve_names(names, by), num_buckets, order, folders, scheme)
        layout.ddl("t", "")
        for name in folders:
            cls.folder_texts(schema.field(name), pa.nulls(0, schema.field(name).type))
        return layout

    @classmethod
    def stored_schema(cls, schema: pa.Schema) -> pa.Schema:
        """Return the schema as it is hashed and written, or refuse what could not be read back."""
        names = [
            name or f"_c{at}" for at, name in enumerate(schema.names)
        ]  # As Spark's CSV reader names them.
        if twin := find_twin_names(names, schema.types):
            raise ValueError(
                f"Spark needs a name of its own for each column and struct field, whatever the letter case; {twin!r} is not one"
            )
        fields = [(name, cls._stored(kind, name)) for name, kind in zip(names, schema.types, strict=True)]
        retyped = [name for (name, kind), old in zip(fields, schema.types, strict=True) if kind != old]
        # Without its metadata, pandas would read whole numbers with gaps as floats.
        kept = {key: value for key, value in (schema.metadata or {}).items() if key in (GEO, PANDAS)}
        return drop_stale_metadata(pa.schema(fields, kept or None), retyped, keeps_index=False)

    @classmethod
    def _stored(cls, kind: pa.DataType, name: str) -> pa.DataType:
        def change(plain: pa.DataType) -> pa.DataType:
            if isinstance(plain, pa.BaseExtensionType):
                return (
                    pa.bool_() if isinstance(plain, pa.Bool8Type) else cls._stored(plain.storage_type, name)
                )
            if (stored := cls.stored_type(plain)) is None:
                raise TypeError(
                    f"Spark cannot read column {name!r} of type {plain} from Parquet; give it another type"
                )
            return stored

        # Parquet stores large offsets as it does small ones.
        return kind if kind in (pa.large_string(), pa.large_binary()) else plain_type(kind, change)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(name, parse_type(kind, with_maps=True)) for name, kind in self.columns.items()])

    @property
    def key_types(self) -> list[str | None] | None:
        """The ``types=`` that places the keys, where the DDL says more than Arrow can."""
        kinds = [self.columns[name] if VARCHAR.fullmatch(self.columns[name]) else None for name in self.by]
        return kinds if any(kinds) else None

    @property
    def is_sorted_by_key(self) -> bool:
        return bool(self.sort_by) and self.sort_by[0] in self.by

    @property
    def partitioner(self) -> Partitioner:
        return SCHEMES[self.scheme](self.num_buckets)

    @property
    def manifest(self) -> bytes:
        members = {"version": 2 if self.guessed_types else 1, **asdict(self)}
        if not self.guessed_types:
            del members["guessed_types"]
        return json.dumps(members, indent=1).encode() + b"\n"

    @classmethod
    def owns(cls, path: str) -> bool:
        """Tell whether a path under the table could be one of its data files."""
        folder, _, name = path.rpartition("/")
        is_placed = not folder or all(map(is_partition_folder, folder.split("/")))
        return is_placed and name.endswith(cls.ending) and cls.bucket_of(name) is not None

    def under(self, folders: str) -> Self:
        """Return the layout of the rows in some of the table's partition folders, such as ``day=1/``."""
        if not folders:
            return self
        found = folder_values(folders)
        values = dict(zip(self.partition_by, found.values(), strict=False))
        if list(map(str.lower, found)) != list(map(str.lower, values)) or len(values) != folders.count("/"):
            wanted = "".join(f"{name}=.../" for name in self.partition_by) or "none"
            raise ValueError(
                f"{folders} lies in a bucketed table, but is not one of its partition folders ({wanted})"
            )
        for name, value in values.items():
            cast_key(pa.array([value], pa.string()), self.columns[name], NonKeyColumn(name))
        columns = {name: kind for name, kind in self.columns.items() if name not in values}
        guessed = [name for name in self.guessed_types if name in columns]
        return replace(
            self, columns=columns, partition_by=self.partition_by[len(values) :], guessed_types=guessed
        )

    def with_guesses_fitted_to(self, paths: Iterable[str]) -> Self:
        """Guess a type again if it would change a value in these paths under the table, as int would that of ``month=01/``."""
        columns = dict(self.columns)
        for name, texts in self.folder_texts_in(paths, self.guessed_types).items():
            if find_respelled(texts, parse_type(columns[name])) is not None:
                columns[name] = self.type_name(folder_type(texts))
        return replace(self, columns=columns)

    def check_guessed_spellings(self, old_paths: Iterable[str], new_paths: Iterable[str]) -> None:
        """Refuse a new folder, such as ``p=0.0001``, that is an old one, ``p=1.0E-4``, if the unknown type is double."""
        old_texts, new_texts = (
            self.folder_texts_in(each, self.guessed_types) for each in (old_paths, new_paths)
        )
        for name in self.guessed_types:
            old, new = (set(each[name].drop_null().to_pylist()) for each in (old_texts, new_texts))
            by_value = {float(text): text for text in old if _FRACTION.fullmatch(text)}
            for text in sorted(new - old):
                with suppress(ValueError, KeyError):
                    twin = by_value[float(text)]
                    raise TypeError(
                        f"{text!r} and {twin!r} may be one partition of column {name!r}, whose type is only guessed "
                        "from its folders' names; say which type the table's DDL gives it, with types="
                    )

    @staticmethod
    def folder_texts_in(paths: Iterable[str], names: Sequence[str]) -> dict[str, pa.Array]:
        """Return the texts that the folders of some paths give each of these partition columns."""
        folders = {path[: path.rfind("/") + 1] for path in paths} if names else ()
        values = [{name.lower(): text for name, text in folder_values(folder).items()} for folder in folders]
        return {name: pa.array([own.get(name.lower()) for own in values], pa.string()) for name in names}

    def with_columns(self, columns: Mapping[str, str]) -> Self:
        """Add those that it lacks before the partition columns, and to the others the struct fields that they lack."""
        names, grown, new = list(self.columns), dict(self.columns), {}
        for name, kind in columns.items():
            if not has_column(names, name):
                new[name] = kind
            elif (own := grown[name := names[find_column(names, name)]]) != kind and "struct<" in own:
                grown[name] = self.type_name(
                    with_new_fields(*(parse_type(each, with_maps=True) for each in (own, kind)))
                )
        in_files = {name: kind for name, kind in grown.items() if name not in self.partition_by}
        return replace(self, columns=in_files | new | grown) if new or grown != self.columns else self

    def partition_of(self, folder: str) -> tuple[str | None, ...]:
        """Return the values in a path of partition folders, such as ``day=1/``, however they are spelled there."""
        values, schema = folder_values(folder), self.schema
        self.under(folder)
        return tuple(
            self.folder_texts(
                schema.field(name), cast_key(pa.array([text], pa.string()), schema.field(name).type)
            )[0]
            for name, text in zip(self.partition_by, values.values(), strict=False)
        )

    def restated(
        self,
        by: Names | None,
        num_buckets: int | None,
        sort_by: SortBy | None,
        partition_by: Names | None,
        scheme: str | None,
        types: Types,
    ) -> Self:
        """Return the layout with whatever of it a caller has stated."""
        names, changes = list(self.columns), dict[str, Any]()
        if as_names(by):
            changes["by"] = resolve_names(names, by)
        if sort_by is not None:
            changes["sort_by"] = _ascending(sort_by, names)
        if partition_by is not None:
            changes["partition_by"] = resolve_names(names, partition_by)
        if types is not None:
            kinds = zip(names, types_in_order(types, names, changes.get("by", self.by)), strict=True)
            changes["columns"] = self.columns | {
                name: self.type_name(self._stored(parse_type(kind), name))
                for name, kind in kinds
                if kind is not None
            }
        changes |= {
            name: value
            for name, value in (("num_buckets", num_buckets), ("scheme", scheme))
            if value is not None
        }
        return replace(self, **changes) if changes else self

    def differences(self, new: "Layout") -> list[str]:
        """Say what keeps the rows of ``new`` from joining this table. The order of columns is free."""
        found = [
            f"{part} is {getattr(self, part)!r} there but {getattr(new, part)!r} here"
            for part in ("by", "num_buckets", "sort_by", "partition_by", "scheme")
            if getattr(self, part) != getattr(new, part)
        ]
        return found + [
            f"column {name!r} is {self.columns.get(name, 'missing')} there but {new.columns.get(name, 'missing')} here"
            for name in self.columns | new.columns
            if self.columns.get(name) != new.columns.get(name)
        ]


def _ascending(sort_by: SortBy | None, names: list[str]) -> list[str]:
    order = parse_sort_by(sort_by, names)
    if any(column.descending for column in order):
        raise ValueError("a bucketed table is sorted in ascending order only")
    return [column.name for column in order]
