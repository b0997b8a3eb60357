"""Looks for the mistake that put rows in the wrong buckets."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, islice, permutations, product

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fastpart.hashes import spark_hash
from fastpart.keys import cast_key, logical_type, parse_type, spark_type_name
from fastpart.partitioners import SCHEMES

_OWN_SCHEME = "spark-sql"
_HIVE_NAME = re.compile(r"(?:.*/)?([0-9]{6})_[0-9]+(?:_copy_[0-9]+)?(?:\.[^/]*)?")
_OTHER_TYPES = ["int", "bigint", "string", "double", "float", "date", "timestamp_ntz"]
_MAX_KEY_FORMS = 200
_FILES_TRIED_ALONE = 3
# The odds against a chance fit, in bits. Each further change that a guess needs is one of some dozens.
_EVIDENCE_BITS, _BITS_PER_CHANGE = 4, 4


@dataclass(frozen=True)
class Sample:
    file: str
    bucket: int
    keys: pa.RecordBatch


def explain(samples: list[Sample], declared: list[str], count: int) -> list[str]:
    """Say under which fewest changes of type, count, scheme or key these files would be right."""
    if not samples:
        return []
    if changes := _fit(samples, declared, count):
        return [f"They would be in place with {change}." for change in changes]
    return [
        f"The rows of {sample.file} would be in place with {change}."
        for sample in samples[:_FILES_TRIED_ALONE]
        for change in _fit([sample], declared, count, max_changes=1)[:1]
    ]


def _fit(samples: list[Sample], declared: list[str], count: int, max_changes: int = 3) -> list[str]:
    names = samples[0].keys.schema.names
    try:
        columns = [
            pa.concat_arrays([cast_key(sample.keys.column(at), parse_type(kind), name) for sample in samples])
            for at, (name, kind) in enumerate(zip(names, declared, strict=True))
        ]
    except (ValueError, TypeError):
        return []
    hive = [_HIVE_NAME.fullmatch(sample.file) for sample in samples]
    renamed = ["the bucket at the start of each name, where Hive puts it"] if all(hive) else []
    numbers = [int(match[1]) for match in hive if match] if renamed else [sample.bucket for sample in samples]
    if max(numbers) >= 2**31 - 1:
        return []
    buckets = np.repeat(numbers, [sample.keys.num_rows for sample in samples])
    distinct = len(np.unique(spark_hash(*columns)))
    found = []
    for key_changes, keys in islice(_key_forms(names, columns), _MAX_KEY_FORMS):
        for scheme, build in SCHEMES.items():
            with suppress(ValueError, TypeError):  # The scheme does not take such a key.
                for n in _counts(keys, buckets, count, scheme):
                    changes = [*renamed, *key_changes]
                    changes += [f"{n} buckets"] * (n != count) + [f"the scheme {scheme}"] * (
                        scheme != _OWN_SCHEME
                    )
                    is_telling = distinct * math.log2(n) >= _EVIDENCE_BITS + _BITS_PER_CHANGE * len(changes)
                    if (
                        0 < len(changes) <= max_changes
                        and is_telling
                        and np.array_equal(build(n).assign(*keys), buckets)
                    ):
                        found.append(changes)
                        break
    if not found and len(samples) == 1 and len(homes := np.unique(spark_hash(*columns) % count)) == 1:
        return [f"the name of bucket {homes[0]}"]
    fewest = min(map(len, found), default=0)
    return [" and ".join(changes) for changes in found if len(changes) == fewest]


def _counts(keys: list[pa.Array], buckets: NDArray[np.int64], count: int, scheme: str) -> list[int]:
    least = int(buckets.max()) + 1
    counts = [count, least, 1 << (least - 1).bit_length()]
    if scheme == _OWN_SCHEME:  # The true count divides every hash less its bucket.
        counts.insert(1, int(np.gcd.reduce(spark_hash(*keys).astype(np.int64) - buckets)))
    return [n for n in dict.fromkeys(counts) if n >= least]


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
