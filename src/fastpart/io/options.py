"""How to read files, for every call that does."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, TypedDict

from fastpart._checks import check_choice
from fastpart.io.formats.csv.options import CsvOptions
from fastpart.io.formats.registry import FORMATS
from fastpart.io.formats.unsupported import refuse_unsupported_format

if TYPE_CHECKING:
    from fastpart._runtime.budget import Budget

__all__ = ["CsvKeywords", "CsvOptions", "ReadOptions"]


class CsvKeywords(TypedDict, total=False):
    """The members of `CsvOptions`, for calls that also take them as keywords."""

    delimiter: str | None
    encoding: str
    skip_rows: int
    header: bool
    escape: str | None
    null_value: str | None


@dataclass(frozen=True)
class ReadOptions:
    """How a source's files are read.

    Attributes:
        format: The name of their format. By default it is detected from their names or first bytes.
        csv: The options for CSV and lines of text.
        infer_types: Whether to read CSV files once beforehand, to infer the types of their columns.
        filesystem: The filesystem on which paths lie, if their URIs do not say.
        types_by_position: Whether ``types`` are a partitioner's, which ignore the names of struct fields.
        budget: What opening may use, if the files must be read through for their schema; None for the default limit.
        keeps_rows: Whether this process will read the rows next, under ``budget``. Rows that are parsed for the
            schema may then wait in its ``spill_dir``.
    """

    format: str | None = None
    csv: CsvOptions = CsvOptions()  # noqa: RUF009
    infer_types: bool = False
    filesystem: Any = None
    types_by_position: bool = False
    budget: "Budget | None" = None
    keeps_rows: bool = False

    @classmethod
    def of(
        cls,
        format: str | None,
        csv: CsvOptions | None,
        keywords: CsvKeywords,
        infer_types: bool,
        filesystem: Any = None,
    ) -> Self:
        """Check a caller's options. ``keywords`` override the members of ``csv``."""
        if format is not None:
            refuse_unsupported_format(format)
            check_choice(format, "format", FORMATS)
        if unknown := keywords.keys() - CsvKeywords.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        return cls(format, replace(csv or CsvOptions(), **keywords), infer_types, filesystem)

    def within(self, budget: "Budget", *, keeps_rows: bool = True) -> Self:
        """Return the options for a call that has a memory limit and a spill folder."""
        return replace(self, budget=budget, keeps_rows=keeps_rows)
