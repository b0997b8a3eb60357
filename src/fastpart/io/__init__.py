"""One way in (`sources`), one way out (`sink`) and one commit (`commit`), on any pyarrow filesystem."""

from fastpart.io.options import CsvOptions

__all__ = ["CsvOptions"]
