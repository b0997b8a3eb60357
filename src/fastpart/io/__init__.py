"""Reads rows (`scan`), writes files (`sink`) and commits them (`commit`), in any of `formats` and on any `storage`."""

from fastpart.io.formats.csv.options import CsvOptions

__all__ = ["CsvOptions"]
