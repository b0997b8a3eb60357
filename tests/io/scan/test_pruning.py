"""Skipping buckets, folders, row groups and columns changes no answer."""

import datetime as dt
import operator
import random
from decimal import Decimal
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.io.scan.watching import watch_reads

NAN, NOON = float("nan"), dt.datetime(2020, 1, 1, 12)
COLUMNS = {
    "int8": pa.array([-128, -1, 0, 2, 127], pa.int8()),
    "uint8": pa.array([0, 2, 200, 255], pa.uint8()),
    "int64": pa.array([-(2**63), -1, 2, 2**53 + 1]),
    "uint64": pa.array([0, 2, 2**63 + 1], pa.uint64()),
    "double": pa.array([-0.0, 0.0, 2.0, 2.55, NAN]),
    "decimal": pa.array([Decimal("-1"), Decimal("2"), Decimal("2.55")], pa.decimal128(9, 2)),
    "wide": pa.array(
        [Decimal(sign * (10**37 + at)) for sign in (-1, 1) for at in (0, 1)], pa.decimal128(38, 0)
    ),
    "string": pa.array(["", "2", "a", "é", "z" * 5000]),
    "large": pa.array(["a", "b"], pa.large_string()),
    "coded": pa.array(["b", "a", "é"]).dictionary_encode(),
    "binary": pa.array([b"", b"a", b"\xff"]),
    "bool": pa.array([False, True]),
    "date": pa.array([dt.date(1969, 1, 1), NOON.date()]),
    "seconds": pa.array([NOON.replace(hour=0), NOON], pa.timestamp("s")),
    "nanos": pa.array([NOON.replace(hour=0), NOON, NOON.replace(microsecond=1)], pa.timestamp("ns")),
    "instant": pa.array([NOON, NOON.replace(hour=0)], pa.timestamp("us", "Asia/Tokyo")),
}
FAMILIES = [["int8", "uint8", "int64", "uint64", "double", "decimal", "wide"], ["string", "large", "coded", "binary"], ["bool"], ["date", "seconds", "nanos", "instant"]]  # fmt: skip
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw_values(draw, name, count):
    values = COLUMNS[name]
    return values.take(pa.array([draw.choice([None, *range(len(values))]) for _ in range(count)], pa.int64()))


def draw_filter(draw, names, depth=0):
    if depth < 2 and draw.random() < 0.5:
        parts = [draw_filter(draw, names, depth + 1) for _ in range(2)]
        return draw.choice(
            [
                parts[0] & parts[1],
                parts[0] | parts[1],
                ~parts[0],
                pc.Expression._call("and", parts),
                pc.xor(*parts),
            ]
        )
    name = draw.choice(names)
    column, other = (
        pc.field(name),
        draw.choice([name, draw.choice(next(each for each in FAMILIES if name in each))]),
    )
    literals = draw_values(draw, other, draw.randint(1, 3))
    if draw.random() < 0.15:
        column = column.cast(literals.type, safe=False)
    compare = draw.choice(COMPARISONS)
    return draw.choice([
        compare(column, literals[0]),
        compare(pc.scalar(literals[0]), column),
        column.isin(literals),
        pc.is_in(column, value_set=literals, skip_nulls=True),
        draw.choice([column.is_null(), column.is_valid(), column.is_null(nan_is_null=True)]),
    ])  # fmt: skip


@pytest.mark.parametrize("source", ["row groups", "buckets and folders"])
@pytest.mark.parametrize("seed", range(10))
def test_a_filter_on_files_gives_what_it_gives_in_memory(source, seed):
    draw = random.Random(seed)
    names = draw.sample(list(COLUMNS), 3)
    rows = pa.table({"row": range(24)} | {name: draw_values(draw, name, 24) for name in names})
    if source == "row groups":
        pq.write_table(rows, "t", row_group_size=draw.choice([1, 2, 3]))
    else:
        folder = next((name for name in names[1:] if name not in ("binary", "instant", "string")), None)
        fp.write_buckets(rows, "t", names[0], 3, partition_by=folder)
    files = fp.Dataset.read("t")
    in_memory, num_compared = files.collect(), 0
    for _ in range(40):
        condition = draw_filter(draw, names)
        try:
            expected = fp.Dataset.from_table(in_memory).filter(condition).collect()
        except (TypeError, ValueError):  # Arrow cannot compare such types.
            continue
        assert files.filter(condition).collect()["row"].to_pylist() == expected["row"].to_pylist(), condition
        num_compared += 1
    assert num_compared > 5


