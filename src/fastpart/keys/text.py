"""Reads timestamps and booleans from text, in the spellings that Spark's cast takes and database exports use.

Each function raises ``pa.ArrowInvalid`` for text that it cannot read without loss.
"""

import re
from contextlib import suppress

import pyarrow as pa

from fastpart import _compute as pc

_TRUE, _FALSE = "(?i)^(t|true|y|yes|1)$", "(?i)^(f|false|n|no|0)$"
_TIMESTAMP = (
    r"^(?P<year>\d{4})(?:-(?P<month>\d\d?)(?:-(?P<day>\d\d?)"
    r"(?:[T ](?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?)?"
    r" *(?P<zone>[A-Za-z+-].*)?)?)?)?$"
)
_OFFSET = re.compile(
    r"Z|(?:UTC|GMT|UT)?(?:(?P<sign>[+-])(?P<hours>\d\d?)"
    r"(?::(?P<minutes>\d\d?)(?::(?P<seconds>\d\d))?|(?P<compact_minutes>\d\d)(?P<compact_seconds>\d\d)?)?)?"
)
_MAX_OFFSET_SECONDS = 18 * 3600  # As in java.time.


def parse_booleans(text: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.bool_())
    is_true = pc.match_substring_regex(text, _TRUE)
    if not pc.all(pc.or_(is_true, pc.match_substring_regex(text, _FALSE))).as_py():
        raise pa.ArrowInvalid("not a boolean")
    return is_true


def parse_timestamps(text: pa.Array, target: pa.TimestampType) -> pa.Array:
    """Parse text that has a time zone exactly if ``target`` has one. Otherwise Spark's session zone would matter."""
    with suppress(pa.ArrowInvalid):
        return text.cast(target)
    parts = pc.extract_regex(text, _TIMESTAMP)
    if parts.null_count > text.null_count:
        raise pa.ArrowInvalid("not a timestamp")
    *clock_parts, zones = parts.flatten()
    wall_clock = _join_as_iso(*clock_parts).cast(pa.timestamp(target.unit))
    instants = pa.nulls(len(text), target)
    for zone in pc.unique(zones.drop_null()).to_pylist():
        if bool(zone) != bool(target.tz):
            raise pa.ArrowInvalid("a time zone is missing, or would be dropped")
        if not zone:
            instants = wall_clock
            continue
        is_in_zone = pc.equal(zones, zone)
        instants = pc.coalesce(
            _assume_zone(pc.if_else(is_in_zone, wall_clock, None), zone).cast(target), instants
        )
    return instants


def _join_as_iso(*parts: pa.Array) -> pa.Array:
    """Put the parts of a date and a time in the one form that pyarrow parses, with no spare zeros in the fraction."""
    year, month, day, hour, minute, second, fraction = (part.cast(pa.string()) for part in parts)
    month, day = (pc.if_else(pc.equal(part, ""), "1", part) for part in (month, day))
    date = pc.binary_join_element_wise(year, *(pc.ascii_lpad(part, 2, "0") for part in (month, day)), "-")
    time = pc.binary_join_element_wise(*(pc.ascii_lpad(part, 2, "0") for part in (hour, minute, second)), ":")
    time = pc.ascii_rtrim(pc.binary_join_element_wise(time, pc.ascii_rtrim(fraction, "0"), "."), ".")
    return pc.binary_join_element_wise(date, time, "T")


def _assume_zone(wall_clock: pa.Array, zone: str) -> pa.Array:
    """Convert wall-clock times in a zone, given as an offset or a region, to UTC."""
    if (offset := _OFFSET.fullmatch(zone)) is None:
        return pc.subtract_checked(wall_clock, _find_utc_offsets(wall_clock, zone))
    hours = int(offset["hours"] or 0)
    minutes = int(offset["minutes"] or offset["compact_minutes"] or 0)
    seconds = int(offset["seconds"] or offset["compact_seconds"] or 0)
    total = 3600 * hours + 60 * minutes + seconds
    if max(minutes, seconds) > 59 or total > _MAX_OFFSET_SECONDS:
        raise pa.ArrowInvalid("not a UTC offset")
    return pc.subtract_checked(
        wall_clock, pa.scalar(-total if offset["sign"] == "-" else total, pa.duration("s"))
    )


def _find_utc_offsets(wall_clock: pa.Array, name: str) -> pa.Array:
    """Return the UTC offset of each wall-clock time in a region such as Europe/Paris.

    pyarrow's ``assume_timezone`` ignores daylight saving after 2037, whereas zoneinfo follows the rules as Java does.
    """
    from zoneinfo import ZoneInfo

    seconds = pc.floor_temporal(wall_clock, unit="second")
    distinct = pc.unique(seconds.drop_null())
    try:
        if "/" not in name:  # An abbreviation such as CST or IST names several zones.
            raise KeyError(name)
        offsets = list(map(ZoneInfo(name).utcoffset, distinct.to_pylist()))
    except (KeyError, ValueError, OSError, OverflowError):
        raise pa.ArrowInvalid("not a time zone") from None
    return pa.array(offsets, pa.duration("s")).take(pc.index_in(seconds, distinct))
