"""Looks for the mistake that put rows in the wrong buckets."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, islice, permutations, product

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.hashes import spark_hash
from fastpart.keys import cast_key, logical_type, parse_type, spark_type_name
from fastpart.layouts import LAYOUTS, SPARK
from fastpart.layouts.base import MAX_BUCKETS
from fastpart.layouts.hive import HiveLayout
from fastpart.partitioners import SCHEMES

_OTHER_TYPES = ["int", "bigint", "string", "double", "float", "date", "timestamp_ntz"]
_MAX_KEY_FORMS = 200
_FILES_TRIED_ALONE = 3
_EVIDENCE_BITS = 10  # The odds against any one of the guesses fitting by chance.


@dataclass(frozen=True)
class Sample:
    file: str
    bucket: int
    keys: pa.RecordBatch
    last_bucket: int  # The highest that any file of the table is named for.


def explain(samples: list[Sample], declared: list[str], count: int, scheme: str) -> list[str]:
    """Say under which fewest changes of type, count, scheme or key these files would be right."""
    if not samples:
        return []
    if changes := _fit(samples, declared, count, scheme):
        return [f"They would be in place with {change}." for change in changes]
    return [
        f"The rows of {sample.file} would be in place with {change}."
        for sample in samples[:_FILES_TRIED_ALONE] * (len(samples) > 1)
        for change in _fit([sample], declared, count, scheme, max_changes=1)[:1]
    ]


def _fit(
    samples: list[Sample], declared: list[str], count: int, own_scheme: str, max_changes: int = 3
) -> list[str]:
    names = samples[0].keys.schema.names
    try:
        columns = [
            pa.concat_arrays([cast_key(sample.keys.column(at), parse_type(kind), name) for sample in samples])
            for at, (name, kind) in enumerate(zip(names, declared, strict=True))
        ]
    except (ValueError, TypeError):
        return []
    hive = [HiveLayout.bucket_of(sample.file.rpartition("/")[2]) for sample in samples]
    is_renamed = None not in hive and not own_scheme.startswith("hive")
    renamed = ["the bucket at the start of each name, where Hive puts it"] * is_renamed
    numbers = [int(own or 0) for own in hive] if renamed else [sample.bucket for sample in samples]
    if max(numbers) >= MAX_BUCKETS:
        return []
    buckets = np.repeat(numbers, [sample.keys.num_rows for sample in samples])
    least = max(max(numbers), 0 if renamed else samples[0].last_bucket) + 1
    found, tried = [], 0
    for key_changes, keys in islice(_key_forms(names, columns), _MAX_KEY_FORMS):
        for scheme, build in sorted(SCHEMES.items(), key=lambda pair: pair[0] not in LAYOUTS):
            with suppress(ValueError, TypeError):  # The scheme does not take such a key.
                for n in _counts(keys, buckets, count, least, scheme):
                    changes = [
                        *renamed,
                        *key_changes,
                        *[f"{n} buckets"] * (n != count),
                        *[f"the scheme {scheme}"] * (scheme != own_scheme),
                    ]
                    if 0 < len(changes) <= max_changes and np.array_equal(build(n).assign(*keys), buckets):
                        # Each distinct key fits by chance once in n. One is spent on a count that was worked out from them.
                        evidence = (len(np.unique(spark_hash(*keys))) - (n != count)) * math.log2(n)
                        found.append((changes, evidence))
                        break
                    tried += 1
    found = [(changes, bits) for changes, bits in found if bits >= _EVIDENCE_BITS + math.log2(tried + 1)]
    if not found and len(samples) == 1 and (home := _one_home(columns, count, own_scheme)) is not None:
        return [f"the name of bucket {home}"]
    fewest = min((len(changes) for changes, _ in found), default=0)
    # Types that hash alike fit alike, so the likeliest, which is tried first, speaks for them.
    return [" and ".join(changes) for changes, _ in found if len(changes) == fewest][:1]


def _one_home(columns: list[pa.Array], count: int, scheme: str) -> int | None:
    with suppress(ValueError, TypeError):
        homes, distinct = (
            np.unique(SCHEMES[scheme](count).assign(*columns)),
            len(np.unique(spark_hash(*columns))),
        )
        if len(homes) == 1 and (distinct - 1) * math.log2(count) >= _EVIDENCE_BITS:
            return int(homes[0])
    return None


def _counts(
    keys: list[pa.Array], buckets: NDArray[np.int64], count: int, least: int, scheme: str
) -> list[int]:
    """A count must exceed every file's number, and be one that a table can have."""
    counts = [count, least, 1 << (least - 1).bit_length()]
    if scheme == SPARK:  # The true count divides every hash less its bucket.
        counts.insert(1, int(np.gcd.reduce(spark_hash(*keys).astype(np.int64) - buckets)))
    return [n for n in dict.fromkeys(counts) if least <= n <= MAX_BUCKETS]


def _key_forms(names: list[str], columns: list[pa.Array]) -> Iterator[tuple[list[str], list[pa.Array]]]:
    """Yield the key as it is, then in other orders and subsets, then with other types."""
    yield [], columns
    every = tuple(range(len(names)))
    subsets = (part for size in range(1, len(names)) for part in combinations(every, size))
    for chosen in [*islice(permutations(every), 1, 24), *islice(subsets, 24)]:
        yield [f"the key ({', '.join(names[at] for at in chosen)})"], [columns[at] for at in chosen]
    others = [list(_retyped(name, column)) for name, column in zip(names, columns, strict=True)]
    for size in (1, 2):
        for positions in combinations(every, size):
            for forms in product(*(others[at] for at in positions)):
                changed = dict(zip(positions, forms, strict=True))
                yield (
                    [text for text, _ in forms],
                    [changed[at][1] if at in changed else columns[at] for at in every],
                )


def _retyped(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    kind = logical_type(column.type)
    wanted = list(_OTHER_TYPES)
    if pa.types.is_decimal(kind) or pa.types.is_integer(kind):
        scale = getattr(kind, "scale", 0)
        wanted += [
            f"decimal({digits},{places})" for places in dict.fromkeys([scale, 0, 2]) for digits in (18, 38)
        ]
    for other in wanted:
        with suppress(ValueError, TypeError, pa.ArrowNotImplementedError):
            if other != spark_type_name(kind):
                yield f"{name} as {other}", column.cast(parse_type(other))
    if pa.types.is_timestamp(kind):
        for unit, words in {"s": "seconds", "ms": "milliseconds", "ns": "nanoseconds"}.items():
            with suppress(ValueError):
                yield f"{name} as {words}", column.cast(pa.timestamp(unit, kind.tz)).cast(pa.int64())
