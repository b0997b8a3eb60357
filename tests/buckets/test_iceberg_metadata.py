"""What a manifest says of a file is true, and whatever PyIceberg can do with a table, so can fastpart."""

import datetime as dt
import json
import random
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.table.sorting import NullOrder
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, StringType

import fastpart as fp
from tests.buckets.iceberg_tables import ROWS, new_table

IDENTITY = transforms.IdentityTransform()


def entries(table):
    return [task.file for task in table.scan().plan_files()]


def local(entry):
    return entry.file_path.removeprefix("file://")


def ids(table):
    return sorted(table.catalog.load_table(table.name()).scan().to_arrow()["id"].to_pylist())


def table_of_ids(*values, **options):
    table = new_table(rows=pa.table({"id": [0]}), **options)
    fp.write_buckets({"id": values}, table)
    return table


def list_file(table, name, **members):
    """Commit a file with a manifest entry of the test's own making."""
    path = Path(name).absolute()
    members = {
        "content": DataFileContent.DATA,
        "partition": Record(),
        "record_count": pq.read_metadata(path).num_rows,
    } | members
    entry = DataFile.from_args(
        file_path=path.as_uri(),
        file_format=FileFormat.PARQUET,
        file_size_in_bytes=path.stat().st_size,
        **members,
    )
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(entry)


def delete_rows(table, entry, positions, monkeypatch):
    """PyIceberg writes no delete files, so its manifest writer is made to list one."""
    pq.write_table(
        pa.table({"file_path": [entry.file_path] * len(positions), "pos": positions}), "deletes.parquet"
    )
    with monkeypatch.context() as patch:
        patch.setattr(ManifestWriterV2, "content", lambda _: ManifestContent.DELETES)
        list_file(
            table, "deletes.parquet", content=DataFileContent.POSITION_DELETES, partition=entry.partition
        )


@pytest.mark.parametrize(
    ("usual", "odd"),
    [("b" * 90, "a" * 5000), ("b" * 90, "c" * 5000), (b"b" * 90, b"c" * 5000), (1.0, float("nan"))],
    ids=range(4),
)
def test_a_bound_that_one_row_group_lacks_is_not_listed(usual, odd):
    rows = pa.table({"id": range(20_001), "x": [usual] * 20_000 + [odd]})
    fp.write_buckets(rows, table := new_table(rows=rows, count=1), memory_limit="1MB")
    (entry,) = entries(table)
    assert pq.read_metadata(local(entry)).num_row_groups > 1
    assert list(entry.lower_bounds) == list(entry.upper_bounds) == [1] and fp.verify_buckets(table).ok


def test_the_metrics_are_those_that_pyiceberg_lists():
    rows = ROWS.append_column("x", [[-1.5] * 402 + [None]]).append_column("text", [["é" * 20] * 403])
    rows = rows.append_column("flag", [[True] * 403]).append_column("tags", [[[{"a": 1}]] * 403])
    ours, theirs = (
        new_table(None, rows, name=name, **{"write.metadata.metrics.column.n": "counts"}) for name in "ab"
    )
    fp.write_buckets(rows, ours)
    theirs.append(rows)
    for metric in "record_count", "value_counts", "null_value_counts", "lower_bounds", "upper_bounds":
        assert getattr(entries(ours)[0], metric) == getattr(entries(theirs)[0], metric)
    assert fp.verify_buckets(ours).ok and fp.verify_buckets(theirs).ok


