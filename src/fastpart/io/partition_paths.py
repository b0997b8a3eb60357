"""What Spark reads from the names of files and folders."""

import re
from urllib.parse import unquote

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
# The characters that Spark's ExternalCatalogUtils.escapePathName escapes. It leaves non-ASCII text alone.
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\[\\\]^{]""")


def is_partition_folder(name: str) -> bool:
    return "=" in name[1:]


def is_hidden(name: str) -> bool:
    """Tell whether Spark skips a file or folder of this name."""
    return (
        name.startswith(".")
        or (name.startswith("_") and "=" not in name)
        or name.endswith(("._COPYING_", "_$folder$"))
    )


def folder_name(column: str, value: str | None) -> str:
    """Return a partition folder's name as Spark spells it.

    >>> folder_name("city", "../é")
    'city=..%2Fé'
    """
    column, value = (
        _ESCAPED.sub(lambda char: f"%{ord(char[0]):02X}", text) for text in (column, value or "")
    )
    return f"{column}={value or NULL_FOLDER}"


def folder_values(relative_path: str) -> dict[str, str | None]:
    """Return what the ``column=value`` folders above a file say."""
    pairs = (folder.partition("=") for folder in relative_path.split("/")[:-1])
    return {
        unquote(column): None if value in (NULL_FOLDER, "") else unquote(value)
        for column, equals, value in pairs
        if column and equals
    }
