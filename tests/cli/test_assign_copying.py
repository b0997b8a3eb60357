"""``fastpart assign`` from Parquet to Parquet copies column chunks, unless decoding them would change or refuse something."""

import json
import os
import random
import shutil
from datetime import date, datetime
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli
from fastpart.io.copying import ChunkCopier
from fastpart.io.formats.parquet.footer import OffsetIndex
from fastpart.io.formats.parquet.joining import JoinedFile
from tests.io.chunks import (
    COUNT,
    INDEXED,
    ROWS,
    as_text,
    change_footer,
    check_filters,
    is_copied,
    list_chunks,
)

IDS = fp.SqlHashPartitioner(200).assign(ROWS["k"]).tolist()
SPARK_SCHEMA = "org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture
def assign(run, monkeypatch):
    """Write out.parquet, check that it reads as the decoded output does, and tell whether it was copied."""

    def assign(options="", source="in.parquet", by="k"):
        command = f"assign {source} --by {by} -n 200 {options} -o"
        log = run(f"-v {command} out.parquet").output
        with monkeypatch.context() as patch:
            patch.setattr(ChunkCopier, "read_with_column", lambda *_: None)
            run(f"{command} decoded.parquet")
        ours, decoded = (
            pq.read_table(name, page_checksum_verification=True)
            for name in ("out.parquet", "decoded.parquet")
        )
        assert as_text(ours) == as_text(decoded) and ours.schema.equals(decoded.schema, check_metadata=True)
        assert pq.read_metadata("out.parquet").metadata == pq.read_metadata("decoded.parquet").metadata
        return "io.copying: copying" in log and "decoding" not in log

    return assign


def chunks_of(column):
    footer = pq.read_metadata("out.parquet")
    leaf = [leaf.path for leaf in footer.schema].index(column)
    return [footer.row_group(group).column(leaf) for group in range(footer.num_row_groups)]


