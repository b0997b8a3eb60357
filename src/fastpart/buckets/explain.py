"""Looks for the mistake that put rows in the wrong buckets: another key type, count, scheme or choice of columns."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, islice, permutations, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.hashes import spark_hash
from fastpart.keys import cast_key, logical_type, parse_type, spark_type_name
from fastpart.layouts.folder.hive import HiveLayout
from fastpart.layouts.folder.layout import MAX_BUCKETS
from fastpart.layouts.folder.registry import LAYOUTS, SPARK
from fastpart.partitioners import SCHEMES

_OTHER_TYPES = ["int", "bigint", "string", "double", "float", "date", "timestamp_ntz"]
_MAX_KEY_VARIANTS = 200
_MAX_REORDERINGS = 24
_MAX_CHANGES = 3
_FILES_TRIED_ALONE = 3
_MIN_EVIDENCE_BITS = 10  # The odds against any one of the guesses fitting by chance, as a power of 2.


@dataclass(frozen=True)
class Sample:
    """Some keys of one file that has misplaced rows."""

    file: str
    bucket: int
    keys: pa.RecordBatch
    last_bucket: int  # The highest that any file of the table is named for.


class _KeyVariant(NamedTuple):
    changes: list[str]  # How it differs from the stated key, in words.
    columns: list[pa.Array]


class _ObservedBuckets(NamedTuple):
    changes: list[str]  # How the files' names had to be read differently, in words.
    of_rows: NDArray[np.int64]
    min_count: int  # The fewest buckets that the names allow.


class _Guess(NamedTuple):
    changes: list[str]
    evidence_bits: float


def explain_misplaced_rows(samples: list[Sample], key_types: list[str], count: int, scheme: str) -> list[str]:
    """Say under which fewest changes to the stated layout these files would be right."""
    if not samples:
        return []
    if change := _find_change(samples, key_types, count, scheme, _MAX_CHANGES):
        return [f"They would be in place with {change}."]
    if len(samples) == 1:
        return []
    explanations = []
    for sample in samples[:_FILES_TRIED_ALONE]:
        if change := _find_change([sample], key_types, count, scheme, max_changes=1):
            explanations.append(f"The rows of {sample.file} would be in place with {change}.")
    return explanations


def _find_change(
    samples: list[Sample], key_types: list[str], count: int, scheme: str, max_changes: int
) -> str | None:
    names = samples[0].keys.schema.names
    try:
        columns = [
            pa.concat_arrays(
                [cast_key(sample.keys.column(index), parse_type(type_name), name) for sample in samples]
            )
            for index, (name, type_name) in enumerate(zip(names, key_types, strict=True))
        ]
    except (ValueError, TypeError):
        return None
    observed = _read_buckets(samples, scheme)
    if observed is None:
        return None
    guesses = _list_fitting_guesses(names, columns, observed, count, scheme, max_changes)
    if guesses:
        # Types that hash alike fit alike. The likeliest is tried first, and `min` keeps the first of equals.
        return " and ".join(min(guesses, key=lambda guess: len(guess.changes)).changes)
    if len(samples) == 1 and (bucket := _find_common_bucket(columns, count, scheme)) is not None:
        return f"the name of bucket {bucket}"
    return None


def _read_buckets(samples: list[Sample], scheme: str) -> _ObservedBuckets | None:
    """Return the bucket that each sampled row's file is named for, or None if no table could have so many."""
    as_hive_reads = [HiveLayout.parse_bucket(sample.file.rpartition("/")[2]) for sample in samples]
    if None not in as_hive_reads and not scheme.startswith("hive"):
        changes = ["the bucket at the start of each name, where Hive puts it"]
        buckets = [bucket or 0 for bucket in as_hive_reads]
        highest = max(buckets)
    else:
        changes = []
        buckets = [sample.bucket for sample in samples]
        highest = max(*buckets, samples[0].last_bucket)
    if max(buckets) >= MAX_BUCKETS:
        return None
    return _ObservedBuckets(
        changes, np.repeat(buckets, [sample.keys.num_rows for sample in samples]), highest + 1
    )


