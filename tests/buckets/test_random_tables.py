"""Random nested tables go through write, append, compact and read, and DuckDB reads the same rows from the files."""

import datetime as dt
import random
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp

LEAVES = {
    pa.bool_(): [True, False],
    pa.int32(): [0, -(2**31), 7],
    pa.int64(): [2**63 - 1, -1, 2**53 + 1],
    pa.float64(): [0.0, -0.0, float("nan"), float("-inf"), 0.1],
    pa.string(): ["", "é", "01", "z" * 5000],
    pa.binary(): [b"", b"\xff" * 20],
    pa.date32(): [dt.date(1, 1, 1), dt.date(9999, 12, 31)],
    pa.timestamp("us"): [dt.datetime(1969, 12, 31, 23, 59, 59, 999_999), dt.datetime(9999, 1, 1)],
    pa.decimal128(9, 2): [Decimal("-0.01"), Decimal("9999999.99")],
    pa.decimal128(38, 10): [Decimal("-1234567890123456789012345678.0123456789"), Decimal("0E-10")],
}


def draw_type(draw, depth=0):
    shape = draw.choice(["leaf", "struct", "struct", "list", "map"]) if depth < 3 else "leaf"
    if shape == "struct":
        return pa.struct(
            [(name, draw_type(draw, depth + 1)) for name in draw.sample("abcd", draw.randint(1, 3))]
        )
    if shape == "list":
        return pa.list_(draw_type(draw, depth + 1))
    return pa.map_(pa.string(), draw_type(draw, depth + 1)) if shape == "map" else draw.choice(list(LEAVES))


def draw_value(draw, kind):
    if draw.random() < 0.2:
        return None
    if pa.types.is_struct(kind):
        return {field.name: draw_value(draw, field.type) for field in kind}
    if pa.types.is_map(kind):
        return [(key, draw_value(draw, kind.item_type)) for key in "xy"[: draw.randint(0, 2)]]
    if pa.types.is_list(kind):
        return [draw_value(draw, kind.value_type) for _ in range(draw.randint(0, 2))]
    return draw.choice(LEAVES[kind])


def respelled(draw, kind, change_case):
    """Return the type with the fields of each struct in another order, or else in another letter case."""
    if pa.types.is_struct(kind):
        fields = [(each.name, respelled(draw, each.type, change_case)) for each in kind]
        if change_case:
            return pa.struct([(draw.choice([name, name.upper()]), own) for name, own in fields])
        return pa.struct(draw.sample(fields, len(fields)))
    if pa.types.is_map(kind):
        return pa.map_(pa.string(), respelled(draw, kind.item_type, change_case))
    return pa.list_(respelled(draw, kind.value_type, change_case)) if pa.types.is_list(kind) else kind


def as_another_writer_has_them(draw, rows, schema):
    turned = pa.array(rows, respelled(draw, pa.struct(schema), False))
    return pa.Table.from_struct_array(turned.view(respelled(draw, turned.type, True)))


def as_text(rows):
    """Text tells the two zeros apart, and holds NaN equal to itself."""
    return [repr(row) for row in sorted(rows, key=lambda row: row["id"])]


@pytest.mark.parametrize("seed", range(9))
def test_every_value_comes_back(tables, seed):
    draw = random.Random(seed)
    schema = pa.schema([("id", pa.int64()), *((name, draw_type(draw)) for name in "pqr")])
    rows = [
        {"id": at} | {field.name: draw_value(draw, field.type) for field in list(schema)[1:]}
        for at in range(90)
    ]
    first = pa.Table.from_pylist(rows[:30], schema)
    table = tables.create(first, count=2)
    fp.write_buckets(as_another_writer_has_them(draw, rows[30:50], schema), table, mode="append")
    Path("in").mkdir()
    for start in 50, 70:
        pq.write_table(
            as_another_writer_has_them(draw, rows[start : start + 20], schema), f"in/{start}.parquet"
        )
    fp.write_buckets("in", table, mode="append", memory_limit=draw.choice([None, "1MB"]))

    def check(num_files):
        files = list(map(str, tables.list_files(table)))
        assert len(files) == num_files and fp.verify_buckets(table).ok
        assert as_text(duckdb.read_parquet(files).to_arrow_table().to_pylist()) == as_text(rows)
        assert as_text(fp.Dataset.read(table).collect().to_pylist()) == as_text(rows)
        assert as_text(fp.open_table(table).lookup([3, 40, 80]).to_pylist()) == as_text(
            [rows[3], rows[40], rows[80]]
        )

    check(6)
    fp.compact(table)
    check(2)
    fp.upsert(as_another_writer_has_them(draw, rows[35:45], schema), table, "id")
    check(4)
    fp.delete(table, [rows.pop()["id"]])
    check(4)
