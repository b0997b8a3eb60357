import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart.bench import cases, checks, inputs, runner, worker
from fastpart.bench.reference_hash import place_keys
from fastpart.cli import cli


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Return a function that runs the command beside the given peers, and checks that it leaves no file."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, peers=(), status=0):
        monkeypatch.setattr(runner, "find_installed", lambda: dict.fromkeys(peers, "1.0"))
        before = set(tmp_path.rglob("*"))
        result = CliRunner().invoke(cli, ["bench", "--temp-dir", ".", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert set(tmp_path.rglob("*")) == before
        return result

    return run


def test_made_up_rows_with_no_peer(bench):
    text = bench("--rows", "500", "-n", "4").stdout
    assert all(case.name in text for case in cases.KEY_CASES + cases.NIGHTLY_CASES)
    assert "No peer is installed" in text and "failed" not in text


def test_the_users_own_rows_beside_a_peer(bench, tmp_path):
    (tmp_path / "it's.csv").write_text("a 'key';v\n" + "".join(f"{row % 9};x{row}\n" for row in range(100)))
    arguments = ["it's.csv", "--by", "a 'key':int", "-n", "4", "--rows", "60", "--json"]
    report = json.loads(bench(*arguments, peers=["DuckDB"]).stdout)
    assert (report["rows"], report["is_partial"], report["is_hash_checked"]) == (60, True, True)
    assert [
        (result["case"], result["contender"]) for result in report["results"] if result["seconds"] > 0
    ] == [
        ("assign", "fastpart"),
        ("assign", "DuckDB"),
        ("split", "fastpart"),
        ("write buckets", "fastpart"),
        ("write buckets", "DuckDB"),
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("a.csv", 2, "--by"),
        ("--by k", 2, "no SOURCE"),
        ("a.csv --by k", 1, "--by k:bigint"),
        ("a.csv --by nope", 1, "nope"),
        ("empty.csv --by k", 1, "no rows"),
    ],
)
def test_bad_input(bench, tmp_path, arguments, status, message):
    (tmp_path / "a.csv").write_text("k,v\n1,a\n")
    (tmp_path / "empty.csv").write_text("k,v\n")
    assert message in bench(*arguments.split(), status=status).stderr


@pytest.mark.parametrize("case", cases.KEY_CASES, ids=lambda case: case.name)
def test_a_wrong_partition_fails_the_case(tmp_path, monkeypatch, case):
    rows = pa.record_batch({"k": np.arange(100)})
    sample = inputs.write_sample(tmp_path, [rows], ["k"], {}, 100, 1 << 20)
    monkeypatch.setattr(checks, "place_keys", lambda keys, count: place_keys(keys, count + 1))
    with pytest.raises(ValueError, match="wrong answer"):
        worker.measure(case, sample, cases.FASTPART)


def test_the_plain_python_hash_agrees_with_the_kernels():
    keys = pa.table(
        {
            "text": ["é", "seven b", None],
            "short": pa.array([-1, 0, None], pa.int16()),
            "long": [-(2**63), 1, 2],
            "double": [-0.0, float("nan"), 0.1],
            "small decimal": [Decimal("-1.50"), Decimal(0), None],
            "large decimal": pa.array([Decimal(-128), Decimal(128), Decimal(10**30)], pa.decimal128(38)),
            "date": pa.array([-1, 0, 1], pa.date32()),
            "instant": pa.array([-1, 0, 1], pa.timestamp("ms", "UTC")),
        }
    )
    for columns in [keys, *(keys.select([name]) for name in keys.column_names)]:
        assert place_keys(columns, 1009) == fp.SqlHashPartitioner(1009).assign(columns).tolist()
