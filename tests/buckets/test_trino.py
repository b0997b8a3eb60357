"""Real Trino reads our tables, and we read its."""

from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import fastpart as fp
from tests.buckets.change.month import run_month
from tests.buckets.change.rows import events, read
from tests.buckets.iceberg_tables import ROWS, new_table
from tests.buckets.table_kinds import Tables
from tests.oracle.trino import trino_server

pytestmark = pytest.mark.live

PLAIN = ROWS.drop_columns("code").append_column("Part", pa.array(["a/b", "é"] * 201 + [None]))
PLAIN = PLAIN.append_column("tags", pa.array([[{"a b": 1.5}]] * len(PLAIN)))
LITERALS = {"n": "{}", "id": "{}", "name": "'{}'", "day": "DATE '{}'", "price": "{}", "code": "UUID '{}'"}


@pytest.fixture(scope="module")
def sql(tmp_path_factory):
    with trino_server(tmp_path_factory.mktemp("trino")) as run:
        yield run


def check_finds_every_key(sql, name, key, prunes=True):
    values = [LITERALS[key].format(value) for value in ROWS[key].to_pylist()[:20]]
    # Each is a look-up of its own, which a wrong bucket would leave empty.
    counts = " UNION ALL ".join(
        f"SELECT count(*) FROM {name} WHERE {test}"
        for test in [*(f"{key} = {each}" for each in values), f"{key} IS NULL"]
    )
    found, read = sql(counts)
    assert sorted(found) == [[3]] + [[20]] * 20
    assert not prunes or read < 21 * 403 / 2


@pytest.mark.parametrize(
    ("scheme", "key"),
    [("hive-v1", "name"), ("hive-v1", "id"), ("hive-v2", "day"), ("hive-v2", "name"), ("spark-sql", "id")],
)
def test_our_folders(sql, scheme, key):
    rows = PLAIN.rename_columns({"Part": "part"}) if scheme == "spark-sql" else PLAIN
    done = fp.write_buckets(rows, "t", key, 7, key, partition_by="Part", scheme=scheme)
    for statement in done.ddl(name := f"{scheme.replace('-', '_')}_{key}", dialect="trino"):
        sql(statement)
    check_finds_every_key(sql, name, key, scheme != "spark-sql")
    wider = fp.write_buckets(PLAIN[:1].append_column("more", [[5]]), "t", mode="append", add_columns=True)
    for statement in wider.ddl(f"shop.{name}", dialect="trino"):
        sql(statement)
    assert sql(
        f'SELECT sum(more), count(DISTINCT part), max(tags[1]."a b"), cast(min("at") AS varchar) FROM {name}'
    )[0] == [[5, 2, 1.5, "1969-12-30 00:00:00.000"]]


@pytest.mark.parametrize(("version", "kind"), [(1, "varchar"), (1, "varchar(9)"), (2, "varchar")])
def test_its_folders(sql, version, kind):
    Path("t").mkdir()
    name, scheme = f"theirs_{version}_{len(kind)}", f"hive-v{version}"
    sql(
        f"CREATE TABLE {name} (k {kind}, n bigint) WITH (format = 'PARQUET', external_location = '{Path('t').absolute().as_uri()}', "
        f"bucketed_by = ARRAY['k'], sorted_by = ARRAY['k'], bucket_count = 7, bucketing_version = {version})"
    )
    for _ in range(2):
        sql(
            f"INSERT INTO {name} SELECT cast('é' || cast(n AS varchar) AS {kind}), n FROM UNNEST(sequence(1, 200)) t(n)"
        )
    assert fp.compact("t", sort_by="k", scheme=scheme).files_after == 7
    assert fp.verify_buckets("t", "k", 7, "k", scheme=scheme, types=kind).ok
    table = fp.open_table("t", "k", 7, "k", scheme=scheme, types=kind)
    assert (
        table.lookup(["é17"])["n"].to_pylist() == [17, 17]
        and table.dataset().combine_by_key("k", {"n": "sum"}).count() == 200
    )
    assert sql(f"SELECT n FROM {name} WHERE k = 'é17'")[0] == [[17], [17]]


@pytest.mark.parametrize("key", ["id", "name", "day", "price", "code"])
def test_our_iceberg_tables(sql, key):
    table = new_table(key, count=7)
    fp.write_buckets(ROWS, table)
    sql(f"CALL iceberg.system.register_table('shop', 'by_{key}', '{table.location()}')")
    check_finds_every_key(sql, f"iceberg.shop.by_{key}", key, key != "code")  # It skips no bucket for a UUID.
    if key == "id":
        sql("DELETE FROM iceberg.shop.by_id WHERE row < 100")
        latest = max(Path("shop/t/metadata").glob("*.metadata.json"))
        deleted = table.catalog.register_table("shop.deleted", latest.absolute().as_uri())
        assert any(task.delete_files for task in deleted.scan().plan_files())
        assert fp.Dataset.read(deleted).count() == 303 and len(fp.open_table(deleted).lookup([0])) == 15


def test_it_writes_into_our_folders_of_numbers(sql):
    rows = pa.table({"id": [1, 2], "d": [Decimal("1.50"), Decimal("100.00")], "f": [0.0001, 1e7]})
    for statement in fp.write_buckets(rows, "t", "id", 1, partition_by=["d", "f"], scheme="hive-v2").ddl(
        "numbers", dialect="trino"
    )[:1]:
        sql(statement)
    ours = set(Path("t").glob("d=*/f=*"))
    Path("t").rename("before"), Path("t").mkdir()
    sql("INSERT INTO numbers VALUES (1, 1.50, 1E-4), (2, 100.00, 1E7)")
    assert set(Path("t").glob("d=*/f=*")) == ours


@pytest.mark.parametrize("kind", ["hive-v2", "iceberg"])
def test_it_reads_a_month_of_changes(sql, kind):
    table, _ = run_month(Tables(kind), seed=2)
    fp.upsert(events((1, 1, 99, "last", 0)), table, ["user", "id"])
    if kind == "iceberg":
        name = "iceberg.shop.month"
        sql(
            f"CALL iceberg.system.register_table('shop', 'month', '{table.location()}', '{Path(table.metadata_location).name}')"
        )
    else:
        name = "month"
        for statement in fp.open_table(table).ddl(name):
            sql(statement)
    # Each user is a look-up of its own, so that Trino relies on the buckets.
    tests = [*(f"= {user}" for user in range(12)), "IS NULL"]
    found, _ = sql(
        " UNION ALL ".join(
            f'SELECT "user", id, seen, note, day FROM {name} WHERE "user" {test}' for test in tests
        )
    )
    assert sorted(map(repr, found)) == sorted(repr(list(row.values())) for row in read(table))