@pytest.mark.parametrize("kind", [pa.large_string(), pa.large_binary()], ids=str)
def test_a_null_of_large_text_is_a_null(kind):
    null = pa.scalar(None, kind)
    rows = fp.Dataset.from_table({"s": ["a"]})
    assert rows.filter(pc.field("s") > null).count() == 0
    assert rows.with_columns(n=pc.field("s") == null).collect()["n"].to_pylist() == [None]
    with pytest.raises(ValueError, match="give its null the type string"):
        rows.filter(pc.field(0) > null)


@pytest.fixture
def rows_read(monkeypatch):
    return watch_reads(monkeypatch).row_counts


@pytest.mark.parametrize(
    ("condition", "num_read"),
    [
        (pc.field("n") == 15, 10),
        (~(pc.field("n") < 90) | pc.field("n").isin([3]), 20),
        ((pc.scalar(20) > pc.field("n")) & (pc.bit_wise_and(pc.field("n"), 1) == 0), 20),
        (reduce(operator.or_, [pc.field("n") == at % 10 for at in range(1500)]), 10),
        (pc.field("n").is_null(), 0),
        (pc.year(pc.field("day")) == 2021, 0),
        (pc.field(0) == 15, 100),
    ],
    ids=range(7),
)
def test_the_safe_forms_do_skip(rows_read, condition, num_read):
    Path("t/day=2020-01-01").mkdir(parents=True)
    pq.write_table(pa.table({"n": range(100)}), "t/day=2020-01-01/a.parquet", row_group_size=10)
    fp.Dataset.read("t").filter(condition).collect()
    assert sum(rows_read) == num_read


@pytest.mark.parametrize(
    ("writer", "is_trusted"),
    [
        ("parquet-mr version 1.8.2", False),
        ("parquet-cpp version 1.5.1", False),
        ("parquet-mr version 1.10.0", True),
    ],
)
def test_old_writers_decimal_statistics_are_not_used(rows_read, writer, is_trusted):
    pq.write_table(pa.table({"d": COLUMNS["decimal"]}), file := Path("a.parquet"), data_page_version="1.0")
    own = pq.read_metadata(file).created_by.encode()
    file.write_bytes(file.read_bytes().replace(own, writer.encode().ljust(len(own))))
    fp.Dataset.read(file).filter(pc.field("d") > Decimal(9)).collect()
    assert sum(rows_read) == (0 if is_trusted else 3)


def test_rows_keep_the_tables_order_without_its_sort_columns(s3):
    for path, filesystem in ("t", None), (s3.new_folder(), s3.filesystem):
        for times in [1, 4], [2, 3]:
            rows = {"k": [1, 1], "at": times, "v": [10 * at for at in times]}
            fp.write_buckets(rows, path, "k", 1, ["k", "at"], mode="append", filesystem=filesystem)
        rows = fp.Dataset.read(path, filesystem=filesystem)
        joined = rows.join(fp.Dataset.from_table({"k": [1]}), "k")
        for each in rows, rows.filter(pc.field("v") > 0), rows.with_columns(w=pc.field("k")), joined:
            assert each.select("v").collect()["v"].to_pylist() == [10, 20, 30, 40]
    digits = fp.Aggregator(
        lambda value: value, lambda so_far, value: so_far * 100 + value, lambda one, other: one * 100 + other
    )
    assert rows.combine_by_key("k", {"v": digits}).collect()["v"].to_pylist() == [10203040]


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v1", "hive-v2"])
def test_a_lookup_finds_both_zeros(scheme):
    zeros = pa.table({"a": [0.0, 0.0, -0.0, -0.0], "b": pa.array([0.0, -0.0] * 2, pa.float32())})
    fp.write_buckets(zeros, "t", ["a", "b"], 7, scheme=scheme)
    assert len(fp.open_table("t").lookup([(0.0, -0.0)])) == 4