@pytest.mark.parametrize(
    ("members", "fault"),
    [
        ({"upper_bounds": {1: b"b"}}, "'text' has a value above its upper bound"),
        ({"lower_bounds": {1: b"b"}}, "'text' has a value below its lower bound"),
        ({"null_value_counts": {1: 0}}, "null_value_counts of column 'text' is 1, not 0"),
        ({"nan_value_counts": {2: 0}}, "nan_value_counts of column 'x' is 1, not 0"),
        ({"record_count": 4}, "it has 3 rows, not 4"),
    ],
)
def test_verify_finds_false_metrics_and_a_rewrite_mends_them(members, fault):
    rows = pa.table({"text": ["a", "c", None], "x": [1.0, 2.0, float("nan")]})
    table = new_table(None, rows)
    pq.write_table(rows.cast(schema_to_pyarrow(table.schema())), "a.parquet")
    list_file(table, "a.parquet", **members)
    (problem,) = fp.verify_buckets(table).problems
    assert problem.kind == "statistics" and fault in problem.message
    assert fp.write_buckets(table, table, mode="overwrite").num_rows == 3 and fp.verify_buckets(table).ok


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize("nulls", NullOrder)
@pytest.mark.parametrize("memory_limit", [None, "1MB"])
def test_files_are_in_icebergs_order(direction, nulls, memory_limit):
    ascending = ["-1.0", "-0.0", "0.0", "inf", "nan"]
    order = ascending if direction == "asc" else ascending[::-1]
    order = [None, *order] if nulls == NullOrder.NULLS_FIRST else [*order, None]
    draw = random.Random(0)
    rows = pa.table(
        {
            "id": [1] * 40_000,
            "x": pa.array(draw.choices(order, k=40_000)).cast(pa.float64()),
            "n": draw.choices([1, 2, None], k=40_000),
        }
    )
    table = new_table(None, rows)
    table.update_spec().add_field("id", transforms.BucketTransform(1)).commit()
    with table.update_sort_order() as update:
        getattr(update, direction)("x", IDENTITY, nulls).asc("n", IDENTITY)
    for _ in range(2):
        fp.write_buckets(rows, table, mode="append", memory_limit=memory_limit)
    stored = pq.ParquetFile(local(entries(table)[0])).read().to_pydict()
    ranks = [
        (order.index(None if x is None else str(x)), n or 3)
        for x, n in zip(stored["x"], stored["n"], strict=True)
    ]
    assert (
        ranks == sorted(ranks)
        and fp.verify_buckets(table).ok
        and len(fp.Dataset.read(table).collect()) == 80_000
    )


def test_an_order_with_nulls_last_can_be_stated():
    table = new_table(None)
    table.update_sort_order().asc("id", IDENTITY).commit()
    assert fp.write_buckets(ROWS, table, sort_by="id").layout.sort_by == ["id"]


@pytest.mark.parametrize("mode", ["error", "append", "overwrite"])
@pytest.mark.parametrize("has_rival", [False, True])
def test_a_commit_that_is_sent_twice_lands_once(mode, has_rival):
    table = new_table(rows=pa.table({"id": [0]})) if mode == "error" else table_of_ids(1)
    commit = table.catalog.commit_table

    def send_twice(*arguments):
        table.catalog.commit_table = commit
        commit(*arguments)
        if has_rival:
            table.catalog.load_table("shop.t").append(pa.table({"id": [9]}))
        return commit(*arguments)

    table.catalog.commit_table = send_twice
    fp.write_buckets({"id": [2]}, table, mode=mode)
    assert ids(table) == [1] * (mode == "append") + [2] + [9] * has_rival


def test_modes_go_by_the_manifests_and_an_overwrite_is_one_snapshot():
    table = table_of_ids(1, None)
    file = Path(table.metadata_location.removeprefix("file://"))
    metadata = json.loads(file.read_text())
    metadata["snapshots"][0]["summary"]["total-data-files"] = "0"
    file.write_text(json.dumps(metadata))
    with pytest.raises(FileExistsError):
        fp.write_buckets({"id": [2]}, table)
    fp.write_buckets({"id": [2]}, table, mode="overwrite")
    assert ids(table) == [2] and len(table.snapshots()) == 2


