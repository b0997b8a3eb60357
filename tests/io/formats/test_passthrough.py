"""Columns that travel as dictionaries or as narrow decimals are written as if they had not."""

from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli
from fastpart.io.formats.parquet.passthrough import cast_to_passthrough, is_passthrough, to_passthrough_field
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from fastpart.keys.types import plain_type

COUNT = 6000
TEXT, PRICE = pa.string(), pa.decimal128(12, 2)


def word(at):
    return None if at % 11 == 0 else f"secret of {'odd' if at % 2 else 'even'} {at // 1000} {at % 3}"


def words(at):
    return None if at % 13 == 0 else [word(at + 2 * step) for step in range(at % 4)]


COLUMNS = {
    "text": (TEXT, word),
    "large text": (pa.large_string(), word),
    "views": (pa.string_view(), word),
    "with.dot": (TEXT, word),
    "list": (pa.list_(TEXT), words),
    "list without nulls": (pa.list_(TEXT), lambda at: [word(at) or ""] * (at % 3)),
    "large list": (pa.large_list(pa.large_string()), words),
    "list of lists": (pa.list_(pa.list_(TEXT)), lambda at: [words(at), words(at + 2)]),
    "map": (pa.map_(TEXT, TEXT), lambda at: [(word(at) or "", word(at + 2))] if at % 7 else None),
    "struct": (
        pa.struct([("n", pa.int64()), ("own", TEXT), ("few", TEXT), ("tags", pa.list_(TEXT))]),
        lambda at: {"n": at, "own": f"{at * 7919:x}", "few": word(at), "tags": words(at)} if at % 5 else None,
    ),
    "decimal": (PRICE, lambda at: Decimal(at - 3000) / 4 if at % 9 else None),
    "short decimal": (pa.decimal128(5, 0), Decimal),
    "widest decimal": (pa.decimal128(18, 0), lambda at: Decimal((-1) ** at * (10**18 - 1 - at))),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, path="in.parquet", **options):
    kind, make = COLUMNS[name]
    ids = np.arange(COUNT)
    rows = pa.table({"id": ids, name: pa.array(list(map(make, range(COUNT))), kind), "half": ids % 2})
    pq.write_table(rows, path, row_group_size=1500, **options)
    return rows


def by_id(rows):
    return sorted(rows.to_pylist(), key=lambda row: row["id"])


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize(("sort_by", "limit"), [(None, None), ("id", None), ("id", "100KB")])
def test_buckets_hold_the_same_rows_and_no_others_values(name, sort_by, limit):
    rows = saved(name)
    source = open_files("in.parquet", ReadOptions()).with_passthrough({name: rows[name].type})
    assert is_passthrough(source.schema.field(name))
    options = {"partition_by": "half", "compression": "none", "memory_limit": limit}
    fp.write_buckets("in.parquet", "t", "id", 4, sort_by, **options)
    fp.write_buckets(rows, "plain", "id", 4, sort_by, **options)
    ours, plain = (sorted(Path(each, "half=0").iterdir()) for each in ("t", "plain"))
    assert not any(b"secret of odd" in each.read_bytes() for each in ours)
    assert pq.read_metadata(ours[0]).schema.equals(pq.read_metadata(plain[0]).schema)
    assert by_id(fp.Dataset.read("t").collect()) == rows.to_pylist()
    assert (
        by_id(duckdb.read_parquet("t/*/*.parquet", hive_partitioning=True).to_arrow_table())
        == rows.to_pylist()
    )
    assert (
        fp.open_table("t").lookup(range(8, COUNT, 499)).sort_by("id").to_pylist() == rows.to_pylist()[8::499]
    )


@pytest.mark.parametrize("name", ["text", "large text", "views"])
@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v1", "hive-v2"])
@pytest.mark.parametrize(("other_keys", "limit"), [([], None), (["half"], "100KB")])
def test_a_key_that_stays_a_dictionary_is_placed_as_its_text(name, scheme, other_keys, limit):
    rows = saved(name)
    buckets = []
    for source, folder in ("in.parquet", "t"), (rows, "plain"):
        table = fp.write_buckets(
            source, folder, [name, *other_keys], 8, "id", scheme=scheme, memory_limit=limit
        )
        buckets.append({file.bucket: pq.read_table(Path(folder, file.name)) for file in table.files})
    assert buckets[0] == buckets[1] and len(buckets[0]) > 4
    assert fp.verify_buckets("t").ok
    assert Path("t/_fastpart.json").read_text() == Path("plain/_fastpart.json").read_text()