def _list_fitting_guesses(
    names: list[str],
    columns: list[pa.Array],
    observed: _ObservedBuckets,
    stated_count: int,
    stated_scheme: str,
    max_changes: int,
) -> list[_Guess]:
    """Return the layouts that put every sampled row in its file's bucket, and that chance cannot account for."""
    guesses, num_failed = [], 0
    schemes = sorted(SCHEMES, key=lambda scheme: scheme not in LAYOUTS)
    for key, scheme in product(islice(_list_key_variants(names, columns), _MAX_KEY_VARIANTS), schemes):
        with suppress(ValueError, TypeError):  # The scheme does not take such a key.
            for count in _list_counts(key.columns, observed, stated_count, scheme):
                changes = [*observed.changes, *key.changes]
                if count != stated_count:
                    changes.append(f"{count} buckets")
                if scheme != stated_scheme:
                    changes.append(f"the scheme {scheme}")
                if 0 < len(changes) <= max_changes and np.array_equal(
                    SCHEMES[scheme](count).assign(*key.columns), observed.of_rows
                ):
                    num_witnesses = _count_distinct(key.columns)  # Each fits by chance once in `count` times.
                    if count != stated_count:  # The count may have been worked out from the keys themselves.
                        num_witnesses -= 1
                    guesses.append(_Guess(changes, num_witnesses * math.log2(count)))
                    break
                num_failed += 1
    needed_bits = _MIN_EVIDENCE_BITS + math.log2(num_failed + 1)
    return [guess for guess in guesses if guess.evidence_bits >= needed_bits]


def _count_distinct(columns: list[pa.Array]) -> int:
    return len(np.unique(spark_hash(*columns)))


def _find_common_bucket(columns: list[pa.Array], count: int, scheme: str) -> int | None:
    """Return the one bucket that all these keys belong in, if that cannot be chance. Their file is then misnamed."""
    with suppress(ValueError, TypeError):
        buckets = np.unique(SCHEMES[scheme](count).assign(*columns))
        if len(buckets) == 1 and (_count_distinct(columns) - 1) * math.log2(count) >= _MIN_EVIDENCE_BITS:
            return int(buckets[0])
    return None


def _list_counts(
    keys: list[pa.Array], observed: _ObservedBuckets, stated_count: int, scheme: str
) -> list[int]:
    """Return the numbers of buckets that are worth trying, likeliest first."""
    next_power_of_two = 1 << (observed.min_count - 1).bit_length()
    counts = [stated_count, observed.min_count, next_power_of_two]
    if scheme == SPARK:  # The true count divides each key's hash minus its bucket.
        counts.insert(1, int(np.gcd.reduce(spark_hash(*keys).astype(np.int64) - observed.of_rows)))
    return [count for count in dict.fromkeys(counts) if observed.min_count <= count <= MAX_BUCKETS]


def _list_key_variants(names: list[str], columns: list[pa.Array]) -> Iterator[_KeyVariant]:
    """Yield the key as it is, then in other orders and subsets, then with one or two other types."""
    yield _KeyVariant([], columns)
    positions = range(len(names))
    subsets = (subset for size in range(1, len(names)) for subset in combinations(positions, size))
    for chosen in [*islice(permutations(positions), 1, _MAX_REORDERINGS), *islice(subsets, _MAX_REORDERINGS)]:
        change = f"the key ({', '.join(names[position] for position in chosen)})"
        yield _KeyVariant([change], [columns[position] for position in chosen])
    casts = [list(_list_casts(name, column)) for name, column in zip(names, columns, strict=True)]
    for chosen in [*combinations(positions, 1), *combinations(positions, 2)]:
        for chosen_casts in product(*(casts[position] for position in chosen)):
            variant = _KeyVariant([], list(columns))
            for position, (change, column) in zip(chosen, chosen_casts, strict=True):
                variant.changes.append(change)
                variant.columns[position] = column
            yield variant


def _list_casts(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield the column in each type that it is often mistaken for, with that change in words."""
    data_type = logical_type(column.type)
    type_names = list(_OTHER_TYPES)
    if pa.types.is_decimal(data_type) or pa.types.is_integer(data_type):
        scales = dict.fromkeys([getattr(data_type, "scale", 0), 0, 2])
        type_names += [f"decimal({precision},{scale})" for scale in scales for precision in (18, 38)]
    for type_name in type_names:
        with suppress(ValueError, TypeError, pa.ArrowNotImplementedError):
            if type_name != spark_type_name(data_type):
                yield f"{name} as {type_name}", column.cast(parse_type(type_name))
    if pa.types.is_timestamp(data_type):
        for unit, words in {"s": "seconds", "ms": "milliseconds", "ns": "nanoseconds"}.items():
            with suppress(ValueError):
                yield f"{name} as {words}", column.cast(pa.timestamp(unit, data_type.tz)).cast(pa.int64())
