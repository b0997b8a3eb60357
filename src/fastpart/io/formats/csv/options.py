"""The options for reading CSV and lines of text."""

from dataclasses import dataclass

from fastpart._checks import check_count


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
        if self.delimiter is not None and not _is_one_character(self.delimiter, other_than='"\r\n'):
            raise ValueError(
                f"the delimiter must be one ASCII character, not a quote or line end; got {self.delimiter!r}"
            )
        separators = "\r\n" + (self.delimiter or ",")
        if self.escape is not None and not _is_one_character(self.escape, other_than=separators):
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


def _is_one_character(text: str, other_than: str) -> bool:
    return len(text.encode()) == 1 and text not in other_than
