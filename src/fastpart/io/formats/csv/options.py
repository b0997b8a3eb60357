"""The options for reading CSV and lines of text."""

from dataclasses import dataclass

from fastpart._checks import check_count


@dataclass(frozen=True)
class CsvOptions:
    """Options for reading CSV files.

    Every call that reads files accepts this object as ``csv=``, and also accepts its fields as keyword arguments, which
    take precedence. Each argument is also an attribute.

    Args:
        delimiter: The field separator, which is one ASCII character. By default it is detected from the header.
        encoding: The name of any text encoding that Python knows.
        skip_rows: The number of lines to skip before the header.
        header: Whether the first row holds the column names. If not, they are ``_c0``, ``_c1`` and so on, as in Spark.
        escape: The character that escapes a quote inside a quoted field. Spark writes a backslash, and most other
            programs write a second quote. You must give it if the file has a backslash before a quote.
        null_value: The unquoted text that means null, such as ``NULL`` or ``NA``. If it is set, an empty field in a
            text column is an empty string.

    Raises:
        ValueError: The encoding is unknown, or the delimiter or the escape is not one usable ASCII character.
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