@pytest.mark.parametrize("as_source", [lambda rows: rows, lambda rows: [rows]])
@pytest.mark.parametrize("rival_does", ["append", "delete", "position delete"])
def test_a_rewrite_from_itself_keeps_what_a_rival_did(as_source, rival_does, monkeypatch):
    table = table_of_ids(1, 2, 3, count=1)
    source = as_source(fp.Dataset.read(table).filter(pc.field("id") != 2))
    if rival_does == "append":
        table.append(pa.table({"id": [9]}))
        fp.write_buckets(source, table, mode="overwrite")
        assert ids(table) == [1, 3, 9]
        return
    table.delete("id = 1") if rival_does == "delete" else delete_rows(
        table, entries(table)[0], [0], monkeypatch
    )
    with pytest.raises(OSError, match="another writer has changed or deleted rows"):
        fp.write_buckets(source, table, mode="overwrite")
    assert ids(table) == [2, 3]


def test_position_deletes_are_honoured_in_every_row_group(monkeypatch):
    table = new_table(rows=pa.table({"id": [0]}), count=1)
    fp.write_buckets({"id": range(50_000)}, table, memory_limit="1MB")
    delete_rows(table, entries(table)[0], [0, 30_000, 49_999], monkeypatch)
    rows = fp.Dataset.read(table)
    assert rows.count() == fp.verify_buckets(table).num_rows == 49_997 and fp.verify_buckets(table).ok
    assert rows.collect()["id"].to_pylist() == ids(table)
    assert fp.open_table(table).lookup([29_999, 30_000])["id"].to_pylist() == [29_999]


class SigningFileIO(FsspecFileIO):
    """Stands for a FileIO that alone can reach the table's files."""

    def get_fs(self, scheme, hostname=None):
        return fsspec.filesystem("memory" if scheme == "memory" else "file", auto_mkdir=True)


def test_the_tables_own_file_io_and_token_are_used(tmp_path):
    table = new_table(rows=pa.table({"id": [0]}), **{"write.data.path": f"memory://{tmp_path.name}"})
    table.io, table.config = SigningFileIO({}), {"token": "of the table"}
    commit, tokens = table.catalog.commit_table, []
    table.catalog.commit_table = lambda own, *rest: tokens.append(own.config["token"]) or commit(own, *rest)
    for _ in range(2):
        fp.write_buckets({"id": [1, 2]}, table, mode="overwrite")
    assert tokens == ["of the table"] * 2 and fp.verify_buckets(table).ok
    assert len(fp.Dataset.read(table).collect()) == 2 and len(fp.open_table(table).lookup([2])) == 1


@pytest.mark.parametrize("version", ["1", "2"])
def test_specs_that_have_changed(version):
    rows = pa.table(
        {"id": [1, 2], "old": ["a", None]},
        pa.schema([pa.field("id", pa.int64(), False), ("old", pa.string())]),
    )
    table = new_table(rows=rows, **{"format-version": version})
    table.update_spec().add_identity("old").add_field("id", transforms.TruncateTransform(10)).commit()
    fp.write_buckets(rows, table)
    table.update_spec().remove_field("old").remove_field(table.spec().fields[0].name).commit()
    table.update_spec().add_field("id", transforms.BucketTransform(3)).commit()
    fp.write_buckets(rows, table, mode="append")
    assert ids(table) == [1, 1, 2, 2]
    table.update_schema().delete_column("old").commit()
    fp.write_buckets({"id": [3]}, table, mode="append")
    assert fp.verify_buckets(table).ok and len(fp.open_table(table).lookup([1, 3])) == 3
    fp.write_buckets(table, table, mode="overwrite")
    assert sorted(fp.Dataset.read(table).collect()["id"].to_pylist()) == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("transform", [transforms.BucketTransform(4), IDENTITY], ids=str)
