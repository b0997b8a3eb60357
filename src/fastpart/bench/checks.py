"""Checks the answers of the benchmarks, with pyarrow and a plain Python hash. A wrong answer raises ValueError."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from fastpart.bench.reference_hash import place_keys

_SAMPLED_KEYS = 1000
_SAMPLED_KEY_BYTES = 1 << 20  # The plain Python hash takes about a second for a few megabytes.


def expect(is_right: bool, problem: str) -> None:
    if not is_right:
        raise ValueError(f"wrong answer: {problem}")


def check_row_count(found: int, expected: int) -> None:
    expect(found == expected, f"it has {found:,} rows in place of {expected:,}")


def check_ids(keys: pa.Table, ids: npt.NDArray[np.int32], count: int) -> None:
    """Compare evenly spaced rows with the plain Python hash, if that covers their types."""
    check_row_count(len(ids), len(keys))
    step = max(len(keys) // _SAMPLED_KEYS, keys.nbytes // _SAMPLED_KEY_BYTES, 1)
    sample = pa.concat_tables(keys.slice(row, 1) for row in range(0, len(keys), step))
    expected = place_keys(sample, count)
    expect(expected is None or ids[::step].tolist() == expected, "a key is not in Spark's partition")


def check_parts(
    parts: Mapping[int, pa.Table], rows: pa.Table, by: Sequence[str], ids: npt.NDArray[np.int32], count: int
) -> None:
    """Check each part's size and first key, and that the parts' totals equal those of ``rows``."""
    check_ids(rows.select(by), ids, count)
    sizes = {number: size for number, size in enumerate(np.bincount(ids).tolist()) if size}
    filled = {number: part for number, part in parts.items() if len(part)}
    expect({number: len(part) for number, part in filled.items()} == sizes, "a part has the wrong size")
    first_keys = pa.concat_tables(part.select(by).slice(0, 1) for part in filled.values())
    check_ids(first_keys, np.array(list(filled), np.int32), count)
    found = pa.concat_tables(filled.values())
    for name in rows.column_names:
        if pa.types.is_signed_integer(rows[name].type):
            expect(pc.sum(found[name]).as_py() == pc.sum(rows[name]).as_py(), f"the sum of {name!r} differs")
        elif rows[name].type in (pa.string(), pa.large_string()):
            expect(_count_bytes(found[name]) == _count_bytes(rows[name]), f"the length of {name!r} differs")


def _count_bytes(text: pa.ChunkedArray) -> int:
    return pc.sum(pc.binary_length(text.cast(pa.large_string()))).as_py()


def check_same_rows(found: pa.Table, expected: pa.Table, order: Sequence[str]) -> None:
    """Compare every value. The ``order`` columns must decide all the others."""
    found = found.select(expected.column_names).cast(expected.schema)
    sort_keys = [(name, "ascending") for name in order]
    expect(found.sort_by(sort_keys).equals(expected.sort_by(sort_keys)), "its rows differ from pyarrow's")