WRITERS = {
    "pyarrow": lambda: pq.write_table(ROWS, "in.parquet", **INDEXED),
    "version 2 pages": lambda: pq.write_table(ROWS, "in.parquet", data_page_version="2.0", **INDEXED),
    "other list names": lambda: pq.write_table(ROWS, "in.parquet", use_compliant_nested_type=False),
    "Polars": lambda: pl.from_arrow(ROWS).write_parquet("in.parquet", row_group_size=1000),
    "DuckDB": lambda: duckdb.from_arrow(ROWS).write_parquet("in.parquet", row_group_size=2048),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_chunks_are_copied_and_other_readers_filter_them(assign, writer):
    WRITERS[writer]()
    assert assign() and is_copied("in.parquet", "out.parquet")
    rows = pq.read_table("out.parquet")
    assert as_text(rows) == as_text(ROWS.append_column("partition", [IDS]))
    check_filters("out.parquet")
    found = duckdb.sql("SELECT k FROM 'out.parquet' WHERE partition = 7").fetchall()
    assert found == [(key,) for key in range(COUNT) if IDS[key] == 7]


@pytest.mark.live
def test_spark_filters_copied_chunks_its_own_among_them(assign, spark):
    pq.write_table(ROWS, "ours.parquet", **INDEXED)
    options = {"parquet.bloom.filter.enabled#k": "true", "parquet.page.row.count.limit": "100"}
    spark.read.parquet(os.path.abspath("ours.parquet")).coalesce(1).write.options(**options).parquet(
        os.path.abspath("spark")
    )
    for source in ("ours.parquet", next(Path("spark").glob("*.parquet"))):
        assert assign(source=source) and is_copied(source, "out.parquet")
        rows = spark.read.parquet(shutil.move("out.parquet", os.path.abspath(f"out-{Path(source).name}")))
        assert rows.columns == [*ROWS.column_names, "partition"]
        for condition, keys in {
            "k = 2345": [2345],
            "x > 5": [1500],
            "d = -0.25": [1475],
            "s = 'é15' AND k < 1503": [1500, 1501, 1502],
            "partition = 7": [key for key in range(COUNT) if IDS[key] == 7],
        }.items():
            found = sorted((row.k, row.partition, len(row.l)) for row in rows.where(condition).collect())
            assert found == [(key, IDS[key], key % 3) for key in keys]
        assert rows.where("partition = pmod(hash(k), 200)").count() == COUNT


def test_page_indexes_and_bloom_filters_point_at_the_same_bytes(assign):
    def read_extras(path):
        data, extras = Path(path).read_bytes(), []

        def collect(footer):
            for column in (column for group in footer.row_groups for column in group.columns[:2]):
                index = OffsetIndex.decode_exactly(
                    data[column.offset_index_offset :][: column.offset_index_length]
                )
                assert len(index.page_locations) == 10
                extras.extend(
                    data[page.offset :][: page.compressed_page_size] for page in index.page_locations
                )
                extras.append(data[column.column_index_offset :][: column.column_index_length])
                extras.append(
                    data[column.meta_data.bloom_filter_offset :][: column.meta_data.bloom_filter_length]
                )

        change_footer(path, collect)
        return extras

    def drop_a_length(footer):  # As older writers do.
        footer.row_groups[1].columns[0].meta_data.bloom_filter_length = None

    WRITERS["pyarrow"]()
    expected = read_extras("in.parquet")
    change_footer("in.parquet", drop_a_length)
    assert assign() and read_extras("out.parquet") == expected
    assert all(chunk.has_offset_index and chunk.has_column_index for chunk in chunks_of("partition"))


def test_floats_keep_their_statistics_only_where_there_is_no_nan(assign):
    WRITERS["pyarrow"]()
    assert assign()
    for column, expected in {"x": [True, False, True], "l.list.element.y": [True, True, False]}.items():
        assert [chunk.is_stats_set for chunk in chunks_of(column)] == expected
        assert not chunks_of(column)[expected.index(False)].has_column_index
    assert all(chunk.is_stats_set for chunk in chunks_of("l.list.element.a"))


@pytest.mark.parametrize("data_type", [pa.float16(), pa.float32(), pa.float64()], ids=str)
def test_a_null_float_is_not_taken_for_nan(assign, data_type):
    values = pa.array([1.0, None, None, 1.0, None, float("nan")]).cast(data_type)
    pq.write_table(pa.table({"k": range(6), "x": values}), "in.parquet", row_group_size=3)
    assert assign() and [chunk.is_stats_set for chunk in chunks_of("x")] == [True, False]


def only_deprecated_statistics(footer):
    for group in footer.row_groups:
        statistics = group.columns[3].meta_data.statistics
        statistics.min, statistics.max = statistics.max_value, statistics.min_value
        statistics.min_value = statistics.max_value = None


@pytest.mark.parametrize(
    ("change", "keeps_others"),
    [
        (lambda footer: setattr(footer, "created_by", b"parquet-mr version 1.8.2 (build c6522788)"), True),
        (only_deprecated_statistics, True),
        (lambda footer: setattr(footer, "column_orders", None), False),
    ],
    ids=["old decimals", "deprecated", "no order"],
)
def test_statistics_that_may_be_wrong_are_dropped(assign, change, keeps_others):
    WRITERS["pyarrow"]()
    change_footer("in.parquet", change)
    assert assign()
    assert not any(chunk.is_stats_set or chunk.has_column_index for chunk in chunks_of("d"))
    assert {chunk.is_stats_set for chunk in chunks_of("k")} == {keeps_others}
    check_filters("out.parquet")


@pytest.mark.parametrize(
    ("codec", "options", "expected", "copies"),
    [
        *[(codec, "", codec, True) for codec in ("zstd", "gzip", "brotli", "lz4", "none")],
        ("zstd", "--compression zstd", "zstd", True),
        ("zstd", "--compression snappy", "snappy", False),
        ("zstd", "--delta-encoding", "zstd", False),
        ({"k": "gzip"}, "", "gzip", False),
    ],
)
def test_the_codec_is_the_sources_unless_one_is_given(assign, codec, options, expected, copies):
    pq.write_table(ROWS, "in.parquet", compression=codec)
    assert assign(options) == copies
    found = {chunk.compression for name in ("k", "s", "partition") for chunk in chunks_of(name)}
    assert found == {"UNCOMPRESSED" if expected == "none" else expected.upper()}


@pytest.mark.parametrize(
    ("column", "encoding"),
    [("k", "DELTA_BINARY_PACKED"), ("s", "DELTA_LENGTH_BYTE_ARRAY"), ("x", "BYTE_STREAM_SPLIT")],
)
def test_an_encoding_that_was_not_asked_for_is_not_copied(assign, column, encoding):
    pq.write_table(ROWS, "in.parquet", use_dictionary=False, column_encoding={column: encoding})
    assert not assign() and encoding not in chunks_of(column)[0].encodings


@pytest.mark.parametrize(
    "change",
    [
        lambda footer: footer.encode()[:-1] + b"\xf6\x02\0",
        lambda footer: setattr(footer, "created_by", b"parquet-mr version 1.2.0"),
        lambda footer: setattr(footer, "created_by", b"fastparquet-python version 2023.4.0 (build 0)"),
        lambda footer: setattr(footer, "created_by", None),
        lambda footer: setattr(footer.row_groups[1].columns[1], "offset_index_length", 1 << 30),
        lambda footer: setattr(footer.row_groups[2].columns[0].meta_data, "bloom_filter_offset", 1 << 40),
    ],
    ids=["unknown field", "old writer", "fastparquet", "no writer", "damaged index", "damaged Bloom filter"],
)
def test_a_footer_that_cannot_be_kept_true_is_decoded(assign, change):
    WRITERS["pyarrow"]()
    change_footer("in.parquet", change)
    assert not assign()
    check_filters("out.parquet")


def test_an_encrypted_file_is_refused(run):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")
    for plaintext_footer in (False, True):
        properties = encryption.create_encryption_properties(
            b"0123456789abcdef", plaintext_footer=plaintext_footer
        )
        pq.write_table(ROWS, "in.parquet", encryption_properties=properties)
        assert "cannot read" in run("assign in.parquet --by k -n 2 -o out.parquet", 1).output
        assert not Path("out.parquet").exists()
        Path("in").mkdir(exist_ok=True)
        for name in ("a", "b"):
            shutil.copy("in.parquet", f"in/{name}.parquet")
        assert "cannot read" in run("compact in", 1).output


def test_int96_times_become_instants(assign):
    rows = pa.table({"k": [1], "at": [datetime(2024, 3, 1)]})
    pq.write_table(rows, "in.parquet", use_deprecated_int96_timestamps=True)
    assert not assign() and chunks_of("at")[0].physical_type == "INT64"


def test_sparks_old_calendar_is_checked(assign, run):
    legacy = {"org.apache.spark.version": "2.4.8"}
    pq.write_table(pa.table({"k": [1], "day": [date(2024, 3, 1)]}, metadata=legacy), "in.parquet")
    assert not assign()
    pq.write_table(pa.table({"k": [1], "day": [date(1500, 3, 1)]}, metadata=legacy), "in.parquet")
    assert "old calendar" in run("assign in.parquet --by k -n 2 -o other.parquet", 1).output


def test_sparks_schema_does_not_hide_the_new_column_and_its_own_types_are_refused(assign, run):
    def write(type_name):
        fields = [{"name": "k", "type": "long"}, {"name": "v", "type": type_name}]
        metadata = {SPARK_SCHEMA: json.dumps({"type": "struct", "fields": fields}), "note": "kept"}
        pq.write_table(pa.table({"k": [1], "v": [2]}, metadata=metadata), "in.parquet")

    write("long")
    assert assign() and set(pq.read_metadata("out.parquet").metadata) == {b"note", b"ARROW:schema"}
    write("interval day to second")
    assert "cannot keep" in run("assign in.parquet --by k -n 2 -o other.parquet", 1).output


@pytest.mark.parametrize(
    ("index", "copies"),
    [
        (None, True),
        (pd.Index(["a", "b"], name="label"), True),
        (pd.Index(["a", "b"]), False),
        (pd.RangeIndex(5, 7, name="row"), False),
    ],
    ids=["none", "named", "unnamed", "in the footer alone"],
)
def test_pandas_reads_its_types_and_the_new_column(assign, index, copies):
    columns = {
        "k": [0, 1],
        "n": pd.array([1, None], "Int64"),
        "c": pd.Categorical(["z", "y"], ["z", "y"], True),
    }
    frame = pd.DataFrame(columns, index)
    frame.to_parquet("in.parquet")
    assert assign() == copies
    expected = frame if frame.index.name else frame.reset_index(drop=True)
    expected["partition"] = pd.array(IDS[:2], "int32").to_numpy()
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


def test_a_key_is_cast_for_hashing_and_copied_as_stored(assign, run):
    WRITERS["pyarrow"]()
    assert assign(by="k:int") and is_copied("in.parquet", "out.parquet")
    ids = fp.SqlHashPartitioner(200).assign(ROWS["k"].cast(pa.int32())).tolist()
    assert pq.read_table("out.parquet")["partition"].to_pylist() == ids != IDS
    pq.write_table(pa.table({"k": [1] * 2500 + [1 << 40]}), "in.parquet", row_group_size=1000)
    assert "row 2500" in run("assign in.parquet --by k:int -n 2 -o other.parquet", 1).output
    assert not Path("other.parquet").exists()


@pytest.mark.parametrize(
    ("name", "last", "copies"),
    [
        ("in/{}.parquet", ROWS[2000:], True),
        ("in/{}.parquet", ROWS[2000:].drop_columns("s"), False),
        ("in/{}.parquet", ROWS[2000:].select([1, 0, 2, 3, 4, 5]), False),
        ("in/p={}/a.parquet", ROWS[2000:], False),
    ],
    ids=["alike", "missing column", "other order", "partition folders"],
)
def test_several_files(assign, name, last, copies):
    for number, rows in enumerate([ROWS[:2000], ROWS[:0], last]):
        path = Path(name.format(number))
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, path, **INDEXED)
    assert assign(source="in") == copies
    assert pq.read_table("out.parquet")["partition"].to_pylist() == IDS


