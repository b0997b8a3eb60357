"""How a table is laid out: as the table itself says, and as a caller says."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from fastpart.keys import Types
from fastpart.keys.names import Names, SortBy


class TableLayout(Protocol):
    """What every kind of table says of itself. `Layout` describes the attributes."""

    @property
    def columns(self) -> dict[str, str]: ...
    @property
    def by(self) -> list[str]: ...
    @property
    def num_buckets(self) -> int: ...
    @property
    def sort_by(self) -> list[str]: ...
    @property
    def partition_by(self) -> list[str]: ...
    @property
    def scheme(self) -> str: ...

    def ddl(
        self,
        name: str | Sequence[str],
        location: str,
        added: Sequence[str] = (),
        dialect: str | None = None,
        files: Iterable[str] = (),
    ) -> list[str]: ...


@dataclass(frozen=True, kw_only=True)
class StatedLayout:
    """The parts of a layout that a caller has given as arguments. None leaves a part to the table."""

    by: Names | None = None
    num_buckets: int | None = None
    sort_by: SortBy | None = None
    partition_by: Names | None = None
    scheme: str | None = None
    types: Types = None
