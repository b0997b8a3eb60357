"""Sizes and counts as people write and read them."""

import re

from fastpart._checks import check_count

MAX_SIZE = 2**63 - 1
_PREFIXES = "kmgtp"
_SIZE = re.compile(
    rf"(?P<whole>\d{{1,19}})(?:\.(?P<fraction>\d{{1,19}}))? ?(?:(?P<prefix>[{_PREFIXES}])(?:i?b|i)?|b)?",
    re.ASCII | re.IGNORECASE,
)


def parse_size(size: int | str, name: str = "size", *, low: int = 1) -> int:
    """Return a number of bytes. As in Spark's settings, ``k``, ``KB`` and ``KiB`` all mean 1,024.

    >>> parse_size("512MB"), parse_size("1.5 KiB"), parse_size(100)
    (536870912, 1536, 100)
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if not match or (match["fraction"] and not match["prefix"]):
            raise ValueError(f"{name} must be a number of bytes or a size such as '512MB', got {size[:40]!r}")
        whole, fraction, prefix = match.groups("")
        unit = 1024 ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1
        size = int(whole + fraction) * unit // 10 ** len(fraction)
    return check_count(size, f"{name} in bytes", low=low, high=MAX_SIZE)


def format_size(size: float) -> str:
    """Return a number of bytes in the largest unit that suits it.

    >>> format_size(1000), format_size(1536 * 2**20)
    ('1000 B', '1.5 GiB')
    """
    if size < 1024:
        return f"{size:.0f} B"
    for prefix in _PREFIXES.upper():  # noqa: B007
        size /= 1024
        if round(size, 1) < 1024:
            break
    return f"{size:.1f} {prefix}iB"


def format_count(count: int, noun: str) -> str:
    """Return "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
