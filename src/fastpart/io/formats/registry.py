"""The list of file formats.

To add one, write a module that has a `FileFormat` named ``FORMAT``, and name it in `FORMATS` and `FormatName`.
Formats are imported at their first use, so that the command line can list them without importing pyarrow.
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Final, Literal

if TYPE_CHECKING:
    from fastpart.io.formats.interface import FileFormat

FormatName = Literal["parquet", "arrow", "csv", "text", "json"]

# Each format's name, with the module that implements it.
FORMATS = {
    "parquet": "fastpart.io.formats.parquet.format",
    "arrow": "fastpart.io.formats.ipc",
    "csv": "fastpart.io.formats.csv.format",
    "text": "fastpart.io.formats.text",
    "json": "fastpart.io.formats.json_lines.format",
}

# What bucketed tables are stored in, and what is written if no other format is asked for.
DEFAULT_FORMAT: Final = "parquet"
# What a file is read as if neither its name nor its first bytes tell, and what is written to standard output.
FALLBACK_FORMAT: Final = "csv"


def get_format(name: str) -> "FileFormat":
    return _import_format(FORMATS[name])


def iter_formats() -> Iterator["FileFormat"]:
    return map(_import_format, FORMATS.values())


@cache
def _import_format(module: str) -> "FileFormat":
    return import_module(module).FORMAT