@pytest.mark.parametrize("column", ["at", "s.n"])
def test_partitions_by_a_time_of_day_or_by_a_field(transform, column):
    rows = pa.table({"at": [dt.time(1, 2), dt.time(23, 0, 0, 1), None], "s": [{"n": 1}, {"n": 2}, None]})
    ours, theirs = (new_table(None, rows, name=name) for name in "ab")
    for table in ours, theirs:
        table.update_spec().add_field(column, transform, "part").commit()
    fp.write_buckets(rows, ours)
    values = [3_720_000_000, 82_800_000_001, None] if column == "at" else [1, 2, None]
    expected = map(transform.transform(theirs.schema().find_type(column)), values)
    assert {entry.partition[0] for entry in entries(ours)} == set(expected) and fp.verify_buckets(ours).ok
    assert sorted(map(str, ours.scan().to_arrow().to_pylist())) == sorted(map(str, rows.to_pylist()))


def test_nested_fields_are_read_by_their_ids():
    item = pa.struct({"a": pa.int32(), "b": pa.string()})
    rows = pa.table(
        {"id": [1, 2, 3], "items": pa.array([None, [], [{"a": 1, "b": "old"}, None]], pa.list_(item))}
    )
    fp.write_buckets(rows, table := new_table(rows=rows, count=1))
    table.update_schema().delete_column("items.b").commit()
    table.update_schema().add_column(("items", "b"), StringType()).commit()
    assert fp.Dataset.read(table).collect()["items"].to_pylist() == [None, [], [{"a": 1, "b": None}, None]]
    table.update_schema().update_column("items.a", LongType()).commit()
    table.update_schema().rename_column("items.a", "c").commit()
    assert fp.open_table(table).lookup([1, 3])["items"].to_pylist() == [None, [{"c": 1, "b": None}, None]]


def test_a_migrated_file_reads_as_it_does_outside_iceberg():
    end = dt.datetime(9999, 12, 31, tzinfo=dt.UTC)
    rows = pa.table({"s": [{"until": end}], "nanos": pa.array([1500], pa.timestamp("ns"))})
    pq.write_table(
        rows.select(["s"]), "int96.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    pq.write_table(rows.select(["nanos"]), "nanos.parquet")
    table = new_table(
        None, pa.table({"s": rows["s"], "nanos": [dt.datetime(1970, 1, 1)], "day": [end.date()]})
    )
    table.update_spec().add_identity("day").commit()
    table.transaction().set_properties(
        {"schema.name-mapping.default": table.schema().name_mapping.model_dump_json()}
    ).commit_transaction()
    for name in "int96.parquet", "nanos.parquet":
        list_file(table, name, partition=Record(1))
    table.update_schema().rename_column("s", "renamed").commit()
    assert fp.Dataset.read(table).collect().to_pydict() == {
        "renamed": [{"until": end}, None],
        "nanos": [None, dt.datetime(1970, 1, 1, 0, 0, 0, 1)],
        "day": [dt.date(1970, 1, 2)] * 2,
    }


@pytest.mark.parametrize("change", ["swap the names", "drop and add", "add with a default"])
def test_a_rewrite_from_itself_fails_if_a_name_has_changed_its_meaning(change):
    table = new_table(rows=(rows := pa.table({"id": [1], "a": ["A"], "b": ["B"]})))
    fp.write_buckets(rows, table)
    source, rival = fp.Dataset.read(table), table.catalog.load_table("shop.t")
    if change == "swap the names":
        for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
            rival.update_schema().rename_column(old, new).commit()
    elif change == "drop and add":
        rival.update_schema().delete_column("b").commit()
        rival.update_schema().add_column("b", StringType()).commit()
    else:
        rival.update_schema().add_column("c", StringType(), default_value="C").commit()
    with pytest.raises(OSError, match="has changed since its rows were read"):
        fp.write_buckets(source, table, mode="overwrite")


def test_times_of_day_in_nanoseconds_are_taken():
    table = new_table(rows=(rows := pa.table({"id": [1], "at": pa.array([7], pa.time64("us"))})))
    fp.write_buckets(rows.cast(pa.schema({"id": pa.int64(), "at": pa.time64("ns")})), table)
    assert table.scan().to_arrow()["at"] == rows["at"]