def test_many_small_row_groups_are_merged(assign):
    pq.write_table(ROWS, "in.parquet", row_group_size=30)
    assert not assign() and len(list_chunks("out.parquet")) == 1


def test_a_row_group_whose_new_column_would_pass_the_memory_limit_is_decoded(assign):
    pq.write_table(pa.table({"k": range(50_000)}), "in.parquet")
    assert not assign("--memory-limit 1MB") and len(list_chunks("out.parquet")) > 1


@pytest.mark.parametrize("options", ["", "--compression zstd --memory-limit 600KB"])
def test_the_row_groups_do_not_depend_on_the_threads(run, set_threads, options):
    pq.write_table(pa.concat_tables([ROWS] * 4), "in.parquet", **INDEXED)
    results = set()
    for threads in (1, 2, 7):
        set_threads(threads)
        run(f"assign in.parquet --by k -n 200 {options} -o out.parquet")
        file = pq.ParquetFile("out.parquet")
        results.add(tuple(as_text(file.read_row_group(group)) for group in range(file.num_row_groups)))
    assert len(results) == 1 and len(results.pop()) > 3


def test_a_failed_checksum_leaves_the_old_output(run):
    WRITERS["pyarrow"]()
    chunk, data = list_chunks("in.parquet")[2][1], Path("in.parquet").read_bytes()
    Path("in.parquet").write_bytes(data.replace(chunk, chunk[:-1] + bytes([chunk[-1] ^ 1])))
    Path("out.parquet").write_text("old")
    before = sorted(os.listdir())
    message = run("assign in.parquet --by k -n 2 -o out.parquet", 1).output
    assert "in.parquet as Parquet: CRC checksum verification failed" in message
    assert Path("out.parquet").read_text() == "old" and sorted(os.listdir()) == before


