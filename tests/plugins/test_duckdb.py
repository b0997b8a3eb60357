from functools import partial

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastpart as fp
from fastpart.plugins.duckdb import register
from tests.plugins.cases import CASES, IDS, SPARK, TABLE

UUID = "f79c3e09-677c-4bbd-a479-3f349cb785e7"


@pytest.fixture(scope="module", params=[None, "arrow_lossless_conversion", "allow_unsigned_extensions"])
def db(request):
    settings = {"autoinstall_known_extensions": False} | ({request.param: True} if request.param else {})
    with duckdb.connect(config=settings) as connection:
        connection.from_arrow(TABLE).create("keys")
        yield connection


def column(db, query, *parameters):
    return [value for (value,) in db.execute(query, parameters).fetchall()]


@pytest.mark.parametrize(("partitioner", "key", "expected"), CASES, ids=IDS)
def test_ids_are_those_of_the_direct_call(db, partitioner, key, expected):
    register(db, "place", partitioner)
    call = f"place({', '.join(f'keys.{name}' for name in key)})"
    assert column(db, f"SELECT {call} FROM keys") == expected
    assert column(db, f"SELECT {call} FROM (FROM keys LIMIT 2) keys") == expected[:2]


def test_arguments_keep_their_types(db):
    register(db, "place", SPARK)
    query = (
        "SELECT [place(1), place(1::BIGINT), place(NULL), place('Spark'::ENUM('Spark', 'UUID)')), place('1')]"
    )
    assert column(db, query) == [[43, 69, 42, 165, SPARK.get_partition("1")]]
    assert column(db, "SELECT place({'UUID': 1})") == [43]


def test_declared_types_cast_without_loss(db):
    register(db, "place", SPARK, types="bigint")
    assert column(db, "SELECT [place(1), place(1.0::DOUBLE), place(1.00), place('1'), place(NULL)]") == [
        [69, 69, 69, 69, 42]
    ]
    with pytest.raises(duckdb.Error, match="without loss"):
        db.execute("SELECT place(1.5)")
    with pytest.raises(duckdb.BinderException):
        db.execute("SELECT place(1, 2)")


def test_a_uuid_is_not_its_text(db):
    iceberg = fp.IcebergPartitioner(16)
    register(db, "bucket", iceberg)
    register(db, "of_text", iceberg, types="string")
    query = f"SELECT [bucket('{UUID}'::UUID), bucket(NULL::UUID), bucket('{UUID}'), of_text('{UUID}'::UUID)]"
    assert iceberg.get_partition(UUID) != 12
    assert column(db, query) == [[12, None, *[iceberg.get_partition(UUID)] * 2]]


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("sum(1)", "HUGEINT"),
        ("'101'::BIT", "BIT"),
        ("'01:00:00+02'::TIMETZ", "TIME WITH TIME ZONE"),
        ("INTERVAL 1 DAY", "INTERVAL"),
        ("[uuid()]", "UUID"),
        ("{'a': 1, 'b': uuid()}", "UUID"),
        ("union_value(a := 1)", "UNION"),
        ("1::UHUGEINT", "UHUGEINT"),
        ("MAP {1: 2}", "map"),
    ],
)
def test_types_with_no_counterpart_are_refused_by_name(db, value, name):
    register(db, "place", SPARK)
    with pytest.raises(duckdb.Error, match=f"has (DuckDB )?type .*{name}"):
        db.execute(f"SELECT place({value})").fetchall()


def test_sums_and_intervals_with_their_types():
    with duckdb.connect() as db:
        db.begin()
        register(db, "place", SPARK, types=["bigint", "interval", None])
        expected = SPARK.get_partition((1, pa.MonthDayNano([1, 2, 0]), "{}"))
        assert column(db, "SELECT place(sum(1), INTERVAL '1 month 2 days', '{}'::JSON)") == [expected]


def test_hashes(db):
    register(db, "spark_hash", fp.hashes.spark_hash)
    register(db, 'xx "hash"; --', fp.hashes.spark_xxhash64)
    register(db, "seeded", partial(fp.hashes.spark_hash, seed=7))
    query = """SELECT [spark_hash(1, 'a'), "xx ""hash""; --"('Spark'), seeded(NULL)]"""
    assert column(db, query) == [[-936062819, -4294468057691064905, 7]]


def test_copy_partitions_by_it(db, tmp_path):
    partitioner = fp.SqlHashPartitioner(3)
    register(db, "place", partitioner)
    rows = "SELECT nullif(range, 5) AS id, place(id) AS part FROM range(10000)"
    db.execute(f"COPY ({rows}) TO ? (FORMAT parquet, PARTITION_BY part)", [str(tmp_path / "out")])
    parts = [pq.read_table(tmp_path / f"out/part={id}")["id"] for id in range(3)]
    assert [np.unique(partitioner.assign(part)).tolist() for part in parts] == [[0], [1], [2]]
    assert (sum(map(len, parts)), sum(part.null_count for part in parts)) == (10000, 1)


def test_leaves_nothing_in_the_database_and_works_read_only(tmp_path):
    for read_only in False, True:
        with duckdb.connect(tmp_path / "data.db", read_only=read_only) as connection:
            assert column(
                connection, "SELECT count(*) FROM duckdb_functions() WHERE function_name = 'place'"
            ) == [0]
            for each in connection, connection.cursor():
                register(each, "place", SPARK)
                assert column(each, "SELECT place(?)", "Spark") == [165]


def test_bad_input(db):
    with pytest.raises(TypeError, match="expected a partitioner"):
        register(db, "place", fp.SqlHashPartitioner)
    with pytest.raises(TypeError, match="as a list"):
        register(db, "place", SPARK, types={"id": pa.int32()})
    with pytest.raises(ValueError, match="not a key type"):
        register(db, "place", SPARK, types="bigness")
