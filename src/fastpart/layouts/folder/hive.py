"""Hive's bucketed tables, as Trino and Athena read them. Their types are Spark's."""

import re
from typing import ClassVar

import pyarrow as pa

from fastpart.keys import parse_type
from fastpart.layouts.folder.spark import SparkLayout

# As Hive and Trino name a bucket's files, and as Presto once did.
_BUCKET_IN_NAME = re.compile(
    r"(0[0-9]+)_[0-9]+.*|[0-9]{8}_[0-9]{6}_[0-9]{5}_[a-z0-9]{5}_bucket-([0-9]+)(?:[-_.].*)?"
)


class HiveLayout(SparkLayout):
    """The layout of both versions of Hive's bucketing. Only their partitioners differ."""

    default_dialect: ClassVar[str] = "trino"
    file_extension: ClassVar[str] = ""  # Trino gives its files none.
    delta_encoding: ClassVar[bool] = False
    decimals_as_integers: ClassVar[bool] = False

    @staticmethod
    def parse_bucket(file_name: str) -> int | None:
        """Return the bucket that Trino reads from a file's name.

        >>> HiveLayout.parse_bucket("000003_0_copy_1"), HiveLayout.parse_bucket("part-00000-x_00003.c000.parquet")
        (3, None)
        """
        match = _BUCKET_IN_NAME.fullmatch(file_name)
        return int(match[1] or match[2]) if match else None

    @staticmethod
    def make_file_name(write_id: str, bucket: int, number: int, codec: str) -> str:
        # It ends in no number that Spark could take for a bucket.
        return f"{bucket:06d}_0_{write_id}-c{number:03d}.parquet"

    @staticmethod
    def format_folder_column(name: str) -> str:
        return name.lower()

    @staticmethod
    def format_folder_values(column: pa.Field, values: pa.Array) -> list[str | None]:
        texts = SparkLayout.format_folder_values(column, values)
        if pa.types.is_decimal(column.type) and column.type.scale:
            # Trino drops the zeros at the end of a fraction.
            return [None if text is None else text.rstrip("0").removesuffix(".") for text in texts]
        return texts

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.by:
            data_type = parse_type(self.columns[name], with_maps=True)
            is_number = pa.types.is_signed_integer(data_type) or pa.types.is_floating(data_type)
            if not is_number and data_type not in (pa.bool_(), pa.string(), pa.date32()):
                raise TypeError(
                    f"Trino cannot bucket by {name!r} of type {self.columns[name]}; the key of a Hive table is a boolean, "
                    "an integer, a float, a date or a string"
                )
