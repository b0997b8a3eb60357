"""Files to streams of batches and back, on any pyarrow filesystem. Output appears whole or not at all."""

from fastpart.io.commit import StagedFolder, whole_file
from fastpart.io.delimited import CsvOptions
from fastpart.io.formats import EXTENSIONS, FORMATS, format_from_name
from fastpart.io.paths import Location, PathLike, locate
from fastpart.io.source import Piece, Source, open_source
from fastpart.io.streams import Meter, Progress
from fastpart.io.text_types import AmbiguousKeyError
from fastpart.io.writers import write_batches, write_file

__all__ = [
    "EXTENSIONS",
    "FORMATS",
    "AmbiguousKeyError",
    "CsvOptions",
    "Location",
    "Meter",
    "PathLike",
    "Piece",
    "Progress",
    "Source",
    "StagedFolder",
    "format_from_name",
    "locate",
    "open_source",
    "whole_file",
    "write_batches",
    "write_file",
]
