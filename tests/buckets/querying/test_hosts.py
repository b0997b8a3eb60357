"""What Polars and DuckDB get from a table of any kind, and which files they open for it."""

import pickle
import subprocess
import sys

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

import fastpart as fp

ROWS = pa.table({"id": [n % 40 for n in range(120)], "row": range(120), "day": [n // 40 for n in range(120)]})
ID, ROW, DAY = map(pl.col, ROWS.column_names)


def query(table, sql):
    with duckdb.connect() as connection:
        return connection.register("t", table.to_arrow_dataset()).execute(sql).fetchall()


def count_buckets(table, *keys):
    return len(set(table.partitioner.assign(*map(pa.array, keys)).tolist()))


@pytest.fixture
def table():
    fp.write_buckets(ROWS, "t", "id", 4, "id", partition_by="day")
    return fp.open_table("t")


def test_a_filter_opens_only_its_buckets_and_folders(tables, opened_by):
    table = fp.open_table(tables.create(ROWS, partition_by="day"))
    for sql, predicate, num_files in [
        ("id = 7", ID == 7, 3),
        ("id IN (7, 11, 30)", ID.is_in([7, 11, 30]), 3 * count_buckets(table, [7, 11, 30])),
        ("id = 7 OR id = 30", (ID == 7) | ID.eq_missing(30), 3 * count_buckets(table, [7, 30])),
        ("day = 1", DAY == 1, 4),
        ("day > 0", ~(DAY <= 0), 8),
        (
            "id = 7 AND day BETWEEN 1 AND 2 AND row % 2 = 1",
            (ID == 7) & DAY.is_between(1, 2) & (ROW % 2 == 1),
            2,
        ),
        ("day = 9", DAY == 9, 0),
    ]:
        expected = sorted(pl.DataFrame(ROWS).filter(predicate).rows())

        def in_duckdb(sql=sql, expected=expected):
            assert sorted(query(table, f"FROM t WHERE {sql}")) == expected

        def in_polars(predicate=predicate, expected=expected):
            assert sorted(table.to_polars().filter(predicate).collect().rows()) == expected

        assert (len(opened_by(in_duckdb)), len(opened_by(in_polars))) == (num_files, num_files), sql


def test_polars_tests_any_expression_on_the_folders_values(table, opened_by):
    odd_days = table.to_polars().filter((DAY % 2).cast(pl.Float64) > 0)
    assert sorted(odd_days.collect()["row"]) == list(range(40, 80))
    assert len(opened_by(odd_days.collect)) == 4


@pytest.mark.parametrize("scheme", ["spark-sql", "hive-v2"])
def test_a_key_of_several_columns_opens_only_its_buckets(scheme, opened_by):
    fp.write_buckets(ROWS, "t", ["id", "day"], 16, scheme=scheme)
    table = fp.open_table("t")
    pairs = table.to_polars().filter(((ID == 3) & (DAY == 0)) | ((ID == 9) & (DAY == 2)))
    assert sorted(pairs.collect()["row"]) == [3, 89]
    assert len(opened_by(pairs.collect)) == count_buckets(table, [3, 9], [0, 2]) == 2
    sql = "SELECT row FROM t WHERE id IN (3, 9) AND day = 2 ORDER BY row"
    assert query(table, sql) == [(83,), (89,)]
    assert len(opened_by(lambda: query(table, sql))) == count_buckets(table, [3, 9], [2, 2])
    assert table.to_polars().filter(ID == 3).collect().height == 3


def test_a_host_sees_one_state_with_added_columns(tables):
    stored = tables.create(ROWS)
    before = fp.open_table(stored)
    more = pa.table({"id": [7], "row": [500], "day": [0], "note": ["new"]})
    if tables.kind == "iceberg":
        stored.update_schema().union_by_name(more.schema).commit()
        fp.write_buckets(more, stored, mode="append")
    else:
        fp.write_buckets(more, stored, mode="append", add_columns=True)
    after = fp.open_table(stored)
    assert (
        query(before, "SELECT count(*) FROM t")
        == before.to_polars().select(pl.len()).collect().rows()
        == [(120,)]
    )
    expected = [(7, None), (47, None), (87, None), (500, "new")]
    assert query(after, "SELECT row, note FROM t WHERE id = 7 ORDER BY row") == expected
    assert after.to_polars().filter(ID == 7).select("row", "note").sort("row").collect().rows() == expected


def test_a_query_may_scan_a_table_twice(table):
    assert query(table, "SELECT count(*) FROM t a JOIN t b USING (id) WHERE a.day = 0") == [(120,)]
    frame = table.to_polars()
    assert frame.filter(DAY == 0).join(frame, on="id").collect().height == 120


def test_a_limit_stops_the_scan(table, opened_by):
    fp.set_num_threads(2)
    try:
        assert len(opened_by(table.to_polars().head(2).collect)) <= 2
        assert len(opened_by(lambda: table.to_arrow_dataset().head(2))) <= 2
    finally:
        fp.set_num_threads(None)
    frame = table.to_polars()
    for limited in (lambda rows: rows.head(50).filter(DAY == 1), lambda rows: rows.filter(DAY == 1).head(15)):
        assert limited(frame).collect().equals(limited(frame.collect()))


def test_a_stream_reads_a_file_on_each_thread(opened_by):
    fp.write_buckets(ROWS, "t", "id", 6)
    fp.set_num_threads(2)
    try:
        batches = fp.open_table("t").to_arrow_dataset().to_batches()
        assert [len(opened_by(lambda: next(batches))) for _ in range(6)] == [2, 0] * 3
    finally:
        fp.set_num_threads(None)


def test_python_exits_cleanly_after_a_scan_that_stopped_early(table):
    program = "import duckdb, fastpart; t = fastpart.open_table('t').to_arrow_dataset(); duckdb.sql('FROM t LIMIT 1').fetchall()"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_a_removed_file_is_an_error_in_both_hosts(table):
    fp.write_buckets(ROWS, "t", mode="overwrite")
    with pytest.raises(duckdb.Error, match="part-"):
        query(table, "FROM t")
    with pytest.raises((OSError, fp.FastpartError, pl.exceptions.ComputeError), match="part-"):
        table.to_polars().collect()


def test_the_dataset_answers_as_one_of_pyarrow_does(table):
    ours = table.to_arrow_dataset()
    theirs, late = ds.dataset(ours.to_table()), pc.field("day") > 0
    assert ours.to_table().sort_by("row").equals(ROWS)
    for call in [
        lambda rows: rows.schema,
        lambda rows: rows.to_table(["row", "id"], late),
        lambda rows: rows.to_table({"twice": pc.field("row") * 2, "first": pc.field(0)}, pc.field(2) == 1),
        lambda rows: rows.to_table([], late).shape,
        lambda rows: pa.Table.from_batches(rows.to_batches(columns=["row"], filter=late, use_threads=False)),
        lambda rows: max(map(len, rows.to_batches(batch_size=3))),
        lambda rows: rows.scanner(filter=pc.field("day") > 5).to_reader().read_all(),
        lambda rows: rows.head(7, filter=late),
        lambda rows: rows.take([90, 2], columns=["row"]),
        lambda rows: (rows.count_rows(), rows.count_rows(late), rows.count_rows(pc.scalar(False))),
        lambda rows: rows.filter(late).filter(pc.field("id") < 9).to_table(filter=pc.field("id") > 2),
        lambda rows: rows.sort_by("row").to_table(),
        lambda rows: rows.join(rows, "row", right_suffix="_r").to_table().sort_by("row"),
        lambda rows: rows.sort_by("row").join_asof(ds.dataset(ROWS.select([1])), "row", [], 0).count_rows(),
        lambda rows: str(rows.partition_expression),
        lambda rows: pl.scan_pyarrow_dataset(rows).filter(ID.is_in([1, 2])).select("row").collect().rows(),
        lambda rows: pl.scan_pyarrow_dataset(rows).head(3).collect().rows(),
    ]:
        assert call(ours) == call(theirs)
    assert pickle.loads(pickle.dumps(ours.filter(late))).count_rows() == 80


def test_what_the_dataset_cannot_do_is_an_error(table):
    rows = table.to_arrow_dataset()
    for call in [
        rows.get_fragments,
        rows.scanner().scan_batches,
        lambda: rows.replace_schema(rows.schema),
        lambda: ds.dataset([rows, rows]).to_table(),
        lambda: ds.dataset(ROWS).join(rows, "row"),
        lambda: ds.Scanner.from_dataset(rows).to_table(),
    ]:
        with pytest.raises((NotImplementedError, OSError), match="fastpart table"):
            call()
    with pytest.raises(TypeError, match="TableScanner"):
        ds.write_dataset(rows, "copy", format="parquet")
    with pytest.raises(ValueError, match="nothing"):
        rows.to_table(["nothing"])


def test_a_lookup_takes_a_condition(tables, opened_by):
    table = fp.open_table(tables.create(ROWS, partition_by="day"))
    last_day = pc.field("day") == 2
    assert table.lookup([7], "row", where=last_day).to_pydict() == {"row": [87]}
    assert len(opened_by(lambda: table.lookup([7], where=last_day))) == 1
    assert table.lookup([7, 8], ["day"], where=pc.field(1) == 48).to_pydict() == {"day": [1]}
    assert table.lookup([7], where=pc.field("day") > 2).equals(table.lookup([]))
    with pytest.raises(TypeError, match="pyarrow expression"):
        table.lookup([7], where="day = 2")


def test_an_engine_that_would_lose_nan_rows_is_refused(monkeypatch):
    rows = {"id": [1, 2, 3], "x": [9.0, float("nan"), 1.0], "y": [9.0, None, 1.0]}
    fp.write_buckets(rows, "t", "id", 2)
    dataset = fp.open_table("t").to_arrow_dataset()
    with pytest.raises(Exception, match=r"'x' holds NaN.*to_polars"):
        pl.scan_pyarrow_dataset(dataset).filter(pl.col("x") > 5.0).collect()
    assert pl.scan_pyarrow_dataset(dataset).filter(pl.col("y") > 5.0).collect()["id"].to_list() == [1]
    monkeypatch.setattr(duckdb, "__version__", "1.4.0")
    with pytest.raises(ValueError, match=r"'x' holds NaN.*DuckDB 2"):
        dataset.scanner(filter=pc.field("x") > 5)
    assert dataset.scanner(filter=pc.field("y") > 5).count_rows() == 1
    assert dataset.to_table(filter=pc.field("x") > 5)["id"].to_pylist() == [1]


def test_duckdb_reads_a_column_whose_name_pyarrow_reserves(tables):
    table = fp.open_table(tables.create(ROWS.rename_columns(["id", "__filename", "day"])))
    assert query(table, "FROM t WHERE __filename = 47") == [(7, 47, 1)]


def test_a_scanner_is_a_source_as_one_of_pyarrow_is(table):
    scanner = table.to_arrow_dataset().scanner(["row"], pc.field("day") == 1)
    assert fp.write_buckets(scanner, "copy", "row", 2).num_rows == 40
    assert fp.Dataset.from_table(scanner).count() == 40
