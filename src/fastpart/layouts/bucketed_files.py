"""A table's data files, by bucket."""

from dataclasses import dataclass

from fastpart.io.scan.files import Files
from fastpart.io.scan.fragments import Fragment
from fastpart.layouts.row_checks import BucketSpec


@dataclass(frozen=True)
class BucketedFiles:
    """The data files of one committed state of a table, by bucket.

    Attributes:
        bucket_spec: What the table claims of each file. It is None if the files do not all follow one layout, and
            then each file is a group of its own in ``buckets``.
    """

    files: Files
    bucket_spec: BucketSpec | None
    buckets: list[list[Fragment]]
