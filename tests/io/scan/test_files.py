import datetime as dt
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from fastpart import AmbiguousKeyError
from fastpart._runtime.budget import Budget
from fastpart._runtime.progress import ProgressMeter
from fastpart.io.formats.parquet import format as parquet_format
from fastpart.io.storage.location import locate
from tests.io.files import opened, read_all, write_file


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)


def rows(path, columns=None, **options):
    return read_all(opened(path, **options), columns).to_pydict()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_pieces_pickle_and_read_chosen_columns(tmp_path, name):
    table = pa.table({"a": [{"b": 1}, None], "a.b": [3, 4], "c": ["x", None]})
    write_file(tmp_path / name, table.schema, table.to_batches())
    (piece,) = pickle.loads(pickle.dumps(opened(tmp_path / name).split()))
    assert pa.Table.from_batches(piece.batches()) == table
    assert pa.Table.from_batches(piece.batches(["C", "a.b"])) == table.select(["c", "a.b"])
    assert sum(map(len, piece.batches([]))) == 2


def test_row_groups_are_pieces_and_progress_ends_at_one(tmp_path):
    save(tmp_path / "a.parquet", {"a": range(100)}, row_group_size=30)
    source, shares = opened(tmp_path), []
    assert [piece.num_rows for piece in source.split()] == [30, 30, 30, 10]
    assert next(source.split()[3].batches())["a"].to_pylist() == list(range(90, 100))
    assert len(source.split(1 << 20)) == 1
    list(source.batches(meter=ProgressMeter(lambda _, share: shares.append(share), "", source.size)))
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)


def test_a_spark_folder_gives_its_partition_columns_and_hides_its_markers(tmp_path):
    save(tmp_path / "year=2024/_city=a%2Fé/part-0.parquet", {"v": [1]})
    save(tmp_path / "year=__HIVE_DEFAULT_PARTITION__/_city=007/part-0.parquet", {"v": [2]})
    save(tmp_path / "_temporary/0/part-1.parquet", {"v": [3]})
    for name in ["_SUCCESS", ".part-0.parquet.crc", "x.parquet._COPYING_"]:
        (tmp_path / name).write_text("x")
    expected = {"v": [1, 2], "year": [2024, None], "_city": ["a/é", "007"]}
    assert rows(tmp_path) == rows(tmp_path / "**/*.parquet") == rows(tmp_path / "year=*") == expected
    assert rows(tmp_path, ["year"], keys=["year"], types={"year": "string"}) == {"year": ["2024", None]}
    with pytest.raises(AmbiguousKeyError):
        opened(tmp_path, keys=["year"])


def test_a_real_name_wins_over_a_glob(tmp_path):
    save(tmp_path / "[red]/a.parquet", {"v": [1]})
    save(tmp_path / "r/a.parquet", {"v": [2]})
    assert rows(tmp_path / "[red]") == rows(tmp_path / "[red]/*.parquet") == {"v": [1]}
    assert rows(tmp_path / "[rx]") == {"v": [2]}


def test_int96_is_an_instant_in_microseconds_at_any_date(tmp_path):
    times = pa.array(
        [dt.datetime(1, 1, 2), dt.datetime(9999, 12, 31, 1, 2, 3, 456)], pa.timestamp("us", "UTC")
    )
    nested = pa.array([[{"n": 1, "t": time}] for time in times.to_pylist()])
    columns = {"n": [1, 2], "nested": nested, "t": times}
    save(tmp_path / "a.parquet", columns, use_deprecated_int96_timestamps=True, store_schema=False)
    assert rows(tmp_path) == pa.table(columns).to_pydict()