def test_a_source_that_changes_during_the_copy_is_noticed(run, monkeypatch):
    WRITERS["pyarrow"]()
    add_row_group = JoinedFile.add_row_group

    def add_and_change(*arguments):
        add_row_group(*arguments)
        os.utime("in.parquet", (1, 1))

    monkeypatch.setattr(JoinedFile, "add_row_group", add_and_change)
    assert "has changed" in run("assign in.parquet --by k -n 2 -o out.parquet", 1).output
    assert not Path("out.parquet").exists()


def test_damaged_footers_end_in_a_file_or_a_message():
    pq.write_table(ROWS[:30].select(["k", "s", "x"]), "whole.parquet", **INDEXED)
    whole, generator = Path("whole.parquet").read_bytes(), random.Random(0)
    footer_bytes, statuses = pq.read_metadata("whole.parquet").serialized_size, set()
    for _ in range(int(os.environ.get("FUZZ", 100))):
        data = bytearray(whole)
        data[-generator.randrange(1, footer_bytes)] ^= 1 << generator.randrange(8)
        Path("in.parquet").write_bytes(data)
        command = ["assign", "in.parquet", "--by", "k", "-n", "200", "-o", "out.parquet"]
        result = CliRunner().invoke(cli, command, catch_exceptions=False)
        statuses.add(result.exit_code)
        if result.exit_code:
            assert "Error: " in result.output and not Path("out.parquet").exists()
        else:
            assert pq.read_table("out.parquet")["partition"].to_pylist() == IDS[:30]
            os.remove("out.parquet")
    assert statuses == {0, 1}