@pytest.mark.parametrize("name", COLUMNS)
def test_copies_keep_their_types(name):
    rows = saved(name)
    fp.Dataset.read("in.parquet").write("copy")
    assert CliRunner().invoke(cli, "assign in.parquet --by id -n 2 -o out.parquet").exit_code == 0
    for copy in (pq.read_table("copy"), pq.read_table("out.parquet").drop_columns("partition")):
        assert copy.to_pylist() == rows.to_pylist() and not copy.schema.field(name).metadata
        assert copy[name].type == (pa.large_string() if name == "views" else rows[name].type)


@pytest.mark.parametrize(
    ("name", "kind", "value"),
    [
        ("text", pa.null(), None),
        ("text", pa.dictionary(pa.int8(), TEXT), "a"),
        ("text", pa.string_view(), "a"),
        ("list", pa.list_(pa.null()), [None]),
        ("list", pa.large_list(pa.large_string()), ["a"]),
        ("map", pa.map_(TEXT, pa.null()), [("a", None)]),
        ("struct", pa.struct([("own", TEXT), ("few", TEXT)]), {"own": "a", "few": "b"}),
        ("decimal", pa.decimal128(4, 1), Decimal("-1.5")),
    ],
)
def test_another_file_may_hold_the_column_otherwise(name, kind, value):
    saved(name)
    pq.write_table(pa.table({"id": [-1], name: pa.array([value], kind)}), "other.parquet")
    files = ["in.parquet", "other.parquet"]
    expected = fp.Dataset.read(files).collect()
    fp.write_buckets(files, "t", "id", 4)
    fp.Dataset.read(files).write("copy")
    for found in map(pq.read_table, ("t", "copy")):
        assert by_id(found) == by_id(expected) and plain_type(found[name].type) == plain_type(
            expected[name].type
        )


@pytest.mark.parametrize("count", [1, 8])
def test_text_that_repeats_only_in_the_largest_file_is_spelled_out(count):
    ids = np.random.default_rng(0).integers(0, 1 << 62, 150_000)
    rows = pa.table({"id": ids, "text": ["a"] * 100_000 + [f"{at * 7919:x}" for at in range(50_000)]})
    pq.write_table(rows[:100_000], "a.parquet")
    pq.write_table(rows[100_000:], "b.parquet")
    assert is_passthrough(
        open_files("*.parquet", ReadOptions()).with_passthrough({"text": TEXT}).schema.field("text")
    )
    fp.write_buckets("*.parquet", "t", "id", count)
    assert pq.read_table("t").sort_by("id") == rows.sort_by("id")


def test_text_that_stops_repeating_is_not_carried():
    pq.write_table(pa.table({"text": ["a"] * 1000 + list(map(str, range(9000)))}), "in.parquet", 1000)
    assert not is_passthrough(
        open_files("in.parquet", ReadOptions()).with_passthrough({"text": TEXT}).schema.field("text")
    )


def test_a_partition_gets_only_its_own_entries_of_large_dictionaries(monkeypatch):
    monkeypatch.setenv("FASTPART_NUM_THREADS", "2")
    ids = np.arange(200_000)
    parts = [
        pa.table({"id": own, "text": pa.array(own).cast(TEXT).dictionary_encode()})
        for own in np.split(ids, 2)
    ]
    rows = fp.Dataset.from_table(pa.concat_tables(parts), 2).partition_by(16, "id")
    for part in rows.partitions(progress=lambda *_: None):
        assert part["text"].cast(TEXT) == part["id"].cast(TEXT)
        assert sum(len(chunk.dictionary) for chunk in part["text"].chunks) == len(part)


def test_a_decimal_that_belies_its_precision_is_refused():
    wide = pa.Array.from_buffers(PRICE, 1, [None, pa.py_buffer(np.array([5, 7]))])
    field = to_passthrough_field(pa.field("a", PRICE), ())
    with pytest.raises(ValueError, match="column 'a'"):
        cast_to_passthrough(wide, field, None)