def test_files_may_differ_in_form_but_not_in_type(tmp_path):
    save(tmp_path / "a.parquet", {"k": pa.array(["a"]).dictionary_encode(), "v": pa.nulls(1)})
    save(tmp_path / "b.parquet", {"V": [1], "k": pa.array(["b"], pa.large_string())})
    assert rows(tmp_path) == {"k": ["a", "b"], "v": [None, 1]}
    save(tmp_path / "c.parquet", {"k": ["c"], "v": [0.5]})
    with pytest.raises(ValueError, match=r"'v' is int64 .* double in .*c\.parquet"):
        opened(tmp_path)
    save(tmp_path / "c.parquet", {"other": ["c"]})
    with pytest.raises(ValueError, match="no column in common"):
        opened(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_cut_file_is_named(tmp_path, name, kept):
    table = pa.table({"a": range(1000)})
    write_file(tmp_path / name, table.schema, table.to_batches())
    os.truncate(tmp_path / name, int(kept * os.path.getsize(tmp_path / name)))
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        rows(tmp_path)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_offsets_are_checked(tmp_path, new):
    batch = pa.record_batch({"k": ["abc", "de", "f"]})
    with new(tmp_path / "a", batch.schema) as writer:
        writer.write(batch)
    assert rows(tmp_path) == batch.to_pydict()
    good, bad = (np.array([0, 3, end, 6], "<i4").tobytes() for end in (5, 1 << 30))
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes().replace(good, bad))
    with pytest.raises(ValueError, match="Arrow IPC"):
        rows(tmp_path)


def test_batches_with_their_own_dictionaries_go_into_one_arrow_file(tmp_path):
    batches = [pa.record_batch({"k": pa.array([key]).dictionary_encode()}) for key in "ab"]
    write_file(tmp_path / "a.arrow", batches[0].schema, batches)
    assert rows(tmp_path) == {"k": ["a", "b"]}


def test_long_repeated_values_come_in_small_batches(tmp_path):
    save(tmp_path / "a.parquet", {"k": ["x" * 10_000] * 3000})
    assert max(batch.nbytes for batch in opened(tmp_path).batches(budget=Budget(16 << 20, 1))) < 2 << 20


def test_sources_that_cannot_be_read_right_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no data files"):
        opened(tmp_path)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        opened(tmp_path / "*.csv")
    save(tmp_path / "a.parquet", {"v": [1]})
    (tmp_path / "notes.csv").write_text("a\n")
    with pytest.raises(ValueError, match="different formats"):
        opened(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="_delta_log"):
        opened(tmp_path)


def test_an_output_must_lie_apart_from_the_input(tmp_path):
    save(tmp_path / "in/a.parquet", {"v": [1]})
    (tmp_path / "link").symlink_to(tmp_path / "in")
    source = opened(tmp_path / "in")
    source.check_apart_from(locate(tmp_path / "in2"))
    for output in ["", "in", "link/a.parquet", "in/new.parquet"]:
        with pytest.raises(ValueError, match="write elsewhere"):
            source.check_apart_from(locate(tmp_path / output))


def test_other_filesystems_and_uris(tmp_path):
    table = pa.table({"v": [1]})
    for filesystem in [MemoryFileSystem(), pa.fs.SubTreeFileSystem(str(tmp_path), pa.fs.LocalFileSystem())]:
        filesystem.mkdir("/io") if isinstance(filesystem, MemoryFileSystem) else filesystem.create_dir("io")
        write_file("/io/a.parquet", table.schema, table.to_batches(), filesystem=filesystem)
        assert rows("/io/*.parquet", filesystem=filesystem) == {"v": [1]}
    assert rows((tmp_path / "io").as_uri()) == {"v": [1]}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.csv"])
def test_views_and_runs_are_written_as_their_values(tmp_path, name):
    words = ["a word of over twelve bytes", None]
    views = pa.array(words, pa.string_view())
    coded = pa.DictionaryArray.from_arrays([0, None], views[:1])
    batch = pa.record_batch(
        {"n": ["1", "2"], "v": views, "d": coded, "r": pa.compute.run_end_encode(pa.array(words))}
    )
    write_file(tmp_path / name, batch.schema, [batch])
    assert rows(tmp_path) == batch.to_pydict()


def test_a_dictionary_may_hold_its_nulls_as_an_entry(tmp_path):
    batch = pa.record_batch({"k": pa.array(["b", None, "a", "b"]).dictionary_encode(null_encoding="encode")})
    write_file(tmp_path / "out.parquet", batch.schema, [batch])
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == batch.to_pydict()


def test_a_schema_is_parsed_once_for_each_source(tmp_path, monkeypatch):
    for number in range(5):
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"{number}.parquet")
    parsed, parse = [], parquet_format.read_logical_types
    monkeypatch.setattr(parquet_format, "read_logical_types", lambda file: parsed.append(file) or parse(file))
    monkeypatch.setenv("FASTPART_NUM_THREADS", "1")
    for count in (1, 2):
        assert read_all(opened(tmp_path))["id"].to_pylist() == list(range(5))
        assert len(parsed) == count
