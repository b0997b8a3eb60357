import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from tests.lineage.pipelines import random_table

TABLE = random_table(120)
DATASET = fp.Dataset.from_table(TABLE, 12)
HASH = fp.SqlHashPartitioner(5)


@pytest.mark.parametrize("name", ["out", "out.arrow", "out.csv"])
def test_partitions_come_back_as_they_were_written(name, tmp_path):
    dataset = DATASET.union(fp.Dataset.from_table(TABLE[:1], 3))
    assert dataset.write(tmp_path / name) == 121
    again = fp.Dataset.read(tmp_path / name, types={"k": "bigint", "v": "bigint"})
    assert again.partitions() == dataset.partitions()
    assert fp.Dataset.read(tmp_path / name, 4, infer_types=True).coalesce(1).collect() == dataset.collect()


def test_lines_of_text(tmp_path):
    lines = fp.Dataset.from_table(pa.table({"value": ["a,b", "", '"é"']}), 4)
    lines.write(tmp_path / "out", format="text")
    assert fp.Dataset.read(tmp_path / "out").partitions() == lines.partitions()


def test_no_partitions_still_leave_a_schema(tmp_path):
    assert DATASET.prune([]).write(tmp_path / "out") == 0
    assert fp.Dataset.read(tmp_path / "out").collect() == TABLE[:0]


def test_a_pruned_file_is_never_opened_again(tmp_path):
    DATASET.write(tmp_path / "out")
    dataset = fp.Dataset.read(tmp_path / "out", hosts=["a", "b"] * 6)
    for file in sorted((tmp_path / "out").iterdir())[1:]:
        file.unlink()
    assert dataset.select(["v", "k"]).prune([0]).collect() == TABLE[:10].select(["v", "k"])
    assert dataset.hosts[:2] == (("a",), ("b",))


def test_row_groups_are_packed_into_partitions(tmp_path):
    pq.write_table(TABLE, tmp_path / "one.parquet", row_group_size=10)
    assert fp.Dataset.read(tmp_path / "one.parquet").num_partitions == 1
    packed = fp.Dataset.read(tmp_path / "one.parquet", 3)
    assert packed.num_partitions == 3 and packed.collect() == TABLE


def test_a_csv_key_that_reads_as_numbers_needs_a_type_and_an_empty_one_is_null(tmp_path):
    (file := tmp_path / "in.csv").write_bytes("\ufeffId;name\r\n1;a\r\n\r\n2;\r\n".encode())
    dataset = fp.Dataset.read(file).repartition(1)
    for declare in [
        lambda: dataset.partition_by(HASH, "id"),
        lambda: dataset.sort_by_key("id", 2),
        lambda: dataset.combine_by_key("id", {"name": "min"}),
        lambda: dataset.join(dataset, "id"),
        lambda: dataset.filter_by_range("1", "2", "id"),
    ]:
        with pytest.raises(ValueError, match="'Id'"):
            declare()
    clean = pa.table({"Id": pa.array([1, 2], pa.int32()), "name": ["a", None]})
    for key in ("id", "name"):
        placed = fp.Dataset.read(file, types={"id": "int"}).partition_by(HASH, key)
        assert placed.partitions() == list(fp.split(clean, HASH, key))


def test_modes_protect_what_is_there(tmp_path):
    out = tmp_path / "out"
    DATASET.write(out)
    with pytest.raises(FileExistsError):
        DATASET.write(out)
    with pytest.raises(ValueError, match="the input"):
        fp.Dataset.read(out).repartition(2).write(out, mode="overwrite")
    with pytest.raises(ValueError, match="cannot append"):
        DATASET.select("k").write(out, mode="append")
    with pytest.raises(ValueError, match="cannot append csv"):
        DATASET.write(out, mode="append", format="csv")
    DATASET.write(out, mode="append")
    assert fp.Dataset.read(out).collect().num_rows == 240
    DATASET.prune([0]).write(out, mode="overwrite")
    assert fp.Dataset.read(out).collect() == TABLE[:10]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes"):
        DATASET.write(out, mode="overwrite")


@pytest.mark.parametrize("mode", ["error", "append", "overwrite"])
def test_no_mode_writes_where_the_source_would_read_its_rows_twice(tmp_path, mode):
    fp.Dataset.from_table(pa.table({"k": [1]})).write(tmp_path / "rows")
    with pytest.raises(ValueError, match="lies in the input folder"):
        fp.Dataset.read(tmp_path / "rows").write(tmp_path / "rows" / "again", mode=mode)


@pytest.mark.parametrize(("folder", "text"), [("shop=7", "v\n1\n"), ("all", "v,shop\n1,7\n")])
def test_an_inferred_type_can_group_a_key_but_not_place_it(tmp_path, folder, text):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "rows.csv").write_text(text)
    inferred = fp.Dataset.read(tmp_path, infer_types=True)
    assert inferred.combine_by_key("shop", "sum").collect().to_pylist() == [{"shop": 7, "v": 1}]
    rule = fp.SqlHashPartitioner(200)
    with pytest.raises(ValueError, match="reads as whole numbers"):
        inferred.partition_by(rule, "shop")
    parts = fp.Dataset.read(tmp_path, types={"SHOP": "bigint"}).partition_by(rule, "shop").partitions()
    assert len(parts[rule.get_partition(7)]) == 1
