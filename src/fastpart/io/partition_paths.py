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
    escaped_value = _escape(value) if value else NULL_FOLDER
    return f"{_escape(column)}={escaped_value}"


def _escape(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)


def folder_values(relative_path: str) -> dict[str, str | None]:
    """Return what the ``column=value`` folders above a file say."""
    values = {}
    for folder in relative_path.split("/")[:-1]:
        column, equals_sign, value = folder.partition("=")
        if column and equals_sign:
            values[unquote(column)] = None if value in (NULL_FOLDER, "") else unquote(value)
    return values
