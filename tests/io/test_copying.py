"""Files that are joined from encoded column chunks: by `Dataset.write`, by `compact`, and without some rows."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart._arrow.row_sets import RowSet
from fastpart._runtime.budget import Budget
from fastpart.io.copying import ChunkCopier
from fastpart.io.formats.parquet.joining import JoinedFile
from fastpart.io.formats.parquet.writer import ParquetOptions
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from fastpart.io.sink import Sink
from fastpart.io.storage.location import locate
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
from tests.io.stores import memory_store

AS_WRITTEN = INDEXED | {"store_decimal_as_integer": True}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastpart.layouts.folder.write.plain_writer._MIN_COPIED_ROW_GROUP_BYTES", 5000)
    monkeypatch.setattr("fastpart.layouts.folder.compaction.merging._MIN_COPIED_ROW_GROUP_BYTES", 5000)
    pq.write_table(ROWS, "in.parquet", **AS_WRITTEN)


def only_file(folder="out"):
    (path,) = Path(folder).glob("*.parquet")
    return path


def count_rows_by_group(path):
    footer = pq.read_metadata(path)
    return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]


@pytest.mark.parametrize("count", [1, 3])
def test_a_dataset_that_only_reads_and_writes_copies(count):
    steps = {}
    assert fp.Dataset.read("in.parquet", count).write("out", progress=steps.__setitem__) == COUNT
    paths = sorted(Path("out").glob("*.parquet"))
    assert len(paths) == count and steps == {"Reading": 1, "Writing": 1}
    assert [group for path in paths for group in list_chunks(path)] == list_chunks("in.parquet")
    assert as_text(pq.read_table("out")) == as_text(ROWS)


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (lambda rows: rows.select(["k"]), {}, ROWS.select(["k"])),
        (lambda rows: rows.filter(pc.field("k") > 9), {}, ROWS[10:]),
        (lambda rows: rows, {"compression": "zstd"}, ROWS),
        (lambda rows: rows, {"delta_encoding": True}, ROWS),
        (lambda _: fp.Dataset.read("in.parquet", types={"k": "int"}), {}, ROWS),
    ],
    ids=["select", "filter", "codec", "delta", "cast"],
)
def test_a_dataset_that_changes_anything_decodes(change, options, expected):
    dataset = change(fp.Dataset.read("in.parquet"))
    dataset.write("out", **options)
    rows = pq.read_table(only_file())
    assert as_text(rows) == as_text(expected) and rows.schema.types == dataset.schema.types
    assert len(list_chunks(only_file())) == 1


def test_one_file_may_hold_copied_and_encoded_row_groups():
    os.mkdir("in")
    pq.write_table(ROWS[:2000], "in/0.parquet", **AS_WRITTEN)
    pq.write_table(ROWS[2000:], "in/1.parquet", compression="gzip", row_group_size=500)
    fp.Dataset.read("in", 1).write("out")
    assert count_rows_by_group(only_file()) == [1000] * 3
    assert list_chunks(only_file())[:2] == list_chunks("in/0.parquet")
    assert as_text(pq.read_table(only_file())) == as_text(ROWS)
    check_filters(only_file())


@pytest.mark.parametrize("is_on_store", [False, True])
def test_a_copy_appears_whole_or_not_at_all(monkeypatch, is_on_store):
    store = memory_store() if is_on_store else None
    dataset, file = fp.Dataset.read("in.parquet"), locate("one.parquet", store)
    fragments, sink = open_files("in.parquet", ReadOptions()).files, Sink.for_file(file, None, threads=2)
    copier = ChunkCopier(sink, dataset.schema, Budget.of(None))
    writes = [
        lambda: dataset.write("out", filesystem=store),
        lambda: sink.write_file(file, dataset.schema, copier.read(fragments, [None])),
    ]

    def fail(_):
        raise OSError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(JoinedFile, "finish", fail)
        for write in writes:
            with pytest.raises(OSError, match="the disk is full"):
                write()
    assert not store.store if store else os.listdir() == ["in.parquet"]
    for write, path in zip(writes, ["out", "one.parquet"], strict=True):
        write()
        assert as_text(fp.Dataset.read(path, filesystem=store).collect()) == as_text(ROWS)


def test_a_source_on_a_store_is_decoded():
    store = memory_store()
    store.put("in.parquet", "/in.parquet")
    fp.Dataset.read("/in.parquet", filesystem=store).write("out")
    assert not is_copied("in.parquet", only_file()) and as_text(pq.read_table("out")) == as_text(ROWS)


def test_compact_copies_large_row_groups_and_merges_small_ones():
    os.mkdir("in")
    for number, (start, stop) in enumerate([(0, 2000), (2000, 2010), (2010, 2020), (2020, 3000)]):
        pq.write_table(ROWS[start:stop], f"in/{number}.parquet", **INDEXED)
    before = pq.read_metadata("in/0.parquet")
    fp.compact("in", "out")
    assert count_rows_by_group(only_file()) == [1000, 1000, 20, 980]
    assert list_chunks(only_file())[:2] == list_chunks("in/0.parquet")
    assert as_text(pq.read_table("out")) == as_text(ROWS)
    after = pq.read_metadata(only_file())
    assert after.schema.equals(before.schema) and after.row_group(2).column(0).bloom_filter_offset
    check_filters(only_file())


def test_compact_does_not_copy_a_column_that_it_widens_or_an_order_that_it_breaks():
    os.mkdir("in")
    keys = np.random.default_rng(0).integers(0, 1 << 30, 4000)
    keys.sort()
    pq.write_table(pa.table({"k": keys}), "in/0.parquet", sorting_columns=[pq.SortingColumn(0)])
    pq.write_table(pa.table({"k": keys.astype(np.int32)}), "in/1.parquet")
    fp.compact("in", "out")
    assert pq.read_table("out") == pa.table({"k": np.tile(keys, 2)})
    assert list_chunks(only_file())[0] == list_chunks("in/0.parquet")[0]
    assert pq.read_metadata(only_file()).row_group(0).sorting_columns == ()


@pytest.mark.parametrize(
    ("removed", "sizes", "copied"),
    [
        ([1001, 1999], [1000, 998, 1000], [0, 2]),
        (range(1000), [1000, 1000], [1, 2]),
        ([0, 1000, 2000], [2997], []),
    ],
)
def test_only_the_row_groups_that_lose_a_row_are_encoded(removed, sizes, copied):
    files, positions = open_files("in.parquet", ReadOptions()), RowSet(COUNT)
    positions.add(np.array(removed))
    sink = Sink(parquet=ParquetOptions(has_page_index=True))
    rows = ChunkCopier(sink, files.schema, Budget.of(None)).read_without(files.files[0], positions)
    sink.write_file(locate("out.parquet"), files.schema, rows)
    kept = sorted(set(range(COUNT)) - set(removed))
    assert as_text(pq.read_table("out.parquet")) == as_text(ROWS.take(kept))
    assert count_rows_by_group("out.parquet") == sizes
    new = list_chunks("out.parquet")
    assert [number for number, group in enumerate(list_chunks("in.parquet")) if group in new] == copied
    check_filters("out.parquet", kept)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("codec", 17, "unknown codec"),
        ("type", 1, "another type"),
        ("num_values", 1002, "1002 values for 1000 rows"),
        ("definition_level_histogram", [1, 2, 3], "size statistics"),
        ("unencoded_byte_array_data_bytes", 5, "size statistics"),
    ],
)
def test_compact_refuses_a_footer_on_which_pyarrow_would_abort_or_lose_rows(field, value, message):
    def damage(footer):
        chunk = footer.row_groups[0].columns[0].meta_data
        setattr(chunk if hasattr(chunk, field) else chunk.size_statistics, field, value)

    os.mkdir("in")
    for number in range(2):
        pq.write_table(ROWS, f"in/{number}.parquet", **INDEXED)
    change_footer("in/1.parquet", damage)
    with pytest.raises(ValueError, match=f"1.parquet as Parquet: its footer is damaged: .*{message}"):
        fp.compact("in")


def write_with(sink, rows):
    paths = []

    def create(number):
        paths.append(f"{sink.threads}-{number}.parquet")
        return pa.OSFile(paths[-1], "w")

    sizes = sink.write(create, rows.schema, rows.to_batches(100))
    assert sizes == [(pq.read_metadata(path).num_rows, os.path.getsize(path)) for path in paths]
    return paths


@pytest.mark.parametrize("threads", [2, 5])
def test_row_groups_are_the_same_when_they_are_encoded_side_by_side(threads):
    rows = ROWS.append_column("c", ROWS["s"].dictionary_encode()).replace_schema_metadata({"note": "kept"})
    options = ParquetOptions(has_page_index=True, bloom_filters=frozenset({"k"}))
    sink = Sink(row_group_bytes=40_000, parquet=options)
    (serial,), (joined,) = write_with(sink, rows), write_with(replace(sink, threads=threads), rows)
    assert count_rows_by_group(joined) == count_rows_by_group(serial) and len(list_chunks(joined)) > threads
    assert as_text(pq.read_table(joined, page_checksum_verification=True)) == as_text(rows)
    assert pq.read_schema(joined).equals(pq.read_schema(serial), check_metadata=True)
    check_filters(joined)


def test_joined_files_keep_to_a_limit_on_their_size():
    paths = write_with(Sink(max_file_bytes=50_000, threads=3), ROWS)
    assert len(paths) > 1 and all(os.path.getsize(path) <= 50_000 for path in paths)
    assert as_text(pa.concat_tables(map(pq.read_table, paths))) == as_text(ROWS)
