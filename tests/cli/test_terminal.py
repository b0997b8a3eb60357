"""Names and values reach a terminal with no control codes, and a pipe as they are."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.cli import cli

TITLE = "\x1b]0;title\x07"


@pytest.mark.parametrize(
    "line", ["bucket e.parquet t --by id -n 1 --mode append", "assign e.parquet --by id -n 1"]
)
def test_control_codes_are_escaped_only_on_a_terminal(line, tmp_path):
    pq.write_table(pa.table({"id": [1], TITLE: [TITLE]}), tmp_path / "e.parquet")
    command = [sys.executable, "-m", "fastpart", *line.split()]
    screen, terminal = os.openpty()
    subprocess.run(command, cwd=tmp_path, stdout=terminal, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert rb"\x1b]0;title\x07" in shown and b"\x1b" not in shown
    assert TITLE.encode() in subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout


@pytest.mark.parametrize(("before", "after"), [(["-v"], []), ([], ["--verbose"])])
def test_verbose_logs_for_one_command_and_leaves_its_output_alone(before, after, tmp_path):
    fp.write_buckets({"id": [1, 2]}, tmp_path / "t", "id", 2)
    verbose = CliRunner().invoke(cli, [*before, "verify", str(tmp_path / "t"), *after])
    plain = CliRunner().invoke(cli, ["verify", str(tmp_path / "t")])
    assert verbose.stderr.count("buckets.verify: checking the rows of") == 1
    assert (plain.stdout, plain.stderr) == (verbose.stdout, "")
