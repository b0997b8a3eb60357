"""An open `Table` is taken wherever a source or a table's path is."""

import pickle
from pathlib import Path

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import fastpart as fp
from tests.buckets.table_kinds import Tables

ROWS = pa.table({"id": [n % 20 for n in range(60)], "row": range(60)})
MORE = pa.table({"id": [7, 1000], "row": [1000, 1001]})


def rows_of(rows):
    return sorted(rows["row"].to_pylist())


def read_newest(table):
    return rows_of(fp.open_table(table).dataset().collect())


@pytest.fixture(params=["spark-sql", "hive-v2", "iceberg", "filesystem"])
def table(request, tmp_path):
    if request.param != "filesystem":
        yield fp.open_table(Tables(request.param).create(ROWS))
        return
    filesystem, path = MemoryFileSystem(), f"/{tmp_path.name}/t"
    fp.write_buckets(ROWS, path, "id", 4, "id", filesystem=filesystem)
    yield fp.open_table(path, filesystem=filesystem)
    filesystem.rm(f"/{tmp_path.name}", recursive=True)


def test_as_a_source_it_is_the_state_that_was_opened(table):
    fp.write_buckets(MORE, table, mode="append")
    expected, rule = rows_of(ROWS), fp.SqlHashPartitioner(3)
    sizes = fp.split(ROWS, rule, "id").sizes.tolist()
    assert rows_of(fp.Dataset.read(table).collect()) == expected
    assert fp.Dataset.read(table).partitioner == table.partitioner
    assert rows_of(fp.Dataset.from_table(table).collect()) == expected
    assert fp.split(table, rule, "id").sizes.tolist() == sizes
    assert fp.skew(table, rule, "id").to_dict() == fp.skew(table.dataset(), rule, "id").to_dict()
    assert fp.RangePartitioner.fit(table, 3, by="row") == fp.RangePartitioner.fit(ROWS, 3, by="row")
    with fp.Shuffle(rule, "id") as shuffle:
        shuffle.write(table)
        assert [len(part) for part in shuffle] == sizes
    assert fp.write_buckets(table, "copy", "row", 2).num_rows == 60
    assert fp.write_buckets([table, MORE], "both", "row", 2).num_rows == 62
    assert fp.upsert(table, "both", on="row").updated == 60
    assert rows_of(pickle.loads(pickle.dumps(table)).lookup([7])) == [7, 27, 47]


def test_as_a_target_it_is_the_newest_state(table, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    fp.write_buckets(MORE, table, mode="append")
    assert fp.delete(table, keys=[7]).deleted == 4
    assert fp.upsert({"id": [1000], "row": [5000]}, table, on="id").updated == 1
    done = fp.compact(table)
    assert done.files_after < done.files_before
    assert fp.verify_buckets(table).ok
    assert read_newest(table) == [n for n in range(60) if n % 20 != 7] + [5000]
    assert not list(Path().iterdir())


@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: [table]])
def test_a_rewrite_from_itself_loses_no_row_that_came_later(table, wrap):
    mode = "overwrite" if table.layout.scheme == "iceberg" else "replace"
    fp.write_buckets(MORE, table, mode="append")
    fp.write_buckets(wrap(table), table, mode=mode)
    assert read_newest(table) == rows_of(ROWS) + rows_of(MORE)
    # The files that it opened are no longer the table's, so a second rewrite would double their rows.
    with pytest.raises((fp.FileChangedError, fp.WriteConflictError)):
        fp.write_buckets(wrap(table), table, mode=mode)
    assert read_newest(table) == rows_of(ROWS) + rows_of(MORE)


def test_options_that_contradict_it_are_refused(table):
    with pytest.raises(ValueError, match="keeps the filesystem"):
        fp.delete(table, keys=[1], filesystem=pa.fs.LocalFileSystem())
    with pytest.raises(ValueError, match="its own partitions and types"):
        fp.Dataset.read(table, types={"id": "string"})
    with pytest.raises(TypeError, match="expected a path"):
        fp.Dataset.from_table(MORE).write(table, mode="append")


def test_its_own_filesystem_may_be_given_again():
    filesystem = pa.fs.SubTreeFileSystem(str(Path.cwd()), pa.fs.LocalFileSystem())
    fp.write_buckets(ROWS, "t", "id", 4, filesystem=filesystem)
    assert fp.verify_buckets(fp.open_table("t", filesystem=filesystem), filesystem=filesystem).ok


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
def test_it_remembers_the_layout_of_a_table_without_a_manifest(scheme):
    for _ in range(2):
        fp.write_buckets(ROWS, "t", "id", 4, "id", scheme=scheme, mode="append")
    Path("t/_fastpart.json").unlink()
    table = fp.open_table("t", "id", 4, "id", scheme=scheme)
    assert fp.compact(table).files_after == 4
    assert fp.verify_buckets(table).ok and len(read_newest(table)) == 120
    fp.write_buckets(MORE, table, mode="append")
    assert fp.open_table("t").layout.sort_by == ["id"]


def test_a_pickled_iceberg_table_cannot_be_written():
    table = pickle.loads(pickle.dumps(fp.open_table(Tables("iceberg").create(ROWS))))
    with pytest.raises(ValueError, match="lost its catalog"):
        fp.delete(table, keys=[1])
