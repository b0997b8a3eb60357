"""Hive's layout, and each system's statements."""

from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

ROWS = pa.table({"name": [f"n{at % 90}" for at in range(300)], "n": range(300), "day": [1, 2] * 150})


@pytest.mark.parametrize("version", [1, 2])
def test_a_table_is_written_joined_compacted_and_verified(version):
    for _ in range(2):
        done = fp.write_buckets(
            ROWS, "t", "name", 4, "name", partition_by="day", scheme=f"hive-v{version}", mode="append"
        )
    table = fp.open_table("t")
    assert table.partitioner == fp.HivePartitioner(4, version) and done.files[0].name.startswith(
        "day=1/000000_0_"
    )
    assert len(table.lookup(["n7"])) == 8 and len(table.dataset().join(table.dataset(), "name").stages()) == 1
    Path("t/_fastpart.json").unlink()
    with pytest.raises(ValueError, match="Give its scheme="):
        fp.compact("t")
    assert fp.compact("t", scheme=f"hive-v{version}").files_after == 8
    assert fp.verify_buckets("t", "name", 4, "name", scheme=f"hive-v{version}").num_rows == 600
    assert fp.verify_buckets("t", "name", 4, scheme=f"hive-v{3 - version}").explanations == [
        f"They would be in place with the scheme hive-v{version}."
    ]
    first, second = sorted(Path("t/day=1").iterdir())[:2]
    pq.write_table(pa.concat_tables([pq.ParquetFile(first).read(), pq.ParquetFile(second).read()[:1]]), first)
    assert fp.verify_buckets("t", "name", 4, scheme=f"hive-v{version}").misplaced_rows == 1


@pytest.mark.parametrize("key", [Decimal(1), b"x", [1]])
def test_a_key_that_trino_lacks_is_refused(key):
    with pytest.raises(TypeError, match="Trino cannot bucket by 'k'"):
        fp.write_buckets(pa.table({"k": [key]}), "t", "k", 2, scheme="hive-v1")


@pytest.mark.parametrize(
    ("scheme", "told"),
    [("spark-sql", {"spark", "athena"}), ("hive-v1", {"trino", "athena"}), ("hive-v2", {"trino"})],
)
def test_only_a_dialect_that_reads_the_buckets_is_told_of_them(scheme, told):
    done = fp.write_buckets(ROWS, "t", "name", 4, scheme=scheme)
    said = {
        dialect: done.ddl("shop.t", dialect=dialect, location="s3a://b/it's")[0]
        for dialect in ("spark", "trino", "athena")
    }
    assert {dialect for dialect, text in said.items() if "bucket" in text.lower()} == told
    assert ("bucketing_format" in said["athena"]) == (scheme == "spark-sql") and "'s3://b/it''s'" in said[
        "trino"
    ]
    printed = CliRunner().invoke(
        cli, ["bucket", "t", "u", "--by", "name", "-n", "4", "--scheme", scheme, "--dialect", "trino"]
    )
    assert printed.stdout.startswith('CREATE TABLE "u"')


def test_athena_is_told_of_each_folder_that_its_repair_would_pass_over():
    def partition_statements(column, value):
        done = fp.write_buckets(
            {"id": [1], column: [value]}, f"{column}{len(value)}", "id", 1, partition_by=column
        )
        statements = done.ddl("t", dialect="athena", location="s3://b/t")
        assert statements == fp.open_table(done.path).ddl("t", dialect="athena", location="s3://b/t")
        return statements[1:]

    assert partition_statements("day", "1") == ["MSCK REPAIR TABLE `t`"]
    assert partition_statements("userId", "1") == [
        "ALTER TABLE `t` ADD IF NOT EXISTS\n  PARTITION (`userId` = '1') LOCATION 's3://b/t/userId=1/'"
    ]
    assert "(`at` = '10:00') LOCATION 's3://b/t/at=10%3A00/'" in partition_statements("at", "10:00")[0]


def test_athena_is_given_no_name_or_location_that_it_cannot_take():
    done = fp.write_buckets({"id": [1], "s": [{"unit price": 1}]}, "t", "id", 1)
    with pytest.raises(ValueError, match="only from S3"):
        done.ddl("t", dialect="athena")
    with pytest.raises(ValueError, match="rename 'unit price'"):
        done.ddl("t", dialect="athena", location="s3://b/t")
    fp.write_buckets({"id": [1]}, "plain", "id", 1)
    command = ["bucket", "plain", "u", "--by", "id", "-n", "1", "--dialect", "athena"]
    assert "with --location" in CliRunner().invoke(cli, command).stderr
    assert "LOCATION 's3://b/u/'" in CliRunner().invoke(cli, [*command, "--location", "s3://b/u"]).stdout


def test_a_varchar_key_of_version_one_is_not_written_as_a_string():
    fp.write_buckets(ROWS, "t", "name", 4, scheme="hive-v1")
    Path("t/_fastpart.json").unlink()
    with pytest.raises(NotImplementedError, match="can be read, but not written"):
        fp.write_buckets(ROWS, "t", "name", 4, scheme="hive-v1", mode="append", types={"NAME": "varchar(9)"})
