"""How to read files, for every call that does."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

from fastpart._checks import check_choice, check_count

EXTENSIONS = {"parquet": ".parquet", "arrow": ".arrow", "csv": ".csv", "text": ".txt"}
FORMATS = tuple(EXTENSIONS)


@dataclass(frozen=True)
class CsvOptions:
    """How to read CSV. Every call that reads files takes this as ``csv=``, or its members as keywords.

    Attributes:
        delimiter: The separator. By default it is taken from the header.
        encoding: Any of Python's text encodings.
        skip_rows: The number of lines above the header.
        header: Whether the first row names the columns. Without one they are ``_c0``, ``_c1`` and so on, as in Spark.
        escape: What stands before a quote within quotes: a backslash in Spark's files, and elsewhere another quote.
            It must be given for a file that has a backslash before a quote.
        null_value: The text that stands for null where it is not quoted, such as ``NULL`` or ``NA``. An empty field is
            then an empty string in a column of text.
    """

    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int = 0
    header: bool = True
    escape: str | None = None
    null_value: str | None = None

    def __post_init__(self) -> None:
        check_count(self.skip_rows, "skip_rows", low=0)
        mark = self.delimiter
        if mark is not None and (len(mark.encode()) != 1 or mark in '"\r\n'):
            raise ValueError(
                f"the delimiter must be one ASCII character, not a quote or line end; got {mark!r}"
            )
        if self.escape is not None and (
            len(self.escape.encode()) != 1 or self.escape in f"\r\n{mark or ','}"
        ):
            raise ValueError(
                f"the escape must be one ASCII character, not the separator or a line end; got {self.escape!r}"
            )
        if not isinstance(self.null_value, str | None):
            raise TypeError(f"null_value must be one string, such as 'NULL'; got {self.null_value!r}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"{self.encoding!r} is not a text encoding; try utf-8, cp1252 or utf-16"
            ) from None


class CsvKeywords(TypedDict, total=False):
    delimiter: str | None
    encoding: str
    skip_rows: int
    header: bool
    escape: str | None
    null_value: str | None


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    csv: CsvOptions = CsvOptions()
    infer_types: bool = False
    filesystem: Any = None
    types_by_position: bool = (
        False  # Whether ``types`` are a partitioner's, which ignore the names of struct fields.
    )

    @classmethod
    def of(
        cls,
        format: str | None,
        csv: CsvOptions | None,
        keywords: CsvKeywords,
        infer_types: bool,
        filesystem: Any = None,
    ) -> Self:
        if format is not None:
            check_choice(format, "format", FORMATS)
        if unknown := keywords.keys() - CsvKeywords.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        return cls(format, replace(csv or CsvOptions(), **keywords), infer_types, filesystem)
