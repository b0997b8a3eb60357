import json
import os
import pty
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import fastpart as fp

BUCKET = "bucket orders.csv my-t --by id:bigint -n 4 --sort-by id"
COMMAND = [sys.executable, "-m", "fastpart", *BUCKET.split()]


def test_bucket_prints_ddl_and_other_csv_columns_stay_text(run):
    result = run(f"{BUCKET} --type 'amount:decimal(7,2)' --partition-by country")
    assert result.stdout.startswith("CREATE TABLE `my_t`") and result.stdout.endswith(
        "REPAIR TABLE `my_t`;\n"
    )
    assert "`amount` decimal(7,2)" in result.stdout and "`date` string" in result.stdout
    assert "`date` date" in run(f"{BUCKET} --infer-types --mode replace").stdout
    assert pq.read_table("my-t").num_rows == 200


def test_every_command_applies_the_rule_for_csv_keys(run):
    for command in ["bucket orders.csv t --infer-types", "skew orders.csv"]:
        assert "--by date:date" in run(f"{command} --by date -n 4", 1).stderr
    assert os.listdir() == ["orders.csv"]


def test_bucket_takes_only_layouts_that_were_checked(run):
    Path("p.json").write_text(fp.SqlHashPartitioner(3).to_json())
    assert "INTO 3 BUCKETS" in run("bucket orders.csv t --by customer --partitioner p.json").stdout
    Path("p.json").write_text(fp.HashPartitioner(3).to_json())
    assert "spark-sql" in run("bucket orders.csv u --by customer --partitioner p.json", 1).stderr
    assert "spark-sql" in run("bucket orders.csv u --by customer -n 3 --scheme kafka", 1).stderr


def test_verify_exits_with_one_and_explains(run):
    run(BUCKET)
    assert run("verify my-t").stdout == "OK: 200 rows in 4 files, 4 buckets by id:bigint, sorted by id\n"
    assert "in place with id as bigint" in run("verify my-t --by id:int", 1).stdout
    assert json.loads(run("verify my-t -n 8 --json", 1).stdout)["misplaced_rows"] > 0


def test_compact_and_its_dry_run(run):
    run(BUCKET)
    run(f"{BUCKET} --mode append")
    assert "would become at most 4" in run("compact my-t u --dry-run").stdout and not os.path.exists("u")
    assert "became 4" in run("compact my-t u --target-size 1MB").stdout
    assert run("verify u").stdout.startswith("OK: 400 rows")


def test_skew_as_text_json_and_a_plot_keeps_text_as_text(run):
    Path("a.csv").write_text("$x^$\n" + "[red]$\\x$\x1b[2J\n" * 50 + "\n".join("abcdefgh"))
    text = run("skew a.csv --by $x^$ -n 4 --plot a.svg").stdout
    assert r"'[red]$\\x$\x1b[2J'" in text and "█" in text and "[red]" in Path("a.svg").read_text()
    assert json.loads(run("skew a.csv --by $x^$ -n 4 --json").stdout)["hot_keys"][0]["rows"] == 50


def test_a_full_disk_leaves_the_old_table(run):
    run(BUCKET)
    before = sorted(Path().rglob("*"))
    done = subprocess.run(
        [*COMMAND, "--mode", "overwrite"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert done.returncode == 1 and done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1
    assert sorted(Path().rglob("*")) == before


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(
        COMMAND, stdout=subprocess.DEVNULL, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert b"Writing" in shown and b"100%" in shown


def test_a_message_spells_options_as_the_command_takes_them(run):
    Path("a.csv").write_bytes(b"Title\nk,v\n\xe9,1\n")
    assert "its --encoding, such" in run("skew a.csv --by k -n 2", 1).stderr
    assert "give --skip-rows N;" in run("bucket a.csv t --by k -n 2 --encoding cp1252", 1).stderr
    pq.write_table(pa.table({"k": pa.array([bytes(16)], pa.uuid())}), "a.parquet")
    assert "with --by COL:string or" in run("assign a.parquet --by k -n 2", 1).stderr
